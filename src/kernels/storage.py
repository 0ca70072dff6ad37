"""What layers keep between steps, and where in the cache's blocks it lies. Free of torch.

The cache is one pool of equal blocks, and a request reaches its own through tables. Layers with the same window
form a group. Each 16 tokens take one block in each of the group's tables, which holds the pages of several layers.
All the states of a model lie end to end, across as many blocks as that takes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from ..sizes import KiB, ceil_div, round_up

BLOCK_TOKENS = 16
WINDOW_STRIDE = 128  # a window's table begins at a multiple of this, as the kernels' sums do
_VECTOR_FLOATS = 16  # an aligned run of this many never straddles two blocks
_MOST_PADDING = 0.099
_PAGELESS_BLOCK_BYTES = 64 * KiB


@dataclass(frozen=True, eq=False)
class Pages:
    """One layer's keys and values. With a window, a token sees only that many positions, itself among them.

    A `latent` value is the end of its key, and takes no room.
    """

    kv_heads: int
    key_size: int
    value_size: int
    window: int = 0
    latent: bool = False

    @property
    def stored_value_size(self) -> int:
        return 0 if self.latent else self.value_size


@dataclass(frozen=True, eq=False)
class State:
    """Float32 values that sum up all of a request's tokens so far. They start at zero."""

    shape: tuple[int, ...]

    @property
    def floats(self) -> int:
        return math.prod(self.shape[:-1]) * round_up(self.shape[-1], _VECTOR_FLOATS)


Storage: TypeAlias = Pages | State


class Place(NamedTuple):
    """For pages, `offset` is in bytes within a block.

    For a state it is in floats from the first block's start. It is read through `table`, and written through the next.
    """

    table: int
    offset: int


class PageGroup(NamedTuple):
    window: int
    tables: int

    def first_page(self, position: int) -> int:
        """Where the group's tables begin, for a span that starts at `position`."""
        if not self.window or position < self.window:
            return 0
        return (position - self.window + 1) // WINDOW_STRIDE * WINDOW_STRIDE // BLOCK_TOKENS

    def moves_at(self, position: int) -> int:
        """The next position at which a windowed group's `first_page` changes."""
        return self.first_page(position) * BLOCK_TOKENS + WINDOW_STRIDE + self.window - 1

    def most_pages(self, length: int, span_tokens: int) -> int:
        """What a request of `length` tokens holds at most, if it computes `span_tokens` at a time."""
        if self.window:
            length = min(length, self.window - 1 + WINDOW_STRIDE - 1 + span_tokens)
        return pages_for(length)


@dataclass(frozen=True)
class CacheLayout:
    """A span lists the tables of each group in turn, and then the two of its states."""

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
    """`pad` gives the size of a block that holds so many bytes."""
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
    block_bytes = pad(capacity)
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
    """The largest that pads no group much, since fewer blocks are less work for the scheduler."""
    if not groups:
        return _PAGELESS_BLOCK_BYTES

    def padding(capacity: int) -> float:
        return max(1 - sum(sizes) / (capacity * (_pack(sizes, capacity)[-1].table + 1)) for sizes in groups)

    largest_page = max(map(max, groups))
    candidates = {total for sizes in groups for total in accumulate(sizes) if total >= largest_page} | {largest_page}
    tight = [capacity for capacity in candidates if padding(capacity) < _MOST_PADDING]
    return max(tight) if tight else min(sorted(candidates), key=padding)
