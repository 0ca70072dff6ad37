// These kernels multiply 16 rows at a time on AMX's int8 tiles. An int16 is split into an unsigned low byte and a
// signed high byte, so the tiles give the same integers as the vector kernels, and the same code then scales them.
#pragma once

#include HEADRACE_AMX
#include "linear_floats.h"
#include "linear_quantized.h"

constexpr int AMX_ROWS = 16, AMX_COLUMNS = 16, AMX_DEPTH = 64;
enum AmxTile { SUMS_0, SUMS_1, SUMS_2, INPUTS_LOW, INPUTS_HIGH, WEIGHTS_LOW, WEIGHTS_HIGH };
using AmxSums = int32_t[AMX_ROWS][PANEL];
constexpr int AMX_STRIDE = 4 * PANEL;  // between the rows of sums, and of weights

inline void shape_tiles(int depth) {
    struct alignas(64) {
        uint8_t palette = 1, reserved[15] = {};
        uint16_t bytes[16] = {};
        uint8_t rows[16] = {};
    } shapes;
    for (int tile = SUMS_0; tile <= WEIGHTS_HIGH; tile++) {
        shapes.bytes[tile] = tile == INPUTS_LOW || tile == INPUTS_HIGH ? depth : 4 * AMX_COLUMNS;
        shapes.rows[tile] = tile >= WEIGHTS_LOW ? depth / 4 : AMX_ROWS;
    }
    load_tile_shapes(&shapes);
}

// For each 16 rows, calls multiply(inputs, column) for each 16 outputs, and then add(row, its place in the 16).
// The last 16 reach back over earlier rows, so the matmul must have at least 16.
template <class Inputs, class Multiply, class Add>
INLINE void for_amx_tiles(PanelWork& work, int depth, Multiply multiply, Add add) {
    if (work.is_first) shape_tiles(depth);
    for (int64_t row = 0; row < work.rows; row += AMX_ROWS) {
        const int64_t first = std::min(row, work.rows - AMX_ROWS), count = first + AMX_ROWS - row;
        for (int column = 0; column < PANEL; column += AMX_COLUMNS) {
            work.ahead.advance<1, SECOND_LEVEL>(ceil_div(work.ahead.pace, 64));
            multiply(reinterpret_cast<const Inputs*>(work.inputs) + first, column);
        }
        work.warmer.fetch();
        for (int64_t own = row; own < row + count; own++) add(own, own - first);
        work.finish(row, count);
    }
    if (work.is_last) release_tiles();  // so that the kernel need not save them when it switches threads
}

// Interleaves the int16 values of two vectors, and stores their low and their high bytes.
INLINE void store_planes(void* low, void* high, Ints first, Ints second) {
    store(low, (Bits(first) & 0x00ff00ff) | (Bits(second) << 8 & 0xff00ff00));
    store(high, (Bits(first) >> 8 & 0x00ff00ff) | (Bits(second) & 0xff00ff00));
}

// Past the chunk's depth, these are zero up to a multiple of AMX_DEPTH.
struct alignas(64) WeightPlanes {
    int32_t low[CHUNK / 4][PANEL], high[CHUNK / 4][PANEL];

    INLINE void load_tiles(int64_t k, int column) const {
        load_tile<WEIGHTS_LOW>(&low[k / 4][column], AMX_STRIDE);
        load_tile<WEIGHTS_HIGH>(&high[k / 4][column], AMX_STRIDE);
    }
};

// In each 64 along K, these and the 16-bit weights interleave the first 32 with the second 32.
struct alignas(64) InputPlanes {
    uint8_t low[CHUNK], high[CHUNK];
    float scale;

    static void prepare(const Matrix&, const float* x, int64_t depth, void* memory) {
        InputPlanes& planes = *static_cast<InputPlanes*>(memory);
        alignas(64) int16_t values[CHUNK] = {};
        planes.scale = to_inputs(x, depth, values);
        for (int64_t k = 0; k < depth; k += AMX_DEPTH) {
            for (int i = 0; i < AMX_DEPTH / 2; i += 2 * LANES) {
                const int16_t* first = values + k + i;
                store_planes(planes.low + k + 2 * i, planes.high + k + 2 * i, load<Ints>(first),
                             load<Ints>(first + AMX_DEPTH / 2));
            }
        }
    }
};

