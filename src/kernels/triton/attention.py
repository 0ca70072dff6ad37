"""Ragged paged attention.

A tile holds the queries of some consecutive tokens for every head that shares one cache head: many for a prompt, and
few for decoding. The context is cut into splits at fixed positions, and a split into tiles of keys. Each is summed
from nothing, and the splits are merged first to last. That is done by one program, or by one for each split and then
`merge_splits`. The bits are the same every way. Scores are in units of log2.
"""

import math

import triton
import triton.language as tl

from . import attention_work as work
from .common import BLOCK, dot, follow, moved, soft_cap
from .fields import offsets_of

_ITEM, _MERGE = offsets_of(work.Item), offsets_of(work.Merge)
_SHORTEST_SPLIT, _SPLITS_A_DOUBLING = tl.constexpr(work.SHORTEST_SPLIT), tl.constexpr(work.SPLITS_A_DOUBLING)
_NO_PEAK = tl.constexpr(-1e30)
_BITS_OF_ONE = tl.constexpr(0x3F800000)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _split_end(position: tl.tensor) -> tl.tensor:
    """As `attention_work.split_end`. The exponent of a float is the power of two below it."""
    coarse = tl.cast(position // _SPLITS_A_DOUBLING, tl.float32).to(tl.int32, bitcast=True) & 0x7F800000
    size = tl.maximum(coarse.to(tl.float32, bitcast=True).to(tl.int32), _SHORTEST_SPLIT)
    return (position | (size - 1)) + 1


@triton.jit
def _nothing(ROWS: tl.constexpr, TILE_D: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The peak, total and result before any key."""
    return tl.full((ROWS,), _NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, TILE_D), tl.float32)


@triton.jit
def _merge(
    peak: tl.tensor, total: tl.tensor, result: tl.tensor, new_peak: tl.tensor, new_total: tl.tensor,
    new_result: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    highest = tl.maximum(peak, new_peak)
    old, new = tl.exp2(peak - highest), tl.exp2(new_peak - highest)
    return highest, tl.fma(total, old, new_total * new), tl.fma(result, old[:, None], new_result * new[:, None])


@triton.jit
def _averaged(peak: tl.tensor, total: tl.tensor, result: tl.tensor, sinks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    if sinks is not None:
        total += tl.exp2(tl.minimum(tl.load(sinks + heads) * _LOG2_E - peak, 120.0))
    # Rounded exactly, so that the compiler has no choice in it.
    return result * tl.div_rn(tl.full(total.shape, 1, tl.float32), total)[:, None]


@triton.jit
def _row_sums(weights: tl.tensor) -> tl.tensor:
    """Of weights from 0 to 1. A sum of floats would depend on its order, which follows the tile's layout.

    The mantissa of 1 + weight is the weight in fixed point, and integers have one sum in any order.
    """
    ones = tl.full((), _BITS_OF_ONE, tl.int32) * weights.shape[1]
    return (tl.sum((weights + 1).to(tl.int32, bitcast=True), 1) - ones).to(tl.float32) * 2.0**-23


@triton.jit
def _read_cache(
    entries: tl.tensor, entry_scales: tl.tensor, places: tl.tensor, head: tl.tensor, present: tl.tensor,
    SIZE: tl.constexpr, STRIDE: tl.constexpr, TILE_D: tl.constexpr, EDGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """SIZE elements of entries STRIDE apart. Slots past a request's end may hold anything, so they are never read."""
    slots, elements = tl.arange(0, places.shape[0]) % BLOCK, tl.arange(0, TILE_D)[None, :]
    at = moved(entries + head * (BLOCK * STRIDE), places)[:, None] + (slots[:, None] * STRIDE + elements)
    if EDGE:
        tile = tl.load(at, mask=present[:, None] & (elements < SIZE), other=0)
    else:
        tile = tl.load(at) if SIZE == TILE_D else tl.load(at, mask=elements < SIZE, other=0)
    if entry_scales is not None:
        scales = tl.load(moved(entry_scales + head * BLOCK, places) + slots, mask=present, other=0)
        tile = tile.to(tl.float32) * scales[:, None]
    return tile


@triton.jit
def _sum_keys(
    peak: tl.tensor, total: tl.tensor, result: tl.tensor, first: tl.tensor, end: tl.tensor, query: tl.tensor,
    query_front: tl.tensor, positions: tl.tensor, slope: tl.tensor, bias: tl.tensor, table: tl.tensor,
    stored_head: tl.tensor, cached_keys: tl.tensor, cached_values: tl.tensor, key_scales: tl.tensor,
    value_scales: tl.tensor, scale: float, cap: float, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    FRONT: tl.constexpr, WINDOW: tl.constexpr, AHEAD: tl.constexpr, CAPPED: tl.constexpr, TILE_N: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """One tile of them. Unless it is at an EDGE, every query sees every key."""
    TILE_D: tl.constexpr = query.shape[1]
    seen = tl.multiple_of(first, TILE_N) + tl.arange(0, TILE_N)
    present = seen < end
    places = tl.load(table + seen // BLOCK, mask=present, other=0) if EDGE else tl.load(table + seen // BLOCK)
    scores = tl.zeros((query.shape[0], TILE_N), tl.float32)
    if FRONT > 0:
        fronts = _read_cache(
            cached_keys, key_scales, places, stored_head, present, FRONT, KEY_SIZE, query_front.shape[1], EDGE
        )
        scores = dot(query_front, tl.trans(fronts.to(query.dtype)), scores)
    keys = _read_cache(
        cached_keys + FRONT, key_scales, places, stored_head, present, KEY_SIZE - FRONT, KEY_SIZE, TILE_D, EDGE
    )
    scores = dot(query, tl.trans(keys.to(query.dtype)), scores)
    distance = positions[:, None] - seen[None, :]
    if CAPPED:
        scores, scale = soft_cap(scores * scale, cap), 1.0
    if slope is not None:
        scores, scale = scores * scale - slope[:, None] * distance, 1.0
    if bias is not None:
        known = present[None, :] & (positions < end)[:, None]
        scores, scale = scores * scale + tl.load(bias[:, None] - distance, mask=known, other=0), 1.0
    if EDGE:
        visible = present[None, :] if AHEAD else distance >= 0
        if WINDOW > 0:
            visible &= (tl.abs(distance) if AHEAD else distance) < WINDOW
        scores = tl.where(visible, scores, float("-inf"))
    unit = scale * _LOG2_E
    highest = tl.maximum(peak, tl.max(scores, 1) * unit)
    weights, decay = tl.exp2(tl.fma(scores, unit, -highest[:, None])), tl.exp2(peak - highest)
    if FRONT > 0:
        values = keys
    else:
        values = _read_cache(
            cached_values, value_scales, places, stored_head, present, VALUE_SIZE, VALUE_SIZE, TILE_D, EDGE
        )
    result = dot(weights.to(query.dtype), values.to(query.dtype), result * decay[:, None])
    return highest, tl.fma(total, decay, _row_sums(weights)), result


@triton.jit
def attention(
    out: tl.tensor, qkv: tl.tensor, cached_keys: tl.tensor, cached_values: tl.tensor, key_scales: tl.tensor,
    value_scales: tl.tensor, slopes: tl.tensor, sinks: tl.tensor, biases: tl.tensor, table_starts: tl.tensor,
    tables: tl.tensor, counts: tl.tensor, items: tl.tensor, partials: tl.tensor, sums: tl.tensor, scale: float,
    cap: float, AHEAD: tl.constexpr, BIASES: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    LATENT: tl.constexpr, PARTS: tl.constexpr, QKV_WIDTH: tl.constexpr, WINDOW: tl.constexpr, CAPPED: tl.constexpr,
    SLOT_ROWS: tl.constexpr, TALL: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_D: tl.constexpr,
    TILE_FRONT: tl.constexpr, FOLLOWS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (KV_HEADS, any number). partials is [slots, KV_HEADS, SLOT_ROWS, TILE_D], and sums [..., 2].

    Each PARTS of the KV_HEADS read one stored head. A latent key is multiplied as its front, and then its value.
    """
    follow(FOLLOWS)
    FRONT: tl.constexpr = KEY_SIZE - VALUE_SIZE if LATENT else 0
    kv_head = tl.program_id(0)
    queries = tl.arange(0, TILE_M)
    elements, front = tl.arange(0, TILE_D)[None, :], tl.arange(0, TILE_FRONT)[None, :]
    heads = kv_head * GROUP + queries % GROUP
    slope = None if slopes is None else tl.load(slopes + heads)
    bias = None if biases is None else biases + heads * BIASES + BIASES // 2
    for index in tl.range(tl.program_id(1), tl.load(counts), tl.num_programs(1), disable_licm=True):
        item = items + _ITEM.WORDS * index
        first_position, tokens = tl.load(item + _ITEM.first_position), tl.load(item + _ITEM.tokens)
        table = tables + tl.load(table_starts + tl.load(item + _ITEM.span))
        begin, end = tl.load(item + _ITEM.begin), tl.load(item + _ITEM.end)
        rows, live = tl.load(item + _ITEM.first_row) + queries // GROUP, queries // GROUP < tokens
        positions = first_position + queries // GROUP
        at = qkv + (rows.to(tl.int64) * QKV_WIDTH + heads * KEY_SIZE)[:, None]
        query = tl.load(at + FRONT + elements, mask=live[:, None] & (elements < KEY_SIZE - FRONT), other=0)
        query_front = tl.load(at + front, mask=live[:, None] & (front < FRONT), other=0) if LATENT else None
        clear_begin, clear_end = begin, first_position // TILE_N * TILE_N  # the tiles that need no mask
        if AHEAD and WINDOW == 0:
            clear_end = end // TILE_N * TILE_N
        if WINDOW > 0:
            begin = tl.maximum(begin, tl.maximum(first_position - WINDOW + 1, 0) // TILE_N * TILE_N)
            clear_begin = tl.cdiv(tl.maximum(first_position + tokens - WINDOW, 0), TILE_N) * TILE_N

        peak, total, result = _nothing(TILE_M, TILE_D)
        if TALL:  # it is bound by arithmetic, so most of its tiles go without a mask
            while begin < end:
                stop = tl.minimum(_split_end(begin), end)
                own_peak, own_total, own_result = _nothing(TILE_M, TILE_D)
                clear_stop = tl.where(begin < clear_begin, begin, tl.minimum(stop, clear_end))
                for first in tl.range(begin, clear_stop, TILE_N, disable_licm=True):
                    own_peak, own_total, own_result = _sum_keys(
                        own_peak, own_total, own_result, first, end, query, query_front, positions, slope, bias, table,
                        kv_head // PARTS, cached_keys, cached_values, key_scales, value_scales, scale, cap,
                        KEY_SIZE, VALUE_SIZE, FRONT, WINDOW, AHEAD, CAPPED, TILE_N, False,
                    )  # fmt: skip
                for first in tl.range(tl.maximum(begin, clear_stop), stop, TILE_N, num_stages=1, disable_licm=True):
                    own_peak, own_total, own_result = _sum_keys(
                        own_peak, own_total, own_result, first, end, query, query_front, positions, slope, bias, table,
                        kv_head // PARTS, cached_keys, cached_values, key_scales, value_scales, scale, cap,
                        KEY_SIZE, VALUE_SIZE, FRONT, WINDOW, AHEAD, CAPPED, TILE_N, True,
                    )  # fmt: skip
                peak, total, result = _merge(peak, total, result, own_peak, own_total, own_result)
                begin = stop
        else:  # it is bound by memory, so one loop keeps its loads going from one split into the next
            own_peak, own_total, own_result = _nothing(TILE_M, TILE_D)
            for first in tl.range(begin, end, TILE_N, disable_licm=True):
                own_peak, own_total, own_result = _sum_keys(
                    own_peak, own_total, own_result, first, end, query, query_front, positions, slope, bias, table,
                    kv_head // PARTS, cached_keys, cached_values, key_scales, value_scales, scale, cap,
                    KEY_SIZE, VALUE_SIZE, FRONT, WINDOW, AHEAD, CAPPED, TILE_N, True,
                )  # fmt: skip
                if first + TILE_N >= tl.minimum(_split_end(first), end):
                    peak, total, result = _merge(peak, total, result, own_peak, own_total, own_result)
                    own_peak, own_total, own_result = _nothing(TILE_M, TILE_D)

        # Read again, so that they take no registers meanwhile.
        slot, first_row = tl.load(item + _ITEM.slot), tl.load(item + _ITEM.first_row, volatile=True)
        rows, live = first_row + queries // GROUP, queries // GROUP < tl.load(item + _ITEM.tokens, volatile=True)
        if slot < 0:
            to = out + ((rows.to(tl.int64) * GROUP * KV_HEADS + heads) * VALUE_SIZE)[:, None] + elements
            averaged = _averaged(peak, total, result, sinks, heads).to(out.dtype.element_ty)
            tl.store(to, averaged, mask=live[:, None] & (elements < VALUE_SIZE))
        elif not TALL:  # only short tiles are split
            places = (slot * KV_HEADS + kv_head) * SLOT_ROWS + queries
            tl.store(partials + places[:, None] * TILE_D + elements, result, mask=live[:, None])
            tl.store(sums + 2 * places, peak, mask=live)
            tl.store(sums + 2 * places + 1, total, mask=live)


@triton.jit
def merge_splits(
    out: tl.tensor, counts: tl.tensor, merges: tl.tensor, partials: tl.tensor, sums: tl.tensor, sinks: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SLOT_ROWS: tl.constexpr, TILE_D: tl.constexpr,
    FOLLOWS: tl.constexpr,
) -> None:  # fmt: skip
    follow(FOLLOWS)
    kv_head = tl.program_id(0)
    queries = tl.arange(0, SLOT_ROWS)
    elements, heads = tl.arange(0, TILE_D)[None, :], kv_head * GROUP + queries % GROUP
    for index in range(tl.program_id(1), tl.load(counts), tl.num_programs(1)):
        entry = merges + _MERGE.WORDS * index
        rows = (tl.load(entry + _MERGE.first_row) + queries // GROUP).to(tl.int64)
        live = queries // GROUP < tl.load(entry + _MERGE.tokens)
        first_slot = tl.load(entry + _MERGE.first_slot)
        last_slot = first_slot + tl.load(entry + _MERGE.slots)
        peak, total, result = _nothing(SLOT_ROWS, TILE_D)
        for slot in range(first_slot, last_slot, 4):
            for more in tl.static_range(4):  # unrolled, so that the loads overlap
                places = ((slot + more) * KV_HEADS + kv_head) * SLOT_ROWS + queries
                there = queries < tl.where(slot + more < last_slot, GROUP * tl.load(entry + _MERGE.tokens), 0)
                own_peak = tl.load(sums + 2 * places, mask=there, other=_NO_PEAK)
                own_total = tl.load(sums + 2 * places + 1, mask=there, other=0)
                own_result = tl.load(partials + places[:, None] * TILE_D + elements, mask=there[:, None], other=0)
                peak, total, result = _merge(peak, total, result, own_peak, own_total, own_result)
        at = out + ((rows * KV_HEADS * GROUP + heads) * SIZE)[:, None] + elements
        averaged = _averaged(peak, total, result, sinks, heads).to(out.dtype.element_ty)
        tl.store(at, averaged, mask=live[:, None] & (elements < SIZE))
