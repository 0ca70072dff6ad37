"""What every back end offers. Making one is free: it touches no device until `load`."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..sizes import round_up
from . import streams
from .findings import Finding
from .memory import zeros
from .ops import Buffer, Recording
from .placement import Placement
from .slabs import Slabs
from .step import Draws, Limits, Sampled, Span
from .storage import CacheLayout, Pages, Place, Storage, lay_out
from .weights import Matrix, Update, Vector

Kept: TypeAlias = dict[object, Any]  # weights in host memory, each in the form that its back end holds it in
Packed: TypeAlias = dict[Matrix, tuple[Tensor, ...]]  # an adapter in host memory, in the same way


class KernelError(RuntimeError):
    """One of Triton's kernels could not be compiled, loaded or launched."""


@dataclass(frozen=True)
class Numerics:
    """With the back end, all that decides the bits of an answer, and the threads that do not."""

    device: torch.device
    dtype: torch.dtype
    int8_cache: bool = False
    deterministic: bool = True
    cpu_variant: str | None = None
    threads: int = 1


class Backend(ABC):
    """Replays one recording. A step is `copy_blocks`, `forward`, `sample`, and the wait that returns.

    These are ordered like a device's stream, and may return before the work is done.
    """

    name: ClassVar[str]
    has_paged_cache: ClassVar[bool] = True
    warning: str | None = None
    findings: Sequence[Finding] = ()  # what the self-test found while this back end loaded
    grows_on_demand = False  # whether its user calls `grow_cache`. Otherwise all the blocks are there from the start.
    excess_bytes = 0  # of weights, which `load` must keep off the device
    slabs: Slabs
    cache: Tensor  # [blocks, block_bytes], or the first of several slabs
    places: dict[Storage, Place]
    buffers: dict[Buffer, Tensor]
    vectors: dict[Vector, Tensor]
    # Sums a buffer's first rows over the ranks, in place. Set where the model is sharded.
    sum_shards: Callable[[Tensor], None]
    _side_streams: tuple[streams.Stream, ...] = ()

    def __init__(self, recording: Recording, numerics: Numerics) -> None:
        self.recording = recording
        self.numerics = numerics
        self.device = numerics.device
        self.kept: Kept = {}  # what `load` takes from here, and not from the files

    @property
    def reuses_pages(self) -> bool:
        """Whether a later step may go on from them. Only then is there a use for prefixes, swap or drafts."""
        return self.has_paged_cache and not self.recording.bidirectional

    @cached_property
    def storage(self) -> list[Storage]:
        return self.recording.storage()

    @cached_property
    def layout(self) -> CacheLayout:
        """The other ranks of a sharded model are given the first's, since they all use its tables."""
        return lay_out(self.storage, self.page_bytes, self.pad_block)

    def pad_block(self, size: int) -> int:
        return size

    def slab_blocks(self) -> int:
        """How many the cache grows by, or 0 if its kernels need them all in one run."""
        return 0

    def grow_cache(self, blocks: int) -> None:  # noqa: B027
        """To hold at least so many, or all. It raises if the memory can't be had, and keeps what it got."""

    def weights_bytes(self) -> int:
        matrices = sum(count * self.matrix_bytes(each) for each, count in self.recording.copies(Matrix).items())
        return matrices + sum(4 * count * each.size for each, count in self.recording.copies(Vector).items())

    def placement(self, excess: int) -> Placement:
        """What it would offload in order to free so many bytes. Most back ends can't offload anything."""
        return Placement()

    def weights_on_host(self) -> Kept:
        return {vector: tensor.cpu() for vector, tensor in self.vectors.items()}

    def scratch_bytes(self, limits: Limits) -> int:
        buffers = self.recording.parts(Buffer)
        return sum(_rows(each, limits) * each.width * self.buffer_dtype(each).itemsize for each in buffers)

    def graph_bytes(self, limits: Limits) -> int:
        return 0

    def buffer_dtype(self, buffer: Buffer) -> torch.dtype:
        if buffer.indices:
            return torch.int32
        return torch.float32 if buffer.fp32 else self.numerics.dtype

    def load(self, limits: Limits, loaded: Callable[[int], None]) -> None:
        """Allocates and reads everything. `loaded` hears each weight's size, and may raise to give up."""
        self.limits = limits
        self.slabs = Slabs(limits.blocks, self.layout.block_bytes, self.device, self.slab_blocks())
        self.cache = self.slabs.anchor
        self.places = dict(zip(self.storage, self.layout.places, strict=True))
        self.buffers = {
            buffer: zeros((_rows(buffer, limits), buffer.width), self.buffer_dtype(buffer), self.device)
            for buffer in self.recording.parts(Buffer)
        }
        self.vectors = {
            vector: (self.kept[vector] if vector in self.kept else vector.read())
            .to(self.device, torch.float32)
            .contiguous()
            for vector in self.recording.parts(Vector)
        }

    def adapter_bytes(self, ranks: dict[Matrix, int]) -> int:
        """At most, for an adapter that has so many for each matrix."""
        copies, item = self.recording.copies(Matrix), self.numerics.dtype.itemsize
        return sum(
            copies[matrix] * item * round_up(count, 16) * (round_up(matrix.rows, 64) + matrix.columns)
            for matrix, count in ranks.items()
        )

    def adapter_scratch_bytes(self, limits: Limits) -> int:
        """What the first adapter takes, beside itself."""
        return 0

    def pack_update(self, matrix: Matrix, update: Update) -> tuple[Tensor, ...]:
        """It touches no device, so any thread may call it."""
        return tuple(each.to(self.numerics.dtype).contiguous() for each in update)

    def set_adapter(self, slot: int, packed: Packed) -> None:
        """Spans name it by its slot. An empty one is removed."""
        raise NotImplementedError

    def rewrite(self, matrices: list[Matrix]) -> None:
        """Reads these again, and every vector, into the memory that they have."""
        self.reset()
        for vector, tensor in self.vectors.items():
            tensor.copy_(vector.read())

    def close(self) -> None:
        """Gives everything back, even if an exception's traceback still holds this object."""
        if vars(self):
            with contextlib.suppress(RuntimeError):  # a device that has failed stays failed
                self._wait_for_device()
        for stream in self._side_streams:
            streams.give_back(stream)
        vars(self).clear()

    @abstractmethod
    def matrix_bytes(self, matrix: Matrix) -> int: ...

    @abstractmethod
    def page_bytes(self, pages: Pages) -> int:
        """Of one layer's 16 tokens."""

    @abstractmethod
    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        """Copies (source, destination) blocks. No destination is also a source."""

    @abstractmethod
    def forward(self, spans: list[Span]) -> None: ...

    @abstractmethod
    def sample(self, draws: Draws) -> Callable[[], Sampled]:
        """Draws from the last forward pass's logits. Returns the wait for the result."""

    def pooled(self, rows: int) -> Callable[[], NDArray[numpy.float32]]:
        """Returns the wait for a copy of the last forward pass's pooled vectors."""
        assert self.recording.pooled
        self.flush()
        vectors = self.buffers[self.recording.pooled][:rows].cpu().numpy().copy()
        return lambda: vectors

    @property
    def logits(self) -> Tensor:
        assert self.recording.logits
        return self.buffers[self.recording.logits]

    def side_stream(self) -> streams.Stream | None:
        """A new stream for work beside the steps, if the device has streams. `reset` and `close` wait for it."""
        if not streams.has_streams(self.device):
            return None
        self._side_streams += (streams.take(self.device),)
        return self._side_streams[-1]

    def reset(self) -> None:
        """After a failed step: drops or waits out whatever is left of it."""
        self._wait_for_device()

    def _wait_for_device(self) -> None:
        if streams.has_streams(self.device):
            for stream in (torch.get_device_module(self.device).current_stream(self.device), *self._side_streams):
                stream.synchronize()

    def flush(self) -> None:  # noqa: B027
        """Starts whatever was put off in order to run it in one call."""


def _rows(buffer: Buffer, limits: Limits) -> int:
    return limits.logit_rows if buffer.per_logit_row else limits.tokens
