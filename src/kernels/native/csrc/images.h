// These kernels move an image's rows in and out of tables, and prepare its patches. Each treats tokens independently.
#pragma once

#include "activation.h"
#include "step.h"

struct EmbedBag {
    float* out;
    const float *x, *table;
    int64_t column, count, width, x_width;
};

inline void embed_bag(const Step& step, const EmbedBag& op) {
    step.team->for_rows(step.rows(), op.count * op.width, [&](int64_t row) {
        const float* bag = op.x + row * op.x_width + op.column;
        float* out = op.out + row * op.width;
        for (int64_t term = 0; term < op.count; term++) {
            const float *entry = op.table + int64_t(bag[term]) * op.width, weight = bag[op.count + term];
            for (int64_t i = 0; i < op.width; i++) out[i] += entry[i] * weight;
        }
    });
}

struct ReadRows {
    float* out;
    const float* table;
    int64_t stride, column, terms, add, width;
    double scale;
};

inline void read_rows(const Step& step, const ReadRows& op) {
    step.team->for_rows(step.rows(), op.terms * op.width, [&](int64_t row) {
        const int64_t at = step.image_word(TABLE_ROW, row), width = op.width;
        if (at < 0) return;
        const float* runs = op.table + at * op.stride + op.column;
        float* out = op.out + row * width;
        for (int64_t i = 0; i < width; i += LANES) {
            Floats sum = load_some(runs + i, width - i);
            for (int64_t term = 1; term < op.terms; term++) sum += load_some(runs + term * width + i, width - i);
            sum *= float(op.scale);
            store_some(out + i, op.add ? load_some(out + i, width - i) + sum : sum, width - i);
        }
    });
}

struct WriteRows {
    float* table;
    const float* x;
    int64_t width, x_width;
};

inline void write_rows(const Step& step, const WriteRows& op) {
    step.team->for_rows(step.rows(), op.width, [&](int64_t row) {
        const int64_t at = step.image_word(TABLE_ROW, row);
        if (at >= 0) std::copy_n(op.x + row * op.x_width, op.width, op.table + at * op.width);
    });
}

struct Affine {
    float* out;
    const float *x, *shift, *scale, *low, *high;
    int64_t width, x_width;
};

inline void affine(const Step& step, const Affine& op) {
    const float low = op.low ? *op.low : -INFINITY, high = op.high ? *op.high : INFINITY;
    step.team->for_rows(step.rows(), op.width, [&](int64_t row) {
        for (int64_t i = 0; i < op.width; i += LANES) {
            const int64_t left = op.width - i;
            Floats y = load_some(op.x + row * op.x_width + i, left);
            if (op.shift) y += load_some(op.shift + i, left);
            if (op.scale) y *= load_some(op.scale + i, left);
            store_some(op.out + row * op.width + i, at_most(at_least(y, low), high), left);
        }
    });
}
