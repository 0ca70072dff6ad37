"""A request as the scheduler sees it, and the plan of one step."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import msgspec

from ...kernels.step import BLOCK_TOKENS, Span
from .blocks import next_key, root_key


class State(Enum):
    WAITING = auto()  # holds no blocks, though it may hold swap slots
    SWAPPING_IN = auto()
    RUNNING = auto()
    SWAPPING_OUT = auto()
    ENDED = auto()


class Sequence:
    """Some of its known `tokens` are `computed`, and more are `planned` by steps not yet collected."""

    def __init__(self, prompt: list[int], limit: int, salt: str | None = None, score_from: int | None = None) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.limit = limit  # the most tokens that it may reach
        # The first position whose logits are still needed. Nothing after it can come from the cache.
        self.first_logit = (len(prompt) if score_from is None else score_from) - 1
        self.state = State.WAITING
        self.rank = (0, 0)
        self.blocks = array("i")
        self.slots: list[int] = []
        self.computed = self.planned = self.furthest = 0
        self.published = 0  # full blocks offered for reuse
        self.copying = False  # its last computed tokens come from a copy that is not yet known to be made
        self.flights = 0  # uncollected steps that use its blocks
        self.sampled_row = 0  # where the last planned step leaves its next token
        self.cached: int | None = None  # prompt tokens that it did not have to compute
        self.preemptions = 0
        self._keys = [root_key(salt)]

    def key(self, blocks: int) -> bytes:
        """Names its first `blocks` full blocks."""
        while len(self._keys) <= blocks:
            self._keys.append(next_key(self._keys[-1], self.block_tokens(len(self._keys) - 1, len(self.tokens))))
        return self._keys[blocks]

    def block_tokens(self, index: int, end: int) -> list[int]:
        return self.tokens[index * BLOCK_TOKENS : min((index + 1) * BLOCK_TOKENS, end)]


class Work(msgspec.Struct):
    """All that the runner needs for a step. Pairs are (block, block) for copies and (block, slot) for swaps."""

    spans: list[Span] = []
    copies: list[tuple[int, int]] = []
    swap_outs: list[tuple[int, int]] = []
    swap_ins: list[tuple[int, int]] = []


class Share(NamedTuple):
    """One sequence's part in a step. Its span ends with its drafts, and its logits start at `row`."""

    sequence: Sequence
    span: Span
    row: int
    drafts: list[int]


@dataclass
class Plan:
    work: Work = field(default_factory=Work)
    shares: list[Share] = field(default_factory=list)
    swapping: list[Sequence] = field(default_factory=list)
    copying: list[Sequence] = field(default_factory=list)
    tokens: int = 0
    rows: int = 0
    releasing: int = 0  # blocks that will be free once its swaps are done
    short_of_blocks: bool = False

    def __bool__(self) -> bool:
        return bool(self.shares or self.swapping or self.copying)
