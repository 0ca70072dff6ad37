"""Paged attention in plain torch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..rowmajor import PageViews
from ..step import LAST_SEEN, Span
from ..storage import BLOCK_TOKENS, PageGroup, Pages

KEYS_AT_ONCE = 1024  # bounds attention's memory, however long the context


class Scoring(NamedTuple):
    """The parameters of `ops.Attention`. A query sees `window` positions up to its own."""

    scale: float
    window: int = 0
    cap: float = 0.0
    slopes: Tensor | None = None
    sinks: Tensor | None = None
    biases: Tensor | None = None


@dataclass
class PagedLayer:
    """One layer's pages, as the spans of one step see them."""

    pages: Pages
    views: PageViews
    table: int
    spans: list[Span]

    def _first_page(self, span: Span) -> int:
        return PageGroup(self.pages.window, tables=1).first_page(span.start)

    def _slots(self, span: Span, entries: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the block of each of these entries, and its slot in the block."""
        positions = (entries.cpu() + 1) * self.pages.stride - 1
        blocks = torch.tensor(span.tables[self.table])[positions // BLOCK_TOKENS - self._first_page(span)]
        slots = positions % BLOCK_TOKENS // self.pages.stride
        return blocks.to(self.views.keys.device), slots.to(self.views.keys.device)

    def store(self, keys: Tensor, values: Tensor) -> None:
        """Writes the step's [tokens, kv_heads, size] keys and values."""
        stride = self.pages.stride
        places = (self._slots(span, torch.arange(span.start // stride, span.end // stride)) for span in self.spans)
        blocks, slots = map(torch.cat, zip(*places))
        writes = torch.cat([torch.arange(span.start + 1, span.end + 1) % stride == 0 for span in self.spans])
        sides = [(self.views.keys, keys[writes].float()), (self.views.values, values[writes].float())]
        for side, (stored, new) in enumerate(sides[:1] if self.pages.latent else sides):
            if self.views.scales is not None:
                scales = new.abs().amax(-1) / 127
                self.views.scales[blocks, side:, :, slots] = scales[:, None]  # a latent value shares its key's scale
                new = (new / scales.clamp_min(1e-30)[..., None]).round()
            stored[blocks, :, slots] = new.to(stored.dtype)

    def read(self, span: Span, entries: Tensor) -> list[Tensor]:
        """Returns keys and values, each [kv_heads, entries, size]."""
        blocks, slots = self._slots(span, entries)
        sides = [stored[blocks, :, slots].float() for stored in (self.views.keys, self.views.values)]
        if self.views.scales is not None:
            sides = [each * self.views.scales[:, side][blocks, :, slots, None] for side, each in enumerate(sides)]
        return [each.transpose(0, 1).contiguous() for each in sides]

    def attend(self, queries: Tensor, last_seen: Tensor, scoring: Scoring) -> Tensor:
        """The queries and the result are both [tokens, heads, size]. No query sees past its entry of `last_seen`."""
        scale, window, cap, slopes, sinks, biases = scoring
        results = []
        sizes = [len(each.tokens) for each in self.spans]
        for span, rows, limits in zip(self.spans, queries.split_with_sizes(sizes), last_seen.split_with_sizes(sizes)):
            end = max(span.end, int(span.images.words[LAST_SEEN, -1]) + 1) if span.images else span.end
            grouped = rows.float().unflatten(1, (self.pages.kv_heads, -1))
            peak = torch.full_like(grouped[..., :1], -1e30)
            total = torch.zeros_like(peak)
            result = grouped.new_zeros((*grouped.shape[:-1], self.pages.value_size))
            for first in range(self._first_page(span) * BLOCK_TOKENS, end, KEYS_AT_ONCE):
                last = min(first + KEYS_AT_ONCE, end)
                keys, values = self.read(span, torch.arange(first, last))
                scores = torch.einsum("thgd,hkd->thgk", grouped, keys) * scale
                distance = torch.arange(span.start, span.end)[:, None] - torch.arange(first, last)
                distance = distance[:, None, None].to(queries.device)
                if cap:
                    scores = cap * (scores / cap).tanh()
                if slopes is not None:
                    scores = scores - slopes.view(len(keys), -1, 1) * distance
                if biases is not None:
                    table = biases.view(*grouped.shape[1:3], -1)
                    scores = scores + table[:, :, table.shape[2] // 2 - distance[:, 0, 0]].permute(2, 0, 1, 3)
                is_ahead = torch.arange(first, last, device=limits.device) > limits[:, None, None, None]
                scores = scores.masked_fill(is_ahead | (distance >= (window or span.end)), -torch.inf)
                new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
                weights, decay = (scores - new_peak).exp(), (peak - new_peak).exp()
                peak = new_peak
                total = total * decay + weights.sum(-1, keepdim=True)
                result = result * decay + torch.einsum("thgk,hkd->thgd", weights, values)
            if sinks is not None:
                total = total + (sinks.view(self.pages.kv_heads, -1, 1) - peak).exp()
            results.append((result / total).flatten(1, 2))
        return torch.cat(results)
