// These are the elementary functions. Each is one polynomial on every CPU, since libm's results differ between systems.
#pragma once

#include "simd.h"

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

INLINE float exponential(float x) { return exponential(splat(x))[0]; }

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

// Returns 2^x for x <= 0, in half the instructions of `exponential`: exactly 1 at 0, 0 far below it, and NaN for NaN.
// Both forms split x at the nearest integer, with ties to even, and give the same bits.
INLINE Floats power_of_two(Floats x) {
    constexpr float TERMS[] = {0.00132647274f, 0.00967151297f, 0.0555073375f, 0.240222421f, 0.693146978f, 1};
    auto series = [&](Floats rest, float factor) INLINED {  // a minimax fit, within 1e-7
        Floats sum = splat(TERMS[0] * factor);
        UNROLL for (int i = 1; i < 6; i++) sum = multiply_add(sum, rest, splat(TERMS[i] * factor));
        return sum;
    };
#if defined(__AVX512F__)
    Floats rest = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(series(rest, 1), x - rest);
#else
    // An exponent's bias is 127, but adding an odd number would break ties the other way. The series makes up for it.
    x = maximum(splat(-128.0f), x);
    Floats shifted = x + (ROUNDER + 128), rest = x - (shifted - (ROUNDER + 128));
    return series(rest, 0.5f) * Floats(Bits(shifted) << 23);
#endif
}

INLINE Floats soft_cap(Floats x, float cap) { return cap - 2 * cap / (exponential(x * (2 / cap)) + 1); }

// Returns the natural logarithm of a positive number, within 1e-13 of its size, from the series for atanh.
inline double logarithm(double x) {
    int twos;
    double fraction = std::frexp(x, &twos);
    if (fraction < 0.7071067811865476) fraction *= 2, twos--;
    double ratio = (fraction - 1) / (fraction + 1), series = 0;
    UNROLL for (int odd = 15; odd > 0; odd -= 2) series = series * (ratio * ratio) + 2.0 / odd;
    return series * ratio + twos * 0.6931471805599453;
}

// Returns log(1 + e^x). Far below zero, adding 1 would round e^x away.
inline float softplus(float x) { return x > 20 ? x : x < -17 ? exponential(x) : logarithm(1.0 + exponential(x)); }

struct Rotation {
    float cosine, sine;
};

// The angle is reduced to within an eighth of a turn in doubles, which is accurate to 1e-9 for angles up to 2^27.
INLINE Rotation rotation(float angle) {
    constexpr double WHOLE = 0x1.8p52, QUARTER_HIGH = 0x1.921fb5p0, QUARTER_LOW = 0x1.110b4611a6263p-26;
    double shifted = angle * 0.6366197723675814 + WHOLE, quarters = shifted - WHOLE;
    double rest = angle - quarters * QUARTER_HIGH - quarters * QUARTER_LOW, square = rest * rest, cosine = 1, sine = 1;
    UNROLL for (int n = 10; n > 0; n -= 2) {
        cosine = 1 - cosine * (square * (1.0 / (n * (n - 1))));
        sine = 1 - sine * (square * (1.0 / (n * (n + 1))));
    }
    const int64_t quarter = load<int64_t>(&shifted);
    const float x = cosine, y = sine * rest;
    const Rotation turned = quarter & 1 ? Rotation{-y, x} : Rotation{x, y};
    return quarter & 2 ? Rotation{-turned.cosine, -turned.sine} : turned;
}
