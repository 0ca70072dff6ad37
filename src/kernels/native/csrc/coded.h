// This file handles every weight encoding but the plain one. A chunk is decoded into L1, and multiplied from there.
//
// A panel's chunk holds these, each for 64 outputs: the factors, the offsets' factors, every group's scales, every
// group's offsets, the codes, and for 6-bit codes their high bits. Codes are packed in lanes, as in Nibbles or Quads8.
// A lane of high bits serves 16 codes: byte i has the high bits of codes i, i + 4, i + 8 and i + 12.
#pragma once

#include "matrix.h"

enum Codebook : int64_t { INTEGERS, E2M1, E4M3, E5M2, NF4, FP4 };
enum ScaleType : int64_t { SCALES_FLOAT16, SCALES_FLOAT32, SCALES_INT8, SCALES_E4M3, SCALES_E8M0 };

struct Encoding {
    int64_t bits;
    Codebook codebook;
    const float* levels;
    ScaleType scales;
    int64_t scale_bytes, zero, has_offsets, has_factors;

    // Whether the levels are small integers, or become so when doubled.
    bool is_integral() const { return codebook <= E2M1; }
};

// Decodes FP8 values that have FRACTION mantissa bits.
template <int FRACTION>
INLINE Floats from_small_floats(Ints codes) {
    constexpr int BIAS = (1 << (6 - FRACTION)) - 1;
    Ints size = codes & 127;
    Floats normal = Floats((size << (23 - FRACTION)) + ((127 - BIAS) << 23));
    Floats subnormal = to_floats(size) * (1.0f / (1 << (BIAS - 1 + FRACTION)));
    return Floats(Bits(size < (1 << FRACTION) ? subnormal : normal) | Bits(codes & 128) << 24);
}

class CodedChunk {
    template <int N>
    using Constant = std::integral_constant<int, N>;
    using Four = const Floats (&)[4];

    const Encoding& code;
    const int64_t group;
    uint8_t *factors, *scales, *offsets, *codes, *high;

    INLINE Floats stored_at(const uint8_t* stored, const uint8_t* own_factors, int64_t k, int column) const {
        stored += ((k >> __builtin_ctzll(group)) * PANEL + column) * code.scale_bytes;
        Floats value;
        switch (code.scales) {
            case SCALES_FLOAT16: value = load_float16(stored); break;
            case SCALES_FLOAT32: value = load(stored); break;
            case SCALES_INT8: value = to_floats(Ints(Bits(load_unsigned_bytes(stored)) << 24) >> 24); break;
            case SCALES_E4M3: value = from_small_floats<3>(load_unsigned_bytes(stored)); break;
            default: value = Floats(load_unsigned_bytes(stored) << 23);
        }
        return code.has_factors ? value * load(own_factors + 4 * column) : value;
    }

    // Returns codes k to k + 3 of each lane's column, one in each byte.
    template <int BITS>
    INLINE Ints quad(uint64_t k, int column) const {
        if (BITS == 8) return load<Ints>(codes + (k / 4 * PANEL + column) * 4);
        Ints low = Nibbles::read(codes + (k / 8 * PANEL + column) * 4, k / 4 % 2);
        if (BITS == 4) return low;
        return low | (load<Ints>(high + (k / 16 * PANEL + column) * 4) >> k % 16 / 2 & 0x03030303) << 4;
    }

    // Calls body(k, column, levels), where `levels` are the four from k on.
    template <class Body>
    INLINE void for_levels(int64_t first, int64_t last, int first_column, int last_column, Body body) const {
        auto each = [&](auto bits, auto level) INLINED {
            for (int64_t k = first; k < last; k += 4) {
                for (int column = first_column; column < last_column; column += LANES) {
                    Ints four = quad<bits()>(k, column);
                    Floats levels[4];
                    UNROLL for (int i = 0; i < 4; i++) levels[i] = level(four >> 8 * i & 255);
                    body(k, column, levels);
                }
            }
        };
        auto integer = [&](Ints codes) INLINED { return to_floats(codes - int32_t(code.zero)); };
        auto listed = [&](Ints codes) INLINED { return look_up(code.levels, codes); };
        if (code.codebook == E4M3) return each(Constant<8>{}, [](Ints x) INLINED { return from_small_floats<3>(x); });
        if (code.codebook == E5M2) return each(Constant<8>{}, [](Ints x) INLINED { return from_small_floats<2>(x); });
        if (code.codebook != INTEGERS) return each(Constant<4>{}, listed);
        code.bits == 6 ? each(Constant<6>{}, integer) : each(Constant<4>{}, integer);
    }

public:
    const int64_t depth;

    static int64_t bytes(const Matrix& matrix) {
        const Encoding& code = *matrix.encoding;
        int64_t header = 4 * code.has_factors + CHUNK / matrix.group * code.scale_bytes;
        return PANEL * (header * (1 + code.has_offsets) + CHUNK * code.bits / 8);
    }

    CodedChunk(const Matrix& matrix, int64_t panel, int64_t k)
        : code(*matrix.encoding), group(matrix.group), depth(std::min<int64_t>(CHUNK, matrix.depth - k)) {
        int64_t scale_bytes = depth / group * PANEL * code.scale_bytes;
        factors = matrix.data + panel * matrix.panel_bytes + k / CHUNK * bytes(matrix);
        scales = factors + 4 * PANEL * code.has_factors * (1 + code.has_offsets);
        offsets = scales + scale_bytes;
        codes = offsets + scale_bytes * code.has_offsets;
        high = codes + depth * PANEL / 2;
    }

    Floats scales_at(int64_t k, int column) const { return stored_at(scales, factors, k, column); }

