"""OLMo 2 and 3 normalize each block's output instead of its input, and normalize queries and keys across all heads."""

from collections.abc import Callable

from ..builder import Builder
from ..layers.attention import Scores, attention, attention_weights
from ..layers.positions import full_rotary, rotary_for_kind
from . import llama
from .family import Family, defaults, windows


def _decoder(model: Builder, scores: Callable[[int], Scores]) -> None:
    bias, mix = bool(model.config.get("attention_bias")), llama.gated_mlp(model)
    model.embed("model.embed_tokens")
    for layer in range(model.layers):
        at = f"model.layers.{layer}"
        norms = f"{at}.self_attn.q_norm", f"{at}.self_attn.k_norm"
        weights = attention_weights(model, f"{at}.self_attn", bias, bias)._replace(row_norms=norms)
        attention(model, model.stream(), weights, scores(layer))
        model.norm_output(f"{at}.post_attention_layernorm")
        mix(model.stream(), layer, at)
        model.norm_output(f"{at}.post_feedforward_layernorm")
    model.head("model.norm")


def record_second(model: Builder) -> None:
    scores = Scores(full_rotary(model))
    _decoder(model, lambda layer: scores)


def record_third(model: Builder) -> None:
    window = windows(model, lambda layer: (layer + 1) % 4 != 0)
    local, full = (rotary_for_kind(model, kind) for kind in ("sliding_attention", "full_attention"))
    _decoder(model, lambda layer: Scores(local, window[layer]) if window[layer] else Scores(full))


OLMO2 = Family(record_second, defaults(50304, 4096, 11008, 32, 32, context=2048, rms_norm_eps=1e-5))
OLMO3 = Family(record_third, OLMO2.defaults | {"sliding_window": 4096, "rope_theta": 5e5})
