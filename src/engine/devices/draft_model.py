"""A smaller model that drafts tokens for speculative decoding. Drafts only save time, and never change the output.

The draft model has its own KV cache and scheduler. Each round is a new, short request there, which finds the last
round's work in the prefix cache. So nothing has to be rewound after a rejected draft, or follow a request through
preemption.
"""

import logging
from typing import NamedTuple

from ...config import EngineConfig
from ...errors import ModelError, describe
from ...kernels.step import UNUSED_DRAW, Draws, Limits
from ...models.builder import Shard
from ...models.source import ModelSource
from ...models.tokenizers.tokenizer import Tokenizer
from ..scheduling.blocks import BlockPool
from ..scheduling.cache import Cache, state_slots
from ..scheduling.scheduler import Scheduler
from ..scheduling.sequence import MOST_DRAFTED, Sequence, Status
from .backends import choose, recorder
from .capacity import Capacity
from .runner import Runner

logger = logging.getLogger("headrace")
_CACHE_TOKENS = 8192
_STATES = state_slots(runs_ahead=False)


class DraftDesign:
    """A draft model before its limits are chosen."""

    def __init__(self, source: ModelSource, config: EngineConfig, fallback: str | None) -> None:
        if not source.family or not source.generates:
            raise ModelError(f"draft_model must be a decoder that runs on our own kernels, unlike {source.files.name}.")
        quantization = None if source.stored_format else config.quantization
        own = {"max_context": None, "tensor_parallel": 1, "quantization": quantization, "deterministic": False}
        self.source = source
        self.choice = choose(source, config.model_copy(update=own), fallback)
        self.spec = self.choice.make(source, Shard())

    def sized(self, beside: Limits, shrink: int) -> "DraftPlan":
        spec = self.spec
        context = min(self.choice.context, beside.context, _CACHE_TOKENS // shrink)
        capacity = Capacity(spec.layout, context, beside.tokens, _STATES)
        blocks = capacity.blocks(min(_CACHE_TOKENS // shrink, MOST_DRAFTED * context)) + 1  # the runner's spare
        limits = Limits(beside.tokens, min(beside.tokens, MOST_DRAFTED), context, blocks)
        size = spec.weights_bytes() + spec.scratch_bytes(limits) + spec.graph_bytes(limits)
        return DraftPlan(self, limits, capacity, size + blocks * spec.layout.block_bytes)

    def check_tokens(self, tokenizer: Tokenizer, trust_remote_code: bool) -> None:
        """Checks that the two tokenizers agree on every id that both have. Either may have extra tokens."""
        source = self.source
        own = Tokenizer(source.files, source.model_type, None, trust_remote_code).fast
        for token, number in tokenizer.fast.get_vocab().items():
            if (spelled := own.id_to_token(number)) not in (token, None):
                raise ModelError(
                    f"draft_model needs the model's tokenizer, but token {number} is {token!r} there, and "
                    f"{spelled!r} in {source.files.name}."
                )


class DraftPlan(NamedTuple):
    design: DraftDesign
    limits: Limits
    capacity: Capacity
    bytes: int


class DraftModel:
    def __init__(self, plan: DraftPlan, vocabulary: int) -> None:
        """`vocabulary` is the size of the target model's vocabulary."""
        design = plan.design
        self.runner = Runner(design.spec, recorder(design.source, design.choice, Shard()))
        self.has_given_nan = False
        self.has_failed = False
        self._limits = plan.limits
        self._capacity = plan.capacity
        self._vocabulary = min(vocabulary, design.spec.recording.logit_count)
        self._reset_scheduler()

    def _reset_scheduler(self) -> None:
        limits = self._limits
        cache = Cache(self._capacity.layout, BlockPool(limits.blocks - 1), 0, limits.tokens, _STATES, reuses=True)
        self._scheduler = Scheduler(cache, MOST_DRAFTED, limits.tokens, limits.logit_rows)

    def guess(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Drafts up to the wanted tokens for each. A round has few steps, so a long prefill takes several rounds."""
        forks = self._fork_those_that_fit(wanted)
        try:
            for fork in forks.values():
                self._scheduler.add(fork)
            for _ in range(max(wanted.values(), default=0)):
                self._step()
            for fork in forks.values():
                if fork.status is not Status.ENDED:
                    self._scheduler.end(fork)
        except Exception as error:
            self._give_up(error)
            return {}
        return {sequence: fork.tokens[fork.prompt_length :] for sequence, fork in forks.items()}

    def _fork_those_that_fit(self, wanted: dict[Sequence, int]) -> dict[Sequence, Sequence]:
        """Forks only sequences that fit in the KV cache together. More would evict one another's prefixes."""
        forks, free = {}, self._limits.blocks - 1
        for sequence, count in wanted.items():
            length = len(sequence.tokens) + count
            is_readable = length <= self._limits.context and max(sequence.tokens) < self._vocabulary
            if is_readable and (blocks := self._capacity.blocks(length)) <= free:
                free -= blocks
                forks[sequence] = sequence.fork(length)
        return forks

    def _step(self) -> None:
        scheduler, runner = self._scheduler, self.runner
        if not (step := scheduler.schedule()):
            return
        greedy = Draws()
        greedy.rows += UNUSED_DRAW * step.rows
        runner.sample(handle := runner.launch(step.work), greedy)
        tokens = runner.collect(handle).tokens
        for scheduled in step.batch:
            fork, token = scheduled.sequence, tokens[scheduled.row]
            if token < 0 and not self.has_given_nan:
                logger.warning("The draft model's logits are NaN or infinite. Answers go on without those drafts.")
                self.has_given_nan = True
            is_valid = 0 <= token < self._vocabulary
            scheduler.commit(scheduled, [token] if is_valid and scheduled.span.end == len(fork.tokens) else [])
            if not is_valid or len(fork.tokens) == fork.limit:
                scheduler.end(fork, poisoned=token < 0)
        scheduler.settle(step)

    def sleep(self) -> None:
        self.runner.sleep(keeps_weights=False)
        self._reset_scheduler()

    def wake(self) -> None:
        try:
            self.runner.wake()
            self.has_failed = False
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        logger.warning("The draft model failed (%s). Answers go on without it.", describe(error))
        self.has_failed = True
