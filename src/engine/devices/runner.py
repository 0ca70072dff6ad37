"""Runs steps on a back end. It alone holds tensors."""

import contextlib
import copy
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...kernels import streams
from ...kernels.backend import Backend, Kept, Packed
from ...kernels.ops import Recording
from ...kernels.step import UNUSED_DRAW, Draws, Limits, Sampled, Span
from ...kernels.weights import Matrix, Vector
from ...models.checkpoints.tensors import StoredTensor
from ...models.lora import Lora
from ..scheduling.sequence import Work
from .swap import Swap

Tensors = dict[str, StoredTensor]


@dataclass
class Handle:
    """A step that has been launched."""

    started: float = field(default_factory=time.perf_counter)
    sampled: Callable[[], Sampled] = lambda: Sampled([], [], [], [])
    pooled: Callable[[], NDArray[numpy.float32] | None] = lambda: None
    swapped: Callable[[], None] = lambda: None
    swap_error: Exception | None = None
    swap_seconds: float = 0.0


def runs_ahead(device: torch.device, ranks: int) -> bool:
    """Whether a step is launched before the last one is collected."""
    return streams.has_streams(device) and ranks == 1


class Runner:
    """A step is `launch`, `sample` and `collect`. The next may be launched before this one is collected."""

    _swap: Swap | None = None

    def __init__(self, backend: Backend, record: Callable[[Tensors], Recording]) -> None:
        """`record` gives this rank's share of the same model, over other tensors."""
        self.backend = backend
        self._record = record
        self._adapters: dict[int, Packed] = {}
        self._most_blocks: int | None = None
        self.unloaded = copy.copy(backend)  # it can measure and pack, even asleep
        self._kept: Kept = {}
        self.runs_ahead = runs_ahead(backend.device, ranks=1)
        self.takes_blocks_on_touch = backend.device.type == "cpu" and not backend.slab_blocks()

    def load(self, limits: Limits, swap_dir: Path | None, loaded: Callable[[int], None]) -> None:
        """Call this on the thread that will run the steps: a device and a stream are chosen for each thread."""
        if streams.has_streams(self.backend.device):
            streams.bind_thread(self.backend.device)
        self._limits = limits
        self._swap_dir = swap_dir
        self._fill(loaded)

    def _fill(self, loaded: Callable[[int], None]) -> None:
        self.backend.load(self._limits, loaded)
        self.backend.kept = {}
        if self._most_blocks is not None:
            self.backend.slabs.size = self._most_blocks
        for slot, packed in self._adapters.items():
            self.backend.set_adapter(slot, packed)
        self._swap = Swap(self.backend.slabs, self._swap_dir, self.backend.side_stream())

    @property
    def blocks_held(self) -> int:
        return min(self.backend.slabs.held, self.backend.slabs.size)

    def grow(self, blocks: int) -> None:
        self.backend.grow_cache(blocks)

    def limit_cache(self, blocks: int) -> None:
        self._most_blocks = blocks
        if self._swap:
            self.backend.slabs.size = blocks

    def pack(self, adapter: Lora) -> Packed:
        """Any thread may call this."""
        backend = self.unloaded
        return {matrix: backend.pack_update(matrix, update) for matrix, update in adapter.updates(backend.recording)}

    def set_adapter(self, slot: int, adapter: Lora | None, packed: Packed | None = None) -> None:
        """None removes one."""
        packed = packed or (self.pack(adapter) if adapter else {})
        if self._swap:
            self.backend.set_adapter(slot, packed)
        self._adapters[slot] = packed

    def write_weights(self, tensors: Tensors, changed: set[str]) -> None:
        """Asleep, it only notes where to read them from."""
        recording, fresh = self.unloaded.recording, self._record(tensors)
        for vector, new_vector in zip(recording.parts(Vector), fresh.parts(Vector), strict=True):
            vector.read = new_vector.read
        stale = []
        for matrix, new in zip(recording.parts(Matrix), fresh.parts(Matrix), strict=True):
            matrix.read = new.read
            if any(origin.layer in changed or f"{origin.layer}.weight" in changed for origin in new.origins):
                stale.append(matrix)
        self._kept = {}
        if self._swap:
            self.backend.rewrite(stale)

    def sleep(self, keeps_weights: bool) -> None:
        """Gives back all that it holds on the device. Weights that it does not keep are read again on waking."""
        if self._swap:
            self.backend.reset()
            self._kept = self.backend.weights_on_host() if keeps_weights else {}
            self._empty()

    def wake(self) -> None:
        """If it fails, the runner is still asleep."""
        if self._swap:
            return
        self.backend = copy.copy(self.unloaded)
        self.backend.kept = self._kept
        try:
            self._fill(lambda size: None)
        except BaseException:
            self._empty()
            raise
        self._kept = {}

    def share_sums(self, sum_shards: Callable[[Tensor], None]) -> None:
        self.backend.sum_shards = self.unloaded.sum_shards = sum_shards

    def launch(self, work: Work) -> Handle:
        handle = Handle()
        if self._swap and (work.swap_outs or work.swap_ins):
            try:
                handle.swapped = self._swap.start(work)
            except Exception as error:
                handle.swap_error = error
            handle.swap_seconds = time.perf_counter() - handle.started
        if work.copies:
            self.backend.copy_blocks(work.copies)
        if work.spans:
            self.backend.forward(work.spans)
        else:
            self.backend.flush()
        return handle

    def sample(self, handle: Handle, draws: Draws) -> None:
        if draws.rows and self.backend.recording.logits:
            handle.sampled = self.backend.sample(draws)
        if draws.wants_pooled or (draws.rows and not self.backend.recording.logits):
            handle.pooled = self.backend.pooled(len(draws))

    def collect(self, handle: Handle) -> Sampled:
        sampled = handle.sampled()._replace(pooled=handle.pooled())
        waiting_since = time.perf_counter()
        handle.swapped()
        handle.swap_seconds += time.perf_counter() - waiting_since
        return sampled

    def probe(self) -> None:
        """Drops what a failed step left, and runs one token in a spare block. It raises if nothing can run."""
        self.backend.reset()
        draws = Draws()
        draws.rows += UNUSED_DRAW
        layout, spare = self.backend.layout, array("i", [self.backend.limits.blocks - 1])
        tables = [spare] * layout.page_tables + [spare * layout.state_blocks] * (layout.tables - layout.page_tables)
        handle = self.launch(Work([Span(0, [0], tables, 1)]))
        self.sample(handle, draws)
        self.collect(handle)

    def check(self, error: Exception) -> None:
        """After a step failed with `error`: raises if the engine can't go on."""
        for patience in (0.01, 0.1, 0.5, 0):
            with contextlib.suppress(Exception):
                return self.probe()
            time.sleep(patience)
        raise error

    def close(self) -> None:
        self._kept = {}
        self._adapters = {}
        self._empty()

    def _empty(self) -> None:
        self.backend.close()  # first, since it waits for the swap's copies
        if self._swap:
            self._swap.close()
        self._swap = None
        device = self.unloaded.device
        if device.type != "cpu":
            with contextlib.suppress(RuntimeError):  # a device that has failed stays failed
                torch.get_device_module(device).empty_cache()
