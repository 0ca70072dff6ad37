"""The layout of weights that the reference and Triton back ends share.

Floats are [rows, K]. Quantized codes are cut along K into slices of SLAB = 128 columns, laid out so that unpacking
them moves nothing between lanes. A code of under 8 bits is split over planes of 4, 2 and 1 bits, lowest bits first:

    4 bits   values: int16 [slices, rows, 32]. Nibble j of word i is column 32 j + i of the slice.
    2 bits   two_bits: uint8 [slices, rows, 32], with that column's in bits 2 j and 2 j + 1.
    1 bit    one_bit: uint8 [slices, rows, 16], with that column's in bit 2 j + i // 16 of byte i % 16.
    8 bits   values: uint8 [slices, rows, 128].

Scales and shifts are [groups, rows], and factors [K / SPAN, rows]. A matrix's parts are contiguous in memory.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..sizes import ceil_div, round_up
from .encoding import SPAN, Encoding, Rows
from .weights import Matrix, pad_columns

SLAB = 128
QUARTER = SLAB // 4
_ALIGNMENT = 128
_PLANES = (
    ("values", 8, torch.uint8), ("values", 4, torch.int16), ("two_bits", 2, torch.uint8), ("one_bit", 1, torch.uint8)
)  # fmt: skip


class Part(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class StackLayout:
    depth: int
    parts: dict[str, Part]
    bytes: int  # for one matrix


@functools.lru_cache(maxsize=1024)
def stack_layout(rows: int, depth: int, encoding: Encoding | None, dtype: torch.dtype) -> StackLayout:
    if encoding:
        depth = round_up(depth, SLAB)
    parts = {}
    size = 0
    for name, (shape, kind) in (
        _packed(rows, depth, encoding) if encoding else {"values": ((rows, depth), dtype)}
    ).items():
        parts[name] = Part(size, shape, kind)
        size += round_up(math.prod(shape) * kind.itemsize, _ALIGNMENT)
    return StackLayout(depth, parts, size)


def _packed(rows: int, depth: int, encoding: Encoding) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    slices, groups, spans = depth // SLAB, (depth // encoding.group, rows), (ceil_div(depth, SPAN), rows)
    parts: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
        name: ((slices, rows, SLAB * bits // 8 // dtype.itemsize), dtype)
        for name, bits, dtype in _PLANES
        if encoding.bits & bits
    }
    parts["scales"] = (groups, encoding.scale_dtype)
    if encoding.shift_dtype:
        parts["shifts"] = (groups, encoding.shift_dtype)
    if encoding.has_factors:
        parts["factors"] = (spans, encoding.factor_dtype)
    if encoding.has_factors and encoding.has_offsets:
        parts["offset_factors"] = (spans, encoding.factor_dtype)
    return parts


class Stack:
    """Matrices of one shape and encoding: a layer's experts or heads, or a single weight."""

    memory: Tensor  # [count, bytes]. If some matrices are offloaded, this is only the base of their offsets.

    def __init__(self, matrices: list[Matrix], dtype: torch.dtype, device: torch.device) -> None:
        self.matrices = matrices
        self.like = like = matrices[0]
        self.layout = stack_layout(like.rows, max(matrix.depth for matrix in matrices), like.encoding, dtype)
        self.depth = self.layout.depth
        self.bias: Tensor | None = None  # [count, rows]
        self.order: Tensor | None = None  # [count, K]
        if any(matrix.order is not None for matrix in matrices):
            orders = [torch.arange(each.columns) if each.order is None else each.order for each in matrices]
            self.order = torch.stack([pad_columns(order + 1, self.depth) - 1 for order in orders]).int().to(device)

    def views(self, memory: Tensor) -> dict[str, Tensor]:
        """Views one matrix's bytes as its parts."""
        return {
            name: memory[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            for name, (offset, shape, dtype) in self.layout.parts.items()
        }

    def write(self, matrix: Matrix, memory: Tensor) -> None:
        """Reads and packs a matrix into `memory`, which must be zeroed."""
        views = self.views(memory)
        for start, stop in matrix.chunks(matrix.rows):
            rows = matrix.read(start, stop)
            if not matrix.encoding:
                views["values"][start:stop] = rows.values
                continue
            parts = {name: part.T for name, part in rows._asdict().items() if part is not None and name != "values"}
            for name, part in (parts | _pack_codes(pad_columns(rows.values, self.depth), matrix.encoding.bits)).items():
                views[name][: len(part), start:stop] = part

    def rows(self, index: int, rows: Tensor | slice) -> Tensor:
        """Returns some rows of one matrix, dequantized."""
        views, encoding = self.views(self.memory[index]), self.like.encoding
        if not encoding:
            return views["values"][rows]
        parts = {name: view[:, rows].transpose(0, 1) for name, view in views.items()}
        codes, low = torch.zeros((), dtype=torch.uint8), 0
        for name, bits, dtype in _PLANES:
            if encoding.bits & bits:
                plane = parts.pop(name)
                fields = [plane >> shift & 2**bits - 1 for shift in range(0, 8 * dtype.itemsize, bits)]
                codes, low = codes | torch.cat(fields, dim=2).to(torch.uint8) << low, low + bits
        return encoding.decode(Rows(codes.flatten(1), **parts))


def _pack_codes(codes: Tensor, code_bits: int) -> dict[str, Tensor]:
    slices, planes = codes.unflatten(1, (-1, SLAB)).transpose(0, 1), {}
    for name, bits, dtype in _PLANES:
        if code_bits & bits:
            fields = (slices & 2**bits - 1).to(dtype).chunk(8 * dtype.itemsize // bits, dim=2)
            planes[name] = functools.reduce(torch.bitwise_or, (each << bits * j for j, each in enumerate(fields)))
            slices = slices >> bits
    return planes
