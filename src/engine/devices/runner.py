"""Runs steps on a back end, and replaces the back end across sleep. The rest of the engine holds no device memory."""

import contextlib
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...kernels import streams
from ...kernels.backend import Backend, BackendSpec, HostWeights, LoadOptions, Packed
from ...kernels.memory import view_of
from ...kernels.recording import DRAFT, FOLLOW, Recording
from ...kernels.step import UNUSED_DRAW, Draws, Limits, Rows, Sampled, Span
from ...kernels.weights import Matrix, Vector
from ...models.checkpoints.tensors import StoredTensor
from ...models.lora import Lora
from ..scheduling.sequence import Work
from .hardware import free_device_memory
from .swap import Swap

Tensors = dict[str, StoredTensor]


@dataclass
class Handle:
    """A step that has been launched."""

    started: float = field(default_factory=time.perf_counter)
    sampled: Callable[[], Sampled] = lambda: Sampled([], [], [], [])
    pooled: Callable[[], NDArray[numpy.float32] | None] = lambda: None
    logits: Rows = field(default_factory=dict)
    states: Rows = field(default_factory=dict)
    swapped: Callable[[], None] = lambda: None
    swap_error: Exception | None = None
    swap_seconds: float = 0.0


def runs_ahead(device: torch.device, ranks: int) -> bool:
    """Returns whether a step is launched before the previous one is collected (overlapped scheduling)."""
    return streams.has_streams(device) and ranks == 1


