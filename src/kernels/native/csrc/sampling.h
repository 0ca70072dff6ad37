// This kernel samples a token from each row of logits, as its `Draw` says, without sorting. One thread takes each row.
#pragma once

#include <cfloat>

#include "step.h"

constexpr int MAX_TOP_LOGPROBS = 20;
constexpr int32_t NORMALIZER = -2;  // in place of a target
constexpr int32_t NOT_FINITE = -1, NOTHING_ALLOWED = -2;

struct Draw {
    float temperature, top_p, min_p, uniform, repetition_penalty;
    int32_t top_k, target, top_count, mask, first_adjustment, adjustments;
};

struct Adjustment {
    int32_t token, repeated;
    float added;
};

struct Sample {
    const float* logits;
    int64_t vocabulary;
    const Draw* draws;
    const Adjustment* adjustments;
    const uint32_t* masks;
    int32_t* tokens;
    float* logprobs;
    int32_t* top_tokens;
    float* top_logprobs;
};

// Returns the maximum of `count` values, and sets `finite` to whether all are finite.
inline float peak_of(const float* values, int64_t count, bool& finite) {
    Floats peak = splat(-INFINITY);
    Ints largest_bits = {};
    for (int64_t i = 0; i < count; i += LANES) {
        Floats value = load_some(values + i, count - i, values[0]);
        peak = maximum(value, peak);
        largest_bits = Ints(magnitude(value)) > largest_bits ? Ints(magnitude(value)) : largest_bits;
    }
    finite = !any(largest_bits >= 0x7f800000);
    return lane_maximum(peak);
}

// Sums term(i) for each vector, in floats over short runs and in doubles across them.
template <class Term>
INLINE double sum_vectors(int64_t begin, int64_t end, Term term) {
    double total = 0;
    for (int64_t first = begin; first < end; first += 512) total += sum_of(first, std::min(first + 512, end), term);
    return total;
}

