// These are the activation functions that a matmul, a gate or a convolution applies.
#pragma once

#include "functions.h"

enum Activation : int64_t {
    NONE, SILU, GELU_TANH, SIGMOID, SOFT_CAP, RELU2, CLAMPED_SWIGLU, GELU, CLAMPED_SILU, ACTIVATIONS
};

// Both clamps propagate NaN.
INLINE Floats at_most(Floats y, float limit) { return y > limit ? splat(limit) : y; }
INLINE Floats at_least(Floats y, float limit) { return y < limit ? splat(limit) : y; }

// Returns y times the normal CDF. A minimax fit to the log of the tail keeps the CDF within 1e-7.
INLINE Floats gelu(Floats y) {
    Floats size = at_most(magnitude(y), 6), log = splat(2.90409034e-5f);
    UNROLL for (float term :
                {-7.32309656e-4f, 7.95374212e-3f, -0.0532050441f, -0.458934871f, -1.15114493f, -0.999999098f}) {
        log = multiply_add(log, size, splat(term));
    }
    return multiply_add(-size, power_of_two(log), at_least(y, 0));
}

INLINE Floats activate(Floats y, Activation activation, float cap) {
    switch (activation) {
        case SILU: return y / (1 + exponential(-y));
        case GELU_TANH:
            return y / (1 + exponential(y * multiply_add(y * y, splat(-0.0713548163f), splat(-1.59576912f))));
        case GELU: return gelu(y);
        case SIGMOID: return 1 / (1 + exponential(-y));
        case SOFT_CAP: return soft_cap(y, cap);
        case RELU2: return at_least(y, 0) * at_least(y, 0);
        case CLAMPED_SWIGLU: return at_most(y, cap) / (1 + exponential(-1.702f * at_most(y, cap)));
        case CLAMPED_SILU: return at_most(y, cap) / (1 + exponential(-at_most(y, cap)));
        default: return y;
    }
}

// Returns the factor that multiplies an activated gate.
INLINE Floats gated_value(Floats value, Activation activation, float cap) {
    if (activation == CLAMPED_SILU) return at_least(at_most(value, cap), -cap);
    return activation == CLAMPED_SWIGLU ? at_least(at_most(value, cap), -cap) + 1 : value;
}
