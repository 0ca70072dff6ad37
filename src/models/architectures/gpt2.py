"""GPT-2 has learned position embeddings, LayerNorm, and weights that are stored transposed."""

from ..builder import Builder
from ..checkpoints.matrices import whole
from ..checkpoints.stored import Projection
from ..layers.attention import AttentionWeights, ScoreOptions, attention
from ..layers.mlp import MlpWeights, mlp
from .family import Family


def record(model: Builder) -> None:
    config, width = model.config, model.width
    model.layer_norms = model.norm_biases = True
    root = "" if model.has("wte.weight") else "transformer."
    hidden = config.count("n_inner", 4 * width)
    scale = model.head_size**-0.5 if config.get("scale_attn_weights", True) else 1.0

    def linear(name: str, rows: int, columns: int) -> Projection:
        return Projection(name, rows, columns, bias=True, transposed=True)

    model.embed(f"{root}wte")
    model.embed_positions(f"{root}wpe", config.count("max_position_embeddings"))
    for layer in range(model.layers):
        prefix = f"{root}h.{layer}"
        layers = whole(linear(f"{prefix}.attn.c_attn", 3 * width, width)).runs(width)
        queries, keys, values = (each.runs(model.head_size) for each in layers)
        attention(
            model,
            model.norm(f"{prefix}.ln_1"),
            AttentionWeights(queries, keys, values, linear(f"{prefix}.attn.c_proj", width, width)),
            ScoreOptions(scale=scale / (layer + 1) if config.get("scale_attn_by_inverse_layer_idx") else scale),
        )
        up, down = linear(f"{prefix}.mlp.c_fc", hidden, width), linear(f"{prefix}.mlp.c_proj", width, hidden)
        mlp(
            model,
            model.norm(f"{prefix}.ln_2"),
            MlpWeights([whole(up)], whole(down)),
            model.activation("activation_function"),
        )
    model.head(f"{root}ln_f")


_FIELDS = {
    "n_embd": ("hidden_size", 768),
    "n_layer": ("num_hidden_layers", 12),
    "n_head": ("num_attention_heads", 12),
    "n_positions": ("max_position_embeddings", 1024),
    "layer_norm_epsilon": ("rms_norm_eps", 1e-5),
}
GPT2 = Family(
    record,
    {"vocab_size": 50257, "activation_function": "gelu_new", "tie_word_embeddings": True, **dict(_FIELDS.values())},
    aliases={own: usual for own, (usual, _) in _FIELDS.items()},
)
