// This file lists the encodings that have integer kernels, and reads their chunks as integer levels.
//
// With float scales, each group of inputs has its own int8 scale, and for each group in turn
//     sum = fma(dot(levels - zero, inputs), scale * input scale, sum).
// With integer scales, as the K-quants have, a chunk's inputs share one scale, and the whole chunk is summed in int32:
//     sum = fma(the sum over groups of scale * dot(levels - zero, inputs), factor * input scale, sum).
// Offsets are then subtracted in the same way. The integers are exact, so each CPU reaches them by its fastest route.
#pragma once

#include "coded.h"

enum class Dot {
    QUADS,       // one instruction adds four products of bytes to an int32
    SHORT_SUMS,  // products of bytes are added in int16 for as long as they fit
    PAIRS,       // levels and inputs are int16
};

// Returns the most bits that this CPU multiplies as fast as `bits`, so that formats can share their kernels.
constexpr int widest_alike(int bits) {
    if (bits == 16) return 16;
    if (QUAD_DOT_IS_SIGNED) return std::max(bits, 7);
    return HAS_BYTE_PRODUCTS && !HAS_QUAD_DOT ? std::max(bits, 4) : 8;
}

constexpr int ANY_GROUP = 0;  // a multiple of BUNDLE that is known at run time
constexpr int ITS_OWN_ZERO = -1;

// Describes the sums, however the codes are stored. If FOLDED, the levels are already multiplied by their scales.
template <int GROUP_, bool INTEGER_SCALES_, Shift SHIFT_, int LEVEL_BITS_, bool FOLDED_ = false,
          int ZERO = ITS_OWN_ZERO>
struct Arithmetic {
    static constexpr int GROUP = GROUP_, GROUPS = CHUNK / (GROUP == 16 ? 16 : BUNDLE), LEVEL_BITS = LEVEL_BITS_;
    static constexpr bool INTEGER_SCALES = INTEGER_SCALES_, FOLDED = FOLDED_;
    static constexpr Shift SHIFT = SHIFT_;
    static constexpr Dot DOT = HAS_QUAD_DOT && LEVEL_BITS <= 8        ? Dot::QUADS
                               : HAS_BYTE_PRODUCTS && LEVEL_BITS < 8 ? Dot::SHORT_SUMS
                                                                     : Dot::PAIRS;
    static constexpr int FLIP = QUAD_DOT_IS_SIGNED && LEVEL_BITS == 8 ? 128 : 0;  // subtracted to make a level signed
    using Input = std::conditional_t<DOT == Dot::PAIRS, int16_t, int8_t>;

    static INLINE int64_t group(const Encoding& code) { return GROUP == ANY_GROUP ? code.group : GROUP; }
    static INLINE int32_t zero(const Encoding& code) { return (ZERO == ITS_OWN_ZERO ? code.zero : ZERO) - FLIP; }
};

template <int BITS_, int GROUP, ScaleType SCALES, Shift SHIFT, Codebook CODEBOOK_ = INTEGERS, int LEVEL_BITS = BITS_>
struct Format {
    static constexpr int BITS = BITS_;
    static constexpr Codebook CODEBOOK = CODEBOOK_;
    static constexpr bool HAS_FACTORS = are_integers(SCALES) || SCALES == SCALES_E4M3;
    using Packed = Arithmetic<GROUP, are_integers(SCALES), SHIFT, widest_alike(LEVEL_BITS)>;

