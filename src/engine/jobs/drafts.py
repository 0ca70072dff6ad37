"""Speculation: guesses at a reply's next tokens, and whether they are worth making.

The first guess is that the text will go on as it did the last time these tokens appeared. Where they never did, a
draft model may guess.
"""

import time
from array import array
from dataclasses import dataclass, field

from ..devices.draft_model import MOST_DRAFTED, DraftModel
from ..scheduling.sequence import Schedule
from .protocol import Job

_MATCH_LENGTHS = (8, 4, 2)
_LONGEST_DRAFT = 16
_LONGEST_GUESS = 4  # of a draft model, which takes a step for each
_MOST_SAVED, _MOST_LOST = 8, 2  # steps
_REST_FOR_A_LOST_STEP = 100


@dataclass
class _History:
    tokens: bytearray = field(default_factory=bytearray)
    length: int = 1  # of the next draft
    guess: list[int] = field(default_factory=list)  # the draft model's, for this step


class _Account:
    """The steps that one kind of draft has saved. Overdrawn, it rests until what it lost is a small share."""

    def __init__(self) -> None:
        self.resting = 0
        self._saved = 0.0

    def add(self, steps: float) -> None:
        self._saved = min(_MOST_SAVED, self._saved + steps)
        if self._saved < -_MOST_LOST:
            self.resting = round(-self._saved * _REST_FOR_A_LOST_STEP)
            self._saved = 0


class Drafter:
    """When `cautious`, it drafts only while that saves time."""

    def __init__(self, cautious: bool, model: DraftModel | None) -> None:
        self.drafted = self.accepted = 0
        self.model = model
        self._cautious = cautious
        self._histories: dict[Job, _History] = {}
        self._plain_seconds: dict[int, float] = {}  # of a step without drafts, by batch size
        self._repeats, self._guesses = _Account(), _Account()
        self._guessing_seconds = 0.0  # for the step that is under way

    def active(self, running: int) -> bool:
        return not self._cautious or (running in self._plain_seconds and (not self._repeats.resting or self.may_guess))

    @property
    def may_guess(self) -> bool:
        return bool(self.model and not self.model.has_failed and not self._guesses.resting)

    def guess(self, running: list[Job]) -> None:
        """Before a step is scheduled, for all its requests at once."""
        assert self.model
        wanted = {}
        for job in running[:MOST_DRAFTED]:
            sequence = job.sequence
            room = sequence.limit - len(sequence.tokens) - 1
            is_replying = len(sequence.tokens) > sequence.prompt_length
            if job.may_draft and is_replying and room > 0 and not self._repeat(job, 1):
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
        return guess[:most] or self._repeat(job, most)

    def _history(self, job: Job) -> _History:
        return self._histories.setdefault(job, _History())

    def _repeat(self, job: Job, most: int) -> list[int]:
        if self._repeats.resting:
            return []
        tokens, history = job.sequence.tokens, self._history(job)
        text = history.tokens
        text += array("i", tokens[len(text) // 4 :]).tobytes()
        for length in _MATCH_LENGTHS:
            at = text.rfind(text[-4 * length :], 0, len(text) - 4)
            if at >= 0 and at % 4 == 0:
                # A match near the end is a loop, so the draft repeats it.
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
        for account in (self._repeats, self._guesses):
            account.resting = max(0, account.resting - 1)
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
        (self._guesses if guessing else self._repeats).add(saved)

    def forget(self, job: Job) -> None:
        self._histories.pop(job, None)
