"""This module finds the longest prefix of a sequence that is in the prefix cache.

Resuming at a position needs every earlier page of a full-attention group, the whole window of a sliding-window group,
and a snapshot of the recurrent state at exactly that position.
"""

from dataclasses import dataclass, field

from ...kernels.storage import BLOCK_TOKENS, CacheLayout
from .blocks import BlockPool, Extent
from .sequence import Sequence

SNAPSHOT = -1  # the `Content.kind` of a recurrent state; a page's kind is the index of its group


@dataclass
class Match:
    """A match lists the cached extents with which a sequence can skip its first `tokens` tokens."""

    tokens: int
    pages: list[list[Extent | None]]  # the whole pages to share, for each group, from the first page that it needs
    sources: list[Extent] = field(default_factory=list)  # for each group, the page to copy a partial last page from
    state: Extent | None = None
    from_swap: bool = False  # whatever is not listed above is swapped in
    paged_tokens: int = 0  # the length of the match if no snapshot were needed

    def extents(self) -> list[Extent]:
        listed = [*(page for pages in self.pages for page in pages), *self.sources, self.state]
        return [extent for extent in listed if extent]


def find_prefix(pool: BlockPool, layout: CacheLayout, sequence: Sequence, end: int, may_copy: bool) -> Match:
    """Finds the longest cached prefix of at most `end` tokens. `may_copy` allows it to end within a page."""
    found, whole = _whole_pages(pool, layout, sequence, end // BLOCK_TOKENS)
    page = whole
    while True:
        parent = sequence.key(page)
        tail = sequence.page_tokens(page, end) if may_copy else []
        states = _snapshots(pool, parent, tail) if layout.state_blocks else {}
        if layout.state_blocks and not states and page:
            page -= 1
            continue
        windows = [pages[group.first_page(page * BLOCK_TOKENS) : page] for group, pages in zip(layout.groups, found)]
        if gaps := [page - 1 - pages[::-1].index(None) for pages in windows if None in pages]:
            page = min(gaps)
            continue
        sources, copied = _sources(pool, layout, parent, tail)
        if layout.state_blocks:
            copied = max((count for count in states if count <= copied), default=0)
            if copied not in states and page:
                page -= 1
                continue
        tokens = page * BLOCK_TOKENS + copied
        pages = [each[group.first_page(tokens) : page] for group, each in zip(layout.groups, found)]
        return Match(tokens, pages, sources if copied else [], states.get(copied), paged_tokens=whole * BLOCK_TOKENS)


def _whole_pages(
    pool: BlockPool, layout: CacheLayout, sequence: Sequence, count: int
) -> tuple[list[list[Extent | None]], int]:
    """Returns each group's cached pages, and how many pages precede the first miss in a full-attention group."""
    found: list[list[Extent | None]] = [[] for _ in layout.groups]
    for index in range(count):
        pages = [pool.find(kind, sequence.key(index + 1)) for kind in range(len(found))]
        if None in pages and any(not page and not group.window for page, group in zip(pages, layout.groups)):
            return found, index
        for each, page in zip(found, pages):
            each.append(page)
    return found, count


def _snapshots(pool: BlockPool, parent: bytes, tail: list[int]) -> dict[int, Extent]:
    """Returns the snapshots within the page after `parent`, keyed by how many tokens of `tail` they cover."""
    states = {}
    if aligned := pool.find(SNAPSHOT, parent):
        states[0] = aligned
    for state, count in pool.branches(SNAPSHOT, parent, tail) if tail else ():
        if state.content and count == len(state.content.tokens):
            states[count] = state
    return states


def _sources(pool: BlockPool, layout: CacheLayout, parent: bytes, tail: list[int]) -> tuple[list[Extent], int]:
    """Returns each group's page that shares the longest prefix with `tail`, and the length that all of them share."""
    sources = []
    copied = len(tail)
    for kind in range(len(layout.groups) if tail else 0):
        best = max(pool.branches(kind, parent, tail), key=lambda branch: branch[1], default=None)
        if not best:
            return [], 0
        sources.append(best[0])
        copied = min(copied, best[1])
    return sources, copied
