"""The indexer and sparse attention, in plain torch and a token at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..ops import Select
from ..step import Span
from .attention import KEYS_AT_ONCE, PagedLayer


def _tokens(spans: list[Span]) -> Iterator[tuple[int, tuple[Span, int]]]:
    """Yields each token's row, with its span and position."""
    return enumerate((span, position) for span in spans for position in range(span.start, span.end))


def select(op: Select, layer: PagedLayer, queries: Tensor, weights: Tensor | None, last_seen: list[int]) -> Tensor:
    chosen = torch.zeros((len(queries), op.chosen.width), dtype=torch.int32)
    stride = op.pages.stride
    for row, (span, position) in _tokens(layer.spans):
        entries = torch.arange(candidates := (last_seen[row] + 1) // stride)
        if candidates > op.budget:
            heads = queries[row].float().view(op.heads, -1)
            keys = (layer.read(span, part)[0][0] for part in entries.split_with_sizes(_parts(candidates)))
            by_head = ((heads @ part.T).relu() for part in keys)
            scores = torch.cat([each.sum(0) if weights is None else weights[row] @ each for each in by_head])
            entries = scores.argsort(descending=True, stable=True)[: op.budget].sort().values.cpu()
        if op.expands:
            groups = entries[:, None] * stride + torch.arange(stride)
            entries = torch.cat([groups.flatten(), torch.arange(candidates * stride, position + 1)])
        chosen[row, 0], chosen[row, 1 : 1 + len(entries)] = len(entries), entries
    return chosen


def _parts(count: int) -> list[int]:
    return [min(KEYS_AT_ONCE, count - first) for first in range(0, count, KEYS_AT_ONCE)]


def attend(
    layer: PagedLayer, recent: PagedLayer | None, queries: Tensor, chosen: Tensor | None, sinks: Tensor | None
) -> Tensor:
    """The queries, which are already scaled, and the result are both [tokens, heads, size]."""
    results = []
    for row, (span, position) in _tokens(layer.spans):
        entries = torch.arange((position + 1) // layer.pages.stride)
        if chosen is not None:
            entries = chosen[row, 1 : 1 + int(chosen[row, 0])].long()
        keys, values = layer.read(span, entries)
        if recent:
            window = recent.read(span, torch.arange(max(0, position + 1 - recent.pages.window), position + 1))
            keys, values = torch.cat([keys, window[0]], dim=1), torch.cat([values, window[1]], dim=1)
        scores = queries[row].unflatten(0, (len(keys), -1)) @ keys.mT
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(len(keys), -1, 1)], dim=-1)
        results.append((scores.softmax(-1)[..., : keys.shape[1]] @ values).flatten(0, 1))
    return torch.stack(results)
