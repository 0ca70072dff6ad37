"""DeepSeek V2 and V3, Kimi K2 and GLM-4.7-Flash have latent attention (MLA), and routed and shared experts."""

from collections.abc import Callable
from functools import partial

from ...kernels import ops
from ...kernels.ops import Buffer
from ..builder import Builder
from ..layers.experts import add_shared_expert, expert_weights, experts, route, routed_scales, sigmoid_route
from ..layers.latent_attention import latent_attention
from ..layers.mlp import mlp_weights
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


def dense_then_sparse(model: Builder, router: Router) -> llama.Block:
    config, dense_mlp, activation = model.config, llama.gated_mlp(model), model.activation("hidden_act")
    config.expect("moe_layer_freq", 1)
    size, first = config.count("moe_intermediate_size"), config.count("first_k_dense_replace", 0)

    def sparse_mlp(x: Buffer, layer: int, prefix: str) -> None:
        choice = router(model, x, f"{prefix}.mlp.gate")
        out = experts(model, x, choice, expert_weights(model, f"{prefix}.mlp.experts", size), activation)
        if shared := config.count("n_shared_experts", 0):
            weights = mlp_weights(model, f"{prefix}.mlp.shared_experts", shared * size, bool(config.get("mlp_bias")))
            add_shared_expert(model, out, x, weights, activation)
        model.end_block(out)

    blocks = {"dense": dense_mlp, "sparse": sparse_mlp}
    kinds = config.by_layer("mlp_layer_types", model.layers, lambda n: "dense" if n < first else "sparse", *blocks)
    return lambda x, layer, prefix: blocks[kinds[layer]](x, layer, prefix)


def record(model: Builder, router: Router) -> None:
    settings = rope_settings(model.config)
    settings.expect("partial_rotary_factor", 1)
    rope = rope_table(model, settings, model.config.count("qk_rope_head_dim"))
    gain = 1.0
    if settings.get("rope_type") != "default":
        gain = yarn_gain(settings.number("factor", 1), settings.number("mscale_all_dim", 0)) ** 2

    def attend(x: Buffer, layer: int, prefix: str) -> None:
        latent_attention(model, x, prefix, rope, gain)

    model.embed("model.embed_tokens")
    llama.decoder(model, attend, dense_then_sparse(model, router))
    model.head("model.norm")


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
