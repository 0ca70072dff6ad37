"""Random checkpoints of the Qwen3.5 family, with gates and decays spread enough to expose a mistake."""

import torch

from tests.checkpoints import save_random, variant

SIZES = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "max_position_embeddings": 4096,
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
}
FIELDS = {
    "qwen3_5_text": SIZES,
    "qwen3_5_moe_text": SIZES | EXPERTS | {"intermediate_size": ...},
    "qwen3_next": SIZES | EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
}


def spread_decays(weights):
    """From a head that remembers a thousand tokens to one that forgets at once."""
    for name, tensor in weights.items():
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-7, 1, tensor.numel()).view(tensor.shape))
        elif name.endswith("dt_bias"):
            tensor.copy_(torch.linspace(0.5, -1.5, len(tensor)))


def save_hybrid(model_type, folder, **fields):
    plain = save_random(model_type, folder / "as made", **FIELDS[model_type] | fields)
    return variant(plain, folder / model_type, spread_decays)
