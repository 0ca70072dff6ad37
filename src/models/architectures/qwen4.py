"""Qwen4 has Qwen3.5's blocks on several gated residual streams, and its attention is sparse (QSA).

Its indexer chooses groups of tokens by their mean key. The MoE models may also have n-gram tables.
"""

from dataclasses import replace
from functools import partial

from ...kernels import ops
from ...kernels.ops import Buffer
from ..builder import Builder
from ..checkpoints.matrices import whole
from ..checkpoints.stored import Projection
from ..layers.attention import ScoreOptions, attention
from ..layers.delta_net import DeltaNetSizes, delta_net
from ..layers.draft_heads import offer_stream_head
from ..layers.indexer import IndexSizes, choose, compress, rope_of_group
from ..layers.ngram_embedding import add_ngram_embedding
from ..layers.positions import rope_settings, rope_table
from ..layers.streams import GatedStreams
from . import llama, qwen3_5
from .family import SPARSE_ATTENTION, Family, defaults

_LINEAR = "linear_attention"


def _choose(model: Builder, x: Buffer, prefix: str, sizes: IndexSizes, rope: Buffer, group_rope: Buffer) -> Buffer:
    size, pages = sizes.size, sizes.pages()
    both = whole(Projection(f"{prefix}.index_qk_proj", (sizes.heads + 1) * size, model.width))
    to_queries, to_key = (model.matrices.join([rows]) for rows in both.split(sizes.heads * size, size))
    queries, key = model.linear("index queries", x, to_queries), model.linear("index key", x, to_key, fp32=True)
    mean = compress(model, model.buffer("group key", size, fp32=True), key, sizes.stride)
    query_norm, key_norm = (model.norm_weight(f"{prefix}.{name}_layernorm", size) for name in "qk")
    model.record(ops.WriteCache(queries, pages, sizes.heads, rope, query_norm=query_norm, eps=model.eps))
    model.record(ops.WriteCache(mean, pages, 0, group_rope, key_norm=key_norm, eps=model.eps))
    return choose(model, sizes, pages, queries, None)


def record(model: Builder, has_experts: bool) -> None:
    config = model.config
    config.expect("indexer_kv_heads", 1)
    config.expect("output_gate_type", "sigmoid", "silu")
    model.norm_offset = 1.0
    interval, stride = config.count("full_attention_interval", 4), config.count("indexer_compress_ratio")
    usual = lambda layer: _LINEAR if (layer + 1) % interval else "full_attention"  # noqa: E731
    kinds = config.by_layer("layer_types", model.layers, usual, _LINEAR, *SPARSE_ATTENTION)
    index = IndexSizes.of(config, "indexer_n_heads", "indexer_head_dim", "indexer_budget", stride, unit=stride)
    sizes, gate = DeltaNetSizes.of(config), config.get("output_gate_type") or model.activation("hidden_act")
    rope = rope_table(model, rope_settings(config))
    index.check_rope(config, "indexer_head_dim", rope)
    group_rope = rope_of_group(model, rope, stride)
    model.embed("model.embed_tokens")
    streams = GatedStreams(model, "hc_count")

    def decoder_layer(prefix: str, kind: str) -> None:
        x, linear, sparse = (
            streams.read(f"{prefix}.attn_hyper_connection"),
            f"{prefix}.linear_attn",
            f"{prefix}.self_attn",
        )
        if kind == _LINEAR:
            delta_net(model, x, linear, sizes, qwen3_5.separate_inputs(model, linear, sizes), gate)
        else:
            chosen = _choose(model, x, f"{sparse}.indexer", index, rope, group_rope)
            attention(model, x, qwen3_5.gated_attention(model, sparse), ScoreOptions(rope, chosen=chosen))
        streams.write()
        x = streams.read(f"{prefix}.mlp_hyper_connection")
        if has_experts:
            qwen3_5.sparse_mlp(model, x, prefix)
        else:
            llama.gated_mlp(model)(x, 0, prefix)
        streams.write()

    def collapse(root: str) -> None:
        model.restart(streams.mixed(f"{root}.hyper_connection_mixer"))

    for layer, kind in enumerate(kinds):
        if has_experts and layer + 1 in config.get("ple_layer_ids", ()):
            add_ngram_embedding(model, streams, f"model.layers.{layer}.ple")
        decoder_layer(f"model.layers.{layer}", kind)
    collapse("model")
    model.head(None)
    offer_stream_head(
        model, "mtp_num_hidden_layers", streams, qwen3_5.MTP_NORMS, ("mtp.fc_embedding", "mtp.fc_hidden"),
        partial(decoder_layer, "mtp.layers.0", "full_attention"), partial(collapse, "mtp"),
    )  # fmt: skip


_BOTH = (
    qwen3_5.QWEN3_5.defaults
    | defaults(248320, 2048, 12288, 40, 16, context=32768, num_key_value_heads=2, partial_rotary_factor=1.0)
    | {"hc_count": 4, "hc_lowrank": 320, "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
)
QWEN4 = Family(partial(record, has_experts=False), _BOTH | {"indexer_n_heads": 16})
QWEN4_MOE = Family(
    partial(record, has_experts=True),
    _BOTH
    | {"indexer_n_heads": 4, "num_local_experts": 512, "num_experts_per_tok": 10}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    | {"ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8, "ngram_vocab_size_base": 20_000_000},
    qwen3_5.QWEN3_5_MOE.aliases,
)
QWEN4_EXP = replace(
    QWEN4_MOE, defaults={name: value for name, value in QWEN4_MOE.defaults.items() if not name.startswith("indexer_")}
)
