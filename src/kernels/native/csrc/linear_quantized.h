// These kernels multiply a chunk of quantized weights in integers. formats.h defines the sums.
#pragma once

#include "formats.h"
#include "panel_work.h"

template <class A>
struct alignas(64) QuantizedInputs {
    typename A::Input values[CHUNK];  // as int16, each four are in the order of QuadPairs
    float scales[A::GROUPS];          // with integer scales, only the first is used
    // Each group's sum of inputs, in the form that its shift needs:
    //   none: times minus the constant zero, to start the group's dot product from;
    //   zero points: negated, as an int16 in the low half;
    //   float offsets: negated, as a float that includes the input scale;
    //   integer offsets: negated, as int16 values side by side.
    int32_t sums[A::GROUPS];

    static void prepare(const Matrix& matrix, const float* x, int64_t depth, void* memory) {
        QuantizedInputs& inputs = *static_cast<QuantizedInputs*>(memory);
        if constexpr (A::LEVEL_BITS == 16) {
            std::fill_n(inputs.scales, A::GROUPS, to_inputs(x, depth, inputs.values) * float(matrix.encoding->unit));
        } else {
            inputs.round_to_bytes(*matrix.encoding, x, depth);
        }
        for (int64_t i = 0; A::DOT == Dot::PAIRS && i < depth; i += 4) {
            std::swap(inputs.values[i + 1], inputs.values[i + 2]);
        }
    }

private:
    INLINE void round_to_bytes(const Encoding& code, const float* x, int64_t depth) {
        const int64_t group = A::group(code), span = A::INTEGER_SCALES ? depth : group;
        // Two passes, so that one group's reduction and division overlap the next one's.
        for (int64_t g = 0, i = 0; i < depth; g++, i += span) scales[g] = largest_magnitude(x + i, span) * (1.0f / 127);
        std::fill_n(sums, A::GROUPS, 0);
        float scale = 0;
        for (int64_t g = 0, i = 0; i < depth; g++, i += group) {
            float sum;
            scale = quantize(x + i, group, scales[A::INTEGER_SCALES ? 0 : g], values + i, &sum);
            const float rounded = ROUNDER - sum;
            const int16_t negated = load<int32_t>(&rounded);
            if (A::SHIFT == UNSHIFTED) sums[A::FOLDED ? 0 : g] += negated * A::zero(code);
            if (A::SHIFT == ZERO_POINTS) sums[g] = uint16_t(negated);
            if (A::SHIFT == OFFSETS && A::INTEGER_SCALES) store(reinterpret_cast<int16_t*>(sums) + g, negated);
            if (A::SHIFT == OFFSETS && !A::INTEGER_SCALES) store(sums + g, negated * scale);
            if (!A::INTEGER_SCALES) scales[g] = scale * float(code.unit);
        }
        if (A::INTEGER_SCALES) scales[0] = scale * float(code.unit);
    }
};

// Multiplies R rows by the V vectors of outputs from `column` on.
template <class Levels, int R, int V>
class QuantizedTile {
    using A = typename Levels::Sums;
    using Dots = Ints[R][V];
    using Total = std::conditional_t<A::INTEGER_SCALES, Ints, Floats>;
    static constexpr int HALVES = A::GROUP == 16 && !A::FOLDED ? 2 : 1;
    // Widening int16 sums is a multiplication anyway. It can apply the scale if the dot product starts from zero.
    static constexpr bool SCALES_WHILE_WIDENING = A::DOT == Dot::SHORT_SUMS && A::INTEGER_SCALES && A::SHIFT == OFFSETS;

    const Levels& weights;
    const QuantizedInputs<A>* inputs;
    const int64_t column;
    Total totals[R][V];

    template <class Body>
    static INLINE void for_each(Body body) {
        UNROLL for (int v = 0; v < V; v++) {
            UNROLL for (int r = 0; r < R; r++) body(r, v);
        }
    }

    INLINE int64_t at(int64_t v) const { return column + v * LANES; }
    INLINE Ints input(int r, int64_t k, int i) const { return splat(load<int32_t>(inputs[r].values + k + i)); }

    INLINE void start(Dots& dots, int64_t g) const {
        for_each([&](int r, int v) INLINED {
            dots[r][v] = A::SHIFT == UNSHIFTED && A::LEVEL_BITS <= 8 ? splat(inputs[r].sums[g]) : Ints{};
            if constexpr (A::SHIFT == ZERO_POINTS) {
                dots[r][v] = dot_pairs(Ints{}, weights.zero_points(g, at(v)) - A::FLIP, splat(inputs[r].sums[g]));
            }
        });
    }

    // Returns the pairs that int16 sums are multiplied by as they are widened.
    INLINE Ints widening(int64_t g, int v) const {
        const Bits scale = Bits(SCALES_WHILE_WIDENING ? weights.integer_scale(g, at(v)) : splat(1));
        return Ints(scale << 16 | (scale & 0xffff));
    }

