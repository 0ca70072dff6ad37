"""Kimi Linear has Kimi Delta Attention in most layers, and latent attention without positions in the others."""

from ...kernels.ops import Buffer
from ..builder import Builder
from ..layers.channel_delta_net import RENAMES, channel_delta_net
from ..layers.experts import sigmoid_route
from ..layers.latent_attention import latent_attention
from ..layers.mlp import NUMBERED_NAMES
from . import deepseek
from .family import Family, defaults, layer_types


def record(model: Builder) -> None:
    config = model.config
    config.expect("mla_use_nope", True)
    config.expect("moe_router_activation_func", "sigmoid")
    numbers = config.section("linear_attn_config").get("full_attn_layers", range(5, model.layers + 1, 4))  # from 1
    kinds = layer_types(model, "linear_attention", "full_attention", lambda layer: layer + 1 in numbers)

    def attend(x: Buffer, layer: int, prefix: str) -> None:
        if kinds[layer : layer + 1] == ["linear_attention"]:
            channel_delta_net(model, x, prefix)
        else:
            latent_attention(model, x, prefix, rope=None)

    deepseek.decoder(model, attend, deepseek.dense_then_sparse(model, sigmoid_route, NUMBERED_NAMES))


KIMI_LINEAR = Family(
    record,
    deepseek.DEEPSEEK_V3.defaults
    | defaults(163840, 2304, 9216, 27, 32, context=1048576, rms_norm_eps=1e-5, moe_intermediate_size=1024)
    | {"q_lora_rank": None, "routed_scaling_factor": 2.446, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"linear_head_dim": 128, "linear_num_heads": 32, "linear_conv_kernel_dim": 4},
    aliases={
        "model_max_length": "max_position_embeddings",
        "moe_renormalize": "norm_topk_prob",
        "num_expert_group": "n_group",
        "num_experts": "num_local_experts",
        "num_experts_per_token": "num_experts_per_tok",
        "num_shared_experts": "n_shared_experts",
    },
    renames=RENAMES | {r"\.block_sparse_moe\.": ".mlp."},
)
