"""Small kernels that test a GPU's features without a model. Each check returns whether the result is exact."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import KernelError
from ..memory import zeros
from ..streams import Stream
from .common import UNIT_BYTES, at_offset, await_previous_kernel
from .dequantize import QUARTER, dequantize_int4
from .graphs import as_graphs
from .launch import Call, launch_on, run_all
from .offload import pinned
from .self_test import bit_identical
from .tiles import Target

_TILE = 1024
_LINKS = 8  # launches in a chain


@triton.jit
def relay(out: tl.tensor, x: tl.tensor, offset: tl.tensor, TILE: tl.constexpr, PDL: tl.constexpr) -> None:
    """Reverses x, so that the first program reads what the previous launch wrote last, and exposes an early start."""
    await_previous_kernel(PDL)
    words = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(out + words, 3 * tl.load(at_offset(x, tl.load(offset)) + tl.num_programs(0) * TILE - 1 - words) + words)


@triton.jit
def unpack(out: tl.tensor, ROWS: tl.constexpr, ASSEMBLY: tl.constexpr) -> None:
    """Dequantizes every possible 16-bit word, with a zero point and a scale that change from row to row."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    words = rows * QUARTER + tl.arange(0, QUARTER)[None, :]
    zero, scale = rows % 17, ((rows * 37 % 1021 - 510).to(tl.float32) / 4099).to(tl.float16).to(tl.float32)
    for j in tl.static_range(4):
        weights = dequantize_int4(words.to(tl.int16), zero, scale, j, out.dtype.element_ty, ASSEMBLY)
        tl.store(out + 4 * words + j, weights)


class Probes:
    def __init__(self, target: Target, device: torch.device) -> None:
        self._plain = replace(target, has_dependent_launch=False)
        self._device = device
        self._words = 8 * target.multiprocessors * _TILE
        self._buffers = zeros((2, self._words), torch.int32, device)
        self._zero_offset = zeros((1,), torch.int64, device)
        self._generator = torch.Generator().manual_seed(0)

    def _chain(self, target: Target, first_offset: Tensor) -> list[Call]:
        """The chain reads its input at `first_offset` from the first buffer, and leaves its result in that buffer."""
        grid, buffers = (self._words // _TILE,), self._buffers
        offsets = [first_offset] + [self._zero_offset] * (_LINKS - 1)
        return [
            launch_on(target, relay, grid, out=buffers[1 - link % 2], x=buffers[link % 2], offset=offset, TILE=_TILE)
            for link, offset in enumerate(offsets)
        ]

    def _relays(self, calls: list[Call], source: Tensor) -> bool:
        """Runs the chain twice, since a stale read or a launch captured with its data would be right the first time."""
        for _ in range(2):
            expected = torch.randint(2**16, (self._words,), generator=self._generator, dtype=torch.int32)
            source.copy_(expected)
            run_all(calls)
            for _ in range(_LINKS):
                expected = 3 * expected.flip(0) + torch.arange(self._words, dtype=torch.int32)
            if not torch.equal(self._buffers[0].cpu(), expected):
                return False
        return True

    def require_triton(self) -> None:
        if not self._relays(self._chain(self._plain, self._zero_offset), self._buffers[0]):
            raise KernelError("the simplest kernel gave a wrong result")

    def graphs(self, stream: Stream) -> bool:
        return self._relays(as_graphs(self._chain(self._plain, self._zero_offset), stream), self._buffers[0])

    def dependent_launch(self, capture_stream: Stream | None) -> bool:
        """Launches are close enough together to overlap only in a graph, so this check also runs in one."""
        calls = self._chain(replace(self._plain, has_dependent_launch=True), self._zero_offset)
        if not self._relays(calls, self._buffers[0]):
            return False
        return not capture_stream or self._relays(as_graphs(calls, capture_stream), self._buffers[0])

    def inline_assembly(self, dtype: torch.dtype) -> bool:
        results, rows = zeros((2, 4 * 2**16), dtype, self._device), 128
        grid = (2**16 // QUARTER.value // rows,)
        for out, is_assembly in zip(results, (False, True)):
            launch_on(self._plain, unpack, grid, out=out, ROWS=rows, ASSEMBLY=is_assembly)()
        return bit_identical(results[0], results[1])

    def pinned_reads(self) -> bool:
        source = zeros((self._words,), torch.int32, torch.device("cpu"))
        with pinned(source, self._device) as address:
            offset = torch.full_like(self._zero_offset, (address - self._buffers.data_ptr()) // UNIT_BYTES)
            return self._relays(self._chain(self._plain, offset), source)
