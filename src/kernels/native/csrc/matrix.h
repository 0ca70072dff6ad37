// A weight matrix is packed into panels of 64 outputs, each of which is read front to back.
//
// A panel is a series of chunks of 256 along K (`depth`), of which the last may be short. A gated matrix has 32 gates
// and then their 32 values in each panel. coded.h gives the layout of a quantized chunk. An unquantized one has
// [depth / PER_LANE][64] lanes. At 16 bits they follow 64 float32 scales, each a power of two, so that nearly every
// bfloat16 weight stays exact.
#pragma once

#include "tile.h"

constexpr int PANEL = 64;
constexpr int CHUNK = 256;

template <class F>
constexpr int HEADER_BYTES = IS_FLOAT<F> ? 0 : 4 * PANEL;

struct Encoding;

struct Matrix {
    uint8_t* data;
    int64_t number;  // its index among the recording's matrices
    int64_t panel_bytes, chunk_bytes, bits, outputs, columns, depth, gated;
    int64_t float_inputs;  // dequantize the weights instead of quantizing the inputs
    const int32_t* order;
    const float* bias;
    const Encoding* encoding;  // null if it is not quantized

    int64_t panel_outputs() const { return gated ? PANEL / 2 : PANEL; }
    int64_t panels() const { return ceil_div(outputs, panel_outputs()); }
    uint8_t* chunk_at(int64_t panel, int64_t k) const { return data + panel * panel_bytes + k / CHUNK * chunk_bytes; }

    template <class Body>
    void with_float_format(Body body) const {
        bits == 32 ? body(Float32{}) : body(Pairs16{});
    }
};

template <class F>
INLINE Floats chunk_scales(const uint8_t* chunk, int column) {
    return IS_FLOAT<F> ? splat(1.0f) : load(chunk + 4 * column);
}

// Describes rows to pack, as Python's `Rows` holds them, padded to K: float32, or codes with their scales and shifts.
struct Pack {
    const Matrix* matrix;
    int64_t first_row, rows;
    const void* values;
    const uint8_t *scales, *shifts, *factors, *offset_factors;

    // Calls body(row, k, depth, chunk, column) for each row's part of each chunk.
    template <class Body>
    void for_parts(Body body) const {
        const int64_t width = matrix->panel_outputs();
        for (int64_t k = 0; k < matrix->depth; k += CHUNK) {
            for (int64_t row = 0; row < rows; row++) {
                const int64_t half = (first_row + row) / matrix->outputs, output = (first_row + row) % matrix->outputs;
                body(row, k, std::min<int64_t>(CHUNK, matrix->depth - k), matrix->chunk_at(output / width, k),
                     int(output % width + half * PANEL / 2));
            }
        }
    }
};

inline void pack_floats(const Pack& op) {
    op.matrix->with_float_format([&](auto format) {
        using F = decltype(format);
        op.for_parts([&](int64_t row, int64_t k, int64_t depth, uint8_t* chunk, int column) {
            const float* values = static_cast<const float*>(op.values) + row * op.matrix->depth + k;
            alignas(64) typename F::Stored stored[CHUNK];
            if constexpr (IS_FLOAT<F>) {
                std::copy_n(values, depth, stored);
            } else {
                float least = std::max(largest_magnitude(values, depth) / 32767,
                                       std::sqrt(sum_of_squares(values, depth)) / STORED_LENGTH);
                float scale = std::isfinite(least) ? std::ldexp(2.0f, std::ilogb(std::max(least, 1e-20f))) : NAN;
                store(chunk + 4 * column, quantize(values, depth, scale, stored));
            }
            for (int64_t step = 0; step < depth / F::PER_LANE; step++) {
                std::memcpy(chunk + HEADER_BYTES<F> + (step * PANEL + column) * 4, stored + step * F::PER_LANE, 4);
            }
        });
    });
}
