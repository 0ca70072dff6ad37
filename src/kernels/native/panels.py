"""Packs weights into the panels that csrc/matrix.h describes."""

import ctypes

import torch
from torch import Tensor

from ...sizes import ceil_div, round_up
from ..weights import Matrix, Rows, pad_columns
from .records import Record

PANEL = 64
CHUNK = 256
_HEADER_BYTES = {32: 0, 16: 4 * PANEL, 8: 3 * PANEL, 4: 3 * PANEL}


class Panels:
    """The packed shape of one matrix."""

    def __init__(self, matrix: Matrix, dtype: torch.dtype) -> None:
        self.matrix = matrix
        self.dtype = dtype
        self.bits = matrix.bits or 8 * dtype.itemsize
        self.depth = round_up(matrix.depth, 32)
        self.group = matrix.group if matrix.bits else CHUNK
        headers = ceil_div(self.depth, self.group) * _HEADER_BYTES[self.bits]
        self.panel_bytes = headers + self.depth * PANEL * self.bits // 8
        self.bytes = ceil_div(matrix.rows, PANEL) * self.panel_bytes

    def input_bytes(self) -> int:
        """At most what one row of inputs takes once it is prepared for the tile."""
        return ceil_div(self.depth, CHUNK) * (CHUNK * self.dtype.itemsize + 64)

    def pack(self, library: ctypes.CDLL, memory: Tensor, bias: Tensor | None) -> Record:
        matrix = self.matrix
        order = None if matrix.order is None else matrix.order.to(torch.int32).contiguous()
        packed = Record(
            library, "Matrix", data=memory, panel_bytes=self.panel_bytes, bits=self.bits, outputs=matrix.outputs,
            columns=matrix.columns, depth=self.depth, group=self.group, gated=matrix.gated,
            float_inputs=self.dtype == torch.float32, order=order, bias=bias,
        )  # fmt: skip
        for start, stop in matrix.chunks(matrix.rows):
            read = matrix.read(start, stop)
            if not matrix.bits:
                read = Rows(pad_columns(read.values.float(), self.depth))
            values, scales, zeros = (None if part is None else part.contiguous() for part in read)
            rows = Record(
                library, "Pack", matrix=packed, first_row=start, rows=stop - start, values=values, scales=scales,
                zeros=zeros,
            )  # fmt: skip
            library.headrace_pack(rows.address)
        return packed
