"""The LoRA kernels add (x @ down.T) @ up.T to a matmul's sums before its epilogue, for the rows that use an adapter.

A program takes one of the step's `count` tiles of rows that share an adapter. Shrink and expand both sum first to last,
in tiles of a fixed size. `updates` is [adapters, MATRICES] of `Entry`. The grid's first axis is the tiles, and its last
is the HEADS that lie side by side in a row, each with its own matrix.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..step import ADAPTER_TILE
from .common import at_offset, dot
from .fields import offsets_of


class Entry(NamedTuple):
    rank: int  # a multiple of RANK_TILE, or 0 for no update
    up: int  # These are the two matrices' offsets from `shrunk`.
    down: int


RANK_TILE = 16
_ENTRY, _ROWS, _RANK_TILE = offsets_of(Entry), tl.constexpr(ADAPTER_TILE), tl.constexpr(RANK_TILE)


@triton.jit
def _tile(
    tiles: tl.tensor, updates: tl.tensor, MATRICES: tl.constexpr, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's entry, its rows, and which of them are not padding."""
    tile = tiles + tl.program_id(0) * (1 + _ROWS)
    rows = tl.load(tile + 1 + tl.arange(0, _ROWS)).to(tl.int64)
    entry = updates + (tl.load(tile) * MATRICES + tl.program_id(2)) * _ENTRY.WORDS
    return entry, rows * HEADS + tl.program_id(2), rows >= 0


@triton.jit
def shrink(
    shrunk: tl.tensor, x: tl.tensor, tiles: tl.tensor, count: tl.tensor, updates: tl.tensor,
    MATRICES: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, MAX_RANK: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """shrunk[rows, MAX_RANK] = x[rows, K] @ down[rank, K].T. The grid's middle axis strides over the rank."""
    if tl.program_id(0) < tl.load(count):
        entry, rows, valid = _tile(tiles, updates, MATRICES, HEADS)
        down, rank = at_offset(shrunk, tl.load(entry + _ENTRY.down)), tl.load(entry + _ENTRY.rank).to(tl.int32)
        for first_rank in range(tl.program_id(1) * _RANK_TILE, rank, tl.num_programs(1) * _RANK_TILE):
            ranks = first_rank + tl.arange(0, _RANK_TILE)
            total = tl.zeros((_ROWS, _RANK_TILE), tl.float32)
            for first in range(0, K, TILE):
                columns = (first + tl.arange(0, TILE))[None, :]
                inputs = tl.load(x + rows[:, None] * K + columns, mask=valid[:, None] & (columns < K), other=0)
                weights = tl.load(down + ranks[:, None] * K + columns, mask=columns < K, other=0)
                total = dot(inputs.to(weights.dtype), tl.trans(weights), total)
            at = shrunk + rows[:, None] * MAX_RANK + ranks[None, :]
            tl.store(at, total.to(shrunk.dtype.element_ty), mask=valid[:, None])


@triton.jit
def expand(
    sums: tl.tensor, shrunk: tl.tensor, tiles: tl.tensor, count: tl.tensor, updates: tl.tensor,
    MATRICES: tl.constexpr, HEADS: tl.constexpr, N: tl.constexpr, MAX_RANK: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """sums[rows, N] += shrunk[rows, MAX_RANK] @ up[N, rank].T. The grid's middle axis is the tiles of N."""
    if tl.program_id(0) < tl.load(count):
        entry, rows, valid = _tile(tiles, updates, MATRICES, HEADS)
        up, rank = at_offset(shrunk, tl.load(entry + _ENTRY.up)), tl.load(entry + _ENTRY.rank).to(tl.int32)
        if rank > 0:
            outputs = tl.program_id(1) * TILE + tl.arange(0, TILE)
            at, mask = sums + rows[:, None] * N + outputs[None, :], valid[:, None] & (outputs < N)[None, :]
            total = tl.zeros((_ROWS, TILE), tl.float32)
            for first_rank in range(0, rank, _RANK_TILE):
                ranks = (first_rank + tl.arange(0, _RANK_TILE))[None, :]
                inputs = tl.load(shrunk + rows[:, None] * MAX_RANK + ranks, mask=valid[:, None], other=0)
                weights = tl.load(up + outputs[:, None] * rank + ranks, mask=(outputs < N)[:, None], other=0)
                total = dot(inputs, tl.trans(weights), total)
            total += tl.load(at, mask=mask, other=0)
            tl.debug_barrier()
            tl.store(at, total, mask=mask)
