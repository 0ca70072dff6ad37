"""DeepSeek V2 and V3, Kimi K2 and GLM-4.7-Flash have latent attention (MLA), and routed and shared experts.

DeepSeek V3.2 and GLM-5 add an indexer, which makes that attention sparse (DSA).
"""

from collections.abc import Callable
from functools import partial

from ...kernels import ops
from ...kernels.ops import Activation, Buffer
from ..builder import Block, Builder
from ..layers.draft_heads import HeadNames, offer_usual_head
from ..layers.experts import (
    add_shared_expert,
    expert_weights,
    experts,
    route,
    routed_scales,
    sigmoid_route,
    spelled_names,
)
from ..layers.indexer import LightningIndexer
from ..layers.latent_attention import latent_attention
from ..layers.mlp import USUAL_NAMES, mlp, mlp_weights
from ..layers.positions import rope_settings, rope_table, yarn_gain
from . import llama
from .family import Family, defaults

Router = Callable[[Builder, Buffer, str], ops.Route]


def _softmax_route(model: Builder, x: Buffer, router: str) -> ops.Route:
    config = model.config
    config.expect("scoring_func", "softmax")
    config.expect("topk_method", "greedy", "group_limited_greedy")
    config.expect("norm_topk_prob", False)
    groups = top_groups = 1
    if config.get("topk_method") == "group_limited_greedy":
        groups, top_groups = config.count("n_group"), config.count("topk_group")
    return route(model, x, router, normalize=False, scales=routed_scales(model), groups=groups, top_groups=top_groups)


def dense_then_sparse(model: Builder, router: Router, names: tuple[str, ...] = USUAL_NAMES, cap: float = 0.0) -> Block:
    """`names` are those of an expert's layers as published. With a `cap`, every MLP is a clamped SwiGLU."""
    config, bias = model.config, bool(model.config.get("mlp_bias"))
    config.expect("moe_layer_freq", 1)
    if cap:
        config.expect("hidden_act", "silu")
    activation: Activation = "clamped_silu" if cap else model.activation("hidden_act")
    size, first = config.count("moe_intermediate_size"), config.count("first_k_dense_replace", 0)
    kinds = config.by_layer(
        "mlp_layer_types", model.layers, lambda n: "dense" if n < first else "sparse", "dense", "sparse"
    )

    def block(x: Buffer, layer: int, prefix: str) -> None:
        if kinds[layer : layer + 1] == ["dense"]:  # a multi-token prediction layer, which comes after them, is sparse
            return mlp(model, x, mlp_weights(model, f"{prefix}.mlp", model.mlp_size, bias), activation, cap)
        choice, routed = router(model, x, f"{prefix}.mlp.gate"), f"{prefix}.mlp.experts"
        out = experts(
            model, x, choice, expert_weights(model, routed, size, spelled_names(model, routed, names)), activation, cap
        )
        if shared := config.count("n_shared_experts", 0):
            weights = mlp_weights(model, f"{prefix}.mlp.shared_experts", shared * size, bias)
            add_shared_expert(model, out, x, weights, activation, cap=cap)
        model.end_block(out)

    return block


def offer_mtp_head(model: Builder, attend: Block, mlp_block: Block) -> None:
    """DeepSeek and GLM store their multi-token prediction head as one more layer."""
    names = HeadNames(
        *(f"model.layers.{model.layers}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
    )
    layer = partial(llama.decoder_layer, model, attend, mlp_block, model.layers)
    offer_usual_head(model, "num_nextn_predict_layers", names, "model.norm", layer)


def decoder(model: Builder, attend: Block, mlp_block: Block) -> None:
    model.embed("model.embed_tokens")
    llama.decoder(model, attend, mlp_block)
    model.head("model.norm")
    offer_mtp_head(model, attend, mlp_block)


def record(model: Builder, router: Router, is_sparse: bool = False) -> None:
    settings = rope_settings(model.config)
    settings.expect("partial_rotary_factor", 1)
    rope = rope_table(model, settings, model.config.count("qk_rope_head_dim"))
    gain = 1.0
    if settings.get("rope_type") != "default":
        gain = yarn_gain(settings.number("factor", 1), settings.number("mscale_all_dim", 0)) ** 2
    indexer = LightningIndexer(model, rope) if is_sparse else None

    def attend(x: Buffer, layer: int, prefix: str) -> None:
        latent_attention(model, x, prefix, rope, gain, indexer.for_layer(layer) if indexer else None)

    decoder(model, attend, dense_then_sparse(model, router))


ALIASES = {"n_routed_experts": "num_local_experts"}
_LATENT = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_LATER = _LATENT | {"n_shared_experts": 1, "norm_topk_prob": True}
DEEPSEEK_V2 = Family(
    partial(record, router=_softmax_route),
    defaults(102400, 4096, 11008, 32, 32, context=2048, moe_intermediate_size=1407, num_local_experts=64)
    | _LATENT
    | {"n_shared_experts": 2, "routed_scaling_factor": 1.0},
    ALIASES,
)
DEEPSEEK_V3 = Family(
    partial(record, router=sigmoid_route),
    defaults(129280, 7168, 18432, 61, 128, context=4096, moe_intermediate_size=2048, num_local_experts=256)
    | _LATER
    | {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4}
    | {"num_experts_per_tok": 8, "first_k_dense_replace": 3},
    ALIASES,
)
GLM4_MOE_LITE = Family(
    DEEPSEEK_V3.record,
    defaults(154880, 2048, 10240, 47, 20, context=202752, moe_intermediate_size=1536, num_local_experts=64)
    | _LATER
    | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "rms_norm_eps": 1e-5}
    | {"routed_scaling_factor": 1.8, "num_experts_per_tok": 4, "first_k_dense_replace": 1},
    ALIASES,
)
DEEPSEEK_V32 = Family(
    partial(record, router=sigmoid_route, is_sparse=True),
    DEEPSEEK_V3.defaults
    | {"max_position_embeddings": 163840, "index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64},
    ALIASES,
)
GLM_MOE_DSA = Family(
    DEEPSEEK_V32.record,
    DEEPSEEK_V32.defaults
    | defaults(154880, 6144, 12288, 78, 64, context=202752, rms_norm_eps=1e-5, n_group=1, topk_group=1)
    | {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256}
    | {"index_n_heads": 32, "indexer_rope_interleave": True},
    ALIASES,
)
