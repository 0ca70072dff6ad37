// This file defines the vector types, and the few primitives that differ between instruction sets.
//
// Every variant must give the same bits. So nothing but this file's exact primitives may depend on the instruction set,
// and no sum of floats may depend on LANES: a sum along a row goes through `Sum`.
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
using UnsignedPairs = uint16_t __attribute__((vector_size(4 * LANES)));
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

// Returns 16 bytes, repeated to fill a vector.
INLINE Ints byte_table(const uint8_t* bytes) {
    Ints repeated;
    UNROLL for (int lane = 0; lane < LANES; lane++) repeated[lane] = load<int32_t>(bytes + lane % 4 * 4);
    return repeated;
}

// Looks up each byte of `codes` in a `byte_table`.
INLINE Ints look_up_bytes(Ints table, Ints codes) {
#if defined(__AVX2__)
    return Ints(X86(shuffle_epi8)(Register(table), Register(codes)));
#elif defined(__aarch64__)
    return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes)));
#else
    uint8_t entries[sizeof table], bytes[sizeof codes];
    store(entries, table);
    store(bytes, codes);
    _Pragma("GCC unroll 1") for (uint8_t& byte : bytes) byte = entries[byte];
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

#if !defined(__AVX2__) && !defined(__aarch64__)
// Computes a fused multiply-add in doubles, where the product is exact. An inexact sum is moved to its odd neighbour,
// after which rounding it to a float gives what one rounding would have.
[[gnu::noinline]] inline Floats multiply_add_exactly(Floats a, Floats b, Floats c) {
    for (int lane = 0; lane < LANES; lane++) {
        const double product = double(a[lane]) * b[lane], sum = product + c[lane], part = sum - product;
        const double error = (product - (sum - part)) + (c[lane] - part);
        int64_t bits = load<int64_t>(&sum);
        if (!(bits & 1) && (error > 0 || error < 0)) bits += (error > 0) == (sum > 0) ? 1 : -1;
        c[lane] = load<double>(&bits);
    }
    return c;
}
#endif

// Returns a * b + c, rounded once.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX2__)
    return X86(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
    return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#elif defined(__SSE2__)
    // Rounding twice is only wrong if the sum in doubles lies halfway between two floats.
    auto upper = [](Floats x) INLINED { return _mm_cvtps_pd(_mm_movehl_ps(x, x)); };
    __m128d low = _mm_cvtps_pd(a) * _mm_cvtps_pd(b) + _mm_cvtps_pd(c), high = upper(a) * upper(b) + upper(c);
    Ints halfway = (Ints(_mm_shuffle_ps(__m128(low), __m128(high), 0x88)) & 0x1fffffff) == 0x10000000;
    if (__builtin_expect(_mm_movemask_ps(__m128(halfway)), 0)) return multiply_add_exactly(a, b, c);
    return _mm_movelh_ps(_mm_cvtpd_ps(low), _mm_cvtpd_ps(high));
#else
    return multiply_add_exactly(a, b, c);
#endif
}

// Adds to each lane of `sum` the dot product of that lane's two int16 values in `a` and `b`.
INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
    // With the intrinsic, GCC copies every accumulator on every step.
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#elif defined(__AVX2__)
    sum += Ints(X86(madd_epi16)(Register(a), Register(b)));
    asm("" : "+v"(sum));  // otherwise, in an unrolled loop, GCC computes all the products first and spills them
    return sum;
#elif defined(__SSE2__)
    return sum + Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#elif defined(__aarch64__)
    int16x8_t x = int16x8_t(a), y = int16x8_t(b);
    return sum + Ints(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#else
    return sum + (a >> 16) * (b >> 16) + (Ints(Bits(a) << 16) >> 16) * (Ints(Bits(b) << 16) >> 16);
#endif
}

// Each lane of the next functions has four unsigned bytes in `a` and four signed bytes in `b`.
#if defined(__AVX512VNNI__) || defined(HEADRACE_AMX)
constexpr bool HAS_QUAD_DOT = true, QUAD_DOT_IS_SIGNED = false;
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr bool HAS_QUAD_DOT = true, QUAD_DOT_IS_SIGNED = true;  // it reads `a` as signed too
#else
constexpr bool HAS_QUAD_DOT = false, QUAD_DOT_IS_SIGNED = false;
#endif
constexpr bool HAS_BYTE_PRODUCTS = LANES >= 8;

