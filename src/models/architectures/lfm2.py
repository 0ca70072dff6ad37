"""LFM2, dense or MoE, has a gated short convolution in most layers and attention in the others."""

from functools import partial

from ...kernels.ops import Buffer
from ...sizes import round_up
from ..builder import Builder
from ..checkpoints.stored import Projection
from ..layers.attention import AttentionWeights, ScoreOptions, attention, attention_weights, with_head_norms
from ..layers.convolution import gated_convolution
from ..layers.experts import expert_weights, experts, route, routed_scales
from ..layers.mlp import NUMBERED_NAMES, mlp, mlp_weights
from ..layers.positions import full_rope
from .family import Family, defaults, layer_types


def _attention_weights(model: Builder, prefix: str) -> AttentionWeights:
    weights = with_head_norms(model, attention_weights(model, prefix), f"{prefix}.q_layernorm", f"{prefix}.k_layernorm")
    return weights._replace(output=Projection(f"{prefix}.out_proj", model.width, model.heads * model.head_size))


def _adjusted_mlp_size(model: Builder) -> int:
    config = model.config
    size = config.count("block_ff_dim", model.mlp_size)
    if not config.get("block_auto_adjust_ff_dim"):
        return size
    size = int(2 * size / 3)
    if config.get("block_ffn_dim_multiplier") is None:
        return size
    return round_up(int(config.number("block_ffn_dim_multiplier") * size), config.count("block_multiple_of"))


def _experts(model: Builder, x: Buffer, prefix: str) -> None:
    config = model.config
    bias = None
    if config.get("use_expert_bias"):
        bias = model.matrices.vector(f"{prefix}.expert_bias", config.count("num_local_experts"))
    normalize, scales = bool(config.get("norm_topk_prob")), routed_scales(model)
    choice = route(
        model, x, f"{prefix}.gate", normalize=normalize, scoring="sigmoid", bias=bias, scales=scales, eps=1e-6
    )
    weights = expert_weights(model, f"{prefix}.experts", config.count("moe_intermediate_size"), NUMBERED_NAMES)
    model.end_block(experts(model, x, choice, weights, "silu"))


def record(model: Builder, sparse: bool) -> None:
    config = model.config
    attending = config.get("full_attn_idxs", range(model.layers))
    kinds = layer_types(model, "conv", "full_attention", lambda layer: layer in attending)
    scores = ScoreOptions(full_rope(model))
    dense_layers = config.count("num_dense_layers", 0) if sparse else model.layers
    size = model.mlp_size if sparse else _adjusted_mlp_size(model)

    model.embed("model.embed_tokens")
    for layer, kind in enumerate(kinds):
        prefix = f"model.layers.{layer}"
        x = model.norm(f"{prefix}.operator_norm")
        if kind == "conv":
            gated_convolution(model, x, f"{prefix}.conv")
        else:
            attention(model, x, _attention_weights(model, f"{prefix}.self_attn"), scores)
        x = model.norm(f"{prefix}.ffn_norm")
        if layer < dense_layers:
            mlp(model, x, mlp_weights(model, f"{prefix}.feed_forward", size, names=NUMBERED_NAMES), "silu")
        else:
            _experts(model, x, f"{prefix}.feed_forward")
    model.head("model.embedding_norm")


_BOTH = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3}
_ALIASES = {"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings"}
LFM2 = Family(
    partial(record, sparse=False),
    defaults(65536, 2560, 12288, 32, 32, context=128000, tie_word_embeddings=True)
    | _BOTH
    | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
    _ALIASES,
)
LFM2_MOE = Family(
    partial(record, sparse=True),
    defaults(65536, 2048, 7168, 32, 32, context=128000, tie_word_embeddings=True, moe_intermediate_size=1792)
    | _BOTH
    | {"num_local_experts": 32, "num_experts_per_tok": 4, "routed_scaling_factor": 1.0}
    | {"use_expert_bias": True, "norm_topk_prob": True, "num_dense_layers": 2},
    _ALIASES | {"num_experts": "num_local_experts"},
)
