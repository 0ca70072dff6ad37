"""The launches of the ops that compress, choose and attend to sparse entries."""

from typing import Any

from ...sizes import ceil_div
from .. import ops
from ..step import LAST_SEEN
from . import recurrent, sparse
from .attention_work import Heads
from .common import INTERPRETED
from .launch import Call, Launch
from .step_tensors import StepTensors
from .tiles import attention_tiles, index_list_size, index_parts, power_of_two


def compress(on: StepTensors, op: ops.Compress, tokens: int) -> Launch:
    tile = power_of_two(op.out.width) if INTERPRETED else 32
    return on.launch(
        recurrent.compress, (ceil_div(op.out.width, tile), min(tokens, on.backend.limits.logit_rows)),
        **on.tensors(out=op.out, x=op.x, scores=op.scores, biases=op.biases), **on.state_arguments(op.state),
        span_count=on.count("spans"), SIZE=op.out.width, STRIDE=op.stride, GROUPS=1 + op.overlaps, TILE=tile,
        num_warps=1,
    )  # fmt: skip


def select(on: StepTensors, op: ops.Select, tokens: int) -> list[Call]:
    pages, cache, parts = op.pages, on.cache_arguments(op.pages), index_parts(tokens)
    shared: dict[str, Any] = dict(
        lists=on.scratch["index lists"], lengths=on.scratch["index lengths"], count=on.count("tokens"), parts=parts,
        last_seen=on.image_words(LAST_SEEN) if op.stops_at_last_seen else on.step("positions"), STRIDE=pages.stride,
        BUDGET=op.budget, TILE=index_list_size(op.budget), num_warps=8, num_stages=1,
    )  # fmt: skip
    has_room = on.target.has_tensor_cores and on.backend.numerics.dtype.itemsize == 2
    score = on.launch(
        sparse.score_entries, (tokens, parts), **shared, **on.tensors(queries=op.queries, weights=op.weights),
        **{name: cache[name] for name in ("key_cache", "key_scales", "table_starts", "tables", "KEY_SIZE")},
        token_spans=on.step("token_spans"), HEADS=op.heads, SLOTS=pages.slots, TILE_M=power_of_two(op.heads),
        TILE_N=64 if has_room or INTERPRETED else 16, TILE_D=power_of_two(pages.key_size),
    )  # fmt: skip
    listing = on.launch(
        sparse.list_chosen, (tokens,), **shared, **on.tensors(chosen=op.chosen), positions=on.step("positions"),
        WIDTH=op.chosen.width, EXPANSION=pages.stride if op.expands else 1,
    )  # fmt: skip
    return [score, listing]


def attend(on: StepTensors, op: ops.SparseAttention, tokens: int) -> Launch:
    pages, heads, numerics = op.pages, Heads.reading(op.pages, op.heads), on.backend.numerics
    tile = attention_tiles(
        on.target, heads.size, heads.group, numerics.dtype.itemsize, numerics.int8_cache, False
    ).short
    recent = on.cache_arguments(op.recent or pages)
    return on.launch(
        sparse.sparse_attention, (tokens, heads.kv_heads), **on.cache_arguments(pages), **tile,
        **on.tensors(out=op.out, qkv=op.qkv, chosen=op.chosen, sinks=op.sinks), recent_keys=recent["key_cache"],
        recent_values=recent["value_cache"], recent_key_scales=recent["key_scales"],
        recent_value_scales=recent["value_scales"], recent_starts=recent["table_starts"],
        token_spans=on.step("token_spans"), positions=on.step("positions"), count=on.count("tokens"),
        scale=float(op.scale), HEADS=op.heads, GROUP=heads.group, REPLICAS=heads.kv_heads // pages.kv_heads,
        STRIDE=pages.stride, SLOTS=pages.slots, WINDOW=op.recent.window if op.recent else 0, QKV_WIDTH=op.qkv.width,
        CHOSEN_WIDTH=op.chosen.width if op.chosen else 0, TILE_FRONT=power_of_two(pages.key_size - heads.size),
    )  # fmt: skip