inline void multiply_16_bits_on_amx(PanelWork& work) {
    WeightPlanes weights;
    for (int64_t quad = 0; quad < round_up(work.depth, AMX_DEPTH) / 4; quad++) {
        const int64_t k = quad / 16 * AMX_DEPTH + quad % 16 * 2;
        for (int column = 0; column < PANEL; column += LANES) {
            auto pairs = [&](int64_t at) INLINED {
                return at < work.depth
                           ? load<Ints>(work.weights + HEADER_BYTES<Pairs16> + (at / 2 * PANEL + column) * 4)
                           : Ints{};
            };
            store_planes(&weights.low[quad][column], &weights.high[quad][column], pairs(k), pairs(k + AMX_DEPTH / 2));
        }
    }
    alignas(64) AmxSums dots[3];
    auto multiply = [&](const InputPlanes* inputs, int column) INLINED {
        zero_tile<SUMS_0>(), zero_tile<SUMS_1>(), zero_tile<SUMS_2>();
        for (int64_t k = 0; k < work.depth; k += AMX_DEPTH) {
            load_tile<INPUTS_LOW>(inputs->low + k, sizeof *inputs);
            load_tile<INPUTS_HIGH>(inputs->high + k, sizeof *inputs);
            weights.load_tiles(k, column);
            multiply_tiles<SUMS_1, INPUTS_LOW, uint8_t, WEIGHTS_HIGH, int8_t>();
            multiply_tiles<SUMS_0, INPUTS_LOW, uint8_t, WEIGHTS_LOW, uint8_t>();
            multiply_tiles<SUMS_2, INPUTS_HIGH, int8_t, WEIGHTS_HIGH, int8_t>();
            multiply_tiles<SUMS_1, INPUTS_HIGH, int8_t, WEIGHTS_LOW, uint8_t>();
        }
        store_tile<SUMS_0>(&dots[0][0][column], AMX_STRIDE);
        store_tile<SUMS_2>(&dots[2][0][column], AMX_STRIDE);
        store_tile<SUMS_1>(&dots[1][0][column], AMX_STRIDE);
    };
    for_amx_tiles<InputPlanes>(work, AMX_DEPTH, multiply, [&](int64_t row, int64_t place) INLINED {
        const float scale = reinterpret_cast<const InputPlanes*>(work.inputs)[row].scale;
        UNROLL for (int column = 0; column < PANEL; column += LANES) {
            auto part = [&](int i) INLINED { return load<Bits>(&dots[i][place][column]) << 8 * i; };
            const Floats whole = to_floats(Ints(part(0) + part(1) + part(2)));  // a part may wrap, but their sum fits
            float* sum = work.sums + row * PANEL + column;
            store(sum, multiply_add(whole, chunk_scales<Pairs16>(work.weights, column) * scale, load(sum)));
        }
    });
}

// Scales one row's dot products, which dots_at(g, column) gives for each group, and adds them to its sums.
template <class Levels, class DotsAt>
INLINE void add_amx_row(PanelWork& work, int64_t row, const Levels& weights, DotsAt dots_at) {
    using A = typename Levels::Sums;
    const auto* inputs = reinterpret_cast<const QuantizedInputs<A>*>(work.inputs) + row;
    for (int column = 0; column < PANEL; column += 4 * LANES) {
        QuantizedTile<Levels, 1, 4>(weights, inputs, column)
            .add_groups(work.sums + row * PANEL, work.depth, A::group(*work.op.matrix->encoding),
                        [&](auto& dots, int64_t g, int64_t, int64_t, int) INLINED {
                            UNROLL for (int v = 0; v < 4; v++) dots[0][v] += dots_at(g, column + v * LANES);
                        });
    }
}

template <class F>
using ScaledLevels = Arithmetic<F::Packed::GROUP, true, F::Packed::SHIFT, 8, true, 0>;

