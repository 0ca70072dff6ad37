// Kernels that treat each token by itself: embedding, norms, copies and rotary angles.
#pragma once

#include "coded.h"
#include "step.h"

struct Embed {
    float* out;
    const Matrix* table;
    double scale;
    int64_t by_position;
};

// Calls body(k, weight) along one row.
template <class Body>
void read_row(const Matrix& table, int64_t row, Body body) {
    const int column = row % PANEL / LANES * LANES, lane = row % LANES;
    for (int64_t first = 0; table.encoding && first < table.depth; first += CHUNK) {
        CodedChunk(table, row / PANEL, first).for_weights(column, column + LANES, [&](int64_t k, int, Floats weights) {
            if (first + k < table.columns) body(first + k, weights[lane]);
        });
    }
    if (table.encoding) return;
    table.with_format([&](auto format) {
        using F = decltype(format);
        for (int64_t first = 0; first < table.columns; first += table.group) {
            const uint8_t* group = table.group_at<F>(row / PANEL, first);
            for (int64_t k = first; k < std::min(first + table.group, table.columns); k++) {
                body(k, dequantize<F>(group, k - first, column)[lane]);
            }
        }
    });
}

inline void embed(const Step& step, const Embed& op) {
    step.team->for_rows(step.rows(), 8 * op.table->columns, [&](int64_t row) {
        int32_t id = op.by_position ? step.positions[row] : step.tokens[row];
        if (id < 0) id = std::max(step.last_sampled[-1 - id], 0);
        float* out = op.out + row * op.table->columns;
        read_row(*op.table, id, [&](int64_t k, float value) {
            out[k] = op.by_position ? out[k] + value : value * float(op.scale);
        });
    });
}

// In place. Sums run down each lane and then across the lanes.
INLINE void normalize(float* x, int64_t width, const float* weight, float eps, const float* bias = nullptr,
                      bool centered = false) {
    if (centered) {
        Floats sum = {};
        for (int64_t i = 0; i < width; i += LANES) sum += load_some(x + i, width - i);
        float mean = lane_sum(sum) / width;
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
    int64_t width, centered, per_logit_row;
    double eps, delta_scale;
};

inline void norm(const Step& step, const Norm& op) {
    step.team->for_rows(step.rows(op.per_logit_row), op.width, [&](int64_t row) {
        int64_t width = op.width, source = (op.per_logit_row ? step.logit_rows[row] : row) * width;
        float *out = op.out + row * width, *x = op.x + source;
        float scale = op.delta_scale, rescale = op.rescale ? *op.rescale : 1;
        for (int64_t i = 0; i < width; i++) out[i] = op.delta ? (x[i] + op.delta[source + i] * scale) * rescale : x[i];
        if (op.delta && !op.per_logit_row) std::copy_n(out, width, x);
        if (op.weight) normalize(out, width, op.weight, op.eps, op.bias, op.centered);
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

struct Angles {
    float* out;
    const float* frequencies;
    int64_t count;
    double scale;
};

inline void angles(const Step& step, const Angles& op) {
    step.team->for_rows(step.rows(), 32 * op.count, [&](int64_t row) {
        float* out = op.out + row * 2 * op.count;
        for (int64_t i = 0; i < op.count; i++) {
            float angle = float(step.positions[row]) * op.frequencies[i];
            out[i] = std::cos(angle) * float(op.scale);
            out[op.count + i] = std::sin(angle) * float(op.scale);
        }
    });
}
