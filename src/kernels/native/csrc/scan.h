// This kernel runs a delta rule or Mamba-2, a token at a time. Sums run over the key's elements, first to last.
//
// The columns of a head's state are independent, so the state is cut into strips that fit in L1, and stored as
// [heads][strips][key_size][a strip's columns]. A task takes one strip through all of a span's tokens.
#pragma once

#include "cache.h"
#include "state.h"

enum ScanRule : int64_t { DELTA_RULE, CHANNEL_DELTA_RULE, MAMBA2 };

struct Scan {
    float *out, *qkv, *gates;
    const State* state;
    const float *rates, *biases, *skips;  // only Mamba-2 has skips
    int64_t heads, key_heads, key_size, value_size;
    ScanRule rule;
    double eps, floor;

    int64_t decays() const { return rule == CHANNEL_DELTA_RULE ? key_size : 1; }  // for each head
    int64_t gates_width() const { return heads * (1 + decays()); }
    int64_t qkv_width() const { return 2 * key_heads * key_size + heads * value_size; }
};

constexpr int MAX_SCAN_KEY = 256;
constexpr int STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LANES;

// Normalizes a token's queries and keys (delta rule only), and turns its gates into strengths and decays, in place.
inline void prepare_token(const Scan& op, int64_t row) {
    for (int64_t head = 0; op.rule != MAMBA2 && head < 2 * op.key_heads; head++) {
        float* x = op.qkv + row * op.qkv_width() + head * op.key_size;
        float scale = 1 / std::sqrt(sum_of_squares(x, op.key_size) + float(op.eps));
        if (head < op.key_heads) scale /= std::sqrt(float(op.key_size));
        for (int64_t i = 0; i < op.key_size; i++) x[i] *= scale;
    }
    float *strengths = op.gates + row * op.gates_width(), *decays = strengths + op.heads;
    for (int64_t head = 0; head < op.heads; head++) {
        float interval = 0;
        for (int64_t i = head * op.decays(); i < (head + 1) * op.decays(); i++) {
            const float biased = decays[i] + op.biases[i];
            if (op.floor) {
                decays[i] = exponential(float(op.floor) * sigmoid(op.rates[head] * biased));
            } else {
                interval = softplus(biased);
                decays[i] = exponential(-op.rates[head] * interval);
            }
        }
        strengths[head] = op.rule == MAMBA2 ? interval : sigmoid(strengths[head]);
    }
}

// For each token, one pass over the strip updates it, multiplies it by that token's query, and for the delta rule
// multiplies it by the next token's key. Where each row has its own decay, that key is multiplied by the next decays.
template <int V, ScanRule RULE>
void scan_strip(const Step& step, const Scan& op, int64_t span, int64_t head, int64_t column) {
    constexpr bool DELTA = RULE != MAMBA2, BY_CHANNEL = RULE == CHANNEL_DELTA_RULE;
    const SpanHeader& header = step.spans[span];
    const int64_t size = op.key_size, width = op.qkv_width(), columns = op.value_size - column;
    const int64_t first = (head * round_up(op.value_size, 16) + column) * size;
    const float* query = op.qkv + header.first_row * width + head / (op.heads / op.key_heads) * size;
    const float* key = query + op.key_heads * size;
    const float* decays = op.gates + header.first_row * op.gates_width() + op.heads + head * op.decays();
    alignas(64) float strip[MAX_SCAN_KEY * V * LANES];
    op.state->read(step, span, first, size * V * LANES, strip);

    Floats recalled[V] = {};
    for (int64_t i = 0; DELTA && i < size; i++) {
        Floats k = splat(BY_CHANNEL ? key[i] * decays[i] : key[i]);
        UNROLL for (int v = 0; v < V; v++) {
            recalled[v] = multiply_add(k, load(strip + (i * V + v) * LANES), recalled[v]);
        }
    }
    for (int64_t token = 0; token < header.rows; token++, query += width, key += width, decays += op.gates_width()) {
        int64_t row = header.first_row + token;
        const float* value = op.qkv + row * width + 2 * op.key_heads * size + head * op.value_size + column;
        const float* next_key = token + 1 < header.rows ? key + width : key;
        const float* next_decays = token + 1 < header.rows ? decays + op.gates_width() : decays;
        const float strength = op.gates[row * op.gates_width() + head], decay = BY_CHANNEL ? 1 : *decays;
        Floats change[V], result[V] = {};
        UNROLL for (int v = 0; v < V; v++) {
            Floats own = load_some(value + v * LANES, columns - v * LANES);
            change[v] = (DELTA ? own - recalled[v] * decay : own) * strength;
            if (!DELTA) result[v] = own * op.skips[head];
            recalled[v] = Floats{};
        }
        for (int64_t i = 0; i < size; i++) {
            Floats k = splat(key[i]), q = splat(query[i]), kept = splat(BY_CHANNEL ? decays[i] : decay);
            Floats next_k = splat(BY_CHANNEL ? next_key[i] * next_decays[i] : next_key[i]);
            UNROLL for (int v = 0; v < V; v++) {
                Floats updated = multiply_add(k, change[v], load(strip + (i * V + v) * LANES) * kept);
                store(strip + (i * V + v) * LANES, updated);
                result[v] = multiply_add(q, updated, result[v]);
                if (DELTA) recalled[v] = multiply_add(next_k, updated, recalled[v]);
            }
        }
        float* out = op.out + (row * op.heads + head) * op.value_size + column;
        UNROLL for (int v = 0; v < V; v++) store_some(out + v * LANES, result[v], columns - v * LANES);
        const int64_t slot = header.state_slot(token);
        if (slot >= 0) op.state->write(step, span, slot, first, size * V * LANES, strip);
    }
}

inline void scan(const Step& step, const Scan& op) {
    step.team->for_rows(step.rows(), op.qkv_width(), [&](int64_t row) { prepare_token(op, row); });
    int64_t spans = step.counts->spans, padded = round_up(op.value_size, 16), strips = ceil_div(padded, STRIP);
    // Tasks are ordered by head, so that every thread gets an equal part of the long spans.
    step.team->run(op.heads * spans * strips, 1, [&](int64_t task, int64_t, int) {
        int64_t column = task % strips * STRIP;
        with_constant<STRIP_VECTORS>((padded - column) / LANES, [&](auto vectors) {
            auto take_strip = op.rule == MAMBA2       ? scan_strip<vectors(), MAMBA2>
                              : op.rule == DELTA_RULE ? scan_strip<vectors(), DELTA_RULE>
                                                      : scan_strip<vectors(), CHANNEL_DELTA_RULE>;
            take_strip(step, op, task / strips % spans, task / strips / spans, column);
        });
    });
}
