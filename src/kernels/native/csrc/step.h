// What every kernel is given. Structs that Python fills have 8-byte fields only, in the order it lists them.
#pragma once

#include "team.h"

constexpr int BLOCK_TOKENS = 16;

struct Span {
    int32_t first_row, rows, first_position, table;
};

// The first seven point into one buffer, which StepLayout describes.
struct Step {
    const int32_t *counts, *tokens, *positions, *token_tables, *logit_rows;
    const Span* spans;
    const int32_t* tables;
    const int32_t* last_sampled;
    uint8_t* cache;
    int64_t block_bytes, cache_bits, kv_heads, head_size;
    uint8_t* scratch;  // a kernel's own until it returns
    Team* team;

    int64_t rows(bool per_logit_row = false) const { return counts[per_logit_row ? 2 : 0]; }
    int64_t span_count() const { return counts[1]; }
};
