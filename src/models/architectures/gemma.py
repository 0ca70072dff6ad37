"""This file defines Gemma 1, Gemma 2 and Gemma 3's text model. The last two also normalize each block's output."""

from functools import partial

from ..builder import Builder
from ..layers.attention import ScoreOptions, attention, attention_weights
from ..layers.mlp import mlp, mlp_weights
from ..layers.positions import full_rope, rope_for_layer_type
from . import llama
from .family import Family, defaults, windows


def record_gemma1(model: Builder) -> None:
    model.norm_offset = 1.0
    if model.config.get("hidden_act") == "gelu":  # early configs say "gelu" but mean the tanh approximation
        model.config.fields["hidden_act"] = "gelu_pytorch_tanh"
    llama.record(model, scale=model.width**0.5)


def record(model: Builder, version: int) -> None:
    config = model.config
    model.norm_offset = 1.0
    period = 2 if version == 2 else config.count("sliding_window_pattern", 6)
    window = windows(model, lambda layer: (layer + 1) % period != 0)
    bias, scale = bool(config.get("attention_bias")), config.number("query_pre_attn_scalar") ** -0.5
    if version == 2:
        local_rope = global_rope = full_rope(model)
    else:
        config.expect("attn_logit_softcapping")
        local_theta = config.get("rope_local_base_freq", 10_000)
        local_rope = rope_for_layer_type(model, "sliding_attention", rope_theta=local_theta)
        global_rope = rope_for_layer_type(model, "full_attention")
    cap, sees_images = config.number("attn_logit_softcapping", 0), bool(model.images)

    model.embed("model.embed_tokens", model.width**0.5)
    for layer in range(model.layers):
        prefix = f"model.layers.{layer}"
        attention(
            model,
            model.norm(f"{prefix}.input_layernorm"),
            attention_weights(model, f"{prefix}.self_attn", bias, bias, head_norms=version == 3),
            ScoreOptions(
                local_rope if window[layer] else global_rope, window[layer], scale, cap, whole_images=sees_images
            ),
        )
        model.norm_output(f"{prefix}.post_attention_layernorm")
        x = model.norm(f"{prefix}.pre_feedforward_layernorm")
        mlp(model, x, mlp_weights(model, f"{prefix}.mlp", model.mlp_size), model.activation("hidden_activation"))
        model.norm_output(f"{prefix}.post_feedforward_layernorm")
    model.head("model.norm", config.number("final_logit_softcapping", 0))


_ALL = {"head_dim": 256, "tie_word_embeddings": True}
_ALL_GELU = _ALL | {"hidden_act": "gelu_pytorch_tanh", "hidden_activation": "gelu_pytorch_tanh"}
_LATER = _ALL_GELU | {"num_key_value_heads": 4, "query_pre_attn_scalar": 256, "sliding_window": 4096}
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
GEMMA = Family(record_gemma1, defaults(256000, 3072, 24576, 28, 16, context=8192, num_key_value_heads=16) | _ALL_GELU)
GEMMA2 = Family(
    partial(record, version=2),
    defaults(256000, 2304, 9216, 26, 8, context=8192) | _LATER | _CAPS,
    overflows_float16=True,
)
GEMMA3 = Family(
    partial(record, version=3),
    defaults(262208, 2304, 9216, 26, 8, context=131072, rope_theta=1e6) | _LATER,
    overflows_float16=True,
)
