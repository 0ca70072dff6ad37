// This file defines the register tile behind attention and unquantized matmuls, and the number formats that it reads.
//
// A vector holds one lane for each output column. A lane holds PER_LANE consecutive stored values along K, and is
// multiplied by as many inputs, broadcast to every lane. So each output is summed first to last, whatever else shares
// the tile.
//
// 16-bit data is held as int16 with a shared scale, not as bfloat16 or float16. Every CPU multiplies int16 pairs at up
// to twice its float32 rate, few can do so for 16-bit floats, and the integer sums are exact.
#pragma once

#include "functions.h"

struct Float32 {
    using Input = float;
    using Stored = float;
    using Lanes = Floats;
    static constexpr int BITS = 32, PER_LANE = 1;
    static INLINE Lanes read(const uint8_t* from) { return load(from); }
    static INLINE Lanes broadcast(const Input* from) { return splat(*from); }
    static INLINE Lanes dot(Lanes sum, Lanes stored, Lanes input) { return multiply_add(stored, input, sum); }
};

struct Pairs16 {
    using Input = int16_t;
    using Stored = int16_t;
    using Lanes = Ints;
    static constexpr int BITS = 16, PER_LANE = 2;
    static INLINE Lanes read(const uint8_t* from) { return load<Ints>(from); }
    static INLINE Lanes broadcast(const Input* from) { return splat(load<int32_t>(from)); }
    static INLINE Lanes dot(Lanes sum, Lanes stored, Lanes input) { return dot_pairs(sum, stored, input); }
};

struct Pairs8 : Pairs16 {
    using Stored = int8_t;
    static constexpr int BITS = 8;
    static INLINE Lanes read(const uint8_t* from) { return load_byte_pairs(from); }
};

template <class F>
constexpr int LANE_BYTES = F::BITS * F::PER_LANE / 8;

template <class F>
constexpr bool IS_FLOAT = std::is_same_v<F, Float32>;

// sums[r][v] += inputs[r] . stored[v], over `steps` lanes along K. Callers prefetch in `each_step`.
template <class F, int R, int V, class EachStep>
INLINE void accumulate(typename F::Lanes (&sums)[R][V], const uint8_t* const (&stored)[V], int64_t step_bytes,
                       const typename F::Input* inputs, int64_t input_stride, int64_t steps, EachStep each_step) {
    _Pragma("GCC unroll 1") for (int64_t step = 0; step < steps; step++) {
        each_step(step);
        typename F::Lanes lanes[V];
        UNROLL for (int v = 0; v < V; v++) lanes[v] = F::read(stored[v] + step * step_bytes);
        UNROLL for (int r = 0; r < R; r++) {
            auto input = F::broadcast(inputs + r * input_stride + step * F::PER_LANE);
            UNROLL for (int v = 0; v < V; v++) sums[r][v] = F::dot(sums[r][v], lanes[v], input);
        }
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
    Sum sum;
    Sum::for_vectors(0, count, [&](int64_t i, int part) INLINED {
        Floats value = load_some(x + i, count - i);
        sum[part] = multiply_add(value, value, sum[part]);
    });
    return sum.total();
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
    if (sum) *sum = reduce(total, [](Floats a, Floats b) { return a + b; });  // exact, so in any order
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
