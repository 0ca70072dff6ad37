"""Multi-head latent attention (MLA) caches one latent vector per token, from which all keys and values derive.

The keys and values are never materialized. Each head's key projection is absorbed into its query, and its value
projection is applied to its output. All heads therefore attend to one key: the RoPE part followed by the latent vector,
which is also the value.
"""

from collections.abc import Callable

from ...kernels import ops
from ...kernels.ops import Buffer
from ...kernels.storage import Pages
from ...kernels.weights import Matrix
from ..builder import Builder
from ..checkpoints.matrices import Piece, whole
from ..checkpoints.stored import Projection
from .attention import project_heads

_EPS = 1e-6  # MLA's two internal norms use this in most families, whatever the config says
Indexer = Callable[[Buffer, Buffer, str], Buffer]  # takes the block's input, the queries' input and the block's prefix


def latent_attention(
    model: Builder,
    x: Buffer,
    prefix: str,
    rope: Buffer | None,
    gain: float = 1.0,
    indexer: Indexer | None = None,
    eps: float = _EPS,
) -> None:
    """Records an MLA block. `gain` multiplies the usual softmax scale. With an `indexer`, attention is sparse."""
    config, join = model.config, model.matrices.join
    plain, rotated, value = (
        config.count("qk_nope_head_dim"),
        config.count("qk_rope_head_dim", 0),
        config.count("v_head_dim"),
    )
    rank, bias = config.count("kv_lora_rank"), bool(config.get("attention_bias"))
    if rank % 2:
        raise config.unimplemented("kv_lora_rank", "only even ranks")
    size = config.at_most("kv_lora_rank", rotated + rank, ops.MAX_HEAD)
    heads = model.shard.heads(model.heads, 1)[0]
    own = slice(heads.start, heads.stop)
    qkv = model.buffer("qkv", (len(heads) + 1) * size)

    def place(part: Buffer, start: int, runs: int = 1) -> None:
        model.record(ops.Copy(qkv, part, part.width // runs, start=start, runs=runs, step=size))

    def paired(piece: Piece) -> list[Piece]:
        """De-interleaves RoPE pairs, because the kernels pair element i of the first half with i of the second."""
        return piece.deinterleaved() if config.get("rope_interleave", True) else [piece]

    def by_head(role: str, x: Buffer, weights: list[Matrix]) -> Buffer:
        out = model.buffer(role, len(weights) * weights[0].rows)
        model.record(ops.HeadLinear(out, x, weights))
        return out

    expansions = whole(Projection(f"{prefix}.kv_b_proj", model.heads * (plain + value), rank)).runs(plain + value)[own]
    to_keys = model.each(expansions, lambda head: model.matrices.transposed(head.split(plain, value)[0]))
    to_values = model.each(expansions, lambda head: join(head.split(plain, value)[1:], role="small"))

    query_input, queries = _query_projection(model, x, prefix, model.heads * (plain + rotated), eps)
    chosen = indexer(x, query_input, prefix) if indexer else None
    plain_rows, rotated_rows = zip(*(head.split(plain, rotated) for head in queries.runs(plain + rotated)[own]))
    if rotated:
        rotated_queries = join([half for rows in rotated_rows for half in paired(rows)])
        place(model.linear("rotated", query_input, rotated_queries), 0, len(heads))
    plain_queries = model.linear("plain", query_input, join(list(plain_rows)))
    place(by_head("latent queries", plain_queries, to_keys), rotated, len(heads))

    latent_rows, key_rows = whole(Projection(f"{prefix}.kv_a_proj_with_mqa", size, model.width, bias)).split(
        rank, rotated
    )
    if rotated:
        place(model.linear("rotated", x, join(paired(key_rows))), len(heads) * size)
    latent = model.linear("low rank", x, join([latent_rows]))
    place(model.normalized("latent", latent, f"{prefix}.kv_a_layernorm", eps), len(heads) * size + rotated)

    pages = Pages(1, size, rank, latent=True, sparse=bool(chosen))
    attended = model.buffer("attended", len(heads) * rank)
    model.record(ops.WriteCache(qkv, pages, len(heads), rope))
    shared = attended, qkv, pages, len(heads), gain * (plain + rotated) ** -0.5
    model.record(ops.SparseAttention(*shared, chosen) if chosen else ops.Attention(*shared))
    output = Projection(f"{prefix}.o_proj", model.width, model.heads * value, bias)
    model.end_block(project_heads(model, by_head("values", attended, to_values), output, heads))


def _query_projection(model: Builder, x: Buffer, prefix: str, rows: int, eps: float) -> tuple[Buffer, Piece]:
    """Returns the query projection's input and weight, after recording its low-rank stage if it has one."""
    rank = model.config.count("q_lora_rank", 0)
    if not rank:
        return x, whole(Projection(f"{prefix}.q_proj", rows, model.width))
    down = whole(Projection(f"{prefix}.q_a_proj", rank, model.width, bool(model.config.get("attention_bias"))))
    narrow = model.linear("low rank", x, model.matrices.join([down]))
    normed = model.normalized("query latent", narrow, f"{prefix}.q_a_layernorm", eps)
    return normed, whole(Projection(f"{prefix}.q_b_proj", rows, rank))
