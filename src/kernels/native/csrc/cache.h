// The paged KV cache is laid out the way the register tile reads it.
//
// A layer's part of a block has a page for each KV head. With head sizes padded to 16, and P values in a lane, a page
// holds keys [key_size / P][16 tokens][P], then values [16 / P][value_size][P], and for integer formats 16 key scales
// and 16 value scales. An MLA (latent) value is the end of its key, and is not stored again.
//
// Reading one token of that would touch the whole page. So a sparse page holds one entry after another: its key, its
// value and their two scales.
#pragma once

#include "rowwise.h"

constexpr int MAX_HEAD = 576;
constexpr int STRETCH = 128;  // how many positions attention sums at a time
constexpr float VALUE_LIMIT = 5789;  // STORED_LENGTH / sqrt(STRETCH)

struct Pages {
    int64_t table, offset, kv_heads, key_size, value_size, window, latent, sparse, stride, slots;

    int64_t last_position_of(int64_t entry) const { return (entry + 1) * stride - 1; }
};

INLINE void pad_head(const float* head, int64_t size, float* padded) {
    for (int64_t i = 0; i < round_up(size, 16); i += LANES) store(padded + i, load_some(head + i, size - i));
}

template <class F>
struct PagesAs {
    const Step& step;
    const Pages& layer;
    const int64_t key_size = round_up(layer.key_size, 16), value_size = round_up(layer.value_size, 16);
    // The byte offsets of the values and the scales within a page, and the page's size.
    const int64_t values = BLOCK_TOKENS * key_size * F::BITS / 8;
    const int64_t scales = values + (layer.latent ? 0 : BLOCK_TOKENS * value_size * F::BITS / 8);
    const int64_t bytes = scales + (IS_FLOAT<F> ? 0 : 2 * BLOCK_TOKENS * sizeof(float));
    const int64_t entry_bytes = bytes / BLOCK_TOKENS;  // in an entry, the offsets are as much smaller

    uint8_t* at(int64_t span, int64_t page, int64_t head) const {
        return step.block(layer.table, span, page) + layer.offset + head * bytes;
    }

    // Returns the entry of a sparse page that the token at `position` writes.
    uint8_t* entry_at(int64_t span, int64_t position, int64_t head) const {
        const int64_t slot = head * layer.slots + uint32_t(position % BLOCK_TOKENS) / uint32_t(layer.stride);
        return step.block(layer.table, span, position / BLOCK_TOKENS) + layer.offset + slot * entry_bytes;
    }

    float key_scale_of(const uint8_t* entry) const {
        return IS_FLOAT<F> ? 1 : load<float>(entry + scales / BLOCK_TOKENS);
    }

    // Returns the smallest scale that can't overflow. Keys are summed over their elements, and values over a stretch.
    float least_scale(const float* head, int64_t size, bool is_value) const {
        if (F::BITS == 8) return largest_magnitude(head, size) / 127;
        if (is_value) return largest_magnitude(head, size) / VALUE_LIMIT;
        float for_keys = std::sqrt(sum_of_squares(head, size)) * (1 / INPUT_LENGTH);
        return layer.latent ? std::max(largest_magnitude(head, size) / VALUE_LIMIT, for_keys) : for_keys;
    }

    // Transposes `count` elements of a page's latent values, from `first`, into the layout of ordinary values.
    void turn_latents(const uint8_t* page, int64_t first, int64_t count, uint8_t* to) const {
        // A square is P elements of P tokens. It moves as a unit, and for pairs its two off-diagonal values swap.
        using Square = std::conditional_t<F::BITS == 16, uint64_t, uint32_t>;
        constexpr int P = F::PER_LANE;
        constexpr Square SECOND = P == 1 ? 0 : ((Square{1} << F::BITS % 32) - 1) << F::BITS % 32;
        const uint8_t* from = page + (layer.key_size - layer.value_size + first) / P * BLOCK_TOKENS * LANE_BYTES<F>;
        int64_t real = std::min(count, layer.value_size - first);
        for (int64_t token = 0; token < BLOCK_TOKENS / P; token++) {
            for (int64_t i = 0; i < count / P; i++) {
                Square square = i < real / P ? load<Square>(from + (i * BLOCK_TOKENS / P + token) * sizeof(Square)) : 0;
                Square swap = (square ^ square >> F::BITS % 32) & SECOND;
                store(to + (token * count / P + i) * sizeof(Square), Square(square ^ swap ^ swap << F::BITS % 32));
            }
        }
    }

