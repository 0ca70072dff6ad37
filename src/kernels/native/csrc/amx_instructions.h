// These are the few AMX instructions that linear_amx.h uses. The tests put a plain emulation in this file's place.
//
// They are in assembly because GCC 12's intrinsics don't tell the compiler which memory they read.
#pragma once

#include "simd.h"

INLINE void load_tile_shapes(const void* shapes) { asm volatile("ldtilecfg (%0)" : : "r"(shapes) : "memory"); }
INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int T>
INLINE void zero_tile() {
    asm volatile("tilezero %%tmm%c0" : : "i"(T));
}

template <int T>
INLINE void load_tile(const void* from, int64_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(T), "r"(from), "r"(stride) : "memory");
}

template <int T>
INLINE void store_tile(void* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(T), "r"(to), "r"(stride) : "memory");
}

// C[m][n] += the sum over k and i of A[m][4 k + i] * B[k][4 n + i], where A and B hold bytes of the given types.
template <int C, int A, class TypeOfA, int B, class TypeOfB>
INLINE void multiply_tiles() {
#define MULTIPLY(name) asm volatile(#name " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B))
    if constexpr (std::is_signed_v<TypeOfA> && std::is_signed_v<TypeOfB>) MULTIPLY(tdpbssd);
    if constexpr (std::is_signed_v<TypeOfA> && !std::is_signed_v<TypeOfB>) MULTIPLY(tdpbsud);
    if constexpr (!std::is_signed_v<TypeOfA> && std::is_signed_v<TypeOfB>) MULTIPLY(tdpbusd);
    if constexpr (!std::is_signed_v<TypeOfA> && !std::is_signed_v<TypeOfB>) MULTIPLY(tdpbuud);
#undef MULTIPLY
}
