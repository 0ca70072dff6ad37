"""Chooses each matmul's tile: one that has given the plain tile's bits on this card, and of those the quickest."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...sizes import ceil_div
from .launch import compile_all, run_all
from .offload import Offload
from .products import Product, Products
from .remembered import Remembered
from .self_test import SelfTest, same_bits
from .tiles import MOST_ROWS_APART, Tile, plain_matmul_tile, power_of_two

# Rounding to 16 bits hides all but about one in 2**14 of the differences between two orders of summation.
_VALUES_TO_COMPARE = 2**17
_MOST_ROUNDS = 16
_TIMINGS = 5


class Tuner:
    """It overwrites the buffers of a step. Reading `filler` pushes the weights out of the L2 cache."""

    def __init__(self, products: Products, self_test: SelfTest, offload: Offload, filler: Tensor) -> None:
        self._products = products
        self._self_test = self_test
        self._offload = offload
        self._filler = filler
        self._device = filler.device
        self._quickest = Remembered("tiles", products.target, self._device)
        self._generator = torch.Generator(self._device).manual_seed(0)

    def choose_tiles(self, checkpoint: Callable[[], None]) -> None:
        """For every product that has been asked for, and has none yet."""
        products = self._products
        pending = [product for key, product in products.asked.items() if key not in products.chosen]
        trials = (products.with_tile(each, tile) for each in pending for tile in self._likely_trials(each))
        compile_all((launch for launches in trials for launch in launches), self._device, checkpoint)
        largest = {product.kind: product for product in sorted(pending, key=lambda each: each.rows)}
        for product in pending:
            products.chosen[product.kind, product.rows] = self._choose(product, largest[product.kind])
            checkpoint()

    def _is_timed(self, product: Product) -> bool:
        """An expert's rows and the bus's speed can't be known now, and the rules are fitted to some cards already."""
        return not self._products.target.is_measured and len(product.stack.matrices) == 1 and product.places is None

    def _likely_trials(self, product: Product) -> list[Tile]:
        tiles = self._products.candidates(product)[: None if self._is_timed(product) else 1]
        untried = [tile for tile in tiles if not self._self_test.knows("tuned tiles", f"{product.kind} {tile}")]
        return [*untried, self._plain_tile(product)] if untried else []

    def _plain_tile(self, product: Product) -> Tile:
        return plain_matmul_tile(self._products.target, product.stack, product.x.itemsize)

    def _choose(self, product: Product, largest: Product) -> Tile:
        plain = self._plain_tile(product)

        def is_sound(tile: Tile) -> bool:
            agrees = partial(self._agrees, largest, tile, plain)
            return tile == plain or self._self_test.passes("tuned tiles", agrees, f"{product.kind} {tile}")

        sound = filter(is_sound, self._products.candidates(product))
        if not self._is_timed(product):
            return next(sound, plain)
        tiles, key = list(sound) or [plain], f"{product.kind} {power_of_two(product.rows)}"
        if len(tiles) > 1 and self._quickest.entries.get(key) not in tiles:
            self._prepare(product)
            self._quickest.add(key, min(tiles, key=partial(self._milliseconds, product)))
        return self._quickest.entries[key] if len(tiles) > 1 else tiles[0]

    def _prepare(self, product: Product) -> None:
        """Random inputs for all of its rows. Of experts, the first gets them all."""
        self._offload.stage(product.places)
        product.x[: product.rows].normal_(generator=self._generator)
        if product.members is not None:
            product.counts.zero_()
            product.members[0, : product.rows] = torch.arange(product.rows, device=self._device)
        product.counts[:1].fill_(product.rows)

    def _agrees(self, largest: Product, tile: Tile, plain: Tile) -> bool:
        wanted = 1 if largest.out.dtype == torch.float32 else _VALUES_TO_COMPARE
        rows = max(tile["TILE_M"], min(ceil_div(wanted, largest.width), MOST_ROWS_APART))
        product = replace(largest, rows=min(largest.rows, rows))
        out = product.out.view(-1)[: product.rows * product.width]

        def result(tile: Tile) -> Tensor:
            out.zero_()
            run_all(self._products.with_tile(product, tile))
            return out.cpu()

        for _ in range(min(ceil_div(wanted, len(out)), _MOST_ROUNDS)):
            self._prepare(product)
            if not same_bits(result(tile), result(plain)):
                return False
        return True

    def _milliseconds(self, product: Product, tile: Tile) -> float:
        """By events on our own stream. Waiting for the whole device would spoil another thread's capture."""
        launches, module = self._products.with_tile(product, tile), torch.get_device_module(self._device)
        events = [(module.Event(enable_timing=True), module.Event(enable_timing=True)) for _ in range(_TIMINGS)]
        for start, end in events:
            self._filler.max()  # it also keeps the device busy while the host launches
            start.record()
            run_all(launches)
            end.record()
        module.current_stream().synchronize()
        return float(statistics.median(start.elapsed_time(end) for start, end in events))
