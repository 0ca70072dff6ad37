"""Routing around the grouped matrix product. A token's k-th choice is assignment token * TOP_K + k."""

import triton
import triton.language as tl

from .rowwise import own_rows


@triton.jit
def route(
    chosen: tl.tensor, shares: tl.tensor, router: tl.tensor, counts: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALIZE: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    rows, live = own_rows(counts, ROWS)
    experts = tl.arange(0, TILE)[None, :]
    scores = tl.load(router + rows[:, None] * EXPERTS + experts, mask=live[:, None] & (experts < EXPERTS), other=-1e30)
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    # A token with NaN scores still takes TOP_K different experts, and its shares carry the NaN on.
    left = tl.where(experts < EXPERTS, tl.where(weights == weights, weights, 0), -1)
    choice = tl.full((ROWS, TILE), -1, tl.int32)
    for k in range(TOP_K):
        best = experts == tl.argmax(left, 1, tie_break_left=True)[:, None]
        choice, left = tl.where(best, k, choice), tl.where(best, -1, left)
    total = tl.sum(tl.where(choice >= 0, weights, weights * 0) if NORMALIZE else weights, 1)
    places, picked = rows[:, None] * TOP_K + choice, live[:, None] & (choice >= 0)
    tl.store(chosen + places, tl.broadcast_to(experts, (ROWS, TILE)), mask=picked)
    tl.store(shares + places, weights / total[:, None], mask=picked)


@triton.jit
def list_members(
    members: tl.tensor, member_counts: tl.tensor, chosen: tl.tensor, counts: tl.tensor,
    TOP_K: tl.constexpr, MEMBERS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each expert lists its assignments."""
    expert = tl.program_id(0)
    assignments = tl.load(counts) * TOP_K
    found = 0
    for first in range(0, assignments, TILE):
        places = first + tl.arange(0, TILE)
        own = (tl.load(chosen + places, mask=places < assignments, other=-1) == expert).to(tl.int32)
        tl.store(members + expert * MEMBERS + found + tl.cumsum(own, 0) - 1, places, mask=own > 0)
        found += tl.sum(own, 0)
    tl.store(member_counts + expert, found)


@triton.jit
def combine(
    out: tl.tensor, results: tl.tensor, shares: tl.tensor, counts: tl.tensor,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Sums each token's experts, from its first choice to its last."""
    rows, live = own_rows(counts, ROWS)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inside = live[:, None] & (columns < WIDTH)
    total = tl.zeros((ROWS, TILE), tl.float32)
    for k in range(TOP_K):
        share = tl.load(shares + rows * TOP_K + k, mask=live, other=0)
        total += share[:, None] * tl.load(results + (rows[:, None] * TOP_K + k) * WIDTH + columns, mask=inside, other=0)
    tl.store(out + rows[:, None] * WIDTH + columns, total, mask=inside)
