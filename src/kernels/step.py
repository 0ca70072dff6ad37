"""What the kernels are told about one step, as plain data. Free of torch, so the scheduler can build it."""

import struct
from array import array
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

BLOCK_TOKENS = 16


class Span(msgspec.Struct, gc=False):
    """Consecutive tokens of one request, from position `start`. Its last `logit_rows` tokens get logits.

    A token id of -1 - r stands for whatever row r of the step before samples.
    """

    start: int
    tokens: list[int]
    blocks: "array[int]"
    logit_rows: int


@dataclass(frozen=True)
class Limits:
    """The most that one step may hold. Every buffer is sized from these."""

    tokens: int
    logit_rows: int
    context: int
    blocks: int

    @property
    def table_entries(self) -> int:
        return self.logit_rows * -(-self.context // BLOCK_TOKENS)


class StepLayout:
    """Where each part of a step lies in one flat int32 buffer.

    counts: tokens, spans and logit rows. tokens, positions, token_tables: a token's id, its position, and
    where its block table starts in `tables`. logit_rows: the token row behind each row of logits.
    spans: first row, rows, first position and table start.
    """

    def __init__(self, limits: Limits) -> None:
        self.counts = 0
        self.tokens = 4
        self.positions = self.tokens + limits.tokens
        self.token_tables = self.positions + limits.tokens
        self.logit_rows = self.token_tables + limits.tokens
        self.spans = self.logit_rows + limits.logit_rows
        self.tables = self.spans + 4 * limits.logit_rows
        self.size = self.tables + limits.table_entries

    def fill(self, buffer: memoryview, spans: list[Span]) -> int:
        """Writes a step without letting go of the GIL, and returns how many entries it reaches."""
        tokens: list[int] = []
        positions: list[int] = []
        token_tables: list[int] = []
        logit_rows: list[int] = []
        headers: list[int] = []
        tables = array("i")
        for span in spans:
            row, count, table = len(tokens), len(span.tokens), len(tables)
            headers += (row, count, span.start, table)
            tokens += span.tokens
            tables += span.blocks
            if count == 1:
                positions.append(span.start)
                token_tables.append(table)
                logit_rows.append(row)
            else:
                positions += range(span.start, span.start + count)
                token_tables += [table] * count
                logit_rows += range(row + count - span.logit_rows, row + count)
        for offset, values in (
            (self.counts, [len(tokens), len(spans), len(logit_rows)]),
            (self.tokens, tokens),
            (self.positions, positions),
            (self.token_tables, token_tables),
            (self.logit_rows, logit_rows),
            (self.spans, headers),
        ):
            buffer[offset : offset + len(values)] = array("i", values)
        buffer[self.tables : self.tables + len(tables)] = tables
        return self.tables + len(tables)


class Draw(NamedTuple):
    """How one row of logits becomes a token.

    In order: adjustments, the mask, the temperature (0 is greedy), top-k, top-p, min-p. Ties with the last
    token that a filter keeps are kept too. The token is the first, in id order, at which the running sum of
    kept probabilities passes `uniform`. Log-probabilities come from the logits as the model gave them.
    """

    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0
    repetition_penalty: float = 1.0
    top_k: int = 0
    target: int = -1  # the token whose log-probability is wanted, if not the one drawn
    top_count: int = -1  # how many likeliest tokens to report; -1 for no log-probabilities at all
    mask: int = -1  # which of the step's masks applies
    first_adjustment: int = 0
    adjustments: int = 0


DRAW = struct.Struct("5f6i")
# A token, whether the repetition penalty applies to it, and what is then added to its logit.
ADJUSTMENT = struct.Struct("iif")
NOT_FINITE, NOTHING_ALLOWED = -1, -2  # in place of a token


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

    def __len__(self) -> int:
        return len(self.rows) // DRAW.size


class Sampled(NamedTuple):
    """A step's outcome by row. The top lists are flat, MAX_TOP_LOGPROBS to a row, and empty unless wanted."""

    tokens: list[int]
    logprobs: list[float]
    top_tokens: list[int]
    top_logprobs: list[float]