class Runner:
    """A step is `launch`, `sample` and `collect`. The next may be launched before this one is collected."""

    def __init__(
        self,
        spec: BackendSpec,
        record: Callable[[Tensors], Recording],
        *,
        excess_bytes: int = 0,
        grows_on_demand: bool = False,
        sum_shards: Callable[[Tensor], None] = LoadOptions.sum_shards,
    ) -> None:
        """`record` records this rank's shard of the same model over other tensors. See `LoadOptions` for the rest."""
        self.spec = spec
        self.runs_ahead = runs_ahead(spec.device, ranks=1)
        self.takes_blocks_on_touch = spec.device.type == "cpu" and not spec.slab_blocks()
        self._record = record
        self._options = partial(
            LoadOptions, excess_bytes=excess_bytes, grows_on_demand=grows_on_demand, sum_shards=sum_shards
        )
        self._backend: Backend | None = None  # None while asleep
        self._swap: Swap | None = None
        # These three outlive a back end, and are applied to the next.
        self._adapters: dict[int, Packed] = {}
        self._most_blocks: int | None = None
        self._host_weights: HostWeights = {}

    @property
    def backend(self) -> Backend:
        assert self._backend, "the runner is asleep or closed"
        return self._backend

    def load(self, limits: Limits, swap_dir: Path | None, loaded: Callable[[int], None]) -> None:
        """Call this on the thread that will run the steps, since each thread has its own device and stream."""
        if streams.has_streams(self.spec.device):
            streams.bind_thread(self.spec.device)
        self._limits = limits
        self._swap_dir = swap_dir
        self._load_backend(self._options(limits, progress=loaded))

    def _load_backend(self, options: LoadOptions) -> None:
        try:
            self._backend = backend = self.spec.load(options)
            if self._most_blocks is not None:
                backend.slabs.size = self._most_blocks
            for slot, packed in self._adapters.items():
                backend.set_adapter(slot, packed)
            if self.spec.reuses_pages:
                self._swap = Swap(backend.slabs, self._swap_dir, backend.resources.side_stream())
        except BaseException:
            self._close_backend()
            raise

    @property
    def blocks_held(self) -> int:
        return min(self._backend.slabs.held, self._backend.slabs.size) if self._backend else 0

    def grow(self, blocks: int) -> None:
        self.backend.grow_cache(blocks)

    def limit_cache(self, blocks: int) -> None:
        self._most_blocks = blocks
        if self._backend:
            self._backend.slabs.size = blocks

    def free_cache(self) -> None:
        """Gives back the KV cache's memory, and keeps the weights. No block may be in use."""
        self.backend.free_cache()
        self._empty_allocator()

    def free_memory(self) -> int:
        return free_device_memory(self.spec.device)

    def _block(self, block: int) -> Tensor:
        slabs = self.backend.slabs
        slab, index = slabs.find(block)
        return slabs.parts[slab][index]

    def read_blocks(self, blocks: "array[int]") -> bytearray:
        """Copies blocks to host memory, end to end. No step in flight may write them."""
        return bytearray().join(view_of(self._block(block).cpu()) for block in blocks)

    def write_blocks(self, blocks: "array[int]", content: memoryview) -> None:
        for block, part in zip(blocks, numpy.frombuffer(content, numpy.uint8).reshape(len(blocks), -1), strict=True):
            if (target := self._block(block)).is_cpu:  # torch would start its own threads for the copy
                target.numpy()[:] = part
            else:
                target.copy_(torch.from_numpy(part))

    def pack(self, adapter: Lora) -> Packed:
        """Converts an adapter to the back end's format. Any thread may call this."""
        spec = self.spec
        return {matrix: spec.pack_update(matrix, update) for matrix, update in adapter.updates(spec.recording)}

    def set_adapter(self, slot: int, adapter: Lora | None, packed: Packed | None = None) -> None:
        """Loads an adapter into a slot, or clears the slot if it is given neither `adapter` nor what that packs to."""
        packed = packed or (self.pack(adapter) if adapter else {})
        if self._backend and (packed or slot in self._adapters):
            self._backend.set_adapter(slot, packed)
        if packed:
            self._adapters[slot] = packed
        else:
            self._adapters.pop(slot, None)

    def write_weights(self, tensors: Tensors, changed: set[str]) -> None:
        """Points every weight at `tensors`, and reads the `changed` ones again unless the runner is asleep."""
        recording, fresh = self.spec.recording, self._record(tensors)
        for vector, new_vector in zip(recording.parts(Vector), fresh.parts(Vector), strict=True):
            vector.read = new_vector.read
        stale = []
        for matrix, new in zip(recording.parts(Matrix), fresh.parts(Matrix), strict=True):
            matrix.read = new.read
            if any(origin.layer in changed or f"{origin.layer}.weight" in changed for origin in new.origins):
                stale.append(matrix)
        for weight in (*stale, *recording.parts(Vector)):
            self._host_weights.pop(weight, None)
        if self._backend:
            self._backend.rewrite(stale)

    def sleep(self, keeps_weights: bool) -> None:
        """Closes the back end. Weights that are not kept in host memory are read from their files on waking."""
        if self._backend:
            self._backend.reset()
            self._host_weights = self._backend.weights_on_host() if keeps_weights else {}
            self._close_backend()

    def wake(self) -> None:
        """Loads a new back end. If that fails, the runner is still asleep."""
        if not self._backend:
            self._load_backend(self._options(self._limits, host_weights=self._host_weights))
            self._host_weights = {}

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
        recording = self.spec.recording
        if draws.rows and recording.logits:
            handle.sampled = self.backend.sample(draws)
        if draws.wants_pooled or (draws.rows and not recording.logits):
            handle.pooled = self.backend.pooled(len(draws))
        if (rows := draws.wanted_logits) and recording.logits:
            handle.logits = dict(zip(rows, self.backend.copy_rows(recording.logits, rows)))
        if (rows := draws.wanted_states) and recording.states:
            handle.states = dict(zip(rows, self.backend.copy_rows(recording.states, rows) / recording.states_scale))

    def follow(self, spans: list[Span]) -> None:
        """Has the draft head write its KV cache for the step that was just sampled."""
        self.backend.forward_head(spans, FOLLOW)
        self.backend.flush()

    def draft(self, spans: list[Span], draws: Draws) -> list[int]:
        """Has the draft head sample one token for each span. No step may be uncollected."""
        self.backend.forward_head(spans, DRAFT)
        return self.backend.sample(draws)().tokens

    def collect(self, handle: Handle) -> Sampled:
        sampled = handle.sampled()._replace(pooled=handle.pooled(), logits=handle.logits, states=handle.states)
        waiting_since = time.perf_counter()
        handle.swapped()
        handle.swap_seconds += time.perf_counter() - waiting_since
        return sampled

    def probe(self) -> None:
        """Drops what a failed step left, and runs one token in the spare block. This raises if nothing can run."""
        self.backend.reset()
        draws = Draws()
        draws.rows += UNUSED_DRAW
        layout, spare = self.spec.layout, array("i", [self._limits.blocks - 1])
        tables = [spare] * layout.page_tables + [spare * layout.state_blocks] * (layout.tables - layout.page_tables)
        handle = self.launch(Work([Span(0, [0], tables, 1)]))
        self.sample(handle, draws)
        self.collect(handle)

    def check(self, error: Exception) -> None:
        """Checks that the device still works after a step failed with `error`, and raises that error if not."""
        for patience in (0.01, 0.1, 0.5, 0):
            with contextlib.suppress(Exception):
                return self.probe()
            time.sleep(patience)
        raise error

    def close(self) -> None:
        self._host_weights = {}
        self._adapters = {}
        self._close_backend()

    def _close_backend(self) -> None:
        if self._backend:
            self._backend.close()  # first, since it waits for the swap's copies
        if self._swap:
            self._swap.close()
        self._backend = self._swap = None
        self._empty_allocator()

    def _empty_allocator(self) -> None:
        if self.spec.device.type != "cpu":
            with contextlib.suppress(RuntimeError):  # a device that has failed stays failed
                torch.get_device_module(self.spec.device).empty_cache()
