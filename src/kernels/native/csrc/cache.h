// The paged cache, laid out as the tile reads it.
//
// A block is [layers][kv_heads] pages. With the head padded to `size`, and P values in a lane, a page holds
// keys [size / P][16 tokens][P], values [16 / P][size][P], and for integers 16 key and 16 value scales.
#pragma once

#include "rowwise.h"

constexpr int MAX_HEAD = 256;
constexpr int SPAN = 128;  // the positions that attention sums at a time
constexpr float VALUE_LIMIT = 5789;  // STORED_LENGTH / sqrt(SPAN)

template <class F>
struct Pages {
    int64_t size, values, scales, bytes;  // the padded head, two offsets in a page, and its length
    const Step& step;

    explicit Pages(const Step& step) : step(step) {
        size = round_up(step.head_size, 16);
        values = BLOCK_TOKENS * size * F::BITS / 8;
        scales = 2 * values;
        bytes = scales + (IS_FLOAT<F> ? 0 : 2 * BLOCK_TOKENS * sizeof(float));
    }

    uint8_t* at(int32_t block, int64_t layer, int64_t head) const {
        return step.cache + block * step.block_bytes + (layer * step.kv_heads + head) * bytes;
    }

    void pad(const float* head, float* padded) const {
        for (int64_t i = 0; i < size; i += LANES) store(padded + i, load_some(head + i, step.head_size - i));
    }

    void write(uint8_t* page, int slot, const float* head, bool is_value) const {
        using Stored = typename F::Stored;
        constexpr int P = F::PER_LANE;
        alignas(64) float padded[MAX_HEAD];
        alignas(64) Stored stored[MAX_HEAD];
        pad(head, padded);
        if constexpr (IS_FLOAT<F>) {
            std::copy_n(padded, size, stored);
        } else {
            float limit = F::BITS == 8 ? 127 : VALUE_LIMIT;
            float scale = F::BITS == 16 && !is_value
                              ? to_inputs(padded, size, stored)
                              : quantize(padded, size, largest_magnitude(padded, size) / limit, stored);
            store(page + scales + (is_value * BLOCK_TOKENS + slot) * sizeof(float), scale);
        }
        if (is_value) {
            Stored* first = reinterpret_cast<Stored*>(page + values) + slot / P * size * P + slot % P;
            for (int64_t i = 0, count = size; i < count; i++) first[i * P] = stored[i];
        } else {
            for (int64_t i = 0, count = size / P; i < count; i++) {
                std::memcpy(page + (i * BLOCK_TOKENS + slot) * LANE_BYTES<F>, stored + i * P, LANE_BYTES<F>);
            }
        }
    }
};

template <class Body>
void with_pages(const Step& step, Body body) {
    if (step.cache_bits == 32) return body(Pages<Float32>(step));
    step.cache_bits == 16 ? body(Pages<Pairs16>(step)) : body(Pages<Pairs8>(step));
}

struct WriteCache {
    float* qkv;
    int64_t layer, heads;
    const float* angles;
    int64_t rotated_pairs;
    const float *query_norm, *key_norm;
    double eps;
};

INLINE void rotate(float* head, const float* angles, int64_t pairs) {
    for (int64_t i = 0; i < pairs; i += LANES) {
        Floats cos = load_some(angles + i, pairs - i), sin = load_some(angles + pairs + i, pairs - i);
        Floats low = load_some(head + i, pairs - i), high = load_some(head + pairs + i, pairs - i);
        store_some(head + i, low * cos - high * sin, pairs - i);
        store_some(head + pairs + i, high * cos + low * sin, pairs - i);
    }
}

inline void write_cache(const Step& step, const WriteCache& op) {
    int64_t size = step.head_size, width = (op.heads + 2 * step.kv_heads) * size;
    with_pages(step, [&](auto pages) {
        step.team->for_rows(step.rows(), 4 * width, [&](int64_t row) {
            float* qkv = op.qkv + row * width;
            for (int64_t head = 0; head < op.heads + step.kv_heads; head++) {
                const float* weight = head < op.heads ? op.query_norm : op.key_norm;
                if (weight) normalize(qkv + head * size, size, weight, op.eps);
                if (op.angles) rotate(qkv + head * size, op.angles + row * 2 * op.rotated_pairs, op.rotated_pairs);
            }
            int32_t position = step.positions[row];
            int32_t block = step.tables[step.token_tables[row] + position / BLOCK_TOKENS];
            for (int64_t head = 0; head < step.kv_heads; head++) {
                uint8_t* page = pages.at(block, op.layer, head);
                pages.write(page, position % BLOCK_TOKENS, qkv + (op.heads + head) * size, false);
                pages.write(page, position % BLOCK_TOKENS, qkv + (op.heads + step.kv_heads + head) * size, true);
            }
        });
    });
}

struct CopyBlocks {
    const int32_t* pairs;  // a count, then each source and destination
};

inline void copy_blocks(const Step& step, const CopyBlocks& op) {
    step.team->for_rows(op.pairs[0], step.block_bytes, [&](int64_t pair) {
        std::memcpy(step.cache + op.pairs[2 * pair + 2] * step.block_bytes,
                    step.cache + op.pairs[2 * pair + 1] * step.block_bytes, step.block_bytes);
    });
}
