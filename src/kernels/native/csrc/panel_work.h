// This file defines what every kind of matmul shares: the work on one panel, a chunk and a tile of rows at a time.
#pragma once

#include "activation.h"
#include "matrix.h"
#include "warming.h"

struct Linear {
    float* out;
    const float* x;
    const Matrix* matrix;
    const Matrix* following;  // the next weights that the step reads, to prefetch as these finish
    int64_t per_logit_row;
    Activation activation;
    double cap;
    int64_t heads = 1;  // the row stride of x and out, as a multiple of their width
    const Warming* warming = nullptr;
};

// A prefetch cursor runs ahead of the weights being multiplied, so that memory is never idle during arithmetic. At
// `limit`, where another thread's panels begin, it jumps to `then`, this thread's panels of the next matrix.
struct Lookahead {
    static constexpr int PAGE = 4096;
    uintptr_t at, limit, then;
    int64_t pace;  // bytes to advance each time

    // Memory is faster when read from two pages at once, so PAGES pages are prefetched side by side.
    template <int PAGES, CacheLevel LEVEL>
    INLINE void advance(int lines) {
        uintptr_t within = at % (PAGES * PAGE), first = at - within + within / PAGES;
        for (int i = 0; i < lines; i += PAGES, first += 64) {
            UNROLL for (int page = 0; page < PAGES; page++) prefetch<LEVEL>(first + page * PAGE);
        }
        at += pace;
        if (__builtin_expect(at >= limit, 0)) at += then - limit, limit = UINTPTR_MAX;
    }
};

// Up to this many rows, unquantized weights are prefetched into L1, a page or two ahead. With AVX2, more rows take
// several passes over a chunk, so the whole of the next one is fetched, and it would not fit there.
constexpr int FIRST_LEVEL_ROWS = LANES == 8 ? 2 : TILE_ROWS;

// Applies the bias, activation and gate to some rows of a panel's sums, and writes them out.
[[gnu::noinline]] inline void finish_rows(const Linear& op, int64_t panel, float* sums, int64_t row, int64_t rows) {
    const Matrix& matrix = *op.matrix;
    const int64_t outputs = matrix.outputs, width = matrix.panel_outputs();
    const int64_t first = panel * width, count = std::min(width, outputs - first);
    for (int64_t i = 0; matrix.bias && i < PANEL; i += LANES) {
        Floats bias = load_some(matrix.bias + i / width * outputs + first + i % width, count - i % width);
        for (float* sum = sums + i; sum < sums + rows * PANEL; sum += PANEL) store(sum, load(sum) + bias);
    }
    const bool gated = matrix.gated;
    const float cap = op.cap;
    with_constant<ACTIVATIONS>(op.activation + 1, [&](auto kind) {
        float* out = op.out + row * op.heads * outputs + first;
        for (const float* sum = sums; sum < sums + rows * PANEL; sum += PANEL, out += op.heads * outputs) {
            for (int64_t i = 0; i < count; i += LANES) {
                Floats y = activate(load(sum + i), Activation(kind() - 1), cap);
                if (gated) y *= gated_value(load(sum + PANEL / 2 + i), Activation(kind() - 1), cap);
                store_some(out + i, y, count - i);
            }
        }
    });
}

struct PanelWork {
    const Linear& op;
    int64_t panel, first_row, rows;
    float* sums;  // [rows][PANEL]
    Lookahead ahead;
    Warmer& warmer;
    // These describe the chunk being multiplied.
    const uint8_t *weights = nullptr, *inputs = nullptr;
    int64_t depth = 0;
    bool is_first = false, is_last = false;

    // Writing out a tile at a time lets its stores drain during the next tile's arithmetic.
    void finish(int64_t row, int64_t count) const {
        if (is_last) finish_rows(op, panel, sums + row * PANEL, first_row + row, count);
    }

    // Calls tile(first row, row count as a constant) for tiles of nearly equal height.
    template <int MOST, class Tile>
    INLINE void for_tiles(Tile tile) const {
        for (int64_t tiles = ceil_div(rows, MOST), row = 0; row < rows; tiles--) {
            const int64_t count = tiles == 1 ? rows - row : quick_ceil_div(rows - row, tiles);
            with_constant<MOST>(count, [&](auto constant) { tile(row, constant); });
            finish(row, count);
            row += count;
        }
    }
};

// Describes one way to multiply. All the ways that a matrix may take give the same bits.
struct Multiplier {
    int64_t input_bytes;  // the size of one row's inputs for one chunk
    int64_t tile_rows;
    int64_t fetch_depth;  // how much of K a tile multiplies each time that it advances the Lookahead
    void (*prepare)(const Matrix& matrix, const float* x, int64_t depth, void* inputs);
    void (*multiply)(PanelWork& work);  // adds one chunk's products to the sums
};
