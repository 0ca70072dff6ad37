"""Kimi Delta Attention (KDA) is a gated delta rule in which each channel of a key has its own decay."""

from ...kernels import ops
from ...kernels.ops import Buffer
from ...kernels.storage import State
from ..builder import Builder
from ..checkpoints.matrices import Role, whole
from ..checkpoints.stored import Projection
from ..config import ModelConfig
from .attention import project_heads
from .convolution import convolve, count_taps
from .delta_net import elements_of

RENAMES = {r"self_attn\.(f_[ab]_proj|dt_bias|A_log)\b": r"self_attn.forget_gate.\1"}
_NESTED = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}


def channel_delta_net(model: Builder, x: Buffer, prefix: str, floor: float = 0.0) -> None:
    """Records a KDA block. `floor` is that of `ops.Scan`."""
    nested = model.config.section("linear_attn_config").fields
    config = ModelConfig(
        model.config.model, model.config.fields | {_NESTED[n]: nested[n] for n in nested.keys() & _NESTED}
    )
    count, size = config.count("linear_num_heads"), config.count("linear_head_dim")
    heads, width, matrices = model.shard.at_least_one(count, "linear heads"), count * size, model.matrices
    own = elements_of(heads, config.at_most("linear_head_dim", size, ops.MAX_SCAN_KEY))

    def low_rank(role: str, name: str, kind: Role, fp32: bool = False) -> Buffer:
        narrow = model.linear("low rank", x, model.matrix(f"{name}_a_proj", size, model.width, kind))
        widening = matrices.join([whole(Projection(f"{name}_b_proj", width, size)).part(own)], role=kind)
        return model.linear(role, narrow, widening, fp32=fp32)

    pieces = [whole(Projection(f"{prefix}.{name}_proj", width, model.width)).part(own) for name in "qkv"]
    is_fused = model.has(f"{prefix}.conv1d.weight")
    layers = [f"{prefix}.conv1d"] if is_fused else [f"{prefix}.{name}_conv1d" for name in "qkv"]
    channels = [elements_of(heads, size, part * width) for part in range(3)]
    shape = 3 * width, count_taps(config, "linear_conv_kernel_dim")
    mixed = convolve(
        model, model.project("unmixed", x, pieces), layers, shape, channels, model.activation("hidden_act")
    )

    # Errors in the decay compound over thousands of tokens, so we never quantize its projections.
    controls, forgetting = model.buffer("controls", len(heads) + len(own), fp32=True), f"{prefix}.forget_gate"
    to_strengths = matrices.join([whole(Projection(f"{prefix}.b_proj", count, model.width)).part(heads)], role="small")
    model.record(ops.Copy(controls, model.linear("strengths", x, to_strengths, fp32=True), len(heads)))
    model.record(ops.Copy(controls, low_rank("decays", f"{forgetting}.f", "small", True), len(own), start=len(heads)))
    stored_shape = (1, 1, count, 1) if len(model.shape(f"{forgetting}.A_log") or ()) == 4 else count
    rates = matrices.exponentials(f"{forgetting}.A_log", stored_shape).part(heads)
    biases = matrices.vector(f"{forgetting}.dt_bias", width).part(own)
    scanned, state = model.buffer("recalled", len(own), fp32=True), State((len(heads), size, size))
    model.record(ops.Scan(scanned, mixed, controls, state, len(heads), rates, biases, "channel_delta", floor=floor))

    gated, norm = model.buffer("gated", len(own)), matrices.vector(f"{prefix}.o_norm.weight", size)
    model.record(ops.Gate(gated, scanned, low_rank("gate", f"{prefix}.g", "layer"), "sigmoid", norm, size, model.eps))
    model.end_block(project_heads(model, gated, Projection(f"{prefix}.o_proj", model.width, width), heads))
