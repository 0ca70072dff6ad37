"""GLM-5.3-Flash has Kimi Delta Attention and sparse latent attention, on several residual streams."""

from ...kernels.ops import Buffer
from ..builder import Builder
from ..layers.channel_delta_net import RENAMES, channel_delta_net
from ..layers.experts import sigmoid_route
from ..layers.indexer import LightningIndexer
from ..layers.latent_attention import latent_attention
from ..layers.streams import ConstrainedStreams
from . import deepseek
from .family import SPARSE_ATTENTION, Family, defaults

_LINEAR = "linear_attention"


def _decay_floor(model: Builder) -> float:
    nested = model.config.section("linear_attn_config")
    floor = nested.fields.get("gate_lower_bound", model.config.get("linear_lower_bound"))
    if floor is None:
        return -5.0 if nested.fields and nested.get("safe_gate", True) else 0.0
    if not isinstance(floor, int | float) or not floor < 0:
        raise model.config.error("linear_lower_bound", "the gate's lower bound must be a negative number")
    return floor


def record(model: Builder) -> None:
    config = model.config
    config.expect("qk_rope_head_dim", 0)
    for name in ("mhc", "index_kpool_compress", "index_kpool_always_select_tail"):
        config.expect(name, True)
    usual = lambda layer: "full_attention" if layer % 4 == 3 else _LINEAR  # noqa: E731
    kinds = config.by_layer("layer_types", model.layers, usual, _LINEAR, *SPARSE_ATTENTION)
    indexer = LightningIndexer(model, None, config.count("index_kpool"))
    mlp_block = deepseek.dense_then_sparse(model, sigmoid_route, cap=config.number("swiglu_limit"))

    def attend(x: Buffer, layer: int, prefix: str) -> None:
        if kinds[layer : layer + 1] == [_LINEAR]:
            channel_delta_net(model, x, prefix, _decay_floor(model))
        else:
            latent_attention(model, x, prefix, None, indexer=indexer.for_layer(layer), eps=model.eps)

    model.embed("model.embed_tokens")
    ConstrainedStreams(model).decoder(attend, mlp_block, head=None)
    model.head("model.norm")
    deepseek.offer_mtp_head(model, attend, mlp_block)  # which has one residual stream


GLM5_NEXT = Family(
    record,
    deepseek.GLM_MOE_DSA.defaults
    | defaults(154880, 4096, 12288, 45, 64, context=1048576, rms_norm_eps=1e-5, num_local_experts=288)
    | {"q_lora_rank": 1536, "qk_nope_head_dim": 256, "qk_rope_head_dim": 0, "index_kpool": 16, "swiglu_limit": 10.0}
    | {"linear_head_dim": 128, "linear_num_heads": 64, "linear_conv_kernel_dim": 4, "linear_lower_bound": -5.0}
    | ConstrainedStreams.DEFAULTS,
    deepseek.ALIASES,
    RENAMES | ConstrainedStreams.RENAMES,
)
