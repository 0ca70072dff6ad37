// out[rows, outputs] = activation(x[rows, columns] . weights + bias).
//
// Inputs are quantized per row and group. A group's sum is exact in integers, or taken first to last in floats, and the
// groups are added first to last. Threads divide panels and rows, never K (`depth`), so results are batch-invariant.
#pragma once

#include "coded.h"
#include "low_rank.h"
#include "warming.h"

enum Activation : int64_t { NONE, SILU, GELU_TANH, SIGMOID, SOFT_CAP, RELU2, CLAMPED_SWIGLU, GELU, ACTIVATIONS };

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

// Both clamps propagate NaN.
INLINE Floats at_most(Floats y, float limit) { return y > limit ? splat(limit) : y; }
INLINE Floats at_least(Floats y, float limit) { return y < limit ? splat(limit) : y; }

// Returns y times the normal CDF. A minimax fit to the log of the tail keeps the CDF within 1e-7.
INLINE Floats gelu(Floats y) {
    Floats size = at_most(magnitude(y), 6), log = splat(2.90409034e-5f);
    UNROLL for (float term : {-7.32309656e-4f, 7.95374212e-3f, -0.0532050441f, -0.458934871f, -1.15114493f, -0.999999098f}) {
        log = multiply_add(log, size, splat(term));
    }
    return multiply_add(-size, power_of_two(log), at_least(y, 0));
}

INLINE Floats activate(Floats y, Activation activation, float cap) {
    switch (activation) {
        case SILU: return y / (1 + exponential(-y));
        case GELU_TANH:
            return y / (1 + exponential(y * multiply_add(y * y, splat(-0.0713548163f), splat(-1.59576912f))));
        case GELU: return gelu(y);
        case SIGMOID: return 1 / (1 + exponential(-y));
        case SOFT_CAP: return soft_cap(y, cap);
        case RELU2: return at_least(y, 0) * at_least(y, 0);
        case CLAMPED_SWIGLU: return at_most(y, cap) / (1 + exponential(-1.702f * at_most(y, cap)));
        default: return y;
    }
}

// Returns the factor that multiplies an activated gate.
INLINE Floats gated_value(Floats value, Activation activation, float cap) {
    return activation == CLAMPED_SWIGLU ? at_least(at_most(value, cap), -cap) + 1 : value;
}

// Holds one row's inputs for one chunk. The scratch buffer has them as [chunks][rows].
template <class F>
struct alignas(64) Inputs {
    static constexpr int GROUPS = CHUNK / (IS_LEVELS<F> ? 16 : 32);
    typename F::Input values[CHUNK];
    float scales[GROUPS];
    // Each group's sum of inputs. Levels multiply it by their offsets. Other formats multiply it by their zero points,
    // and keep it negated, as an int16 in the low half.
    std::conditional_t<IS_LEVELS<F>, float, int32_t> sums[GROUPS];
};

template <class F>
void prepare_inputs(const Matrix& matrix, const float* x, Inputs<F>* inputs, int64_t rows) {
    [[maybe_unused]] int64_t group = matrix.group;
    for (int64_t k = 0; k < matrix.depth; k += CHUNK, inputs += rows) {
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
        if constexpr (F::BITS >= 16) {
            std::fill_n(inputs->scales, Inputs<F>::GROUPS, to_inputs(values, depth, inputs->values));
        } else {
            // Two passes, so that one group's reduction and division overlap the next one's.
            for (int64_t g = 0, i = 0; i < depth; g++, i += group) {
                inputs->scales[g] = largest_magnitude(values + i, group) * (1.0f / 127);
            }
            for (int64_t g = 0, i = 0; i < depth; g++, i += group) {
                float sum;
                inputs->scales[g] = quantize(values + i, group, inputs->scales[g], inputs->values + i, &sum);
                if constexpr (IS_LEVELS<F>) {
                    inputs->sums[g] = sum * inputs->scales[g];
                } else {
                    sum = ROUNDER - sum;
                    inputs->sums[g] = load<int32_t>(&sum) & 0xffff;
                }
            }
        }
    }
}

