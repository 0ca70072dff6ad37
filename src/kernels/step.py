"""A step's inputs and results, as plain data. This module is free of torch, so the scheduler can use it."""

import struct
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

import msgspec
import numpy
from numpy.typing import NDArray

from ..sizes import ceil_div, round_up
from .storage import CacheLayout

NO_SECOND_PART = 2**31 - 1
ADAPTER_TILE = 16
MAX_DRAFTS = 4  # that a draft head proposes in one step, and that a recurrent state is saved after
TABLE_ROW, LAST_SEEN, FIRST_AXIS = range(3)
IMAGE_WORDS = FIRST_AXIS + 3


class ImageTokens(NamedTuple):
    """What a span adds for the ops that work on images, and for a draft head. `words` is [IMAGE_WORDS, tokens]:

    TABLE_ROW      the token's row for `ReadRows` and `WriteRows`, or -1. With `inputs`, it counts from their first row.
    LAST_SEEN      the last position that the token attends to, in a layer with `whole_images`
    FIRST_AXIS on  the token's three rotary positions
    """

    words: NDArray[numpy.int32]
    inputs: tuple[NDArray[numpy.float32], ...] = ()  # consecutive rows of the recording's inputs


def text_words(start: int, end: int, rope_shift: int = 0) -> NDArray[numpy.int32]:
    """Returns the words of `ImageTokens` for text at these positions."""
    words = numpy.empty((IMAGE_WORDS, end - start), numpy.int32)
    words[TABLE_ROW] = -1
    words[LAST_SEEN:] = range(start, end)
    words[FIRST_AXIS:] += rope_shift
    return words


class Span(msgspec.Struct, gc=False):
    """Consecutive tokens of one request, from position `start`. The last `logit_rows` of them get logits.

    A token id of -1 - r stands for whatever row r of the previous step samples. `tables` are the block tables that
    `CacheLayout` lists, and a sliding window's tables begin at its `first_page`. The last `drafts` tokens are
    speculative. `second_part` is the position at which a pair's second text begins. `adapter` is a LoRA slot, or 0 for
    none. A span without `images` is text, whose rotary positions are its positions plus `rope_shift`.

    A recurrent state is written as of `state_end`, and again after each of the first `draft_states` drafts. The table
    that is written has those slots end to end.
    """

    start: int
    tokens: list[int]
    tables: "list[array[int]]"
    logit_rows: int
    drafts: int = 0
    adapter: int = 0
    second_part: int = NO_SECOND_PART
    rope_shift: int = 0
    images: ImageTokens | None = None
    draft_states: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def state_end(self) -> int:
        """The number of tokens in the first recurrent state that the step writes."""
        return self.end - self.drafts


@dataclass(frozen=True)
class Limits:
    """The most that one step may hold. Every buffer is sized from these."""

    tokens: int
    logit_rows: int
    context: int
    blocks: int


class Counts(NamedTuple):
    tokens: int
    spans: int
    logit_rows: int
    table_entries: int
    adapter_tiles: int


class SpanHeader(NamedTuple):
    first_row: int
    rows: int
    first_position: int
    state_rows: int  # the first state is written after this many rows
    states: int  # how many are written, one for each row from there on
    second_part: int


_FIRST_ROW, _FIRST_POSITION = map(SpanHeader._fields.index, ("first_row", "first_position"))


def _words(values: Sequence[int]) -> "array[int]":
    """Packs integers as int32. For more than a few, `struct` is about three times as quick as `array`."""
    if len(values) <= 32:
        return array("i", values)
    return array("i", struct.Struct(f"{len(values)}i").pack(*values))


def _by_token(spans: list[Span]) -> "tuple[array[int], ...]":
    """Returns each token's position and span, the rows that need logits, and the spans' headers."""
    positions: list[int] = []
    token_spans: list[int] = []
    logit_rows: list[int] = []
    headers: list[int] = []
    for index, span in enumerate(spans):
        row, count = len(positions), len(span.tokens)
        headers += (row, count, span.start, count - span.drafts, 1 + span.draft_states, span.second_part)
        positions += range(span.start, span.start + count)
        token_spans += [index] * count
        logit_rows += range(row + count - span.logit_rows, row + count)
    return _words(positions), _words(token_spans), _words(logit_rows), _words(headers)


def uses_adapters(spans: list[Span]) -> bool:
    return any(map(attrgetter("adapter"), spans))


