// A weight matrix is packed into panels of 64 outputs, each of which is read front to back.
//
// A panel is a series of groups along K (`depth`). A group is a header, then [group / PER_LANE][64] lanes:
//   32 bits: no header.
//   16 bits: 64 float32 scales, each a power of two, so that nearly every bfloat16 weight stays exact.
//   8 and 4 bits: 64 float16 scales, then 64 uint8 zero points.
// The last group may be short. A gated matrix has 32 gates and then their 32 values in each panel.
#pragma once

#include "tile.h"

constexpr int PANEL = 64;
constexpr int CHUNK = 256;  // how much of K is multiplied at a time, and the group size of unquantized weights

template <class F>
constexpr int HEADER_BYTES = F::BITS == 32 ? 0 : F::BITS == 16 ? 4 * PANEL : IS_LEVELS<F> ? 8 * PANEL : 3 * PANEL;

template <class F>
constexpr int64_t group_bytes(int64_t depth) {
    return HEADER_BYTES<F> + depth * PANEL * F::BITS / 8;
}

struct Encoding;

struct Matrix {
    uint8_t* data;
    int64_t number;  // its index among the recording's matrices
    int64_t panel_bytes, bits, outputs, columns, depth, group, gated;  // group is a power of two
    int64_t float_inputs;  // dequantize the weights instead of quantizing the inputs
    const int32_t* order;
    const float* bias;
    const Encoding* encoding;  // null for the plain encoding; coded.h gives the layout of the others

    int64_t panel_outputs() const { return gated ? PANEL / 2 : PANEL; }
    int64_t panels() const { return ceil_div(outputs, panel_outputs()); }

    // Returns a row's panel, and its column in that panel.
    std::pair<int64_t, int> place(int64_t row) const {
        return {row % outputs / panel_outputs(), row % outputs % panel_outputs() + row / outputs * PANEL / 2};
    }

    template <class F>
    uint8_t* group_at(int64_t panel, int64_t k) const {
        return data + panel * panel_bytes + (k >> __builtin_ctzll(group)) * group_bytes<F>(group);
    }

    template <class Body>
    void with_format(Body body) const {
        if (bits == 32) return body(Float32{});
        if (bits == 16) return body(Pairs16{});
        if (bits == 4) return body(Nibbles{});
#if defined(__AVX512VNNI__)
        body(Quads8{});
#elif defined(__ARM_FEATURE_DOTPROD)
        body(SignedQuads8{});
#else
        body(Pairs8{});
#endif
    }
};

template <class F>
INLINE Floats group_scales(const uint8_t* group, int column) {
    if constexpr (F::BITS == 32) return splat(1.0f);
    return F::BITS == 16 || IS_LEVELS<F> ? load(group + 4 * column) : load_float16(group + 2 * column);
}

template <class F>
INLINE Ints group_zeros(const uint8_t* group, int column) {
    if constexpr (F::BITS <= 8) return load_unsigned_bytes(group + 2 * PANEL + column) - F::OFFSET;
    return Ints{};
}

// Returns the weights of LANES columns at index k of a group.
template <class F>
INLINE Floats dequantize(const uint8_t* group, int64_t k, int column) {
    const uint8_t* lanes = group + HEADER_BYTES<F> + (k / F::PER_LANE * PANEL + column) * LANE_BYTES<F>;
    if constexpr (IS_FLOAT<F>) {
        return load(lanes);
    } else {
        Ints values = F::element(lanes, k % F::PER_LANE) - group_zeros<F>(group, column);
        return to_floats(values) * group_scales<F>(group, column);
    }
}

// Describes rows to pack, as Python's `Rows` holds them, padded to K: float32, or codes with their scales and shifts.
struct Pack {
    const Matrix* matrix;
    int64_t first_row, rows;
    const void* values;
    const uint8_t *scales, *shifts;
    const float *factors, *offset_factors;
};

// Converts one row's part of a group to lanes, and fills in its column of the header.
template <class F>
void pack_group(const Pack& op, int64_t offset, int64_t depth, uint8_t* group, int column, uint8_t* lanes) {
    if constexpr (F::BITS <= 8) {
        const uint8_t* values = static_cast<const uint8_t*>(op.values) + offset;
        store(group + 2 * column, load<uint16_t>(op.scales + offset / depth * 2));
        group[2 * PANEL + column] = op.shifts[offset / depth];
        for (int64_t i = 0; i < depth * F::BITS / 8; i++) {
            int64_t low = i / 4 * 8 + i % 4;
            lanes[i] = F::BITS == 8 ? values[i] - F::OFFSET : values[low] | values[low + 4] << 4;
        }
    } else if constexpr (F::BITS == 16) {
        const float* values = static_cast<const float*>(op.values) + offset;
        float least = std::max(largest_magnitude(values, depth) / 32767,
                               std::sqrt(sum_of_squares(values, depth)) / STORED_LENGTH);
        float scale = std::isfinite(least) ? std::ldexp(2.0f, std::ilogb(std::max(least, 1e-20f))) : NAN;
        store(group + 4 * column, quantize(values, depth, scale, reinterpret_cast<int16_t*>(lanes)));
    } else {
        std::memcpy(lanes, static_cast<const float*>(op.values) + offset, depth * sizeof(float));
    }
}

inline void pack(const Pack& op) {
    const Matrix& matrix = *op.matrix;
    matrix.with_format([&](auto format) {
        using F = decltype(format);
        for (int64_t k = 0; k < matrix.depth; k += matrix.group) {
            int64_t depth = std::min(matrix.group, matrix.depth - k);
            for (int64_t row = 0; row < op.rows; row++) {
                auto [panel, column] = matrix.place(op.first_row + row);
                uint8_t* group = matrix.group_at<F>(panel, k);
                alignas(64) uint8_t lanes[CHUNK * sizeof(float)];
                pack_group<F>(op, row * matrix.depth + k, depth, group, column, lanes);
                uint8_t* first = group + HEADER_BYTES<F> + column * LANE_BYTES<F>;
                for (int64_t step = 0; step < depth / F::PER_LANE; step++) {
                    std::memcpy(first + step * PANEL * LANE_BYTES<F>, lanes + step * LANE_BYTES<F>, LANE_BYTES<F>);
                }
            }
        }
    });
}
