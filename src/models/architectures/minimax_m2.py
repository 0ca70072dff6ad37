"""MiniMax-M2 normalizes queries and keys across all heads, and every layer has experts with a sigmoid router."""

from ...kernels.ops import Buffer
from ..builder import Builder
from ..layers.attention import ScoreOptions, attention, attention_weights
from ..layers.experts import expert_weights, experts, route, spelled_names
from ..layers.mlp import NUMBERED_NAMES
from ..layers.positions import rope_settings, rope_table
from . import llama
from .family import Family, defaults


def record(model: Builder) -> None:
    config, settings = model.config, rope_settings(model.config)
    config.expect("qk_norm_type", "per_layer")
    config.expect("scoring_func", "sigmoid")
    config.expect("shared_intermediate_size", 0)
    rotated = config.count("rotary_dim", model.head_size) if settings.get("partial_rotary_factor") is None else 0
    scores = ScoreOptions(rope_table(model, settings, config.at_most("rotary_dim", rotated, model.head_size)))

    def attend(x: Buffer, layer: int, prefix: str) -> None:
        norms = f"{prefix}.q_norm", f"{prefix}.k_norm"
        attention(model, x, attention_weights(model, prefix)._replace(row_norms=norms), scores)

    def mlp_block(x: Buffer, layer: int, prefix: str) -> None:
        prefix += ".mlp" if model.has(f"{prefix}.mlp.gate.weight") else ".block_sparse_moe"
        bias = model.matrices.vector(f"{prefix}.e_score_correction_bias", config.count("num_local_experts"))
        choice = route(model, x, f"{prefix}.gate", normalize=True, scoring="sigmoid", bias=bias)
        names = spelled_names(model, f"{prefix}.experts", NUMBERED_NAMES)
        weights = expert_weights(model, f"{prefix}.experts", model.mlp_size, names)
        model.end_block(experts(model, x, choice, weights, model.activation("hidden_act")))

    model.embed("model.embed_tokens")
    llama.decoder(model, attend, mlp_block)
    model.head("model.norm")


MINIMAX_M2 = Family(
    record,
    defaults(200064, 3072, 1536, 62, 48, context=196608, num_key_value_heads=8, head_dim=128, rope_theta=5e6)
    | {"num_local_experts": 256, "num_experts_per_tok": 8},
    aliases={"num_experts": "num_local_experts"},
)
