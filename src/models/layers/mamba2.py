"""Mamba-2 replaces attention with a short convolution followed by a selective scan."""

import math
from typing import NamedTuple

from ...kernels import ops
from ...kernels.ops import Activation, Buffer
from ...kernels.storage import State
from ..builder import Builder
from ..checkpoints.matrices import whole
from ..checkpoints.stored import Projection
from .attention import project_heads
from .convolution import convolve
from .delta_net import decay_rule, elements_of


class Mamba2(NamedTuple):
    heads: int
    head_size: int
    groups: int  # a group's heads share a query (C) and a key (B), and are normalized together
    key_size: int
    taps: int
    activation: Activation
    convolution_bias: bool
    bias: bool


def mamba2(model: Builder, x: Buffer, prefix: str, layer: Mamba2) -> None:
    """Records a Mamba-2 block. Ranks divide the groups, unless there are too few, when each rank computes them all."""
    config, join = model.config, model.matrices.join
    config.expect("time_step_limit", [0, math.inf], [0, {"__float__": "Infinity"}])
    if layer.heads % layer.groups:
        raise config.error("n_groups", f"it must divide the {layer.heads} Mamba heads")
    divided = layer.groups >= model.shard.ranks
    groups = model.shard.of(layer.groups) if divided else range(layer.groups)
    heads = elements_of(groups, layer.heads // layer.groups)
    inner, keys = layer.heads * layer.head_size, layer.groups * layer.key_size
    inputs = Projection(f"{prefix}.in_proj", 2 * inner + 2 * keys + layer.heads, model.width, layer.bias)
    gates, mixed_rows, steps = whole(inputs).split(inner, inner + 2 * keys, layer.heads)

    # The checkpoint's order is values, keys, queries (x, B, C). `ops.Scan` takes the reverse.
    own = elements_of(heads, layer.head_size)
    channels = [elements_of(groups, layer.key_size, inner + keys), elements_of(groups, layer.key_size, inner), own]
    projected = model.linear("unmixed", x, join([mixed_rows.part(run) for run in channels]))
    shape = (len(mixed_rows.rows), layer.taps)
    mixed = convolve(model, projected, [f"{prefix}.conv1d"], shape, channels, layer.activation, layer.convolution_bias)

    # Errors in the decay compound over thousands of tokens, so we never quantize its projection.
    controls = model.linear("controls", x, join([steps.part(heads)] * 2, role="small"), fp32=True)
    scanned = model.buffer("recalled", len(own), fp32=True)
    state = State((len(heads), config.at_most("ssm_state_size", layer.key_size, ops.MAX_SCAN_KEY), layer.head_size))
    rates, biases = decay_rule(model, prefix, layer.heads, heads)
    skips = model.matrices.vector(f"{prefix}.D", layer.heads).part(heads)
    model.record(ops.Scan(scanned, mixed, controls, state, len(groups), rates, biases, "mamba2", skips))

    opened, normed = model.buffer("opened", len(own), fp32=True), model.buffer("gated", len(own))
    model.record(ops.Gate(opened, scanned, model.linear("gate", x, join([gates.part(own)])), "silu"))
    norm = model.norm_weight(f"{prefix}.norm", inner).part(own)
    model.record(ops.Gate(normed, opened, None, norm=norm, group=inner // layer.groups, eps=model.eps))
    output = project_heads(model, normed, Projection(f"{prefix}.out_proj", model.width, inner, layer.bias), heads)
    model.end_whole_block(model.summed(output) if divided else output)
