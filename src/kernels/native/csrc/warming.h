// Attention is bound by memory, while a matmul of many rows leaves memory idle. So the matmuls before an attention op
// prefetch its KV cache pages into the CPU's caches.
#pragma once

#include "cache.h"

// Gives the range of the step's blocks that one matmul prefetches, as fractions of them all.
struct Warming {
    const Pages* pages;  // must have no sliding window, so that the spans' tables are contiguous
    double begin, end;
};

class Warmer {
    static constexpr int64_t MOST_BYTES = 8 << 20;  // more would be evicted before it was read
    static constexpr int LINES = 12;                // cache lines per fetch; more would stall the arithmetic

    const Step& step;
    const int32_t *block = nullptr, *end = nullptr;
    int64_t offset = 0, bytes = 0;  // the layer's part of a block
    int64_t fetched = 0;            // bytes of the current block

public:
    explicit Warmer(const Step& step) : step(step) {}

    // Prefetches the share that belongs to [first_task, end_task), out of a matmul's `tasks`.
    Warmer(const Step& step, const Warming& part, int64_t first_task, int64_t end_task, int64_t tasks) : step(step) {
        const Pages& layer = *part.pages;
        offset = layer.offset;
        with_pages(step, layer, [&](auto pages) { bytes = layer.kv_heads * pages.bytes; });
        const int64_t last = step.counts->spans - 1;
        const int32_t* starts = step.table_starts + layer.table * step.table_stride;
        // The last span's new blocks are skipped, since they hold nothing yet.
        const int64_t held = starts[last] - starts[0] + step.spans[last].first_position / BLOCK_TOKENS;
        auto block_at = [&](int64_t task) {
            double fraction = part.begin + (part.end - part.begin) * task / tasks;
            return step.tables + starts[0] + int64_t(fraction * std::min(held, MOST_BYTES / bytes));
        };
        block = block_at(first_task);
        end = block_at(end_task);
    }

    INLINE void fetch() {
        if (block != end) fetch_lines();
    }

private:
    [[gnu::noinline]] void fetch_lines() {
        uintptr_t first = uintptr_t(step.cache) + *block * step.block_bytes + offset + fetched;
        for (int line = 0; line < LINES && fetched < bytes; line++, fetched += 64) prefetch(first + 64 * line);
        if (fetched >= bytes) block++, fetched = 0;
    }
};