// A prefetch cursor runs ahead of the weights being multiplied, so that memory is never idle during arithmetic. At
// `limit`, where another thread's panels begin, it jumps to `then`, this thread's panels of the next matrix.
struct Lookahead {
    static constexpr int PAGE = 4096;
    uintptr_t at, limit, then;
    int64_t pace;  // bytes to advance for each step of a tile

    // Memory is faster when read from two pages at once, so PAGES pages are prefetched side by side.
    template <int LINES, int PAGES, CacheLevel LEVEL>
    INLINE void advance() {
        uintptr_t within = at % (PAGES * PAGE), first = at - within + within / PAGES;
        UNROLL for (int i = 0; i < LINES; i++) prefetch<LEVEL>(first + i % PAGES * PAGE + i / PAGES * 64);
        at += pace;
        if (__builtin_expect(at >= limit, 0)) at += then - limit, limit = UINTPTR_MAX;
    }
};

// sums[R][PANEL] += inputs[R] . one chunk of a panel.
template <class F, int R, int LINES>
void multiply_tile(float* sums, const Inputs<F>* inputs, const uint8_t* chunk, int64_t depth, int64_t group_depth,
                   Lookahead& shared_ahead, Warmer& warmer) {
    constexpr int V = std::min(PANEL / LANES, R == 1 ? 4 * TILE_VECTORS : R == 2 ? 2 * TILE_VECTORS : TILE_VECTORS);
    constexpr int PASSES = PANEL / LANES / V;
    constexpr CacheLevel LEVEL = LINES > 1 ? FIRST_LEVEL : SECOND_LEVEL;  // at that pace the lines are used soon
    constexpr int PAGES = LINES > 1 && R == 1 ? 2 : 1;
    Lookahead ahead = shared_ahead;
    ahead.pace = ceil_div(ahead.pace, PASSES);
    for (int column = 0; column < PANEL; column += V * LANES) {
        warmer.fetch();
        const uint8_t* group = chunk;
        for (int64_t g = 0, k = 0; k < depth; g++, k += group_depth, group += group_bytes<F>(group_depth)) {
            typename F::Lanes dots[R][V];
            const uint8_t* stored[V];
            UNROLL for (int v = 0; v < V; v++) {
                stored[v] = group + HEADER_BYTES<F> + (column + v * LANES) * LANE_BYTES<F>;
                UNROLL for (int r = 0; r < R; r++) {
                    dots[r][v] = typename F::Lanes{};
                    if constexpr (F::BITS <= 8 && !IS_LEVELS<F>) {
                        Ints zeros = group_zeros<F>(group, column + v * LANES);
                        dots[r][v] = dot_pairs(Ints{}, zeros, splat(inputs[r].sums[g]));
                    }
                }
            }
            accumulate<F>(dots, stored, PANEL * LANE_BYTES<F>, inputs->values + k,
                          sizeof(Inputs<F>) / sizeof(typename F::Input), std::min(group_depth, depth - k) / F::PER_LANE,
                          [&](int64_t) INLINED { ahead.advance<ceil_div(LINES, PASSES), PAGES, LEVEL>(); });
            asm volatile("" : "+r"(sums));  // otherwise GCC keeps a second copy of the sums on the stack
            UNROLL for (int v = 0; v < V; v++) {
                Floats scales = group_scales<F>(group, column + v * LANES);
                UNROLL for (int r = 0; r < R; r++) {
                    float* sum = sums + r * PANEL + column + v * LANES;
                    Floats total = multiply_add(to_floats(dots[r][v]), scales * inputs[r].scales[g], load(sum));
                    if constexpr (IS_LEVELS<F>) {
                        Floats offsets = load(group + 4 * (PANEL + column + v * LANES));
                        total = multiply_add(offsets, splat(inputs[r].sums[g]), total);
                    }
                    store(sum, total);
                }
            }
        }
    }
    shared_ahead.at = ahead.at;
    shared_ahead.limit = ahead.limit;
}

