"""DeepSeek V4's attention has one KV head, whose key is also its value.

A token attends to a short sliding window. In most layers it also attends to entries that each compress a group of
earlier tokens: to those that an indexer chooses (CSA), or to all of them where the groups are long (HCA).
"""

from typing import NamedTuple

from ...kernels import ops
from ...kernels.ops import Buffer
from ...kernels.storage import Pages
from ...kernels.weights import Vector
from ..builder import Builder
from ..checkpoints.matrices import whole
from ..checkpoints.stored import Projection
from .attention import project_heads
from .delta_net import elements_of
from .indexer import IndexSizes, choose, compress


class Compression(NamedTuple):
    stride: int
    rope: Buffer  # of each group's first token
    is_indexed: bool  # such groups also overlap


def compressed_attention(model: Builder, x: Buffer, prefix: str, rope: Buffer, compression: Compression | None) -> None:
    config, join = model.config, model.matrices.join
    size, groups = config.at_most("head_dim", model.head_size, ops.MAX_HEAD), config.count("o_groups")
    if model.heads % groups:
        raise config.unimplemented("o_groups", f"only divisors of the {model.heads} attention heads")
    if size % 2:
        raise config.unimplemented("head_dim", "only even sizes")
    own_groups = model.shard.at_least_one(groups, "groups of attention heads")
    heads = elements_of(own_groups, model.heads // groups)

    narrow = model.linear("low rank", x, model.matrix(f"{prefix}.q_a_proj", config.count("q_lora_rank"), model.width))
    query_input = model.normalized("query latent", narrow, f"{prefix}.q_a_norm")
    to_queries = whole(Projection(f"{prefix}.q_b_proj", model.heads * size, narrow.width)).part(
        elements_of(heads, size)
    )
    queries = model.linear("raw queries", query_input, join([to_queries]))
    queries = model.normalized_groups("queries", queries, Vector.full(size, 1.0), size)
    _rotate_ends(model, queries, rope, size)
    key = model.linear("raw key", x, model.matrix(f"{prefix}.kv_proj", size, model.width), fp32=True)
    recent = Pages(1, size, size, config.count("sliding_window"), latent=True, sparse=bool(compression))
    _store(model, key, prefix, rope, recent)

    attended, sinks = model.buffer("attended", queries.width), model.matrices.vector(f"{prefix}.sinks", model.heads)
    if compression:
        pages = Pages(1, size, size, latent=True, sparse=True, stride=compression.stride)
        _store_groups(model, x, f"{prefix}.compressor", compression, pages)
        indexer = f"{prefix}.compressor.indexer"
        chosen = _choose(model, x, query_input, indexer, rope, compression) if compression.is_indexed else None
        model.record(
            ops.SparseAttention(attended, queries, pages, len(heads), size**-0.5, chosen, recent, sinks.part(heads))
        )
    else:
        model.record(ops.Attention(attended, queries, recent, len(heads), size**-0.5, sinks=sinks.part(heads)))
    _rotate_ends(model, attended, rope, size, inverse=True)  # since the values were rotated as keys

    rank = config.count("o_lora_rank")
    by_group = whole(Projection(f"{prefix}.o_a_proj", groups * rank, model.heads // groups * size)).runs(rank)
    weights = model.each(by_group[own_groups.start : own_groups.stop], lambda rows: join([rows]))
    grouped = model.buffer("grouped", len(weights) * rank)
    model.record(
        ops.HeadLinear(grouped, attended, weights) if weights[1:] else ops.Linear(grouped, attended, weights[0])
    )
    model.end_block(
        project_heads(model, grouped, Projection(f"{prefix}.o_b_proj", model.width, groups * rank), own_groups)
    )


def _rotate_ends(model: Builder, x: Buffer, rope: Buffer, size: int, inverse: bool = False) -> None:
    model.record(ops.Rotate(x, rope, size, size - rope.width, inverse))


def _store(model: Builder, key: Buffer, prefix: str, rope: Buffer, pages: Pages) -> None:
    normed = model.normalized("key", key, f"{prefix}.kv_norm", fp32=True)
    _rotate_ends(model, normed, rope, key.width)
    model.record(ops.WriteCache(normed, pages, heads=0))


def _store_groups(model: Builder, x: Buffer, prefix: str, compression: Compression, pages: Pages) -> None:
    width = (2 if compression.is_indexed else 1) * pages.key_size
    keys, scores = (
        model.linear(f"group {name}", x, model.matrix(f"{prefix}.{name}_proj", width, model.width, "small"), fp32=True)
        for name in ("kv", "gate")
    )
    biases = model.matrices.vector(f"{prefix}.position_bias", (pages.stride, width))
    pooled = compress(model, model.buffer("raw key", pages.key_size, fp32=True), keys, pages.stride, scores, biases)
    _store(model, pooled, prefix, compression.rope, pages)


def _choose(
    model: Builder, x: Buffer, query_input: Buffer, prefix: str, rope: Buffer, compression: Compression
) -> Buffer:
    sizes = IndexSizes.of(model.config, "index_n_heads", "index_head_dim", "index_topk", compression.stride)
    sizes.check_rope(model.config, "index_head_dim", rope)
    _store_groups(model, x, prefix, compression, pages := sizes.pages())
    to_queries = model.matrix(f"{prefix}.q_b_proj", sizes.heads * sizes.size, query_input.width)
    _rotate_ends(model, queries := model.linear("index queries", query_input, to_queries), rope, sizes.size)
    to_weights = model.matrix(f"{prefix}.scorer.weights_proj", sizes.heads, model.width, "small")
    return choose(model, sizes, pages, queries, model.linear("index weights", x, to_weights, fp32=True), expands=False)
