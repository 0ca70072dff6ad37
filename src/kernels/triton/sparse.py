"""The indexer and sparse attention. A program serves one token, with the same tiles in every step.

The indexer keeps its best entries in a list of fixed size, so its scratch doesn't grow with the context. A list is
TILE ranks and then TILE entry numbers, in order of number. A rank is an integer that is ordered as the score is.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .common import BLOCK, at_offset, dot
from .softmax import LOG2_E, Softmax, empty_softmax, normalize, row_sums

_LOWEST = tl.constexpr(-(2**31))


class _Entries(NamedTuple):
    """Says where a tile of entries lies."""

    blocks: tl.tensor
    slots: tl.tensor
    present: tl.tensor


@triton.jit
def _find(
    table: tl.tensor, numbers: tl.tensor, present: tl.tensor, head: tl.tensor, STRIDE: tl.constexpr, SLOTS: tl.constexpr
) -> _Entries:
    positions = (numbers + 1) * STRIDE - 1
    blocks = tl.load(table + positions // BLOCK, mask=present, other=0)
    return _Entries(blocks, head * SLOTS + positions % BLOCK // STRIDE, present)


@triton.jit
def _read(
    cache: tl.tensor,
    scales: tl.tensor,
    entries: _Entries,
    SIZE: tl.constexpr,
    APART: tl.constexpr,
    TILE_D: tl.constexpr,
) -> tl.tensor:
    elements = tl.arange(0, TILE_D)[None, :]
    at = (at_offset(cache, entries.blocks) + entries.slots * APART)[:, None] + elements
    tile = tl.load(at, mask=entries.present[:, None] & (elements < SIZE), other=0)
    if scales is not None:
        factors = tl.load(at_offset(scales, entries.blocks) + entries.slots, mask=entries.present, other=0)
        tile = tile.to(tl.float32) * factors[:, None]
    return tile


@triton.jit
def _keep_best(listed: tl.tensor, count: tl.tensor, BUDGET: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Cuts a list of `count` to its best BUDGET, and returns its length. Bisection finds the lowest rank to keep."""
    if count > BUDGET:
        tl.debug_barrier()
        places = tl.arange(0, TILE)
        ranks = tl.load(listed + places, mask=places < count, other=_LOWEST)
        lowest = tl.where(tl.sum((ranks >= 0).to(tl.int32), 0) >= BUDGET, 0, _LOWEST)
        for bit in range(31):
            trial = lowest + (1 << (30 - bit))
            lowest = tl.where(tl.sum((ranks >= trial).to(tl.int32), 0) >= BUDGET, trial, lowest)
        ties = (ranks == lowest).to(tl.int32)
        keeps = (ranks > lowest) | (ties > 0) & (
            tl.cumsum(ties, 0) <= BUDGET - tl.sum((ranks > lowest).to(tl.int32), 0)
        )
        numbers, to = tl.load(listed + TILE + places, mask=keeps), listed + tl.cumsum(keeps.to(tl.int32), 0) - 1
        tl.debug_barrier()
        tl.store(to, ranks, mask=keeps)
        tl.store(to + TILE, numbers, mask=keeps)
        tl.debug_barrier()
    return tl.minimum(count, BUDGET)


