// This is the indexer of sparse attention. An entry's score is summed over 16 lanes of heads, and then across them.
//
// Scores and entry numbers together have a total order, so the choice is the same however the entries are divided.
#pragma once

#include "cache.h"

constexpr int MAX_INDEX_HEADS = 64, MAX_INDEX_KEY = 256;

struct Select {
    int32_t* chosen;
    const float *queries, *weights;
    const Pages* pages;
    int64_t width, heads, budget, expands, stops_at_last_seen;
};

// Keeps the best `budget` ranks it is offered, in room for twice as many. A rank is a score above an entry's number.
struct BestRanks {
    uint64_t* ranks;
    int64_t budget, count = 0;
    uint64_t floor = 0;

    static uint64_t rank_of(float score, int64_t entry) {
        const uint32_t bits = score != score ? 0 : load<uint32_t>(&score);
        return uint64_t(bits >> 31 ? 0 - bits : bits | 1u << 31) << 32 | uint32_t(~entry);
    }

    void offer(uint64_t rank) {
        if (rank < floor) return;
        ranks[count++] = rank;
        if (count == 2 * budget) trim();
    }

    [[gnu::noinline]] void trim() {
        if (count <= budget) return;
        std::nth_element(ranks, ranks + budget - 1, ranks + count, std::greater<>());
        count = budget;
        floor = ranks[budget - 1];
    }
};

// Offers the entries in [begin, end). Here the queries take the register tile's lanes, and the entries its rows.
template <class F>
void score_entries(const Select& op, const PagesAs<F>& pages, int64_t row, int64_t begin, int64_t end,
                   BestRanks& best) {
    using Tile = std::conditional_t<IS_FLOAT<F>, Float32, Pairs16>;
    using Input = typename Tile::Input;
    constexpr int P = Tile::PER_LANE, PARTS = 16 / LANES, R = LANES == 4 ? 2 : 4;
    const int64_t size = pages.key_size, heads = round_up(op.heads, 16), span = pages.step.token_spans[row];
    alignas(64) Input queries[MAX_INDEX_KEY * MAX_INDEX_HEADS], keys[R][MAX_INDEX_KEY];
    alignas(64) float weights[MAX_INDEX_HEADS] = {}, padded[MAX_INDEX_KEY];
    std::fill_n(queries, size * heads, Input{});
    for (int64_t head = 0; head < op.heads; head++) {
        pad_head(op.queries + (row * op.heads + head) * pages.layer.key_size, pages.layer.key_size, padded);
        weights[head] = to_inputs(padded, size, keys[0]) * (op.weights ? op.weights[row * op.heads + head] : 1);
        for (int64_t i = 0; i < size; i++) queries[(i / P * heads + head) * P + i % P] = keys[0][i];
    }
    for (int64_t first = begin; first < end; first += R) {
        float scales[R];
        for (int r = 0; r < R; r++) {
            const uint8_t* entry = pages.entry_at(span, pages.layer.last_position_of(std::min(first + r, end - 1)), 0);
            std::copy_n(reinterpret_cast<const typename F::Stored*>(entry), size, keys[r]);
            scales[r] = pages.key_scale_of(entry);
        }
        Sum sums[R];
        for (int64_t head = 0; head < heads; head += 16) {
            typename Tile::Lanes dots[R][PARTS] = {};
            const uint8_t* lanes[PARTS];
            UNROLL for (int v = 0; v < PARTS; v++) {
                lanes[v] = reinterpret_cast<uint8_t*>(queries + (head + v * LANES) * P);
            }
            accumulate<Tile>(dots, lanes, heads * LANE_BYTES<Tile>, keys[0], MAX_INDEX_KEY, size / P, [](int64_t) {});
            UNROLL for (int r = 0; r < R; r++) {
                UNROLL for (int v = 0; v < PARTS; v++) {
                    Floats positive = maximum(Floats{}, to_floats(dots[r][v]));
                    sums[r][v] = multiply_add(positive, load(weights + head + v * LANES), sums[r][v]);
                }
            }
        }
        for (int r = 0; r < R && first + r < end; r++) best.offer(best.rank_of(sums[r].total() * scales[r], first + r));
    }
    best.trim();
}

inline int64_t candidates_of(const Step& step, const Select& op, int64_t row) {
    return ((op.stops_at_last_seen ? step.image_word(LAST_SEEN, row) : step.positions[row]) + 1) / op.pages->stride;
}

// Writes a row of `chosen`. If the candidates are within the budget, they were not scored, and `best` is empty.
inline void list_chosen(const Step& step, const Select& op, int64_t row, BestRanks& best) {
    const int64_t candidates = candidates_of(step, op, row), expansion = op.expands ? op.pages->stride : 1;
    for (int64_t i = 0; i < best.count; i++) best.ranks[i] = uint32_t(~best.ranks[i]);
    std::sort(best.ranks, best.ranks + best.count);
    int32_t *list = op.chosen + row * op.width + 1, count = 0;
    for (int64_t i = 0; i < std::min(candidates, op.budget); i++) {
        for (int64_t j = 0; j < expansion; j++) list[count++] = (best.count ? best.ranks[i] : i) * expansion + j;
    }
    for (int64_t at = candidates * expansion; op.expands && at <= step.positions[row]; at++) list[count++] = at;
    list[-1] = count;
}

// With fewer tokens than threads, each token's entries are divided, and the parts' best are then merged.
inline void select_entries(const Step& step, const Select& op) {
    const int64_t rows = step.rows(), parts = std::max<int64_t>(1, step.team->size() / std::max<int64_t>(1, rows));
    std::vector<BestRanks> found(step.team->size());
    with_pages(step, *op.pages, [&](auto pages) {
        step.team->run(rows * parts, 1, [&](int64_t task, int64_t, int thread) {
            const int64_t row = task / parts, part = task % parts, own = parts > 1 ? task : thread;
            const int64_t count = candidates_of(step, op, row);
            BestRanks best = {reinterpret_cast<uint64_t*>(step.scratch) + own * 2 * op.budget, op.budget};
            if (count > op.budget) {
                score_entries(op, pages, row, count * part / parts, count * (part + 1) / parts, best);
            }
            if (parts == 1) list_chosen(step, op, row, best);
            found[own] = best;
        });
    });
    step.team->run(parts > 1 ? rows : 0, 1, [&](int64_t row, int64_t, int) {
        BestRanks& best = found[row * parts];
        for (int64_t other = row * parts + 1; other < (row + 1) * parts; other++) {
            for (int64_t i = 0; i < found[other].count; i++) best.offer(found[other].ranks[i]);
        }
        best.trim();
        list_chosen(step, op, row, best);
    });
}
