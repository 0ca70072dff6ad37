"""The choice of experts, in plain torch."""

import torch
from torch import Tensor

from ..ops import Route


def _best(ranks: Tensor, count: int) -> Tensor:
    return ranks.argsort(dim=-1, descending=True, stable=True)[:, :count]


def route(op: Route, scores: Tensor, bias: Tensor | None, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """The chosen experts, and their shares."""
    weights = scores.sigmoid() if op.sigmoid else scores.softmax(-1)
    ranks = (weights if bias is None else weights + bias).unflatten(1, (op.groups, -1))
    open_groups = _best(ranks.topk(op.group_leaders).values.sum(-1), op.top_groups)
    closed = torch.ones_like(ranks[..., 0], dtype=torch.bool).scatter(1, open_groups, False)
    chosen = _best(ranks.masked_fill(closed[..., None], -torch.inf).flatten(1), op.chosen.width)
    shares = weights.gather(1, chosen)
    if op.normalize:
        shares = shares / (shares.sum(-1, keepdim=True) + op.eps)
    return chosen, shares if scales is None else shares * scales[chosen]
