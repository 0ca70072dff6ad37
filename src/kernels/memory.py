"""Host memory that is touched only when used, and goes back to the system when dropped."""

import contextlib
import mmap
import sys

import torch
from torch import Tensor

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def map_pages(size: int, huge: bool = False) -> mmap.mmap:
    """Zeroed pages. Huge ones make streaming through weights and cache markedly faster."""
    pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    size = torch.Size(shape).numel() * dtype.itemsize
    pages = torch.frombuffer(map_pages(size, huge=True), dtype=torch.uint8)
    return pages[:size].view(dtype).view(shape)


def host_buffer(size: int, pinned: bool) -> Tensor:
    """Bytes for a device to copy, pinned where the system allows it: WSL2 and some containers don't."""
    if pinned:
        with contextlib.suppress(RuntimeError):
            return torch.empty(size, dtype=torch.uint8, pin_memory=True)
    return torch.empty(size, dtype=torch.uint8)


def is_out_of_memory(error: BaseException) -> bool:
    """Only a failed allocation. Anything else keeps its own cause."""
    if isinstance(error, OSError):
        return error.errno == 12
    signs = ("can't allocate memory", "CUDA error: out of memory", "MPS backend out of memory", "[CUDA]: out of memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def view_of(tensor: Tensor) -> memoryview:
    """A host tensor's memory. Unlike a torch call, using it never lets go of the GIL."""
    return tensor.numpy().data
