// This is ragged paged attention. A row of qkv begins with [heads, key_size], and out is [tokens, heads, value_size].
//
// A task is up to QUERIES (token, head) pairs that share a KV head, so that they share its loads. The online softmax
// runs over stretches of 128 absolute positions. A masked position has a weight of exactly zero, so a query's result is
// bit-identical whichever queries share its task.
#pragma once

#include "cache.h"

struct Attention {
    float* out;
    const float* qkv;
    const Pages* pages;
    int64_t qkv_width, heads;
    double scale, cap;
    const float *slopes, *sinks;
    int64_t bidirectional, reach;
    const float* biases;
    int64_t biases_a_head, whole_images;
};

constexpr int QUERIES = 8 * TILE_ROWS;

template <class F>
class AttentionTask {
    using Input = typename F::Input;
    static constexpr int BLOCKS = STRETCH / BLOCK_TOKENS, VECTOR_BYTES = LANES * LANE_BYTES<F>;

    const Attention& op;
    const PagesAs<F> pages;
    const int64_t key_size = pages.key_size, value_size = pages.value_size;
    const bool reshaped = op.cap || op.slopes || op.biases;  // if false, the scale is applied in the exponent
    int64_t count;    // the number of queries
    int64_t start;    // the first position of the stretch being summed
    int64_t visible;  // how many of the stretch's positions the last query attends to
    const uint8_t* page[2 * BLOCKS];  // the stretch's pages, then the pages to prefetch

    struct Query {
        Sum total;
        float peak, scale, slope, sink, decay, weight_scale;
        int32_t position, oldest, newest;  // it attends from oldest to newest, inclusive
        const float* biases;               // indexed by the key's position
        float* out;
    } query[QUERIES];
    alignas(64) Input inputs[QUERIES * MAX_HEAD];
    alignas(64) float results[QUERIES * MAX_HEAD];
    alignas(64) float scores[QUERIES][STRETCH];
    alignas(64) Input weights[QUERIES][STRETCH];
    alignas(64) float value_scales[STRETCH];

