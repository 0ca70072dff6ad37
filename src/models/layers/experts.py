"""This module records mixture-of-experts (MoE) layers: the router, the routed experts and the shared expert."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from ...kernels import ops
from ...kernels.ops import Activation, Buffer
from ...kernels.weights import Vector
from ..builder import Builder
from ..checkpoints.matrices import whole
from ..checkpoints.stored import Projection
from .mlp import NUMBERED_NAMES, USUAL_NAMES, MlpWeights, feed_forward, mlp_matrices, mlp_weights

ExpertWeights: TypeAlias = Callable[[int], MlpWeights]
_WEIGHTS = ("weight", "weight_packed", "qweight")


def route(model: Builder, x: Buffer, router: str, router_bias: bool = False, **rule: Any) -> ops.Route:
    """Records the router's matmul and top-k selection. `rule` supplies the remaining fields of `ops.Route`."""
    config = model.config
    count, top_k = config.count("num_local_experts"), config.count("num_experts_per_tok")
    scorer = model.matrices.join([whole(Projection(router, count, model.width, router_bias))], role="small")
    chosen, shares = model.buffer("chosen", top_k, indices=True), model.buffer("shares", top_k, fp32=True)
    op = ops.Route(chosen, shares, model.linear("scores", x, scorer, fp32=True), **rule)
    if count % op.groups or count // op.groups < op.group_leaders or op.top_groups > op.groups:
        raise config.error("n_group", f"the {count} experts don't make such groups, of which {op.top_groups} are open")
    if top_k > (available := count // op.groups * op.top_groups):
        raise config.error("num_experts_per_tok", f"there are only {available} experts to choose from")
    model.record(op)
    return op


def routed_scales(model: Builder) -> Vector:
    return Vector.full(model.config.count("num_local_experts"), model.config.number("routed_scaling_factor"))


def sigmoid_route(model: Builder, x: Buffer, router: str) -> ops.Route:
    """Records DeepSeek V3's router, which later models share: sigmoid scores, a correction bias and expert groups."""
    config = model.config
    config.expect("scoring_func", "sigmoid")
    config.expect("topk_method", "noaux_tc")
    groups = config.count("n_group", 1)
    return route(
        model,
        x,
        router,
        normalize=bool(config.get("norm_topk_prob")),
        scoring="sigmoid",
        bias=model.matrices.vector(f"{router}.e_score_correction_bias", config.count("num_local_experts")),
        scales=routed_scales(model),
        eps=1e-20,
        groups=groups,
        top_groups=config.count("topk_group", 1),
        group_leaders=min(2, groups),
    )


def stacked_experts(model: Builder, up: Projection, down: Projection, interleaved: bool = False) -> ExpertWeights:
    """Reads experts from two tensors that stack them all. `interleaved` means that gate and up rows are interleaved."""
    count = model.config.count("num_local_experts")

    def weights(expert: int) -> MlpWeights:
        own_up, own_down = (whole(replace(layer, stack=count, index=expert)) for layer in (up, down))
        return MlpWeights(own_up.deinterleaved() if interleaved else own_up.runs(down.columns), own_down)

    return weights


def expert_weights(
    model: Builder, prefix: str, size: int, names: tuple[str, ...] = USUAL_NAMES, width: int = 0
) -> ExpertWeights:
    """Finds the experts' weights: separate layers for each expert, or two stacked tensors, transposed or not."""
    width, halves = width or model.width, len(names) - 1
    up = f"{prefix}.gate_up_proj" if halves == 2 else f"{prefix}.up_proj"
    down = f"{prefix}.down_proj"
    if not model.has(up):
        return lambda expert: mlp_weights(model, f"{prefix}.{expert}", size, names=names, width=width)
    count = model.config.count("num_local_experts")
    transposed = (model.shape(up), model.shape(down)) == ((count, width, halves * size), (count, size, width))
    layers = (
        Projection(up, halves * size, width, transposed=transposed),
        Projection(down, width, size, transposed=transposed),
    )
    return stacked_experts(model, *layers)


def spelled_names(model: Builder, prefix: str, published: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the names of an expert's layers, which some tools save in the other spelling."""
    other = NUMBERED_NAMES if published == USUAL_NAMES else USUAL_NAMES
    return other if any(model.has(f"{prefix}.0.{other[0]}.{each}") for each in _WEIGHTS) else published


def experts(
    model: Builder, x: Buffer, choice: ops.Route, weights: ExpertWeights, activation: Activation, cap: float = 0.0
) -> Buffer:
    """Records the routed experts, and returns this rank's partial sum of their outputs."""
    pairs = model.each(range(choice.scores.width), lambda expert: mlp_matrices(model, weights(expert)))
    if len({(up.encoding, down.encoding) for up, down in pairs}) > 1:  # the kernels need one format for all experts
        pairs = [mlp_matrices(model, weights(expert), "widened") for expert in range(len(pairs))]
    up, down = map(list, zip(*pairs))
    out = model.buffer("experts", x.width, fp32=True)
    model.record(ops.Experts(out, x, choice.chosen, choice.shares, up, down, activation, cap))
    return out


def add_shared_expert(
    model: Builder,
    out: Buffer,
    x: Buffer,
    weights: MlpWeights,
    activation: Activation,
    gate: str = "",
    cap: float = 0.0,
) -> None:
    """Adds the shared expert's output to `out`, multiplied by the sigmoid of the layer `gate` if one is named."""
    gate_logits = None
    if gate:
        gate_weight = model.matrices.join([whole(Projection(gate, 1, model.width))], role="small")
        gate_logits = model.linear("shared gate", x, gate_weight, fp32=True)
    model.record(ops.Gate(out, feed_forward(model, x, weights, activation, cap), gate_logits, "sigmoid", add=True))
