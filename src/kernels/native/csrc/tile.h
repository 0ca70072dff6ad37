// This file defines the one register tile behind every matmul, and the number formats that it reads.
//
// A vector holds one lane for each output column. A lane holds PER_LANE consecutive stored values along K, and is
// multiplied by as many inputs, broadcast to every lane. So each output is summed first to last, whatever else shares
// the tile.
//
// 16-bit data is held as int16 with a shared scale, not as bfloat16 or float16. Every CPU multiplies int16 pairs at up
// to twice its float32 rate, few can do so for 16-bit floats, and the integer sums are exact.
#pragma once

#include "simd.h"

struct Float32 {
    using Input = float;
    using Stored = float;
    using Lanes = Floats;
    static constexpr int BITS = 32, PER_LANE = 1, PARTS = 1;
    static INLINE Lanes read(const uint8_t* from, int) { return load(from); }
    static INLINE Lanes broadcast(const Input* from) { return splat(*from); }
    static INLINE Lanes dot(Lanes sum, Lanes stored, Lanes input) { return multiply_add(stored, input, sum); }
};

struct Integers {
    using Lanes = Ints;
    static constexpr int PARTS = 1;
    static INLINE Lanes read(const uint8_t* from, int) { return load<Ints>(from); }
    static INLINE Lanes broadcast(const void* from) { return splat(load<int32_t>(from)); }
};

struct Pairs16 : Integers {
    using Input = int16_t;
    using Stored = int16_t;
    static constexpr int BITS = 16, PER_LANE = 2;
    static INLINE Lanes dot(Lanes sum, Lanes stored, Lanes input) { return dot_pairs(sum, stored, input); }
    static INLINE Ints element(const uint8_t* from, int i) { return Ints(load<Bits>(from) << (16 - 16 * i)) >> 16; }
};

struct Pairs8 : Pairs16 {
    using Stored = int8_t;
    static constexpr int BITS = 8, OFFSET = 128;  // subtracted from an unsigned weight to store it as int8
    static INLINE Lanes read(const uint8_t* from, int) { return load_byte_pairs(from); }
    static INLINE Ints element(const uint8_t* from, int i) { return Ints(Bits(read(from, 0)) << (16 - 16 * i)) >> 16; }
};

struct Quads8 : Integers {
    using Input = int8_t;
    using Stored = uint8_t;
    static constexpr int BITS = 8, PER_LANE = 4, OFFSET = 0;
    static INLINE Lanes dot(Lanes sum, Lanes stored, Lanes input) { return dot_quads(sum, stored, input); }
    static INLINE Ints element(const uint8_t* from, int i) { return (load<Ints>(from) >> 8 * i) & 0xff; }
};

struct SignedQuads8 : Quads8 {
    using Stored = int8_t;
    static constexpr int OFFSET = 128;
    static INLINE Ints element(const uint8_t* from, int i) { return Ints(load<Bits>(from) << (24 - 8 * i)) >> 24; }
};

// The low nibbles of a lane's bytes hold its first four values, and the high nibbles the next four.
struct Nibbles : Quads8 {
    static constexpr int BITS = 4, PER_LANE = 8, PARTS = 2;
    static INLINE Lanes dot(Lanes sum, Lanes stored, Lanes input) { return dot_small_quads(sum, stored, input); }
    static INLINE Lanes read(const uint8_t* from, int part) { return (load<Ints>(from) >> 4 * part) & 0x0f0f0f0f; }
    static INLINE Ints element(const uint8_t* from, int i) { return (read(from, i / 4) >> 8 * (i % 4)) & 0xff; }
};

// Levels are values of up to six bits, decoded from another encoding. Their groups have float32 scales and offsets.
struct Levels : Quads8 {};

template <class F>
constexpr bool IS_LEVELS = std::is_same_v<F, Levels>;

template <class F>
constexpr int LANE_BYTES = F::BITS * F::PER_LANE / 8;

template <class F>
constexpr bool IS_FLOAT = std::is_same_v<F, Float32>;

