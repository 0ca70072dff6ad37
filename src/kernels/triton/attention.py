"""Paged attention over a ragged batch, with a batch-invariant online softmax.

A query tile holds consecutive tokens, for all query heads that share a KV head. A tall tile has many tokens, for
prefill, and a short tile has few, for decode. The context is cut into splits at fixed positions, and a split into tiles
of keys. Each split is summed from zero, tile by tile, and the splits are merged first to last. Either one program does
all of that, or each split gets a program and `merge_splits` follows. The results are bit-identical either way.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import attention_work as work
from .common import BLOCK, at_offset, await_previous_kernel, dot, soft_cap
from .fields import offsets_of
from .softmax import EMPTY_MAX, LOG2_E, Softmax, empty_softmax, merge_softmax, normalize, row_sums

_ITEM, _MERGE = offsets_of(work.Item), offsets_of(work.Merge)
_SHORTEST_SPLIT, _SPLITS_PER_DOUBLING = tl.constexpr(work.SHORTEST_SPLIT), tl.constexpr(work.SPLITS_PER_DOUBLING)


class _Queries(NamedTuple):
    tile: tl.tensor
    front: tl.tensor  # the elements that multiply the front of a latent key
    positions: tl.tensor
    last_seen: tl.tensor  # the last position that each query attends to, where that may be past its own
    slope: tl.tensor  # ALiBi
    bias: tl.tensor  # points at each query's relative position bias for distance 0


class _Cache(NamedTuple):
    block_table: tl.tensor
    key_cache: tl.tensor
    value_cache: tl.tensor
    key_scales: tl.tensor
    value_scales: tl.tensor


@triton.jit
def _split_end(position: tl.tensor) -> tl.tensor:
    """Mirrors `attention_work.split_end`. Clearing a float's mantissa rounds it down to a power of two."""
    coarse = tl.cast(position // _SPLITS_PER_DOUBLING, tl.float32).to(tl.int32, bitcast=True) & 0x7F800000
    size = tl.maximum(coarse.to(tl.float32, bitcast=True).to(tl.int32), _SHORTEST_SPLIT)
    return (position | (size - 1)) + 1


@triton.jit
def _read_cache(
    entries: tl.tensor, entry_scales: tl.tensor, blocks: tl.tensor, head: tl.tensor, present: tl.tensor,
    SIZE: tl.constexpr, STRIDE: tl.constexpr, TILE_D: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads SIZE elements of keys or values that lie STRIDE apart. `blocks` has the offset of each one's block.

    Slots past a request's end may hold anything, so they are never read.
    """
    slots, elements = tl.arange(0, blocks.shape[0]) % BLOCK, tl.arange(0, TILE_D)[None, :]
    at = at_offset(entries + head * (BLOCK * STRIDE), blocks)[:, None] + (slots[:, None] * STRIDE + elements)
    if MASKED:
        tile = tl.load(at, mask=present[:, None] & (elements < SIZE), other=0)
    else:
        tile = tl.load(at) if SIZE == TILE_D else tl.load(at, mask=elements < SIZE, other=0)
    if entry_scales is not None:
        scales = tl.load(at_offset(entry_scales + head * BLOCK, blocks) + slots, mask=present, other=0)
        tile = tile.to(tl.float32) * scales[:, None]
    return tile


@triton.jit
def _add_keys(
    softmax: Softmax, queries: _Queries, cache: _Cache, head: tl.tensor, first: tl.tensor, end: tl.tensor,
    scale: float, cap: float, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, FRONT: tl.constexpr,
    WINDOW: tl.constexpr, BIDIRECTIONAL: tl.constexpr, CAPPED: tl.constexpr, TILE_N: tl.constexpr, MASKED: tl.constexpr,
) -> Softmax:  # fmt: skip
    """Adds the TILE_N keys from position `first` to the softmax. Unless MASKED, every query attends to all of them."""
    TILE_D: tl.constexpr = queries.tile.shape[1]
    DTYPE: tl.constexpr = queries.tile.dtype
    positions = tl.multiple_of(first, TILE_N) + tl.arange(0, TILE_N)
    present = positions < end
    entries = cache.block_table + positions // BLOCK
    blocks = tl.load(entries, mask=present, other=0) if MASKED else tl.load(entries)
    scores = tl.zeros((queries.tile.shape[0], TILE_N), tl.float32)
    if FRONT > 0:
        fronts = _read_cache(
            cache.key_cache, cache.key_scales, blocks, head, present,
            SIZE=FRONT, STRIDE=KEY_SIZE, TILE_D=queries.front.shape[1], MASKED=MASKED,
        )  # fmt: skip
        scores = dot(queries.front, tl.trans(fronts.to(DTYPE)), scores)
    keys = _read_cache(
        cache.key_cache + FRONT, cache.key_scales, blocks, head, present,
        SIZE=KEY_SIZE - FRONT, STRIDE=KEY_SIZE, TILE_D=TILE_D, MASKED=MASKED,
    )  # fmt: skip
    scores = dot(queries.tile, tl.trans(keys.to(DTYPE)), scores)
    distance = queries.positions[:, None] - positions[None, :]
    if CAPPED:
        scores, scale = soft_cap(scores * scale, cap), 1.0
    if queries.slope is not None:
        scores, scale = scores * scale - queries.slope[:, None] * distance, 1.0
    if queries.bias is not None:
        in_range = present[None, :] & (queries.positions < end)[:, None]
        scores, scale = scores * scale + tl.load(queries.bias[:, None] - distance, mask=in_range, other=0), 1.0
    if MASKED:
        if queries.last_seen is not None:
            visible = positions[None, :] <= queries.last_seen[:, None]
        else:
            visible = present[None, :] if BIDIRECTIONAL else distance >= 0
        if WINDOW > 0:
            visible &= (tl.abs(distance) if BIDIRECTIONAL else distance) < WINDOW
        scores = tl.where(visible, scores, float("-inf"))
    log2_scale = scale * LOG2_E
    highest = tl.maximum(softmax.max, tl.max(scores, 1) * log2_scale)
    weights, rescale = tl.exp2(tl.fma(scores, log2_scale, -highest[:, None])), tl.exp2(softmax.max - highest)
    if FRONT > 0:
        values = keys
    else:
        values = _read_cache(
            cache.value_cache, cache.value_scales, blocks, head, present,
            SIZE=VALUE_SIZE, STRIDE=VALUE_SIZE, TILE_D=TILE_D, MASKED=MASKED,
        )  # fmt: skip
    accumulator = dot(weights.to(DTYPE), values.to(DTYPE), softmax.accumulator * rescale[:, None])
    return Softmax(highest, tl.fma(softmax.denominator, rescale, row_sums(weights)), accumulator)


@triton.jit
def attention(
    out: tl.tensor, qkv: tl.tensor, key_cache: tl.tensor, value_cache: tl.tensor, key_scales: tl.tensor,
    value_scales: tl.tensor, slopes: tl.tensor, sinks: tl.tensor, biases: tl.tensor, table_starts: tl.tensor,
    tables: tl.tensor, count: tl.tensor, items: tl.tensor, accumulators: tl.tensor, statistics: tl.tensor, scale: float,
    cap: float, last_seen: tl.tensor, BIDIRECTIONAL: tl.constexpr, BIASES: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    LATENT: tl.constexpr, REPLICAS: tl.constexpr, QKV_WIDTH: tl.constexpr, WINDOW: tl.constexpr, CAPPED: tl.constexpr,
    SLOT_ROWS: tl.constexpr, TALL: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_D: tl.constexpr,
    TILE_FRONT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Runs `count` work items. The grid is (KV_HEADS, any number), and its second axis strides over the items.

    A row of qkv begins with KV_HEADS * GROUP queries, and out is [tokens, KV_HEADS * GROUP, VALUE_SIZE]. A KV cache
    block is [KV_HEADS / REPLICAS, BLOCK, size], so REPLICAS consecutive programs read one cached head. A LATENT (MLA)
    key is a front followed by the value, and its score sums the front first.

    An item with a slot writes its unfinished softmax there, not to out. accumulators is
    [slots, KV_HEADS, SLOT_ROWS, TILE_D], and statistics is [slots, KV_HEADS, SLOT_ROWS, max or denominator].
    """
    await_previous_kernel(PDL)
    FRONT: tl.constexpr = KEY_SIZE - VALUE_SIZE if LATENT else 0
    kv_head = tl.program_id(0)
    lanes = tl.arange(0, TILE_M)
    elements, front = tl.arange(0, TILE_D)[None, :], tl.arange(0, TILE_FRONT)[None, :]
    heads = kv_head * GROUP + lanes % GROUP
    slope = None if slopes is None else tl.load(slopes + heads)
    bias = None if biases is None else biases + heads * BIASES + BIASES // 2
    for index in tl.range(tl.program_id(1), tl.load(count), tl.num_programs(1), disable_licm=True):
        item = items + _ITEM.WORDS * index
        first_position, tokens = tl.load(item + _ITEM.first_position), tl.load(item + _ITEM.tokens)
        block_table = tables + tl.load(table_starts + tl.load(item + _ITEM.span))
        cache = _Cache(block_table, key_cache, value_cache, key_scales, value_scales)
        begin, end = tl.load(item + _ITEM.begin), tl.load(item + _ITEM.end)
        rows, valid = tl.load(item + _ITEM.first_row) + lanes // GROUP, lanes // GROUP < tokens
        positions = first_position + lanes // GROUP
        at = qkv + (rows.to(tl.int64) * QKV_WIDTH + heads * KEY_SIZE)[:, None]
        query = tl.load(at + FRONT + elements, mask=valid[:, None] & (elements < KEY_SIZE - FRONT), other=0)
        query_front = tl.load(at + front, mask=valid[:, None] & (front < FRONT), other=0) if LATENT else None
        seen = None if last_seen is None else tl.load(last_seen + rows, mask=valid, other=0)
        queries = _Queries(tile=query, front=query_front, positions=positions, last_seen=seen, slope=slope, bias=bias)
        unmasked_begin, unmasked_end = begin, first_position // TILE_N * TILE_N
        if last_seen is not None:
            unmasked_end = (tl.load(last_seen + tl.load(item + _ITEM.first_row)) + 1) // TILE_N * TILE_N
        if BIDIRECTIONAL and WINDOW == 0:
            unmasked_end = end // TILE_N * TILE_N
        if WINDOW > 0:
            begin = tl.maximum(begin, tl.maximum(first_position - WINDOW + 1, 0) // TILE_N * TILE_N)
            unmasked_begin = tl.cdiv(tl.maximum(first_position + tokens - WINDOW, 0), TILE_N) * TILE_N

        merged = empty_softmax(TILE_M, TILE_D)
        if TALL:  # Prefill is compute-bound, so most key tiles skip the mask.
            while begin < end:
                stop = tl.minimum(_split_end(begin), end)
                split = empty_softmax(TILE_M, TILE_D)
                unmasked_stop = tl.where(begin < unmasked_begin, begin, tl.minimum(stop, unmasked_end))
                for first in tl.range(begin, unmasked_stop, TILE_N, disable_licm=True):
                    split = _add_keys(
                        split, queries, cache, head=kv_head // REPLICAS, first=first, end=end, scale=scale, cap=cap,
                        KEY_SIZE=KEY_SIZE, VALUE_SIZE=VALUE_SIZE, FRONT=FRONT, WINDOW=WINDOW,
                        BIDIRECTIONAL=BIDIRECTIONAL, CAPPED=CAPPED, TILE_N=TILE_N, MASKED=False,
                    )  # fmt: skip
                for first in tl.range(tl.maximum(begin, unmasked_stop), stop, TILE_N, num_stages=1, disable_licm=True):
                    split = _add_keys(
                        split, queries, cache, head=kv_head // REPLICAS, first=first, end=end, scale=scale, cap=cap,
                        KEY_SIZE=KEY_SIZE, VALUE_SIZE=VALUE_SIZE, FRONT=FRONT, WINDOW=WINDOW,
                        BIDIRECTIONAL=BIDIRECTIONAL, CAPPED=CAPPED, TILE_N=TILE_N, MASKED=True,
                    )  # fmt: skip
                merged = merge_softmax(merged, split)
                begin = stop
        else:  # Decode is memory-bound, so a single loop keeps its loads in flight from one split into the next.
            split = empty_softmax(TILE_M, TILE_D)
            for first in tl.range(begin, end, TILE_N, disable_licm=True):
                split = _add_keys(
                    split, queries, cache, head=kv_head // REPLICAS, first=first, end=end, scale=scale, cap=cap,
                    KEY_SIZE=KEY_SIZE, VALUE_SIZE=VALUE_SIZE, FRONT=FRONT, WINDOW=WINDOW,
                    BIDIRECTIONAL=BIDIRECTIONAL, CAPPED=CAPPED, TILE_N=TILE_N, MASKED=True,
                )  # fmt: skip
                if first + TILE_N >= tl.minimum(_split_end(first), end):
                    merged = merge_softmax(merged, split)
                    split = empty_softmax(TILE_M, TILE_D)

        # The rows are loaded again so that they take no registers during the loops.
        slot, first_row = tl.load(item + _ITEM.slot), tl.load(item + _ITEM.first_row, volatile=True)
        rows, valid = first_row + lanes // GROUP, lanes // GROUP < tl.load(item + _ITEM.tokens, volatile=True)
        if slot < 0:
            to = out + ((rows.to(tl.int64) * GROUP * KV_HEADS + heads) * VALUE_SIZE)[:, None] + elements
            result = normalize(merged, sinks, heads).to(out.dtype.element_ty)
            tl.store(to, result, mask=valid[:, None] & (elements < VALUE_SIZE))
        elif not TALL:  # Only short tiles get a program for each split.
            slot_rows = (slot * KV_HEADS + kv_head) * SLOT_ROWS + lanes
            tl.store(accumulators + slot_rows[:, None] * TILE_D + elements, merged.accumulator, mask=valid[:, None])
            tl.store(statistics + 2 * slot_rows, merged.max, mask=valid)
            tl.store(statistics + 2 * slot_rows + 1, merged.denominator, mask=valid)


@triton.jit
def merge_splits(
    out: tl.tensor, count: tl.tensor, merges: tl.tensor, accumulators: tl.tensor, statistics: tl.tensor,
    sinks: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, VALUE_SIZE: tl.constexpr, SLOT_ROWS: tl.constexpr,
    TILE_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Merges the slots that `attention` wrote, first to last. The grid and the layouts are the same as there."""
    await_previous_kernel(PDL)
    kv_head = tl.program_id(0)
    lanes = tl.arange(0, SLOT_ROWS)
    elements, heads = tl.arange(0, TILE_D)[None, :], kv_head * GROUP + lanes % GROUP
    for index in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        entry = merges + _MERGE.WORDS * index
        rows = (tl.load(entry + _MERGE.first_row) + lanes // GROUP).to(tl.int64)
        valid = lanes // GROUP < tl.load(entry + _MERGE.tokens)
        first_slot = tl.load(entry + _MERGE.first_slot)
        end_slot = first_slot + tl.load(entry + _MERGE.slots)
        merged = empty_softmax(SLOT_ROWS, TILE_D)
        for slot in range(first_slot, end_slot, 4):
            for more in tl.static_range(4):  # unrolled, so that the loads overlap
                slot_rows = ((slot + more) * KV_HEADS + kv_head) * SLOT_ROWS + lanes
                written = lanes < tl.where(slot + more < end_slot, GROUP * tl.load(entry + _MERGE.tokens), 0)
                split = Softmax(
                    tl.load(statistics + 2 * slot_rows, mask=written, other=EMPTY_MAX),
                    tl.load(statistics + 2 * slot_rows + 1, mask=written, other=0),
                    tl.load(accumulators + slot_rows[:, None] * TILE_D + elements, mask=written[:, None], other=0),
                )
                merged = merge_softmax(merged, split)
        at = out + ((rows * KV_HEADS * GROUP + heads) * VALUE_SIZE)[:, None] + elements
        result = normalize(merged, sinks, heads).to(out.dtype.element_ty)
        tl.store(at, result, mask=valid[:, None] & (elements < VALUE_SIZE))
