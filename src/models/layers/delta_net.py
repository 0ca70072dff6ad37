"""Gated DeltaNet replaces attention with a short convolution followed by the gated delta rule."""

from typing import NamedTuple

from ...kernels import ops
from ...kernels.ops import Activation, Buffer
from ...kernels.storage import State
from ...kernels.weights import Vector
from ..builder import Builder
from ..checkpoints.matrices import Piece
from ..checkpoints.stored import Projection
from ..config import ModelConfig
from .attention import project_heads
from .convolution import convolve, count_taps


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
        key_size = config.at_most("linear_key_head_dim", config.count("linear_key_head_dim"), ops.MAX_SCAN_KEY)
        value_size = config.count("linear_value_head_dim")
        return cls(key_heads, heads, key_size, value_size, count_taps(config, "linear_conv_kernel_dim"))

    @property
    def group(self) -> int:
        """The number of value heads that share a query and a key."""
        return self.heads // self.key_heads


class KeyHead(NamedTuple):
    """These are the input projections' rows for one key head and its group of value heads."""

    query: Piece
    key: Piece
    values: Piece
    gates: Piece  # the output gates
    strengths: Piece
    decays: Piece


def delta_net(
    model: Builder, x: Buffer, prefix: str, sizes: DeltaNetSizes, key_heads: list[KeyHead], gate: Activation = "silu"
) -> None:
    matrices = model.matrices
    own = model.shard.at_least_one(sizes.key_heads, "linear key heads")
    heads = elements_of(own, sizes.group)
    queries, keys, values, gates, strengths, decays = map(list, zip(*key_heads[own.start : own.stop]))

    projected = model.linear("unmixed", x, matrices.join(queries + keys + values))
    key_width, value_width = sizes.key_heads * sizes.key_size, sizes.heads * sizes.value_size
    own_keys = elements_of(own, sizes.key_size)
    channels = [
        own_keys,
        elements_of(own, sizes.key_size, key_width),
        elements_of(heads, sizes.value_size, 2 * key_width),
    ]
    shape = (2 * key_width + value_width, sizes.taps)
    mixed = convolve(model, projected, [f"{prefix}.conv1d"], shape, channels, model.activation("hidden_act"))

    # Errors in the decay compound over thousands of tokens, so we never quantize its projection.
    controls = model.linear("controls", x, matrices.join(strengths + decays, role="small"), fp32=True)
    scanned = model.buffer("recalled", len(heads) * sizes.value_size, fp32=True)
    state = State((len(heads), sizes.key_size, sizes.value_size))
    model.record(ops.Scan(scanned, mixed, controls, state, len(own), *decay_rule(model, prefix, sizes.heads, heads)))

    gated = model.buffer("gated", scanned.width)
    norm = matrices.vector(f"{prefix}.norm.weight", sizes.value_size)
    gate_logits = model.linear("gate", x, matrices.join(gates))
    model.record(ops.Gate(gated, scanned, gate_logits, gate, norm, sizes.value_size, model.eps))
    model.end_block(project_heads(model, gated, Projection(f"{prefix}.out_proj", model.width, value_width), heads))


def elements_of(units: range, size: int, start: int = 0) -> range:
    """Converts a range of heads or groups, each of `size` elements, to the range of their elements."""
    return range(start + units.start * size, start + units.stop * size)


def decay_rule(model: Builder, prefix: str, count: int, heads: range) -> tuple[Vector, Vector]:
    """Returns the decay rates and step biases of `ops.Scan` for this rank's `heads`, out of `count` in all."""
    rates = model.matrices.exponentials(f"{prefix}.A_log", count)
    return rates.part(heads), model.matrices.vector(f"{prefix}.dt_bias", count).part(heads)
