// These loops measure the machine's memory bandwidth and peak arithmetic rate, for benchmarks to compare against.
#pragma once

#include "team.h"
#include "tile.h"

// Each thread reads several streams, which keeps more requests in flight than one would.
inline void read_memory(const uint8_t* memory, int64_t bytes, int threads) {
    constexpr int STREAMS = 4;
    Team(threads).run(threads, 1, [&](int64_t part, int64_t, int) {
        int64_t length = bytes / threads / STREAMS / 64 * 64;
        Ints seen = {};
        for (const uint8_t *at = memory + part * STREAMS * length, *end = at + length; at < end; at += 64) {
            UNROLL for (int stream = 0; stream < STREAMS; stream++) {
                prefetch<FIRST_LEVEL>(uintptr_t(at) + stream * length + 2048);
                seen ^= load<Ints>(at + stream * length);
            }
        }
        [[maybe_unused]] volatile bool kept = any(seen);
    });
}

// This is the fastest way to multiply bytes. If they are SMALL, their sums may stay in int16 for a while.
template <bool SMALL>
struct Quads : Pairs16 {
    using Input = int8_t;
    static constexpr int PER_LANE = 4;
    static INLINE Lanes broadcast(const Input* from) { return splat(load<int32_t>(from)); }
    static INLINE Lanes dot(Lanes sum, Lanes stored, Lanes input) {
        if (HAS_QUAD_DOT) return dot_quads(sum, stored, input);
        if (SMALL) return add_byte_products(sum, stored, input);
        return dot_pairs(sum, byte_products(stored, input), splat(0x00010001));
    }
};

// Returns the number of arithmetic operations performed.
template <class F>
int64_t multiply_in_cache(int threads) {
    constexpr int STEPS = 64, REPEATS = 50000, STEP_BYTES = TILE_VECTORS * LANES * 4;
    Team(threads).run(threads, 1, [](int64_t, int64_t, int) {
        alignas(64) uint8_t memory[STEPS * STEP_BYTES] = {};
        alignas(64) typename F::Input inputs[TILE_ROWS * STEPS * F::PER_LANE] = {};
        const uint8_t* stored[TILE_VECTORS];
        for (int v = 0; v < TILE_VECTORS; v++) stored[v] = memory + 4 * LANES * v;
        for (int repeat = 0; repeat < REPEATS; repeat++) {
            typename F::Lanes sums[TILE_ROWS][TILE_VECTORS] = {};
            asm volatile("" : : "r"(memory), "r"(inputs) : "memory");  // stops the compiler from folding the loop
            accumulate<F>(sums, stored, STEP_BYTES, inputs, STEPS * F::PER_LANE, STEPS, [](int64_t) {});
            UNROLL for (int r = 0; r < TILE_ROWS; r++) {
                UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                    store(memory + 4 * LANES * (r * TILE_VECTORS + v), sums[r][v]);
                }
            }
        }
    });
    return int64_t{2} * threads * REPEATS * STEPS * F::PER_LANE * TILE_ROWS * TILE_VECTORS * LANES;
}
