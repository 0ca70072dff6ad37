"""Adapters: a product's bare sums gain (x . down) . up, for the rows that have one.

A program takes a tile of rows that share an adapter. Both products are summed first to last, in tiles of one fixed
size. An update is its ranks and the places of its two matrices, and `updates` is [adapters, matrices] of those.
The last axis of a grid is the HEADS that a row has side by side, each with its own matrix.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..step import ADAPTER_TILE
from .common import dot, moved
from .fields import offsets_of


class Entry(NamedTuple):
    ranks: int  # a multiple of RANK_TILE, or 0 for no update
    up: int
    down: int


RANK_TILE = 16
_ENTRY, _ROWS, _RANKS = offsets_of(Entry), tl.constexpr(ADAPTER_TILE), tl.constexpr(RANK_TILE)


@triton.jit
def _tile(
    tiles: tl.tensor, updates: tl.tensor, MATRICES: tl.constexpr, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Its update, its rows, and which of them are real."""
    tile = tiles + tl.program_id(0) * (1 + _ROWS)
    rows = tl.load(tile + 1 + tl.arange(0, _ROWS)).to(tl.int64)
    entry = updates + (tl.load(tile) * MATRICES + tl.program_id(2)) * _ENTRY.WORDS
    return entry, rows * HEADS + tl.program_id(2), rows >= 0


@triton.jit
def narrow(
    narrowed: tl.tensor, x: tl.tensor, tiles: tl.tensor, counts: tl.tensor, updates: tl.tensor,
    MATRICES: tl.constexpr, HEADS: tl.constexpr, COLUMNS: tl.constexpr, MOST_RANKS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The grid's middle axis strides over the ranks. Places are measured from `narrowed`."""
    if tl.program_id(0) < tl.load(counts):
        entry, rows, live = _tile(tiles, updates, MATRICES, HEADS)
        down, count = moved(narrowed, tl.load(entry + _ENTRY.down)), tl.load(entry + _ENTRY.ranks).to(tl.int32)
        for first_rank in range(tl.program_id(1) * _RANKS, count, tl.num_programs(1) * _RANKS):
            ranks = first_rank + tl.arange(0, _RANKS)
            total = tl.zeros((_ROWS, _RANKS), tl.float32)
            for first in range(0, COLUMNS, TILE):
                columns = (first + tl.arange(0, TILE))[None, :]
                inputs = tl.load(
                    x + rows[:, None] * COLUMNS + columns, mask=live[:, None] & (columns < COLUMNS), other=0
                )
                weights = tl.load(down + ranks[:, None] * COLUMNS + columns, mask=columns < COLUMNS, other=0)
                total = dot(inputs.to(weights.dtype), tl.trans(weights), total)
            at = narrowed + rows[:, None] * MOST_RANKS + ranks[None, :]
            tl.store(at, total.to(narrowed.dtype.element_ty), mask=live[:, None])


@triton.jit
def widen(
    sums: tl.tensor, narrowed: tl.tensor, tiles: tl.tensor, counts: tl.tensor, updates: tl.tensor,
    MATRICES: tl.constexpr, HEADS: tl.constexpr, OUTPUTS: tl.constexpr, MOST_RANKS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The grid's middle axis is the outputs."""
    if tl.program_id(0) < tl.load(counts):
        entry, rows, live = _tile(tiles, updates, MATRICES, HEADS)
        up, count = moved(narrowed, tl.load(entry + _ENTRY.up)), tl.load(entry + _ENTRY.ranks).to(tl.int32)
        if count > 0:
            outputs = tl.program_id(1) * TILE + tl.arange(0, TILE)
            at, inside = sums + rows[:, None] * OUTPUTS + outputs[None, :], live[:, None] & (outputs < OUTPUTS)[None, :]
            total = tl.zeros((_ROWS, TILE), tl.float32)
            for first_rank in range(0, count, _RANKS):
                ranks = (first_rank + tl.arange(0, _RANKS))[None, :]
                inputs = tl.load(narrowed + rows[:, None] * MOST_RANKS + ranks, mask=live[:, None], other=0)
                weights = tl.load(up + outputs[:, None] * count + ranks, mask=(outputs < OUTPUTS)[:, None], other=0)
                total = dot(inputs, tl.trans(weights), total)
            total += tl.load(at, mask=inside, other=0)
            tl.debug_barrier()
            tl.store(at, total, mask=inside)
