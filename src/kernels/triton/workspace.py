"""The buffers that the Triton kernels need beside the recording's."""

from array import array
from itertools import chain
from typing import NamedTuple

import torch

from ...params import MAX_TOP_LOGPROBS
from ...sizes import round_up
from .. import ops
from ..rowmajor import RowMajorBackend
from ..step import Limits, Span, StepLayout
from .attention import MAX_SLOTS, Item, Merge, list_work
from .tiles import attention_tiles, largest_group, power_of_two

_ENOUGH_PROGRAMS = 512  # to fill a device without splitting contexts


class Heads(NamedTuple):
    """Attention layers with equal heads share one list of work."""

    kv_heads: int
    group: int
    size: int

    @classmethod
    def of(cls, op: ops.Attention) -> "Heads":
        """A group too large for a tile counts as several, each with a copy of the cache head."""
        pages = op.pages
        size = pages.value_size if pages.latent else max(pages.key_size, pages.value_size)
        sharing = op.heads // pages.kv_heads
        group = max(count for count in range(1, largest_group(size) + 1) if sharing % count == 0)
        return cls(op.heads // group, group, size)


class WorkList:
    """Where the parts of one list of attention's work lie in its buffer."""

    item_count = 0
    merge_count = 1
    merges = 4

    def __init__(self, heads: Heads, limits: Limits, dtype: torch.dtype) -> None:
        self.heads = heads
        self.name = f"work for {heads}"
        self.tiles = attention_tiles(heads.size, heads.group, dtype.itemsize)
        self.tile_tokens = self.tiles["TILE_M"] // heads.group
        self.slot_rows = power_of_two(heads.group)
        self.items = self.merges + len(Merge._fields) * limits.logit_rows
        most_items = limits.logit_rows + limits.tokens // self.tile_tokens + MAX_SLOTS
        self.size = self.items + len(Item._fields) * most_items

    def fill(self, buffer: memoryview, spans: list[Span]) -> int:
        """Returns how many entries it reaches."""
        split = len(spans) * self.heads.kv_heads < _ENOUGH_PROGRAMS
        items, merges = list_work(spans, self.tile_tokens, self.slot_rows // self.heads.group, split)
        buffer[self.item_count] = len(items)
        buffer[self.merge_count] = len(merges)
        for start, entries in ((self.merges, merges), (self.items, items)):
            words = array("i", chain.from_iterable(entries))
            buffer[start : start + len(words)] = words
        return self.items + len(Item._fields) * len(items)


class Workspace:
    def __init__(self, backend: RowMajorBackend, limits: Limits) -> None:
        recording, dtype = backend.recording, backend.numerics.dtype
        self.step = StepLayout(limits, backend.layout)
        self.top_start = round_up(limits.logit_rows, 4)
        kinds = dict.fromkeys(Heads.of(op) for op in recording.ops if isinstance(op, ops.Attention))
        self.work_lists = {heads: WorkList(heads, limits, dtype) for heads in kinds}
        lists = self.work_lists.values()
        slots = max((MAX_SLOTS * each.heads.kv_heads * each.slot_rows for each in lists), default=1)
        self.buffers: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
            "step": ((self.step.size,), torch.int32),
            "partials": ((slots, max((each.tiles["TILE_D"] for each in lists), default=1)), torch.float32),
            "sums": ((slots, 2), torch.float32),
            "sampled": ((2, self.top_start * (1 + MAX_TOP_LOGPROBS)), torch.int32),
            "weights": ((limits.logit_rows, recording.logits.width), torch.float32),
            **{each.name: ((each.size,), torch.int32) for each in lists},
        }
        if not backend.numerics.deterministic:
            widest = max(
                op.weight.rows for op in recording.ops if isinstance(op, ops.Linear) and not op.out.per_logit_row
            )
            self.buffers["product"] = ((limits.tokens * widest,), dtype)
        if mix := next((op for op in recording.ops if isinstance(op, ops.Experts)), None):
            assignments = limits.tokens * mix.top_k
            self.buffers |= {
                "members": ((len(mix.up), limits.tokens), torch.int32),
                "member_counts": ((len(mix.up),), torch.int32),
                "hidden": ((assignments, mix.up[0].outputs), dtype),
                "results": ((assignments, mix.out.width), torch.float32),
            }

    def bytes(self) -> int:
        return sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in self.buffers.values())
