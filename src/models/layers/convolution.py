"""This module records a short causal depthwise convolution, as part of a block or as a whole block."""

import torch

from ...kernels import ops
from ...kernels.ops import Activation, Buffer
from ...kernels.storage import State
from ...kernels.weights import Vector
from ..builder import Builder
from ..checkpoints.matrices import whole
from ..checkpoints.stored import Projection
from ..config import ModelConfig


def count_taps(config: ModelConfig, field: str) -> int:
    if not 2 <= config.count(field) <= ops.MAX_TAPS:
        raise config.unimplemented(field, f"from 2 to {ops.MAX_TAPS}")
    return config.count(field)


def convolve(
    model: Builder,
    x: Buffer,
    layers: list[str],
    shape: tuple[int, int],
    own: list[range],
    activation: Activation,
    bias: bool = False,
    dilation: int = 1,
) -> Buffer:
    """Records the convolution. The stored `layers` have equal parts of `shape`, which is (channels, kernel size).

    `own` lists the channels in `x`. A dilated kernel becomes a longer one with zeros in it.
    """
    channels, taps = shape[0], (shape[1] - 1) * dilation + 1

    def picked(name: str, rest: tuple[int, ...], length: int) -> Vector:
        parts = [model.matrices.vector(f"{layer}.{name}", (channels // len(layers), *rest)) for layer in layers]

        def read() -> torch.Tensor:
            by_channel, spread = (
                torch.cat([part.read() for part in parts]).view(channels, -1),
                torch.zeros(length, x.width),
            )
            spread[::dilation] = torch.cat([by_channel[run.start : run.stop] for run in own]).T
            return spread.flatten()

        return Vector(length * x.width, read)

    weight, biases = picked("weight", (1, shape[1]), taps), picked("bias", (), 1) if bias else None
    out = model.buffer("mixed", x.width, fp32=True)
    model.record(ops.Convolve(out, x, State((taps - 1, x.width)), weight, activation, biases))
    return out


def gated_convolution(model: Builder, x: Buffer, prefix: str) -> None:
    """Records LFM2's convolution block, which has one gate before the convolution and one after it."""
    taps, bias = count_taps(model.config, "conv_L_cache"), bool(model.config.get("conv_bias"))
    join, width = model.matrices.join, model.width
    own = model.shard.of(width)
    inputs = whole(Projection(f"{prefix}.in_proj", 3 * width, width, bias))
    before, after, values = (rows.part(own) for rows in inputs.runs(width))
    gated_input = join([before, values])
    gated_input.gated = True
    mixed = convolve(
        model, model.linear("unmixed", x, gated_input), [f"{prefix}.conv"], (width, taps), [own], "none", bias
    )
    gated = model.buffer("gated", len(own))
    model.record(ops.Gate(gated, mixed, model.linear("gate", x, join([after]))))
    output = join([whole(Projection(f"{prefix}.out_proj", width, width, bias))], own)
    model.end_block(model.linear("delta", gated, output, fp32=True))