template <class F, class AfterTile>
void multiply_chunk(float* sums, const Inputs<F>* inputs, int64_t rows, const uint8_t* chunk, int64_t depth,
                    int64_t group_depth, Lookahead& ahead, Warmer& warmer, AfterTile after_tile) {
    for (int64_t tiles = ceil_div(rows, TILE_ROWS), row = 0; row < rows; tiles--) {
        with_constant<TILE_ROWS>(quick_ceil_div(rows - row, tiles), [&](auto count) {
            auto tile = ahead.pace > 80 ? multiply_tile<F, count(), 4> : multiply_tile<F, count(), 1>;
            tile(sums + row * PANEL, inputs + row, chunk, depth, group_depth, ahead, warmer);
            after_tile(row, count());
            row += count();
        });
    }
}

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

constexpr int ROWS_AT_ONCE = 44 * TILE_ROWS;
constexpr int BAND_ROWS = 40;                // the fewest rows in a band; with fewer, threads wait for weights
constexpr int WARMING_ROWS = 2 * TILE_ROWS;  // up to this many rows, the weights alone keep memory busy

// Multiplies one panel. Weights are stored as F. If Arithmetic differs, each chunk is first decoded to that format.
template <class F, class Arithmetic>
void multiply_panel(const Step& step, const Linear& op, const Inputs<Arithmetic>* inputs, int64_t all_rows,
                    int64_t panel, int64_t first_row, int64_t rows, Lookahead& ahead, Warmer& warmer) {
    const Matrix& matrix = *op.matrix;
    alignas(64) float sums[ROWS_AT_ONCE * PANEL];
    std::fill_n(sums, rows * PANEL, 0.0f);
    if (step.counts->adapter_tiles) widen(step, matrix, panel, sums, first_row, rows);
    int64_t tiles = ceil_div(rows, TILE_ROWS), steps = tiles * matrix.depth / Arithmetic::PER_LANE;
    ahead.at = uintptr_t(matrix.data + panel * matrix.panel_bytes);
    if constexpr (std::is_same_v<F, CodedChunk>) {
        ahead.at += CodedChunk::bytes(matrix);
    } else {
        ahead.at += rows == 1 ? 2 * Lookahead::PAGE : tiles == 1 ? Lookahead::PAGE : group_bytes<F>(CHUNK);
    }
    ahead.pace = quick_ceil_div(matrix.panel_bytes, steps);
    for (int64_t k = 0; k < matrix.depth; k += CHUNK) {
        int64_t depth = std::min<int64_t>(CHUNK, matrix.depth - k);
        const Inputs<Arithmetic>* chunk_inputs = inputs + k / CHUNK * all_rows + first_row;
        // Writing out a tile at a time lets its stores drain during the next tile's arithmetic.
        auto finish = [&](int64_t row, int64_t count) {
            if (k + CHUNK >= matrix.depth) finish_rows(op, panel, sums + row * PANEL, first_row + row, count);
        };
        if constexpr (std::is_same_v<F, Arithmetic>) {
            const uint8_t* chunk = matrix.group_at<F>(panel, k);
            multiply_chunk<F>(sums, chunk_inputs, rows, chunk, depth, matrix.group, ahead, warmer, finish);
        } else if constexpr (std::is_same_v<F, CodedChunk>) {
            alignas(64) uint8_t decoded[CHUNK / 16 * group_bytes<Arithmetic>(16)];
            CodedChunk(matrix, panel, k).decode(Arithmetic{}, decoded);
            int64_t group = IS_FLOAT<Arithmetic> ? CHUNK : matrix.group;
            multiply_chunk<Arithmetic>(sums, chunk_inputs, rows, decoded, depth, group, ahead, warmer, finish);
        } else {
            alignas(64) uint8_t floats[group_bytes<Float32>(CHUNK)];
            for (int64_t i = 0; i < depth; i++) {
                const uint8_t* group = matrix.group_at<F>(panel, k + i);
                for (int column = 0; column < PANEL; column += LANES) {
                    store(floats + 4 * (i * PANEL + column), dequantize<F>(group, i & (matrix.group - 1), column));
                }
            }
            ahead.pace = 0;
            multiply_chunk<Float32>(sums, chunk_inputs, rows, floats, depth, CHUNK, ahead, warmer, finish);
        }
    }
}

