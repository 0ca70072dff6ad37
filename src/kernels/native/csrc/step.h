// What every kernel is given. fields.h lists the structs that Python fills.
#pragma once

#include "team.h"

constexpr int BLOCK_TOKENS = 16;

struct Counts {
    int32_t tokens, spans, logit_rows, table_entries;
};

struct SpanHeader {
    int32_t first_row, rows, first_position, state_rows;
};

struct Step {
    // These point into one buffer, which StepLayout describes.
    const Counts* counts;
    const int32_t *tokens, *positions, *token_spans, *logit_rows;
    const SpanHeader* spans;
    const int32_t *table_starts, *tables;
    int64_t table_stride;

    const int32_t* last_sampled;
    uint8_t* cache;
    int64_t block_bytes, block_floats, cache_bits;
    uint8_t* scratch;  // a kernel's own until it returns
    Team* team;

    int64_t rows(bool per_logit_row = false) const { return per_logit_row ? counts->logit_rows : counts->tokens; }

    uint8_t* block(int64_t table, int64_t span, int64_t index) const {
        return cache + tables[table_starts[table * table_stride + span] + index] * block_bytes;
    }
};
