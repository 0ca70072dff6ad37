"""This file defines Llama and Mistral. CodeLlama, DeepSeek-Coder and SmolLM use the Llama architecture."""

from collections.abc import Callable

from ..builder import Block, Builder
from ..layers.attention import ScoreOptions, attention, attention_weights
from ..layers.mlp import mlp, mlp_weights
from ..layers.positions import full_rope
from .family import Family, defaults, windows


def decoder(model: Builder, attend: Block, mlp_block: Block) -> None:
    """Records Llama's stack of pre-norm layers. Other families pass their own attention and MLP blocks."""
    for layer in range(model.layers):
        decoder_layer(model, attend, mlp_block, layer)
        model.read_image_features(layer + 1)


def decoder_layer(model: Builder, attend: Block, mlp_block: Block, layer: int) -> None:
    prefix = f"model.layers.{layer}"
    attend(model.norm(f"{prefix}.input_layernorm"), layer, f"{prefix}.self_attn")
    mlp_block(model.norm(f"{prefix}.post_attention_layernorm"), layer, prefix)


def gated_mlp(model: Builder) -> Block:
    bias, activation = bool(model.config.get("mlp_bias")), model.activation("hidden_act")
    return lambda x, layer, prefix: mlp(model, x, mlp_weights(model, f"{prefix}.mlp", model.mlp_size, bias), activation)


def plain_attention(model: Builder, scores: Callable[[int], ScoreOptions]) -> Block:
    bias = bool(model.config.get("attention_bias"))
    return lambda x, layer, prefix: attention(model, x, attention_weights(model, prefix, bias, bias), scores(layer))


def record(model: Builder, slides: bool = False, mlp_block: Block | None = None, scale: float = 1.0) -> None:
    window = windows(model, lambda layer: True) if slides else [0] * model.layers
    rope = full_rope(model)
    attend = plain_attention(model, lambda layer: ScoreOptions(rope, window[layer]))
    model.embed("model.embed_tokens", scale)
    decoder(model, attend, mlp_block or gated_mlp(model))
    model.head("model.norm")


LLAMA = Family(record, defaults(32000, 4096, 11008, 32, 32, context=2048))
MISTRAL = Family(
    lambda model: record(model, slides=True),
    defaults(32000, 4096, 14336, 32, 32, context=131072, num_key_value_heads=8, sliding_window=4096),
)
