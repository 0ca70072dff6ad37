"""A request's progress, from the call to its result. The engine writes it, and the caller reads it."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar, Generic

import msgspec

from ...errors import InvalidRequest
from ...results import Timings, Token
from ..scheduling.fairness import Rank
from ..scheduling.images import PromptImages
from ..scheduling.sequence import Sequence
from ..weights.adapters import Adapter, AdapterHold
from .signals import Signal
from .tasks import Result, Task

_UNRANKED = Rank(0)


class PlainToken(msgspec.Struct, gc=False):
    """A streamed token that has only text. The stream turns it into a `Token` when the caller reads it.

    A `Token` holds two lists, so making a whole batch of them at once would trigger garbage collection at every step.
    """

    id: int
    text: str
    reasoning: str
    finish_reason: ClassVar[None] = None


class Call:
    """The call that some requests belong to, and the way in which they reach its caller."""

    __slots__ = ("adapter_hold", "holds_weights", "is_bulk", "on_close", "signal")

    def __init__(
        self,
        is_bulk: bool = False,
        holds_weights: bool = False,
        on_close: "Callable[[Ticket[Any]], None] | None" = None,
    ) -> None:
        self.signal = Signal()
        # A bulk call's window already bounds its requests, and refusing one would lose a prompt that it has read.
        # So they wait at a full queue, and are accepted while the engine drains.
        self.is_bulk = is_bulk
        # While this is set, a weight update that comes after one of the call's requests has begun waits for them all.
        self.holds_weights = holds_weights
        self.adapter_hold: AdapterHold | None = None
        self.on_close = on_close


class Ticket(Generic[Result]):
    __slots__ = (
        "__weakref__", "abandoned", "accepted", "adapter", "begun", "call", "created", "first_token", "last_token",
        "observer", "rank", "result", "signal", "started", "task", "tokens", "weights_version",
    )  # fmt: skip

    def __init__(self, task: Task[Result], call: Call | None = None, streamed: bool = False) -> None:
        self.task = task
        self.call = call or Call()
        self.signal = self.call.signal  # it is read for every streamed token
        self.tokens: deque[Token | PlainToken] | None = deque() if streamed else None
        self.adapter: Adapter | None = None
        self.begun = ""  # the start of the structured output, where the prompt gave it
        self.rank = _UNRANKED
        self.observer: Callable[[Result], None] | None = None  # is told the result first, and never on the step thread
        self.created = time.monotonic()
        self.started: float | None = None  # the time of its first step
        self.weights_version: int | None = None  # as of that step
        self.first_token: float | None = None
        self.last_token = 0.0
        self.accepted = False  # the request is valid, and in the queue
        self.abandoned = False
        self.result: Result | None = None

    def sequence(
        self, tokens: list[int], limit: int, score_from: int | None = None, images: PromptImages | None = None
    ) -> Sequence:
        """Returns a sequence that shares cached prefixes only with those of the same tenant, salt and adapter."""
        params, adapter = self.task.params, self.adapter
        salt = params.tenant, params.cache_salt, adapter and (adapter.digest, adapter.vision.digest)
        sequence = Sequence(tokens, limit, salt, score_from)
        if images:
            if self.adapter and self.adapter.vision.problem:
                raise InvalidRequest(f"This adapter can't be used with images. {self.adapter.vision.problem}")
            sequence.show(images)
        sequence.adapter = self.adapter.slot if self.adapter else 0
        # `sample` and `score` are bulk calls too, but have a single request's priority.
        sequence.may_recur = not (self.call.is_bulk and (params.priority or 0) > 0)
        return sequence

    def tell_observer(self, result: Result) -> None:
        observer, self.observer = self.observer, None
        if observer:
            observer(result)

    def timings(self) -> Timings:
        now = time.monotonic()
        first_token = self.first_token and self.first_token - self.created
        return Timings(queued=(self.started or now) - self.created, first_token=first_token, total=now - self.created)

    def failure(self, error: Exception) -> Result:
        return self.task.failure(error, Timings(total=time.monotonic() - self.created))
