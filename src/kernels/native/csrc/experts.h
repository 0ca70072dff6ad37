// A mixture of experts. Each expert multiplies all of its tokens at once, and a token's experts are summed
// in the order of their numbers.
#pragma once

#include "linear.h"

struct Route {
    int32_t* chosen;
    float* shares;
    float* scores;  // [tokens, experts], overwritten
    int64_t experts, top_k, normalize;
};

inline void route(const Step& step, const Route& op) {
    step.team->for_rows(step.rows(), 8 * op.experts * op.top_k, [&](int64_t row) {
        float *scores = op.scores + row * op.experts, *shares = op.shares + row * op.top_k;
        float peak = *std::max_element(scores, scores + op.experts), total = 0, taken = 0;
        for (int64_t e = 0; e < op.experts; e++) total += scores[e] = std::exp(scores[e] - peak);
        // NaN scores still choose top_k different experts, and so reach the output.
        constexpr float CHOSEN = -1;
        for (int64_t k = 0; k < op.top_k; k++) {
            int64_t best = -1;
            for (int64_t e = 0; e < op.experts; e++) {
                if (scores[e] != CHOSEN && (best < 0 || scores[e] > scores[best])) best = e;
            }
            op.chosen[row * op.top_k + k] = best;
            taken += shares[k] = scores[best];
            scores[best] = CHOSEN;
        }
        for (int64_t k = 0; k < op.top_k; k++) shares[k] /= op.normalize ? taken : total;
    });
}

struct Experts {
    float* out;
    const float* x;
    const int32_t* chosen;
    const float* shares;
    const Matrix *const *up, *const *down;
    int64_t count, top_k;
    Activation activation;
    // For one expert at a time, with a row for each of its tokens.
    float *hidden, *result, *member_shares;
    int32_t* members;
};

inline void experts(const Step& step, const Experts& op) {
    int64_t width = op.down[0]->outputs, choices = step.rows() * op.top_k;
    step.team->for_rows(step.rows(), width, [&](int64_t row) { std::fill_n(op.out + row * width, width, 0.0f); });
    for (int64_t e = 0; e < op.count; e++) {
        int64_t rows = 0;
        for (int64_t choice = 0; choice < choices; choice++) {
            if (op.chosen[choice] != e) continue;
            op.members[rows] = choice / op.top_k;
            op.member_shares[rows++] = op.shares[choice];
        }
        if (!rows) continue;
        multiply(step, {op.hidden, op.x, op.up[e], op.down[e], false, op.activation, 0}, rows, op.members);
        multiply(step, {op.result, op.hidden, op.down[e], op.down[e], false, NONE, 0}, rows);
        step.team->for_rows(rows, width, [&](int64_t row) {
            float share = op.member_shares[row], *out = op.out + op.members[row] * width;
            for (int64_t i = 0; i < width; i++) out[i] += share * op.result[row * width + i];
        });
    }
}