    Floats offsets_at(int64_t k, int column) const {
        return code.has_offsets ? stored_at(offsets, factors + 4 * PANEL, k, column) : Floats{};
    }

    // Calls body(k, column, dequantized weights) for a range of columns.
    template <class Body>
    INLINE void for_weights(int first_column, int last_column, Body body) const {
        for (int column = first_column; column < last_column; column += LANES) {
            for (int64_t first = 0; first < depth; first += group) {
                Floats scale = scales_at(first, column), offset = offsets_at(first, column);
                for_levels(first, first + group, column, column + LANES, [&](int64_t k, int, Four levels) INLINED {
                    UNROLL for (int i = 0; i < 4; i++) body(k + i, column, levels[i] * scale - offset);
                });
            }
        }
    }

    void decode(Float32, uint8_t* to) const {
        for_weights(0, PANEL, [&](int64_t k, int column, Floats weights) INLINED {
            store(to + 4 * (k * PANEL + column), weights);
        });
    }

    // Rounds the levels to int16, as finely as STORED_LENGTH allows for a group.
    void decode(Pairs16, uint8_t* to) const {
        const float unit = code.codebook == E4M3 ? 8 : 4096;
        auto rounded = [&](Floats level) INLINED { return Bits(multiply_add(level, splat(unit), splat(ROUNDER))); };
        for (int64_t first = 0; first < depth; first += group, to += group_bytes<Pairs16>(group)) {
            for (int column = 0; column < PANEL; column += LANES) {
                store(to + 4 * column, scales_at(first, column) / unit);
            }
            for_levels(first, first + group, 0, PANEL, [&](int64_t k, int column, Four levels) INLINED {
                uint8_t* lanes = to + HEADER_BYTES<Pairs16> + ((k - first) / 2 * PANEL + column) * 4;
                store(lanes, (rounded(levels[0]) & 0xffff) | rounded(levels[1]) << 16);
                store(lanes + 4 * PANEL, (rounded(levels[2]) & 0xffff) | rounded(levels[3]) << 16);
            });
        }
    }

    void decode(Levels, uint8_t* to) const {
        static constexpr uint8_t TWICE_E2M1[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};  // + 12
        const float unit = code.codebook == E2M1 ? 0.5f : 1, zero = code.codebook == E2M1 ? 12 : code.zero;
        auto each = [&](auto levels_at) INLINED {
            for (int64_t first = 0; first < depth; first += group, to += group_bytes<Levels>(group)) {
                UNROLL for (int column = 0; column < PANEL; column += LANES) {
                    Floats scale = scales_at(first, column) * unit;
                    store(to + 4 * column, scale);
                    store(to + 4 * (PANEL + column), -(scale * zero + offsets_at(first, column)));
                }
                for (uint64_t k = first; k < uint64_t(first + group); k += 16) {
                    uint8_t* lanes = to + HEADER_BYTES<Levels> + (k - first) * PANEL;
                    UNROLL for (int i = 0; i < 4; i++) {
                        UNROLL for (int column = 0; column < PANEL; column += LANES) {
                            store(lanes + (i * PANEL + column) * 4, levels_at(k / 16 * 16 + 4 * i, column));
                        }
                    }
                }
            }
        };
        // Work on a copy, or the compiler must assume that the stores change its pointers.
        const CodedChunk chunk = *this;
        if (code.codebook == E2M1) {
            each([&](uint64_t k, int column) INLINED { return look_up_bytes(TWICE_E2M1, chunk.quad<4>(k, column)); });
        } else if (code.bits == 6) {
            each([&](uint64_t k, int column) INLINED { return chunk.quad<6>(k, column); });
        } else {
            each([&](uint64_t k, int column) INLINED { return chunk.quad<4>(k, column); });
        }
    }

    // Packs the part of one row that starts at `k`. The chunk's bytes must start out zero.
    void write(const Pack& op, int64_t row, int64_t k, int column) const {
        const int64_t whole = op.matrix->depth, size = code.scale_bytes, span = row * ceil_div(whole, CHUNK) + k / CHUNK;
        if (op.factors) store(factors + 4 * column, op.factors[span]);
        if (op.offset_factors) store(factors + 4 * (PANEL + column), op.offset_factors[span]);
        for (int64_t g = 0; g < depth / group; g++) {
            int64_t from = ((row * whole + k) / group + g) * size, to = (g * PANEL + column) * size;
            std::memcpy(scales + to, op.scales + from, size);
            if (code.has_offsets) std::memcpy(offsets + to, op.shifts + from, size);
        }
        const uint8_t* values = static_cast<const uint8_t*>(op.values) + row * whole + k;
        auto add = [&](uint8_t* plane, int64_t step, uint32_t bits) {
            uint8_t* lane = plane + (step * PANEL + column) * 4;
            store(lane, load<uint32_t>(lane) | bits);
        };
        for (int64_t i = 0; i < depth / 4; i++) {
            uint32_t four = load<uint32_t>(values + 4 * i);
            code.bits == 8 ? add(codes, i, four) : add(codes, i / 2, (four & 0x0f0f0f0f) << i % 2 * 4);
            if (code.bits == 6) add(high, i / 4, (four >> 4 & 0x03030303) << i % 4 * 2);
        }
    }
};

inline void pack_coded(const Pack& op) {
    const Matrix& matrix = *op.matrix;
    for (int64_t k = 0; k < matrix.depth; k += CHUNK) {
        for (int64_t row = 0; row < op.rows; row++) {
            auto [panel, column] = matrix.place(op.first_row + row);
            CodedChunk(matrix, panel, k).write(op, row, k, column);
        }
    }
}
