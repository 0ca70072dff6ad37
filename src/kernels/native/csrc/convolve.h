// This is a short causal depthwise convolution. x and out are [tokens, channels], and weight is [taps, channels]. The
// taps are summed oldest first. The state is [taps - 1][channels, padded to 16].
#pragma once

#include "activation.h"
#include "state.h"

constexpr int MAX_TAPS = 16;

struct Convolve {
    float* out;
    const float *x, *weight, *bias;
    const State* state;
    int64_t channels, taps;
    Activation activation;
};

constexpr int CHANNELS_AT_ONCE = 1024;

inline void convolve_part(const Step& step, const Convolve& op, int64_t row, int64_t first) {
    int64_t span = step.token_spans[row], own = row - step.spans[span].first_row;
    int64_t count = std::min<int64_t>(CHANNELS_AT_ONCE, op.channels - first);
    int64_t padded = round_up(count, 16), stride = round_up(op.channels, 16);
    alignas(64) float earlier[MAX_TAPS][CHANNELS_AT_ONCE];
    const float* inputs[MAX_TAPS];
    for (int64_t tap = 0; tap < op.taps; tap++) {
        int64_t back = op.taps - 1 - tap;
        if (back > own) op.state->read(step, span, (own + tap) * stride + first, padded, earlier[tap]);
        inputs[tap] = back > own ? earlier[tap] : op.x + (row - back) * op.channels + first;
    }
    for (int64_t i = 0; i < count; i += LANES) {
        Floats sum = {};
        for (int64_t tap = 0; tap < op.taps; tap++) {
            Floats weight = load_some(op.weight + tap * op.channels + first + i, count - i);
            sum = multiply_add(weight, load_some(inputs[tap] + i, count - i), sum);
        }
        if (op.bias) sum += load_some(op.bias + first + i, count - i);
        store_some(op.out + row * op.channels + first + i, activate(sum, op.activation, 0), count - i);
    }
    const int64_t slot = step.spans[span].state_slot(own);
    if (slot < 0) return;
    for (int64_t tap = 1; tap < op.taps; tap++) {
        for (int64_t i = 0; i < padded; i += LANES) store(earlier[tap] + i, load_some(inputs[tap] + i, count - i));
        op.state->write(step, span, slot, (tap - 1) * stride + first, padded, earlier[tap]);
    }
}

inline void convolve(const Step& step, const Convolve& op) {
    int64_t parts = ceil_div(op.channels, CHANNELS_AT_ONCE);
    step.team->for_rows(step.rows() * parts, op.taps * CHANNELS_AT_ONCE, [&](int64_t task) {
        convolve_part(step, op, task / parts, task % parts * CHANNELS_AT_ONCE);
    });
}
