// LoRA adds (x . down) . up to a row's matmul, using the update that the row's adapter has for that matrix.
//
// Both matmuls are summed first to last in floats, so a row's result is bit-identical whatever rows are beside it.
#pragma once

#include "matrix.h"
#include "step.h"

constexpr int MAX_RANKS = 1024;  // the total LoRA rank of all the layers fused in one matrix
constexpr int SLICE = 16;        // LoRA weights are stored in slices of this many outputs: [K][SLICE]

// Locates one slice of `up`, in panel order. In a fused matrix, a slice stores only the LoRA ranks of its own layer.
struct Slice {
    int32_t first_rank, ranks, offset;
};

struct Update {
    const uint8_t *down, *up;
    const Slice* slices;
    int64_t ranks;       // rounded up to whole slices
    int64_t item_bytes;  // 4 for float32, or 2 for bfloat16
};

// out[r][SLICE] = x[r][depth] . slice, for each of `count` rows.
template <class In, class Out>
INLINE void multiply_slice(const uint8_t* slice, int64_t item_bytes, int64_t depth, int64_t count, In x, Out out) {
    constexpr int V = SLICE / LANES, MOST = V == 1 ? 8 : V == 2 ? 4 : 2;
    for (int64_t first = 0; first < count; first += MOST) {
        with_constant<MOST>(count - first, [&](auto rows) {
            constexpr int R = rows();
            Floats sums[R][V] = {};
            const float* inputs[R];
            UNROLL for (int r = 0; r < R; r++) inputs[r] = x(first + r);
            for (int64_t k = 0; k < depth; k++) {
                prefetch(uintptr_t(slice) + k * SLICE * item_bytes + 1024);
                UNROLL for (int v = 0; v < V; v++) {
                    int64_t at = k * SLICE + v * LANES;
                    Floats weights = item_bytes == 2 ? load_bfloat16(slice + 2 * at) : load(slice + 4 * at);
                    UNROLL for (int r = 0; r < R; r++) {
                        sums[r][v] = multiply_add(weights, splat(inputs[r][k]), sums[r][v]);
                    }
                }
            }
            UNROLL for (int r = 0; r < R; r++) {
                UNROLL for (int v = 0; v < V; v++) store(out(first + r) + v * LANES, sums[r][v]);
            }
        });
    }
}

// step.narrowed = x . down, for the rows that have an update. The rows of x are `stride` apart.
[[gnu::noinline]] inline void narrow(const Step& step, const Matrix& matrix, const float* x, int64_t stride) {
    step.team->run(step.counts->adapter_tiles, 1, [&](int64_t index, int64_t, int) {
        const AdapterTile& tile = step.adapter_tiles[index];
        const Update* update = step.adapters[tile.adapter][matrix.number];
        int64_t count = std::find(tile.rows, tile.rows + ADAPTER_TILE, -1) - tile.rows;
        for (int64_t rank = 0; update && rank < update->ranks; rank += SLICE) {
            multiply_slice(
                update->down + rank * matrix.columns * update->item_bytes, update->item_bytes, matrix.columns, count,
                [&](int64_t i) { return x + tile.rows[i] * stride; },
                [&](int64_t i) { return step.narrowed + int64_t{tile.rows[i]} * MAX_RANKS + rank; });
        }
    });
}

// sums[rows][PANEL] = step.narrowed . one panel of up, for the rows that have an update.
[[gnu::noinline]] inline void widen(const Step& step, const Matrix& matrix, int64_t panel, float* sums,
                                    int64_t first_row, int64_t rows) {
    for (const AdapterTile* tile = step.adapter_tiles; tile < step.adapter_tiles + step.counts->adapter_tiles; tile++) {
        const Update* update = step.adapters[tile->adapter][matrix.number];
        if (!update) continue;
        int64_t own[ADAPTER_TILE], count = 0;
        for (int32_t row : tile->rows) {
            if (row >= first_row && row < first_row + rows) own[count++] = row;
        }
        for (int column = 0; column < PANEL; column += SLICE) {
            const Slice& slice = update->slices[(panel * PANEL + column) / SLICE];
            multiply_slice(
                update->up + slice.offset * update->item_bytes, update->item_bytes, slice.ranks, count,
                [&](int64_t i) { return step.narrowed + own[i] * MAX_RANKS + slice.first_rank; },
                [&](int64_t i) { return sums + (own[i] - first_row) * PANEL + column; });
        }
    }
}
