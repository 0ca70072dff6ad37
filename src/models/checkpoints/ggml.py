"""This module reads GGUF tensors. Common types stay quantized, and the `gguf` library dequantizes the others."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...kernels.encoding import Encoding, Rows
from .stored import ALL, Stored
from .tensors import StoredTensor


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[..., at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).flatten(1)


def _runs(packed: Tensor, run: int, bits: int) -> Tensor:
    """Unpacks codes. Each group of `run` bytes holds several runs of `run` codes, the first in the lowest bits."""
    runs = packed.unflatten(-1, (-1, 1, run))
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    codes: Tensor = (runs >> shifts) & ((1 << bits) - 1)
    return codes.flatten(1)


def _centered(codes: Tensor, blocks: Tensor, zero: int) -> Rows:
    scales = _half(blocks, 0)
    return Rows(codes, scales, torch.full_like(scales, zero, dtype=torch.uint8))


def _five_bits(blocks: Tensor) -> Tensor:
    return _runs(blocks[..., -16:], 16, 4) | _runs(blocks[..., -20:-16], 1, 1) << 4


def _k_rows(blocks: Tensor, codes: Tensor) -> Rows:
    """Decodes a K-quant block's eight 6-bit scales and eight 6-bit offsets.

    The high bits of the last four of each are stored in the top bits of the first four's bytes.
    """
    first_scales, first_offsets, rest = blocks[..., 4:16].chunk(3, dim=-1)
    scales = torch.cat([first_scales & 63, rest & 15 | first_scales >> 6 << 4], dim=-1)
    offsets = torch.cat([first_offsets & 63, rest >> 4 | first_offsets >> 6 << 4], dim=-1)
    scales, offsets = (each.flatten(1).view(torch.int8) for each in (scales, offsets))
    return Rows(codes, scales, offsets, _half(blocks, 0).float(), _half(blocks, 2).float())


def _q6_k(blocks: Tensor) -> Rows:
    codes = _runs(blocks[..., :128], 64, 4) | _runs(blocks[..., 128:192], 32, 2) << 4
    return Rows(codes, blocks[..., 192:208].flatten(1).view(torch.int8), factors=_half(blocks, 208).float())


_WITH_OFFSETS = Encoding(4, 32, zero=0, has_offsets=True)
_K = replace(_WITH_OFFSETS, scales="int8", has_factors=True)
# The types that stay quantized. Each function takes [rows, blocks, bytes per block]. 5-bit codes are kept in 6 bits.
KEPT: dict[str, tuple[Encoding, Callable[[Tensor], Rows]]] = {
    "Q8_0": (Encoding(8, 32), lambda blocks: _centered(blocks[..., 2:].flatten(1) ^ 128, blocks, 128)),
    "Q4_0": (Encoding(4, 32), lambda blocks: _centered(_runs(blocks[..., 2:], 16, 4), blocks, 8)),
    "Q4_1": (_WITH_OFFSETS, lambda blocks: Rows(_runs(blocks[..., 4:], 16, 4), _half(blocks, 0), -_half(blocks, 2))),
    "Q5_0": (Encoding(6, 32, zero=16), lambda blocks: Rows(_five_bits(blocks), _half(blocks, 0))),
    "Q5_1": (
        replace(_WITH_OFFSETS, bits=6),
        lambda blocks: Rows(_five_bits(blocks), _half(blocks, 0), -_half(blocks, 2)),
    ),
    "Q4_K": (_K, lambda blocks: _k_rows(blocks, _runs(blocks[..., 16:], 32, 4))),
    "Q5_K": (
        replace(_K, bits=6),
        lambda blocks: _k_rows(blocks, _runs(blocks[..., 48:], 32, 4) | _runs(blocks[..., 16:48], 32, 1) << 4),
    ),
    "Q6_K": (Encoding(6, 16, scales="int8", zero=32, has_factors=True), _q6_k),
    "MXFP4": (
        Encoding(4, 32, "e2m1", "e8m0", zero=0),
        lambda blocks: Rows(_runs(blocks[..., 1:], 16, 4), blocks[..., 0]),
    ),
}
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass
class GgmlTensor(StoredTensor):
    """A GGUF tensor reads as floats.

    llama.cpp's converter permutes some tensors, so `row_order` and `column_order` map our indices to the file's.
    """

    kind: Any = None  # a gguf.GGMLQuantizationType
    row_bytes: int = 0
    matrix_bytes: int = 0  # the size of each matrix in a stack
    row_order: Tensor | None = field(default=None, repr=False)
    column_order: Tensor | None = field(default=None, repr=False)
    scale: "GgmlTensor | None" = None  # a factor for each matrix, which NVFP4 checkpoints have

    @property
    def is_widened(self) -> bool:
        """Whether the tensor is quantized in the file, and is held as floats."""
        return self.kind.name not in FLOAT_TYPES and (self.kind.name not in KEPT or self.scale is not None)

    def entry(self, index: int) -> "GgmlTensor":
        size = self.matrix_bytes if len(self.shape) > 2 else self.row_bytes
        scale = self.scale and replace(self.scale, shape=(1,), column_order=torch.tensor([index]))
        return replace(self, shape=self.shape[1:], offset=self.offset + index * size, scale=scale)

    def _bytes(self, rows: slice) -> Tensor:
        wanted = torch.arange(*rows.indices(math.prod(self.shape[:-1])))
        if self.row_order is not None:
            wanted = self.row_order[wanted]
        first, end = int(wanted.min()), int(wanted.max()) + 1
        return StoredTensor(self.file, torch.uint8, (end, self.row_bytes), self.offset).read(slice(first, end))[
            wanted - first
        ]

    def _columns(self, values: Tensor, columns: slice) -> Tensor:
        return values[:, columns if self.column_order is None else self.column_order[columns]]

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        import gguf

        if self.kind.name in FLOAT_TYPES:
            values = self._bytes(rows).view(FLOAT_TYPES[self.kind.name])
        else:
            values = torch.from_numpy(gguf.dequantize(self._bytes(rows).numpy(), self.kind))
        values = self._columns(values, columns)
        return values.float() * self.scale.read().float() if self.scale else values

    def layer(self) -> Stored:
        if self.kind.name in FLOAT_TYPES or self.is_widened:
            return Stored(lambda rows, columns: Rows(self.read(rows, columns)))
        encoding, split = KEPT[self.kind.name]
        block = 256 if encoding.has_factors else 32

        def read(rows: slice, columns: slice) -> Rows:
            whole = split(self._bytes(rows).unflatten(1, (self.shape[-1] // block, -1)))
            return whole._replace(values=self._columns(whole.values, columns))

        groups = None if self.column_order is None else self.column_order // encoding.group
        return Stored(read, encoding, groups, factors_vary=encoding.has_factors)
