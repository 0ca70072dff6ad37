"""What the step loop knows of a request."""

from typing import Protocol

from ...kernels.step import Draws, Sampled
from ...results import Completion
from ..requests.ticket import Ticket
from ..scheduling.sequence import ScheduledSequence, Sequence


class Job(Protocol):
    """Its sequence says which rows of logits it wants. It says how to draw from them, and takes what comes."""

    ticket: Ticket
    sequence: Sequence

    @property
    def finished(self) -> bool: ...

    @property
    def may_draft(self) -> bool:
        """Whether it can draw for later positions before the earlier ones are known."""

    def add_draws(self, draws: Draws, scheduled: ScheduledSequence) -> None:
        """One for each of the share's rows."""

    def take(self, scheduled: ScheduledSequence, sampled: Sampled) -> list[int]:
        """Reads its rows of a step, and returns its new tokens."""

    def complete(self, error: Exception | None = None) -> Completion:
        """The outcome. After an error, it has what was made before."""
