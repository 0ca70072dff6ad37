"""A smaller model proposes drafts for the first few requests, in one batch before a step is scheduled."""

import time
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING

from ..jobs.protocol import Job
from ..scheduling.sequence import MOST_DRAFTED, Sequence
from .payoff import DraftLengths, Payoff
from .proposer import Proposer, StepReport

if TYPE_CHECKING:
    from ..devices.draft_model import DraftModel

_LONGEST_GUESS = 4  # each token takes a forward pass


class ModelProposer(Proposer):
    def __init__(self, is_cautious: bool, model: "DraftModel") -> None:
        self.model = model
        self._payoff = Payoff() if is_cautious else None
        self._lengths = DraftLengths()
        self._guesses: dict[Sequence, list[int]] = {}
        self._seconds = 0.0  # that the guesses took

    @property
    def has_failed(self) -> bool:
        return self.model.has_failed or self.model.has_given_nan

    def is_ready(self, running: int) -> bool:
        return not self.model.has_failed and (not self._payoff or self._payoff.allows(running))

    def prepare(self, jobs: Iterable[Job]) -> bool:
        wanted = {}
        for job in islice(jobs, MOST_DRAFTED):
            sequence = job.sequence
            room = sequence.limit - len(sequence.tokens) - 1
            if len(sequence.tokens) > sequence.prompt_length and room > 0:
                wanted[sequence] = min(room, self._lengths.of(job), _LONGEST_GUESS)
        started = time.perf_counter()
        self._guesses = self.model.guess(wanted) if wanted else {}
        self._seconds = time.perf_counter() - started
        return bool(wanted)

    def propose(self, job: Job, most: int) -> list[int]:
        return self._guesses.get(job.sequence, [])[:most]

    def judge(self, job: Job, drafted: int, accepted: int) -> None:
        self._lengths.judge(job, drafted, accepted)

    def account(self, report: StepReport, is_author: bool) -> None:
        if self._payoff:
            self._payoff.account(report, is_author, self._seconds)
        self._guesses, self._seconds = {}, 0.0

    def forget(self, job: Job) -> None:
        self._lengths.forget(job)

    def sleep(self) -> None:
        self.model.sleep()

    def wake(self) -> None:
        self.model.wake()
