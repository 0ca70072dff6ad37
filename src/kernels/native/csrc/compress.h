// This kernel pools groups of tokens with a running softmax, a token at a time. A task is 16 channels of a span.
#pragma once

#include "state.h"

struct Compress {
    float* out;
    const float *x, *scores, *biases;
    const State* state;
    int64_t size, stride, overlaps;
};

struct alignas(64) RunningSoftmax {
    float parts[3][16];  // the maximum, the denominator and the numerator

    void clear() {
        std::fill_n(parts[0], 16, -1e30f);
        for (int part : {1, 2}) std::fill_n(parts[part], 16, 0.0f);
    }

    INLINE Floats add(int64_t i, Floats score, Floats value) {
        const Floats old = load(parts[0] + i), peak = maximum(old, score);
        const Floats decay = exponential(old - peak), weight = exponential(score - peak);
        const Floats total = multiply_add(load(parts[1] + i), decay, weight);
        const Floats sum = multiply_add(load(parts[2] + i), decay, weight * value);
        store(parts[0] + i, peak);
        store(parts[1] + i, total);
        store(parts[2] + i, sum);
        return sum / total;
    }
};

inline void compress_channels(const Step& step, const Compress& op, int64_t span, int64_t first) {
    const SpanHeader& header = step.spans[span];
    const int64_t groups = 1 + op.overlaps, width = groups * op.size, padded = round_up(op.size, 16);
    RunningSoftmax running[2];  // this group's, and the next one's
    for (int64_t i = 0; i < 3 * groups; i++) {
        op.state->read(step, span, i * padded + first, 16, running[i / 3].parts[i % 3]);
    }
    for (int64_t token = 0; token < header.rows; token++) {
        const int64_t row = header.first_row + token, position = header.first_position + token;
        const int64_t slot = position % op.stride;
        if (slot == 0) {
            if (!op.overlaps || position == 0) running[1].clear();
            running[0] = running[1];
            running[1].clear();
        }
        for (int64_t group = 0; group < groups; group++) {
            for (int64_t i = 0; i < 16 && first + i < op.size; i += LANES) {
                const int64_t column = (groups - 1 - group) * op.size + first + i, left = op.size - first - i;
                Floats score = op.scores ? load_some(op.scores + row * width + column, left) : Floats{};
                if (op.biases) score += load_some(op.biases + slot * width + column, left);
                const Floats pooled = running[group].add(i, score, load_some(op.x + row * width + column, left));
                if (group == 0) store_some(op.out + row * op.size + first + i, pooled, left);
            }
        }
        for (int64_t i = 0, kept = header.state_slot(token); kept >= 0 && i < 3 * groups; i++) {
            op.state->write(step, span, kept, i * padded + first, 16, running[i / 3].parts[i % 3]);
        }
    }
}

inline void compress(const Step& step, const Compress& op) {
    const int64_t spans = step.counts->spans;
    step.team->for_rows(ceil_div(op.size, 16) * spans, 256 * ceil_div(step.rows(), std::max<int64_t>(1, spans)),
                        [&](int64_t task) { compress_channels(step, op, task % spans, task / spans * 16); });
}
