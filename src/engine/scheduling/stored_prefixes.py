"""This module chooses the stored pages and state from which a sequence could start, by the rules of prefixes.py."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...kernels.storage import BLOCK_TOKENS, CacheLayout
from .prefixes import SNAPSHOT


class Part(NamedTuple):
    """A page of one group of layers, or a snapshot. It ends after the sequence's first `pages` pages."""

    kind: int
    pages: int


def kinds_of(layout: CacheLayout) -> list[int]:
    return [*range(len(layout.groups)), *([SNAPSHOT] if layout.state_blocks else [])]


def blocks_of(layout: CacheLayout, kind: int) -> int:
    return layout.state_blocks if kind == SNAPSHOT else layout.groups[kind].tables


def parts_to_resume(layout: CacheLayout, pages: int, exists: Callable[[Part], bool]) -> list[Part]:
    """Lists the parts of the longest prefix that exists, within `pages` pages.

    Full-attention pages are listed past the last snapshot too. They show where this prompt leaves the stored one, and
    the next snapshot is taken there.
    """
    full = [kind for kind, group in enumerate(layout.groups) if not group.window]
    whole = next((page for page in range(pages) if not all(exists(Part(kind, page + 1)) for kind in full)), pages)
    end = whole
    while end and (missing := next((part for part in _last_parts(layout, end) if not exists(part)), None)):
        end = missing.pages - 1
    return [Part(kind, page + 1) for page in range(whole) for kind in full] + list(_last_parts(layout, end))


def _last_parts(layout: CacheLayout, end: int) -> Iterator[Part]:
    if layout.state_blocks and end:
        yield Part(SNAPSHOT, end)
    for kind, group in enumerate(layout.groups):
        if group.window:
            yield from (Part(kind, page + 1) for page in range(group.first_page(end * BLOCK_TOKENS), end))
