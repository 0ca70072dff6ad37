"""The layout of weights and cache that the reference and Triton back ends share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import Backend
from .memory import zeros
from .step import Limits
from .storage import BLOCK_TOKENS, Pages
from .weights import Matrix, Rows


@dataclass
class Stack:
    """Matrices of one shape and format: a layer's experts, or a single weight.

    values: [count, rows, depth]. At 4 bits it is half as wide, and byte i holds columns 2i (low) and 2i + 1.
    scales, zeros: [count, rows, depth / group]. order: [count, depth]. bias: [count, rows].
    """

    like: Matrix
    depth: int
    values: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    order: Tensor | None
    bias: Tensor | None = None

    def rows(self, index: int, rows: Tensor | slice) -> Tensor:
        """Some rows of one matrix, as floats."""
        values = self.values[index, rows]
        if self.scales is None or self.zeros is None:
            return values
        if self.like.bits == 4:
            values = torch.stack([values & 15, values >> 4], dim=-1).flatten(-2)
        return Rows(values, self.scales[index, rows], self.zeros[index, rows]).dequantize()


def _load_stack(matrices: list[Matrix], dtype: torch.dtype, device: torch.device) -> Stack:
    like, depth = matrices[0], max(matrix.depth for matrix in matrices)
    shape = (len(matrices), like.rows)
    stack = Stack(like, depth, torch.empty(0), None, None, None)
    if like.bits:
        stack.values = zeros((*shape, depth * like.bits // 8), torch.uint8, device)
        stack.scales = zeros((*shape, depth // like.group), torch.float16, device)
        stack.zeros = zeros((*shape, depth // like.group), torch.uint8, device)
    else:
        stack.values = zeros((*shape, depth), dtype, device)
    if any(matrix.order is not None for matrix in matrices):
        stack.order = torch.full((len(matrices), depth), -1, dtype=torch.int32, device=device)
    for index, matrix in enumerate(matrices):
        if stack.order is not None:
            order = torch.arange(matrix.columns) if matrix.order is None else matrix.order
            stack.order[index, : len(order)] = order
        for start, stop in matrix.chunks(matrix.rows):
            values, scales, zero_points = matrix.read(start, stop)
            if matrix.bits == 4:
                values = values[:, 0::2] | (values[:, 1::2] << 4)
            for whole, part in ((stack.values, values), (stack.scales, scales), (stack.zeros, zero_points)):
                if whole is not None and part is not None:
                    whole[index, start:stop, : part.shape[1]] = part
    return stack


class PageViews(NamedTuple):
    """One layer's part of every block, as views of the cache."""

    keys: Tensor  # [blocks, kv_heads, BLOCK_TOKENS, key_size]
    values: Tensor  # [blocks, kv_heads, BLOCK_TOKENS, value_size]
    scales: Tensor | None  # of an int8 cache: [blocks, keys or values, kv_heads, BLOCK_TOKENS]


class RowMajorBackend(Backend):
    views: dict[Pages, PageViews]
    # Keyed by a stack's first matrix.
    stacks: dict[Matrix, Stack]

    def matrix_bytes(self, matrix: Matrix) -> int:
        if not matrix.bits:
            return matrix.rows * matrix.depth * self.numerics.dtype.itemsize
        return matrix.rows * (matrix.depth * matrix.bits // 8 + 3 * matrix.depth // matrix.group)

    def page_bytes(self, pages: Pages) -> int:
        elements = pages.key_size + pages.stored_value_size
        entry = elements + 2 * 4 if self.numerics.int8_cache else elements * self.numerics.dtype.itemsize
        return pages.kv_heads * BLOCK_TOKENS * entry

    def _view_pages(self, pages: Pages) -> PageViews:
        offset = self.places[pages].offset

        def take(dtype: torch.dtype, *shape: int) -> Tensor:
            nonlocal offset
            start = offset
            offset += math.prod(shape) * dtype.itemsize
            return self.cache[:, start:offset].view(dtype).view(-1, *shape)

        dtype = torch.int8 if self.numerics.int8_cache else self.numerics.dtype
        keys = take(dtype, pages.kv_heads, BLOCK_TOKENS, pages.key_size)
        if pages.latent:
            values = keys[..., -pages.value_size :]
        else:
            values = take(dtype, pages.kv_heads, BLOCK_TOKENS, pages.value_size)
        scales = take(torch.float32, 2, pages.kv_heads, BLOCK_TOKENS) if self.numerics.int8_cache else None
        return PageViews(keys, values, scales)

    def load(self, limits: Limits, loaded: Callable[[int], None]) -> None:
        super().load(limits, loaded)
        self.views = {each: self._view_pages(each) for each in self.storage if isinstance(each, Pages)}
        self.stacks = {}
        for matrices in self.recording.stacks():
            self.stacks[matrices[0]] = stack = _load_stack(matrices, self.numerics.dtype, self.device)
            if biases := [matrix.bias for matrix in matrices if matrix.bias]:
                stack.bias = torch.stack([self.vectors[bias] for bias in biases])
                self.vectors |= zip(biases, stack.bias)
            loaded(sum(map(self.matrix_bytes, matrices)))
