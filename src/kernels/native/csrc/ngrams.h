// This kernel hashes the n-grams that end at each token. The state is the last tokens plus one, oldest first.
#pragma once

#include "state.h"

struct HashNgrams {
    int32_t* out;
    const State* state;
    const int64_t* constants;
    int64_t width, longest, separator;
};

inline void hash_ngrams(const Step& step, const HashNgrams& op) {
    step.team->for_rows(step.rows(), 64 * op.width, [&](int64_t row) {
        const int64_t span = step.token_spans[row], own = row - step.spans[span].first_row;
        alignas(64) float before[16], after[16] = {};
        op.state->read(step, span, 0, 16, before);
        uint64_t hashes[16], hash = 0;
        bool is_separated = false;
        for (int64_t back = 0; back < op.longest; back++) {
            const int64_t token =
                back <= own ? step.token(row - back) : int64_t(before[op.longest - 1 + own - back]) - 1;
            if (back < op.longest - 1) after[op.longest - 2 - back] = token + 1;
            is_separated |= back && (token < 0 || token == op.separator);
            hashes[back] = hash ^= uint64_t(is_separated ? op.separator : token) * op.constants[back];
        }
        for (int64_t column = 0; column < op.width; column++) {
            const int64_t* table = op.constants + op.longest + 3 * column;
            op.out[row * op.width + column] = table[2] + hashes[table[0] - 1] % table[1];
        }
        const int64_t slot = step.spans[span].state_slot(own);
        if (slot >= 0) op.state->write(step, span, slot, 0, 16, after);
    });
}