// A level times its integer scale is an int16, so the tiles sum a whole chunk.
template <class F>
void multiply_integer_scales_on_amx(PanelWork& work) {
    using A = ScaledLevels<F>;
    const PackedLevels<F> packed(*work.op.matrix->encoding, work.weights, work.depth);
    UnpackedHeader<A> header;
    header.unpack(packed);
    WeightPlanes weights;
    for (int64_t k = 0; k < round_up(work.depth, AMX_DEPTH); k += BUNDLE) {
        for (int column = 0; column < PANEL; column += LANES) {
            UNROLL for (int i = 0; i < BUNDLE / 4; i++) {
                QuadPairs pairs = {};
                if (k < work.depth) {
                    const Bits scale = Bits(header.integer_scale((k + 4 * i) / A::GROUP, column));
                    auto scaled = [&](Ints levels) INLINED {
                        return Ints((ShortPairs(levels) - int16_t(packed.code.zero)) *
                                    ShortPairs((scale & 0xffff) | scale << 16));
                    };
                    pairs = packed.level_pairs(k, i, column);
                    pairs = {scaled(pairs.even), scaled(pairs.odd)};
                }
                store_planes(&weights.low[k / 4 + i][column], &weights.high[k / 4 + i][column], pairs.even, pairs.odd);
            }
        }
    }
    alignas(64) AmxSums dots[2];
    auto multiply = [&](const QuantizedInputs<A>* inputs, int column) INLINED {
        zero_tile<SUMS_0>(), zero_tile<SUMS_1>();
        for (int64_t k = 0; k < work.depth; k += AMX_DEPTH) {
            load_tile<INPUTS_LOW>(inputs->values + k, sizeof *inputs);
            weights.load_tiles(k, column);
            multiply_tiles<SUMS_0, INPUTS_LOW, int8_t, WEIGHTS_LOW, uint8_t>();
            multiply_tiles<SUMS_1, INPUTS_LOW, int8_t, WEIGHTS_HIGH, int8_t>();
        }
        store_tile<SUMS_0>(&dots[0][0][column], AMX_STRIDE);
        store_tile<SUMS_1>(&dots[1][0][column], AMX_STRIDE);
    };
    for_amx_tiles<QuantizedInputs<A>>(work, AMX_DEPTH, multiply, [&](int64_t row, int64_t place) INLINED {
        add_amx_row(work, row, header, [&](int64_t, int column) INLINED {
            return load<Ints>(&dots[0][place][column]) + load<Ints>(&dots[1][place][column]) * 256;
        });
    });
}

// Each group has its own float scale, so the tiles sum one group at a time.
template <class F>
void multiply_float_scales_on_amx(PanelWork& work) {
    using A = typename F::Unpacked;
    UnpackedLevels<A> weights;
    weights.unpack(PackedLevels<F>(*work.op.matrix->encoding, work.weights, work.depth));
    const int64_t group = A::group(*work.op.matrix->encoding), depth = std::min<int64_t>(group, AMX_DEPTH);
    alignas(64) AmxSums dots[A::GROUPS];
    auto multiply = [&](const QuantizedInputs<A>* inputs, int column) INLINED {
        // Groups take turns on two sets of tiles, so that one is loaded and stored while the other multiplies.
        auto sum_group = [&](int64_t g, auto turn) INLINED {
            zero_tile<SUMS_0 + turn()>();
            for (int64_t k = g * group; k < (g + 1) * group; k += depth) {
                load_tile<INPUTS_LOW + turn()>(inputs->values + k, sizeof *inputs);
                load_tile<WEIGHTS_LOW + turn()>(weights.lanes + weights.place(k, 0, column), AMX_STRIDE);
                multiply_tiles<SUMS_0 + turn(), INPUTS_LOW + turn(), int8_t, WEIGHTS_LOW + turn(), uint8_t>();
            }
        };
        for (int64_t g = 0; g * group < work.depth; g += 2) {
            const bool has_second = (g + 1) * group < work.depth;
            sum_group(g, std::integral_constant<int, 0>{});
            if (has_second) sum_group(g + 1, std::integral_constant<int, 1>{});
            store_tile<SUMS_0>(&dots[g][0][column], AMX_STRIDE);
            if (has_second) store_tile<SUMS_1>(&dots[g + 1][0][column], AMX_STRIDE);
        }
    };
    for_amx_tiles<QuantizedInputs<A>>(work, depth, multiply, [&](int64_t row, int64_t place) INLINED {
        add_amx_row(work, row, weights,
                    [&](int64_t g, int column) INLINED { return load<Ints>(&dots[g][place][column]); });
    });
}

template <class Inputs>
Multiplier amx_multiplier(void (*multiply)(PanelWork&)) {
    return {sizeof(Inputs), AMX_ROWS, CHUNK * AMX_COLUMNS / PANEL, Inputs::prepare, multiply};
}

// Replaces `way` if the tiles can multiply this matrix. Levels of 16 bits, as FP8 has, stay on the vector kernels.
inline void prefer_amx(const Matrix& matrix, int64_t rows, Multiplier& way) {
    if (rows < AMX_ROWS || matrix.float_inputs) return;
    if (!matrix.encoding) return void(way = amx_multiplier<InputPlanes>(multiply_16_bits_on_amx));
    with_format(*matrix.encoding, [&](auto format) {
        using F = decltype(format);
        if constexpr (F::Packed::INTEGER_SCALES) {
            way = amx_multiplier<QuantizedInputs<ScaledLevels<F>>>(multiply_integer_scales_on_amx<F>);
        } else if constexpr (F::Packed::LEVEL_BITS <= 8) {
            way = amx_multiplier<QuantizedInputs<typename F::Unpacked>>(multiply_float_scales_on_amx<F>);
        }
    });
}
