// These are the mixture-of-experts kernels. Each expert multiplies all of its tokens at once, and a token's expert
// outputs are summed in order of expert index.
#pragma once

#include "linear.h"

constexpr int MAX_EXPERTS = 4096;

enum Scoring : int64_t { BY_SOFTMAX, BY_SIGMOID, BY_SQRT_SOFTPLUS };

struct Route {
    int32_t* chosen;
    float* shares;
    float* scores;  // [tokens, experts], overwritten
    const float *bias, *scales, *assigned;
    int64_t experts, top_k, normalize, groups, top_groups, group_leaders;
    Scoring scoring;
    double eps;
};

// Returns the index of the first maximum, and sets that entry to -inf.
inline int64_t take_best(float* ranks, int64_t count) {
    float* best = std::max_element(ranks, ranks + count);
    *best = -INFINITY;
    return best - ranks;
}

inline void close_groups(const Route& op, float* ranks) {
    int64_t size = op.experts / op.groups;
    float group_ranks[MAX_EXPERTS], members[MAX_EXPERTS];
    for (int64_t group = 0; group < op.groups; group++) {
        std::copy_n(ranks + group * size, size, members);
        group_ranks[group] = 0;
        for (int64_t i = 0; i < op.group_leaders; i++) {
            group_ranks[group] += ranks[group * size + take_best(members, size)];
        }
    }
    for (int64_t i = 0; i < op.top_groups; i++) take_best(group_ranks, op.groups);
    for (int64_t group = 0; group < op.groups; group++) {
        if (group_ranks[group] != -INFINITY) std::fill_n(ranks + group * size, size, -INFINITY);
    }
}

inline void route(const Step& step, const Route& op) {
    step.team->for_rows(step.rows(), 8 * op.experts * op.top_k, [&](int64_t row) {
        float *weights = op.scores + row * op.experts, *shares = op.shares + row * op.top_k;
        int32_t* chosen = op.chosen + row * op.top_k;
        float peak = *std::max_element(weights, weights + op.experts), total = 0, taken = 0, ranks[MAX_EXPERTS];
        for (int64_t e = 0; op.scoring != BY_SQRT_SOFTPLUS && e < op.experts; e += LANES) {
            Floats score = load_some(weights + e, op.experts - e);
            store_some(weights + e, op.scoring == BY_SIGMOID ? activate(score, SIGMOID, 0) : exponential(score - peak),
                       op.experts - e);
        }
        for (int64_t e = 0; e < op.experts; e++) {
            if (op.scoring == BY_SQRT_SOFTPLUS) weights[e] = std::sqrt(softplus(weights[e]));
            total += weights[e];
            ranks[e] = op.bias ? weights[e] + op.bias[e] : weights[e];
            if (op.assigned) weights[e] *= ranks[e] = op.assigned[row * op.experts + e];
            // NaN scores must still choose top_k distinct experts, so that the NaN reaches the output.
            if (!std::isfinite(ranks[e])) ranks[e] = 1e30f;
        }
        if (op.top_groups < op.groups) close_groups(op, ranks);
        for (int64_t k = 0; k < op.top_k; k++) {
            chosen[k] = take_best(ranks, op.experts);
            taken += shares[k] = weights[chosen[k]];
        }
        if (op.scoring != BY_SOFTMAX) total = 1;
        for (int64_t k = 0; k < op.top_k; k++) {
            shares[k] /= op.normalize ? taken + float(op.eps) : total;
            if (op.scales) shares[k] *= op.scales[chosen[k]];
        }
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
    double cap;
    // Scratch for one expert at a time, with a row for each of its tokens.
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
        multiply(step, {op.hidden, op.x, op.up[e], op.down[e], false, op.activation, op.cap}, rows, op.members);
        multiply(step, {op.result, op.hidden, op.down[e], op.down[e], false, NONE, 0}, rows);
        step.team->for_rows(rows, width, [&](int64_t row) {
            float share = op.member_shares[row], *out = op.out + op.members[row] * width;
            for (int64_t i = 0; i < width; i++) out[i] += share * op.result[row * width + i];
        });
    }
}
