"""Phi-3 is Llama with fused projections and LongRoPE, which has separate factors for short and long contexts."""

from ...kernels.ops import Buffer
from ..builder import Builder
from ..layers.attention import Scores, attention, attention_weights
from ..layers.mlp import fused_mlp_weights, mlp
from ..layers.positions import rotary, rotary_settings
from . import llama
from .family import Family, defaults


def record(model: Builder) -> None:
    window = model.config.count("sliding_window", 0)
    settings = rotary_settings(model.config)
    if settings.get("rope_type") in ("su", "yarn"):  # older names for longrope
        settings.fields["rope_type"] = "longrope"
    angles = rotary(model, settings)

    def attend(x: Buffer, layer: int, at: str) -> None:
        attention(model, x, attention_weights(model, at, fused="qkv_proj"), Scores(angles, window))

    def mix(x: Buffer, layer: int, at: str) -> None:
        weights = fused_mlp_weights(model, f"{at}.mlp.gate_up_proj", f"{at}.mlp.down_proj", model.mlp_size)
        mlp(model, x, weights, model.activation("hidden_act"))

    model.embed("model.embed_tokens")
    llama.decoder(model, attend, mix)
    model.head("model.norm")


PHI3 = Family(
    record, defaults(32064, 3072, 8192, 32, 32, context=4096, rms_norm_eps=1e-5, original_max_position_embeddings=4096)
)
