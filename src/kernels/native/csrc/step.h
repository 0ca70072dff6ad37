// Every kernel receives a Step. fields.h lists the structs that Python fills in.
#pragma once

#include "functions.h"
#include "team.h"

constexpr int BLOCK_TOKENS = 16;

struct Counts {
    int32_t tokens, spans, logit_rows, table_entries, adapter_tiles;
};

struct SpanHeader {
    int32_t first_row, rows, first_position, state_rows, states, second_part;

    // Returns the slot that takes the recurrent state after this token of the span, or -1 if none does.
    int64_t state_slot(int64_t token) const {
        const int64_t slot = token + 1 - state_rows;
        return 0 <= slot && slot < states ? slot : -1;
    }
};

constexpr int ADAPTER_TILE = 16;

// Lists rows that use the same LoRA adapter. Unused entries are -1.
struct AdapterTile {
    int32_t adapter, rows[ADAPTER_TILE];
};

enum ImageWord { TABLE_ROW, LAST_SEEN, FIRST_AXIS, IMAGE_WORDS = FIRST_AXIS + 3 };

struct Update;

struct Step {
    // These point into one buffer, which StepLayout describes.
    const Counts* counts;
    const int32_t *tokens, *positions, *token_spans, *images, *logit_rows;
    const SpanHeader* spans;
    const AdapterTile* adapter_tiles;
    const int32_t *table_starts, *tables;
    int64_t table_stride, image_stride;

    const Update* const* const* adapters;  // indexed [adapter][matrix]; null where there is no update
    float* narrowed;                       // x . down of LoRA, [tokens, MAX_RANKS]

    const int32_t* last_sampled;
    uint8_t* cache;
    int64_t block_bytes, block_floats, state_blocks, cache_bits;
    uint8_t* scratch;  // each kernel may use this until it returns
    Team* team;

    int64_t rows(bool per_logit_row = false) const { return per_logit_row ? counts->logit_rows : counts->tokens; }

    const SpanHeader& span_of(int64_t row) const { return spans[token_spans[row]]; }

    int32_t token(int64_t row) const {
        return tokens[row] < 0 ? std::max(last_sampled[-1 - tokens[row]], 0) : tokens[row];
    }

    int32_t image_word(int64_t word, int64_t row) const { return images[word * image_stride + row]; }

    uint8_t* block(int64_t table, int64_t span, int64_t index) const {
        return cache + tables[table_starts[table * table_stride + span] + index] * block_bytes;
    }
};
