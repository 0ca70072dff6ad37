// out = normalize(x) * activation(gate), elementwise.
#pragma once

#include "activation.h"
#include "rowwise.h"

struct Gate {
    float* out;
    const float *x, *gate, *norm;
    int64_t width, gate_width, norm_size, group, add;
    Activation activation;
    double eps;
};

inline void gate(const Step& step, const Gate& op) {
    const int64_t served = op.gate ? op.width / op.gate_width : 1;  // the columns for which one gate serves
    const int64_t size = op.norm ? op.group : served > 1 ? served : op.width;
    step.team->for_rows(step.rows(), 2 * op.width, [&](int64_t row) {
        const float *x = op.x + row * op.width, *gates = op.gate ? op.gate + row * op.gate_width : nullptr;
        float* out = op.out + row * op.width;
        for (int64_t first = 0; first < op.width; first += size) {
            float inverse = op.norm ? 1 / std::sqrt(sum_of_squares(x + first, size) / size + float(op.eps)) : 1;
            for (int64_t i = 0; i < size; i += LANES) {
                Floats y = load_some(x + first + i, size - i);
                if (op.norm) y = y * inverse * load_some(op.norm + first % op.norm_size + i, size - i);
                if (gates) {
                    Floats opening = served > 1 ? splat(gates[first / served]) : load_some(gates + first + i, size - i);
                    y *= activate(opening, op.activation, 0);
                }
                if (op.add) y += load_some(out + first + i, size - i);
                store_some(out + first + i, y, size - i);
            }
        }
    });
}
