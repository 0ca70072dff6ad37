// This file gives the layout of a quantized chunk, which is the same on every CPU.
//
// A chunk holds these, each for 64 outputs: the factors, the offsets' factors, every group's scales, every group's zero
// points or offsets, and the codes. Codes come in bundles of 32 along K. A bundle of B-bit codes has B lanes for each
// output, as [B][64]. Byte i of those lanes, read first to last, is a string of bits that holds codes i, i + 4, and so
// on to i + 28. So a shift and a mask leave a quad: four consecutive codes, one in each byte.
#pragma once

#include "matrix.h"

constexpr int BUNDLE = 32;

enum Codebook : int64_t { INTEGERS, TABLE, E4M3, E5M2 };
// With UINT4, a byte has the group's scale in its low half and its offset in its high half.
enum ScaleType : int64_t { SCALES_FLOAT16, SCALES_FLOAT32, SCALES_INT8, SCALES_E4M3, SCALES_E8M0, SCALES_UINT4 };
enum Shift : int64_t { UNSHIFTED, ZERO_POINTS, OFFSETS };

constexpr bool are_integers(ScaleType scales) { return scales == SCALES_INT8 || scales == SCALES_UINT4; }

struct Encoding {
    int64_t bits, group;  // the group is a power of two
    Codebook codebook;
    ScaleType scales;
    Shift shift;
    int64_t has_factors;
    // The integer kernels turn a code into a level, which stands for (level - zero) * unit. A level is unsigned if it
    // has up to 8 bits, and is otherwise an int16. A table has the levels' 16 low bytes, and then their high bytes.
    int64_t level_bits, zero;
    double unit;
    const uint8_t* table;
    const float* levels;  // a table's exact values

    constexpr int scale_bytes() const { return scales == SCALES_FLOAT32 ? 4 : scales == SCALES_FLOAT16 ? 2 : 1; }
    constexpr int shift_bytes() const {
        return shift == ZERO_POINTS ? 1 : shift == OFFSETS && scales != SCALES_UINT4 ? scale_bytes() : 0;
    }
    constexpr int factor_bytes() const { return !has_factors ? 0 : are_integers(scales) ? 2 : 4; }
};

// Decodes FP8 values that have FRACTION mantissa bits. A subnormal one has no implicit 1, which is taken off again.
template <int FRACTION>
INLINE Floats from_small_floats(Ints codes) {
    constexpr int BIAS = (1 << (6 - FRACTION)) - 1;
    Floats normal = Floats(((codes & 127) << (23 - FRACTION)) + ((127 - BIAS) << 23));
    Floats subnormal = normal + normal - 1.0f / (1 << (BIAS - 1));
    return Floats(Bits(normal < subnormal ? normal : subnormal) | Bits(codes & 128) << 24);
}

class CodedChunk {
    const uint8_t *factors, *offset_factors, *scales, *shifts, *codes;

    INLINE Floats stored_at(const uint8_t* stored, int64_t g, int64_t column) const {
        stored += (g * PANEL + column) * code.scale_bytes();
        switch (code.scales) {
            case SCALES_FLOAT16: return load_float16(stored);
            case SCALES_FLOAT32: return load(stored);
            case SCALES_E4M3: return from_small_floats<3>(load_unsigned_bytes(stored));
            default: return Floats(load_unsigned_bytes(stored) << 23);
        }
    }

    INLINE Floats factor_at(const uint8_t* stored, int64_t column) const {
        return code.factor_bytes() == 2 ? load_float16(stored + 2 * column) : load(stored + 4 * column);
    }

    template <int BITS>
    static void write_codes(const uint8_t* values, int64_t depth, uint8_t* lanes) {
        for (int64_t k = 0; k < depth; k += BUNDLE, lanes += BITS * PANEL * 4) {
            uint32_t words[BITS + 1] = {};
            UNROLL for (int i = 0; i < BUNDLE / 4; i++) {
                const int word = i * BITS / 8, shift = i * BITS % 8;
                const uint32_t four = load<uint32_t>(values + k + 4 * i), fits = 0x01010101u * (255 >> shift);
                words[word] |= (four & fits) << shift;
                words[word + 1] |= (four & ~fits) >> (8 - shift);
            }
            UNROLL for (int word = 0; word < BITS; word++) store(lanes + word * PANEL * 4, words[word]);
        }
    }

public:
    // This is a copy, so that the fields which a kernel sets to constants fold away.
    const Encoding code;
    const int64_t depth;

    INLINE CodedChunk(const Encoding& code, const uint8_t* bytes, int64_t depth) : code(code), depth(depth) {
        const int64_t entries = (depth >> __builtin_ctzll(code.group)) * PANEL;
        factors = bytes;
        offset_factors = factors + PANEL * code.factor_bytes();
        scales = offset_factors + (code.shift == OFFSETS ? PANEL * code.factor_bytes() : 0);
        shifts = scales + entries * code.scale_bytes();
        codes = shifts + entries * code.shift_bytes();
    }

