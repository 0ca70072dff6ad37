// These kernels serve models with several residual streams. Sums over streams run first to last.
#pragma once

#include "step.h"

constexpr int MAX_STREAMS = 8;

struct Mix {
    float* out;
    const float *x, *weights;
    int64_t size, outputs, inputs, weights_width, column, add;
    double scale;
};

inline void mix(const Step& step, const Mix& op) {
    const int64_t size = op.size;
    step.team->for_rows(step.rows() * op.outputs, op.inputs * size / 2 + 1, [&](int64_t task) {
        const int64_t row = task / op.outputs, first = row * op.weights_width + op.column + task % op.outputs;
        const float* x = op.x + row * op.inputs * size;
        float *out = op.out + task * size, weights[MAX_STREAMS];
        for (int64_t i = 0; i < op.inputs; i++) {
            weights[i] = float(op.scale) * (op.weights ? op.weights[first + i * op.outputs] : 1);
        }
        for (int64_t k = 0; k < size; k += LANES) {
            Floats sum = op.add ? load_some(out + k, size - k) : Floats{};
            for (int64_t i = 0; i < op.inputs; i++) {
                sum = multiply_add(splat(weights[i]), load_some(x + i * size + k, size - k), sum);
            }
            store_some(out + k, sum, size - k);
        }
    });
}

struct StreamWeights {
    float* x;
    const float *scales, *biases;
    int64_t width, streams, iterations;
    double eps;
};

// Divides each line of a square matrix by its sum plus eps. Lines are `apart`, and their elements `along`.
inline void normalize_lines(float* matrix, int64_t count, int64_t apart, int64_t along, float eps) {
    for (float* line = matrix; line < matrix + count * apart; line += apart) {
        float total = 0;
        for (int64_t i = 0; i < count; i++) total += line[i * along];
        for (int64_t i = 0; i < count; i++) line[i * along] /= total + eps;
    }
}

inline void stream_weights(const Step& step, const StreamWeights& op) {
    const int64_t n = op.streams;
    const float eps = op.eps;
    step.team->for_rows(step.rows(), 128 * op.width, [&](int64_t row) {
        float *x = op.x + row * op.width, *matrix = x + std::min(op.width, 2 * n);
        for (int64_t i = 0; i < op.width; i++) {
            const float y = x[i] * op.scales[std::min<int64_t>(i / n, 2)] + op.biases[i];
            x[i] = i < n ? sigmoid(y) + eps : i < 2 * n ? 2 * sigmoid(y) : y;
        }
        if (op.width == n) return;
        for (float* line = matrix; line < matrix + n * n; line += n) {
            const float peak = *std::max_element(line, line + n);
            for (int64_t i = 0; i < n; i++) line[i] = exponential(line[i] - peak);
        }
        normalize_lines(matrix, n, n, 1, 0);
        for (int64_t i = 0; i < n * n; i++) matrix[i] += eps;
        for (int64_t iteration = 0; iteration < op.iterations; iteration++) {
            if (iteration) normalize_lines(matrix, n, n, 1, eps);
            normalize_lines(matrix, n, 1, n, eps);
        }
    });
}

struct Similarity {
    float* out;
    const float *x, *y;
    int64_t runs, size;
    double floor;
};

inline void similarity(const Step& step, const Similarity& op) {
    const int64_t size = op.size;
    step.team->for_rows(step.rows() * op.runs, size, [&](int64_t run) {
        const float *x = op.x + run * size, *y = op.y + run * size;
        auto product = [&](int64_t i) INLINED { return load_some(x + i, size - i) * load_some(y + i, size - i); };
        const float dot = sum_of(0, size, product) / std::sqrt(float(size));
        op.out[run] = sigmoid(dot == 0 ? 0 : std::copysign(std::sqrt(std::max(std::fabs(dot), float(op.floor))), dot));
    });
}
