"""Turns a matmul into launches, with the tile that was chosen for it."""

import copy
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ...sizes import ceil_div
from ..encoding import TABLES, levels
from ..stacks import Stack
from . import matmul as kernels
from .common import UNIT_BYTES
from .launch import Launch, launch_on
from .tiles import Target, Tile, matmul_tiles, rows_per_program, split_k

_STACK_PARTS = ("values", "two_bits", "one_bit", "scales", "shifts", "factors", "offset_factors")


@dataclass
class Matmul:
    """A matmul of up to `rows` rows. `counts` holds a step's actual number, per expert if there are `expert_rows`."""

    out: Tensor
    x: Tensor
    stack: Stack
    counts: Tensor
    rows: int
    activation: str = "none"
    cap: float = 0.0
    expert_rows: Tensor | None = None
    top_k: int = 1  # how many rows of out read each row of x
    rows_per_expert: int = 0  # on average
    matrix_offsets: Tensor | None = None  # if some of the stack's matrices are offloaded

    @property
    def width(self) -> int:
        """The width of a row of the result, in which heads lie side by side."""
        return self.stack.like.outputs * (len(self.stack.matrices) if self.expert_rows is None else 1)

    @property
    def kind(self) -> str:
        """Matmuls of one kind run the same compiled code, given the same tile."""
        stack, like = self.stack, self.stack.like
        sizes = (len(stack.matrices), like.rows, like.columns, stack.depth, like.gated, like.encoding, self.top_k)
        present = [each is not None for each in (stack.bias, stack.order, self.expert_rows, self.matrix_offsets)]
        return repr((*sizes, self.x.dtype, self.out.dtype, self.activation, present))


class MatmulLauncher:
    """`requested` and `chosen` are keyed by a matmul's kind and rows. Until it is tuned, it uses its first tile."""

    def __init__(self, target: Target, split_k_sums: Tensor) -> None:
        self.target = target
        self.requested: dict[tuple[str, int], Matmul] = {}
        self.chosen: dict[tuple[str, int], Tile] = {}
        self._split_k_sums = split_k_sums
        self._levels: dict[str, Tensor] = {}

    def weight_arguments(self, stack: Stack) -> dict[str, Any]:
        """Returns the arguments by which a kernel reads a stack."""
        encoding, views = stack.like.encoding, stack.views(stack.memory[0])
        arguments = {name: views.get(name) for name in _STACK_PARTS} | {"K": stack.depth}
        if not encoding:
            return dict(arguments, levels=None, BITS=0, GROUP=0, CODEBOOK="", SCALES="", ZERO=None)
        if encoding.codebook in TABLES.keys() - {"e2m1"} and encoding.codebook not in self._levels:
            self._levels[encoding.codebook] = levels(encoding.codebook).to(self._split_k_sums.device)
        return dict(
            arguments, levels=self._levels.get(encoding.codebook), BITS=encoding.bits, GROUP=encoding.group,
            CODEBOOK=encoding.codebook, SCALES=encoding.scales, ZERO=encoding.zero,
        )  # fmt: skip

    def candidates(self, matmul: Matmul) -> list[Tile]:
        return matmul_tiles(self.target, matmul.stack, matmul.rows_per_expert or matmul.rows, matmul.x.itemsize)

    def launches(self, matmul: Matmul) -> list[Launch]:
        key = matmul.kind, matmul.rows
        self.requested.setdefault(key, matmul)
        return self.with_tile(matmul, self.chosen.get(key) or self.candidates(matmul)[0])

    def without_epilogue(self, matmul: Matmul, sums: Tensor) -> list[Launch]:
        """These launches leave x @ weight.T in `sums`, ready for `epilogue` with one range of K."""
        stack = copy.copy(matmul.stack)
        stack.like, stack.bias = replace(stack.like, gated=False), None
        return self.launches(replace(matmul, out=sums, stack=stack, activation="none"))

    def with_tile(self, matmul: Matmul, tile: Tile) -> list[Launch]:
        stack, like, expert_rows = matmul.stack, matmul.stack.like, matmul.expert_rows
        k_ranges, is_parallel = split_k(stack), tile["PARALLEL_K"]
        last_axis = k_ranges if is_parallel else len(stack.matrices)
        grid = (ceil_div(matmul.rows, tile["TILE_M"]), ceil_div(like.outputs, tile["TILE_N"]), last_axis)
        multiply = launch_on(
            self.target, kernels.matmul, grid, out=self._split_k_sums if is_parallel else matmul.out, x=matmul.x,
            **self.weight_arguments(stack), matrix_offsets=matmul.matrix_offsets, order=stack.order, bias=stack.bias,
            counts=matmul.counts, expert_rows=expert_rows, cap=float(matmul.cap),
            N=like.outputs, X_WIDTH=like.columns, MATRIX_STRIDE=stack.layout.bytes // UNIT_BYTES, GATED=like.gated,
            ACTIVATION=matmul.activation, EXPERT_STRIDE=0 if expert_rows is None else expert_rows.shape[1],
            TOP_K=matmul.top_k, HEADS=len(stack.matrices) if expert_rows is None else 1, SPLIT_K=k_ranges,
            **tile, **self.target.registers(),
        )  # fmt: skip
        return [multiply, self.epilogue(matmul, self._split_k_sums, k_ranges)] if is_parallel else [multiply]

    def epilogue(self, matmul: Matmul, sums: Tensor, k_ranges: int = 1) -> Launch:
        rows = rows_per_program()
        return launch_on(
            self.target, kernels.matmul_epilogue, (ceil_div(matmul.rows, rows), ceil_div(matmul.width, 512)),
            out=matmul.out, sums=sums, bias=matmul.stack.bias, count=matmul.counts, cap=float(matmul.cap), ROWS=rows,
            N=matmul.width, SPLIT_K=k_ranges, GATED=matmul.stack.like.gated, ACTIVATION=matmul.activation, TILE=512,
        )  # fmt: skip
