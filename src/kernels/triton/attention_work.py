"""Divides a step's attention into work items for the kernel's programs. The division never changes the result."""

from array import array
from typing import NamedTuple

from .. import ops
from ..step import LAST_SEEN, Limits, Span
from ..storage import Pages
from .tiles import largest_group, power_of_two

SHORTEST_SPLIT = 256
SPLITS_PER_DOUBLING = 16  # Splits lengthen as the position doubles, so that a long context has few to merge.
MAX_SLOTS = 512  # partial results in one step
_ENOUGH_PROGRAMS = 512  # to fill a GPU without splitting contexts


class Item(NamedTuple):
    """The tokens of one query tile, and the range of the context that one program attends over for them."""

    first_row: int
    tokens: int
    first_position: int
    span: int
    begin: int
    end: int
    slot: int  # for its partial result, or -1 if the range is the whole context


class Merge(NamedTuple):
    """The tokens of a query tile whose context was split, and the slots that hold its partial results."""

    first_row: int
    tokens: int
    first_slot: int
    slots: int


class Heads(NamedTuple):
    """Attention layers with equal heads and windows share one work list."""

    kv_heads: int
    group: int  # query heads per KV head
    size: int
    window: int
    bidirectional: bool = False  # The window then applies in both directions.
    whole_images: bool = False

    @classmethod
    def of(cls, op: ops.Attention) -> "Heads":
        window = op.reach + 1 if op.reach else op.pages.window
        own = cls.reading(op.pages, op.heads)
        return own._replace(window=window, bidirectional=op.bidirectional, whole_images=op.whole_images)

    @classmethod
    def reading(cls, pages: Pages, heads: int) -> "Heads":
        """A group of query heads that is too large for a tile counts as several groups that read the same KV head."""
        size = pages.value_size if pages.latent else max(pages.key_size, pages.value_size)
        group = max(count for count in range(1, largest_group(size) + 1) if heads // pages.kv_heads % count == 0)
        return cls(heads // group, group, size, pages.window)


def split_end(position: int) -> int:
    size = max(SHORTEST_SPLIT, (1 << position.bit_length()) // 2 // SPLITS_PER_DOUBLING)
    return (position // size + 1) * size


class WorkList:
    """The layout of one int32 buffer: three counts, the merges, the items for short tiles, and those for tall tiles."""

    merge_count, short_count, tall_count = range(3)
    merges = 4

    def __init__(self, heads: Heads, limits: Limits) -> None:
        self.heads = heads
        self.name = f"work for {heads}"
        self.slot_rows = power_of_two(heads.group)
        self.short_tokens = self.slot_rows // heads.group
        self.tall_tokens = self.short_tokens  # until a taller tile is chosen
        self.short = self.merges + len(Merge._fields) * limits.logit_rows
        self.tall = self.short + len(Item._fields) * (limits.logit_rows + MAX_SLOTS)
        self.size = self.tall + len(Item._fields) * (limits.logit_rows + limits.tokens // self.short_tokens)

    def fill(self, buffer: memoryview, spans: list[Span]) -> int:
        """Writes a step's work and returns how many words to upload. Items are plain tuples, since this is hot code."""
        merges: list[int] = []
        short: list[int] = []
        tall: list[tuple[int, ...]] = []
        splitting = len(spans) * self.heads.kv_heads < _ENOUGH_PROGRAMS
        short_tokens = self.short_tokens
        row = slots = 0
        for index, span in enumerate(spans):
            start, count = span.start, len(span.tokens)
            if count > short_tokens:
                for first in range(0, count, self.tall_tokens):
                    tokens = min(self.tall_tokens, count - first)
                    end = self._end_of_keys(span, start + first + tokens)
                    tall.append((row + first, tokens, start + first, index, 0, end, -1))
            elif span.images and self.heads.whole_images:
                short += (row, count, start, index, 0, self._end_of_keys(span, span.end), -1)
            elif splitting and 1 < len(splits := self._splits(span)) <= MAX_SLOTS - slots:
                merges += Merge(row, count, slots, len(splits))
                for begin, end in splits:
                    short += (row, count, start, index, begin, end, slots)
                    slots += 1
            else:
                short += (row, count, start, index, 0, start + count, -1)
            row += count
        tall.sort(key=lambda item: -item[2])  # so that the longest contexts start first
        buffer[self.merge_count] = len(merges) // len(Merge._fields)
        buffer[self.short_count] = len(short) // len(Item._fields)
        buffer[self.tall_count] = len(tall)
        tall_words = [word for item in tall for word in item]
        for at, words in ((self.merges, merges), (self.short, short), (self.tall, tall_words)):
            buffer[at : at + len(words)] = array("i", words)
        return self.tall + len(tall_words) if tall else self.short + len(short)

    def _end_of_keys(self, span: Span, end_of_queries: int) -> int:
        """Returns the end of the keys that these queries attend to."""
        if self.heads.whole_images and span.images:
            return int(span.images.words[LAST_SEEN, end_of_queries - span.start - 1]) + 1
        if not self.heads.bidirectional:
            return end_of_queries
        return min(span.end, end_of_queries + self.heads.window - 1) if self.heads.window else span.end

    def _splits(self, span: Span) -> list[tuple[int, int]]:
        window, end = self.heads.window, span.end
        begin = max(0, span.start - window + 1) // SHORTEST_SPLIT * SHORTEST_SPLIT if window else 0
        splits = []
        while begin < end:
            splits.append((begin, min(split_end(begin), end)))
            begin = splits[-1][1]
        return splits
