"""Attention over paged keys and values."""

from typing import NamedTuple

from torch import Tensor

from ...kernels import ops
from ...kernels.ops import Buffer
from ...kernels.storage import Pages
from ...kernels.weights import Vector
from ..builder import Builder
from ..checkpoints.formats import Projection
from ..checkpoints.matrices import Piece, whole
from ..config import ModelConfig
from .positions import rotary_frequencies, rotary_settings


class AttentionWeights(NamedTuple):
    """Each list has a piece for each head. `gates`, if there are any, open each head's output through a sigmoid."""

    queries: list[Piece]
    keys: list[Piece]
    values: list[Piece]
    output: Projection
    gates: list[Piece] | None = None
    norms: tuple[str, str] | None = None  # of a head's query and key


def attention_weights(
    model: Builder, at: str, bias: bool = False, output_bias: bool = False, fused: str = "", head_norms: bool = False
) -> AttentionWeights:
    """Under the usual names: queries, keys and values apart, or as the one layer `fused`."""
    sizes = [heads * model.head_size for heads in (model.heads, model.kv_heads, model.kv_heads)]
    if fused:
        layers = whole(Projection(f"{at}.{fused}", sum(sizes), model.width, bias)).split(*sizes)
    else:
        layers = [whole(Projection(f"{at}.{name}_proj", size, model.width, bias)) for name, size in zip("qkv", sizes)]
    queries, keys, values = (layer.runs(model.head_size) for layer in layers)
    output = Projection(f"{at}.o_proj", model.width, sizes[0], output_bias)
    return AttentionWeights(
        queries, keys, values, output, norms=(f"{at}.q_norm", f"{at}.k_norm") if head_norms else None
    )


def rotary(model: Builder, settings: ModelConfig) -> Buffer:
    frequencies, scale = rotary_frequencies(settings, model.head_size, model.context)
    angles = Buffer(2 * len(frequencies), wide=True)
    model.record(ops.Angles(angles, Vector(len(frequencies), lambda: frequencies), scale))
    return angles


def full_rotary(model: Builder) -> Buffer:
    settings = rotary_settings(model.config)
    settings.expect("partial_rotary_factor", 1)
    return rotary(model, settings)


def attention(
    model: Builder,
    x: Buffer,
    weights: AttentionWeights,
    angles: Buffer | None = None,
    window: int = 0,
    scale: float | None = None,
    cap: float = 0.0,
    slopes: Tensor | None = None,
) -> None:
    join = model.matrices.join
    heads, kv_heads = model.shard.heads(len(weights.queries), len(weights.keys))
    own, own_kv = slice(heads.start, heads.stop), slice(kv_heads.start, kv_heads.stop)
    key_size, value_size = len(weights.keys[0].rows), len(weights.values[0].rows)
    pages = Pages(len(kv_heads), key_size, value_size, window)

    qkv = model.linear("qkv", x, join(weights.queries[own] + weights.keys[own_kv] + weights.values[own_kv]))
    norms = [model.matrices.vector(f"{name}.weight", key_size, model.norm_offset) for name in weights.norms or ()]
    query_norm, key_norm = norms or (None, None)
    model.record(ops.WriteCache(qkv, pages, len(heads), angles, query_norm, key_norm, model.eps))
    own_slopes = None if slopes is None else Vector(len(heads), lambda: slopes[own])
    attended = model.buffer("attended", len(heads) * value_size)
    model.record(ops.Attention(attended, qkv, pages, len(heads), scale or key_size**-0.5, cap, own_slopes))
    if weights.gates:
        gated = model.buffer("gated", attended.width)
        model.record(ops.Gate(gated, attended, model.linear("gate", x, join(weights.gates[own])), "sigmoid"))
        attended = gated
    output = join([whole(weights.output)], range(heads.start * value_size, heads.stop * value_size))
    model.end_block(model.linear("delta", attended, output, wide=True))
