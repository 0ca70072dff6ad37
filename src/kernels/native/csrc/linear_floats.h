// These kernels multiply a chunk of unquantized weights, or of quantized weights that they first turn into floats.
#pragma once

#include "coded.h"
#include "panel_work.h"

template <class F>
struct alignas(64) FloatInputs {
    typename F::Input values[CHUNK];
    float scale;

    static void prepare(const Matrix&, const float* x, int64_t depth, void* memory) {
        FloatInputs& inputs = *static_cast<FloatInputs*>(memory);
        inputs.scale = to_inputs(x, depth, inputs.values);
    }
};

// sums[R][PANEL] += inputs[R] . one chunk of a panel.
template <class F, int R, int LINES>
void multiply_float_tile(PanelWork& work, int64_t row, const uint8_t* chunk) {
    constexpr int V = std::min(PANEL / LANES, R == 1 ? 4 * TILE_VECTORS : R == 2 ? 2 * TILE_VECTORS : TILE_VECTORS);
    constexpr int PASSES = PANEL / LANES / V;
    constexpr bool IS_USED_SOON = LINES > 1 && R <= FIRST_LEVEL_ROWS;
    constexpr CacheLevel LEVEL = IS_USED_SOON ? FIRST_LEVEL : SECOND_LEVEL;
    constexpr int PAGES = LINES > 1 && R == 1 ? 2 : 1;
    const auto* inputs = reinterpret_cast<const FloatInputs<F>*>(work.inputs) + row;
    Lookahead ahead = work.ahead;
    ahead.pace = ceil_div(ahead.pace, PASSES);
    for (int column = 0; column < PANEL; column += V * LANES) {
        work.warmer.fetch();
        typename F::Lanes dots[R][V] = {};
        const uint8_t* stored[V];
        UNROLL for (int v = 0; v < V; v++) stored[v] = chunk + HEADER_BYTES<F> + (column + v * LANES) * 4;
        accumulate<F>(dots, stored, PANEL * 4, inputs->values, sizeof(*inputs) / sizeof(typename F::Input),
                      work.depth / F::PER_LANE,
                      [&](int64_t) INLINED { ahead.advance<PAGES, LEVEL>(ceil_div(LINES, PASSES)); });
        float* sums = work.sums + row * PANEL + column;
        UNROLL for (int v = 0; v < V; v++) {
            Floats scales = chunk_scales<F>(chunk, column + v * LANES);
            UNROLL for (int r = 0; r < R; r++) {
                float* sum = sums + r * PANEL + v * LANES;
                store(sum, multiply_add(to_floats(dots[r][v]), scales * inputs[r].scale, load(sum)));
            }
        }
    }
    work.ahead.at = ahead.at;
    work.ahead.limit = ahead.limit;
}

template <class F>
void multiply_floats(PanelWork& work, const uint8_t* chunk) {
    work.for_tiles<TILE_ROWS>([&](int64_t row, auto rows) {
        auto tile = work.ahead.pace > 80 ? multiply_float_tile<F, rows(), 4> : multiply_float_tile<F, rows(), 1>;
        tile(work, row, chunk);
    });
}

template <class F>
Multiplier float_multiplier() {
    auto multiply = [](PanelWork& work) { multiply_floats<F>(work, work.weights); };
    return {sizeof(FloatInputs<F>), TILE_ROWS, F::PER_LANE, FloatInputs<F>::prepare, multiply};
}

inline Multiplier dequantizing_multiplier() {
    Multiplier way = float_multiplier<Float32>();
    way.multiply = [](PanelWork& work) {
        alignas(64) float weights[CHUNK * PANEL];
        const CodedChunk chunk(*work.op.matrix->encoding, work.weights, work.depth);
        for (int column = 0; column < PANEL; column += LANES) {
            chunk.for_weights(column,
                              [&](int64_t k, Floats some) INLINED { store(weights + k * PANEL + column, some); });
        }
        multiply_floats<Float32>(work, reinterpret_cast<const uint8_t*>(weights));
    };
    return way;
}
