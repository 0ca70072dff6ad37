"""Muse Glimmer has norms around each block, gated attention output, and no RoPE in its full-attention layers."""

from ...kernels.weights import Vector
from ..builder import Builder
from ..checkpoints.matrices import whole
from ..checkpoints.stored import Projection
from ..layers.attention import ScoreOptions, attention, attention_weights
from ..layers.mlp import mlp, mlp_weights
from ..layers.positions import full_rope
from .family import Family, defaults, windows


def record(model: Builder) -> None:
    config, size = model.config, model.head_size
    bias, output_eps = bool(config.get("attention_bias")), config.number("post_norm_eps")

    def is_local(layer: int) -> bool:
        return (model.layers - 1 - layer) % 4 != 0

    window, uses_rope = windows(model, is_local), config.by_layer("layer_rope_theta", model.layers, is_local)
    rope = full_rope(model)
    query_norm, key_norm = Vector.full(size, config.number("qk_scale_factor")), Vector.full(size, 1.0)

    model.embed("model.embed_tokens")
    model.normalize_embedding()
    model.norm_offset = 1.0
    for layer in range(model.layers):
        prefix = f"model.layers.{layer}"
        gates = whole(Projection(f"{prefix}.self_attn.gate_proj", model.heads * size, model.width)).runs(size)
        weights = attention_weights(model, f"{prefix}.self_attn", bias, bias)
        weights = weights._replace(gates=gates, query_norm=query_norm, key_norm=key_norm)
        scores = ScoreOptions(rope if uses_rope[layer] else None, window[layer])
        attention(model, model.norm(f"{prefix}.input_layernorm"), weights, scores)
        model.norm_output(f"{prefix}.post_attention_layernorm", output_eps)
        x = model.norm(f"{prefix}.pre_feedforward_layernorm")
        mlp(model, x, mlp_weights(model, f"{prefix}.mlp", model.mlp_size), model.activation("hidden_activation"))
        model.norm_output(f"{prefix}.post_feedforward_layernorm", output_eps)
    model.norm_offset = 0.0
    model.head("model.norm", config.number("final_logit_softcapping"), scale=config.number("output_multiplier"))


MUSE_GLIMMER = Family(
    record,
    defaults(202048, 6656, 19968, 52, 32, context=131072, num_key_value_heads=2, head_dim=128, rms_norm_eps=1e-5)
    | {"sliding_window": 2048, "final_logit_softcapping": 20.0, "qk_scale_factor": 3.87, "post_norm_eps": 1e-8}
    | {"output_multiplier": 0.19611613513818404},
)