    // Converts a token's key and value to an entry.
    void encode(const float* key, const float* value, uint8_t* entry) const {
        for (int is_value = 0; is_value < (layer.latent ? 1 : 2); is_value++) {
            const int64_t size = is_value ? value_size : key_size;
            auto* stored = reinterpret_cast<typename F::Stored*>(entry + (is_value ? values / BLOCK_TOKENS : 0));
            alignas(64) float padded[MAX_HEAD];
            pad_head(is_value ? value : key, is_value ? layer.value_size : layer.key_size, padded);
            if constexpr (IS_FLOAT<F>) {
                std::copy_n(padded, size, stored);
            } else {
                float scale = quantize(padded, size, least_scale(padded, size, is_value), stored);
                if (!is_value) store(entry + scales / BLOCK_TOKENS, scale);
                if (is_value || layer.latent) store(entry + scales / BLOCK_TOKENS + sizeof(float), scale);
            }
        }
    }

    // Puts an entry in a slot of a page that is not sparse.
    void insert(const uint8_t* entry, uint8_t* page, int slot) const {
        using Stored = typename F::Stored;
        constexpr int P = F::PER_LANE;
        for (int64_t i = 0, lanes = key_size / P; i < lanes; i++) {
            std::memcpy(page + (i * BLOCK_TOKENS + slot) * LANE_BYTES<F>, entry + i * LANE_BYTES<F>, LANE_BYTES<F>);
        }
        const uint8_t* value = entry + values / BLOCK_TOKENS;
        Stored* first = reinterpret_cast<Stored*>(page + values) + slot / P * value_size * P + slot % P;
        for (int64_t i = 0, size = layer.latent ? 0 : value_size; i < size; i++) {
            first[i * P] = load<Stored>(value + i * sizeof(Stored));
        }
        for (int side = 0; !IS_FLOAT<F> && side < 2; side++) {
            store(page + scales + (side * BLOCK_TOKENS + slot) * sizeof(float),
                  load<float>(entry + scales / BLOCK_TOKENS + side * sizeof(float)));
        }
    }

    void write(int64_t span, int64_t position, int64_t head, const float* key, const float* value) const {
        if (layer.sparse) return encode(key, value, entry_at(span, position, head));
        alignas(64) uint8_t entry[2 * (MAX_HEAD + 1) * sizeof(float)];
        encode(key, value, entry);
        insert(entry, at(span, position / BLOCK_TOKENS, head), position % BLOCK_TOKENS);
    }
};

template <class Body>
void with_pages(const Step& step, const Pages& layer, Body body) {
    if (step.cache_bits == 32) return body(PagesAs<Float32>{step, layer});
    if (step.cache_bits == 16) return body(PagesAs<Pairs16>{step, layer});
    body(PagesAs<Pairs8>{step, layer});
}

struct WriteCache {
    float* qkv;
    const Pages* pages;
    int64_t qkv_width, heads, written_heads;
    const float* angles;
    int64_t rotated_pairs;
    const float *query_norm, *key_norm;
    double eps;
    int64_t normalizes_values;
    double growth;
    int64_t period;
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
    const Pages& layer = *op.pages;
    int64_t size = layer.key_size, heads = op.heads + op.written_heads;
    with_pages(step, layer, [&](auto pages) {
        step.team->for_rows(step.rows(), 4 * op.qkv_width, [&](int64_t row) {
            float* qkv = op.qkv + row * op.qkv_width;
            for (int64_t head = 0; head < heads; head++) {
                const float* weight = head < op.heads ? op.query_norm : op.key_norm;
                if (weight) normalize(qkv + head * size, size, weight, op.eps);
                if (op.angles) rotate(qkv + head * size, op.angles + row * 2 * op.rotated_pairs, op.rotated_pairs);
            }
            int32_t position = step.positions[row];
            if (op.growth) {
                float factor = 1 + float(op.growth) * float(logarithm(1 + position / op.period));
                for (int64_t i = 0; i < op.heads * size; i++) qkv[i] *= factor;
            }
            for (int64_t head = 0; (position + 1) % layer.stride == 0 && head < op.written_heads; head++) {
                float* value = layer.latent ? nullptr : qkv + heads * size + head * layer.value_size;
                if (value && op.normalizes_values) normalize(value, layer.value_size, nullptr, op.eps);
                pages.write(step.token_spans[row], position, head, qkv + (op.heads + head) * size, value);
            }
        });
    });
}

struct CopyBlocks {
    const int32_t *sources, *destinations;
    int64_t count;
};

inline void copy_blocks(const Step& step, const CopyBlocks& op) {
    step.team->for_rows(op.count, step.block_bytes, [&](int64_t i) {
        std::memcpy(step.cache + op.destinations[i] * step.block_bytes, step.cache + op.sources[i] * step.block_bytes,
                    step.block_bytes);
    });
}
