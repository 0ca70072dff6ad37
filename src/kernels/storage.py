"""Lays out what layers keep between steps in the KV cache's blocks. This module is free of torch.

The KV cache is one pool of equal blocks, and a request reaches its own through block tables. Layers with the same
sliding window form a group. Every 16 tokens take one block in each of the group's tables, and a block holds the pages
of several layers. A model's recurrent states lie end to end, across as many blocks as they need.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from ..sizes import KiB, ceil_div, round_up

BLOCK_TOKENS = 16
WINDOW_STRIDE = 128  # a sliding window's table begins at a multiple of this, as attention's ranges of keys do
_VECTOR_FLOATS = 16  # an aligned run of this many floats never straddles two blocks
_MOST_PADDING = 0.099
_PAGELESS_BLOCK_BYTES = 64 * KiB


@dataclass(frozen=True, eq=False)
class Pages:
    """One layer's keys and values. With a window, a token sees only that many positions, itself among them.

    A `latent` value (MLA) is the tail of its key, and takes no memory of its own. With a `stride`, one entry stands for
    that many tokens, and lies in the page of the last of them. `sparse` pages are read an entry at a time, by `Select`
    or `SparseAttention`, and only they may have a stride.
    """

    kv_heads: int
    key_size: int
    value_size: int
    window: int = 0
    latent: bool = False
    sparse: bool = False
    stride: int = 1

    @property
    def slots(self) -> int:
        """The number of entries that a page has room for."""
        return ceil_div(BLOCK_TOKENS, self.stride)

    @property
    def stored_value_size(self) -> int:
        return 0 if self.latent else self.value_size


@dataclass(frozen=True, eq=False)
class State:
    """One layer's recurrent state: float32 values that summarize a request's tokens so far, and start at zero."""

    shape: tuple[int, ...]

    @property
    def floats(self) -> int:
        return math.prod(self.shape[:-1]) * round_up(self.shape[-1], _VECTOR_FLOATS)


Storage: TypeAlias = Pages | State


class Place(NamedTuple):
    """Locates one layer's pages or state in the blocks of a block table.

    The `offset` of pages is in bytes within each block. That of a state is in floats from the first block's start. A
    state is read through `table`, and written through the next table.
    """

    table: int
    offset: int


class PageGroup(NamedTuple):
    window: int
    tables: int

    def first_page(self, position: int) -> int:
        """Returns the page at which the group's tables begin, for a span that starts at `position`."""
        if not self.window or position < self.window:
            return 0
        return (position - self.window + 1) // WINDOW_STRIDE * WINDOW_STRIDE // BLOCK_TOKENS

    def moves_at(self, position: int) -> int:
        """Returns the next position at which a sliding-window group's `first_page` changes."""
        return self.first_page(position) * BLOCK_TOKENS + WINDOW_STRIDE + self.window - 1

    def most_pages(self, length: int, span_tokens: int) -> int:
        """Returns the most pages that a request of `length` tokens holds, in chunks of `span_tokens`."""
        if self.window:
            length = min(length, self.window - 1 + WINDOW_STRIDE - 1 + span_tokens)
        return pages_for(length)


@dataclass(frozen=True)
class CacheLayout:
    """A span lists the block tables of each group in turn, and then the two that read and write its states."""

    block_bytes: int
    groups: tuple[PageGroup, ...]
    state_blocks: int = 0
    places: tuple[Place, ...] = ()  # in the order of the recording's storage

    @property
    def block_floats(self) -> int:
        return _whole_vectors(self.block_bytes)

    @property
    def page_tables(self) -> int:
        return sum(group.tables for group in self.groups)

    @property
    def tables(self) -> int:
        return self.page_tables + (2 if self.state_blocks else 0)

    def most_blocks(self, length: int, span_tokens: int, states: int) -> int:
        pages = sum(group.tables * group.most_pages(length, span_tokens) for group in self.groups)
        return pages + states * self.state_blocks


def pages_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def lay_out(storage: Sequence[Storage], page_bytes: Callable[[Pages], int], pad: Callable[[int], int]) -> CacheLayout:
    """`pad` turns the bytes that a block must hold into the block's size."""
    by_window: dict[int, list[Pages]] = {}
    for each in storage:
        if isinstance(each, Pages):
            by_window.setdefault(each.window, []).append(each)
    sizes = [[page_bytes(pages) for pages in members] for members in by_window.values()]
    capacity = _block_capacity(sizes)

    places: dict[Storage, Place] = {}
    groups: list[PageGroup] = []
    tables = 0
    for (window, members), group_sizes in zip(by_window.items(), sizes):
        packed = _pack(group_sizes, capacity)
        places |= {pages: Place(tables + place.table, place.offset) for pages, place in zip(members, packed)}
        groups.append(PageGroup(window, packed[-1].table + 1))
        tables += groups[-1].tables
    floats = 0
    for each in storage:
        if isinstance(each, State):
            places[each] = Place(tables, floats)
            floats += each.floats
    block_bytes = pad(max(capacity, 4 * _VECTOR_FLOATS))
    state_blocks = ceil_div(floats, _whole_vectors(block_bytes))
    return CacheLayout(block_bytes, tuple(groups), state_blocks, tuple(places[each] for each in storage))


def _whole_vectors(size: int) -> int:
    return size // (4 * _VECTOR_FLOATS) * _VECTOR_FLOATS


def _pack(sizes: list[int], capacity: int) -> list[Place]:
    places = []
    table = offset = 0
    for size in sizes:
        if offset + size > capacity:
            table += 1
            offset = 0
        places.append(Place(table, offset))
        offset += size
    return places


def _block_capacity(groups: list[list[int]]) -> int:
    """Chooses the largest block that pads no group much, since fewer blocks are less work for the scheduler."""
    if not groups:
        return _PAGELESS_BLOCK_BYTES

    def padding(capacity: int) -> float:
        return max(1 - sum(sizes) / (capacity * (_pack(sizes, capacity)[-1].table + 1)) for sizes in groups)

    largest_page = max(map(max, groups))
    candidates = {total for sizes in groups for total in accumulate(sizes) if total >= largest_page} | {largest_page}
    tight = [capacity for capacity in candidates if padding(capacity) < _MOST_PADDING]
    return max(tight) if tight else min(sorted(candidates), key=padding)
