"""What one running sequence holds: a table of pages for each group of layers, and places for its state."""

from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...kernels.storage import PageGroup, pages_for
from .blocks import Extent


class PageTable:
    """One group's pages, numbered from `first` up to `end`."""

    def __init__(self, group: PageGroup, first: int) -> None:
        self.group = group
        self.first = self.end = first
        self.pages: list[Extent] = []
        self._blocks = [array("i") for _ in range(group.tables)]  # the same, as the kernels take them

    def append(self, page: Extent) -> None:
        self.pages.append(page)
        self.end += 1
        for table, block in zip(self._blocks, page.blocks):
            table.append(block)

    def trim(self, position: int) -> list[Extent]:
        """Takes out the pages that no token from `position` on can see."""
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
class StatePlaces:
    """A step reads one place and writes another, so the committed state outlives a step that fails."""

    committed: Extent | None = None  # after the computed tokens
    pending: deque[Extent] = field(default_factory=deque)  # being written by uncollected steps
    spare: list[Extent] = field(default_factory=list)

    def __iter__(self) -> Iterator[Extent]:
        yield from self.spare
        yield from self.pending
        if self.committed:
            yield self.committed

    def __len__(self) -> int:
        return len(self.spare) + len(self.pending) + (1 if self.committed else 0)

    def advance(self) -> "list[array[int]]":
        """The tables that the next span reads and writes. At position 0 nothing is read."""
        latest = self.pending[-1] if self.pending else self.committed
        self.pending.append(self.spare.pop())
        return [(latest or self.pending[-1]).blocks, self.pending[-1].blocks]


@dataclass(slots=True)
class Allocation:
    tables: list[PageTable]
    states: StatePlaces = field(default_factory=StatePlaces)
    # Others' pages and its own last ones. They are copied with its first span, and again if that fails.
    copies: list[tuple[Extent, Extent]] = field(default_factory=list)
    published: int = 0  # whole pages offered for reuse
    # The page tables of its last span, and the positions at which they would serve for one more token.
    ready_tables: "list[array[int]]" = field(default_factory=list)
    ready_from: int = 0
    ready_until: int = 0

    def __iter__(self) -> Iterator[Extent]:
        """In the order in which they are best evicted: each is of no use without those after it."""
        yield from self.states
        for table in sorted(self.tables, key=lambda table: not table.group.window):
            yield from reversed(table.pages)
        yield from (source for source, _ in self.copies)

    def filled(self, computed: int) -> list[Extent]:
        """What must be kept in order to go on from `computed` tokens."""
        pages = [page for table in self.tables for page in table.pages[: pages_for(computed) - table.first]]
        return [*pages, self.states.committed] if self.states.committed else pages
