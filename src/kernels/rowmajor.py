"""The row-major layouts of weights and KV pages, which the reference and Triton back ends share."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..sizes import round_up
from .backend import Backend, BackendSpec, HostWeights, LoadOptions, Numerics
from .memory import zeros
from .resources import Resources
from .stacks import Stack, stack_layout
from .storage import Pages
from .weights import Matrix

_ALIGNMENT = 16


class PageViews(NamedTuple):
    """One layer's part of every block, as views of the KV cache."""

    keys: Tensor  # [blocks, kv_heads, slots, key_size]
    values: Tensor  # [blocks, kv_heads, slots, value_size]
    scales: Tensor | None  # in an int8 KV cache: [blocks, keys or values, kv_heads, slots]


def page_bytes(pages: Pages, numerics: Numerics) -> int:
    item, scales = (1, 2 * 4) if numerics.int8_cache else (numerics.dtype.itemsize, 0)
    parts = (pages.key_size * item, pages.stored_value_size * item, scales)
    return sum(round_up(pages.kv_heads * pages.slots * size, _ALIGNMENT) for size in parts)


def view_pages(pages: Pages, numerics: Numerics, blocks: Tensor, offset: int) -> PageViews:
    """Views the page that begins `offset` bytes into each row of `blocks`."""

    def take(dtype: torch.dtype, *shape: int) -> Tensor:
        nonlocal offset
        start, size = offset, math.prod(shape) * dtype.itemsize
        offset += round_up(size, _ALIGNMENT)
        return blocks[:, start : start + size].view(dtype).view(-1, *shape)

    dtype = torch.int8 if numerics.int8_cache else numerics.dtype
    keys = take(dtype, pages.kv_heads, pages.slots, pages.key_size)
    if pages.latent:
        values = keys[..., -pages.value_size :]
    else:
        values = take(dtype, pages.kv_heads, pages.slots, pages.value_size)
    scales = take(torch.float32, 2, pages.kv_heads, pages.slots) if numerics.int8_cache else None
    return PageViews(keys, values, scales)


class RowMajorSpec(BackendSpec):
    def matrix_bytes(self, matrix: Matrix) -> int:
        return stack_layout(matrix.rows, matrix.depth, matrix.encoding, self.numerics.dtype).bytes

    def page_bytes(self, pages: Pages) -> int:
        return page_bytes(pages, self.numerics)


class RowMajorBackend(Backend):
    def __init__(self, spec: RowMajorSpec, options: LoadOptions, resources: Resources) -> None:
        super().__init__(spec, options, resources)
        paged = [each for each in spec.storage if isinstance(each, Pages)]
        self.views = {each: self.view_pages(each, self.cache, self.places[each].offset) for each in paged}
        self.stacks: dict[Matrix, Stack] = {}  # keyed by each stack's first matrix
        for matrices in self.recording.stacks():
            self.stacks[matrices[0]] = stack = Stack(matrices, self.numerics.dtype, self.device)
            self._allocate(stack)
            for matrix, memory in zip(matrices, self._memories(stack)):
                if matrix in options.host_weights:
                    memory.copy_(options.host_weights[matrix])
                else:
                    stack.write(matrix, memory)
            if biases := [matrix.bias for matrix in matrices if matrix.bias]:
                stack.bias = torch.stack([self.vectors[bias] for bias in biases])
                self.vectors |= zip(biases, stack.bias)
            options.progress(sum(map(spec.matrix_bytes, matrices)))

    def page_bytes(self, pages: Pages) -> int:
        return page_bytes(pages, self.numerics)

    def view_pages(self, pages: Pages, blocks: Tensor, offset: int = 0) -> PageViews:
        return view_pages(pages, self.numerics, blocks, offset)

    def _allocate(self, stack: Stack) -> None:
        stack.memory = zeros((len(stack.matrices), stack.layout.bytes), torch.uint8, self.device)

    def _memories(self, stack: Stack) -> list[Tensor]:
        """Returns the bytes of each of the stack's matrices."""
        return list(stack.memory)

    def weights_on_host(self) -> HostWeights:
        pairs = (pair for stack in self.stacks.values() for pair in zip(stack.matrices, self._memories(stack)))
        return super().weights_on_host() | {matrix: memory.cpu() for matrix, memory in pairs}

    def rewrite(self, matrices: list[Matrix]) -> None:
        super().rewrite(matrices)
        changed = set(matrices)
        for stack in self.stacks.values():
            for matrix, memory in zip(stack.matrices, self._memories(stack)):
                if matrix in changed:
                    stack.write(matrix, memory.zero_())
