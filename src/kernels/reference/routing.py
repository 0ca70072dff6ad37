"""Mixture-of-experts routing, in plain torch."""

import torch
from torch import Tensor

from ..ops import Route


def _best(priorities: Tensor, count: int) -> Tensor:
    return priorities.argsort(dim=-1, descending=True, stable=True)[:, :count]


def route(op: Route, scores: Tensor, bias: Tensor | None, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the chosen experts and their routing weights."""
    weights = scores.sigmoid() if op.sigmoid else scores.softmax(-1)
    priorities = (weights if bias is None else weights + bias).unflatten(1, (op.groups, -1))
    open_groups = _best(priorities.topk(op.group_leaders).values.sum(-1), op.top_groups)
    closed = torch.ones_like(priorities[..., 0], dtype=torch.bool).scatter(1, open_groups, False)
    chosen = _best(priorities.masked_fill(closed[..., None], -torch.inf).flatten(1), op.chosen.width)
    shares = weights.gather(1, chosen)
    if op.normalize:
        shares = shares / (shares.sum(-1, keepdim=True) + op.eps)
    return chosen, shares if scales is None else shares * scales[chosen]
