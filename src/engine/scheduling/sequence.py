"""These types describe a request as the scheduler sees it, and the schedule of one step."""

from dataclasses import dataclass, field
from enum import Enum, auto

import msgspec

from ...kernels.step import NO_SECOND_PART, Span
from ...kernels.storage import BLOCK_TOKENS
from .blocks import next_key, root_key
from .images import ImageSpan, PromptImages

MOST_DRAFTED = 8  # sequences. A larger batch is compute-bound, so a draft costs as much as it saves.


class Status(Enum):
    WAITING = auto()  # holds no blocks, though it may hold swap slots
    SWAPPING_IN = auto()
    RUNNING = auto()
    SWAPPING_OUT = auto()
    ENDED = auto()


class Sequence:
    """A sequence is a request's known `tokens` and its progress through them.

    The first `computed` tokens are in the KV cache, and those up to `scheduled` are in steps in flight.
    """

    __slots__ = (
        "adapter", "cached", "computed", "draws_aside", "first_logit", "furthest", "images", "in_flight",
        "indivisible", "keys", "limit", "may_recur", "preemptions", "prompt_length", "rank", "rope_shift",
        "sampled_row", "scheduled", "second_part", "status", "tokens",
    )  # fmt: skip

    def __init__(self, prompt: list[int], limit: int, salt: object = None, score_from: int | None = None) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.limit = limit  # the maximum length of prompt and output together
        # The first position whose logits are still needed. A prefix cache hit can't extend past it.
        self.first_logit = (len(prompt) if score_from is None else score_from) - 1
        self.indivisible = False  # the prompt can't be chunked, and must be one span
        self.draws_aside = False  # its tokens are drawn outside the step, and join `tokens` at any later time
        self.second_part = NO_SECOND_PART
        self.images: PromptImages | None = None
        self.rope_shift = 0
        self.adapter = 0
        self.may_recur = True  # a later request may well continue it, as a conversation's next turn does
        self.status = Status.WAITING
        self.rank: tuple[int, ...] = ()
        self.computed = self.scheduled = self.furthest = 0
        self.in_flight = 0  # how many steps in flight use its blocks
        self.sampled_row = 0  # the logits row from which its latest scheduled step samples
        self.cached: int | None = None  # prompt tokens found in the prefix cache; None until first admitted
        self.preemptions = 0
        self.keys = [root_key(salt)]  # the prefix hashes that `key` has computed so far

    def show(self, images: PromptImages) -> None:
        self.images = images
        self.rope_shift = images.rope_shift
        images.fill(self.tokens)

    @property
    def awaits_images(self) -> bool:
        return bool(self.images and self.computed < self.images.end)

    def feature_key(self, image: ImageSpan) -> bytes:
        """Sequences share an image's features only if they could share a prefix."""
        return self.keys[0] + image.digest

    def identities(self, start: int, end: int) -> list[int]:
        """Returns these tokens as the prefix cache knows them, which tells one image from another."""
        tokens = self.tokens[start:end]
        return self.images.identify(tokens, start) if self.images and start < self.images.end else tokens

    def fork(self, limit: int) -> "Sequence":
        """Returns a new sequence whose prompt is this one's tokens so far, with the same cache salt."""
        self.key(len(self.tokens) // BLOCK_TOKENS)
        fork = Sequence(self.tokens, limit)
        fork.keys = list(self.keys)
        return fork

    def key(self, pages: int) -> bytes:
        """Returns the prefix hash of the first `pages` whole pages."""
        while len(self.keys) <= pages:
            self.keys.append(next_key(self.keys[-1], self.page_tokens(len(self.keys) - 1, len(self.tokens))))
        return self.keys[pages]

    def page_tokens(self, page: int, end: int) -> list[int]:
        return self.identities(page * BLOCK_TOKENS, min((page + 1) * BLOCK_TOKENS, end))


class Work(msgspec.Struct):
    """Work is all that the runner needs for a step. Copies are (source, target) blocks, and swaps are (block, slot)."""

    spans: list[Span] = []
    copies: list[tuple[int, int]] = []
    swap_outs: list[tuple[int, int]] = []
    swap_ins: list[tuple[int, int]] = []


class ScheduledSequence(msgspec.Struct, gc=False):
    """This is one sequence's part in a step. Its span ends with its draft tokens, and its logits start at `row`."""

    sequence: Sequence
    span: Span
    row: int
    drafts: list[int]
    decodes: bool = False  # set by the decode fast path: the span is the sequence's latest token, without drafts


@dataclass
class Schedule:
    budget: int = 0  # in tokens
    work: Work = field(default_factory=Work)
    batch: list[ScheduledSequence] = field(default_factory=list)
    swapping: list[Sequence] = field(default_factory=list)
    tokens: int = 0
    rows: int = 0
    swapped_tokens: int = 0  # tokens that this step's swaps save from recomputation
    releasing: int = 0  # blocks that will be free once this step's swaps are done
    short_of_blocks: bool = False

    def __bool__(self) -> bool:
        return bool(self.batch or self.swapping)
