"""The drafter proposes tokens for speculative decoding, and measures whether they save time.

It tries n-gram lookup first, which proposes what followed the latest tokens when they last appeared. If they never
appeared before, a draft model may propose instead.
"""

import time
from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..scheduling.sequence import MOST_DRAFTED, Schedule
from .protocol import Job

if TYPE_CHECKING:
    from ..devices.draft_model import DraftModel

_MATCH_LENGTHS = (8, 4, 2)
_LONGEST_DRAFT = 16
_LONGEST_GUESS = 4  # the draft model takes a forward pass for each token
_MOST_SAVED, _MOST_LOST = 8, 2  # bounds on a `_Payoff`'s balance, in steps
_PAUSE_PER_LOST_STEP = 100


@dataclass
class _History:
    tokens: bytearray = field(default_factory=bytearray)
    length: int = 1  # the length of the next draft
    guess: list[int] = field(default_factory=list)  # the draft model's proposal for this step


class _Payoff:
    """A payoff is the time, in steps, that one source of drafts has saved.

    A source that has lost time is paused for long enough to make the loss a small fraction of the total.
    """

    def __init__(self) -> None:
        self.paused_steps = 0
        self._saved = 0.0

    def add(self, steps: float) -> None:
        self._saved = min(_MOST_SAVED, self._saved + steps)
        if self._saved < -_MOST_LOST:
            self.paused_steps = round(-self._saved * _PAUSE_PER_LOST_STEP)
            self._saved = 0


class Drafter:
    """A `cautious` drafter proposes tokens only while that saves time."""

    def __init__(self, cautious: bool, model: "DraftModel | None") -> None:
        self.drafted = self.accepted = 0
        self.model = model
        self._cautious = cautious
        self._histories: dict[Job, _History] = {}
        self._plain_seconds: dict[int, float] = {}  # the time of a step without drafts, by batch size
        self._ngram_payoff, self._model_payoff = _Payoff(), _Payoff()
        self._guessing_seconds = 0.0  # the draft model's time for the current step

    def active(self, running: int) -> bool:
        return not self._cautious or (
            running in self._plain_seconds and (not self._ngram_payoff.paused_steps or self.may_guess)
        )

    @property
    def may_guess(self) -> bool:
        return bool(self.model and not self.model.has_failed and not self._model_payoff.paused_steps)

    def guess(self, running: list[Job]) -> None:
        """Runs the draft model before a step is scheduled, in one batch for the requests that have no n-gram match."""
        assert self.model
        wanted = {}
        for job in running[:MOST_DRAFTED]:
            sequence = job.sequence
            room = sequence.limit - len(sequence.tokens) - 1
            is_replying = len(sequence.tokens) > sequence.prompt_length
            if job.may_draft and is_replying and room > 0 and not self._ngram_draft(job, 1):
                wanted[sequence] = min(room, self._history(job).length, _LONGEST_GUESS)
        if wanted:
            started = time.perf_counter()
            guesses = self.model.guess(wanted)
            self._guessing_seconds = time.perf_counter() - started
            for job in running[:MOST_DRAFTED]:
                self._history(job).guess = guesses.get(job.sequence, [])

    def propose(self, job: Job, most: int) -> list[int]:
        if not job.may_draft:
            return []
        history = self._history(job)
        guess, history.guess = history.guess, []
        return guess[:most] or self._ngram_draft(job, most)

    def _history(self, job: Job) -> _History:
        return self._histories.setdefault(job, _History())

    def _ngram_draft(self, job: Job, most: int) -> list[int]:
        if self._ngram_payoff.paused_steps:
            return []
        tokens, history = job.sequence.tokens, self._history(job)
        text = history.tokens
        text += array("i", tokens[len(text) // 4 :]).tobytes()
        for length in _MATCH_LENGTHS:
            at = text.rfind(text[-4 * length :], 0, len(text) - 4)
            if at >= 0 and at % 4 == 0:
                # A match near the end means that the text is looping, so the draft repeats the loop.
                start, count = at // 4 + length, min(most, history.length)
                return (tokens[start : start + count] * count)[:count]
        return []

    def judge(self, job: Job, drafted: int, accepted: int) -> None:
        self.drafted += drafted
        self.accepted += accepted
        history = self._histories[job]
        history.length = min(_LONGEST_DRAFT, 2 * history.length + 1) if accepted == drafted else accepted + 1

    def account(self, step: Schedule, new_tokens: int, seconds: float) -> None:
        guessing, self._guessing_seconds = self._guessing_seconds, 0.0
        for payoff in (self._ngram_payoff, self._model_payoff):
            payoff.paused_steps = max(0, payoff.paused_steps - 1)
        batch = len(step.batch)
        if not self._cautious or not 0 < batch <= MOST_DRAFTED:
            return
        plain = max(self._plain_seconds.get(batch, seconds), 1e-9)
        saved = -guessing / plain
        reads_prompt = any(scheduled.span.start + 1 < scheduled.sequence.prompt_length for scheduled in step.batch)
        if step.tokens == batch and not reads_prompt:
            self._plain_seconds[batch] = 0.7 * plain + 0.3 * seconds
        elif not reads_prompt:
            saved += new_tokens / batch - seconds / plain
        (self._model_payoff if guessing else self._ngram_payoff).add(saved)

    def forget(self, job: Job) -> None:
        self._histories.pop(job, None)
