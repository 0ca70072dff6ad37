// After a step's last write to the KV cache or a state, only the rows that yield logits matter. This kernel compacts
// the step to those rows.
#pragma once

#include "step.h"

struct DropRows {
    float* const* buffers;  // the buffers that later kernels read
    const int64_t* widths;
    int64_t count;
};

// Changing the step is safe, because Python rewrites it before its next use.
template <class T>
T* writable(const T* part) {
    return const_cast<T*>(part);
}

inline void renumber_adapter_tiles(const Step& step) {
    const int32_t *kept = step.logit_rows, *end = kept + step.counts->logit_rows;
    for (int64_t i = 0; i < step.counts->adapter_tiles; i++) {
        AdapterTile tile = step.adapter_tiles[i];
        int32_t* rows = writable(step.adapter_tiles)[i].rows;
        std::fill_n(rows, ADAPTER_TILE, -1);
        for (int32_t row : tile.rows) {
            if (const int32_t* found = std::lower_bound(kept, end, row); found < end && *found == row) {
                *rows++ = found - kept;
            }
        }
    }
}

// Rows only move toward the front, so none is overwritten before it has moved.
inline void drop_rows(const Step& step, const DropRows& op) {
    const int32_t count = step.counts->logit_rows;
    if (count == step.counts->tokens) return;
    step.team->run(op.count, 1, [&](int64_t index, int64_t, int) {
        const int64_t width = op.widths[index];
        for (int64_t row = 0; row < count; row++) {
            float *from = op.buffers[index] + step.logit_rows[row] * width, *to = op.buffers[index] + row * width;
            if (from != to) std::memcpy(to, from, width * sizeof(float));
        }
    });
    renumber_adapter_tiles(step);
    for (int64_t i = 0; i < step.counts->spans; i++) writable(step.spans)[i].rows = 0;
    for (int32_t row = 0; row < count; row++) {
        const int32_t from = step.logit_rows[row];
        for (const int32_t* part : {step.tokens, step.positions, step.token_spans}) writable(part)[row] = part[from];
        for (int word = 0; step.image_stride && word < IMAGE_WORDS; word++) {
            writable(step.images)[word * step.image_stride + row] = step.image_word(word, from);
        }
        writable(step.logit_rows)[row] = row;
        SpanHeader& span = writable(step.spans)[step.token_spans[row]];
        if (span.rows++ == 0) {
            span.first_row = row;
            span.first_position = step.positions[row];
        }
    }
    writable(step.counts)->tokens = count;
}