def image_words(spans: list[Span]) -> NDArray[numpy.int32]:
    """Returns the words of a whole step, whose table rows count from the first row of all its inputs."""
    parts = []
    inputs = 0
    for span in spans:
        parts.append(span.images.words.copy() if span.images else text_words(span.start, span.end, span.rope_shift))
        if span.images:
            rows = parts[-1][TABLE_ROW]
            rows[rows >= 0] += inputs
            inputs += sum(map(len, span.images.inputs))
    return numpy.hstack(parts)


def input_rows(spans: list[Span]) -> list[NDArray[numpy.float32]]:
    return [rows for span in spans if span.images for rows in span.images.inputs]


def _adapter_tiles(spans: list[Span]) -> list[int]:
    rows: dict[int, list[int]] = {}
    for span, end in zip(spans, accumulate(len(span.tokens) for span in spans)):
        if span.adapter:
            rows.setdefault(span.adapter, []).extend(range(end - len(span.tokens), end))
    tiles: list[int] = []
    for adapter, own in rows.items():
        own += [-1] * (-len(own) % ADAPTER_TILE)
        for first in range(0, len(own), ADAPTER_TILE):
            tiles += (adapter, *own[first : first + ADAPTER_TILE])
    return tiles


def most_adapter_tiles(tokens: int, spans: int) -> int:
    return min(tokens, ceil_div(tokens, ADAPTER_TILE) + spans)