    template <int R, bool FETCH>
    void score(int64_t row) {
        for (int64_t first = 0; first < visible; first += TILE_VECTORS * LANES) {
            typename F::Lanes dots[R][TILE_VECTORS] = {};
            const uint8_t* keys[TILE_VECTORS];
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                int64_t slot = first + v * LANES;
                keys[v] = page[slot / BLOCK_TOKENS] + slot % BLOCK_TOKENS * LANE_BYTES<F>;
            }
            constexpr int STEP_BYTES = BLOCK_TOKENS * LANE_BYTES<F>;
            int64_t values = pages.values;
            auto fetch_values = [&](int64_t step) INLINED {
                UNROLL for (int v = 0; FETCH && v < TILE_VECTORS; v += BLOCK_TOKENS / LANES) {
                    prefetch(uintptr_t(keys[v]) + values + step * STEP_BYTES);
                }
            };
            accumulate<F>(dots, keys, STEP_BYTES, inputs + row * key_size, key_size, key_size / F::PER_LANE,
                          fetch_values);
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                Floats scales = scales_at(first + v * LANES, false);
                UNROLL for (int r = 0; r < R; r++) {
                    store(&scores[row + r][first + v * LANES], to_floats(dots[r][v]) * scales);
                }
            }
        }
    }

    Floats scales_at(int64_t slot, bool of_values) const {
        if constexpr (IS_FLOAT<F>) return splat(1.0f);
        int64_t index = (of_values ? BLOCK_TOKENS : 0) + uint64_t(slot) % BLOCK_TOKENS;
        return load(page[uint64_t(slot) / BLOCK_TOKENS] + pages.scales + index * sizeof(float));
    }

    // Each of the next three passes runs over all queries in turn, so that one query's reductions overlap the next's.
    void find_peak(int64_t row, int64_t length) {
        Query& q = query[row];
        float* score = scores[row];
        for (int32_t i = 0; reshaped && i < length; i += LANES) {
            Floats scaled = load(score + i) * q.scale;
            if (op.cap) scaled = soft_cap(scaled, op.cap);
            if (op.biases) scaled += load(q.biases + start + i);
            store(score + i, scaled - q.slope * to_floats(q.position - int32_t(start) - i - lane_numbers()));
        }
        int32_t newest = q.newest - start, oldest = q.oldest - start;
        for (int32_t i = 0; (oldest > 0 || newest < length - 1) && i < length; i += LANES) {
            Ints slot = lane_numbers() + i;
            store(score + i, ((slot <= newest) & (slot >= oldest)) ? load(score + i) : splat(-INFINITY));
        }
        Floats peak = splat(q.peak);
        for (int64_t i = 0; i < length; i += LANES) peak = maximum(load(score + i), peak);
        float highest = lane_maximum(peak);
        q.decay = q.peak - highest;
        q.peak = highest;
    }

    void exponentiate(int64_t row, int64_t length) {
        Query& q = query[row];
        Floats unit = splat(reshaped ? LOG2_E : LOG2_E * q.scale), peak = splat(q.peak);
        Floats decay = power_of_two(q.decay * unit);
        Sum total = q.total, squares;
        total.scale(decay);
        Sum::for_vectors(0, length, [&](int64_t i, int part) INLINED {
            Floats weight = power_of_two((load(&scores[row][i]) - peak) * unit);
            total[part] += weight;
            weight *= load(value_scales + i);
            squares[part] = multiply_add(weight, weight, squares[part]);
            store(&scores[row][i], weight);
        });
        q.total = total;
        q.decay = decay[0];
        q.weight_scale = IS_FLOAT<F> ? 1 : std::sqrt(squares.total()) * (1 / INPUT_LENGTH);
    }

    void make_weights(int64_t row, int64_t length) {
        if constexpr (IS_FLOAT<F>) {
            std::copy_n(scores[row], length, weights[row]);
        } else {
            query[row].weight_scale = quantize(scores[row], length, query[row].weight_scale, weights[row]);
        }
    }

    // Adds weights . values to the results. `values_of(page)` points at element `first` in that page of the stretch,
    // whose values are `width` elements long.
    template <int R, int V, bool FETCH, class Values>
    void blend(int64_t row, int64_t first, int64_t width, Values values_of) {
        typename F::Lanes dots[R][V] = {};
        int64_t step_bytes = width * LANE_BYTES<F>;
        for (int64_t slot = 0; slot < visible; slot += BLOCK_TOKENS) {
            const uint8_t* values[V];
            UNROLL for (int v = 0; v < V; v++) values[v] = values_of(slot / BLOCK_TOKENS) + v * VECTOR_BYTES;
            // Stop at the last position, since stale floats past it may be NaN. Stale integers are harmless.
            int64_t steps = ceil_div(std::min<int64_t>(BLOCK_TOKENS, visible - slot), F::PER_LANE);
            uintptr_t next = uintptr_t(page[BLOCKS + slot / BLOCK_TOKENS]) + first * LANE_BYTES<F>;
            accumulate<F>(dots, values, step_bytes, &weights[row][slot], STRETCH, steps, [&](int64_t step) INLINED {
                UNROLL for (int i = 0; FETCH && i < V * VECTOR_BYTES; i += 64) prefetch(next + step * step_bytes + i);
            });
        }
        UNROLL for (int r = 0; r < R; r++) {
            UNROLL for (int v = 0; v < V; v++) {
                float* result = results + (row + r) * value_size + first + v * LANES;
                const Query& q = query[row + r];
                store(result, multiply_add(to_floats(dots[r][v]), splat(q.weight_scale), load(result) * q.decay));
            }
        }
    }

    // Calls body(first row, row count as a constant, whether this tile prefetches) for each tile of queries.
    template <class Body>
    void for_tiles(Body body) {
        for (int64_t row = 0; row < count; row += TILE_ROWS) {
            with_constant<TILE_ROWS>(count - row, [&](auto rows) {
                row ? body(row, rows, std::false_type{}) : body(row, rows, std::true_type{});
            });
        }
    }

    void blend_values() {
        for_tiles([&](int64_t row, auto rows, auto fetch) {
            int64_t first = 0;
            auto values_of = [&](int64_t i) INLINED { return page[i] + pages.values + first * LANE_BYTES<F>; };
            for (; first + TILE_VECTORS * LANES <= value_size; first += TILE_VECTORS * LANES) {
                blend<rows(), TILE_VECTORS, fetch()>(row, first, value_size, values_of);
            }
            for (; first < value_size; first += LANES) blend<rows(), 1, false>(row, first, value_size, values_of);
        });
    }

    template <int V>
    void blend_latents(int64_t first) {
        alignas(64) uint8_t turned[BLOCKS][BLOCK_TOKENS / F::PER_LANE * V * VECTOR_BYTES];
        for (int64_t i = 0; i * BLOCK_TOKENS < visible; i++) pages.turn_latents(page[i], first, V * LANES, turned[i]);
        for_tiles([&](int64_t row, auto rows, auto) {
            blend<rows(), V, false>(row, first, V * LANES, [&](int64_t i) INLINED { return turned[i]; });
        });
    }

    void sum_stretch() {
        int64_t length = round_up(visible, LANES);
        for (int64_t slot = 0; !IS_FLOAT<F> && slot < visible; slot += BLOCK_TOKENS) {
            prefetch(uintptr_t(page[slot / BLOCK_TOKENS]) + pages.scales);
            prefetch(uintptr_t(page[slot / BLOCK_TOKENS]) + pages.scales + 64);
        }
        for_tiles([&](int64_t row, auto rows, auto fetch) { score<rows(), fetch()>(row); });
        for (int32_t i = 0; i < length; i += LANES) {
            store(value_scales + i, lane_numbers() + i < int32_t(visible) ? scales_at(i, true) : Floats{});
        }
        for (int64_t row = 0; row < count; row++) find_peak(row, length);
        for (int64_t row = 0; row < count; row++) exponentiate(row, length);
        for (int64_t row = 0; row < count; row++) make_weights(row, length);
        if (!pages.layer.latent) return blend_values();
        int64_t first = 0;
        for (; first + TILE_VECTORS * LANES <= value_size; first += TILE_VECTORS * LANES) {
            blend_latents<TILE_VECTORS>(first);
        }
        for (; first < value_size; first += LANES) blend_latents<1>(first);
    }

    Query& begin_query(int64_t row, int64_t token, int64_t head) {
        const Pages& layer = pages.layer;
        alignas(64) float padded[MAX_HEAD];
        pad_head(op.qkv + token * op.qkv_width + head * layer.key_size, layer.key_size, padded);
        Query& q = query[row] = Query{};
        q.peak = -1e30f;
        q.scale = to_inputs(padded, key_size, inputs + row * key_size) * float(op.scale);
        q.slope = op.slopes ? op.slopes[head] : 0;
        q.sink = op.sinks ? op.sinks[head] : 0;
        q.out = op.out + (token * op.heads + head) * layer.value_size;
        std::fill_n(results + row * value_size, value_size, 0.0f);
        return q;
    }

    void write_results() {
        const int64_t size = pages.layer.value_size;
        for (int64_t row = 0; row < count; row++) {
            const Query& q = query[row];
            float sunk = op.sinks ? exponential(q.sink - (reshaped ? q.peak : q.peak * q.scale)) : 0;
            float inverse = 1 / (q.total.total() + sunk);
            for (int64_t i = 0; i < size; i += LANES) {
                store_some(q.out + i, load(results + row * value_size + i) * inverse, size - i);
            }
        }
    }

