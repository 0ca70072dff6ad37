"""Ragged paged attention.

A tile holds the queries of some consecutive tokens for every head that shares one cache head. The context is
cut at multiples of SPLIT. Each split is summed from nothing, and the splits are merged first to last. That is
done by one program, or by one for each split and then `merge_splits`, and the bits are the same.
"""

from array import array

import triton
import triton.language as tl

from ...sizes import ceil_div
from ..step import Span
from .matmul import dot, soft_cap
from .rowwise import BLOCK

SPLIT_TOKENS = 256
SPLIT = tl.constexpr(SPLIT_TOKENS)
MAX_SLOTS = 512  # partial results in one step
ITEM_WORDS, MERGE_WORDS = 8, 4
_NO_PEAK = tl.constexpr(-1e30)


def list_work(spans: list[Span], tile_tokens: int, slot_tokens: int, split: bool) -> tuple["array[int]", "array[int]"]:
    """Items: first row, tokens, first position, table, the range of the context, and a slot or -1.

    Merges: first row, tokens, first slot and slots. Only spans of up to `slot_tokens` are split.
    """
    items: list[int] = []
    merges: list[int] = []
    row = table = slots = 0
    for span in spans:
        count = len(span.tokens)
        end = span.start + count
        parts = ceil_div(end, SPLIT_TOKENS)
        if split and count <= slot_tokens and 1 < parts <= MAX_SLOTS - slots:
            merges += (row, count, slots, parts)
            for begin in range(0, end, SPLIT_TOKENS):
                items += (row, count, span.start, table, begin, min(begin + SPLIT_TOKENS, end), slots, 0)
                slots += 1
        else:
            for first in reversed(range(0, count, tile_tokens)):  # the longest start first
                tokens = min(tile_tokens, count - first)
                items += (row + first, tokens, span.start + first, table, 0, span.start + first + tokens, -1, 0)
        row += count
        table += len(span.blocks)
    return array("i", items), array("i", merges)