template <class F, class Arithmetic>
void multiply_as(const Step& step, const Linear& op, int64_t rows, const int32_t* picked) {
    const Matrix& matrix = *op.matrix;
    Team& team = *step.team;
    auto* inputs = reinterpret_cast<Inputs<Arithmetic>*>(step.scratch);
    team.for_rows(rows, matrix.depth, [&](int64_t row) {
        prepare_inputs(matrix, op.x + (picked ? picked[row] : row) * op.heads * matrix.columns, inputs + row, rows);
    });
    // Passing activations between cores costs more than reading weights twice, so a large batch is cut into bands of
    // rows, each with its own threads. Threads take whole panels of a band, and steal row slices to balance the end.
    int64_t bands = team.size();
    while (bands > 1 && (team.size() % bands || rows < bands * BAND_ROWS)) bands--;
    const Matrix& next = *op.following;
    const uint32_t slices = std::clamp<int64_t>(rows / bands / (3 * TILE_ROWS), 1, 2 * team.size() / bands);
    const uint32_t panels = matrix.panels(), next_panels = next.panels(), sharers = team.size() / bands;
    auto row_at = [&](uint32_t slice) { return uint32_t(rows * slice) / uint32_t(bands * slices); };
    const uint32_t tasks = bands * panels * slices;
    const bool warms = op.warming && rows > WARMING_ROWS;
    team.run(tasks, slices, [&](uint32_t begin, uint32_t end, uint32_t thread) {
        uint32_t band = begin / slices / panels, panel = begin / slices % panels, place = thread % sharers;
        uint32_t limit = quick_ceil_div(panels * (place + 1), sharers);
        uint32_t slice = band * slices + begin % slices, last = row_at(slice + end - begin);
        Warmer warmer = warms ? Warmer(step, *op.warming, begin, end, tasks) : Warmer(step);
        for (int64_t row = row_at(slice); row < last; row += ROWS_AT_ONCE) {
            Lookahead ahead = {0, panel < limit ? uintptr_t(matrix.data + limit * matrix.panel_bytes) : UINTPTR_MAX,
                               uintptr_t(next.data + next_panels * place / sharers * next.panel_bytes), 0};
            int64_t count = std::min<int64_t>(ROWS_AT_ONCE, last - row);
            multiply_panel<F>(step, op, inputs, rows, panel, row, count, ahead, warmer);
        }
    });
}

// Multiplies the first `rows` rows of x, or those that `picked` lists.
inline void multiply(const Step& step, const Linear& op, int64_t rows, const int32_t* picked = nullptr) {
    if (step.counts->adapter_tiles) narrow(step, *op.matrix, op.x, op.heads * op.matrix->columns);
    if (const Encoding* encoding = op.matrix->encoding) {
        if (op.matrix->float_inputs) return multiply_as<CodedChunk, Float32>(step, op, rows, picked);
        if (encoding->is_integral()) return multiply_as<CodedChunk, Levels>(step, op, rows, picked);
        return multiply_as<CodedChunk, Pairs16>(step, op, rows, picked);
    }
    op.matrix->with_format([&](auto format) {
        using F = decltype(format);
        if constexpr (F::BITS <= 8) {
            if (op.matrix->float_inputs) return multiply_as<F, Float32>(step, op, rows, picked);
        }
        multiply_as<F, F>(step, op, rows, picked);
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
