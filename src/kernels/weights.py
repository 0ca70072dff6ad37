"""Weights before a back end packs them: their shape and format, and a way to read them by slice."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..sizes import round_up
from .encoding import Encoding, Rows

# Weights are read, converted and packed this many elements at a time, which bounds memory while loading.
CHUNK_ELEMENTS = 2**20
MAX_ADAPTERS = 256
MAX_RANKS = 1024  # the total LoRA rank of all the layers that one matrix fuses
MAX_HEAD_RANKS = 128  # the same, for one head's matrix in a `HeadLinear`


def concatenate(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    values, *others = zip(*parts)
    return Rows(torch.cat(values), *(None if tensors[0] is None else torch.cat(tensors) for tensors in others))


@dataclass(eq=False)
class Vector:
    """A small float32 weight."""

    size: int
    read: Callable[[], Tensor]

    @classmethod
    def full(cls, size: int, value: float) -> "Vector":
        return cls(size, lambda: torch.full((size,), value))

    @classmethod
    def of_integers(cls, values: list[int]) -> "Vector":
        """Keeps int64 values, which no float could hold, as the bits of two floats each."""
        return cls(2 * len(values), lambda: torch.tensor(values, dtype=torch.int64).view(torch.float32))

    def part(self, elements: range) -> "Vector":
        return Vector(len(elements), lambda: self.read()[elements.start : elements.stop])


class Origin(NamedTuple):
    """The rows and columns of a checkpoint's layer that some rows of a matrix come from, transposed if `turned`."""

    layer: str
    shape: tuple[int, int]
    rows: range
    columns: range
    turned: bool = False


class Update(NamedTuple):
    """A LoRA update to one matrix: up @ down (PEFT's B and A), of [rows, rank] and [rank, columns]."""

    up: Tensor
    down: Tensor


@dataclass(eq=False)
class Matrix:
    """A [rows, columns] weight, of which `read(start, stop)` gives some rows.

    With an `encoding`, what is stored may be wider than `columns`, and in another order: stored column i multiplies
    input `order[i]`, or nothing if that is -1. A gated matrix holds the gate's rows and then as many rows of the value.
    """

    rows: int
    columns: int
    read: Callable[[int, int], Rows]
    encoding: Encoding | None = None
    order: Tensor | None = None
    bias: Vector | None = None
    gated: bool = False
    origins: tuple[Origin, ...] = ()  # from the top row down

    @property
    def depth(self) -> int:
        """The matmul's K as stored, which includes padding."""
        if self.order is not None:
            return len(self.order)
        return round_up(self.columns, max(32, self.encoding.group)) if self.encoding else self.columns

    @property
    def outputs(self) -> int:
        return self.rows // 2 if self.gated else self.rows

    def chunks(self, rows: int, multiple: int = 64) -> Iterator[tuple[int, int]]:
        """Yields ranges that cover `rows` rows, each small enough to hold while loading."""
        size = max(1, CHUNK_ELEMENTS // self.depth // 64) * multiple
        return ((start, min(start + size, rows)) for start in range(0, rows, size))


def pad_columns(values: Tensor, columns: int) -> Tensor:
    missing = columns - values.shape[-1]
    return torch.nn.functional.pad(values, (0, missing)) if missing else values
