"""A recording is a model's forward pass as a list of ops, with what a back end and the planner ask about it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

from .ops import (
    Attention,
    Buffer,
    Compress,
    Convolve,
    Experts,
    HashNgrams,
    HeadLinear,
    Kernel,
    Linear,
    Pool,
    Scan,
    SumShards,
    WriteCache,
)
from .storage import Pages, State, Storage
from .weights import MAX_HEAD_RANKS, MAX_RANKS, Matrix, Vector

_Part = TypeVar("_Part", Buffer, Matrix, Vector)


def last_write(recorded: Sequence[Kernel | SumShards]) -> Kernel | None:
    """Returns the last of these ops that writes the KV cache or a state."""
    for op in reversed(recorded):
        if isinstance(op, Convolve | Scan | Compress | HashNgrams) or (isinstance(op, WriteCache) and op.written_heads):
            return op
    return None


class ExpertSizes(NamedTuple):
    """The largest sizes among a model's mixture-of-experts layers, which all share one scratch area."""

    experts: int
    top_k: int
    hidden: int
    width: int


class DraftHead(NamedTuple):
    """A draft head predicts the token after the next from the model's hidden state, in passes of its own.

    `follow` runs after every step, over the same positions with each token replaced by its successor. It writes the
    head's part of the KV cache, and is empty if the head has none. `draft` takes one token for each request, and writes
    the recording's logits. That token's table row is the row of logits whose hidden state it continues.
    """

    follow: list[Kernel]
    draft: list[Kernel]


FOLLOW, DRAFT = range(2)


@dataclass
class Recording:
    """A model's forward pass, which ends in `logits`, `pooled` vectors, or both. Only rank 0 has these outputs.

    A recording that works on images has `inputs`, into which each step copies the rows that its spans bring. A vision
    encoder's ops are divided into `stages`, of which a step runs one.
    """

    logits: Buffer | None = None
    ops: list[Kernel | SumShards] = field(default_factory=list)
    pooled: Buffer | None = None
    inputs: Buffer | None = None
    stages: list[int] = field(default_factory=list)  # the index of each stage's first op
    head: DraftHead | None = None
    states: Buffer | None = None  # what the LM head reads: the final hidden states, times `states_scale`
    states_scale: float = 1.0
    needs_every_row: bool = False  # whether a draft head, on this rank or another, reads every token's hidden state

    @property
    def every_op(self) -> list[Kernel | SumShards]:
        """Lists the model's ops, and then its draft head's."""
        return [*self.ops, *self.head.follow, *self.head.draft] if self.head else self.ops

    @property
    def has_token_words(self) -> bool:
        """Whether a step must give each token the words of `ImageTokens`."""
        return bool(self.inputs or self.head)

    @property
    def logit_count(self) -> int:
        """The number of logits in a row, or 0 if the model has none."""
        return self.logits.width if self.logits else 0

    @property
    def bidirectional(self) -> bool:
        """Whether any attention is bidirectional. If so, a text must be one span, and can't share a prefix."""
        return any(isinstance(op, Attention) and op.bidirectional for op in self.ops)

    def storage(self) -> list[Storage]:
        """Lists the pages and states that the ops keep between steps, once each."""
        named = (value for op in self.every_op for value in vars(op).values() if isinstance(value, Pages | State))
        return list(dict.fromkeys(named))

    def expert_sizes(self) -> ExpertSizes | None:
        mixtures = [op for op in self.every_op if isinstance(op, Experts)]
        layers = [(len(op.up), op.top_k, op.up[0].outputs, op.out.width) for op in mixtures]
        return ExpertSizes(*map(max, zip(*layers))) if layers else None

    def last_cache_write(self) -> Kernel | None:
        """Returns the last op that writes the KV cache or a state. After it, only rows that need logits matter.

        The result is None if every row matters to the end.
        """
        if self.needs_every_row or self.bidirectional or self.stages or any(isinstance(op, Pool) for op in self.ops):
            return None
        return last_write(self.ops)

    def buffers_across(self, cut: Kernel) -> list[Buffer]:
        """Lists the per-token buffers that are used both up to `cut` and after it."""
        at = self.ops.index(cut) + 1
        before, after = (Recording(None, ops).parts(Buffer) for ops in (self.ops[:at], self.ops[at:]))
        return [each for each in after if each in before and not each.per_logit_row and each is not self.inputs]

    def parts(self, kind: type[_Part]) -> list[_Part]:
        """Lists every buffer, matrix or vector that the ops use, once each."""
        return list(self.copies(kind))

    def stacks(self) -> list[list[Matrix]]:
        """Groups the matrices as the ops take them, in a list or alone, in the order of their first use."""
        values = (value for op in self.every_op for value in vars(op).values() if isinstance(value, list | Matrix))
        lists = (value if isinstance(value, list) else [value] for value in values)
        return list({matrices[0]: matrices for matrices in lists}.values())

    def adaptable(self) -> dict[Matrix, int]:
        """Maps each matrix that an adapter may update to the highest LoRA rank that it takes."""
        plain = (op.weight for op in self.ops if isinstance(op, Linear) and not op.out.per_logit_row)
        by_head = (weight for op in self.ops if isinstance(op, HeadLinear) for weight in op.weights)
        return dict.fromkeys(plain, MAX_RANKS) | dict.fromkeys(by_head, MAX_HEAD_RANKS)

    def copies(self, kind: type[_Part]) -> dict[_Part, int]:
        """Counts each part. In a recording made only for planning, one matrix stands for a layer's experts or heads."""
        return {part: count for part, count in self._part_counts.items() if isinstance(part, kind)}

    @cached_property
    def _part_counts(self) -> dict[object, int]:
        found: dict[object, int] = {self.logits: 1, self.pooled: 1}
        for op in self.every_op:
            for value in vars(op).values():
                for part, count in Counter(value).items() if isinstance(value, list) else [(value, 1)]:
                    found[part] = count
                    if isinstance(part, Matrix):
                        found[part.bias] = count
        return found

    def segments(self) -> list[tuple[list[Kernel], Buffer | None]]:
        """Splits the ops at each stage or `SumShards`, pairing each run of kernels with any buffer to sum after it."""
        segments: list[tuple[list[Kernel], Buffer | None]] = []
        kernels: list[Kernel] = []
        for index, op in enumerate(self.ops):
            if index in self.stages[1:]:
                segments.append((kernels, None))
                kernels = []
            if isinstance(op, SumShards):
                segments.append((kernels, op.x))
                kernels = []
            else:
                kernels.append(op)
        return [*segments, (kernels, None)]
