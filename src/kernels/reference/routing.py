"""Mixture-of-experts routing, in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ..ops import Route, Scoring


def _best(priorities: Tensor, count: int) -> Tensor:
    return priorities.argsort(dim=-1, descending=True, stable=True)[:, :count]


_SCORINGS: dict[Scoring, Callable[[Tensor], Tensor]] = {
    "softmax": lambda scores: scores.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda scores: functional.softplus(scores).sqrt(),
}


def route(
    op: Route, scores: Tensor, bias: Tensor | None, scales: Tensor | None, assigned: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the chosen experts and their routing weights."""
    weights = _SCORINGS[op.scoring](scores)
    priorities = weights if bias is None else weights + bias
    if assigned is not None:
        priorities, weights = assigned, weights * assigned
    priorities = priorities.unflatten(1, (op.groups, -1))
    open_groups = _best(priorities.topk(op.group_leaders).values.sum(-1), op.top_groups)
    closed = torch.ones_like(priorities[..., 0], dtype=torch.bool).scatter(1, open_groups, False)
    chosen = _best(priorities.masked_fill(closed[..., None], -torch.inf).flatten(1), op.chosen.width)
    shares = weights.gather(1, chosen)
    if op.normalize:
        shares = shares / (shares.sum(-1, keepdim=True) + op.eps)
    return chosen, shares if scales is None else shares * scales[chosen]
