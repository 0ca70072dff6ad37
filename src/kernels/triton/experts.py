"""Routing around the grouped matrix product. A token's k-th choice is assignment token * TOP_K + k."""

import triton
import triton.language as tl

from .common import activate, own_rows

_OUT = tl.constexpr(-3e38)  # the rank of an expert that is taken or closed


@triton.jit
def _take_best(ranks: tl.tensor, places: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Which is each row's first highest, and the ranks without it."""
    best = places == tl.argmax(ranks, 1, tie_break_left=True)[:, None]
    return best, tl.where(best, _OUT, ranks)


@triton.jit
def _close_groups(
    ranks: tl.tensor, experts: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    LEADERS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    group_ranks = tl.full(ranks.shape, _OUT, tl.float32)  # group g's is in column g
    for group in range(GROUPS):
        members, total = tl.where(experts // SIZE == group, ranks, _OUT), tl.zeros((ranks.shape[0],), tl.float32)
        for _ in tl.static_range(LEADERS):
            total += tl.max(members, 1)
            members = _take_best(members, experts)[1]
        group_ranks = tl.where(experts == group, total[:, None], group_ranks)
    opened = tl.full(ranks.shape, _OUT, tl.float32)
    for _turn in range(TOP_GROUPS):
        opened = tl.where(experts // SIZE == tl.argmax(group_ranks, 1, tie_break_left=True)[:, None], ranks, opened)
        group_ranks = _take_best(group_ranks, experts)[1]
    return opened


@triton.jit
def route(
    chosen: tl.tensor, shares: tl.tensor, router: tl.tensor, bias: tl.tensor, scales: tl.tensor, counts: tl.tensor,
    eps: float, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALIZE: tl.constexpr, SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, LEADERS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    rows, live = own_rows(counts, ROWS)
    experts = tl.arange(0, TILE)[None, :]
    scores = tl.load(router + rows[:, None] * EXPERTS + experts, mask=live[:, None] & (experts < EXPERTS), other=-1e30)
    weights = activate(scores, 0.0, "sigmoid") if SIGMOID else tl.exp(scores - tl.max(scores, 1)[:, None])
    ranks = weights
    if bias is not None:
        ranks += tl.load(bias + experts, mask=experts < EXPERTS, other=0)
    # A token with NaN scores still takes TOP_K different experts, and its shares carry the NaN on.
    ranks = tl.where(experts < EXPERTS, tl.where(tl.abs(ranks) < 1e30, ranks, 1e30), _OUT)
    if TOP_GROUPS < GROUPS:
        ranks = _close_groups(ranks, experts, EXPERTS // GROUPS, GROUPS, TOP_GROUPS, LEADERS)
    choice = tl.full((ROWS, TILE), -1, tl.int32)
    for k in range(TOP_K):
        best, ranks = _take_best(ranks, experts)
        choice = tl.where(best, k, choice)
    if NORMALIZE:
        weights /= tl.sum(tl.where(choice >= 0, weights, weights * 0), 1)[:, None] + eps
    elif not SIGMOID:
        weights /= tl.sum(weights, 1)[:, None]
    if scales is not None:
        weights *= tl.load(scales + experts, mask=experts < EXPERTS, other=0)
    places, picked = rows[:, None] * TOP_K + choice, live[:, None] & (choice >= 0)
    tl.store(chosen + places, tl.broadcast_to(experts, (ROWS, TILE)), mask=picked)
    tl.store(shares + places, weights, mask=picked)


@triton.jit
def list_members(
    members: tl.tensor, member_counts: tl.tensor, uses: tl.tensor, chosen: tl.tensor, counts: tl.tensor,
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
    if uses is not None:
        tl.atomic_add(uses + expert, tl.minimum(found, 1))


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
    tl.store(out + rows[:, None] * WIDTH + columns, total.to(out.dtype.element_ty), mask=inside)
