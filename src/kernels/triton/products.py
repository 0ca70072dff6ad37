"""The launches of a matrix product."""

import copy
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ...sizes import ceil_div
from ..encoding import levels
from ..stacks import Stack
from . import matmul
from .codes import PART_NAMES
from .common import UNIT_BYTES
from .launch import Launch, launch_on
from .tiles import Target, Tile, depth_parts, matmul_tiles, rows_at_once


@dataclass
class Product:
    """Of up to `rows` rows. `counts` has how many there are, for each expert if there are `members`."""

    out: Tensor
    x: Tensor
    stack: Stack
    counts: Tensor
    rows: int
    activation: str = "none"
    cap: float = 0.0
    members: Tensor | None = None
    sharing: int = 1
    usual_rows: int = 0  # of one expert
    places: Tensor | None = None  # of the matrices, if they are not all in the stack's memory

    @property
    def width(self) -> int:
        """Of a row of the result, in which heads lie side by side."""
        return self.stack.like.outputs * (len(self.stack.matrices) if self.members is None else 1)

    @property
    def kind(self) -> str:
        """Products of one kind run the same compiled code, if they have the same tile."""
        stack, like = self.stack, self.stack.like
        sizes = (len(stack.matrices), like.rows, like.columns, stack.depth, like.gated, like.encoding, self.sharing)
        present = [each is not None for each in (stack.bias, stack.order, self.members, self.places)]
        return repr((*sizes, self.x.dtype, self.out.dtype, self.activation, present))


class Products:
    """`parts` is room for the sums of a product's parts.

    `asked` and `chosen` are by a product's kind and rows. Until a tile is chosen for one, it has its first candidate.
    """

    def __init__(self, target: Target, parts: Tensor) -> None:
        self.target = target
        self.asked: dict[tuple[str, int], Product] = {}
        self.chosen: dict[tuple[str, int], Tile] = {}
        self._parts = parts
        self._levels: dict[str, Tensor] = {}

    def weights(self, stack: Stack) -> tuple[list[Tensor | None], dict[str, Any]]:
        """The arguments and constants by which a kernel reads a stack."""
        encoding, views, table = stack.like.encoding, stack.views(stack.memory[0]), None
        constants = {"DEPTH": stack.depth, "BITS": 0, "GROUP": 0, "CODEBOOK": "", "SCALES": "", "ZERO": None}
        if encoding:
            constants |= {"BITS": encoding.bits, "GROUP": encoding.group, "ZERO": encoding.zero}
            constants |= {"CODEBOOK": encoding.codebook, "SCALES": encoding.scales}
            if encoding.codebook in ("nf4", "fp4"):
                table = self._levels.setdefault(encoding.codebook, levels(encoding.codebook).to(self._parts.device))
        return [*map(views.get, PART_NAMES), table], constants

    def candidates(self, product: Product) -> list[Tile]:
        return matmul_tiles(self.target, product.stack, product.usual_rows or product.rows, product.x.itemsize)

    def launches(self, product: Product) -> list[Launch]:
        key = product.kind, product.rows
        self.asked.setdefault(key, product)
        return self.with_tile(product, self.chosen.get(key) or self.candidates(product)[0])

    def bare(self, product: Product, sums: Tensor) -> list[Launch]:
        """Leaves in `sums` what `finish` takes as one part."""
        stack = copy.copy(product.stack)
        stack.like, stack.bias = replace(stack.like, gated=False), None
        return self.launches(replace(product, out=sums, stack=stack, activation="none"))

    def with_tile(self, product: Product, tile: Tile) -> list[Launch]:
        stack, like, members = product.stack, product.stack.like, product.members
        parts, apart = depth_parts(stack), tile["APART"]
        weights, constants = self.weights(stack)
        last_axis = parts if apart else len(stack.matrices)
        grid = (ceil_div(product.rows, tile["TILE_M"]), ceil_div(like.outputs, tile["TILE_N"]), last_axis)
        multiply = launch_on(
            self.target, matmul.matmul, grid, self._parts if apart else product.out, product.x, *weights,
            product.places, stack.order, stack.bias, product.counts, members, float(product.cap),
            OUTPUTS=like.outputs, COLUMNS=like.columns, **constants, STRIDE=stack.layout.bytes // UNIT_BYTES,
            GATED=like.gated, ACTIVATION=product.activation, MEMBERS=0 if members is None else members.shape[1],
            SHARING=product.sharing, HEADS=len(stack.matrices) if members is None else 1, PARTS=parts,
            **tile, **self.target.registers(),
        )  # fmt: skip
        return [multiply, self.finish(product, self._parts, parts)] if apart else [multiply]

    def finish(self, product: Product, sums: Tensor, parts: int) -> Launch:
        like, at_once = product.stack.like, rows_at_once()
        return launch_on(
            self.target, matmul.finish_product, (ceil_div(product.rows, at_once), ceil_div(product.width, 512)),
            product.out, sums, product.stack.bias, product.counts, float(product.cap),
            OUTPUTS=product.width, PARTS=parts, GATED=like.gated, ACTIVATION=product.activation, ROWS=at_once,
            TILE=512,
        )  # fmt: skip
