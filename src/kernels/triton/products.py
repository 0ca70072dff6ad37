"""The launches of a matrix product."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...sizes import ceil_div
from ..encoding import levels
from ..stacks import Stack
from . import matmul
from .codes import PART_NAMES
from .common import UNIT_BYTES
from .launch import Call, Launch, launch_on, run_all
from .tiles import Target, Tile, depth_parts, matmul_tiles, power_of_two, rows_at_once, runs_apart
from .tuning import Tuner, fill_at_random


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


class Products:
    """`parts` is room for the sums of a product's parts."""

    def __init__(self, target: Target, parts: Tensor, tuner: Tuner | None) -> None:
        self._target = target
        self._parts = parts
        self._tuner = tuner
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

    def launches(self, product: Product) -> list[Launch]:
        stack, like = product.stack, product.stack.like
        tiles = matmul_tiles(self._target, stack, product.usual_rows or product.rows, product.x.itemsize)
        if not self._tuner or len(tiles) == 1 or len(stack.matrices) > 1 or product.places is not None:
            return self._with_tile(product, tiles[0])

        def trial(tile: Tile) -> tuple[Call, Tensor]:
            fill_at_random(product.x[: product.rows])
            calls = self._with_tile(replace(product, counts=torch.full_like(product.counts[:1], product.rows)), tile)
            return partial(run_all, calls), product.out[: product.rows]

        shape = (power_of_two(product.rows), like.rows, stack.depth, like.gated, like.encoding, product.x.dtype)
        return self._with_tile(product, self._tuner.choose(str(shape), tiles, trial))

    def bare(self, product: Product, sums: Tensor) -> list[Launch]:
        """Leaves in `sums` what `finish` takes as one part."""
        stack = copy.copy(product.stack)
        stack.like, stack.bias = replace(stack.like, gated=False), None
        plain = replace(product, out=sums, stack=stack, activation="none")
        return self._with_tile(plain, matmul_tiles(self._target, stack, product.rows, product.x.itemsize)[0])

    def _with_tile(self, product: Product, tile: Tile) -> list[Launch]:
        stack, like, members = product.stack, product.stack.like, product.members
        parts, apart = depth_parts(stack), runs_apart(stack, product.rows)
        weights, constants = self.weights(stack)
        last_axis = parts if apart else len(stack.matrices)
        grid = (ceil_div(product.rows, tile["TILE_M"]), ceil_div(like.outputs, tile["TILE_N"]), last_axis)
        multiply = launch_on(
            self._target, matmul.matmul, grid, self._parts if apart else product.out, product.x, *weights,
            product.places, stack.order, stack.bias, product.counts, members, float(product.cap),
            OUTPUTS=like.outputs, COLUMNS=like.columns, **constants, STRIDE=stack.layout.bytes // UNIT_BYTES,
            GATED=like.gated, ACTIVATION=product.activation, MEMBERS=0 if members is None else members.shape[1],
            SHARING=product.sharing, HEADS=len(stack.matrices) if members is None else 1, PARTS=parts, APART=apart,
            ASSEMBLY=self._target.has_paired_arithmetic, **tile, **self._target.registers(255),
        )  # fmt: skip
        return [multiply, self.finish(product, self._parts, parts)] if apart else [multiply]

    def finish(self, product: Product, sums: Tensor, parts: int) -> Launch:
        like, at_once = product.stack.like, rows_at_once()
        outputs = like.outputs * len(product.stack.matrices)  # heads lie side by side
        return launch_on(
            self._target, matmul.finish_product, (ceil_div(product.rows, at_once), ceil_div(outputs, 512)),
            product.out, sums, product.stack.bias, product.counts, float(product.cap),
            OUTPUTS=outputs, PARTS=parts, GATED=like.gated, ACTIVATION=product.activation, ROWS=at_once, TILE=512,
        )  # fmt: skip
