"""Llama and Mistral. CodeLlama, DeepSeek-Coder and SmolLM are Llamas."""

from collections.abc import Callable

from ...kernels.ops import Buffer
from ..builder import Builder
from ..layers.attention import attention, attention_weights, full_rotary
from ..layers.mlp import mlp, mlp_weights
from .family import Family, defaults, windows


def decoder(
    model: Builder, attend: Callable[[Buffer, int, str], None], mix: Callable[[Buffer, int, str], None]
) -> None:
    """Llama's layers, which other families fill with attention and MLP blocks of their own."""
    for layer in range(model.layers):
        at = f"model.layers.{layer}"
        attend(model.norm(f"{at}.input_layernorm"), layer, f"{at}.self_attn")
        mix(model.norm(f"{at}.post_attention_layernorm"), layer, at)


def gated_mlp(model: Builder) -> Callable[[Buffer, int, str], None]:
    bias, activation = bool(model.config.get("mlp_bias")), model.activation("hidden_act")
    return lambda x, layer, at: mlp(model, x, mlp_weights(model, f"{at}.mlp", bias=bias), activation)


def record(
    model: Builder, slides: bool = False, mix: Callable[[Buffer, int, str], None] | None = None, scale: float = 1.0
) -> None:
    bias = bool(model.config.get("attention_bias"))
    window = windows(model, lambda layer: True) if slides else [0] * model.layers
    angles = full_rotary(model)

    def attend(x: Buffer, layer: int, at: str) -> None:
        attention(model, x, attention_weights(model, at, bias, bias), angles, window[layer])

    model.embed("model.embed_tokens", scale)
    decoder(model, attend, mix or gated_mlp(model))
    model.head("model.norm")


LLAMA = Family(record, defaults(32000, 4096, 11008, 32, 32, context=2048))
MISTRAL = Family(
    lambda model: record(model, slides=True),
    defaults(32000, 4096, 14336, 32, 32, context=131072, num_key_value_heads=8, sliding_window=4096),
)
