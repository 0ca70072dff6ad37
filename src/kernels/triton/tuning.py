"""Chooses among tiles on a card that we have not measured, at its first start, and remembers the choice."""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path

import torch
import triton
from torch import Tensor

from .launch import Call
from .tiles import Target, Tile


def milliseconds(run: Call) -> float:
    return float(triton.testing.do_bench(run, warmup=1, rep=5, return_mode="median"))


def _file() -> Path:
    """Beside Triton's compiled kernels, so that whatever keeps or clears those does the same for this."""
    return Path(triton.knobs.cache.dir) / "headrace-tiles.json"


class Tuner:
    def __init__(self, target: Target) -> None:
        self._card = f"{target.name}, triton {triton.__version__}"
        self._chosen: dict[str, Tile] = {}
        with contextlib.suppress(OSError, ValueError, TypeError):  # then they are timed again
            self._chosen = dict(json.loads(_file().read_text()))

    def choose(self, shape: str, tiles: list[Tile], product: Callable[[Tile], tuple[Call, Tensor]]) -> Tile:
        """The quickest that gives the same bits as the last. `product` is a tile's run, and where its result goes."""
        key = f"{self._card}: {shape}"
        if self._chosen.get(key) not in tiles:
            runs = [product(tile) for tile in tiles]
            results = [(run(), result.clone())[1] for run, result in runs]
            sound = [at for at, result in enumerate(results) if same_bits(result, results[-1])]
            self._chosen[key] = tiles[min(sound, key=lambda at: milliseconds(runs[at][0]))]
            self._save()
        return self._chosen[key]

    def _save(self) -> None:
        with contextlib.suppress(OSError):  # a read-only home only costs time
            draft = _file().with_suffix(f".{os.getpid()}")
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(self._chosen))
            draft.replace(_file())


def same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.view(torch.uint8), other.view(torch.uint8))


def fill_at_random(tensor: Tensor) -> None:
    """Without touching the host's generator."""
    values = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
    tensor.copy_(values if tensor.is_floating_point() else 30 * values)
