"""Allocates memory. Host memory is committed only when touched, and returns to the system when dropped."""

import contextlib
import ctypes
import math
import mmap
import sys
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class TensorSpec(NamedTuple):
    """Describes a tensor that the planner counts and a back end allocates, so that the two can't disagree."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def total_bytes(specs: Iterable[TensorSpec]) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in specs)


def map_pages(size: int, huge: bool = False) -> mmap.mmap:
    """Maps zeroed pages. Huge pages make streaming through weights and the KV cache markedly faster."""
    pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # Linux may be built without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    size = torch.Size(shape).numel() * dtype.itemsize
    pages = torch.frombuffer(map_pages(size, huge=True), dtype=torch.uint8)
    return pages[:size].view(dtype).view(shape)


def release_pages(tensor: Tensor) -> None:
    """Returns the memory of a host tensor from `zeros` to the system. The tensor stays usable, but loses its values."""
    ctypes.CDLL(None).madvise(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes), mmap.MADV_DONTNEED)


def host_buffer(size: int, pinned: bool) -> Tensor:
    """Allocates a buffer for copies to and from a device. Pinning is best effort: WSL2 and some containers refuse."""
    if pinned:
        with contextlib.suppress(RuntimeError):
            return torch.empty(size, dtype=torch.uint8, pin_memory=True)
    return torch.empty(size, dtype=torch.uint8)


def view_of(tensor: Tensor) -> memoryview:
    """Returns a view of a host tensor's memory. Unlike a torch call, using it never releases the GIL."""
    return tensor.numpy().data
