"""Holds LoRA adapters on the device, and makes the launches that apply them. A step without adapters has none."""

import torch
from torch import Tensor

from ...sizes import ceil_div
from .. import ops
from ..backend import Backend, BackendSpec, Packed
from ..memory import TensorSpec, zeros
from ..step import Limits, most_adapter_tiles
from ..weights import MAX_ADAPTERS, Matrix
from . import lora
from .common import INTERPRETED, UNIT_BYTES
from .launch import Launch, launch_on
from .lora import Entry
from .matmul_launches import Matmul
from .tiles import Target


def scratch(spec: BackendSpec, limits: Limits) -> list[TensorSpec]:
    """Describes a matmul's float32 sums, the output of LoRA's down projection, and the table of adapters."""
    most_ranks = spec.recording.adaptable()
    stacks = [each for each in spec.recording.stacks() if each[0] in most_ranks]
    return [
        TensorSpec((limits.tokens * max(len(each) * each[0].rows for each in stacks),), torch.float32),
        TensorSpec((limits.tokens * max(len(each) * most_ranks[each[0]] for each in stacks),), spec.numerics.dtype),
        TensorSpec((1 + MAX_ADAPTERS, sum(map(len, stacks)), len(Entry._fields)), torch.int64),
    ]


class Adapters:
    """Kernels find every adapter through one table. `tiles` and `count` are the step's `adapter_tiles`."""

    def __init__(self, backend: Backend, target: Target, tiles: Tensor, count: Tensor) -> None:
        self._target = target
        self._step = {"tiles": tiles, "count": count}
        self._most_spans = backend.limits.logit_rows
        self._most_ranks = backend.recording.adaptable()
        self._numbers = {matrix: number for number, matrix in enumerate(self._most_ranks)}
        self.sums, self._shrunk, self._table = (
            zeros(*each, backend.device) for each in scratch(backend.spec, backend.limits)
        )
        self._held: dict[int, Packed] = {}

    def covers(self, op: ops.Linear | ops.HeadLinear) -> bool:
        return isinstance(op, ops.HeadLinear) or op.weight in self._numbers

    def set(self, slot: int, packed: Packed) -> None:
        held = {matrix: tuple(each.to(self.sums.device) for each in pair) for matrix, pair in packed.items()}
        entries = torch.zeros_like(self._table[slot], device="cpu")
        for matrix, (up, down) in held.items():
            offsets = ((each.data_ptr() - self._shrunk.data_ptr()) // UNIT_BYTES for each in (up, down))
            entries[self._numbers[matrix]] = torch.tensor(Entry(len(down), *offsets))
        self._table[slot] = entries
        self._held[slot] = held

    def launches(self, matmul: Matmul) -> list[Launch]:
        """Returns the launches that add the adapters' updates to `sums`."""
        like: Matrix = matmul.stack.like
        heads, tiles = len(matmul.stack.matrices), most_adapter_tiles(matmul.rows, self._most_spans)
        arguments = self._step | {"shrunk": self._shrunk, "updates": self._table[0, self._numbers[like] :]}
        sizes = {"MATRICES": self._table.shape[1], "HEADS": heads, "MAX_RANK": self._most_ranks[like]}
        shrink_grid = (tiles, 1 if INTERPRETED else 4, heads)
        expand_grid = (tiles, ceil_div(like.rows, 128), heads)
        return [
            launch_on(
                self._target, lora.shrink, shrink_grid, x=matmul.x, **arguments, **sizes, K=like.columns, TILE=128
            ),
            launch_on(
                self._target, lora.expand, expand_grid, sums=self.sums, **arguments, **sizes, N=like.rows, TILE=128
            ),
        ]
