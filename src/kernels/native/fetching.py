"""What each matrix product fetches for later kernels while it computes."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from ...sizes import MiB
from .. import ops
from ..storage import Pages
from ..weights import Matrix

# Reading more weights than this pushes pages out of the CPU's cache again before attention comes to them.
_MOST_WEIGHT_BYTES = 8 * MiB


class Warming(NamedTuple):
    """Some of a layer's blocks, as fractions of them all."""

    pages: Pages
    begin: float
    end: float


class Fetching:
    def __init__(self, recorded: list[ops.Kernel | ops.SumShards], bytes_of: Callable[[Matrix], int]) -> None:
        weights = [op.weight for op in recorded if isinstance(op, ops.Linear)]
        self.following = dict(itertools.pairwise(weights + weights[:1]))
        self.warming: dict[Matrix, Warming] = {}
        recent: list[Matrix] = []
        for op in recorded:
            if isinstance(op, ops.Linear):
                recent.append(op.weight)
                while sum(map(bytes_of, recent)) > _MOST_WEIGHT_BYTES:
                    del recent[0]
            elif isinstance(op, ops.Attention | ops.Experts):
                if isinstance(op, ops.Attention) and not op.pages.window:
                    self._divide(op.pages, recent, list(map(bytes_of, recent)))
                recent = []

    def _divide(self, pages: Pages, weights: list[Matrix], sizes: list[int]) -> None:
        for weight, size, end in zip(weights, sizes, itertools.accumulate(sizes)):
            self.warming[weight] = Warming(pages, (end - size) / sum(sizes), end / sum(sizes))
