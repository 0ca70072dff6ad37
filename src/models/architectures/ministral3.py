"""Ministral 3 is Mistral with queries that are scaled up at positions beyond its original context length."""

from ..builder import Builder
from ..layers.attention import ScoreOptions
from ..layers.positions import full_rope, rope_settings
from . import llama
from .family import Family, defaults


def record(model: Builder) -> None:
    settings = rope_settings(model.config)
    scores = ScoreOptions(
        full_rope(model),
        model.config.count("sliding_window", 0),
        growth=settings.number("llama_4_scaling_beta", 0),
        period=settings.count("original_max_position_embeddings"),
    )
    model.embed("model.embed_tokens")
    llama.decoder(model, llama.plain_attention(model, lambda layer: scores), llama.gated_mlp(model))
    model.head("model.norm")


_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
MINISTRAL3 = Family(
    record,
    defaults(131072, 4096, 14336, 34, 32, context=262144, num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5)
    | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}},
)
