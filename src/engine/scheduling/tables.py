"""A running sequence's allocation is a page table for each group of layers, and slots for its recurrent state."""

from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...kernels.storage import PageGroup, pages_for
from .blocks import Extent


class PageTable:
    """A page table holds a sequence's pages for one group of layers, numbered from `first` up to `end`."""

    def __init__(self, group: PageGroup, first: int) -> None:
        self.group = group
        self.first = self.end = first
        self.pages: list[Extent] = []
        self._blocks = [array("i") for _ in range(group.tables)]  # `pages` as block tables for the kernels

    def append(self, page: Extent) -> None:
        self.pages.append(page)
        self.end += 1
        for table, block in zip(self._blocks, page.blocks):
            table.append(block)

    def trim(self, position: int) -> list[Extent]:
        """Removes and returns the pages that are outside the sliding window of every token from `position` on."""
        count = self.group.first_page(position) - self.first
        behind = self.pages[:count]
        if behind:
            self.first += count
            del self.pages[:count]
            self._blocks = [table[count:] for table in self._blocks]
        return behind

    def tables_for(self, start: int, end: int) -> "list[array[int]]":
        if not self.group.window:
            return self._blocks
        seen = slice(self.group.first_page(start) - self.first, pages_for(end) - self.first)
        return [table[seen] for table in self._blocks]


@dataclass
class StateSlots:
    """A step reads one state slot and writes another, so that the committed state survives a failed step."""

    committed: Extent | None = None  # the state after the computed tokens
    pending: deque[Extent] = field(default_factory=deque)  # being written by steps in flight
    spare: list[Extent] = field(default_factory=list)
    after_drafts: list[Extent] = field(default_factory=list)  # borrowed for one step, which writes one for each draft

    def __iter__(self) -> Iterator[Extent]:
        yield from self.spare
        yield from self.after_drafts
        yield from self.pending
        if self.committed:
            yield self.committed

    def __len__(self) -> int:
        return len(self.spare) + len(self.pending) + (1 if self.committed else 0)

    def advance(self) -> "list[array[int]]":
        """Takes a spare slot, and returns the tables that the next span reads and writes. Position 0 reads nothing."""
        latest = self.pending[-1] if self.pending else self.committed
        self.pending.append(self.spare.pop())
        return [(latest or self.pending[-1]).blocks, self.pending[-1].blocks]


@dataclass(slots=True)
class Allocation:
    tables: list[PageTable]
    states: StateSlots = field(default_factory=StateSlots)
    # (source, own) pairs of partial pages to copy. The first span copies them, and does so again if its step fails.
    copies: list[tuple[Extent, Extent]] = field(default_factory=list)
    published: int = 0  # how many whole pages have been added to the prefix cache
    # The block tables of the last span, and the range of positions at which a decode token can reuse them.
    ready_tables: "list[array[int]]" = field(default_factory=list)
    ready_from: int = 0
    ready_until: int = 0

    def __iter__(self) -> Iterator[Extent]:
        """Yields the extents in the best order for eviction: each is useless without those that follow it."""
        yield from self.states
        for table in sorted(self.tables, key=lambda table: not table.group.window):
            yield from reversed(table.pages)
        yield from (source for source, _ in self.copies)

    def filled(self, computed: int) -> list[Extent]:
        """Returns the extents that must be kept in order to resume after `computed` tokens."""
        pages = [page for table in self.tables for page in table.pages[: pages_for(computed) - table.first]]
        return [*pages, self.states.committed] if self.states.committed else pages
