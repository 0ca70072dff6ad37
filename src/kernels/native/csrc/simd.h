// This file defines the vector types, and the few primitives that differ between instruction sets.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__SSE2__)
// GCC 12 warns about its own headers' deliberately undefined vectors.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_ROWS = 6, TILE_VECTORS = 4;
#define X86(name) _mm512_##name
using Register = __m512i;
#elif defined(__AVX2__)
constexpr int LANES = 8, TILE_ROWS = 5, TILE_VECTORS = 2;
#define X86(name) _mm256_##name
using Register = __m256i;
#else
constexpr int LANES = 4, TILE_ROWS = 4, TILE_VECTORS = 2;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
using ShortPairs = int16_t __attribute__((vector_size(4 * LANES)));
using Shorts = int16_t __attribute__((vector_size(2 * LANES)));
using BytePairs = int8_t __attribute__((vector_size(2 * LANES)));
using Bytes = int8_t __attribute__((vector_size(LANES)));

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
// Use this for divisions made once per panel: older Intel CPUs take up to 90 cycles for a 64-bit division.
constexpr uint32_t quick_ceil_div(uint32_t value, uint32_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

template <class T = Floats>
INLINE T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void store(void* to, T value) {
    std::memcpy(to, &value, sizeof value);
}

// A memcpy may alias anything, forcing the compiler to reload every variable. This store aliases only floats.
INLINE void store(float* to, Floats value) {
    typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4)));
    *reinterpret_cast<Unaligned*>(to) = value;
}

// Makes a non-temporal store, which skips reading the cache line first. The address must be aligned.
INLINE void store_uncached(float* to, Floats value) {
#if defined(__AVX2__)
    X86(stream_ps)(to, value);
#else
    store(to, value);
#endif
}

INLINE void finish_uncached_stores() {
#if defined(__AVX2__)
    _mm_sfence();
#endif
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat(int32_t value) { return value - Ints{}; }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Floats to_floats(Floats values) { return values; }
INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7fffffff); }

// Returns `b` if either argument is NaN.
INLINE Floats maximum(Floats a, Floats b) {
#if defined(__AVX2__)
    return X86(max_ps)(a, b);
#else
    return a > b ? a : b;
#endif
}

INLINE Ints lane_numbers() {
    static constexpr int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load<Ints>(numbers);
}

// Looks up each lane's code in a table of 16 floats.
INLINE Floats look_up(const float* table, Ints codes) {
#if defined(__AVX512F__)
    return _mm512_maskz_permutexvar_ps(0xffff, Register(codes), load(table));
#elif defined(__AVX2__)
    Floats low = _mm256_permutevar8x32_ps(load(table), Register(codes));
    return codes < 8 ? low : Floats(_mm256_permutevar8x32_ps(load(table + 8), Register(codes)));
#else
    return Floats{table[codes[0]], table[codes[1]], table[codes[2]], table[codes[3]]};
#endif
}

// Looks up each byte in a table of 16 bytes.
INLINE Ints look_up_bytes(const uint8_t* table, Ints codes) {
#if defined(__AVX2__)
    Ints repeated;
    UNROLL for (int lane = 0; lane < LANES; lane++) repeated[lane] = load<int32_t>(table + lane % 4 * 4);
    return Ints(X86(shuffle_epi8)(Register(repeated), Register(codes)));
#elif defined(__aarch64__)
    return Ints(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(codes)));
#else
    uint8_t bytes[sizeof codes];
    store(bytes, codes);
    for (uint8_t& byte : bytes) byte = table[byte];
    return load<Ints>(bytes);
#endif
}

// Loads the first `count` lanes and fills the others with `rest`, for the ragged end of a row.
INLINE Floats load_some(const float* from, int64_t count, float rest = 0) {
    if (count >= LANES) return load(from);
    Floats value = splat(rest);
    for (int lane = 0; lane < count; lane++) value[lane] = from[lane];
    return value;
}

INLINE void store_some(float* to, Floats value, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return store(to, value);
    float lanes[LANES];
    store(lanes, value);
    for (int lane = 0; lane < count; lane++) to[lane] = lanes[lane];
}

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX2__)
    return X86(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
    return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#else
    return a * b + c;
#endif
}

