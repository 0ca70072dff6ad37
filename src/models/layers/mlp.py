"""This module records the feed-forward (MLP) block."""

from typing import NamedTuple

from ...kernels import ops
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


def _own_columns(model: Builder, weights: MlpWeights) -> range:
    hidden = weights.down.layer.columns
    # Shard at the boundaries of quantization groups, if the layer is wide enough.
    return model.shard.of(hidden, next((n for n in (128, 32) if hidden >= 2 * n * model.shard.ranks), 1))


def mlp_matrices(model: Builder, weights: MlpWeights, role: Role = "layer") -> tuple[Matrix, Matrix]:
    own = _own_columns(model, weights)
    up = model.matrices.join([piece.part(own) for piece in weights.up], role=role)
    up.gated = len(weights.up) == 2
    return up, model.matrices.join([weights.down], own, role)


def feed_forward(model: Builder, x: Buffer, weights: MlpWeights, activation: Activation, cap: float = 0.0) -> Buffer:
    """Records an MLP, and returns this rank's partial output."""
    if cap or len(model.matrices.group_by_format(weights.up)) == 1:  # only a matmul can clamp
        up, down = mlp_matrices(model, weights)
        hidden = model.buffer("hidden", up.outputs)
        model.record(ops.Linear(hidden, x, up, activation, cap))
    else:  # one matrix has one format, so joining the gate and up projections would widen both
        own, join = _own_columns(model, weights), model.matrices.join
        gates, values = (
            model.linear(role, x, join([piece.part(own)])) for role, piece in zip(("gates", "values"), weights.up)
        )
        hidden, down = model.buffer("hidden", len(own)), join([weights.down], own)
        model.record(ops.Gate(hidden, values, gates, activation))
    return model.linear("delta", hidden, down, fp32=True)


def mlp(model: Builder, x: Buffer, weights: MlpWeights, activation: Activation, cap: float = 0.0) -> None:
    model.end_block(feed_forward(model, x, weights, activation, cap))
