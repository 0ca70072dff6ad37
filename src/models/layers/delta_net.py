"""Gated DeltaNet: a short convolution, then the gated delta rule, in place of attention."""

from typing import NamedTuple

import torch

from ...errors import InvalidConfig
from ...kernels import ops
from ...kernels.ops import Buffer
from ...kernels.storage import State
from ...kernels.weights import Vector
from ..builder import Builder
from ..checkpoints.formats import Projection
from ..checkpoints.matrices import Piece, whole
from ..config import ModelConfig


class DeltaNetSizes(NamedTuple):
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int

    @classmethod
    def of(cls, config: ModelConfig) -> "DeltaNetSizes":
        key_heads, heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
        if heads % key_heads:
            raise config.error("linear_num_key_heads", f"it must divide the {heads} value heads")
        if config.count("linear_key_head_dim") > ops.MAX_HEAD:
            raise config.error("linear_key_head_dim", f"headrace implements heads of up to {ops.MAX_HEAD}")
        if not 2 <= config.count("linear_conv_kernel_dim") <= ops.MAX_TAPS:
            raise config.error("linear_conv_kernel_dim", f"headrace implements from 2 to {ops.MAX_TAPS}")
        sizes = map(config.count, ("linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"))
        return cls(key_heads, heads, *sizes)

    @property
    def group(self) -> int:
        """How many heads share a query and a key."""
        return self.heads // self.key_heads


class KeyHead(NamedTuple):
    """The rows that one key head and its group of heads have in the input projections."""

    query: Piece
    key: Piece
    values: Piece
    gates: Piece  # of the output
    strengths: Piece
    decays: Piece


def delta_net(model: Builder, x: Buffer, at: str, sizes: DeltaNetSizes, key_heads: list[KeyHead]) -> None:
    if sizes.key_heads < model.shard.ranks:
        raise InvalidConfig(
            f"tensor_parallel={model.shard.ranks} is more than the model's {sizes.key_heads} linear key heads."
        )
    matrices = model.matrices
    own = model.shard.of(sizes.key_heads)
    heads = range(own.start * sizes.group, own.stop * sizes.group)
    queries, keys, values, gates, strengths, decays = map(list, zip(*key_heads[own.start : own.stop]))

    projected = model.linear("unmixed", x, matrices.join(queries + keys + values))
    mixed = model.buffer("mixed", projected.width, wide=True)
    history = State((sizes.taps - 1, projected.width))
    model.record(ops.Convolve(mixed, projected, history, _taps(model, at, sizes, own), model.activation("hidden_act")))

    # A decay compounds over thousands of tokens, so its projection is never quantized by us.
    controls = model.linear("controls", x, matrices.join(strengths + decays, role="small"), wide=True)
    log_rates, biases = (matrices.vector(f"{at}.{name}", sizes.heads) for name in ("A_log", "dt_bias"))
    own_rates = Vector(len(heads), lambda: log_rates.read()[heads.start : heads.stop].exp())
    own_biases = Vector(len(heads), lambda: biases.read()[heads.start : heads.stop])
    recalled = model.buffer("recalled", len(heads) * sizes.value_size, wide=True)
    memory = State((len(heads), sizes.key_size, sizes.value_size))
    model.record(ops.DeltaRule(recalled, mixed, controls, memory, len(own), own_rates, own_biases))

    gated = model.buffer("gated", recalled.width)
    norm = matrices.vector(f"{at}.norm.weight", sizes.value_size)
    model.record(ops.Gate(gated, recalled, model.linear("gate", x, matrices.join(gates)), "silu", norm, model.eps))
    output = whole(Projection(f"{at}.out_proj", model.width, sizes.heads * sizes.value_size))
    columns = range(heads.start * sizes.value_size, heads.stop * sizes.value_size)
    model.end_block(model.linear("delta", gated, matrices.join([output], columns), wide=True))


def _taps(model: Builder, at: str, sizes: DeltaNetSizes, own: range) -> Vector:
    """The stored channels are every query, then every key, then every value."""
    widths = (sizes.key_size, sizes.key_size, sizes.group * sizes.value_size)
    stored = model.matrices.vector(f"{at}.conv1d.weight", (sizes.key_heads * sum(widths), 1, sizes.taps))

    def read() -> torch.Tensor:
        parts = stored.read().view(-1, sizes.taps).split_with_sizes([sizes.key_heads * width for width in widths])
        return torch.cat([part[own.start * n : own.stop * n] for part, n in zip(parts, widths)]).T.flatten()

    return Vector(len(own) * sum(widths) * sizes.taps, read)
