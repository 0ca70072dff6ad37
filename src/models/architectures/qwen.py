"""This file defines Qwen2 (QKV biases), Qwen3 (query and key norms), Qwen3-MoE, and their VL variants' text models."""

from functools import partial

from ...kernels.ops import Buffer
from ..builder import Builder
from ..config import ModelConfig
from ..layers.attention import ScoreOptions, attention, attention_weights
from ..layers.experts import expert_weights, experts, route
from ..layers.positions import full_rope
from . import llama
from .family import Family, defaults, windows


def has_experts(config: ModelConfig, layer: int) -> bool:
    return layer not in config.get("mlp_only_layers", []) and (layer + 1) % config.count("decoder_sparse_step", 1) == 0


def routed_experts(model: Builder, x: Buffer, prefix: str, normalize: bool) -> Buffer:
    weights = expert_weights(model, f"{prefix}.experts", model.config.count("moe_intermediate_size"))
    choice = route(model, x, f"{prefix}.gate", normalize=normalize)
    return experts(model, x, choice, weights, model.activation("hidden_act"))


def record(model: Builder, version: int, sparse: bool = False) -> None:
    config, dense_mlp = model.config, llama.gated_mlp(model)
    bias = version == 3 and bool(config.get("attention_bias"))
    window = [0] * model.layers
    if config.get("use_sliding_window"):
        window = windows(model, lambda layer: sparse or layer >= config.number("max_window_layers", 28))
    rope = full_rope(model)

    def attend(x: Buffer, layer: int, prefix: str) -> None:
        weights = attention_weights(model, prefix, bias or version == 2, bias, head_norms=version == 3)
        attention(model, x, weights, ScoreOptions(rope, window[layer]))

    def mlp_block(x: Buffer, layer: int, prefix: str) -> None:
        if has_experts(config, layer):
            model.end_block(routed_experts(model, x, f"{prefix}.mlp", bool(config.get("norm_topk_prob"))))
        else:
            dense_mlp(x, layer, prefix)

    model.embed("model.embed_tokens")
    llama.decoder(model, attend, mlp_block if sparse else dense_mlp)
    model.head("model.norm")


def record_sparse_vl(model: Builder) -> None:
    model.config.fields["norm_topk_prob"] = True  # this model always normalizes, whatever its config says
    record(model, version=3, sparse=True)


_DENSE = defaults(151936, 4096, 22016, 32, 32, context=32768, num_key_value_heads=32, sliding_window=4096)
_SPARSE = defaults(151936, 2048, 6144, 24, 32, context=32768, num_key_value_heads=4, sliding_window=4096)
QWEN2 = Family(partial(record, version=2), _DENSE)
QWEN3 = Family(partial(record, version=3), _DENSE | {"head_dim": 128})
QWEN3_MOE = Family(
    partial(record, version=3, sparse=True),
    _SPARSE | {"moe_intermediate_size": 768, "num_experts_per_tok": 8, "num_local_experts": 128},
    aliases={"num_experts": "num_local_experts"},
)
QWEN2_VL = Family(
    QWEN2.record,
    defaults(152064, 8192, 29568, 80, 64, context=32768, num_key_value_heads=8, sliding_window=4096)
    | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80},
)
QWEN3_VL = Family(
    QWEN3.record,
    defaults(151936, 4096, 22016, 32, 32, context=128000, num_key_value_heads=32, head_dim=128, rope_theta=5e5),
)
QWEN3_VL_MOE = Family(
    record_sparse_vl,
    defaults(151936, 2048, 5632, 24, 16, context=128000, num_key_value_heads=16, rope_theta=5e5)
    | {"moe_intermediate_size": 1408, "num_experts_per_tok": 4, "num_local_experts": 60},
    QWEN3_MOE.aliases,
)
