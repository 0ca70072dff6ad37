"""The drafter is the step loop's side of speculation. A request gets the first drafts that it is offered."""

from collections.abc import Mapping

from ..jobs.protocol import Job
from ..scheduling.sequence import Schedule, Sequence
from .proposer import Proposer, StepReport


class Drafter:
    def __init__(self, proposers: list[Proposer]) -> None:
        self.proposers = proposers
        self.drafted = self.accepted = 0
        self._ready: list[Proposer] = []
        self._authors: dict[Job, Proposer] = {}  # of the drafts in the step that is being scheduled or run
        self._working: set[Proposer] = set()  # those that have spent time on it
        self._latest: set[Proposer] = set()  # the same, for the last step in which any did

    def begin(self, running: list[Sequence], jobs: Mapping[Sequence, Job], is_idle: bool) -> bool:
        """Begins a step, and returns whether to ask for drafts. Unless it `is_idle`, the last step is in flight."""
        self._ready = [each for each in self.proposers if each.is_ready(len(running))]
        for place, proposer in enumerate(self._ready if is_idle else ()):
            drafting = (job for job in map(jobs.__getitem__, running) if job.may_draft)
            if proposer.prepare(
                job for job in drafting if not any(each.propose(job, 1) for each in self._ready[:place])
            ):
                self._working.add(proposer)
        return bool(self._ready)

    def propose(self, job: Job, most: int) -> list[int]:
        for proposer in self._ready if job.may_draft else ():
            if drafts := proposer.propose(job, most):
                self._authors[job] = proposer
                self._working.add(proposer)
                return drafts
        return []

    def complete(self, step: Schedule) -> None:
        for proposer in self._working:
            proposer.complete(step, {job.sequence: job for job, author in self._authors.items() if author is proposer})

    def follow(self, step: Schedule) -> None:
        for proposer in self.proposers:
            proposer.follow(step)

    def foresees_drafts(self, step: Schedule, jobs: Mapping[Sequence, Job]) -> bool:
        """Drafts need the newest tokens, so the engine does not run a step ahead while they are likely."""
        drafting = (job for each in step.batch if (job := jobs.get(each.sequence)) and job.may_draft)
        return bool(
            self._working or (self._ready and any(each.foresees(job) for job in drafting for each in self._ready))
        )

    def judge(self, job: Job, drafted: int, accepted: int) -> None:
        self.drafted += drafted
        self.accepted += accepted
        self._authors[job].judge(job, drafted, accepted)

    def account(self, step: Schedule, new_tokens: int, seconds: float) -> None:
        """A hybrid model may compute accepted drafts again in the next step, which is charged to their proposer."""
        if batch := step.batch:
            reads_prompt = any(each.span.start + 1 < each.sequence.prompt_length for each in batch)
            most_drafts = max(len(each.drafts) for each in batch) if self._working else 0
            is_plain = step.tokens == len(batch) and not (reads_prompt or self._working)
            self._latest = self._working or self._latest
            report = StepReport(len(batch), new_tokens, seconds, most_drafts, is_plain, reads_prompt)
            for proposer in self.proposers:
                proposer.account(report, proposer in self._latest)
        self.abandon()

    def abandon(self) -> None:
        self._authors, self._working = {}, set()

    def forget(self, job: Job) -> None:
        for proposer in self.proposers:
            proposer.forget(job)
