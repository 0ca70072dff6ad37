"""GLM-4.5 to 4.7 combine ordinary attention with DeepSeek V3's experts."""

from ...kernels.ops import Buffer
from ..builder import Builder
from ..layers.attention import ScoreOptions, attention, attention_weights
from ..layers.experts import sigmoid_route
from ..layers.positions import rope_settings, rope_table
from . import deepseek
from .family import Family, defaults


def record(model: Builder) -> None:
    bias, head_norms = bool(model.config.get("attention_bias")), bool(model.config.get("use_qk_norm"))
    scores = ScoreOptions(rope_table(model, rope_settings(model.config)))

    def attend(x: Buffer, layer: int, prefix: str) -> None:
        attention(model, x, attention_weights(model, prefix, bias, head_norms=head_norms), scores)

    deepseek.decoder(model, attend, deepseek.dense_then_sparse(model, sigmoid_route))


GLM4_MOE = Family(
    record,
    defaults(151552, 4096, 10944, 46, 96, context=131072, num_key_value_heads=8, rms_norm_eps=1e-5)
    | {"partial_rotary_factor": 0.5, "moe_intermediate_size": 1408, "num_local_experts": 128, "num_experts_per_tok": 8}
    | {"n_shared_experts": 1, "routed_scaling_factor": 1.0, "first_k_dense_replace": 1, "norm_topk_prob": True},
    deepseek.ALIASES,
)
