"""Decides what each matmul prefetches while it computes: the next weight, and the next attention's KV pages."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...sizes import MiB
from .. import ops
from ..storage import Pages
from ..weights import Matrix

# Reading more weights than this evicts prefetched pages from the CPU's cache before attention reads them.
_MOST_WEIGHT_BYTES = 8 * MiB


class Warming(NamedTuple):
    """The range of a layer's KV blocks that one matmul prefetches, as fractions of them all."""

    pages: Pages
    begin: float
    end: float


class Fetching:
    def __init__(self, recorded: Sequence[ops.Kernel | ops.SumShards], bytes_of: Callable[[Matrix], int]) -> None:
        weights = [op.weight for op in recorded if isinstance(op, ops.Linear)]
        self.following = dict(itertools.pairwise(weights + weights[:1]))
        self.warming: dict[Matrix, Warming] = {}
        recent: list[tuple[Matrix, int]] = []  # with their bytes
        for op in recorded:
            if isinstance(op, ops.Linear):
                recent.append((op.weight, bytes_of(op.weight)))
                while sum(size for _, size in recent) > _MOST_WEIGHT_BYTES:
                    del recent[0]
            if isinstance(op, ops.Attention) and not op.pages.window:
                self._divide(op.pages, recent)
            if isinstance(op, ops.Attention | ops.SparseAttention | ops.Experts):
                recent = []

    def _divide(self, pages: Pages, weights: list[tuple[Matrix, int]]) -> None:
        total, begin = sum(size for _, size in weights), 0
        for weight, size in weights:
            self.warming[weight] = Warming(pages, begin / total, (begin + size) / total)
            begin += size
