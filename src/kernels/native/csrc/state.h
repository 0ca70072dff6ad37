// A layer's recurrent state is an array of floats spread over a request's blocks. Every range that is read or written
// starts and ends at a multiple of 16.
#pragma once

#include "step.h"

struct State {
    int64_t table, offset;

    // Calls body(stored, done, count) for each piece of [first, first + count) that lies in one block.
    template <class Body>
    INLINE void for_pieces(const Step& step, int64_t through, int64_t span, int64_t first, int64_t count,
                           Body body) const {
        for (int64_t done = 0; done < count;) {
            int64_t index = (offset + first + done) / step.block_floats;
            int64_t within = (offset + first + done) % step.block_floats;
            int64_t size = std::min(count - done, step.block_floats - within);
            body(reinterpret_cast<float*>(step.block(through, span, index)) + within, done, size);
            done += size;
        }
    }

    // Reads part of the state as it was before the span.
    void read(const Step& step, int64_t span, int64_t first, int64_t count, float* to) const {
        if (!step.spans[span].first_position) return void(std::fill_n(to, count, 0.0f));
        for_pieces(step, table, span, first, count, [&](const float* stored, int64_t done, int64_t size) {
            for (int64_t i = 0; i < size; i += LANES) store(to + done + i, load(stored + i));
        });
    }

    // A state is not read again until the next step, so the stores bypass the CPU's caches.
    void write(const Step& step, int64_t span, int64_t slot, int64_t first, int64_t count, const float* from) const {
        first += slot * step.state_blocks * step.block_floats;
        for_pieces(step, table + 1, span, first, count, [&](float* stored, int64_t done, int64_t size) {
            for (int64_t i = 0; i < size; i += LANES) store_uncached(stored + i, load(from + done + i));
        });
        finish_uncached_stores();
    }
};
