"""What the step loop knows of a request."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from ...kernels.step import Draws, Sampled
from ...results import Completion
from ..requests.tasks import Pooled, Scored
from ..requests.ticket import Ticket
from ..scheduling.sequence import ScheduledSequence, Sequence


class Finished(NamedTuple):
    result: Completion[Any] | Scored | Pooled
    validate: Callable[[], None] | None = None  # it runs the user's validators, and so must stay off the step thread


class Job(Protocol):
    """A job's sequence says which rows of logits it needs. The job says how to sample them, and takes the tokens."""

    ticket: Ticket[Any]
    sequence: Sequence

    @property
    def finished(self) -> bool: ...

    @property
    def may_draft(self) -> bool:
        """Whether the job can sample later positions before it knows the earlier ones, as speculation needs."""

    def add_draws(self, draws: Draws, scheduled: ScheduledSequence) -> None:
        """Adds the sampling settings for each of the job's rows of logits in this step."""

    def take(self, scheduled: ScheduledSequence, sampled: Sampled) -> list[int]:
        """Reads the job's rows of a step, and returns its new tokens."""

    def complete(self, error: Exception | None = None) -> Finished:
        """After an error, the result holds what was made before it."""
