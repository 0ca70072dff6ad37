"""SmolLM3 is Llama without RoPE in every fourth layer."""

from ..builder import Builder
from ..layers.attention import ScoreOptions
from ..layers.positions import full_rope
from . import llama
from .family import Family, defaults, windows


def record(model: Builder) -> None:
    config, rope = model.config, full_rope(model)
    interval = config.count("no_rope_layer_interval")
    # Despite its name, this field has a 1 for each layer that does use RoPE.
    uses_rope = config.by_layer("no_rope_layers", model.layers, lambda layer: (layer + 1) % interval != 0)
    window = windows(model, lambda layer: bool(config.get("use_sliding_window")) and not uses_rope[layer])
    attend = llama.plain_attention(model, lambda layer: ScoreOptions(rope if uses_rope[layer] else None, window[layer]))
    model.embed("model.embed_tokens")
    llama.decoder(model, attend, llama.gated_mlp(model))
    model.head("model.norm")


SMOLLM3 = Family(
    record,
    defaults(128256, 2048, 11008, 36, 16, context=32768, num_key_value_heads=4, rope_theta=2e6)
    | {"no_rope_layer_interval": 4, "tie_word_embeddings": True},
)