    // Returns quad `i` of the bundle that begins at `k`.
    INLINE Ints quad(uint64_t k, int i, int64_t column) const {
        const int bits = code.bits, word = i * bits / 8, shift = i * bits % 8;
        const uint8_t* lanes = codes + k * (bits * PANEL / 8) + column * 4 + word * 4 * PANEL;
        const uint32_t mask = 0x01010101u * ((1 << bits) - 1), fits = mask & 0x01010101u * (255 >> shift);
        const Bits low = load<Bits>(lanes) >> shift & fits;
        return Ints(fits == mask ? low : low | (load<Bits>(lanes + 4 * PANEL) << (8 - shift) & (mask ^ fits)));
    }

    INLINE Floats factor(int64_t column) const { return factor_at(factors, column); }
    INLINE Floats offset_factor(int64_t column) const { return factor_at(offset_factors, column); }
    INLINE Ints zero_points(int64_t g, int64_t column) const {
        return load_unsigned_bytes(shifts + g * PANEL + column);
    }

    INLINE Ints integer_scale(int64_t g, int64_t column) const {
        const uint8_t* stored = scales + g * PANEL + column;
        return code.scales == SCALES_UINT4 ? load_unsigned_bytes(stored) & 15 : load_signed_bytes(stored);
    }

    INLINE Ints integer_offset(int64_t g, int64_t column) const {
        if (code.scales == SCALES_UINT4) return load_unsigned_bytes(scales + g * PANEL + column) >> 4;
        return load_unsigned_bytes(shifts + g * PANEL + column);
    }

    // These two include the factor.
    INLINE Floats scale(int64_t g, int64_t column) const {
        Floats value = are_integers(code.scales) ? to_floats(integer_scale(g, column)) : stored_at(scales, g, column);
        return code.has_factors ? value * factor(column) : value;
    }

    INLINE Floats offset(int64_t g, int64_t column) const {
        Floats value = are_integers(code.scales) ? to_floats(integer_offset(g, column)) : stored_at(shifts, g, column);
        return code.has_factors ? value * offset_factor(column) : value;
    }

    // Calls body(k, dequantized weights) for the LANES outputs from `column` on.
    template <class Body>
    INLINE void for_weights(int64_t column, Body body) const {
        for (int64_t g = 0, first = 0; first < depth; g++, first += code.group) {
            const Floats scaling = scale(g, column), less = code.shift == OFFSETS ? offset(g, column) : Floats{};
            const Ints zero = code.shift == ZERO_POINTS ? zero_points(g, column) : splat(int32_t(code.zero));
            auto each = [&](auto level) INLINED {
                for (uint64_t k = first; k < uint64_t(first + code.group); k += 4) {
                    const Ints four = quad(k / BUNDLE * BUNDLE, k % BUNDLE / 4, column);
                    UNROLL for (int i = 0; i < 4; i++) body(k + i, level(four >> 8 * i & 255) * scaling - less);
                }
            };
            switch (code.codebook) {
                case INTEGERS: each([&](Ints codes) INLINED { return to_floats(codes - zero); }); break;
                case TABLE: each([&](Ints codes) INLINED { return look_up(code.levels, codes); }); break;
                case E4M3: each([](Ints codes) INLINED { return from_small_floats<3>(codes); }); break;
                case E5M2: each([](Ints codes) INLINED { return from_small_floats<2>(codes); }); break;
            }
        }
    }

    // Packs the part of one row that starts at `k`.
    void write(const Pack& op, int64_t row, int64_t k, int64_t column) const {
        auto copy = [&](const uint8_t* to, const uint8_t* from, int size, int64_t first, int64_t count) {
            with_constant<4>(size, [&](auto bytes) {
                for (int64_t i = 0; size && i < count; i++) {
                    std::memcpy(const_cast<uint8_t*>(to) + (i * PANEL + column) * size, from + (first + i) * size,
                                bytes());
                }
            });
        };
        const int64_t whole = op.matrix->depth, span = row * ceil_div(whole, CHUNK) + k / CHUNK;
        copy(factors, op.factors, code.factor_bytes(), span, 1);
        copy(offset_factors, op.offset_factors, code.factor_bytes(), span, code.shift == OFFSETS);
        copy(scales, op.scales, code.scale_bytes(), (row * whole + k) / code.group, depth / code.group);
        copy(shifts, op.shifts, code.shift_bytes(), (row * whole + k) / code.group, depth / code.group);
        const uint8_t* values = static_cast<const uint8_t*>(op.values) + row * whole + k;
        with_constant<8>(code.bits, [&](auto bits) {
            write_codes<bits()>(values, depth, const_cast<uint8_t*>(codes) + 4 * column);
        });
    }
};

inline void pack_coded(const Pack& op) {
    op.for_parts([&](int64_t row, int64_t k, int64_t depth, uint8_t* chunk, int64_t column) {
        CodedChunk(*op.matrix->encoding, chunk, depth).write(op, row, k, column);
    });
}