@triton.jit(do_not_specialize=["parts"])
def score_entries(
    lists: tl.tensor, lengths: tl.tensor, queries: tl.tensor, weights: tl.tensor, key_cache: tl.tensor,
    key_scales: tl.tensor, table_starts: tl.tensor, tables: tl.tensor, token_spans: tl.tensor, last_seen: tl.tensor,
    count: tl.tensor, parts: int, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, STRIDE: tl.constexpr,
    SLOTS: tl.constexpr, BUDGET: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_D: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Lists the best of one part of a token's entries. The grid, `lists` and `lengths` are all (tokens, parts)."""
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    candidates = (tl.load(last_seen + row, mask=row < tl.load(count), other=-1) + 1) // STRIDE
    if candidates > BUDGET:
        heads, elements = tl.arange(0, TILE_M)[:, None], tl.arange(0, TILE_D)[None, :]
        at = queries + (row * HEADS + heads) * KEY_SIZE + elements
        query = tl.load(at, mask=(heads < HEADS) & (elements < KEY_SIZE), other=0)
        weight = 1.0 if weights is None else tl.load(weights + row * HEADS + heads, mask=heads < HEADS, other=0)
        table, listed = (
            tables + tl.load(table_starts + tl.load(token_spans + row)),
            lists + (row * parts + part) * 2 * TILE,
        )
        share = tl.cdiv(candidates, parts * TILE_N) * TILE_N
        end, length = tl.minimum((part + 1) * share, candidates), 0
        for begin in range(part * share, end, TILE - BUDGET):
            stop = tl.minimum(begin + TILE - BUDGET, end)
            for first in range(begin, stop, TILE_N):
                numbers = first + tl.arange(0, TILE_N)
                entries = _find(table, numbers, numbers < stop, 0, STRIDE, SLOTS)
                keys = _read(key_cache, key_scales, entries, KEY_SIZE, KEY_SIZE, TILE_D).to(query.dtype)
                dots = dot(query, tl.trans(keys), tl.zeros((TILE_M, TILE_N), tl.float32))
                bits = tl.sum(tl.maximum(dots, 0) * weight, 0).to(tl.int32, bitcast=True)
                to = listed + length + numbers - begin
                tl.store(to, tl.where(bits < 0, _LOWEST - bits, bits), mask=numbers < stop)
                tl.store(to + TILE, numbers, mask=numbers < stop)
            length = _keep_best(listed, length + stop - begin, BUDGET, TILE)
        tl.store(lengths + row * parts + part, length)


@triton.jit(do_not_specialize=["parts"])
def list_chosen(
    chosen: tl.tensor, lists: tl.tensor, lengths: tl.tensor, last_seen: tl.tensor, positions: tl.tensor,
    count: tl.tensor, parts: int, WIDTH: tl.constexpr, STRIDE: tl.constexpr, EXPANSION: tl.constexpr,
    BUDGET: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Merges a token's lists, and writes its row of chosen[tokens, WIDTH]. The grid is (tokens)."""
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(count):
        candidates, listed = (tl.load(last_seen + row) + 1) // STRIDE, lists + row * parts * 2 * TILE
        places = tl.arange(0, TILE // 2)
        if candidates > BUDGET:
            length = tl.load(lengths + row * parts)
            for part in range(1, parts):
                more, other = tl.load(lengths + row * parts + part), listed + part * 2 * TILE + places
                tl.store(listed + length + places, tl.load(other, mask=places < more), mask=places < more)
                tl.store(listed + TILE + length + places, tl.load(other + TILE, mask=places < more), mask=places < more)
                length = _keep_best(listed, length + more, BUDGET, TILE)
        tl.debug_barrier()
        in_groups = tl.minimum(candidates, BUDGET) * EXPANSION
        total, in_list = in_groups, tl.where(candidates > BUDGET, in_groups, 0)
        if EXPANSION > 1:
            total += tl.load(positions + row) + 1 - candidates * EXPANSION
        for first in range(0, total, TILE // 2):
            at = first + places
            groups = tl.load(listed + TILE + at // EXPANSION, mask=at < in_list, other=0)
            numbers = tl.where(candidates > BUDGET, groups * EXPANSION + at % EXPANSION, at)
            numbers = tl.where(at < in_groups, numbers, candidates * EXPANSION + at - in_groups)
            tl.store(chosen + row * WIDTH + 1 + at, numbers, mask=at < total)
        tl.store(chosen + row * WIDTH, total)


@triton.jit
def _add_entries(
    softmax: Softmax, query: tl.tensor, front: tl.tensor, key_cache: tl.tensor, value_cache: tl.tensor,
    key_scales: tl.tensor, value_scales: tl.tensor, entries: _Entries, scale: float, KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr, LATENT: tl.constexpr,
) -> Softmax:  # fmt: skip
    FRONT: tl.constexpr = KEY_SIZE - VALUE_SIZE if LATENT else 0
    scores = tl.zeros((query.shape[0], entries.slots.shape[0]), tl.float32)
    if FRONT > 0:
        fronts = _read(key_cache, key_scales, entries, FRONT, KEY_SIZE, front.shape[1])
        scores = dot(front, tl.trans(fronts.to(query.dtype)), scores)
    keys = _read(key_cache + FRONT, key_scales, entries, KEY_SIZE - FRONT, KEY_SIZE, query.shape[1]).to(query.dtype)
    scores = tl.where(entries.present[None, :], dot(query, tl.trans(keys), scores) * (scale * LOG2_E), float("-inf"))
    highest = tl.maximum(softmax.max, tl.max(scores, 1))
    weights, rescale = tl.exp2(scores - highest[:, None]), tl.exp2(softmax.max - highest)
    values = keys if LATENT else _read(value_cache, value_scales, entries, VALUE_SIZE, VALUE_SIZE, query.shape[1])
    accumulator = dot(weights.to(query.dtype), values.to(query.dtype), softmax.accumulator * rescale[:, None])
    return Softmax(highest, tl.fma(softmax.denominator, rescale, row_sums(weights)), accumulator)


@triton.jit
def sparse_attention(
    out: tl.tensor, qkv: tl.tensor, chosen: tl.tensor, sinks: tl.tensor, key_cache: tl.tensor, value_cache: tl.tensor,
    key_scales: tl.tensor, value_scales: tl.tensor, table_starts: tl.tensor, tables: tl.tensor, recent_keys: tl.tensor,
    recent_values: tl.tensor, recent_key_scales: tl.tensor, recent_value_scales: tl.tensor, recent_starts: tl.tensor,
    token_spans: tl.tensor, positions: tl.tensor, count: tl.tensor, scale: float, HEADS: tl.constexpr,
    GROUP: tl.constexpr, REPLICAS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, LATENT: tl.constexpr,
    STRIDE: tl.constexpr, SLOTS: tl.constexpr, WINDOW: tl.constexpr, QKV_WIDTH: tl.constexpr,
    CHOSEN_WIDTH: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_D: tl.constexpr,
    TILE_FRONT: tl.constexpr,
) -> None:  # fmt: skip
    """Writes out[tokens, HEADS, VALUE_SIZE], summing a token's entries TILE_N at a time, and then its window.

    The grid is (tokens, groups of GROUP heads), and REPLICAS consecutive groups read one cached head.
    """
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(count):
        FRONT: tl.constexpr = KEY_SIZE - VALUE_SIZE if LATENT else 0
        lanes, elements, before = tl.arange(0, TILE_M), tl.arange(0, TILE_D)[None, :], tl.arange(0, TILE_FRONT)[None, :]
        heads, valid = tl.program_id(1) * GROUP + lanes % GROUP, (lanes < GROUP)[:, None]
        at = qkv + row * QKV_WIDTH + heads[:, None] * KEY_SIZE
        query = tl.load(at + FRONT + elements, mask=valid & (elements < KEY_SIZE - FRONT), other=0)
        front = tl.load(at + before, mask=valid & (before < FRONT), other=0) if FRONT > 0 else None
        span, end, head = tl.load(token_spans + row), tl.load(positions + row) + 1, tl.program_id(1) // REPLICAS
        table = tables + tl.load(table_starts + span)
        total = end // STRIDE if chosen is None else tl.load(chosen + row * CHOSEN_WIDTH)
        softmax = empty_softmax(TILE_M, TILE_D)
        for first in tl.range(0, total, TILE_N, disable_licm=True):
            places = first + tl.arange(0, TILE_N)
            numbers = (
                places if chosen is None else tl.load(chosen + row * CHOSEN_WIDTH + 1 + places, mask=places < total)
            )
            entries = _find(table, numbers, places < total, head, STRIDE, SLOTS)
            softmax = _add_entries(
                softmax, query, front, key_cache, value_cache, key_scales, value_scales, entries, scale,
                KEY_SIZE=KEY_SIZE, VALUE_SIZE=VALUE_SIZE, LATENT=LATENT,
            )  # fmt: skip
        if WINDOW > 0:
            table = tables + tl.load(recent_starts + span)
            for oldest in tl.range(tl.maximum(end - WINDOW, 0), end, TILE_N, disable_licm=True):
                own = oldest + tl.arange(0, TILE_N)
                softmax = _add_entries(
                    softmax, query, front, recent_keys, recent_values, recent_key_scales, recent_value_scales,
                    _find(table, own, own < end, head, 1, BLOCK), scale, KEY_SIZE=KEY_SIZE, VALUE_SIZE=VALUE_SIZE,
                    LATENT=LATENT,
                )  # fmt: skip
        to = out + (row * HEADS + heads[:, None]) * VALUE_SIZE + elements
        tl.store(to, normalize(softmax, sinks, heads).to(out.dtype.element_ty), mask=valid & (elements < VALUE_SIZE))
