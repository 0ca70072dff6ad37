"""DeepSeek V4 has compressed attention on several residual streams. Its first layers route to experts by token id."""

from functools import cache, partial

import torch

from ...errors import ModelError
from ...kernels import ops
from ...kernels.encoding import Rows
from ...kernels.ops import Buffer
from ...kernels.weights import Matrix
from ..builder import Builder
from ..config import ModelConfig
from ..layers.compressed_attention import Compression, compressed_attention
from ..layers.draft_heads import offer_stream_head
from ..layers.experts import add_shared_expert, expert_weights, experts, route, routed_scales, spelled_names
from ..layers.indexer import rope_of_group
from ..layers.mlp import NUMBERED_NAMES, mlp_weights
from ..layers.positions import rope_settings, rope_table
from ..layers.streams import ConstrainedStreams
from . import deepseek
from .family import Family, defaults

_SLIDING, _SPARSE, _HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"


def _rope(model: Builder, kind: str) -> Buffer:
    """Published configs have one set of settings. Its scaling is for the layers that compress."""
    config = model.config
    if not (own := config.section("rope_parameters").section(kind).fields):
        scaling = config.section("rope_parameters").fields | config.section("rope_scaling").fields
        own = {"attention_factor": 1.0} | scaling if kind == "compress" else {}
        own["rope_theta"] = config.number("compress_rope_theta" if kind == "compress" else "rope_theta")
        rotated = config.count("qk_rope_head_dim", max(2, model.head_size // 8))
        own["partial_rotary_factor"] = config.number("partial_rotary_factor", rotated / model.head_size)
    fields = {"max_position_embeddings": config.get("max_position_embeddings"), "rope_parameters": own}
    return rope_table(model, rope_settings(ModelConfig(config.model, fields)))


def _layer_kinds(model: Builder) -> list[str]:
    def usual(layer: int) -> str:
        return _SPARSE if layer > 2 and layer % 2 else _HEAVY

    if model.config.get("compress_ratios") and not model.config.get("layer_types"):
        ratios = model.config.by_layer("compress_ratios", model.layers, usual, 0, 4, 128)
        return [{0: _SLIDING, 4: _SPARSE, 128: _HEAVY}[ratio] for ratio in ratios]
    return model.config.by_layer("layer_types", model.layers, usual, _SLIDING, _SPARSE, _HEAVY)


def _assigned_experts(model: Builder, name: str) -> Buffer:
    """Records how often the table of experts by token lists each expert for this token."""
    count, top_k = model.config.count("num_local_experts"), model.config.count("num_experts_per_tok")
    if model.tensors.all:
        model.tensors.take(name, model.vocabulary, top_k, dtypes=(torch.int64, torch.int32))

    def read(start: int, stop: int) -> Rows:
        listed = model.tensors.all[name].read(slice(start, stop)).long()
        if listed.min() < 0 or listed.max() >= count:
            raise ModelError(f"{name} of {model.config.model} lists an expert that is not among the {count}.")
        return Rows(torch.zeros(len(listed), count).scatter_add_(1, listed, torch.ones(listed.shape)))

    model.record(
        ops.Embed(assigned := model.buffer("assigned", count, fp32=True), Matrix(model.vocabulary, count, read))
    )
    return assigned


def _experts(model: Builder, x: Buffer, prefix: str, by_token: bool) -> None:
    config, size, cap = model.config, model.config.count("moe_intermediate_size"), model.config.number("swiglu_limit")
    router, routed = f"{prefix}.gate", f"{prefix}.experts"
    rule = {"normalize": True, "scoring": config.get("scoring_func"), "scales": routed_scales(model), "eps": 1e-20}
    if by_token:
        rule["assigned"] = _assigned_experts(model, f"{router}.tid2eid")
    else:
        rule["bias"] = model.matrices.vector(f"{router}.e_score_correction_bias", config.count("num_local_experts"))
    weights = expert_weights(model, routed, size, spelled_names(model, routed, NUMBERED_NAMES))
    out = experts(model, x, route(model, x, router, **rule), weights, "clamped_silu", cap)
    add_shared_expert(model, out, x, mlp_weights(model, f"{prefix}.shared_experts", size), "clamped_silu", cap=cap)
    model.end_block(out)


def record(model: Builder) -> None:
    config = model.config
    config.expect("scoring_func", "sqrtsoftplus", "sigmoid")
    config.expect("hidden_act", "silu")
    config.expect("n_shared_experts", 1)
    config.expect("mlp_bias", False)
    kinds, hashed = _layer_kinds(model), config.count("num_hash_layers", 0)
    routers = config.by_layer(
        "mlp_layer_types", model.layers, lambda n: "hash_moe" if n < hashed else "moe", "hash_moe", "moe"
    )
    main_rope, rope = _rope(model, "main"), _rope(model, "compress")

    @cache
    def compression(kind: str) -> Compression:
        field, usual = ("compress_rate_csa", 4) if kind == _SPARSE else ("compress_rate_hca", 128)
        stride = config.count(field, config.section("compress_rates").count(kind, usual))
        return Compression(stride, rope_of_group(model, rope, stride), is_indexed=kind == _SPARSE)

    def attend(x: Buffer, layer: int, prefix: str) -> None:
        if layer < model.layers and kinds[layer] != _SLIDING:
            compressed_attention(model, x, prefix, rope, compression(kinds[layer]))
        else:
            compressed_attention(model, x, prefix, main_rope, None)

    def mlp_block(x: Buffer, layer: int, prefix: str) -> None:
        _experts(model, x, f"{prefix}.mlp", by_token=routers[layer : layer + 1] == ["hash_moe"])

    def end_head() -> str:
        streams.collapse("mtp.0.hc_head")
        return "mtp.0.norm"

    model.embed("model.embed_tokens")
    streams = ConstrainedStreams(model)
    streams.decoder(attend, mlp_block, "model.hc_head")
    model.head("model.norm")
    offer_stream_head(
        model, "num_nextn_predict_layers", streams, ("mtp.0.enorm", "mtp.0.hnorm"), ("mtp.0.e_proj", "mtp.0.h_proj"),
        partial(streams.layer, attend, mlp_block, model.layers, "mtp.0"), end_head,
    )  # fmt: skip


_LAYERS = {
    "attn": "self_attn", "ffn": "mlp", "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
    "embed": "embed_tokens", "wq_a": "q_a_proj", "wq_b": "q_b_proj", "q_norm": "q_a_norm", "wkv": "kv_proj",
    "wgate": "gate_proj", "wo_a": "o_a_proj", "wo_b": "o_b_proj", "attn_sink": "sinks", "ape": "position_bias",
    "gate.bias": "gate.e_score_correction_bias", "shared_experts.w1": "shared_experts.gate_proj",
    "shared_experts.w2": "shared_experts.down_proj", "shared_experts.w3": "shared_experts.up_proj",
}  # fmt: skip
DEEPSEEK_V4 = Family(
    record,
    defaults(129280, 4096, 0, 43, 64, context=1048576, num_key_value_heads=1, head_dim=512, sliding_window=128)
    | {"q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "rope_theta": 1e4, "compress_rope_theta": 1.6e5}
    | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "num_hash_layers": 3, "swiglu_limit": 10.0}
    | {"moe_intermediate_size": 2048, "num_local_experts": 256, "num_experts_per_tok": 6}
    | {"scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5}
    | ConstrainedStreams.DEFAULTS,
    deepseek.ALIASES,
    renames={
        r"^head\.": "lm_head.",
        r"^(?!model\.|lm_head\.|mtp\.)": "model.",
        r"(\.w\w+|_proj)\.scale$": r"\1.weight_scale",
        r"\.hc_head_": ".hc_head.hc_",
        r"attn\.indexer\.(compressor\.)?": "attn.compressor.indexer.",
        r"indexer\.weights_proj": "indexer.scorer.weights_proj",
        r"(attn|compressor|indexer)\.norm\.": r"\1.kv_norm.",
        **{rf"\.{published}\b": f".{held}" for published, held in _LAYERS.items()},
        **ConstrainedStreams.RENAMES,
    },
)