    // Adds COUNT quads of the bundle at `k`, from quad `first` on.
    template <int COUNT>
    INLINE void add_quads(Dots& dots, int64_t g, int64_t k, int first) const {
        constexpr int RUN = A::DOT == Dot::SHORT_SUMS ? std::min(COUNT, 128 >> A::LEVEL_BITS) : 1;
        [[maybe_unused]] Dots shorts;
        UNROLL for (int i = 0; i < COUNT; i++) {
            const int quad = first + i;
            if constexpr (A::DOT == Dot::PAIRS && R == 1) {  // no row shares the pairs, so they need not be kept
                const Ints even = input(0, k, 4 * quad), odd = input(0, k, 4 * quad + 2);
                UNROLL for (int v = 0; v < V; v++) {
                    const QuadPairs pairs = weights.level_pairs(k, quad, at(v));
                    dots[0][v] = dot_pairs(dot_pairs(dots[0][v], pairs.even, even), pairs.odd, odd);
                }
            } else if constexpr (A::DOT == Dot::PAIRS) {
                QuadPairs pairs[V];
                UNROLL for (int v = 0; v < V; v++) pairs[v] = weights.level_pairs(k, quad, at(v));
                UNROLL for (int half = 0; half < 2; half++) {
                    UNROLL for (int r = 0; r < R; r++) {
                        const Ints x = input(r, k, 4 * quad + 2 * half);
                        UNROLL for (int v = 0; v < V; v++) {
                            dots[r][v] = dot_pairs(dots[r][v], half ? pairs[v].odd : pairs[v].even, x);
                        }
                    }
                }
            } else {
                Ints levels[V];
                UNROLL for (int v = 0; v < V; v++) {
                    levels[v] = weights.levels(k, quad, at(v)) ^ int32_t(A::FLIP * 0x01010101u);
                }
                UNROLL for (int r = 0; r < R; r++) {
                    const Ints x = input(r, k, 4 * quad);
                    UNROLL for (int v = 0; v < V; v++) {
                        if constexpr (A::DOT == Dot::QUADS) {
                            dots[r][v] = dot_quads(dots[r][v], levels[v], x);
                        } else {
                            shorts[r][v] =
                                i % RUN ? add_byte_products(shorts[r][v], levels[v], x) : byte_products(levels[v], x);
                            if (i % RUN == RUN - 1) dots[r][v] = dot_pairs(dots[r][v], shorts[r][v], widening(g, v));
                        }
                    }
                }
            }
        }
    }

    INLINE void add_group(const Dots& dots, int64_t g) {
        for_each([&](int r, int v) INLINED {
            auto& total = totals[r][v];
            if constexpr (A::FOLDED) {
                total = dots[r][v];
            } else if constexpr (SCALES_WHILE_WIDENING) {
                total += dots[r][v];
            } else if constexpr (A::INTEGER_SCALES) {
                total += dots[r][v] * weights.integer_scale(g, at(v));
            } else {
                total = multiply_add(to_floats(dots[r][v]), weights.scale(g, at(v)) * inputs[r].scales[g], total);
                if (A::SHIFT == OFFSETS) {
                    total = multiply_add(weights.offset(g, at(v)), splat(load<float>(inputs[r].sums + g)), total);
                }
            }
        });
    }

    INLINE void add_chunk(float* sums, int64_t depth) const {
        for_each([&](int r, int v) INLINED {
            float* sum = sums + r * PANEL + at(v);
            store(sum, multiply_add(to_floats(totals[r][v]), weights.factor(at(v)) * inputs[r].scales[0], load(sum)));
        });
        if constexpr (A::SHIFT == OFFSETS) {
            Dots dots = {};
            _Pragma("GCC unroll 1") for (int64_t g = 0; g * A::GROUP < depth; g += 2) {
                for_each([&](int r, int v) INLINED {
                    dots[r][v] = dot_pairs(dots[r][v], weights.offset_pairs(g, at(v)), splat(inputs[r].sums[g / 2]));
                });
            }
            for_each([&](int r, int v) INLINED {
                float* sum = sums + r * PANEL + at(v);
                store(sum, multiply_add(to_floats(dots[r][v]), weights.offset_factor(at(v)) * inputs[r].scales[0],
                                        load(sum)));
            });
        }
    }

public:
    INLINE QuantizedTile(const Levels& weights, const QuantizedInputs<A>* inputs, int64_t column)
        : weights(weights), inputs(inputs), column(column) {}

