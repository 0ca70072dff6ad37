// out[rows, outputs] = activation(x[rows, columns] . weights + bias).
//
// Inputs are quantized per row and group. A group's sum is exact in integers, or taken first to last in floats, and the
// groups are added first to last. Threads divide panels and rows, never K (`depth`), so results are batch-invariant.
#pragma once

#include "linear_floats.h"
#include "linear_quantized.h"
#include "low_rank.h"
#if defined(HEADRACE_AMX)
#include "linear_amx.h"
#endif

inline Multiplier multiplier_for(const Matrix& matrix, int64_t rows) {
    Multiplier way = matrix.bits == 32 ? float_multiplier<Float32>() : float_multiplier<Pairs16>();
    if (matrix.encoding) way = dequantizing_multiplier();
    if (matrix.encoding && !matrix.float_inputs) {
        with_format(*matrix.encoding, [&](auto format) { way = quantized_multiplier<decltype(format)>(rows); });
    }
#if defined(HEADRACE_AMX)
    prefer_amx(matrix, rows, way);
#endif
    return way;
}

// Converts one row of x. The scratch buffer has the inputs as [chunks][rows].
inline void prepare_inputs(const Multiplier& way, const Matrix& matrix, const float* x, uint8_t* inputs, int64_t rows) {
    for (int64_t k = 0; k < matrix.depth; k += CHUNK, inputs += rows * way.input_bytes) {
        int64_t depth = std::min<int64_t>(CHUNK, matrix.depth - k);
        alignas(64) float gathered[CHUNK];
        const float* values = gathered;
        if (!matrix.order && k + depth <= matrix.columns) {
            values = x + k;
        } else {
            for (int64_t i = 0; i < depth; i++) {
                int64_t column = matrix.order ? matrix.order[k + i] : k + i;
                gathered[i] = column >= 0 && column < matrix.columns ? x[column] : 0;
            }
        }
        way.prepare(matrix, values, depth, inputs);
    }
}

constexpr int ROWS_AT_ONCE = 44 * TILE_ROWS;
constexpr int BAND_ROWS = 40;                // the fewest rows in a band; with fewer, threads wait for weights
constexpr int WARMING_ROWS = 2 * TILE_ROWS;  // up to this many rows, the weights alone keep memory busy

inline int64_t prefetch_lead(const Matrix& matrix, int64_t rows) {
    if (!matrix.encoding) return rows > FIRST_LEVEL_ROWS ? matrix.chunk_bytes : (rows == 1 ? 2 : 1) * Lookahead::PAGE;
    // Two chunks of bytes would overfill the L1 cache of a CPU with AVX2.
    return LANES == 8 && rows == 1 && matrix.encoding->bits == 8 ? 1024 : matrix.chunk_bytes;
}

inline void multiply_panel(const Step& step, const Multiplier& way, int64_t all_rows, PanelWork work) {
    const Matrix& matrix = *work.op.matrix;
    std::fill_n(work.sums, work.rows * PANEL, 0.0f);
    if (step.counts->adapter_tiles) widen(step, matrix, work.panel, work.sums, work.first_row, work.rows);
    const int64_t tiles = quick_ceil_div(work.rows, way.tile_rows);
    work.ahead.at = uintptr_t(matrix.chunk_at(work.panel, 0)) + prefetch_lead(matrix, work.rows);
    work.ahead.pace = quick_ceil_div(matrix.panel_bytes, tiles * quick_ceil_div(matrix.depth, way.fetch_depth));
    for (int64_t k = 0; k < matrix.depth; k += CHUNK) {
        work.weights = matrix.chunk_at(work.panel, k);
        work.inputs = step.scratch + (k / CHUNK * all_rows + work.first_row) * way.input_bytes;
        work.depth = std::min<int64_t>(CHUNK, matrix.depth - k);
        work.is_first = k == 0;
        work.is_last = k + CHUNK >= matrix.depth;
        way.multiply(work);
    }
}

// Multiplies the first `rows` rows of x, or those that `picked` lists.
inline void multiply(const Step& step, const Linear& op, int64_t rows, const int32_t* picked = nullptr) {
    const Matrix& matrix = *op.matrix;
    if (step.counts->adapter_tiles) narrow(step, matrix, op.x, op.heads * matrix.columns);
    const Multiplier way = multiplier_for(matrix, rows);
    Team& team = *step.team;
    team.for_rows(rows, matrix.depth, [&](int64_t row) {
        const float* x = op.x + (picked ? picked[row] : row) * op.heads * matrix.columns;
        prepare_inputs(way, matrix, x, step.scratch + row * way.input_bytes, rows);
    });
    // Passing activations between cores costs more than reading weights twice, so a large batch is cut into bands of
    // rows, each with its own threads. Threads take whole panels of a band, and steal row slices to balance the end.
    int64_t bands = team.size();
    while (bands > 1 && (team.size() % bands || rows < bands * BAND_ROWS)) bands--;
    const Matrix& next = *op.following;
    const int64_t slice_rows = std::max<int64_t>(3 * TILE_ROWS, way.tile_rows);
    const uint32_t slices = std::clamp<int64_t>(rows / bands / slice_rows, 1, 2 * team.size() / bands);
    const uint32_t panels = matrix.panels(), next_panels = next.panels(), sharers = team.size() / bands;
    auto row_at = [&](uint32_t slice) { return uint32_t(rows * slice) / uint32_t(bands * slices); };
    const uint32_t tasks = bands * panels * slices;
    const bool warms = op.warming && rows > WARMING_ROWS;
    team.run(tasks, slices, [&](uint32_t begin, uint32_t end, uint32_t thread) {
        uint32_t band = begin / slices / panels, panel = begin / slices % panels, place = thread % sharers;
        uint32_t limit = quick_ceil_div(panels * (place + 1), sharers);
        uint32_t slice = band * slices + begin % slices, last = row_at(slice + end - begin);
        Warmer warmer = warms ? Warmer(step, *op.warming, begin, end, tasks) : Warmer(step);
        alignas(64) float sums[ROWS_AT_ONCE * PANEL];
        for (int64_t row = row_at(slice); row < last; row += ROWS_AT_ONCE) {
            Lookahead ahead = {0, panel < limit ? uintptr_t(matrix.data + limit * matrix.panel_bytes) : UINTPTR_MAX,
                               uintptr_t(next.data + next_panels * place / sharers * next.panel_bytes), 0};
            int64_t count = std::min<int64_t>(ROWS_AT_ONCE, last - row);
            multiply_panel(step, way, rows, {op, panel, row, count, sums, ahead, warmer});
        }
    });
}

inline void linear(const Step& step, const Linear& op) { multiply(step, op, step.rows(op.per_logit_row)); }

struct HeadLinear {
    float* out;
    const float* x;
    const Matrix* const* weights;
    int64_t heads;
};

inline void head_linear(const Step& step, const HeadLinear& op) {
    for (int64_t head = 0; head < op.heads; head++) {
        const Matrix *own = op.weights[head], *next = op.weights[(head + 1) % op.heads];
        linear(step, {op.out + head * own->outputs, op.x + head * own->columns, own, next, false, NONE, 0, op.heads});
    }
}
