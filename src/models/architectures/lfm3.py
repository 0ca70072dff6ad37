"""LFM3 adds to LFM2 sliding windows, a gate for each attention head, and a norm after each block."""

from functools import cache, partial

from ..builder import Builder
from ..checkpoints.matrices import whole
from ..checkpoints.stored import Projection
from ..layers.attention import ScoreOptions, attention, attention_weights
from ..layers.convolution import gated_convolution
from ..layers.mlp import NUMBERED_NAMES, mlp, mlp_weights
from ..layers.positions import rope_for_layer_type
from .family import Family, defaults

_FULL, _SLIDING = "full_attention", "sliding_attention"


def _usual_kind(layer: int) -> str:
    return _FULL if layer % 4 == 2 else _SLIDING if layer and layer % 4 == 0 else "conv"


def record(model: Builder) -> None:
    config, bias = model.config, bool(model.config.get("attention_bias"))
    rope = cache(partial(rope_for_layer_type, model))

    def end_block(norm: str) -> None:
        if config.get("use_sandwich_norm"):
            model.norm_output(norm)

    model.embed("model.embed_tokens")
    for layer, kind in enumerate(config.by_layer("layer_types", model.layers, _usual_kind, "conv", _FULL, _SLIDING)):
        prefix = f"model.layers.{layer}"
        x = model.norm(f"{prefix}.operator_norm")
        if kind == "conv":
            gated_convolution(model, x, f"{prefix}.conv")
        else:
            weights = attention_weights(model, f"{prefix}.self_attn", bias, bias, head_norms=True)
            if config.get("use_attention_gate"):
                gates = whole(Projection(f"{prefix}.self_attn.g_proj", model.heads, model.width))
                weights = weights._replace(gates=gates.runs(1))
            attention(
                model, x, weights, ScoreOptions(rope(kind), config.count("sliding_window") if kind == _SLIDING else 0)
            )
        end_block(f"{prefix}.post_operator_norm")
        x = model.norm(f"{prefix}.ffn_norm")
        mlp(model, x, mlp_weights(model, f"{prefix}.feed_forward", model.mlp_size, names=NUMBERED_NAMES), "silu")
        end_block(f"{prefix}.post_ffn_norm")
    model.head("model.embedding_norm")


LFM3 = Family(
    record,
    defaults(128000, 2048, 7680, 24, 16, context=128000, num_key_value_heads=4, head_dim=128, rms_norm_eps=1e-5)
    | {"tie_word_embeddings": True, "conv_L_cache": 7, "sliding_window": 256, "rope_theta": 1e6}
    | {"use_sandwich_norm": True, "use_attention_gate": True}
    | {
        "rope_parameters": {
            _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
        }
    },
    aliases={"norm_eps": "rms_norm_eps"},
    renames={r"\.self_attn\.gate_proj\.": ".self_attn.g_proj."},
)
