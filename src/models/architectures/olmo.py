"""OLMo 2 and 3 normalize each block's output instead of its input, and normalize queries and keys across all heads."""

from collections.abc import Callable

from ..builder import Builder
from ..layers.attention import ScoreOptions, attention, attention_weights
from ..layers.positions import full_rope, rope_for_layer_type
from . import llama
from .family import Family, defaults, windows


def _decoder(model: Builder, scores: Callable[[int], ScoreOptions]) -> None:
    bias, mlp_block = bool(model.config.get("attention_bias")), llama.gated_mlp(model)
    model.embed("model.embed_tokens")
    for layer in range(model.layers):
        prefix = f"model.layers.{layer}"
        norms = f"{prefix}.self_attn.q_norm", f"{prefix}.self_attn.k_norm"
        weights = attention_weights(model, f"{prefix}.self_attn", bias, bias)._replace(row_norms=norms)
        attention(model, model.residual(), weights, scores(layer))
        model.norm_output(f"{prefix}.post_attention_layernorm")
        mlp_block(model.residual(), layer, prefix)
        model.norm_output(f"{prefix}.post_feedforward_layernorm")
    model.head("model.norm")


def record_olmo2(model: Builder) -> None:
    scores = ScoreOptions(full_rope(model))
    _decoder(model, lambda layer: scores)


def record_olmo3(model: Builder) -> None:
    window = windows(model, lambda layer: (layer + 1) % 4 != 0)
    local, full = (rope_for_layer_type(model, kind) for kind in ("sliding_attention", "full_attention"))
    _decoder(model, lambda layer: ScoreOptions(local, window[layer]) if window[layer] else ScoreOptions(full))


OLMO2 = Family(record_olmo2, defaults(50304, 4096, 11008, 32, 32, context=2048, rms_norm_eps=1e-5))
OLMO3 = Family(record_olmo3, OLMO2.defaults | {"sliding_window": 4096, "rope_theta": 5e5})