public:
    AttentionTask(const Attention& op, const PagesAs<F>& pages) : op(op), pages(pages) {}

    // Runs up to QUERIES of a span's queries for one KV head. They are numbered token by token, from `first`.
    void run(int64_t span, int64_t kv_head, int64_t first) {
        const Step& step = pages.step;
        const Pages& layer = pages.layer;
        int64_t group = op.heads / layer.kv_heads;
        int64_t last = step.spans[span].first_position + step.spans[span].rows - 1;
        int64_t behind = op.reach ? op.reach : layer.window ? layer.window - 1 : last;
        int64_t ahead = !op.bidirectional ? 0 : op.reach ? op.reach : last;
        count = std::min<int64_t>(QUERIES, step.spans[span].rows * group - first);
        for (int64_t row = 0; row < count; row++) {
            int64_t token = step.spans[span].first_row + (first + row) / group;
            int64_t head = kv_head * group + (first + row) % group;
            Query& q = begin_query(row, token, head);
            q.position = step.positions[token];
            q.oldest = std::max<int64_t>(0, q.position - behind);
            q.newest = op.whole_images ? step.image_word(LAST_SEEN, token) : std::min(last, q.position + ahead);
            if (op.biases) q.biases = op.biases + head * op.biases_a_head + op.biases_a_head / 2 - q.position;
        }

        int64_t end = query[count - 1].newest + 1, last_page = (end - 1) / BLOCK_TOKENS;
        int64_t begin = query[0].oldest / STRETCH * STRETCH;
        for (start = begin; start < end; start += STRETCH) {
            visible = std::min<int64_t>(STRETCH, end - start);
            for (int i = 0; i < 2 * BLOCKS; i++) {
                int64_t index = start / BLOCK_TOKENS + i, head = kv_head;
                // Past the end, prefetch the first pages of the next head, which this thread is likely to take next.
                if (i >= BLOCKS && index > last_page && head + 1 < layer.kv_heads) {
                    index = begin / BLOCK_TOKENS + i - BLOCKS;
                    head++;
                }
                page[i] = pages.at(span, std::min(index, last_page), head);
            }
            sum_stretch();
        }
        write_results();
    }

    // Runs some heads of one token over a list of sparse entries, each stretch of which is first copied to `room`.
    template <class EntryAt>
    void run_over(int64_t token, int64_t first_head, int64_t heads, int64_t entries, EntryAt entry_at, uint8_t* room) {
        constexpr int LEAD = 4;
        count = heads;
        for (int64_t row = 0; row < count; row++) begin_query(row, token, first_head + row).newest = entries - 1;
        for (int i = 0; i < 2 * BLOCKS; i++) page[i] = room + i % BLOCKS * pages.bytes;
        for (start = 0; start < entries; start += STRETCH) {
            visible = std::min<int64_t>(STRETCH, entries - start);
            for (int64_t i = 0; i < visible; i++) {
                const uint8_t* later = entry_at(std::min(start + i + LEAD, entries - 1));
                for (int64_t line = 0; line < pages.entry_bytes; line += 64) prefetch(uintptr_t(later + line));
                pages.insert(entry_at(start + i), room + i / BLOCK_TOKENS * pages.bytes, i % BLOCK_TOKENS);
            }
            sum_stretch();
        }
        write_results();
    }
};

inline void attention(const Step& step, const Attention& op) {
    int64_t spans = step.counts->spans, kv_heads = op.pages->kv_heads;
    auto tiles_of = [&](int64_t span) { return ceil_div(step.spans[span].rows * op.heads / kv_heads, QUERIES); };
    auto* first_task = reinterpret_cast<int64_t*>(step.scratch);
    first_task[0] = 0;
    for (int64_t i = 0; i < spans; i++) first_task[i + 1] = first_task[i] + tiles_of(i) * kv_heads;
    with_pages(step, *op.pages, [&](auto pages) {
        step.team->run(first_task[spans], 1, [&](int64_t task, int64_t, int) {
            int64_t span = std::upper_bound(first_task, first_task + spans, task) - first_task - 1;
            int64_t index = task - first_task[span];
            AttentionTask(op, pages).run(span, index % kv_heads, index / kv_heads * QUERIES);
        });
    });
}
