"""Chooses each matmul's tile: the fastest of those that are bit-identical to the plain tile on this GPU."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...sizes import ceil_div
from .launch import compile_all, run_all
from .matmul_launches import Matmul, MatmulLauncher
from .offload import Offload
from .remembered import Remembered
from .self_test import SelfTest, bit_identical
from .tiles import MAX_PARALLEL_K_ROWS, Tile, plain_matmul_tile, power_of_two

# Rounding to 16 bits hides all but about one in 2**14 of the differences between two orders of summation.
_VALUES_TO_COMPARE = 2**17
_MAX_ROUNDS = 16
_TIMINGS = 5


class Tuner:
    """Tuning overwrites a step's buffers. Reading `filler` evicts the weights from the L2 cache."""

    def __init__(self, matmuls: MatmulLauncher, self_test: SelfTest, offload: Offload, filler: Tensor) -> None:
        self._matmuls = matmuls
        self._self_test = self_test
        self._offload = offload
        self._filler = filler
        self._device = filler.device
        self._fastest = Remembered("tiles", matmuls.target, self._device)
        self._generator = torch.Generator(self._device).manual_seed(0)

    def choose_tiles(self, checkpoint: Callable[[], None]) -> None:
        """Chooses a tile for every requested matmul that has none yet."""
        matmuls = self._matmuls
        pending = [matmul for key, matmul in matmuls.requested.items() if key not in matmuls.chosen]
        trials = (matmuls.with_tile(each, tile) for each in pending for tile in self._likely_trials(each))
        compile_all((launch for launches in trials for launch in launches), self._device, checkpoint)
        largest = {matmul.kind: matmul for matmul in sorted(pending, key=lambda each: each.rows)}
        for matmul in pending:
            matmuls.chosen[matmul.kind, matmul.rows] = self._choose(matmul, largest[matmul.kind])
            checkpoint()

    def _is_timed(self, matmul: Matmul) -> bool:
        """Timing can't foresee an expert's rows or the bus's speed, and the rules are already fitted to some GPUs."""
        is_predictable = len(matmul.stack.matrices) == 1 and matmul.matrix_offsets is None
        return is_predictable and not self._matmuls.target.is_measured

    def _likely_trials(self, matmul: Matmul) -> list[Tile]:
        tiles = self._matmuls.candidates(matmul)[: None if self._is_timed(matmul) else 1]
        untried = [tile for tile in tiles if not self._self_test.knows("tuned tiles", f"{matmul.kind} {tile}")]
        return [*untried, self._plain_tile(matmul)] if untried else []

    def _plain_tile(self, matmul: Matmul) -> Tile:
        return plain_matmul_tile(self._matmuls.target, matmul.stack, matmul.x.itemsize)

    def _choose(self, matmul: Matmul, largest: Matmul) -> Tile:
        plain = self._plain_tile(matmul)

        def is_sound(tile: Tile) -> bool:
            agrees = partial(self._agrees, largest, tile, plain)
            return tile == plain or self._self_test.passes("tuned tiles", agrees, f"{matmul.kind} {tile}")

        sound = filter(is_sound, self._matmuls.candidates(matmul))
        if not self._is_timed(matmul):
            return next(sound, plain)
        tiles, key = list(sound) or [plain], f"{matmul.kind} {power_of_two(matmul.rows)}"
        if len(tiles) > 1 and self._fastest.entries.get(key) not in tiles:
            self._prepare(matmul)
            self._fastest.add(key, min(tiles, key=partial(self._milliseconds, matmul)))
        return self._fastest.entries[key] if len(tiles) > 1 else tiles[0]

    def _prepare(self, matmul: Matmul) -> None:
        """Fills all of the matmul's rows with random inputs. With experts, the first expert gets every row."""
        self._offload.stage(matmul.matrix_offsets)
        matmul.x[: matmul.rows].normal_(generator=self._generator)
        if matmul.expert_rows is not None:
            matmul.counts.zero_()
            matmul.expert_rows[0, : matmul.rows] = torch.arange(matmul.rows, device=self._device)
        matmul.counts[:1].fill_(matmul.rows)

    def _agrees(self, largest: Matmul, tile: Tile, plain: Tile) -> bool:
        wanted = 1 if largest.out.dtype == torch.float32 else _VALUES_TO_COMPARE
        rows = max(tile["TILE_M"], min(ceil_div(wanted, largest.width), MAX_PARALLEL_K_ROWS))
        matmul = replace(largest, rows=min(largest.rows, rows))
        out = matmul.out.view(-1)[: matmul.rows * matmul.width]

        def result(tile: Tile) -> Tensor:
            out.zero_()
            run_all(self._matmuls.with_tile(matmul, tile))
            return out.cpu()

        for _ in range(min(ceil_div(wanted, len(out)), _MAX_ROUNDS)):
            self._prepare(matmul)
            if not bit_identical(result(tile), result(plain)):
                return False
        return True

    def _milliseconds(self, matmul: Matmul, tile: Tile) -> float:
        """Times with events on our own stream, since synchronizing the device would break another thread's capture."""
        launches, module = self._matmuls.with_tile(matmul, tile), torch.get_device_module(self._device)
        events = [(module.Event(enable_timing=True), module.Event(enable_timing=True)) for _ in range(_TIMINGS)]
        for start, end in events:
            self._filler.max()  # This also keeps the GPU busy while the host launches.
            start.record()
            run_all(launches)
            end.record()
        module.current_stream().synchronize()
        return float(statistics.median(start.elapsed_time(end) for start, end in events))