// Maps a float's bit pattern to an integer that sorts in the same order. It is its own inverse.
INLINE int32_t ordered(int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

// Returns the highest threshold in [low, high] such that the count (or SUM) of the values at or above it reaches
// `wanted`. It bisects, and each pass drops the runs of 16 values that are all below the current lower bound.
template <bool SUM>
float threshold(const float* values, int64_t count, float low, float high, double wanted, float* kept) {
    int64_t reached = ordered(load<int32_t>(&low)), beyond = ordered(load<int32_t>(&high)) + int64_t{1};
    while (beyond - reached > 1) {
        int64_t middle = reached + (beyond - reached) / 2, length = 0;
        int32_t bits = ordered(middle);
        float trial = load<float>(&bits);
        Ints is_needed = {};
        double measure = sum_vectors(0, count, [&](int64_t i) INLINED {
            const int64_t within = i & (16 - LANES);
            Floats value = load(values + i);
            store(kept + length + within, value);
            is_needed = (within ? is_needed : Ints{}) | (value >= low);
            if (within == 16 - LANES) length += any(is_needed) * 16;
            return value >= trial ? (SUM ? value : splat(1.0f)) : Floats{};
        });
        values = kept, count = length;
        if (measure >= wanted) {
            reached = middle, low = trial;
        } else {
            beyond = middle;
        }
    }
    return low;
}

inline void adjust(const Sample& op, const Draw& draw, float* logits) {
    for (int32_t i = 0; i < draw.adjustments; i++) {
        const Adjustment& adjustment = op.adjustments[draw.first_adjustment + i];
        float& logit = logits[adjustment.token];
        if (adjustment.repeated) logit = logit > 0 ? logit / draw.repetition_penalty : logit * draw.repetition_penalty;
        logit = std::min(logit + adjustment.added, FLT_MAX);
    }
    for (int64_t i = 0; draw.mask >= 0 && i < op.vocabulary; i += LANES) {
        int32_t bits = op.masks[draw.mask * ceil_div(op.vocabulary, 32) + i / 32] >> i % 32;
        store(logits + i, (splat(bits) >> lane_numbers() & 1) != 0 ? load(logits + i) : splat(-INFINITY));
    }
}

inline int32_t first_equal(const float* values, int64_t count, float wanted) {
    int64_t i = 0;
    while (i + LANES < count && !any(load(values + i) == wanted)) i += LANES;
    while (i + 1 < count && values[i] != wanted) i++;
    return i;
}

// `logits` must be padded to whole vectors with -inf. It is overwritten with the unnormalized probabilities.
inline int32_t draw_token(const Draw& draw, float* logits, int64_t count, float peak, float* spare) {
    float floor = draw.top_k ? threshold<false>(logits, count, -FLT_MAX, peak, draw.top_k, spare) : -FLT_MAX;
    float *weights = logits, inverse = 1 / draw.temperature, least = draw.min_p;
    double total = sum_vectors(0, count, [&](int64_t i) INLINED {
        Floats logit = load(logits + i), weight = logit >= floor ? exponential((logit - peak) * inverse) : Floats{};
        store(weights + i, weight);
        return weight;
    });
    if (draw.top_p < 1) {
        // Weights below this sum to less than the tail that top_p cuts, so the search can start here.
        float negligible = std::min((1.0 - draw.top_p) * total / count, 1.0);
        least = std::max(least, threshold<true>(weights, count, negligible, 1, draw.top_p * total, spare));
    }
    auto kept = [&](int64_t i) INLINED { return load(weights + i) >= least ? load(weights + i) : Floats{}; };
    double left = draw.uniform * (least > 0 ? sum_vectors(0, count, kept) : total);
    int32_t token = 0;
    for (int64_t first = 0; first < count; first += 512) {
        int64_t end = std::min(first + 512, count);
        double run = sum_vectors(first, end, kept);
        if (run <= left) {
            left -= run;
            continue;
        }
        for (int64_t i = first; i < end && left >= 0; i++) {
            if (weights[i] >= least && weights[i] > 0) token = i, left -= weights[i];
        }
        return token;
    }
    return first_equal(weights, count, 1);  // rounding carried the draw past the last token
}

inline void report_likeliest(const float* logits, int64_t count, float log_total, int32_t* tokens, float* logprobs) {
    std::fill_n(logprobs, MAX_TOP_LOGPROBS, -INFINITY);
    for (int64_t first = 0; first < count; first += LANES) {
        if (!any(load_some(logits + first, count - first, -INFINITY) > logprobs[MAX_TOP_LOGPROBS - 1])) continue;
        for (int64_t token = first; token < std::min(first + LANES, count); token++) {
            for (int place = MAX_TOP_LOGPROBS - 1; place >= 0 && logits[token] > logprobs[place]; place--) {
                int next = place + 1;
                if (next < MAX_TOP_LOGPROBS) tokens[next] = tokens[place], logprobs[next] = logprobs[place];
                tokens[place] = token, logprobs[place] = logits[token];
            }
        }
    }
    for (int place = 0; place < MAX_TOP_LOGPROBS; place++) logprobs[place] -= log_total;
}

inline void sample_row(const Sample& op, int64_t row, float* scratch) {
    const Draw& draw = op.draws[row];
    int64_t count = op.vocabulary, padded = round_up(count, 32);
    const float* logits = op.logits + row * count;
    bool finite, greedy = draw.temperature == 0;
    float peak = peak_of(logits, count, finite);
    int32_t& token = op.tokens[row] = NOT_FINITE;
    if (!finite) return;

    if (greedy && !draw.adjustments && draw.mask < 0) {
        token = first_equal(logits, count, peak);
    } else {
        std::fill(std::copy_n(logits, count, scratch), scratch + padded, -INFINITY);
        adjust(op, draw, scratch);
        float highest = draw.adjustments || draw.mask >= 0 ? peak_of(scratch, padded, finite) : peak;
        token = highest == -INFINITY ? NOTHING_ALLOWED
                : greedy             ? first_equal(scratch, count, highest)
                                     : draw_token(draw, scratch, padded, highest, scratch + padded);
    }
    if (draw.top_count < 0) return;
    float log_total = peak + logarithm(sum_vectors(0, count, [&](int64_t i) INLINED {
                          return exponential(load_some(logits + i, count - i, -INFINITY) - peak);
                      }));
    const float scored = draw.target == NORMALIZER ? 0 : logits[draw.target >= 0 ? draw.target : std::max(token, 0)];
    op.logprobs[row] = scored - log_total;
    if (draw.top_count) {
        report_likeliest(logits, count, log_total, op.top_tokens + row * MAX_TOP_LOGPROBS,
                         op.top_logprobs + row * MAX_TOP_LOGPROBS);
    }
}

inline void sample(const Step& step, const Sample& op) {
    step.team->run(step.rows(true), 1, [&](int64_t row, int64_t, int thread) {
        sample_row(op, row, reinterpret_cast<float*>(step.scratch) + 2 * thread * round_up(op.vocabulary, 32));
    });
}