    // Adds each group to sums[R][PANEL]. multiply(dots, g, begin, end, half) adds group g's products to `dots`. The
    // group is in the bundles from `begin` to `end`, or if it has 16 columns, in that half of one bundle.
    template <class Multiply>
    INLINE void add_groups(float* sums, int64_t depth, int64_t group, Multiply multiply) {
        for_each([&](int r, int v) INLINED {
            totals[r][v] = A::INTEGER_SCALES ? Total{} : load<Total>(sums + r * PANEL + at(v));
        });
        const int64_t span = A::FOLDED ? depth : std::max<int64_t>(group, BUNDLE);
        _Pragma("GCC unroll 1") for (int64_t g = 0, k = 0; k < depth; g += HALVES, k += span) {
            UNROLL for (int half = 0; half < HALVES; half++) {
                Dots dots;
                start(dots, g + half);
                multiply(dots, g + half, k, k + span, half);
                add_group(dots, g + half);
            }
        }
        if constexpr (A::INTEGER_SCALES) {
            add_chunk(sums, depth);
        } else {
            for_each([&](int r, int v) INLINED { store(sums + r * PANEL + at(v), totals[r][v]); });
        }
    }

    // sums[R][PANEL] += inputs[R] . weights. It calls `fetch` once for each bundle.
    template <class Fetch>
    INLINE void add_to(float* sums, int64_t depth, int64_t group, Fetch fetch) {
        constexpr int QUADS = BUNDLE / 4 / HALVES;
        add_groups(sums, depth, group, [&](Dots& dots, int64_t g, int64_t k, int64_t end, int half) INLINED {
            do {
                if (half == 0) fetch();
                add_quads<QUADS>(dots, g, k, half * QUADS);
            } while ((k += BUNDLE) < end);
        });
    }
};

// A tile's dot products and its totals are both kept in registers.
constexpr int QUANTIZED_ROWS = LANES == 16 ? 6 : 4;

template <int R, class Levels>
INLINE void multiply_quantized_tile(PanelWork& work, int64_t row, const Levels& weights) {
    using A = typename Levels::Sums;
    // One row is bound by memory, which is read fastest in a single pass.
    constexpr int V = R == 1 && LANES == 8 ? 8 : R <= 2 ? 4 : 2, PASSES = PANEL / LANES / V;
    const auto* inputs = reinterpret_cast<const QuantizedInputs<A>*>(work.inputs) + row;
    const int64_t depth = work.depth, group = A::group(*work.op.matrix->encoding);
    Lookahead ahead = work.ahead;
    ahead.pace = ceil_div(ahead.pace, PASSES);
    const int lines = ceil_div(ahead.pace, 64);
    _Pragma("GCC unroll 1") for (int64_t column = 0; column < PANEL; column += V * LANES) {
        work.warmer.fetch();
        QuantizedTile<Levels, R, V>(weights, inputs, column)
            .add_to(work.sums + row * PANEL, depth, group,
                    [&]() INLINED { ahead.advance<1, R <= 4 ? FIRST_LEVEL : SECOND_LEVEL>(lines); });
    }
    work.ahead.at = ahead.at;
    work.ahead.limit = ahead.limit;
}

template <class F, int R>
[[gnu::noinline]] void multiply_packed_tile(PanelWork& work, int64_t row) {
    multiply_quantized_tile<R>(work, row, PackedLevels<F>(*work.op.matrix->encoding, work.weights, work.depth));
}

template <class A, int R>
[[gnu::noinline]] void multiply_unpacked_tile(PanelWork& work, int64_t row, const UnpackedLevels<A>& weights) {
    multiply_quantized_tile<R>(work, row, weights);
}

template <class F, int MOST>
void multiply_packed(PanelWork& work) {
    work.for_tiles<MOST>([&](int64_t row, auto rows) { multiply_packed_tile<F, rows()>(work, row); });
}

template <class F>
void multiply_unpacked(PanelWork& work) {
    using A = typename F::Unpacked;
    UnpackedLevels<A> weights;
    weights.unpack(PackedLevels<F>(*work.op.matrix->encoding, work.weights, work.depth));
    work.for_tiles<QUANTIZED_ROWS>(
        [&](int64_t row, auto rows) { multiply_unpacked_tile<A, rows()>(work, row, weights); });
}

template <class A>
Multiplier multiplier_of(int64_t tile_rows, void (*multiply)(PanelWork&)) {
    return {sizeof(QuantizedInputs<A>), tile_rows, BUNDLE, QuantizedInputs<A>::prepare, multiply};
}

template <class F>
Multiplier quantized_multiplier(int64_t rows) {
    if constexpr (F::BITS == 8 && F::CODEBOOK == INTEGERS) {  // there is nothing to unpack
        return multiplier_of<typename F::Packed>(QUANTIZED_ROWS, multiply_packed<F, QUANTIZED_ROWS>);
    } else {
        // Unpacking in registers overlaps the arithmetic. That pays for one tile of rows, or two if it is cheap.
        constexpr bool IS_CHEAP = HAS_QUAD_DOT ? F::Packed::LEVEL_BITS <= 8 && !F::FOLDS_SCALES : F::FOLDS_INTO_PAIRS;
        if (rows <= (IS_CHEAP ? 2 : 1) * QUANTIZED_ROWS) {
            return multiplier_of<typename F::Packed>(QUANTIZED_ROWS, multiply_packed<F, QUANTIZED_ROWS>);
        }
        return multiplier_of<typename F::Unpacked>(QUANTIZED_ROWS, multiply_unpacked<F>);
    }
}