    // Where any byte costs the same, unpacking can do more. It multiplies 2-bit and 3-bit levels by their scales, which
    // have 4 and 6 bits, and it gives 4-bit levels one zero point.
    static constexpr bool FOLDS_SCALES = HAS_QUAD_DOT && BITS < 4;
    static constexpr bool FOLDS_ZERO_POINTS = HAS_QUAD_DOT && BITS == 4 && SHIFT == ZERO_POINTS;
    static constexpr int FOLDED_ZERO = BITS == 2 ? 0 : BITS == 3 ? 124 : 15;
    using FoldedBytes = Arithmetic<GROUP, are_integers(SCALES), FOLDS_SCALES ? SHIFT : UNSHIFTED,
                                   widest_alike(BITS == 3 ? 8 : 6), FOLDS_SCALES, FOLDED_ZERO>;
    // Where levels are multiplied as int16, any of them has room for its scale.
    static constexpr bool FOLDS_INTO_PAIRS = Packed::DOT == Dot::PAIRS && are_integers(SCALES) && SHIFT == UNSHIFTED;
    using Unpacked = std::conditional_t<FOLDS_INTO_PAIRS, Arithmetic<GROUP, true, UNSHIFTED, 8, true, 0>,
                                        std::conditional_t<FOLDS_SCALES || FOLDS_ZERO_POINTS, FoldedBytes, Packed>>;

    static bool matches(const Encoding& code) {
        return code.bits == BITS && (GROUP == ANY_GROUP ? code.group >= BUNDLE : code.group == GROUP) &&
               code.scales == SCALES && code.shift == SHIFT && code.codebook == CODEBOOK &&
               code.has_factors == HAS_FACTORS && code.level_bits <= LEVEL_BITS &&
               (code.level_bits == 16) == (LEVEL_BITS == 16);
    }

    static INLINE Encoding with_constants(Encoding code) {
        code.bits = BITS, code.group = Packed::group(code), code.codebook = CODEBOOK;
        code.scales = SCALES, code.shift = SHIFT, code.has_factors = HAS_FACTORS;
        return code;
    }
};

// Calls body(format) with the encoding's format, if it has one.
template <class Body>
void with_format(const Encoding& code, Body body) {
    auto first_of = [&](auto... formats) { (void)((formats.matches(code) && (body(formats), true)) || ...); };
    first_of(
        Format<8, 32, SCALES_FLOAT16, UNSHIFTED>{},                   // Q8_0
        Format<4, 32, SCALES_FLOAT16, UNSHIFTED>{},                   // Q4_0
        Format<8, ANY_GROUP, SCALES_FLOAT16, ZERO_POINTS>{},          // int8
        Format<4, ANY_GROUP, SCALES_FLOAT16, ZERO_POINTS>{},          // int4, AWQ and GPTQ
        Format<4, 32, SCALES_FLOAT16, OFFSETS>{},                     // Q4_1
        Format<5, 32, SCALES_FLOAT16, UNSHIFTED>{},                   // Q5_0
        Format<5, 32, SCALES_FLOAT16, OFFSETS>{},                     // Q5_1
        Format<2, 16, SCALES_UINT4, OFFSETS>{},                       // Q2_K and the ternary types
        Format<3, 16, SCALES_INT8, UNSHIFTED>{},                      // Q3_K
        Format<4, 32, SCALES_INT8, OFFSETS>{},                        // Q4_K
        Format<5, 32, SCALES_INT8, OFFSETS>{},                        // Q5_K
        Format<6, 16, SCALES_INT8, UNSHIFTED>{},                      // Q6_K
        Format<4, 32, SCALES_FLOAT16, UNSHIFTED, TABLE, 8>{},         // IQ4_NL
        Format<4, 32, SCALES_INT8, UNSHIFTED, TABLE, 8>{},            // IQ4_XS and four smaller IQ types
        Format<4, 16, SCALES_INT8, UNSHIFTED, TABLE, 8>{},            // IQ2_XS, IQ2_S and IQ1_M
        Format<4, 32, SCALES_E8M0, UNSHIFTED, TABLE, 5>{},            // MXFP4
        Format<4, 16, SCALES_E4M3, UNSHIFTED, TABLE, 5>{},            // NVFP4
        Format<4, ANY_GROUP, SCALES_FLOAT32, UNSHIFTED, TABLE, 16>{}, // NF4 and FP4
        Format<8, ANY_GROUP, SCALES_FLOAT32, UNSHIFTED, E4M3, 16>{}); // FP8
}

