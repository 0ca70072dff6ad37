"""The MoE kernels around the grouped matmul. A token's k-th chosen expert is assignment token * TOP_K + k."""

import triton
import triton.language as tl

from .common import activate, program_rows, softplus

_EXCLUDED = tl.constexpr(-3e38)  # the score of an expert that is already chosen, or whose group is not


@triton.jit
def _take_best(scores: tl.tensor, experts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns a mask of each row's first highest score, and the scores with that one excluded."""
    best = experts == tl.argmax(scores, 1, tie_break_left=True)[:, None]
    return best, tl.where(best, _EXCLUDED, scores)


@triton.jit
def _keep_top_groups(
    scores: tl.tensor, experts: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    LEADERS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    group_scores = tl.full(scores.shape, _EXCLUDED, tl.float32)  # Column g holds the score of group g.
    for group in range(GROUPS):
        candidates = tl.where(experts // SIZE == group, scores, _EXCLUDED)
        total = tl.zeros((scores.shape[0],), tl.float32)
        for _ in tl.static_range(LEADERS):
            total += tl.max(candidates, 1)
            candidates = _take_best(candidates, experts)[1]
        group_scores = tl.where(experts == group, total[:, None], group_scores)
    kept = tl.full(scores.shape, _EXCLUDED, tl.float32)
    for _turn in range(TOP_GROUPS):
        kept = tl.where(experts // SIZE == tl.argmax(group_scores, 1, tie_break_left=True)[:, None], scores, kept)
        group_scores = _take_best(group_scores, experts)[1]
    return kept


@triton.jit
def route(
    topk_ids: tl.tensor, topk_weights: tl.tensor, logits: tl.tensor, bias: tl.tensor, scales: tl.tensor,
    assigned: tl.tensor, count: tl.tensor, eps: float, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr, SCORING: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    LEADERS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Picks topk_ids and topk_weights, both [tokens, TOP_K], from logits[tokens, EXPERTS], as `ops.Route` describes.

    A token's logits are one tile, so its sums have a fixed order.
    """
    rows, valid = program_rows(count, ROWS)
    experts = tl.arange(0, TILE)[None, :]
    row = tl.load(logits + rows[:, None] * EXPERTS + experts, mask=valid[:, None] & (experts < EXPERTS), other=-1e30)
    if SCORING == "softmax":
        weights = tl.exp(row - tl.max(row, 1)[:, None])
    elif SCORING == "sigmoid":
        weights = activate(row, 0.0, "sigmoid")
    else:  # far below zero, adding 1 would round the exponential away
        weights = tl.sqrt(tl.where(row < -9, tl.exp(row), softplus(row)))
    scores = weights
    if bias is not None:
        scores += tl.load(bias + experts, mask=experts < EXPERTS, other=0)
    if assigned is not None:
        scores = tl.load(
            assigned + rows[:, None] * EXPERTS + experts, mask=valid[:, None] & (experts < EXPERTS), other=0
        )
        weights *= scores
    # A token with NaN logits still gets TOP_K different experts, and its weights carry the NaN on.
    scores = tl.where(experts < EXPERTS, tl.where(tl.abs(scores) < 1e30, scores, 1e30), _EXCLUDED)
    if TOP_GROUPS < GROUPS:
        scores = _keep_top_groups(scores, experts, EXPERTS // GROUPS, GROUPS, TOP_GROUPS, LEADERS)
    choice = tl.full((ROWS, TILE), -1, tl.int32)
    for k in range(TOP_K):
        best, scores = _take_best(scores, experts)
        choice = tl.where(best, k, choice)
    if NORMALIZE:
        weights /= tl.sum(tl.where(choice >= 0, weights, weights * 0), 1)[:, None] + eps
    elif SCORING == "softmax":
        weights /= tl.sum(weights, 1)[:, None]
    if scales is not None:
        weights *= tl.load(scales + experts, mask=experts < EXPERTS, other=0)
    assignments, picked = rows[:, None] * TOP_K + choice, valid[:, None] & (choice >= 0)
    tl.store(topk_ids + assignments, tl.broadcast_to(experts, (ROWS, TILE)), mask=picked)
    tl.store(topk_weights + assignments, weights, mask=picked)


@triton.jit
def group_by_expert(
    expert_rows: tl.tensor, expert_counts: tl.tensor, uses: tl.tensor, topk_ids: tl.tensor, count: tl.tensor,
    TOP_K: tl.constexpr, EXPERT_STRIDE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Program e lists expert e's assignments in expert_rows[e], in order. `uses[e]` counts the steps that have any."""
    expert = tl.program_id(0)
    end = tl.load(count) * TOP_K
    found = 0
    for first in range(0, end, TILE):
        assignments = first + tl.arange(0, TILE)
        hits = (tl.load(topk_ids + assignments, mask=assignments < end, other=-1) == expert).to(tl.int32)
        tl.store(expert_rows + expert * EXPERT_STRIDE + found + tl.cumsum(hits, 0) - 1, assignments, mask=hits > 0)
        found += tl.sum(hits, 0)
    tl.store(expert_counts + expert, found)
    if uses is not None:
        tl.atomic_add(uses + expert, tl.minimum(found, 1))


@triton.jit
def combine(
    out: tl.tensor, results: tl.tensor, topk_weights: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """out[tokens, WIDTH] is the weighted sum of results[tokens, TOP_K, WIDTH], from the first choice to the last."""
    rows, valid = program_rows(count, ROWS)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    mask = valid[:, None] & (columns < WIDTH)
    total = tl.zeros((ROWS, TILE), tl.float32)
    for k in range(TOP_K):
        weight = tl.load(topk_weights + rows * TOP_K + k, mask=valid, other=0)
        total += weight[:, None] * tl.load(results + (rows[:, None] * TOP_K + k) * WIDTH + columns, mask=mask, other=0)
    tl.store(out + rows[:, None] * WIDTH + columns, total.to(out.dtype.element_ty), mask=mask)
