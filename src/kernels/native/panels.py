"""Packs weights into the panels that csrc/matrix.h and csrc/coded.h describe."""

import ctypes
from typing import get_args

import torch
from torch import Tensor

from ...sizes import ceil_div, round_up
from ..encoding import Codebook, Encoding, Rows, ScaleType, levels
from ..weights import Matrix, pad_columns
from .records import Record

PANEL = 64
CHUNK = 256


class Panels:
    """The packed layout of one matrix."""

    def __init__(self, matrix: Matrix, dtype: torch.dtype) -> None:
        self.matrix = matrix
        encoding = matrix.encoding
        # The range of e5m2 is too wide for 16-bit integers.
        self.float_inputs = dtype == torch.float32 or bool(encoding and encoding.codebook == "e5m2")
        self.bits = encoding.bits if encoding else 8 * dtype.itemsize
        self.depth = round_up(matrix.depth, 32)
        self.group = encoding.group if encoding else CHUNK
        self.panel_bytes = PANEL * (self._header_bytes() + self.depth * self.bits // 8)
        self.bytes = ceil_div(matrix.rows, PANEL) * self.panel_bytes

    def _header_bytes(self) -> int:
        """Returns the size of one row's scales, zero points and offsets."""
        encoding, chunks = self.matrix.encoding, ceil_div(self.depth, CHUNK)
        if not encoding:
            return 4 * chunks if self.bits == 16 else 0
        groups = self.depth // self.group
        if encoding.is_plain:
            return 3 * groups
        scales = groups * encoding.scale_dtype.itemsize + (4 * chunks if encoding.has_factors else 0)
        return 2 * scales if encoding.has_offsets else scales

    def input_bytes(self) -> int:
        """Returns an upper bound on the size of one input row, once it is converted for the matmul tile."""
        return ceil_div(self.depth, CHUNK) * (CHUNK * (4 if self.float_inputs else 2) + 64)

    def describe(self, library: ctypes.CDLL, memory: Tensor, bias: Tensor | None, number: int) -> Record:
        matrix, encoding = self.matrix, self.matrix.encoding
        return Record(
            library, "Matrix", data=memory, panel_bytes=self.panel_bytes, bits=self.bits, outputs=matrix.outputs,
            columns=matrix.columns, depth=self.depth, group=self.group, gated=matrix.gated,
            float_inputs=self.float_inputs, order=None if matrix.order is None else matrix.order.int().contiguous(),
            bias=bias, encoding=_describe(library, encoding) if encoding and not encoding.is_plain else None,
            number=number,
        )  # fmt: skip

    def pack(self, library: ctypes.CDLL, described: Record) -> None:
        """Reads and packs the matrix into the memory that `described` points to, which must be zeroed."""
        for start, stop in self.matrix.chunks(self.matrix.rows):
            rows = self.matrix.read(start, stop)
            if not self.matrix.encoding:
                rows = Rows(pad_columns(rows.values.float(), self.depth))
            parts = {name: None if part is None else part.contiguous() for name, part in rows._asdict().items()}
            packing = Record(library, "Pack", matrix=described, first_row=start, rows=stop - start, **parts)
            library.headrace_pack(packing.address)


def _describe(library: ctypes.CDLL, encoding: Encoding) -> Record:
    return Record(
        library, "Encoding", bits=encoding.bits, codebook=get_args(Codebook).index(encoding.codebook),
        levels=levels(encoding.codebook), scales=get_args(ScaleType).index(encoding.scales),
        scale_bytes=encoding.scale_dtype.itemsize, zero=encoding.zero, has_offsets=encoding.has_offsets,
        has_factors=encoding.has_factors,
    )  # fmt: skip
