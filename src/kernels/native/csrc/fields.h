// This file reports the layout of each struct that Python shares, so that Python can fill in fields by name.
#pragma once

#include <cstddef>
#include <string>

#include "compress.h"
#include "convolve.h"
#include "drop_rows.h"
#include "experts.h"
#include "gate.h"
#include "images.h"
#include "ngrams.h"
#include "sampling.h"
#include "scan.h"
#include "select.h"
#include "sparse_attention.h"
#include "streams.h"

// Returns a type's format character in Python's struct module.
template <class T>
constexpr char code_of() {
    if (std::is_pointer_v<T>) return 'P';
    if (std::is_floating_point_v<T>) return sizeof(T) == 8 ? 'd' : 'f';
    return sizeof(T) == 8 ? 'q' : 'i';
}

struct Field {
    const char* name;
    size_t offset;
    char code;
};

// Inlined for every struct, this would take longer to compile than all the kernels.
[[gnu::noinline]] inline void describe(std::string& text, const char* name, size_t size,
                                       std::initializer_list<Field> fields) {
    text += name + (" " + std::to_string(size));
    for (Field field : fields) text += " " + (field.name + (":" + std::to_string(field.offset))) + ":" + field.code;
    text += "\n";
}

#define F(name) {#name, offsetof(T, name), code_of<decltype(T::name)>()},
#define STRUCT(Name, fields)                        \
    {                                               \
        using T = Name;                             \
        describe(text, #Name, sizeof(T), {fields}); \
    }

// Returns a line for each struct: its name, its size, and name:offset:code for each field.
inline std::string describe_structs() {
    std::string text;
    STRUCT(Counts, F(tokens) F(spans) F(logit_rows) F(table_entries) F(adapter_tiles))
    STRUCT(SpanHeader, F(first_row) F(rows) F(first_position) F(state_rows) F(states) F(second_part))
    STRUCT(Step, F(counts) F(tokens) F(positions) F(token_spans) F(logit_rows) F(spans) F(table_starts) F(tables)
                 F(table_stride) F(last_sampled) F(cache) F(block_bytes) F(block_floats) F(cache_bits) F(scratch)
                 F(state_blocks)
                 F(team) F(adapter_tiles) F(adapters) F(narrowed) F(images) F(image_stride))
    STRUCT(Update, F(down) F(up) F(slices) F(ranks) F(item_bytes))
    STRUCT(Matrix, F(data) F(panel_bytes) F(chunk_bytes) F(bits) F(outputs) F(columns) F(depth) F(gated)
                   F(float_inputs) F(order) F(bias) F(encoding) F(number))
    STRUCT(Encoding, F(bits) F(group) F(codebook) F(scales) F(shift) F(has_factors) F(level_bits) F(zero) F(unit)
                     F(table) F(levels))
    STRUCT(Pack, F(matrix) F(first_row) F(rows) F(values) F(scales) F(shifts) F(factors) F(offset_factors))
    STRUCT(Pages, F(table) F(offset) F(kv_heads) F(key_size) F(value_size) F(window) F(latent) F(sparse) F(stride)
                  F(slots))
    STRUCT(State, F(table) F(offset))
    STRUCT(Embed, F(out) F(table) F(scale) F(by) F(indices) F(lookups))
    STRUCT(HashNgrams, F(out) F(state) F(constants) F(width) F(longest) F(separator))
    STRUCT(EmbedBag, F(out) F(x) F(table) F(column) F(count) F(width) F(x_width))
    STRUCT(ReadRows, F(out) F(table) F(stride) F(column) F(terms) F(add) F(width) F(scale))
    STRUCT(WriteRows, F(table) F(x) F(width) F(x_width))
    STRUCT(Affine, F(out) F(x) F(shift) F(scale) F(low) F(high) F(width) F(x_width))
    STRUCT(Norm, F(out) F(x) F(delta) F(weight) F(bias) F(rescale) F(width) F(centered) F(per_logit_row) F(eps)
                 F(delta_scale) F(gathers))
    STRUCT(Pool, F(out) F(x) F(width) F(mode))
    STRUCT(Linear, F(out) F(x) F(matrix) F(following) F(per_logit_row) F(activation) F(cap) F(heads) F(warming))
    STRUCT(Warming, F(pages) F(begin) F(end))
    STRUCT(HeadLinear, F(out) F(x) F(weights) F(heads))
    STRUCT(Copy, F(out) F(x) F(out_width) F(x_width) F(size) F(source) F(start) F(runs) F(step))
    STRUCT(RopeTable, F(out) F(frequencies) F(axes) F(count) F(scale))
    STRUCT(Rotate, F(x) F(angles) F(width) F(pairs) F(size) F(first) F(inverse))
    STRUCT(Mix, F(out) F(x) F(weights) F(size) F(outputs) F(inputs) F(weights_width) F(column) F(add) F(scale))
    STRUCT(StreamWeights, F(x) F(scales) F(biases) F(width) F(streams) F(iterations) F(eps))
    STRUCT(Similarity, F(out) F(x) F(y) F(runs) F(size) F(floor))
    STRUCT(Gate, F(out) F(x) F(gate) F(norm) F(width) F(gate_width) F(norm_size) F(group) F(add) F(activation) F(eps))
    STRUCT(WriteCache, F(qkv) F(pages) F(qkv_width) F(heads) F(written_heads) F(angles) F(rotated_pairs) F(query_norm)
                       F(key_norm) F(eps) F(normalizes_values) F(growth) F(period))
    STRUCT(Attention, F(out) F(qkv) F(pages) F(qkv_width) F(heads) F(scale) F(cap) F(slopes) F(sinks)
                      F(bidirectional) F(reach) F(biases) F(biases_a_head) F(whole_images))
    STRUCT(Compress, F(out) F(x) F(scores) F(biases) F(state) F(size) F(stride) F(overlaps))
    STRUCT(Select, F(chosen) F(queries) F(weights) F(pages) F(width) F(heads) F(budget) F(expands)
                   F(stops_at_last_seen))
    STRUCT(SparseAttention, F(out) F(qkv) F(sinks) F(pages) F(recent) F(chosen) F(qkv_width) F(chosen_width) F(heads)
                            F(scale))
    STRUCT(Convolve, F(out) F(x) F(weight) F(bias) F(state) F(channels) F(taps) F(activation))
    STRUCT(Scan, F(out) F(qkv) F(gates) F(state) F(rates) F(biases) F(skips) F(heads) F(key_heads) F(key_size)
                 F(value_size) F(rule) F(eps) F(floor))
    STRUCT(Route, F(chosen) F(shares) F(scores) F(bias) F(scales) F(experts) F(top_k) F(normalize) F(scoring) F(groups)
                  F(top_groups) F(group_leaders) F(eps) F(assigned))
    STRUCT(Experts, F(out) F(x) F(chosen) F(shares) F(up) F(down) F(count) F(top_k) F(activation) F(cap) F(hidden)
                    F(result) F(member_shares) F(members))
    STRUCT(DropRows, F(buffers) F(widths) F(count))
    STRUCT(CopyBlocks, F(sources) F(destinations) F(count))
    STRUCT(Draw, F(temperature) F(top_p) F(min_p) F(uniform) F(repetition_penalty) F(top_k) F(target) F(top_count)
                 F(mask) F(first_adjustment) F(adjustments))
    STRUCT(Adjustment, F(token) F(repeated) F(added))
    STRUCT(Sample, F(logits) F(vocabulary) F(draws) F(adjustments) F(masks) F(tokens) F(logprobs) F(top_tokens)
                   F(top_logprobs))
    return text;
}

#undef STRUCT
#undef F