// Adds to each lane of `sum` the dot product of that lane's two int16 values in `a` and `b`.
INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
    // With the intrinsic, GCC copies every accumulator on every step.
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#elif defined(__AVX2__)
    return sum + Ints(X86(madd_epi16)(Register(a), Register(b)));
#elif defined(__SSE2__)
    return sum + Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#elif defined(__aarch64__)
    int16x8_t x = int16x8_t(a), y = int16x8_t(b);
    return sum + Ints(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#else
    return sum + (a >> 16) * (b >> 16) + (Ints(Bits(a) << 16) >> 16) * (Ints(Bits(b) << 16) >> 16);
#endif
}

// Works like dot_pairs for four uint8 values in `a` and four int8 values in `b`. Without VNNI, the values in `a` must
// be below 128, except with ARM's dot product instructions, which read them as int8.
INLINE Ints dot_quads(Ints sum, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#elif defined(__AVX2__)
    return dot_pairs(sum, Ints(X86(maddubs_epi16)(Register(a), Register(b))), splat(0x00010001));
#elif defined(__ARM_FEATURE_DOTPROD)
    return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b)));
#else
    sum = dot_pairs(sum, a & 0x00ff00ff, Ints(ShortPairs(Bits(b) << 8) >> 8));
    return dot_pairs(sum, (a >> 8) & 0x00ff00ff, Ints(ShortPairs(b) >> 8));
#endif
}

// Without VNNI, x86 first adds a lane's products into two int16 sums. With 4-bit weights, these can accumulate over
// SHORT_SUM_DEPTH elements before they must be widened.
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
constexpr int SHORT_SUM_DEPTH = 32;  // 16 * 15 * 127 fits in int16

INLINE Ints dot_small_quads(Ints sum, Ints a, Ints b) {
    Ints products;  // as in dot_pairs, GCC would copy the accumulators
    asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
    return sum;
}
#else
constexpr int SHORT_SUM_DEPTH = 0;

INLINE Ints dot_small_quads(Ints sum, Ints a, Ints b) { return dot_quads(sum, a, b); }
#endif

INLINE Ints load_byte_pairs(const void* from) {
#if defined(__AVX512F__)
    return Ints(_mm512_cvtepi8_epi16(load<__m256i>(from)));
#elif defined(__AVX2__)
    return Ints(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#else
    return Ints(__builtin_convertvector(load<BytePairs>(from), ShortPairs));
#endif
}

INLINE Ints load_unsigned_bytes(const void* from) {
#if defined(__AVX512F__)
    return Ints(_mm512_cvtepu8_epi32(load<__m128i>(from)));
#elif defined(__AVX2__)
    return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
    return __builtin_convertvector(load<Bytes>(from), Ints) & 0xff;
#endif
}

// Stores each lane's low bits. The int8 form takes care because GCC would narrow to bytes one lane at a time.
INLINE void store_narrowed(int16_t* to, Ints values) { store(to, __builtin_convertvector(values, Shorts)); }

INLINE void store_narrowed(int8_t* to, Ints values) {
#if defined(__AVX512F__)
    store(to, _mm512_cvtepi32_epi8(Register(values)));
#elif defined(__AVX2__)
    __m256i halves = _mm256_shuffle_epi8(Register(values), Register(splat(0x0c080400)));
    __m128i joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
    store(to, _mm_cvtsi128_si64(joined));
#else
    store(to, __builtin_convertvector(__builtin_convertvector(values, Shorts), Bytes));
#endif
}

INLINE Floats load_float16(const void* from) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(load<__m128i>(from));
#else
    Ints half = __builtin_convertvector(load<Shorts>(from), Ints), size = half & 0x7fff;
    Floats normal = Floats((size << 13) + (size >= 0x7c00 ? splat(224 << 23) : splat(112 << 23)));
    Floats value = size < 0x400 ? to_floats(size) * 0x1p-24f : normal;
    return half < 0 ? -value : value;
#endif
}

INLINE Floats load_bfloat16(const void* from) {
#if defined(__AVX512F__)
    return Floats(Bits(_mm512_cvtepu16_epi32(load<__m256i>(from))) << 16);
#elif defined(__AVX2__)
    return Floats(Bits(_mm256_cvtepu16_epi32(load<__m128i>(from))) << 16);
#else
    return Floats(Bits(__builtin_convertvector(load<Shorts>(from), Ints)) << 16);
#endif
}

INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask(Register(mask), Register(mask));
#elif defined(__AVX2__)
    return _mm256_movemask_ps(__m256(mask));
#else
    return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

// Combines the lanes in a fixed tree order.
template <class Combine>
INLINE float reduce(Floats x, Combine combine) {
#if defined(__AVX512F__)
    x = combine(x, Floats(_mm512_shuffle_f32x4(x, x, 0x4e)));
    x = combine(x, Floats(_mm512_shuffle_f32x4(x, x, 0xb1)));
#elif defined(__AVX2__)
    x = combine(x, Floats(_mm256_permute2f128_ps(x, x, 1)));
#endif
#if defined(__AVX2__)
    x = combine(x, Floats(X86(permute_ps)(x, 0x4e)));
    return combine(x, Floats(X86(permute_ps)(x, 0xb1)))[0];
#else
    x = combine(x, Floats{x[2], x[3], x[0], x[1]});
    return combine(x, Floats{x[1], x[0], x[3], x[2]})[0];
#endif
}

INLINE float lane_sum(Floats x) {
    return reduce(x, [](Floats a, Floats b) { return a + b; });
}

INLINE float lane_maximum(Floats x) {
    return reduce(x, [](Floats a, Floats b) { return maximum(a, b); });
}

// Adding this rounds a float to an integer, which lands in its low bits. Unlike a cast, it is defined for NaN.
constexpr float ROUNDER = 0x1.8p23f;
constexpr float LOG2_E = 1.44269504f;

// Returns e^x: exactly 1 at 0, exactly 0 below -87.3, and NaN for NaN. It saturates above 88.
INLINE Floats exponential(Floats x) {
    Floats bounded = splat(88.0f) < x ? splat(88.0f) : x;
    Floats shifted = multiply_add(bounded, splat(LOG2_E), splat(ROUNDER)), twos = shifted - ROUNDER;
    Floats rest = multiply_add(twos, splat(-0.693359375f), bounded);
    rest = multiply_add(twos, splat(2.12194440e-4f), rest);
    Floats series = splat(1.0f / 720);
    UNROLL for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
        series = multiply_add(series, rest, splat(term));
    }
    return x < -87.3f ? Floats{} : series * Floats((Bits(shifted) << 23) + 0x3f800000);
}

// Returns 2^x for x <= 0, in half the instructions of `exponential`: exactly 1 at 0, 0 far below it, and NaN for NaN.
INLINE Floats power_of_two(Floats x) {
#if defined(__AVX512F__)
    Floats rest = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    constexpr float terms[] = {0.00186713102f, 0.00901702829f, 0.0557999146f, 0.24016445f, 0.693151312f, 1};
#else
    x = maximum(splat(-127.0f), x);
    Floats shifted = x + (ROUNDER + 127), rest = x - (shifted - (ROUNDER + 127));
    constexpr float terms[] = {0.00132647274f, 0.00967151297f, 0.0555073375f, 0.240222421f, 0.693146978f, 1};
#endif
    Floats series = splat(terms[0]);  // a minimax fit, within 1e-7
    UNROLL for (int i = 1; i < 6; i++) series = multiply_add(series, rest, splat(terms[i]));
#if defined(__AVX512F__)
    return _mm512_scalef_ps(series, x);
#else
    return series * Floats(Bits(shifted) << 23);
#endif
}

INLINE Floats soft_cap(Floats x, float cap) { return cap - 2 * cap / (exponential(x * (2 / cap)) + 1); }

// Calls `body` with `count`, from 1 to MOST, as a compile-time constant.
template <int MOST, class Body>
INLINE void with_constant(int64_t count, Body body) {
    if constexpr (MOST > 1) {
        if (count < MOST) return with_constant<MOST - 1>(count, body);
    }
    body(std::integral_constant<int, MOST>{});
}

// Subnormal numbers cost a hundred cycles each on x86, so they are flushed to zero while this object exists.
class FlushSubnormals {
#if defined(__SSE2__)
    unsigned saved = _mm_getcsr();

public:
    FlushSubnormals() { _mm_setcsr(0x9fc0); }
    ~FlushSubnormals() { _mm_setcsr(saved); }
#else
public:
    FlushSubnormals() {}
#endif
};

INLINE void spin_pause() {
#if defined(__SSE2__)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}
