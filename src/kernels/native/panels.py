"""Packs weights into the panels that csrc/matrix.h and csrc/coded.h describe."""

import ctypes
import functools
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from ...sizes import ceil_div, round_up
from ..encoding import TABLES, Encoding, Rows, ScaleType, levels
from ..weights import Matrix, pad_columns
from .records import Record

PANEL = 64
CHUNK = 256
_CODEBOOKS = ("integers", "table", "e4m3", "e5m2")
_UNSHIFTED, _ZERO_POINTS, _OFFSETS = range(3)


class Panels:
    """The packed layout of one matrix."""

    def __init__(self, matrix: Matrix, dtype: torch.dtype) -> None:
        self.matrix = matrix
        encoding = matrix.encoding
        # The range of e5m2 is too wide for 16-bit integers.
        self.float_inputs = dtype == torch.float32 or bool(encoding and encoding.codebook == "e5m2")
        self.bits = encoding.bits if encoding else 8 * dtype.itemsize
        self.depth = round_up(matrix.depth, 32)
        self.panel_bytes = self._bytes(self.depth)
        self.bytes = ceil_div(matrix.rows, PANEL) * self.panel_bytes

    def _bytes(self, depth: int) -> int:
        """Returns the size of the first `depth` columns of a panel, with their scales, zero points and offsets."""
        encoding, chunks = self.matrix.encoding, ceil_div(depth, CHUNK)
        if not encoding:
            return PANEL * (depth * self.bits // 8 + (4 * chunks if self.bits == 16 else 0))
        shift = encoding.shift_dtype.itemsize if encoding.shift_dtype and not encoding.is_symmetric else 0
        factors = encoding.has_factors * (1 + encoding.has_offsets) * encoding.factor_dtype.itemsize
        header = depth // encoding.group * (encoding.scale_dtype.itemsize + shift) + chunks * factors
        return PANEL * (header + depth * self.bits // 8)

    def input_bytes(self) -> int:
        """Returns an upper bound on the size of one input row, once it is converted for the matmul tile."""
        return ceil_div(self.depth, CHUNK) * (CHUNK * (4 if self.float_inputs else 2) + 128)

    def describe(self, library: ctypes.CDLL, memory: Tensor, bias: Tensor | None, number: int) -> Record:
        matrix, encoding = self.matrix, self.matrix.encoding
        return Record(
            library, "Matrix", data=memory, panel_bytes=self.panel_bytes, chunk_bytes=self._bytes(CHUNK),
            bits=self.bits, outputs=matrix.outputs, columns=matrix.columns, depth=self.depth, gated=matrix.gated,
            float_inputs=self.float_inputs, order=None if matrix.order is None else matrix.order.int().contiguous(),
            bias=bias, encoding=_describe(library, encoding) if encoding else None, number=number,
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


class _IntegerLevels(NamedTuple):
    """Says how the integer kernels read codes. `Encoding` in csrc/coded.h describes the fields."""

    level_bits: int
    zero: int
    unit: float
    table: Tensor | None = None


def _integer_levels(encoding: Encoding) -> _IntegerLevels:
    if encoding.codebook == "integers":
        return _IntegerLevels(
            encoding.bits, 2 ** (encoding.bits - 1) if encoding.is_symmetric else encoding.zero or 0, 1
        )
    if encoding.codebook not in TABLES:
        return _IntegerLevels(16, 0, 1 / 8)  # FP8, as finely as a group's sum allows without overflowing
    values = TABLES[encoding.codebook]
    exact = [times for times in (1, 2, 4, 8) if all(value * times % 1 == 0 for value in values)]
    times = exact[0] if exact else 4096
    zero = round(-min(values) * times) if exact else 0
    entries = [round(value * times) + zero for value in values]
    table = torch.tensor([entry >> shift & 255 for shift in (0, 8) for entry in entries], dtype=torch.uint8)
    return _IntegerLevels(max(entries).bit_length() if exact else 16, zero, 1 / times, table)


@functools.cache
def _describe(library: ctypes.CDLL, encoding: Encoding) -> Record:
    shift = _OFFSETS if encoding.has_offsets else _ZERO_POINTS
    if not encoding.has_offsets and (encoding.is_symmetric or not encoding.is_plain):
        shift = _UNSHIFTED
    return Record(
        library, "Encoding", bits=encoding.bits, group=encoding.group, shift=shift, has_factors=encoding.has_factors,
        codebook=_CODEBOOKS.index("table" if encoding.codebook in TABLES else encoding.codebook),
        scales=get_args(ScaleType).index(encoding.scales), levels=levels(encoding.codebook),
        **_integer_levels(encoding)._asdict(),
    )  # fmt: skip
