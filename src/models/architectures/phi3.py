"""Phi-3 is Llama with fused projections and LongRoPE, which has separate factors for short and long contexts."""

from ...kernels.ops import Buffer
from ..builder import Builder
from ..layers.attention import ScoreOptions, attention, attention_weights
from ..layers.mlp import fused_mlp_weights, mlp
from ..layers.positions import rope_settings, rope_table
from . import llama
from .family import Family, defaults


def record(model: Builder) -> None:
    window = model.config.count("sliding_window", 0)
    settings = rope_settings(model.config)
    if settings.get("rope_type") in ("su", "yarn"):  # older names for longrope
        settings.fields["rope_type"] = "longrope"
    rope = rope_table(model, settings)

    def attend(x: Buffer, layer: int, prefix: str) -> None:
        attention(model, x, attention_weights(model, prefix, fused="qkv_proj"), ScoreOptions(rope, window))

    def mlp_block(x: Buffer, layer: int, prefix: str) -> None:
        weights = fused_mlp_weights(model, f"{prefix}.mlp.gate_up_proj", f"{prefix}.mlp.down_proj", model.mlp_size)
        mlp(model, x, weights, model.activation("hidden_act"))

    model.embed("model.embed_tokens")
    llama.decoder(model, attend, mlp_block)
    model.head("model.norm")


PHI3 = Family(
    record, defaults(32064, 3072, 8192, 32, 32, context=4096, rms_norm_eps=1e-5, original_max_position_embeddings=4096)
)
