"""The weights and the layout of the cache that the reference and Triton back ends share."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import Backend, Kept
from .memory import zeros
from .stacks import Stack, stack_layout
from .step import Limits
from .storage import BLOCK_TOKENS, Pages
from .weights import Matrix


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
        return stack_layout(matrix.rows, matrix.depth, matrix.encoding, self.numerics.dtype).bytes

    def page_bytes(self, pages: Pages) -> int:
        elements = pages.key_size + pages.stored_value_size
        entry = elements + 2 * 4 if self.numerics.int8_cache else elements * self.numerics.dtype.itemsize
        return pages.kv_heads * BLOCK_TOKENS * entry

    def view_pages(self, pages: Pages, blocks: Tensor, offset: int = 0) -> PageViews:
        """They begin at `offset` in each row of `blocks`."""

        def take(dtype: torch.dtype, *shape: int) -> Tensor:
            nonlocal offset
            start = offset
            offset += math.prod(shape) * dtype.itemsize
            return blocks[:, start:offset].view(dtype).view(-1, *shape)

        dtype = torch.int8 if self.numerics.int8_cache else self.numerics.dtype
        keys = take(dtype, pages.kv_heads, BLOCK_TOKENS, pages.key_size)
        if pages.latent:
            values = keys[..., -pages.value_size :]
        else:
            values = take(dtype, pages.kv_heads, BLOCK_TOKENS, pages.value_size)
        scales = take(torch.float32, 2, pages.kv_heads, BLOCK_TOKENS) if self.numerics.int8_cache else None
        return PageViews(keys, values, scales)

    def allocate(self, stack: Stack) -> list[Tensor]:
        """The bytes of each of its matrices."""
        stack.memory = zeros((len(stack.matrices), stack.layout.bytes), torch.uint8, self.device)
        return list(stack.memory)

    def memories(self, stack: Stack) -> list[Tensor]:
        return list(stack.memory)

    def weights_on_host(self) -> Kept:
        pairs = (pair for stack in self.stacks.values() for pair in zip(stack.matrices, self.memories(stack)))
        return super().weights_on_host() | {matrix: memory.cpu() for matrix, memory in pairs}

    def load(self, limits: Limits, loaded: Callable[[int], None]) -> None:
        super().load(limits, loaded)
        paged = [each for each in self.storage if isinstance(each, Pages)]
        self.views = {each: self.view_pages(each, self.cache, self.places[each].offset) for each in paged}
        self.stacks = {}
        for matrices in self.recording.stacks():
            self.stacks[matrices[0]] = stack = Stack(matrices, self.numerics.dtype, self.device)
            for matrix, memory in zip(matrices, self.allocate(stack)):
                if matrix in self.kept:
                    memory.copy_(self.kept[matrix])
                else:
                    stack.write(matrix, memory)
            if biases := [matrix.bias for matrix in matrices if matrix.bias]:
                stack.bias = torch.stack([self.vectors[bias] for bias in biases])
                self.vectors |= zip(biases, stack.bias)
            loaded(sum(map(self.matrix_bytes, matrices)))

    def rewrite(self, matrices: list[Matrix]) -> None:
        super().rewrite(matrices)
        changed = set(matrices)
        for stack in self.stacks.values():
            for matrix, memory in zip(stack.matrices, self.memories(stack)):
                if matrix in changed:
                    stack.write(matrix, memory.zero_())