@triton.jit
def merge(
    peak: tl.tensor,
    total: tl.tensor,
    result: tl.tensor,
    new_peak: tl.tensor,
    new_total: tl.tensor,
    new_result: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    highest = tl.maximum(peak, new_peak)
    old, new = tl.exp(peak - highest), tl.exp(new_peak - highest)
    return highest, total * old + new_total * new, result * old[:, None] + new_result * new[:, None]


@triton.jit
def read_cache(
    entries: tl.tensor, entry_scales: tl.tensor, blocks: tl.tensor, slots: tl.tensor, present: tl.tensor,
    SIZE: tl.constexpr, BLOCK_STRIDE: tl.constexpr, TILE_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Slots past a request's end may hold anything, so they are never read."""
    elements = tl.arange(0, TILE_D)[None, :]
    at = entries + (blocks * BLOCK_STRIDE + slots * SIZE)[:, None] + elements
    tile = tl.load(at, mask=present[:, None] & (elements < SIZE), other=0)
    if entry_scales is not None:
        scales = tl.load(entry_scales + blocks * (BLOCK_STRIDE // 4) + slots, mask=present, other=0)
        tile = tile.to(tl.float32) * scales[:, None]
    return tile


@triton.jit
def attention(
    out: tl.tensor, qkv: tl.tensor, entries: tl.tensor, entry_scales: tl.tensor, slopes: tl.tensor, tables: tl.tensor,
    counts: tl.tensor, items: tl.tensor, partials: tl.tensor, sums: tl.tensor, scale: float, cap: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr, CAPPED: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, SLOT_ROWS: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (any number, KV_HEADS). partials is [slots, KV_HEADS, SLOT_ROWS, TILE_D], and sums [..., 2]."""
    kv_head, queries, elements = tl.program_id(1), tl.arange(0, TILE_M), tl.arange(0, TILE_D)[None, :]
    heads = kv_head * GROUP + queries % GROUP
    for index in range(tl.program_id(0), tl.load(counts), tl.num_programs(0)):
        item = items + 8 * index
        first_position, table = tl.load(item + 2), tables + tl.load(item + 3)
        begin, end, slot = tl.load(item + 4), tl.load(item + 5), tl.load(item + 6)
        rows, live = (tl.load(item) + queries // GROUP).to(tl.int64), queries // GROUP < tl.load(item + 1)
        positions, inside = first_position + queries // GROUP, live[:, None] & (elements < SIZE)
        query = tl.load(
            qkv + ((rows * (GROUP + 2) * KV_HEADS + heads) * SIZE)[:, None] + elements, mask=inside, other=0
        )
        if WINDOW > 0:
            begin = tl.maximum(begin, tl.maximum(first_position - WINDOW + 1, 0) // TILE_N * TILE_N)

        peak, total = tl.full((TILE_M,), _NO_PEAK, tl.float32), tl.zeros((TILE_M,), tl.float32)
        result = tl.zeros((TILE_M, TILE_D), tl.float32)
        for split in range(begin // SPLIT * SPLIT, end, SPLIT):
            own_peak, own_total = tl.full((TILE_M,), _NO_PEAK, tl.float32), tl.zeros((TILE_M,), tl.float32)
            own_result = tl.zeros((TILE_M, TILE_D), tl.float32)
            for first in range(tl.maximum(split, begin), tl.minimum(split + SPLIT, end), TILE_N):
                seen = first + tl.arange(0, TILE_N)
                blocks = tl.load(table + seen // BLOCK, mask=seen < end, other=0).to(tl.int64)
                slots = kv_head * BLOCK + seen % BLOCK
                keys = read_cache(entries, entry_scales, blocks, slots, seen < end, SIZE, BLOCK_STRIDE, TILE_D)
                scores = dot(query, tl.trans(keys.to(query.dtype)), tl.zeros((TILE_M, TILE_N), tl.float32)) * scale
                distance = positions[:, None] - seen[None, :]
                if CAPPED:
                    scores = soft_cap(scores, cap)
                if slopes is not None:
                    scores -= tl.load(slopes + heads)[:, None] * distance
                visible = (distance >= 0) & (distance < WINDOW) if WINDOW > 0 else distance >= 0
                scores = tl.where(visible, scores, float("-inf"))
                highest = tl.maximum(own_peak, tl.max(scores, 1))
                weights, decay = tl.exp(scores - highest[:, None]), tl.exp(own_peak - highest)
                own_peak, own_total = highest, own_total * decay + tl.sum(weights, 1)
                slots += KV_HEADS * BLOCK
                values = read_cache(entries, entry_scales, blocks, slots, seen < end, SIZE, BLOCK_STRIDE, TILE_D)
                own_result = dot(weights.to(query.dtype), values.to(query.dtype), own_result * decay[:, None])
            peak, total, result = merge(peak, total, result, own_peak, own_total, own_result)

        if slot < 0:
            at = out + ((rows * GROUP * KV_HEADS + heads) * SIZE)[:, None] + elements
            tl.store(at, (result / tl.where(live, total, 1)[:, None]).to(out.dtype.element_ty), mask=inside)
        else:
            places = (slot * KV_HEADS + kv_head) * SLOT_ROWS + queries
            tl.store(partials + places[:, None] * TILE_D + elements, result, mask=live[:, None])
            tl.store(sums + 2 * places, peak, mask=live)
            tl.store(sums + 2 * places + 1, total, mask=live)


@triton.jit
def merge_splits(
    out: tl.tensor, counts: tl.tensor, merges: tl.tensor, partials: tl.tensor, sums: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SLOT_ROWS: tl.constexpr, TILE_D: tl.constexpr,
) -> None:  # fmt: skip
    kv_head, queries, elements = tl.program_id(1), tl.arange(0, SLOT_ROWS), tl.arange(0, TILE_D)[None, :]
    for index in range(tl.program_id(0), tl.load(counts), tl.num_programs(0)):
        entry = merges + 4 * index
        rows, live = (tl.load(entry) + queries // GROUP).to(tl.int64), queries // GROUP < tl.load(entry + 1)
        peak, total = tl.full((SLOT_ROWS,), _NO_PEAK, tl.float32), tl.zeros((SLOT_ROWS,), tl.float32)
        result = tl.zeros((SLOT_ROWS, TILE_D), tl.float32)
        for slot in range(tl.load(entry + 2), tl.load(entry + 2) + tl.load(entry + 3)):
            places = (slot * KV_HEADS + kv_head) * SLOT_ROWS + queries
            own_peak = tl.load(sums + 2 * places, mask=live, other=0)
            own_total = tl.load(sums + 2 * places + 1, mask=live, other=1)
            own_result = tl.load(partials + places[:, None] * TILE_D + elements, mask=live[:, None], other=0)
            peak, total, result = merge(peak, total, result, own_peak, own_total, own_result)
        at = out + (((rows * KV_HEADS + kv_head) * GROUP + queries % GROUP) * SIZE)[:, None] + elements
        tl.store(at, (result / total[:, None]).to(out.dtype.element_ty), mask=live[:, None] & (elements < SIZE))
