"""This module records multi-head attention over the paged KV cache."""

from typing import NamedTuple

from ...kernels import ops
from ...kernels.ops import Buffer
from ...kernels.storage import Pages
from ...kernels.weights import Vector
from ..builder import Builder
from ..checkpoints.matrices import Piece, whole
from ..checkpoints.stored import Projection


class AttentionWeights(NamedTuple):
    """These are one attention layer's weights. Each list has one piece per head."""

    queries: list[Piece]
    keys: list[Piece]
    values: list[Piece]
    output: Projection
    gates: list[Piece] | None = None  # each head's output is multiplied by the sigmoid of its gate, or gates
    query_norm: Vector | None = None  # applied to each head separately
    key_norm: Vector | None = None
    normalizes_values: bool = False
    row_norms: tuple[str, str] | None = None  # names of query and key norms that span all heads


class ScoreOptions(NamedTuple):
    """These options say how attention scores are computed. `ops.WriteCache` and `ops.Attention` define them."""

    rope: Buffer | None = None
    window: int = 0
    scale: float | None = None  # None means 1 / sqrt(head size)
    cap: float = 0.0
    slopes: Vector | None = None
    sinks: Vector | None = None
    growth: float = 0.0
    period: int = 1
    bidirectional: bool = False
    reach: int = 0
    biases: Vector | None = None
    whole_images: bool = False
    chosen: Buffer | None = None  # the positions that an indexer has chosen, for sparse attention


def attention_weights(
    model: Builder,
    prefix: str,
    bias: bool = False,
    output_bias: bool = False,
    fused: str = "",
    head_norms: bool = False,
) -> AttentionWeights:
    """Returns the weights under their usual names: q_proj, k_proj and v_proj, or one layer named by `fused`."""
    sizes = [heads * model.head_size for heads in (model.heads, model.kv_heads, model.kv_heads)]
    if fused:
        layers = whole(Projection(f"{prefix}.{fused}", sum(sizes), model.width, bias)).split(*sizes)
    else:
        layers = [
            whole(Projection(f"{prefix}.{name}_proj", size, model.width, bias)) for name, size in zip("qkv", sizes)
        ]
    queries, keys, values = (layer.runs(model.head_size) for layer in layers)
    weights = AttentionWeights(
        queries, keys, values, Projection(f"{prefix}.o_proj", model.width, sizes[0], output_bias)
    )
    return with_head_norms(model, weights, f"{prefix}.q_norm", f"{prefix}.k_norm") if head_norms else weights


def with_head_norms(model: Builder, weights: AttentionWeights, query: str, key: str) -> AttentionWeights:
    size = len(weights.keys[0].rows)
    return weights._replace(query_norm=model.norm_weight(query, size), key_norm=model.norm_weight(key, size))


def attention(
    model: Builder, x: Buffer, weights: AttentionWeights, scores: ScoreOptions, shared: Pages | None = None
) -> Pages:
    """Records an attention block and returns its pages. Given `shared` pages, it computes no keys or values itself."""
    join = model.matrices.join
    heads, kv_heads = model.shard.heads(len(weights.queries), len(weights.keys))
    own, own_kv = slice(heads.start, heads.stop), slice(kv_heads.start, kv_heads.stop)
    size = model.config.at_most("head_dim", len(weights.keys[0].rows), ops.MAX_HEAD)
    pages = shared or Pages(len(kv_heads), size, size, scores.window, sparse=bool(scores.chosen))
    if scores.bidirectional:  # no later step reads these pages, so all layers reuse the first one's
        pages = next((op.pages for op in model.recording.ops if isinstance(op, ops.Attention)), pages)
    if shared:
        qkv = model.linear("qkv", x, join(weights.queries[own]))
    elif weights.row_norms:
        qkv = _project_with_row_norms(model, x, weights, heads, kv_heads)
    else:
        qkv = model.project("qkv", x, weights.queries[own] + weights.keys[own_kv] + weights.values[own_kv])
    write = ops.WriteCache(
        qkv, pages, len(heads), scores.rope, query_norm=weights.query_norm, key_norm=weights.key_norm, eps=model.eps,
        normalizes_values=weights.normalizes_values, growth=scores.growth, period=scores.period,
    )  # fmt: skip
    model.record(write)

    slopes, sinks, biases = (
        vector and _of_heads(vector, heads, len(weights.queries))
        for vector in (scores.slopes, scores.sinks, scores.biases)
    )
    attended = model.buffer("attended", len(heads) * size)
    scale = scores.scale or size**-0.5
    dense = ops.Attention(
        attended, qkv, pages, len(heads), scale, cap=scores.cap, slopes=slopes, sinks=sinks,
        bidirectional=scores.bidirectional, reach=scores.reach, biases=biases, whole_images=scores.whole_images,
    )  # fmt: skip
    model.record(ops.SparseAttention(attended, qkv, pages, len(heads), scale, scores.chosen) if pages.sparse else dense)
    if weights.gates:
        gated = model.buffer("gated", attended.width)
        model.record(ops.Gate(gated, attended, model.linear("gate", x, join(weights.gates[own])), "sigmoid"))
        attended = gated
    model.end_block(project_heads(model, attended, weights.output, heads))
    return pages


def _of_heads(vector: Vector, own: range, heads: int) -> Vector:
    each = vector.size // heads
    return vector if len(own) == heads else vector.part(range(own.start * each, own.stop * each))


def project_heads(model: Builder, x: Buffer, output: Projection, heads: range) -> Buffer:
    """Records the output projection of this rank's heads, and returns its partial sum."""
    size = x.width // len(heads)
    weight = model.matrices.join([whole(output)], range(heads.start * size, heads.stop * size))
    return model.linear("delta", x, weight, fp32=True)


def _project_with_row_norms(
    model: Builder, x: Buffer, weights: AttentionWeights, heads: range, kv_heads: range
) -> Buffer:
    """Records QKV with norms that span all heads. Each rank computes every query and key, and keeps its own."""
    assert weights.row_norms
    join, size = model.matrices.join, len(weights.keys[0].rows)
    qkv = model.buffer("qkv", (len(heads) + 2 * len(kv_heads)) * size)
    start = 0
    for pieces, norm, own in zip((weights.queries, weights.keys), weights.row_norms, (heads, kv_heads)):
        normed = model.normalized("normed heads", model.linear("heads", x, join(pieces)), norm)
        model.record(ops.Copy(qkv, normed, len(own) * size, source=own.start * size, start=start))
        start += len(own) * size
    values = model.linear("heads", x, join(weights.values[kv_heads.start : kv_heads.stop]))
    model.record(ops.Copy(qkv, values, values.width, start=start))
    return qkv