// Holds a quad as int16: levels 0 and 2 in `even`, and levels 1 and 3 in `odd`.
struct QuadPairs {
    Ints even, odd;
};

INLINE QuadPairs split_bytes(Ints quad) { return {quad & 0x00ff00ff, Ints(UnsignedPairs(quad) >> 8)}; }

// Reads levels straight from a chunk as it is stored.
template <class F>
class PackedLevels : public CodedChunk {
    const Ints low_bytes = F::CODEBOOK == TABLE ? byte_table(code.table) : Ints{};
    const Ints high_bytes = F::CODEBOOK == TABLE ? byte_table(code.table + 16) : Ints{};

public:
    using Sums = typename F::Packed;

    INLINE PackedLevels(const Encoding& code, const uint8_t* bytes, int64_t depth)
        : CodedChunk(F::with_constants(code), bytes, depth) {}

    INLINE Ints levels(int64_t k, int i, int64_t column) const {
        return F::CODEBOOK == TABLE ? look_up_bytes(low_bytes, quad(k, i, column)) : quad(k, i, column);
    }

    INLINE QuadPairs level_pairs(int64_t k, int i, int64_t column) const {
        const Bits codes = Bits(quad(k, i, column));
        if constexpr (F::CODEBOOK == E4M3) {
            // Moved into a float's fields, a code is its value times 2^-120. The level is 8 times the value, rounded.
            auto level = [&](int byte) INLINED {
                return Bits(Floats(Ints(codes << (24 - 8 * byte)) >> 4 & int32_t(0x87f00000)) * 0x1p123f + ROUNDER);
            };
            return {Ints((level(0) & 0xffff) | level(2) << 16), Ints((level(1) & 0xffff) | level(3) << 16)};
        } else if constexpr (Sums::LEVEL_BITS == 16) {
            const Bits low = Bits(look_up_bytes(low_bytes, Ints(codes))),
                       high = Bits(look_up_bytes(high_bytes, Ints(codes)));
            return {Ints((low & 0x00ff00ff) | (high << 8 & 0xff00ff00)),
                    Ints((low >> 8 & 0x00ff00ff) | (high & 0xff00ff00))};
        } else {
            return split_bytes(levels(k, i, column));
        }
    }

    // Returns the offsets of groups g and g + 1 as a pair of int16. Past the last group, the second is arbitrary.
    INLINE Ints offset_pairs(int64_t g, int64_t column) const {
        return integer_offset(g, column) | integer_offset(g + 1, column) << 16;
    }
};

// Holds a chunk's scales and shifts with nothing left to unpack.
template <class A>
struct alignas(64) UnpackedHeader {
    using Sums = A;
    int32_t scales[A::GROUPS][PANEL], shifts[A::GROUPS][PANEL];
    float factors[2][PANEL];

    INLINE Floats scale(int64_t g, int64_t column) const { return load(&scales[g][column]); }
    INLINE Floats offset(int64_t g, int64_t column) const { return load(&shifts[g][column]); }
    INLINE Ints integer_scale(int64_t g, int64_t column) const { return load<Ints>(&scales[g][column]); }
    INLINE Ints offset_pairs(int64_t g, int64_t column) const { return load<Ints>(&shifts[g][column]); }
    INLINE Ints zero_points(int64_t g, int64_t column) const { return load<Ints>(&shifts[g][column]); }
    INLINE Floats factor(int64_t column) const { return load(&factors[0][column]); }
    INLINE Floats offset_factor(int64_t column) const { return load(&factors[1][column]); }

