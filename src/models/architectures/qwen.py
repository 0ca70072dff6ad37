"""Qwen2, which has biases; Qwen3, which normalizes queries and keys; and Qwen3 with experts."""

from functools import partial

from ...kernels.ops import Buffer
from ..builder import Builder
from ..config import ModelConfig
from ..layers.attention import attention, attention_weights, full_rotary
from ..layers.mlp import expert_weights, mixture
from . import llama
from .family import Family, defaults, windows


def has_experts(config: ModelConfig, layer: int) -> bool:
    return layer not in config.get("mlp_only_layers", []) and (layer + 1) % config.count("decoder_sparse_step", 1) == 0


def record(model: Builder, version: int, sparse: bool = False) -> None:
    config, dense_mlp = model.config, llama.gated_mlp(model)
    bias = version == 3 and bool(config.get("attention_bias"))
    window = [0] * model.layers
    if config.get("use_sliding_window"):
        window = windows(model, lambda layer: sparse or layer >= config.number("max_window_layers", 28))
    angles = full_rotary(model)

    def attend(x: Buffer, layer: int, at: str) -> None:
        weights = attention_weights(model, at, bias or version == 2, bias, head_norms=version == 3)
        attention(model, x, weights, angles, window[layer])

    def mix(x: Buffer, layer: int, at: str) -> None:
        if not has_experts(config, layer):
            return dense_mlp(x, layer, at)
        experts = expert_weights(model, f"{at}.mlp.experts", "moe_intermediate_size")
        mixture(model, x, f"{at}.mlp.gate", experts, bool(config.get("norm_topk_prob")))

    model.embed("model.embed_tokens")
    llama.decoder(model, attend, mix if sparse else dense_mlp)
    model.head("model.norm")


_DENSE = defaults(151936, 4096, 22016, 32, 32, context=32768, num_key_value_heads=32, sliding_window=4096)
_SPARSE = defaults(151936, 2048, 6144, 24, 32, context=32768, num_key_value_heads=4, sliding_window=4096)
QWEN2 = Family(partial(record, version=2), _DENSE)
QWEN3 = Family(partial(record, version=3), _DENSE | {"head_dim": 128})
QWEN3_MOE = Family(
    partial(record, version=3, sparse=True),
    _SPARSE | {"moe_intermediate_size": 768, "num_experts_per_tok": 8, "num_local_experts": 128},
    aliases={"num_experts": "num_local_experts"},
)
