// A mixture of experts. Each expert multiplies all of its tokens at once, and a token's experts are summed
// in the order of their numbers.
#pragma once

#include "linear.h"

struct Experts {
    float* out;
    const float* x;
    float* router;  // [tokens, count]. It becomes each expert's share of the token, or -1 if not chosen.
    const Matrix *const *up, *const *down;
    int64_t count, top_k, normalize;
    Activation activation;
    float *hidden, *result;  // one expert's
    int32_t* picked;
};

inline void route(float* scores, const Experts& op) {
    float peak = *std::max_element(scores, scores + op.count), total = 0, chosen = 0;
    for (int64_t e = 0; e < op.count; e++) total += scores[e] = std::exp(scores[e] - peak);
    // The sign marks those taken so far. NaN scores still choose top_k experts, and so reach the output.
    for (int64_t k = 0; k < op.top_k; k++) {
        int64_t best = -1;
        for (int64_t e = 0; e < op.count; e++) {
            if (!k) scores[e] = std::fabs(scores[e]);
            if (!std::signbit(scores[e]) && (best < 0 || scores[e] > scores[best])) best = e;
        }
        chosen += scores[best];
        scores[best] = -scores[best];
    }
    for (int64_t e = 0; e < op.count; e++) {
        scores[e] = std::signbit(scores[e]) ? -scores[e] / (op.normalize ? chosen : total) : -1;
    }
}

inline void experts(const Step& step, const Experts& op) {
    int64_t width = op.down[0]->outputs;
    step.team->for_rows(step.rows(), width, [&](int64_t row) {
        route(op.router + row * op.count, op);
        std::fill_n(op.out + row * width, width, 0.0f);
    });
    for (int64_t e = 0; e < op.count; e++) {
        int64_t rows = 0;
        for (int64_t row = 0; row < step.rows(); row++) {
            if (op.router[row * op.count + e] != -1) op.picked[rows++] = row;
        }
        if (!rows) continue;
        multiply(step, {op.hidden, op.x, op.up[e], op.down[e], false, op.activation, 0}, rows, op.picked);
        multiply(step, {op.result, op.hidden, op.down[e], op.down[e], false, NONE, 0}, rows);
        step.team->for_rows(rows, width, [&](int64_t row) {
            float share = op.router[op.picked[row] * op.count + e], *out = op.out + op.picked[row] * width;
            for (int64_t i = 0; i < width; i++) out[i] += share * op.result[row * width + i];
        });
    }
}
