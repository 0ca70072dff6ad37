"""ModernBERT is an encoder with RoPE, and with sliding-window attention in most layers."""

from ...kernels import ops
from ...kernels.ops import Buffer
from ..builder import Builder
from ..checkpoints.matrices import whole
from ..checkpoints.stored import Projection
from ..layers.attention import AttentionWeights, ScoreOptions, attention
from ..layers.mlp import fused_mlp_weights, mlp
from ..layers.pooling import dense, end_with, pool
from ..layers.positions import rope_for_layer_type
from .family import Family, defaults, layer_types


def record(model: Builder) -> None:
    config, width = model.config, model.width
    model.layer_norms = True
    model.norm_biases = bool(config.get("norm_bias"))
    bias, every = bool(config.get("attention_bias")), config.count("global_attn_every_n_layers")
    kinds = layer_types(model, "full_attention", "sliding_attention", lambda layer: layer % every > 0)
    near = rope_for_layer_type(model, "sliding_attention", rope_theta=config.get("local_rope_theta"))
    far = rope_for_layer_type(model, "full_attention", rope_theta=config.get("global_rope_theta"))
    scores = {
        "sliding_attention": ScoreOptions(near, bidirectional=True, reach=max(1, config.count("local_attention") // 2)),
        "full_attention": ScoreOptions(far, bidirectional=True),
    }
    model.embed("embeddings.tok_embeddings")
    model.post_norm("embeddings.norm", fp32=True)
    for layer in range(model.layers):
        prefix = f"layers.{layer}"
        fused = whole(Projection(f"{prefix}.attn.Wqkv", 3 * width, width, bias))
        queries, keys, values = (each.runs(model.head_size) for each in fused.runs(width))
        weights = AttentionWeights(queries, keys, values, Projection(f"{prefix}.attn.Wo", width, width, bias))
        x = model.norm(f"{prefix}.attn_norm") if layer else model.residual()
        attention(model, x, weights, scores[kinds[layer]])
        gated = fused_mlp_weights(
            model, f"{prefix}.mlp.Wi", f"{prefix}.mlp.Wo", model.mlp_size, bool(config.get("mlp_bias"))
        )
        mlp(model, model.norm(f"{prefix}.mlp_norm"), gated, model.activation("hidden_activation"))
    if model.shard.rank == 0:
        end_with(model, _pooled(model, model.norm("final_norm")))


def _pooled(model: Builder, x: Buffer) -> Buffer:
    config = model.config
    assert model.pooling
    if model.pooling.task == "embed":
        return pool(model, x, model.pooling.mode)
    config.expect("classifier_pooling", "cls", "mean")
    x = pool(model, x, "mean" if config.get("classifier_pooling") == "mean" else "first")
    activation = model.activation("classifier_activation")
    x = dense(model, x, "head.dense", model.width, bool(config.get("classifier_bias")), activation)
    normed = Buffer(model.width, per_logit_row=True)
    weight, bias = model.norm_weight("head.norm"), model.norm_bias("head.norm")
    model.record(ops.Norm(normed, x, None, weight, model.eps, bias, centered=True))
    return dense(model, normed, "classifier", 1, bias=True)


MODERNBERT = Family(
    record,
    defaults(50368, 768, 1152, 22, 12, context=8192, rms_norm_eps=1e-5)
    | {"global_rope_theta": 160_000, "local_rope_theta": 10_000, "global_attn_every_n_layers": 3}
    | {"local_attention": 128, "hidden_activation": "gelu", "classifier_activation": "gelu"},
    aliases={"norm_eps": "rms_norm_eps"},
    is_encoder=True,
)
