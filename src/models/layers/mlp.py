"""Feed-forward blocks: one MLP, or a mixture of experts."""

from collections.abc import Callable
from typing import NamedTuple

from ...kernels import ops
from ...kernels.ops import Activation, Buffer
from ...kernels.weights import Matrix
from ..builder import Builder
from ..checkpoints.formats import Projection
from ..checkpoints.matrices import Piece, whole

USUAL_NAMES = ("gate_proj", "up_proj", "down_proj")


class MlpWeights(NamedTuple):
    up: list[Piece]  # one layer, or a gate and a value
    down: Piece


class SharedExpert(NamedTuple):
    """An MLP that every token takes beside its experts, as far as the sigmoid of `gate` opens."""

    weights: MlpWeights
    gate: Projection


def mlp_weights(
    model: Builder,
    at: str,
    size_field: str = "intermediate_size",
    bias: bool = False,
    names: tuple[str, str, str] = USUAL_NAMES,
) -> MlpWeights:
    size = model.config.count(size_field)
    gate, value, down = (f"{at}.{name}" for name in names)
    up = [whole(Projection(name, size, model.width, bias)) for name in (gate, value)]
    return MlpWeights(up, whole(Projection(down, model.width, size, bias)))


class ExpertWeights(NamedTuple):
    experts: int
    of: Callable[[int], MlpWeights]


def expert_weights(
    model: Builder, at: str, size_field: str, names: tuple[str, str, str] = USUAL_NAMES
) -> ExpertWeights:
    """Checkpoints have layers for each expert, or two tensors that stack them all."""
    count, size = model.config.count("num_local_experts"), model.config.count(size_field)
    if not model.has(f"{at}.gate_up_proj"):
        return ExpertWeights(count, lambda expert: mlp_weights(model, f"{at}.{expert}", size_field, names=names))
    up = whole(Projection(f"{at}.gate_up_proj", count * 2 * size, model.width, stacked=count)).runs(2 * size)
    down = whole(Projection(f"{at}.down_proj", count * model.width, size, stacked=count)).runs(model.width)
    return ExpertWeights(count, lambda expert: MlpWeights(up[expert].runs(size), down[expert]))


def _matrices(model: Builder, weights: MlpWeights) -> tuple[Matrix, Matrix]:
    hidden = weights.down.layer.columns
    # Cut between quantization groups where the layer is wide enough.
    own = model.shard.of(hidden, next((n for n in (128, 32) if hidden >= 2 * n * model.shard.ranks), 1))
    up = model.matrices.join([piece.part(own) for piece in weights.up])
    up.gated = len(weights.up) == 2
    return up, model.matrices.join([weights.down], own)


def _feed_forward(model: Builder, role: str, x: Buffer, weights: MlpWeights, activation: Activation) -> Buffer:
    up, down = _matrices(model, weights)
    return model.linear(role, model.linear("hidden", x, up, activation), down, wide=True)


def mlp(model: Builder, x: Buffer, weights: MlpWeights, activation: Activation) -> None:
    model.end_block(_feed_forward(model, "delta", x, weights, activation))


def mixture(
    model: Builder,
    x: Buffer,
    router: str,
    weights: ExpertWeights,
    normalize: bool,
    shared: SharedExpert | None = None,
) -> None:
    top_k = model.config.count("num_experts_per_tok")
    if top_k > weights.experts:
        raise model.config.error("num_experts_per_tok", f"there are only {weights.experts} experts")
    activation = model.activation("hidden_act")
    scorer = model.matrices.join([whole(Projection(router, weights.experts, model.width))], role="small")
    chosen, shares = model.buffer("chosen", top_k, indices=True), model.buffer("shares", top_k, wide=True)
    model.record(ops.Route(chosen, shares, model.linear("scores", x, scorer, wide=True), normalize))
    out = model.buffer("delta", model.width, wide=True)
    if model.has_weights:
        pairs = [_matrices(model, weights.of(expert)) for expert in range(weights.experts)]
    else:  # only their sizes matter, and a plan should not take longer for more experts
        pairs = [_matrices(model, weights.of(0))] * weights.experts
    up, down = map(list, zip(*pairs))
    model.record(ops.Experts(out, x, chosen, shares, up, down, activation))
    if shared:
        gate = model.linear("shared gate", x, model.matrices.join([whole(shared.gate)], role="small"), wide=True)
        result = _feed_forward(model, "shared", x, shared.weights, activation)
        model.record(ops.Gate(out, result, gate, "sigmoid", add=True))
    model.end_block(out)
