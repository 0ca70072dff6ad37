"""Offloads some weights to host memory. The results stay bit-identical.

In a small step the kernels read the weights in place, over the bus. A large step would read them many times, so each
layer is copied to one of two staging buffers while the layer before it runs. Weights that could not be pinned are
always copied.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import driver
from ..memory import zeros
from ..stacks import Stack
from ..streams import Stream
from .common import UNIT_BYTES

MOST_ROWS_DIRECT = 128
REBALANCING_STEPS = 256
_EXCHANGES = 2  # the most experts that one rebalancing moves onto the device, in each layer
_PORTABLE_AND_MAPPED = 3
_HOST = torch.device("cpu")


@contextlib.contextmanager
def pinned(memory: Tensor, device: torch.device) -> Iterator[int]:
    """Pins host memory, and yields its address on the device. torch would round the size up to a power of two."""
    if device.type == "cpu":
        yield memory.data_ptr()
        return
    start, seen = ctypes.c_void_p(memory.data_ptr()), ctypes.c_void_p()
    driver.call("HostRegister", start, ctypes.c_size_t(memory.nbytes), _PORTABLE_AND_MAPPED)
    try:
        driver.call("HostGetDevicePointer", ctypes.byref(seen), start, 0)
        yield seen.value or 0
    finally:
        with contextlib.suppress(driver.DriverError):  # a device that has failed stays failed
            driver.call("HostUnregister", start)


class SplitStack:
    """A stack that lies partly on the device (`near`) and partly on the host (`far`).

    `order` lists its matrices as they lie in memory, those on the device first.
    """

    def __init__(
        self,
        stack: Stack,
        offloaded: int,
        staging: Tensor | None,
        device: torch.device,
        pin: Callable[[Tensor], int | None],
    ) -> None:
        size, count = stack.layout.bytes, len(stack.matrices)
        self.stack = stack
        self.order = list(range(count))
        self.near = zeros((count - offloaded, size), torch.uint8, device)
        self.far = zeros((offloaded, size), torch.uint8, _HOST)
        self.far_address = pin(self.far)
        # An embedding table is read a row at a time, so it is never staged.
        self.staging = self.far if staging is None else staging[: offloaded * size].view(offloaded, size)
        stack.memory = self.staging
        self.direct_offsets, self.staged_offsets = (zeros((count,), torch.int64, device) for _ in range(2))
        self._write_offsets()

    def memories(self) -> list[Tensor]:
        """Returns the bytes of each matrix, in the stack's own order."""
        lying = [*self.near, *self.far]
        return [memory for _, memory in sorted(zip(self.order, lying), key=lambda pair: pair[0])]

    def _write_offsets(self) -> None:
        size, origin = self.stack.layout.bytes, self.staging.data_ptr()
        near = self.near.data_ptr() + size * torch.arange(len(self.near))
        for offsets, far in ((self.direct_offsets, self.far_address or origin), (self.staged_offsets, origin)):
            addresses = torch.cat([near, far + size * torch.arange(len(self.far))])
            offsets.copy_(((addresses - origin) // UNIT_BYTES)[torch.tensor(self.order).argsort()])

    def exchange(self, near: int, far: int) -> None:
        """Exchanges a matrix on the device with one on the host, given their indices in the stack."""
        near_at, far_at = self.order.index(near), self.order.index(far)
        near_memory, far_memory, spare = self.near[near_at], self.far[far_at - len(self.near)], self.staging[0]
        for to, source in ((spare, near_memory), (near_memory, far_memory), (far_memory, spare)):
            to.copy_(source, non_blocking=self.far_address is not None)
        self.order[near_at], self.order[far_at] = far, near
        self._write_offsets()


class Offload:
    """Copies run on the `side` stream. Without `may_pin`, the kernels never read host memory."""

    def __init__(self, staging_bytes: int, device: torch.device, side: Stream | None, may_pin: bool) -> None:
        self.splits: dict[Stack, SplitStack] = {}
        self.uses: dict[Stack, Tensor] = {}  # how many steps have used each expert, by its layer's `up` stack
        self._device = device
        self._staging = zeros((2, staging_bytes // 2), torch.uint8, device)
        self._staged: list[SplitStack] = []  # in the order in which a step uses them
        self._mixtures: list[tuple[SplitStack, SplitStack]] = []
        self._streams: Any = None if device.type == "cpu" else torch.get_device_module(device)
        self._side = side
        self._may_pin = may_pin
        self._pins = contextlib.ExitStack()
        self._arrived: dict[SplitStack, Any] = {}
        self._steps = 0

    def add(self, stack: Stack, offloaded: int, is_table: bool) -> None:
        """Allocates a stack with some matrices on the host. Add stacks in the order in which a step uses them."""
        staging = None if is_table else self._staging[len(self._staged) % 2]
        split = self.splits[stack] = SplitStack(stack, offloaded, staging, self._device, self._pin)
        if not is_table:
            self._staged.append(split)

    def _pin(self, memory: Tensor) -> int | None:
        try:
            return self._pins.enter_context(pinned(memory, self._device)) if self._may_pin else None
        except driver.DriverError:  # WSL2 and some containers refuse
            return None

    def add_mixture(self, up: Stack, down: Stack) -> None:
        self._mixtures.append((self.splits[up], self.splits[down]))
        self.uses[up] = zeros((len(up.matrices),), torch.int32, self._device)

    @property
    def is_pinned(self) -> bool:
        return all(split.far_address for split in self.splits.values())

    def prepare(self, stack: Stack, tokens: int, counts: Tensor) -> tuple[list[Callable[[], None]], Tensor | None]:
        """Returns the calls that must precede a matmul, and the offsets at which its matrices then lie."""
        split = self.splits.get(stack)
        if not split:
            return [], None
        if tokens <= MOST_ROWS_DIRECT and self.is_pinned:
            return [], split.direct_offsets
        if tokens > MOST_ROWS_DIRECT:
            return [partial(self._await_and_start_next, self._staged.index(split))], split.staged_offsets
        return [partial(self._copy_used, split, counts)], split.staged_offsets

    def stage(self, offsets: Tensor | None) -> None:
        """Copies the matrices to these offsets, for a launch outside a step."""
        for split in self._staged:
            if split.staged_offsets is offsets:
                split.staging.copy_(split.far)

    def _start(self, split: SplitStack) -> None:
        if not self._side:
            split.staging.copy_(split.far)
            return
        self._side.wait_stream(self._streams.current_stream())  # an earlier layer may still be using the buffer
        with self._streams.stream(self._side):
            split.staging.copy_(split.far, non_blocking=True)
            self._arrived[split] = self._side.record_event()

    def _await_and_start_next(self, index: int) -> None:
        for split in self._staged[index + 1 if index else 0 : index + 2]:
            self._start(split)
        if self._side:
            self._streams.current_stream().wait_event(self._arrived.pop(self._staged[index]))

    def _copy_used(self, split: SplitStack, counts: Tensor) -> None:
        used = counts[: len(split.order)].tolist()
        for at, matrix in enumerate(split.order[len(split.near) :]):
            if used[matrix]:
                split.staging[at].copy_(split.far[at])

    def before_step(self) -> None:
        """Moves the most used experts onto the device, every REBALANCING_STEPS steps."""
        self._steps += 1
        if self._steps % REBALANCING_STEPS:
            return
        for up, down in self._mixtures:
            uses = self.uses[up.stack].tolist()
            near = sorted(up.order[: len(up.near)], key=uses.__getitem__)
            far = sorted(up.order[len(up.near) :], key=uses.__getitem__, reverse=True)
            for idle, busy in zip(near[:_EXCHANGES], far):
                if uses[busy] > 1.5 * uses[idle] + 2:  # by a margin, since an exchange crosses the bus twice
                    up.exchange(idle, busy)
                    down.exchange(idle, busy)
            self.uses[up.stack].floor_divide_(2)

    def close(self) -> None:
        """Unpins the host memory. The device must be idle."""
        self._pins.close()