class StepLayout:
    """Lays out a step's inputs in one flat int32 buffer. Each attribute below is an offset into it.

    counts                          a `Counts`
    tokens, positions, token_spans  each token's id, position and span
    images                          the words of `ImageTokens`, `image_stride` apart, if the recording needs them
    logit_rows                      the token row behind each row of logits
    spans                           a `SpanHeader` for each span
    adapter_tiles                   for each tile, a LoRA slot and ADAPTER_TILE rows that use it, padded with -1
    table_starts                    [table, span]: the index in `tables` of the block for position 0, or where it
                                    would be if a sliding window had kept it
    tables                          all the block tables, end to end
    """

    def __init__(self, limits: Limits, cache: CacheLayout, has_token_words: bool = False) -> None:
        self._cache = cache
        self._groups = [group for group in cache.groups for _ in range(group.tables)]
        self._rows = array("i", range(limits.logit_rows))
        self.table_stride = round_up(limits.logit_rows, 4)
        self.counts = 0
        self.tokens = round_up(len(Counts._fields), 4)
        self.positions = self.tokens + limits.tokens
        self.token_spans = self.positions + limits.tokens
        self.images = self.token_spans + limits.tokens
        self.image_stride = limits.tokens if has_token_words else 0
        self.logit_rows = self.images + IMAGE_WORDS * self.image_stride
        self.spans = self.logit_rows + limits.logit_rows
        self.adapter_tiles = self.spans + len(SpanHeader._fields) * limits.logit_rows
        tile_words = (1 + ADAPTER_TILE) * most_adapter_tiles(limits.tokens, limits.logit_rows)
        self.table_starts = round_up(self.adapter_tiles + tile_words, 4)
        self.tables = self.table_starts + cache.tables * self.table_stride
        self.size = self.tables + limits.logit_rows * cache.most_blocks(limits.context, limits.tokens, states=2)

    def fill(self, buffer: memoryview, spans: list[Span]) -> int:
        """Writes a step without releasing the GIL, and returns how many leading words of `buffer` are in use."""
        tokens = [token for span in spans for token in span.tokens]
        one_each = len(tokens) == len(spans)
        positions, token_spans, logit_rows, headers = self._by_column(spans) if one_each else _by_token(spans)
        entries = self._fill_tables(buffer, spans)
        tiles = _adapter_tiles(spans) if uses_adapters(spans) else []
        counts = Counts(len(tokens), len(spans), len(logit_rows), entries, len(tiles) // (1 + ADAPTER_TILE))
        for offset, words in (
            (self.counts, _words(counts)),
            (self.adapter_tiles, _words(tiles)),
            (self.tokens, _words(tokens)),
            (self.positions, positions),
            (self.token_spans, token_spans),
            (self.logit_rows, logit_rows),
            (self.spans, headers),
        ):
            buffer[offset : offset + len(words)] = words
        if self.image_stride:
            self._fill_images(buffer, spans, positions)
        return self.tables + entries

    def _fill_images(self, buffer: memoryview, spans: list[Span], positions: "array[int]") -> None:
        words: list[array[int]]
        if any(map(attrgetter("images"), spans)):
            words = [array("i", each.tobytes()) for each in image_words(spans)]
        else:
            rotary = positions
            if any(map(attrgetter("rope_shift"), spans)):
                rotary = _words([at + span.rope_shift for span in spans for at in range(span.start, span.end)])
            words = [array("i", [-1]) * len(positions), positions, rotary, rotary, rotary]
        for index, each in enumerate(words):
            offset = self.images + index * self.image_stride
            buffer[offset : offset + len(each)] = each

    def _by_column(self, spans: list[Span]) -> "tuple[array[int], ...]":
        """Does what `_by_token` does, far faster, for the usual decode step in which every span is one token."""
        positions = _words([span.start for span in spans])
        rows = self._rows[: len(spans)]
        headers = _words(SpanHeader(0, 1, 0, 1, 1, NO_SECOND_PART)) * len(spans)
        headers[_FIRST_ROW :: len(SpanHeader._fields)] = rows
        headers[_FIRST_POSITION :: len(SpanHeader._fields)] = positions
        return positions, rows, rows, headers

    def _fill_tables(self, buffer: memoryview, spans: list[Span]) -> int:
        blocks = array("i")
        for table in range(self._cache.tables):
            own = [span.tables[table] for span in spans]
            starts = list(accumulate(map(len, own), initial=len(blocks)))[:-1]
            blocks.frombytes(b"".join(own))
            if table < len(self._groups) and (group := self._groups[table]).window:
                starts = [start - group.first_page(span.start) for start, span in zip(starts, spans)]
            offset = self.table_starts + table * self.table_stride
            buffer[offset : offset + len(starts)] = _words(starts)
        buffer[self.tables : self.tables + len(blocks)] = blocks
        return len(blocks)


class Draw(NamedTuple):
    """The sampling parameters for one row of logits.

    They apply in this order: adjustments, the mask, the temperature (0 is greedy), top-k, top-p, min-p. Ties with the
    last token that a filter keeps are kept too. The sampled token is the first, in id order, at which the running sum
    of kept probabilities passes `uniform`. Logprobs come from the model's raw logits.
    """

    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0
    repetition_penalty: float = 1.0
    top_k: int = 0
    target: int = -1  # the token whose logprob is wanted, if not the sampled one
    top_count: int = -1  # how many likeliest tokens to report; -1 for no logprobs at all
    mask: int = -1  # which of the step's masks applies
    first_adjustment: int = 0
    adjustments: int = 0


class Adjustment(NamedTuple):
    token: int
    repeated: int  # whether the repetition penalty applies to it
    added: float  # is added to its logit, after the penalty


def _packing(fields: type) -> struct.Struct:
    return struct.Struct("".join("f" if kind is float else "i" for kind in fields.__annotations__.values()))


DRAW, ADJUSTMENT = _packing(Draw), _packing(Adjustment)
UNUSED_DRAW = DRAW.pack(*Draw())
NOT_FINITE, NOTHING_ALLOWED = -1, -2  # in place of a token
NORMALIZER = -2  # in place of a target. Its logprob is that of a logit of 0, so adding any token's logit gives its own.


def mask_bytes(vocabulary: int) -> int:
    """A mask has one bit a token, lowest first, in whole 32-bit words."""
    return -(-vocabulary // 32) * 4


class Draws:
    """A step's packed `Draw`s, one for each row of logits, with the adjustments and masks they point to."""

    def __init__(self) -> None:
        self.rows = bytearray()
        self.adjustments = bytearray()
        self.masks = bytearray()
        self.wants_top = False
        self.wants_pooled = False
        self.wanted_logits: list[int] = []  # the rows whose logits are copied to the host
        self.wanted_states: list[int] = []  # the same, for final hidden states

    def __len__(self) -> int:
        return len(self.rows) // DRAW.size


Rows: TypeAlias = Mapping[int, NDArray[numpy.float32]]


class Sampled(NamedTuple):
    """A step's results by row. The top lists are flat, MAX_TOP_LOGPROBS to a row, and empty unless wanted."""

    tokens: list[int]
    logprobs: list[float]
    top_tokens: list[int]
    top_logprobs: list[float]
    pooled: NDArray[numpy.float32] | None = None
    logits: Rows = MappingProxyType({})
    states: Rows = MappingProxyType({})
