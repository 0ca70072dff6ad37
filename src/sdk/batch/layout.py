"""Says which results an output holds, and numbers them in input order.

Shard i of n has the rows whose index leaves i when divided by n. So the shards are alike in size and in their mix of
rows, and rows that are appended to the input move no others to another shard.
"""

from collections.abc import Mapping
from typing import Any

import numpy

from ...errors import InvalidRequest
from .job import RowTask

_MAX_RESULTS = 2**31


class Layout:
    """A result's position counts the results before it in this output: all the samples of one row, then the next's."""

    def __init__(self, task: RowTask, input_rows: int) -> None:
        first, step = task.shard or (0, 1)
        self.input_rows = input_rows
        self.indices = range(first, input_rows, step)
        self.samples = task.n or 1
        self.size = len(self.indices) * self.samples
        self._is_numbered = task.n is not None
        if self.size > _MAX_RESULTS:
            raise InvalidRequest(
                f"The job has {self.size:,} results, and one output holds {_MAX_RESULTS:,}. Use shards."
            )

    def position(self, row: Mapping[str, Any]) -> int:
        """Returns the position of an output row, or raises KeyError if this output has no such row."""
        index, sample = row["index"], row["sample"] if self._is_numbered else 0
        if not all(type(each) is int or (type(each) is float and each.is_integer()) for each in (index, sample)):
            raise KeyError(index)
        if int(index) not in self.indices or not 0 <= sample < self.samples:
            raise KeyError(index)
        return self.indices.index(int(index)) * self.samples + int(sample)

    def positions_of(self, index: int) -> range:
        first = self.indices.index(index) * self.samples
        return range(first, first + self.samples)

    def key(self, position: int) -> tuple[int, int]:
        """Returns the index and the sample at a position."""
        return self.indices[position // self.samples], position % self.samples

    def size_within(self, limit: int | None) -> int:
        """Returns how many results the input's first `limit` rows have here."""
        indices = self.indices
        return (
            self.size
            if limit is None
            else len(range(indices.start, min(limit, indices.stop), indices.step)) * self.samples
        )

    def rows_with(self, flags: bytearray, value: int, limit: int | None = None) -> "numpy.ndarray[Any, Any]":
        """Takes a flag for each position, and returns for each input row whether one of its results has this value."""
        found = numpy.zeros(self.input_rows, bool)
        own = numpy.frombuffer(flags, numpy.uint8).reshape(-1, self.samples)
        found[self.indices.start :: self.indices.step] = (own == value).any(axis=1)
        if limit is not None:
            found[limit:] = False
        return found