// sums[r][v] += inputs[r] . stored[v], over `steps` lanes along K. Callers prefetch in `each_step`.
template <class F, int R, int V, class EachStep>
INLINE void accumulate(typename F::Lanes (&sums)[R][V], const uint8_t* const (&stored)[V], int64_t step_bytes,
                       const typename F::Input* inputs, int64_t input_stride, int64_t steps, EachStep each_step) {
    auto add_step = [&](auto& into, int64_t step) INLINED {
        each_step(step);
        UNROLL for (int part = 0; part < F::PARTS; part++) {
            typename F::Lanes lanes[V];
            UNROLL for (int v = 0; v < V; v++) lanes[v] = F::read(stored[v] + step * step_bytes, part);
            UNROLL for (int r = 0; r < R; r++) {
                auto input = F::broadcast(inputs + r * input_stride + step * F::PER_LANE + part * 4);
                UNROLL for (int v = 0; v < V; v++) into[r][v] = F::dot(into[r][v], lanes[v], input);
            }
        }
    };
    if constexpr (SHORT_SUM_DEPTH && std::is_same_v<F, Nibbles>) {
        constexpr int RUN = SHORT_SUM_DEPTH / F::PER_LANE;
        for (int64_t first = 0; first < steps; first += RUN) {
            Ints shorts[R][V] = {};
            _Pragma("GCC unroll 1") for (int64_t step = first; step < first + RUN; step++) add_step(shorts, step);
            UNROLL for (int r = 0; r < R; r++) {
                UNROLL for (int v = 0; v < V; v++) sums[r][v] = dot_pairs(sums[r][v], shorts[r][v], splat(0x00010001));
            }
        }
    } else {
        _Pragma("GCC unroll 1") for (int64_t step = 0; step < steps; step++) add_step(sums, step);
    }
}

enum CacheLevel { SECOND_LEVEL = 2, FIRST_LEVEL = 3 };

template <CacheLevel LEVEL = SECOND_LEVEL>
INLINE void prefetch(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, LEVEL);
}

// A dot product is at most the product of the vectors' L2 norms. These bounds keep it within int32, rounding included.
constexpr float INPUT_LENGTH = 32750, STORED_LENGTH = 65500;

INLINE float sum_of_squares(const float* x, int64_t count) {
    Floats sum = {};
    for (int64_t i = 0; i < count; i += LANES) {
        Floats value = load_some(x + i, count - i);
        sum = multiply_add(value, value, sum);
    }
    return lane_sum(sum);
}

// Returns NaN if any value is not finite. Here and below, `count` must be a multiple of LANES.
INLINE float largest_magnitude(const float* x, int64_t count) {
    Floats largest = {}, poison = {};
    for (int64_t i = 0; i < count; i += LANES) {
        largest = maximum(magnitude(load(x + i)), largest);
        poison = multiply_add(load(x + i), Floats{}, poison);
    }
    return any(poison != poison) ? NAN : lane_maximum(largest);
}

// Writes round(x / scale) and their `sum`, and returns the scale, raised if it was too small to divide by.
template <class T>
INLINE float quantize(const float* x, int64_t count, float scale, T* out, float* sum = nullptr) {
    scale = scale < 1e-20f ? 1e-20f : scale;
    Floats inverse = splat(1 / scale);
    Floats total = {};
    for (int64_t i = 0; i < count; i += LANES) {
        Floats rounded = multiply_add(load(x + i), inverse, splat(ROUNDER));
        store_narrowed(out + i, Ints(rounded));
        total += rounded - ROUNDER;
    }
    if (sum) *sum = lane_sum(total);
    return scale;
}

// Converts x to a tile's input type, and returns the factor to multiply the tile's sums by.
template <class T>
INLINE float to_inputs(const float* x, int64_t count, T* out) {
    if constexpr (std::is_same_v<T, float>) {
        std::memcpy(out, x, count * sizeof(float));
        return 1;
    } else {
        return quantize(x, count, std::sqrt(sum_of_squares(x, count)) * (1 / INPUT_LENGTH), out);
    }
}
