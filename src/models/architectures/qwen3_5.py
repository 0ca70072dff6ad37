"""Qwen3-Next, Qwen3.5 and Qwen3.6 have Gated DeltaNet in most layers, and output-gated attention in the others."""

from collections.abc import Callable
from functools import partial

from ...kernels.ops import Buffer
from ..builder import Builder
from ..checkpoints.matrices import whole
from ..checkpoints.stored import Projection
from ..layers.attention import AttentionWeights, ScoreOptions, attention, attention_weights
from ..layers.delta_net import DeltaNetSizes, KeyHead, delta_net
from ..layers.draft_heads import HeadNames, offer_usual_head
from ..layers.experts import add_shared_expert
from ..layers.mlp import mlp_weights
from ..layers.positions import rope_settings, rope_table
from . import llama
from .family import Family, defaults, layer_types
from .qwen import has_experts, routed_experts

Inputs = Callable[[Builder, str, DeltaNetSizes], list[KeyHead]]
MTP_NORMS = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"


def separate_inputs(model: Builder, prefix: str, sizes: DeltaNetSizes) -> list[KeyHead]:
    keys, values = sizes.key_heads * sizes.key_size, sizes.heads * sizes.value_size
    rows = {"qkv": 2 * keys + values, "z": values, "b": sizes.heads, "a": sizes.heads}
    qkv, *others = (whole(Projection(f"{prefix}.in_proj_{name}", count, model.width)) for name, count in rows.items())
    by_head = (piece.runs(len(piece.rows) // sizes.key_heads) for piece in (*qkv.split(keys, keys, values), *others))
    return [KeyHead(*pieces) for pieces in zip(*by_head)]


def _inputs_by_head(model: Builder, prefix: str, sizes: DeltaNetSizes) -> list[KeyHead]:
    """Qwen3-Next stores all the rows of one key head together."""
    values = sizes.group * sizes.value_size
    widths = (sizes.key_size, sizes.key_size, values, values)
    qkvz = whole(Projection(f"{prefix}.in_proj_qkvz", sizes.key_heads * sum(widths), model.width)).runs(sum(widths))
    ba = whole(Projection(f"{prefix}.in_proj_ba", 2 * sizes.heads, model.width)).runs(2 * sizes.group)
    return [KeyHead(*wide.split(*widths), *narrow.runs(sizes.group)) for wide, narrow in zip(qkvz, ba)]


def gated_attention(model: Builder, prefix: str) -> AttentionWeights:
    """Returns the attention weights. In q_proj, each head's query rows are followed by its gate rows."""
    bias = bool(model.config.get("attention_bias"))
    rows = whole(Projection(f"{prefix}.q_proj", 2 * model.heads * model.head_size, model.width, bias)).runs(
        model.head_size
    )
    return attention_weights(model, prefix, bias, bias, head_norms=True)._replace(queries=rows[0::2], gates=rows[1::2])


def sparse_mlp(model: Builder, x: Buffer, prefix: str) -> None:
    config = model.config
    out = routed_experts(model, x, f"{prefix}.mlp", bool(config.get("norm_topk_prob", True)))
    shared = mlp_weights(model, f"{prefix}.mlp.shared_expert", config.count("shared_expert_intermediate_size"))
    add_shared_expert(model, out, x, shared, model.activation("hidden_act"), f"{prefix}.mlp.shared_expert_gate")
    model.end_block(out)


def record(model: Builder, inputs: Inputs, sparse: bool) -> None:
    config = model.config
    config.expect("attn_output_gate", True)
    model.norm_offset = 1.0
    interval = config.count("full_attention_interval", 4)
    types = layer_types(model, "full_attention", "linear_attention", lambda layer: (layer + 1) % interval != 0)
    sizes = DeltaNetSizes.of(config)
    rope = rope_table(model, rope_settings(config))
    dense_mlp = llama.gated_mlp(model)

    def decoder_layer(prefix: str, kind: str, is_sparse: bool) -> None:
        x = model.norm(f"{prefix}.input_layernorm")
        if kind == "full_attention":
            attention(model, x, gated_attention(model, f"{prefix}.self_attn"), ScoreOptions(rope))
        else:
            delta_net(model, x, f"{prefix}.linear_attn", sizes, inputs(model, f"{prefix}.linear_attn", sizes))
        x = model.norm(f"{prefix}.post_attention_layernorm")
        if is_sparse:
            sparse_mlp(model, x, prefix)
        else:
            dense_mlp(x, 0, prefix)

    model.embed("model.embed_tokens")
    for layer, kind in enumerate(types):
        decoder_layer(f"model.layers.{layer}", kind, sparse and has_experts(config, layer))
    model.head("model.norm")
    head = partial(decoder_layer, "mtp.layers.0", "full_attention", sparse)
    offer_usual_head(model, "mtp_num_hidden_layers", HeadNames(*MTP_NORMS, "mtp.fc", "mtp.norm"), "model.norm", head)


_ALL = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_SPARSE = _ALL | {"num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_ALIASES = {"num_experts": "num_local_experts"}
QWEN3_5 = Family(
    partial(record, inputs=separate_inputs, sparse=False),
    defaults(248320, 4096, 12288, 32, 16, context=32768, num_key_value_heads=4) | _ALL,
)
QWEN3_5_MOE = Family(
    partial(record, inputs=separate_inputs, sparse=True),
    defaults(248320, 2048, 0, 40, 16, context=32768, num_local_experts=256, num_experts_per_tok=8) | _SPARSE,
    _ALIASES,
)
QWEN3_NEXT = Family(
    partial(record, inputs=_inputs_by_head, sparse=True),
    defaults(151936, 2048, 5632, 48, 16, context=32768, num_local_experts=512, num_experts_per_tok=10) | _SPARSE,
    _ALIASES,
)