    template <class F>
    INLINE void unpack(const PackedLevels<F>& packed) {
        const int64_t group = packed.code.group, groups = packed.depth >> __builtin_ctzll(group);
        for (int64_t column = 0; column < PANEL; column += LANES) {
            if (A::INTEGER_SCALES) store(&factors[0][column], packed.factor(column));
            if (A::INTEGER_SCALES && A::SHIFT == OFFSETS) store(&factors[1][column], packed.offset_factor(column));
            for (int64_t g = 0; g < groups; g++) {
                store(&scales[g][column],
                      A::INTEGER_SCALES ? packed.integer_scale(g, column) : Ints(packed.scale(g, column)));
                if (A::SHIFT == ZERO_POINTS) store(&shifts[g][column], packed.zero_points(g, column));
                if (A::SHIFT == OFFSETS && !A::INTEGER_SCALES) store(&shifts[g][column], packed.offset(g, column));
                if (A::SHIFT == OFFSETS && A::INTEGER_SCALES && g % 2 == 0) {
                    store(&shifts[g][column], packed.offset_pairs(g, column));
                }
            }
        }
    }
};

// Holds a whole unpacked chunk in the L1 cache, so that many rows share the work of unpacking it.
template <class A>
struct UnpackedLevels : UnpackedHeader<A> {
    static constexpr int PARTS = A::DOT == Dot::PAIRS ? 2 : 1;
    int32_t lanes[CHUNK / 4 * PARTS * PANEL];  // [quads][PARTS][PANEL]

    static INLINE int64_t place(int64_t k, int i, int64_t column) {
        return k * (PARTS * PANEL / 4) + column + i * PARTS * PANEL;
    }

    INLINE Ints levels(int64_t k, int i, int64_t column) const { return load<Ints>(lanes + place(k, i, column)); }

    INLINE QuadPairs level_pairs(int64_t k, int i, int64_t column) const {
        return {levels(k, i, column), load<Ints>(lanes + place(k, i, column) + PANEL)};
    }

    template <class F>
    INLINE void unpack(const PackedLevels<F>& packed) {
        UnpackedHeader<A>::unpack(packed);
        for (int64_t k = 0; k < packed.depth; k += BUNDLE) {
            for (int64_t column = 0; column < PANEL; column += LANES) unpack_bundle(packed, k, column);
        }
    }

private:
    // No byte of a folded lane carries into the next, so a whole lane is multiplied or added to at once.
    template <class F>
    INLINE void unpack_bundle(const PackedLevels<F>& packed, uint64_t k, int64_t column) {
        const int64_t first = k >> __builtin_ctzll(packed.code.group);
        Bits times[2] = {}, plus[2] = {};
        UNROLL for (int half = 0; half < 2; half++) {
            if (F::FOLDS_SCALES) times[half] = Bits(this->integer_scale(first + half, column));
            if (F::FOLDS_INTO_PAIRS) {
                const Bits scale = Bits(this->integer_scale(first + half * (A::GROUP == 16), column));
                times[half] = scale << 16 | (scale & 0xffff);
            }
            if (F::FOLDS_SCALES && F::FOLDED_ZERO) plus[half] = (F::FOLDED_ZERO - times[half] * 4) * 0x01010101;
            if (F::FOLDS_ZERO_POINTS) {
                plus[half] = (F::FOLDED_ZERO - Bits(packed.zero_points(first, column))) * 0x01010101;
            }
        }
        UNROLL for (int i = 0; i < BUNDLE / 4; i++) {
            int32_t* to = lanes + place(k, i, column);
            if constexpr (PARTS == 2) {
                const QuadPairs pairs = packed.level_pairs(k, i, column);
                auto folded = [&](Ints pair) INLINED {
                    if (!F::FOLDS_INTO_PAIRS) return pair;
                    return Ints((ShortPairs(pair) - int16_t(packed.code.zero)) * ShortPairs(times[i / 4]));
                };
                store(to, folded(pairs.even));
                store(to + PANEL, folded(pairs.odd));
            } else {
                const Bits quad = Bits(packed.levels(k, i, column));
                store(to, (F::FOLDS_SCALES ? quad * times[i / 4] : quad) + plus[i / 4]);
            }
        }
    }
};
