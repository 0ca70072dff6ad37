// These kernels treat each token independently: embedding, norms, copies and the RoPE table. Pooling is here too.
#pragma once

#include "coded.h"
#include "step.h"

enum Lookup : int64_t { BY_TOKEN, BY_POSITION, BY_PART, BY_INDEX };

struct Embed {
    float* out;
    const Matrix* table;
    double scale;
    Lookup by;
    const int32_t* indices;
    int64_t lookups;  // for each token
};

// Calls body(k, weight) for each weight of one row.
template <class Body>
void read_row(const Matrix& table, int64_t row, Body body) {
    const int column = row % PANEL, lane = row % LANES;
    for (int64_t first = 0; first < table.columns; first += CHUNK) {
        const uint8_t* chunk = table.chunk_at(row / PANEL, first);
        const int64_t count = std::min<int64_t>(CHUNK, table.columns - first);
        if (table.encoding) {
            const CodedChunk coded(*table.encoding, chunk, std::min<int64_t>(CHUNK, table.depth - first));
            coded.for_weights(column - lane, [&](int64_t k, Floats weights) {
                if (k < count) body(first + k, weights[lane]);
            });
            continue;
        }
        table.with_float_format([&](auto format) {
            using F = decltype(format);
            const auto* stored = reinterpret_cast<const typename F::Stored*>(chunk + HEADER_BYTES<F>);
            const float scale = chunk_scales<F>(chunk, column - lane)[lane];
            constexpr uint64_t P = F::PER_LANE;
            for (int64_t k = 0; k < count; k++) body(first + k, stored[(k / P * PANEL + column) * P + k % P] * scale);
        });
    }
}

inline void embed(const Step& step, const Embed& op) {
    step.team->for_rows(step.rows() * op.lookups, 8 * op.table->columns, [&](int64_t row) {
        float* out = op.out + row * op.table->columns;
        if (op.by == BY_TOKEN || op.by == BY_INDEX) {
            return read_row(*op.table, op.indices ? op.indices[row] : step.token(row),
                            [out, scale = float(op.scale)](int64_t k, float value) { out[k] = value * scale; });
        }
        int32_t entry = step.positions[row];
        if (op.by == BY_PART) entry = entry < step.span_of(row).second_part ? 0 : 1;
        read_row(*op.table, std::min<int64_t>(entry, op.table->outputs - 1),
                 [out](int64_t k, float value) { out[k] += value; });
    });
}

// Applies RMSNorm, or LayerNorm if `centered`, in place.
INLINE void normalize(float* x, int64_t width, const float* weight, float eps, const float* bias = nullptr,
                      bool centered = false) {
    if (centered) {
        float mean = sum_of(0, width, [&](int64_t i) INLINED { return load_some(x + i, width - i); }) / width;
        for (int64_t i = 0; i < width; i++) x[i] -= mean;
    }
    float inverse = 1 / std::sqrt(sum_of_squares(x, width) / width + eps);
    for (int64_t i = 0; i < width; i++) x[i] *= inverse;
    for (int64_t i = 0; weight && i < width; i++) x[i] *= weight[i];
    for (int64_t i = 0; bias && i < width; i++) x[i] += bias[i];
}

struct Norm {
    float *out, *x;
    const float *delta, *weight, *bias, *rescale;
    int64_t width, centered, per_logit_row, gathers;
    double eps, delta_scale;
};

inline void norm(const Step& step, const Norm& op) {
    step.team->for_rows(step.rows(op.per_logit_row), op.width, [&](int64_t row) {
        int64_t width = op.width, source = (op.gathers ? step.logit_rows[row] : row) * width;
        float *out = op.out + row * width, *x = op.x + source;
        float scale = op.delta_scale, rescale = op.rescale ? *op.rescale : 1;
        for (int64_t i = 0; i < width; i++) out[i] = op.delta ? (x[i] + op.delta[source + i] * scale) * rescale : x[i];
        if (op.delta && !op.per_logit_row) std::copy_n(out, width, x);
        if (op.weight) normalize(out, width, op.weight, op.eps, op.bias, op.centered);
    });
}

enum Pooling : int64_t { FIRST, MEAN, MAXIMUM, LAST };

struct Pool {
    float* out;
    const float* x;
    int64_t width;
    Pooling mode;
};

inline void pool(const Step& step, const Pool& op) {
    step.team->for_rows(step.rows(true), 16 * op.width, [&](int64_t row) {
        const SpanHeader& span = step.span_of(step.logit_rows[row]);
        const int64_t width = op.width, count = op.mode == MEAN || op.mode == MAXIMUM ? span.rows : 1;
        const float* x = op.x + (span.first_row + (op.mode == LAST ? span.rows - 1 : 0)) * width;
        for (int64_t i = 0; i < width; i += LANES) {
            Floats result = load_some(x + i, width - i);
            for (int64_t token = 1; token < count; token++) {
                Floats next = load_some(x + token * width + i, width - i);
                result = op.mode == MEAN ? result + next : maximum(result, next);
            }
            store_some(op.out + row * width + i, op.mode == MEAN ? result / float(count) : result, width - i);
        }
    });
}

struct Copy {
    float* out;
    const float* x;
    int64_t out_width, x_width, size, source, start, runs, step;
};

inline void copy(const Step& step, const Copy& op) {
    step.team->for_rows(step.rows(), op.runs * op.size, [&](int64_t row) {
        for (int64_t run = 0; run < op.runs; run++) {
            std::copy_n(op.x + row * op.x_width + op.source + run * op.size, op.size,
                        op.out + row * op.out_width + op.start + run * op.step);
        }
    });
}

struct RopeTable {
    float* out;
    const float *frequencies, *axes;
    int64_t count;
    double scale;
};

inline void rope_table(const Step& step, const RopeTable& op) {
    step.team->for_rows(step.rows(), 32 * op.count, [&](int64_t row) {
        float* out = op.out + row * 2 * op.count;
        for (int64_t i = 0; i < op.count; i++) {
            int32_t position = op.axes ? step.image_word(FIRST_AXIS + int(op.axes[i]), row) : step.positions[row];
            Rotation turn = rotation(float(position) * op.frequencies[i]);
            out[i] = turn.cosine * float(op.scale);
            out[op.count + i] = turn.sine * float(op.scale);
        }
    });
}

struct Rotate {
    float* x;
    const float* angles;
    int64_t width, pairs, size, first, inverse;
};

inline void rotate_neighbours(const Step& step, const Rotate& op) {
    step.team->for_rows(step.rows(), op.width, [&](int64_t row) {
        const float *cosines = op.angles + row * 2 * op.pairs, *sines = cosines + op.pairs;
        const float sign = op.inverse ? -1 : 1;
        for (int64_t start = op.first; start < op.width; start += op.size) {
            float* x = op.x + row * op.width + start;
            for (int64_t i = 0; i < op.pairs; i++) {
                const float even = x[2 * i], odd = x[2 * i + 1], sine = sines[i] * sign;
                x[2 * i] = even * cosines[i] + odd * -sine;
                x[2 * i + 1] = odd * cosines[i] + even * sine;
            }
        }
    });
}
