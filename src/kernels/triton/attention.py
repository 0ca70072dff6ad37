"""Ragged paged attention.

A tile holds the queries of some consecutive tokens for every head that shares one cache head. The context is
cut at multiples of SPLIT. Each split is summed from nothing, and the splits are merged first to last. That is
done by one program, or by one for each split and then `merge_splits`, and the bits are the same.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...sizes import ceil_div
from ..step import Span
from .fields import offsets_of
from .matmul import dot, soft_cap
from .rowwise import BLOCK

SPLIT_TOKENS = 256
SPLIT = tl.constexpr(SPLIT_TOKENS)
MAX_SLOTS = 512  # partial results in one step
_NO_PEAK = tl.constexpr(-1e30)


class Item(NamedTuple):
    """A tile's tokens, and the range of the context that one program sums for them."""

    first_row: int
    tokens: int
    first_position: int
    span: int
    begin: int
    end: int
    slot: int  # for its partial result, or -1 if it is whole
    padding: int = 0


class Merge(NamedTuple):
    first_row: int
    tokens: int
    first_slot: int
    slots: int


_ITEM, _MERGE = offsets_of(Item), offsets_of(Merge)


def list_work(spans: list[Span], tile_tokens: int, slot_tokens: int, split: bool) -> tuple[list[Item], list[Merge]]:
    """Only spans of up to `slot_tokens` are split."""
    items: list[Item] = []
    merges: list[Merge] = []
    row = slots = 0
    for index, span in enumerate(spans):
        count = len(span.tokens)
        end = span.start + count
        parts = ceil_div(end, SPLIT_TOKENS)
        if split and count <= slot_tokens and 1 < parts <= MAX_SLOTS - slots:
            merges.append(Merge(row, count, slots, parts))
            for begin in range(0, end, SPLIT_TOKENS):
                items.append(Item(row, count, span.start, index, begin, min(begin + SPLIT_TOKENS, end), slots))
                slots += 1
        else:
            for first in reversed(range(0, count, tile_tokens)):  # the longest start first
                tokens, position = min(tile_tokens, count - first), span.start + first
                items.append(Item(row + first, tokens, position, index, 0, position + tokens, -1))
        row += count
    return items, merges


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
def with_sinks(total: tl.tensor, peak: tl.tensor, sinks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    if sinks is not None:
        total += tl.exp(tl.minimum(tl.load(sinks + heads) - peak, 80.0))
    return total


@triton.jit
def read_cache(
    entries: tl.tensor, entry_scales: tl.tensor, blocks: tl.tensor, slots: tl.tensor, present: tl.tensor,
    SIZE: tl.constexpr, STRIDE: tl.constexpr, BLOCK_STRIDE: tl.constexpr, TILE_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """SIZE elements of entries STRIDE apart. Slots past a request's end may hold anything, so they are never read."""
    elements = tl.arange(0, TILE_D)[None, :]
    at = entries + (blocks * BLOCK_STRIDE + slots * STRIDE)[:, None] + elements
    tile = tl.load(at, mask=present[:, None] & (elements < SIZE), other=0)
    if entry_scales is not None:
        scales = tl.load(entry_scales + blocks * (BLOCK_STRIDE // 4) + slots, mask=present, other=0)
        tile = tile.to(tl.float32) * scales[:, None]
    return tile


@triton.jit
def attention(
    out: tl.tensor, qkv: tl.tensor, cached_keys: tl.tensor, cached_values: tl.tensor, key_scales: tl.tensor,
    value_scales: tl.tensor, slopes: tl.tensor, sinks: tl.tensor, table_starts: tl.tensor, tables: tl.tensor,
    counts: tl.tensor, items: tl.tensor, partials: tl.tensor, sums: tl.tensor, scale: float, cap: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    LATENT: tl.constexpr, PARTS: tl.constexpr, QKV_WIDTH: tl.constexpr, WINDOW: tl.constexpr, CAPPED: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, SLOT_ROWS: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr,
    TILE_D: tl.constexpr, TILE_FRONT: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (any number, KV_HEADS). partials is [slots, KV_HEADS, SLOT_ROWS, TILE_D], and sums [..., 2].

    Each PARTS of the KV_HEADS read one stored head. A latent key is multiplied as its front, and then its value.
    """
    FRONT: tl.constexpr = KEY_SIZE - VALUE_SIZE if LATENT else 0
    SIZE: tl.constexpr = KEY_SIZE - FRONT
    kv_head = tl.program_id(1)
    queries = tl.arange(0, TILE_M)
    elements = tl.arange(0, TILE_D)[None, :]
    heads = kv_head * GROUP + queries % GROUP
    for index in range(tl.program_id(0), tl.load(counts), tl.num_programs(0)):
        item = items + _ITEM.WORDS * index
        first_position, slot = tl.load(item + _ITEM.first_position), tl.load(item + _ITEM.slot)
        table = tables + tl.load(table_starts + tl.load(item + _ITEM.span))
        begin, end = tl.load(item + _ITEM.begin), tl.load(item + _ITEM.end)
        rows = (tl.load(item + _ITEM.first_row) + queries // GROUP).to(tl.int64)
        live = queries // GROUP < tl.load(item + _ITEM.tokens)
        positions = first_position + queries // GROUP
        at = qkv + (rows * QKV_WIDTH + heads * KEY_SIZE)[:, None]
        query = tl.load(at + FRONT + elements, mask=live[:, None] & (elements < SIZE), other=0)
        if LATENT:
            front = tl.arange(0, TILE_FRONT)[None, :]
            query_front = tl.load(at + front, mask=live[:, None] & (front < FRONT), other=0)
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
                slots, present = kv_head // PARTS * BLOCK + seen % BLOCK, seen < end
                scores = tl.zeros((TILE_M, TILE_N), tl.float32)
                if LATENT:
                    fronts = read_cache(
                        cached_keys, key_scales, blocks, slots, present, FRONT, KEY_SIZE, BLOCK_STRIDE, TILE_FRONT
                    )
                    scores = dot(query_front, tl.trans(fronts.to(query.dtype)), scores)
                keys = read_cache(
                    cached_keys + FRONT, key_scales, blocks, slots, present, SIZE, KEY_SIZE, BLOCK_STRIDE, TILE_D
                )
                scores = dot(query, tl.trans(keys.to(query.dtype)), scores) * scale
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
                if LATENT:
                    values = keys
                else:
                    values = read_cache(
                        cached_values,
                        value_scales,
                        blocks,
                        slots,
                        present,
                        VALUE_SIZE,
                        VALUE_SIZE,
                        BLOCK_STRIDE,
                        TILE_D,
                    )
                own_result = dot(weights.to(query.dtype), values.to(query.dtype), own_result * decay[:, None])
            peak, total, result = merge(peak, total, result, own_peak, own_total, own_result)

        if slot < 0:
            to = out + ((rows * GROUP * KV_HEADS + heads) * VALUE_SIZE)[:, None] + elements
            result /= tl.where(live, with_sinks(total, peak, sinks, heads), 1)[:, None]
            tl.store(to, result.to(out.dtype.element_ty), mask=live[:, None] & (elements < VALUE_SIZE))
        else:
            places = (slot * KV_HEADS + kv_head) * SLOT_ROWS + queries
            tl.store(partials + places[:, None] * TILE_D + elements, result, mask=live[:, None])
            tl.store(sums + 2 * places, peak, mask=live)
            tl.store(sums + 2 * places + 1, total, mask=live)


@triton.jit
def merge_splits(
    out: tl.tensor, counts: tl.tensor, merges: tl.tensor, partials: tl.tensor, sums: tl.tensor, sinks: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SLOT_ROWS: tl.constexpr, TILE_D: tl.constexpr,
) -> None:  # fmt: skip
    kv_head = tl.program_id(1)
    queries = tl.arange(0, SLOT_ROWS)
    elements = tl.arange(0, TILE_D)[None, :]
    for index in range(tl.program_id(0), tl.load(counts), tl.num_programs(0)):
        entry = merges + _MERGE.WORDS * index
        rows = (tl.load(entry + _MERGE.first_row) + queries // GROUP).to(tl.int64)
        live = queries // GROUP < tl.load(entry + _MERGE.tokens)
        first_slot = tl.load(entry + _MERGE.first_slot)
        peak, total = tl.full((SLOT_ROWS,), _NO_PEAK, tl.float32), tl.zeros((SLOT_ROWS,), tl.float32)
        result = tl.zeros((SLOT_ROWS, TILE_D), tl.float32)
        for slot in range(first_slot, first_slot + tl.load(entry + _MERGE.slots)):
            places = (slot * KV_HEADS + kv_head) * SLOT_ROWS + queries
            own_peak = tl.load(sums + 2 * places, mask=live, other=0)
            own_total = tl.load(sums + 2 * places + 1, mask=live, other=1)
            own_result = tl.load(partials + places[:, None] * TILE_D + elements, mask=live[:, None], other=0)
            peak, total, result = merge(peak, total, result, own_peak, own_total, own_result)
        total = with_sinks(total, peak, sinks, kv_head * GROUP + queries % GROUP)
        at = out + (((rows * KV_HEADS + kv_head) * GROUP + queries % GROUP) * SIZE)[:, None] + elements
        tl.store(at, (result / total[:, None]).to(out.dtype.element_ty), mask=live[:, None] & (elements < SIZE))
