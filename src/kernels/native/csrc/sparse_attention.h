// This is attention over the entries that an indexer chose. A task is up to QUERIES heads of one token.
#pragma once

#include "attention.h"

struct SparseAttention {
    float* out;
    const float *qkv, *sinks;
    const Pages *pages, *recent;
    const int32_t* chosen;
    int64_t qkv_width, chosen_width, heads;
    double scale;
};

inline void sparse_attention(const Step& step, const SparseAttention& op) {
    Attention dense = {};
    dense.out = op.out, dense.qkv = op.qkv, dense.qkv_width = op.qkv_width;
    dense.heads = op.heads, dense.scale = op.scale, dense.sinks = op.sinks;
    const int64_t kv_heads = op.pages->kv_heads, group = op.heads / kv_heads, tiles = ceil_div(group, QUERIES);
    with_pages(step, *op.pages, [&](auto pages) {
        const decltype(pages) recent{step, op.recent ? *op.recent : *op.pages};
        step.team->run(step.rows() * kv_heads * tiles, 1, [&](int64_t task, int64_t, int thread) {
            const int64_t row = task / tiles / kv_heads, kv_head = task / tiles % kv_heads, tile = task % tiles;
            const int64_t span = step.token_spans[row], end = step.positions[row] + 1;
            const int32_t* chosen = op.chosen ? op.chosen + row * op.chosen_width : nullptr;
            const int64_t count = chosen ? chosen[0] : end / op.pages->stride;
            const int64_t window = op.recent ? std::min(op.recent->window, end) : 0;
            auto entry_at = [&](int64_t i) INLINED {
                if (i >= count) return recent.entry_at(span, end - window + i - count, kv_head);
                return pages.entry_at(span, op.pages->last_position_of(chosen ? chosen[1 + i] : i), kv_head);
            };
            const int64_t first = group * tile / tiles, heads = group * (tile + 1) / tiles - first;
            uint8_t* room = step.scratch + thread * STRETCH * pages.entry_bytes;
            AttentionTask(dense, pages).run_over(row, kv_head * group + first, heads, count + window, entry_at, room);
        });
    });
}
