// This kernel runs the gated delta rule or Mamba-2, a token at a time. Sums run over the key's elements, first to last.
//
// The columns of a head's state are independent, so the state is cut into strips that fit in L1, and stored as
// [heads][strips][key_size][a strip's columns]. A task takes one strip through all of a span's tokens.
#pragma once

#include "cache.h"
#include "state.h"

struct Scan {
    float *out, *qkv, *gates;
    const State* state;
    const float *rates, *biases, *skips;  // only Mamba-2 has skips
    int64_t heads, key_heads, key_size, value_size;
    double eps;

    int64_t qkv_width() const { return 2 * key_heads * key_size + heads * value_size; }
};

constexpr int MAX_SCAN_KEY = 256;
constexpr int STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LANES;

// Normalizes a token's queries and keys (delta rule only), and turns its gates into strengths and decays, in place.
inline void prepare_token(const Scan& op, int64_t row) {
    for (int64_t head = 0; !op.skips && head < 2 * op.key_heads; head++) {
        float* x = op.qkv + row * op.qkv_width() + head * op.key_size;
        float scale = 1 / std::sqrt(sum_of_squares(x, op.key_size) + float(op.eps));
        if (head < op.key_heads) scale /= std::sqrt(float(op.key_size));
        for (int64_t i = 0; i < op.key_size; i++) x[i] *= scale;
    }
    float *strengths = op.gates + row * 2 * op.heads, *decays = strengths + op.heads;
    for (int64_t head = 0; head < op.heads; head++) {
        float interval = softplus(decays[head] + op.biases[head]);
        strengths[head] = op.skips ? interval : 1 / (1 + exponential(-strengths[head]));
        decays[head] = exponential(-op.rates[head] * interval);
    }
}

// For each token, one pass over the strip updates it, multiplies it by that token's query, and for the delta rule
// multiplies it by the next token's key.
template <int V, bool DELTA>
void scan_strip(const Step& step, const Scan& op, int64_t span, int64_t head, int64_t column) {
    const SpanHeader& header = step.spans[span];
    const int64_t size = op.key_size, width = op.qkv_width(), columns = op.value_size - column;
    const int64_t first = (head * round_up(op.value_size, 16) + column) * size;
    const float* query = op.qkv + header.first_row * width + head / (op.heads / op.key_heads) * size;
    const float* key = query + op.key_heads * size;
    alignas(64) float strip[MAX_SCAN_KEY * V * LANES];
    op.state->read(step, span, first, size * V * LANES, strip);

    Floats recalled[V] = {};
    for (int64_t i = 0; DELTA && i < size; i++) {
        UNROLL for (int v = 0; v < V; v++) {
            recalled[v] = multiply_add(splat(key[i]), load(strip + (i * V + v) * LANES), recalled[v]);
        }
    }
    for (int64_t token = 0; token < header.rows; token++, query += width, key += width) {
        int64_t row = header.first_row + token;
        const float* value = op.qkv + row * width + 2 * op.key_heads * size + head * op.value_size + column;
        const float* next_key = token + 1 < header.rows ? key + width : key;
        float strength = op.gates[row * 2 * op.heads + head], decay = op.gates[(row * 2 + 1) * op.heads + head];
        Floats change[V], result[V] = {};
        UNROLL for (int v = 0; v < V; v++) {
            Floats own = load_some(value + v * LANES, columns - v * LANES);
            change[v] = (DELTA ? own - recalled[v] * decay : own) * strength;
            if (!DELTA) result[v] = own * op.skips[head];
            recalled[v] = Floats{};
        }
        for (int64_t i = 0; i < size; i++) {
            Floats k = splat(key[i]), q = splat(query[i]), next_k = splat(next_key[i]);
            UNROLL for (int v = 0; v < V; v++) {
                Floats updated = multiply_add(k, change[v], load(strip + (i * V + v) * LANES) * decay);
                store(strip + (i * V + v) * LANES, updated);
                result[v] = multiply_add(q, updated, result[v]);
                if (DELTA) recalled[v] = multiply_add(next_k, updated, recalled[v]);
            }
        }
        float* out = op.out + (row * op.heads + head) * op.value_size + column;
        UNROLL for (int v = 0; v < V; v++) store_some(out + v * LANES, result[v], columns - v * LANES);
        if (token + 1 == header.state_rows) op.state->write(step, span, first, size * V * LANES, strip);
    }
}

inline void scan(const Step& step, const Scan& op) {
    step.team->for_rows(step.rows(), op.qkv_width(), [&](int64_t row) { prepare_token(op, row); });
    int64_t spans = step.counts->spans, padded = round_up(op.value_size, 16), strips = ceil_div(padded, STRIP);
    // Tasks are ordered by head, so that every thread gets an equal part of the long spans.
    step.team->run(op.heads * spans * strips, 1, [&](int64_t task, int64_t, int) {
        int64_t column = task % strips * STRIP;
        with_constant<STRIP_VECTORS>((padded - column) / LANES, [&](auto vectors) {
            auto take_strip = op.skips ? scan_strip<vectors(), false> : scan_strip<vectors(), true>;
            take_strip(step, op, task / strips % spans, task / strips / spans, column);
        });
    });
}
