// A plain emulation of csrc/amx_instructions.h, after Intel's pseudocode. It aborts wherever the CPU would fault.
#pragma once

#include <atomic>
#include <cstdlib>

#include "simd.h"

struct EmulatedTile {
    int rows, bytes;
    uint8_t data[16][64];
};

inline thread_local EmulatedTile emulated_tiles[8];
inline std::atomic<int64_t> emulated_products;

extern "C" __attribute__((visibility("default"))) int64_t emulated_tile_products() { return emulated_products; }

inline void require(bool condition) {
    if (!condition) std::abort();
}

inline EmulatedTile& shaped(int number) {
    require(number >= 0 && number < 8 && emulated_tiles[number].rows);
    return emulated_tiles[number];
}

inline void load_tile_shapes(const void* memory) {
    const uint8_t* shapes = static_cast<const uint8_t*>(memory);
    require(shapes[0] == 1);
    for (int i = 1; i < 16; i++) require(!shapes[i]);
    for (int number = 0; number < 16; number++) {
        const int bytes = load<uint16_t>(shapes + 16 + 2 * number), rows = shapes[48 + number];
        require(bytes <= 64 && rows <= 16 && !bytes == !rows && (number < 8 || !rows));
        if (number < 8) emulated_tiles[number] = {rows, bytes, {}};
    }
}

inline void release_tiles() {
    for (EmulatedTile& tile : emulated_tiles) tile = {};
}

template <int T>
void zero_tile() {
    std::memset(shaped(T).data, 0, sizeof shaped(T).data);
}

template <int T>
void load_tile(const void* from, int64_t stride) {
    EmulatedTile& tile = shaped(T);
    for (int row = 0; row < tile.rows; row++) {
        std::memcpy(tile.data[row], static_cast<const uint8_t*>(from) + row * stride, tile.bytes);
    }
}

template <int T>
void store_tile(void* to, int64_t stride) {
    const EmulatedTile& tile = shaped(T);
    for (int row = 0; row < tile.rows; row++) {
        std::memcpy(static_cast<uint8_t*>(to) + row * stride, tile.data[row], tile.bytes);
    }
}

template <int C, int A, class TypeOfA, int B, class TypeOfB>
void multiply_tiles() {
    static_assert(C != A && C != B && A != B);
    EmulatedTile &c = shaped(C), &a = shaped(A), &b = shaped(B);
    require(c.rows == a.rows && c.bytes == b.bytes && a.bytes == 4 * b.rows && c.bytes % 4 == 0);
    for (int m = 0; m < c.rows; m++) {
        for (int n = 0; n < c.bytes / 4; n++) {
            uint32_t sum = load<uint32_t>(&c.data[m][4 * n]);
            for (int k = 0; k < a.bytes; k++) sum += TypeOfA(a.data[m][k]) * TypeOfB(b.data[k / 4][4 * n + k % 4]);
            store(&c.data[m][4 * n], sum);
        }
    }
    emulated_products++;
}
