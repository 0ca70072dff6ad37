"""Stores swapped-out KV blocks, in host memory that is allocated on demand or in a private file."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from ...kernels.memory import host_buffer, map_pages, view_of
from ...kernels.slabs import Slabs
from ...kernels.streams import Stream
from ...sizes import MiB
from ..scheduling.sequence import Work

_SLAB_BYTES = 32 * MiB


class MemoryStore:
    def __init__(self, block_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._slab_slots = max(1, _SLAB_BYTES // block_bytes)
        self._slabs: dict[int, Any] = {}

    def _allocate(self, size: int) -> Any:
        return memoryview(map_pages(size))

    def _slot(self, slot: int) -> Any:
        slab, index = divmod(slot, self._slab_slots)
        if slab not in self._slabs:
            self._slabs[slab] = self._allocate(self._slab_slots * self._block_bytes)
        return self._slabs[slab][index * self._block_bytes : (index + 1) * self._block_bytes]

    def write(self, slot: int, block: Any) -> None:
        self._slot(slot)[:] = block

    def read(self, slot: int, block: Any) -> None:
        block[:] = self._slot(slot)

    def close(self) -> None:
        self._slabs.clear()


class PinnedStore(MemoryStore):
    """Stores the blocks of a KV cache on an accelerator. Copies are asynchronous, on the current stream."""

    def _allocate(self, size: int) -> Tensor:
        return host_buffer(size, pinned=True)

    def write(self, slot: int, block: Tensor) -> None:
        self._slot(slot).copy_(block, non_blocking=True)

    def read(self, slot: int, block: Tensor) -> None:
        block.copy_(self._slot(slot), non_blocking=True)


class FileStore:
    """The file has no name, so nobody else can open it and a crash leaves nothing behind.

    It is made at the first write. So a disk that is full costs only a recomputation, and can't keep the engine asleep.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None

    def _descriptor(self) -> int:
        self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        return self._file.fileno()

    def write(self, slot: int, block: memoryview | Tensor) -> None:
        data = view_of(block.cpu()) if isinstance(block, Tensor) else block
        if os.pwrite(self._descriptor(), data, slot * len(data)) < len(data):
            raise OSError("the swap file's disk is full")

    def read(self, slot: int, block: memoryview | Tensor) -> None:
        data = memoryview(bytearray(len(block))) if isinstance(block, Tensor) else block
        if os.preadv(self._descriptor(), [data], slot * len(data)) < len(data):
            raise OSError("the swap file is shorter than what was written")
        if isinstance(block, Tensor):
            block.copy_(torch.frombuffer(data, dtype=torch.uint8))

    def close(self) -> None:
        if self._file:
            self._file.close()


class Swap:
    def __init__(self, slabs: Slabs, folder: Path | None, side: Stream | None) -> None:
        cache = slabs.anchor
        self._slabs: Slabs | None = slabs
        self._size = cache.shape[1]
        self._on_host = on_host = cache.device.type == "cpu"
        self.store = FileStore(folder) if folder else (MemoryStore if on_host else PinnedStore)(self._size)
        self._streams: Any = torch.get_device_module(cache.device)
        self._side = side

    def start(self, work: Work) -> Callable[[], None]:
        """Starts the copies, and returns a function that waits for them. On an accelerator they overlap the step."""
        if not self._side:
            self._copy(work)
            return lambda: None
        self._side.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._side):
            try:
                self._copy(work)
            except BaseException:
                self._side.synchronize()  # the blocks are about to be reused
                raise
            done: Callable[[], None] = self._side.record_event().synchronize
        return done

    def _copy(self, work: Work) -> None:
        assert self._slabs
        flat = [part.flatten() for part in self._slabs.parts]
        slabs: list[Any] = list(map(view_of, flat)) if self._on_host else flat
        for move, pairs in ((self.store.write, work.swap_outs), (self.store.read, work.swap_ins)):
            for block, slot in pairs:
                slab, index = self._slabs.find(block)
                move(slot, slabs[slab][index * self._size : (index + 1) * self._size])

    def close(self) -> None:
        self.store.close()
        self._slabs = None
