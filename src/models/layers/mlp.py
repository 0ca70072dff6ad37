"""This module records the feed-forward (MLP) block."""

from typing import NamedTuple

from ...kernels.ops import Activation, Buffer
from ...kernels.weights import Matrix
from ..builder import Builder
from ..checkpoints.matrices import Piece, Role, whole
from ..checkpoints.stored import Projection

USUAL_NAMES = ("gate_proj", "up_proj", "down_proj")
NUMBERED_NAMES = ("w1", "w3", "w2")
UNGATED_NAMES = ("up_proj", "down_proj")


class MlpWeights(NamedTuple):
    up: list[Piece]  # the up projection, preceded by the gate projection if there is one
    down: Piece


def mlp_weights(
    model: Builder, prefix: str, size: int, bias: bool = False, names: tuple[str, ...] = USUAL_NAMES, width: int = 0
) -> MlpWeights:
    width = width or model.width
    up = [whole(Projection(f"{prefix}.{name}", size, width, bias)) for name in names[:-1]]
    return MlpWeights(up, whole(Projection(f"{prefix}.{names[-1]}", width, size, bias)))


def fused_mlp_weights(model: Builder, up: str, down: str, size: int, bias: bool = False) -> MlpWeights:
    """Returns the weights of an MLP whose gate and up projections are stored as one layer."""
    halves = whole(Projection(up, 2 * size, model.width, bias)).runs(size)
    return MlpWeights(halves, whole(Projection(down, model.width, size, bias)))


def mlp_matrices(model: Builder, weights: MlpWeights, role: Role = "layer") -> tuple[Matrix, Matrix]:
    hidden = weights.down.layer.columns
    # Shard at the boundaries of quantization groups, if the layer is wide enough.
    own = model.shard.of(hidden, next((n for n in (128, 32) if hidden >= 2 * n * model.shard.ranks), 1))
    up = model.matrices.join([piece.part(own) for piece in weights.up], role=role)
    up.gated = len(weights.up) == 2
    return up, model.matrices.join([weights.down], own, role)


def feed_forward(model: Builder, x: Buffer, weights: MlpWeights, activation: Activation) -> Buffer:
    """Records an MLP, and returns this rank's partial output."""
    up, down = mlp_matrices(model, weights)
    return model.linear("delta", model.linear("hidden", x, up, activation), down, fp32=True)


def mlp(model: Builder, x: Buffer, weights: MlpWeights, activation: Activation) -> None:
    model.end_block(feed_forward(model, x, weights, activation))
