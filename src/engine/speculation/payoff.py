"""These classes measure whether drafts save time. They have no clock, and are told what each step cost."""

from ...kernels.step import MAX_DRAFTS
from ..jobs.protocol import Job
from ..scheduling.sequence import MOST_DRAFTED
from .proposer import StepReport

_LONGEST_DRAFT = 16
_MOST_SAVED, _MOST_LOST = 8, 2  # bounds on a `Payoff`'s balance, in steps
_PAUSE_PER_LOST_STEP = 100
_TRIAL_SHARE = 0.005  # of the time may be lost to trying other numbers of drafts
_STEPS_BETWEEN_TRIALS = 16


class DraftLengths:
    """A request's next draft is twice as long after one that was accepted whole, and otherwise just past the miss."""

    def __init__(self) -> None:
        self._lengths: dict[Job, int] = {}

    def of(self, job: Job) -> int:
        return self._lengths.get(job, 1)

    def judge(self, job: Job, drafted: int, accepted: int) -> None:
        self._lengths[job] = min(_LONGEST_DRAFT, 2 * self.of(job) + 1) if accepted == drafted else accepted + 1

    def forget(self, job: Job) -> None:
        self._lengths.pop(job, None)


class Payoff:
    """A payoff is the time, in steps, that one proposer has saved.

    One that has lost time is paused for long enough to make the loss a small fraction of the total.
    """

    def __init__(self) -> None:
        self._paused_steps = 0
        self._saved = 0.0
        self._plain_seconds: dict[int, float] = {}  # the time of a step without drafts, by batch size

    def allows(self, running: int) -> bool:
        return running in self._plain_seconds and not self._paused_steps

    def account(self, report: StepReport, is_author: bool, spent: float = 0.0) -> None:
        """`spent` is the proposer's own time, which is all that is known of its cost in a step that reads a prompt."""
        self._paused_steps = max(0, self._paused_steps - 1)
        if report.requests > MOST_DRAFTED:
            return
        plain = max(self._plain_seconds.get(report.requests, report.seconds), 1e-9)
        if report.is_plain:
            self._plain_seconds[report.requests] = 0.7 * plain + 0.3 * report.seconds
        elif is_author:
            saved = (
                -spent / plain if report.reads_prompt else report.new_tokens / report.requests - report.seconds / plain
            )
            self._saved = min(_MOST_SAVED, self._saved + saved)
        if self._saved < -_MOST_LOST:
            self._paused_steps = round(-self._saved * _PAUSE_PER_LOST_STEP)
            self._saved = 0


class DraftCount:
    """Chooses how many drafts a head makes, from the rate at which they are accepted and what each count has cost.

    Costs differ with the batch size, and change as contexts grow. So it now and then tries one more or one fewer, as
    long as such trials have lost only a small share of the time.
    """

    def __init__(self, least: int) -> None:
        self._least = least
        self._costs: dict[tuple[int, int], dict[int, float]] = {}  # seconds for each request, the stalest first
        self._accepted, self._judged = 1.5, 2.0  # recent drafts that had only accepted ones before them
        self._drafting_share = 1.0  # of the requests in a step
        self._credit = 0.0  # the seconds that trials may still lose
        self._steps_since_trial = 0

    def _costs_at(self, requests: int) -> dict[int, float]:
        coarseness = max(0, requests.bit_length() - 3)
        return self._costs.setdefault((requests >> coarseness, coarseness), {})

    def _tokens(self, count: int) -> float:
        rate = self._accepted / self._judged
        return 1 + self._drafting_share * sum(rate**drafts for drafts in range(1, count + 1))

    def _best(self, costs: dict[int, float]) -> int:
        return min(costs, key=lambda count: costs[count] / self._tokens(count), default=self._least)

    def choose(self, requests: int) -> int:
        best = self._best(costs := self._costs_at(requests))
        if not costs or self._credit < 0:
            return best
        neighbours = [count for count in (best + 1, best - 1) if self._least <= count <= MAX_DRAFTS]
        if untried := [count for count in neighbours if count not in costs]:
            return untried[0]
        is_due = self._steps_since_trial >= _STEPS_BETWEEN_TRIALS
        return next(count for count in costs if count in neighbours) if is_due else best

    def judge(self, drafted: int, accepted: int) -> None:
        self._accepted = 0.98 * self._accepted + accepted
        self._judged = 0.98 * self._judged + accepted + (accepted < drafted)

    def account(self, report: StepReport, drafting: int) -> None:
        """`drafting` is the number of requests that had the head's drafts, and is -1 if any had another's."""
        costs, seconds = self._costs_at(report.requests), report.seconds
        count, best = report.most_drafts, self._best(costs)
        self._credit = min(seconds, self._credit + _TRIAL_SHARE * seconds)
        self._steps_since_trial += 1
        if not (report.is_plain or (drafting > 0 and not report.reads_prompt)):
            self._credit -= seconds / 4 if drafting > 0 and count > best else 0  # a trial that measured nothing
            return
        if count < self._least:
            return
        self._drafting_share = drafting / report.requests if count else self._drafting_share
        if costs and count != best:
            self._credit -= max(0.0, seconds - report.new_tokens * costs[best] / self._tokens(best))
            self._steps_since_trial = 0
        each, weight = seconds / report.requests, 0.2 if count == best else 0.5
        costs[count] = (1 - weight) * costs.pop(count, each) + weight * each
