"""A proposer is one source of draft tokens. Drafts are verified in the step, so a wrong one costs only time."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from ..jobs.protocol import Job
from ..scheduling.sequence import Schedule, Sequence


class StepReport(NamedTuple):
    """This is what a step gave and cost. Its `seconds` include the time that drafting took."""

    requests: int
    new_tokens: int
    seconds: float
    most_drafts: int  # that one request had
    is_plain: bool  # whether it computed one token for each request, and nothing was spent on drafts
    reads_prompt: bool


class Proposer(Protocol):
    """The methods are in the order in which a step calls them. Most proposers need only a few."""

    @property
    def has_failed(self) -> bool:
        """Whether it has raised an error or given NaN, which the log then has."""
        return False

    def is_ready(self, running: int) -> bool:
        """Returns whether to draft in the next step, with this many requests running."""

    def prepare(self, jobs: Iterable[Job]) -> bool:
        """Works on the jobs that earlier proposers have nothing for, and returns whether there was anything to do."""
        return False

    def propose(self, job: Job, most: int) -> list[int]:
        """Returns at most that many drafts, and changes nothing. They may be placeholders until `complete`."""

    def complete(self, step: Schedule, jobs: Mapping[Sequence, Job]) -> None:
        """Fills in the drafts of these jobs, now that the step has blocks for them."""
        return

    def follow(self, step: Schedule) -> None:
        """Is told of every step once it has been sampled, whether or not it has drafts."""
        return

    def foresees(self, job: Job) -> bool:
        """Returns whether the job is likely to get drafts next, which need its newest token."""
        return True

    def judge(self, job: Job, drafted: int, accepted: int) -> None:
        return

    def account(self, report: StepReport, is_author: bool) -> None:
        """Is told of every step, and whether its own drafts were the latest."""
        return

    def forget(self, job: Job) -> None:
        return

    def sleep(self) -> None:
        return

    def wake(self) -> None:
        return
