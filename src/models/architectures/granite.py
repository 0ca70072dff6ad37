"""Granite is Llama with four scalar multipliers. Granite 4 has Mamba-2 in most layers, and may have experts."""

from ...kernels.ops import Buffer
from ..builder import Block, Builder
from ..checkpoints.stored import Projection
from ..layers.attention import ScoreOptions
from ..layers.convolution import count_taps
from ..layers.experts import add_shared_expert, expert_weights, experts, route, stacked_experts
from ..layers.mamba2 import Mamba2, mamba2
from ..layers.mlp import fused_mlp_weights, mlp
from ..layers.positions import full_rope
from . import llama
from .family import Family, defaults

_MAMBA, _ATTENTION = ("mamba", "linear_attention"), ("attention", "full_attention")


def _attention(model: Builder, uses_rope: bool) -> Block:
    scores = ScoreOptions(full_rope(model) if uses_rope else None, scale=model.config.number("attention_multiplier"))
    return llama.plain_attention(model, lambda layer: scores)


def _decoder(model: Builder, attend: Block, mlp_block: Block) -> None:
    config = model.config
    model.delta_scale = config.number("residual_multiplier")
    model.embed("model.embed_tokens", config.number("embedding_multiplier"))
    llama.decoder(model, attend, mlp_block)
    model.head("model.norm", scale=1 / config.number("logits_scaling"))


def _mamba_layer(model: Builder) -> Mamba2:
    config = model.config
    heads, groups, key_size = map(config.count, ("mamba_n_heads", "mamba_n_groups", "mamba_d_state"))
    head_size = config.count("mamba_expand") * model.width // heads
    config.expect("mamba_d_head", "auto", head_size)
    biases = bool(config.get("mamba_conv_bias")), bool(config.get("mamba_proj_bias"))
    taps, activation = count_taps(config, "mamba_d_conv"), model.activation("hidden_act")
    return Mamba2(heads, head_size, groups, key_size, taps, activation, *biases)


def _experts(model: Builder, x: Buffer, prefix: str) -> Buffer:
    """Records the routed experts, whose tensors may have the published names or transformers' internal ones."""
    if model.has(f"{prefix}.router.weight"):
        router, weights = f"{prefix}.router", expert_weights(model, f"{prefix}.experts", model.mlp_size)
    else:
        up = Projection(f"{prefix}.input_linear.weight", 2 * model.mlp_size, model.width)
        down = Projection(f"{prefix}.output_linear.weight", model.width, model.mlp_size)
        router, weights = f"{prefix}.router.layer", stacked_experts(model, up, down)
    return experts(model, x, route(model, x, router, normalize=True), weights, model.activation("hidden_act"))


def record_hybrid(model: Builder) -> None:
    config, activation = model.config, model.activation("hidden_act")
    kinds = config.by_layer("layer_types", model.layers, lambda layer: "mamba", *_MAMBA, *_ATTENTION)
    attention = _attention(model, uses_rope=config.get("position_embedding_type") == "rope")

    def attend(x: Buffer, layer: int, prefix: str) -> None:
        if kinds[layer] in _MAMBA:
            mamba2(model, x, f"model.layers.{layer}.mamba", _mamba_layer(model))
        else:
            attention(x, layer, prefix)

    def mlp_block(x: Buffer, layer: int, prefix: str) -> None:
        names = f"{prefix}.shared_mlp.input_linear", f"{prefix}.shared_mlp.output_linear"
        shared = fused_mlp_weights(model, *names, config.count("shared_intermediate_size"))
        if config.count("num_local_experts", 0):
            out = _experts(model, x, f"{prefix}.block_sparse_moe")
            add_shared_expert(model, out, x, shared, activation)
            model.end_block(out)
        else:
            mlp(model, x, shared, activation)

    _decoder(model, attend, mlp_block)


_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")
_DENSE = defaults(32000, 4096, 11008, 32, 32, context=2048) | dict.fromkeys(_MULTIPLIERS, 1.0)
GRANITE = Family(lambda model: _decoder(model, _attention(model, uses_rope=True), llama.gated_mlp(model)), _DENSE)
GRANITE_HYBRID = Family(
    record_hybrid,
    _DENSE
    | {"num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024, "mamba_conv_bias": True}
    | {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2},
)
