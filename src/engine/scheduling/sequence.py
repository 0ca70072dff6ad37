"""A request as the scheduler sees it, and the schedule of one step."""

from dataclasses import dataclass, field
from enum import Enum, auto

import msgspec

from ...kernels.step import NO_SECOND_PART, Span
from ...kernels.storage import BLOCK_TOKENS
from .blocks import next_key, root_key


class Status(Enum):
    WAITING = auto()  # holds no blocks, though it may hold swap slots
    SWAPPING_IN = auto()
    RUNNING = auto()
    SWAPPING_OUT = auto()
    ENDED = auto()


class Sequence:
    """Some of its known `tokens` are `computed`, and more are `scheduled` in steps not yet collected."""

    __slots__ = (
        "adapter", "cached", "computed", "first_logit", "flights", "furthest", "indivisible", "keys", "limit",
        "preemptions", "prompt_length", "rank", "sampled_row", "scheduled", "second_part", "status", "tokens",
    )  # fmt: skip

    def __init__(self, prompt: list[int], limit: int, salt: object = None, score_from: int | None = None) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.limit = limit  # the most tokens that it may reach
        # The first position whose logits are still needed. Nothing after it can come from the cache.
        self.first_logit = (len(prompt) if score_from is None else score_from) - 1
        self.indivisible = False  # it must be one span
        self.second_part = NO_SECOND_PART
        self.adapter = 0
        self.status = Status.WAITING
        self.rank = (0, 0)
        self.computed = self.scheduled = self.furthest = 0
        self.flights = 0  # uncollected steps that use its blocks
        self.sampled_row = 0  # where the last scheduled step leaves its next token
        self.cached: int | None = None  # prompt tokens that it did not have to compute
        self.preemptions = 0
        self.keys = [root_key(salt)]  # those that `key` has worked out

    def fork(self, limit: int) -> "Sequence":
        """A new request whose prompt is this one's tokens so far, under the same salt."""
        self.key(len(self.tokens) // BLOCK_TOKENS)
        fork = Sequence(self.tokens, limit)
        fork.keys = list(self.keys)
        return fork

    def key(self, pages: int) -> bytes:
        """Names its first `pages` whole pages."""
        while len(self.keys) <= pages:
            self.keys.append(next_key(self.keys[-1], self.page_tokens(len(self.keys) - 1, len(self.tokens))))
        return self.keys[pages]

    def page_tokens(self, page: int, end: int) -> list[int]:
        return self.tokens[page * BLOCK_TOKENS : min((page + 1) * BLOCK_TOKENS, end)]


class Work(msgspec.Struct):
    """All that the runner needs for a step. Pairs are (block, block) for copies and (block, slot) for swaps."""

    spans: list[Span] = []
    copies: list[tuple[int, int]] = []
    swap_outs: list[tuple[int, int]] = []
    swap_ins: list[tuple[int, int]] = []


class ScheduledSequence(msgspec.Struct, gc=False):
    """One sequence's part in a step. Its span ends with its drafts, and its logits start at `row`."""

    sequence: Sequence
    span: Span
    row: int
    drafts: list[int]
    decodes: bool = False  # its one token is the last known when it is collected, and more may follow


@dataclass
class Schedule:
    work: Work = field(default_factory=Work)
    batch: list[ScheduledSequence] = field(default_factory=list)
    swapping: list[Sequence] = field(default_factory=list)
    tokens: int = 0
    rows: int = 0
    swapped_tokens: int = 0  # what its swaps save from being computed again
    releasing: int = 0  # blocks that will be free once its swaps are done
    short_of_blocks: bool = False

    def __bool__(self) -> bool:
        return bool(self.batch or self.swapping)
