"""SigLIP is the vision transformer of SmolVLM, Idefics3 and Gemma 3."""

from ..layers.mlp import mlp, mlp_weights
from .builder import VisionBuilder

DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
ALIASES = {"layer_norm_eps": "rms_norm_eps"}


def record(model: VisionBuilder, root: str, side: int) -> None:
    """`side` is the number of position embeddings along each axis."""
    model.layer_norms = model.norm_biases = True
    model.ignore(f"{root}.head.")
    model.embed_patches(f"{root}.embeddings.patch_embedding", bias=True)
    model.add_positions(f"{root}.embeddings.position_embedding.weight", side**2)
    for layer in range(model.layers):
        prefix = f"{root}.encoder.layers.{layer}"
        qkv = model.project_qkv(model.norm(f"{prefix}.layer_norm1"), f"{prefix}.self_attn", bias=True)
        model.end_attention(model.attend(qkv), f"{prefix}.self_attn.out_proj", bias=True)
        weights = mlp_weights(model, f"{prefix}.mlp", model.mlp_size, bias=True, names=("fc1", "fc2"))
        mlp(model, model.norm(f"{prefix}.layer_norm2"), weights, model.activation("hidden_act"))
    model.post_norm(f"{root}.post_layernorm", fp32=True)
    model.layer_norms = model.norm_biases = False
