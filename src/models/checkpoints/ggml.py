"""This module reads GGUF tensors. Matrices stay quantized, and the `gguf` library dequantizes all else."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...kernels.encoding import Rows
from .ggml_blocks import KEPT, dequantize
from .stored import ALL, Stored
from .tensors import StoredTensor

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
        if self.kind.name in FLOAT_TYPES:
            return False
        return self.kind.name not in KEPT or (self.scale is not None and self.kind.name != "NVFP4")

    def entry(self, index: int) -> "GgmlTensor":
        size = self.matrix_bytes if len(self.shape) > 2 else self.row_bytes
        scale = self.scale and replace(self.scale, shape=(1,), column_order=torch.tensor([index]))
        return replace(self, shape=self.shape[1:], offset=self.offset + index * size, scale=scale)

    def _bytes(self, rows: slice) -> Tensor:
        if self.row_order is None:
            shape = (math.prod(self.shape[:-1]), self.row_bytes)
            return StoredTensor(self.file, torch.uint8, shape, self.offset).read(rows)
        wanted = self.row_order[rows]
        first, end = int(wanted.min()), int(wanted.max()) + 1
        stored = StoredTensor(self.file, torch.uint8, (end, self.row_bytes), self.offset)
        return stored.read(slice(first, end)).index_select(0, wanted - first)

    def _columns(self, values: Tensor, columns: slice) -> Tensor:
        return values[:, columns if self.column_order is None else self.column_order[columns]]

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        if self.kind.name in FLOAT_TYPES:
            values = self._bytes(rows).view(FLOAT_TYPES[self.kind.name])
        else:
            values = dequantize(self._bytes(rows), self.kind.name)
        values = self._columns(values, columns)
        return values.float() * self.scale.read().float() if self.scale else values

    def layer(self) -> Stored:
        import gguf

        if self.kind.name in FLOAT_TYPES or self.is_widened:
            return Stored(lambda rows, columns: Rows(self.read(rows, columns)))
        encoding, split = KEPT[self.kind.name]
        block_bytes = gguf.GGML_QUANT_SIZES[self.kind][1]

        def read(rows: slice, columns: slice) -> Rows:
            whole = split(self._bytes(rows).unflatten(1, (-1, block_bytes)))
            if self.scale and whole.factors is not None:
                whole = whole._replace(factors=whole.factors * self.scale.read().float())
            return whole._replace(values=self._columns(whole.values, columns))

        groups = None if self.column_order is None else self.column_order // encoding.group
        return Stored(read, encoding, groups, factors_vary=encoding.has_factors)