// Adds each lane's four products to `sum`.
INLINE Ints dot_quads(Ints sum, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#elif defined(__ARM_FEATURE_DOTPROD) && !defined(HEADRACE_AMX)
    return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b)));
#else
    sum = dot_pairs(sum, a & 0x00ff00ff, Ints(ShortPairs(Bits(b) << 8) >> 8));
    return dot_pairs(sum, a >> 8 & 0x00ff00ff, Ints(ShortPairs(b) >> 8));
#endif
}

// Returns each lane's four products as two int16 sums. It needs HAS_BYTE_PRODUCTS.
INLINE Ints byte_products(Ints a, [[maybe_unused]] Ints b) {
#if defined(__AVX2__)
    a = Ints(X86(maddubs_epi16)(Register(a), Register(b)));
#endif
    return a;
}

INLINE Ints add_byte_products(Ints shorts, Ints a, Ints b) {
    shorts = Ints(ShortPairs(shorts) + ShortPairs(byte_products(a, b)));
#if defined(__AVX2__)
    asm("" : "+v"(shorts));  // otherwise GCC computes all the products first, and spills them
#endif
    return shorts;
}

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

INLINE Ints load_signed_bytes(const void* from) {
#if defined(__AVX512F__)
    return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from)));
#elif defined(__AVX2__)
    return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
    return __builtin_convertvector(load<Bytes>(from), Ints);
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

// Combines each lane with the one half a vector away, then with the one a quarter away, and so on.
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

// A sum of floats runs down 16 lanes and then across them, however many lanes this CPU's vectors have.
class Sum {
    static constexpr int PARTS = 16 / LANES;
    Floats parts[PARTS] = {};

public:
    // Calls body(i, part) for the vector at each i in [begin, end). It belongs to that part of the 16 lanes.
    template <class Body>
    static INLINE void for_vectors(int64_t begin, int64_t end, Body body) {
        for (int64_t i = begin; i < end; i += 16) {
            UNROLL for (int part = 0; part < PARTS; part++) {
                if (part == 0 || i + part * LANES < end) body(i + part * LANES, part);
            }
        }
    }

    INLINE Floats& operator[](int part) { return parts[part]; }

    INLINE void scale(Floats factor) {
        UNROLL for (Floats& part : parts) part *= factor;
    }

    INLINE float total() const {
        Sum sum = *this;
        UNROLL for (int half = PARTS / 2; half; half /= 2) {
            UNROLL for (int part = 0; part < half; part++) sum.parts[part] += sum.parts[part + half];
        }
        return reduce(sum.parts[0], [](Floats a, Floats b) { return a + b; });
    }
};

// Sums the vectors term(i) over [begin, end).
template <class Term>
INLINE float sum_of(int64_t begin, int64_t end, Term term) {
    Sum sum;
    Sum::for_vectors(begin, end, [&](int64_t i, int part) INLINED { sum[part] += term(i); });
    return sum.total();
}

INLINE float lane_maximum(Floats x) {
    return reduce(x, [](Floats a, Floats b) { return maximum(a, b); });
}

// Adding this rounds a float to an integer, which lands in its low bits. Unlike a cast, it is defined for NaN.
constexpr float ROUNDER = 0x1.8p23f;

// Calls `body` with `count`, from 1 to MOST, as a compile-time constant.
template <int MOST, class Body>
INLINE void with_constant(int64_t count, Body body) {
    if constexpr (MOST > 1) {
        if (count < MOST) return with_constant<MOST - 1>(count, body);
    }
    body(std::integral_constant<int, MOST>{});
}

// Subnormal numbers cost a hundred cycles each on x86, so while this object exists, every CPU flushes them to zero and
// rounds to nearest.
class FlushSubnormals {
#if defined(__SSE2__)
    unsigned saved = _mm_getcsr();

public:
    FlushSubnormals() { _mm_setcsr(0x9fc0); }
    ~FlushSubnormals() { _mm_setcsr(saved); }
#elif defined(__aarch64__)
    uint64_t saved;
    static void set(uint64_t control) { asm volatile("msr fpcr, %0" : : "r"(control) : "memory"); }

public:
    FlushSubnormals() {
        asm volatile("mrs %0, fpcr" : "=r"(saved));
        set(1 << 24);
    }
    ~FlushSubnormals() { set(saved); }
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
