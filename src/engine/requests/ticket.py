"""How callers on any thread or event loop follow their requests, and the limit on how many may queue."""

import heapq
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

import msgspec

from ...errors import EngineClosed, EngineOverloaded, InvalidRequest, caused_by
from ...params import OWN_ADAPTER, Request, SamplingParams
from ...results import Completion, Timings, Token
from ..scheduling.scheduler import PRIORITY_STEPS
from ..scheduling.sequence import Sequence

_DRAINING = ("The engine is draining, and takes no more requests.", None)


class Waiter(Protocol):
    # Runs a function where the waiter waits. It is equal for all waiters of one event loop.
    call_soon: Callable[..., Any]

    def wake(self) -> None: ...


class Signal:
    """Callers put a waiter here before they sleep, so that nobody is woken who is not waiting."""

    __slots__ = ("deserted", "waiters")

    def __init__(self) -> None:
        self.waiters: set[Waiter] = set()
        self.deserted = False  # its caller's event loop has closed


def wake_waiters(signals: Iterable[Signal]) -> None:
    """Wakes each event loop at most once, and never waits for it."""
    loops: dict[Callable[..., Any], dict[Waiter, Signal]] = {}
    call_soon = None
    for signal in signals:
        try:
            while signal.waiters:
                waiter = signal.waiters.pop()
                if waiter.call_soon != call_soon:  # most waiters share one event loop
                    call_soon = waiter.call_soon
                    waiters = loops.setdefault(call_soon, {})
                waiters[waiter] = signal
        except KeyError:  # the last one left by itself
            pass
    for call_soon, waiters in loops.items():
        try:
            call_soon(_wake, iter(waiters))
        except RuntimeError:
            for signal in waiters.values():
                signal.deserted = True


def _wake(waiters: Iterator[Waiter]) -> None:
    for waiter in waiters:
        try:
            waiter.wake()
        except BaseException:
            # Waking may run a task, which lets KeyboardInterrupt and SystemExit through. The loop may run again
            # afterwards, and no later step would wake the rest.
            waiter.call_soon(_wake, waiters)
            raise


class Adapter:
    """A loaded adapter, as requests know it."""

    def __init__(self, slot: int, digest: str) -> None:
        self.slot = slot
        self.digest = digest
        self.users = 0  # open tickets
        self.on_unused: Callable[[], None] | None = None  # once it has been withdrawn


class ToPool(NamedTuple):
    """What goes before a text that is embedded, or before a document that is scored."""

    prompt: str = ""
    query: str | None = None


class PlainToken(msgspec.Struct, gc=False):
    """A streamed token that has only text. The stream turns it into a `Token` when the caller reads it.

    A `Token` holds two lists, so making a whole batch of them at once would trigger garbage collection at every step.
    """

    id: int
    text: str
    reasoning: str
    finish_reason: ClassVar[None] = None


class Ticket:
    """One request, from the call to its completion. The engine writes it, and the caller reads it."""

    __slots__ = (
        "__weakref__", "abandoned", "accepted", "adapter", "arrival", "awaits_acceptance", "completion", "continuation",
        "created", "deliver", "finish", "first_token", "greedy", "index", "last_token", "max_context", "now",
        "outlasts_drain", "params", "place", "prompt", "request", "signal", "size", "started", "to_pool", "tokens",
        "vector",
    )  # fmt: skip

    def __init__(self, request: Request, params: SamplingParams, signal: Signal, index: int | None = None) -> None:
        self.request = request
        self.params = params
        self.signal = signal
        self.index = index
        self.prompt: str | list[Any] = ""  # a copy of the request's
        self.size = 0  # its characters or token ids
        self.now: datetime | None = None  # what templates see, if not the clock
        self.max_context: int | None = None  # if lower than the engine's
        self.place = 0  # among the tickets of its bulk call
        self.created = time.monotonic()
        self.started: float | None = None  # its first step
        self.first_token: float | None = None
        self.last_token = 0.0
        self.arrival = 0  # in steps
        self.accepted = False  # it is valid, and in the queue
        self.awaits_acceptance = False
        self.abandoned = False
        self.tokens: deque[Token | PlainToken] | None = None  # if it is streamed
        self.deliver: Callable[[Ticket], None] | None = None  # told when it ends
        self.finish: Callable[[], None] | None = None  # the rest of its work, which may run the user's code
        self.outlasts_drain = False  # it belongs to a call that was accepted before
        self.continuation: str | list[Any] | None = None  # to score after the prompt
        self.greedy = True  # whether every scored token was the likeliest
        self.adapter: Adapter | None = None
        self.to_pool: ToPool | None = None
        self.vector: Any = None  # what was pooled
        self.completion: Completion | None = None

    def sequence(self, tokens: list[int], limit: int, score_from: int | None = None) -> Sequence:
        """It shares prefixes only with those of the same salt and adapter."""
        sequence = Sequence(tokens, limit, (self.params.cache_salt, self.adapter and self.adapter.digest), score_from)
        sequence.adapter = self.adapter.slot if self.adapter else 0
        return sequence

    def outcome(self, **fields: Any) -> Completion:
        request = self.request
        return Completion(params=self.params, index=self.index, id=request.id, metadata=request.metadata, **fields)

    def timings(self) -> Timings:
        now = time.monotonic()
        first_token = self.first_token and self.first_token - self.created
        return Timings(queued=(self.started or now) - self.created, first_token=first_token, total=now - self.created)

    def failure(self, error: Exception) -> Completion:
        return self.outcome(finish_reason="error", error=error, timings=Timings(total=time.monotonic() - self.created))


class OpenRequests:
    """Every open ticket. Any thread may call it, and each ticket is closed exactly once.

    A ticket holds one of `max_queued` places until its first step. Those beyond enter by rank.
    """

    def __init__(self, max_queued: int, on_entry: Callable[[Ticket], None]) -> None:
        self.finished = self.failed = self.cancelled = 0
        self.emptied = Signal()
        self.open: set[Ticket] = set()
        self.queued: set[Ticket] = set()
        self.adapters: dict[str, Adapter] = {}  # those that new tickets may name
        self._max_queued = max_queued
        self._on_entry = on_entry
        self._outside: list[tuple[int, int, Ticket]] = []
        self._serial = itertools.count()
        self._refusal: tuple[str, BaseException | None] | None = None
        self._lock = threading.Lock()

    def add(self, ticket: Ticket, wait: bool) -> None:
        with self._lock:
            if self._refusal and not (self._refusal is _DRAINING and ticket.outlasts_drain):
                raise self.refusal()
            if len(self.queued) >= self._max_queued and not wait:
                raise EngineOverloaded(
                    f"{self._max_queued:,} requests are already queued. Try again later, raise max_queued, or use "
                    'when_full="wait".'
                )
            ticket.adapter = self.adapter_named(ticket.params.adapter)
            if ticket.adapter:
                ticket.adapter.users += 1
            self.open.add(ticket)
            rank = ticket.arrival + (ticket.params.priority or 0) * PRIORITY_STEPS
            heapq.heappush(self._outside, (rank, next(self._serial), ticket))
            self._let_in()

    def adapter_named(self, name: str | None) -> Adapter | None:
        adapters = dict(self.adapters) if name else self.adapters
        if name is not None and name not in adapters:
            loaded = ", ".join(repr(each) for each in adapters if each != OWN_ADAPTER) or "none"
            raise InvalidRequest(f"No adapter named {name[:80]!r} is loaded. Those that are: {loaded}.")
        return adapters.get(name or OWN_ADAPTER)

    def withdraw(self, name: str, on_unused: Callable[[Adapter], None]) -> None:
        """No later ticket gets this adapter."""
        with self._lock:
            if not (adapter := self.adapter_named(name) if isinstance(name, str) and name else None):
                raise InvalidRequest(f"An adapter's name is a string that is not empty, not {name!r}.")
            del self.adapters[name]
            adapter.on_unused = partial(on_unused, adapter)
            if not adapter.users:
                adapter.on_unused()

    def _let_in(self) -> None:
        while self._outside and len(self.queued) < self._max_queued:
            ticket = heapq.heappop(self._outside)[2]
            if ticket in self.open:
                self.queued.add(ticket)
                self._on_entry(ticket)

    def leave_queue(self, ticket: Ticket) -> None:
        with self._lock:
            self.queued.discard(ticket)
            self._let_in()

    def close(self, ticket: Ticket, completion: Completion) -> list[Signal]:
        """Returns the signals to ring."""
        with self._lock:
            if ticket not in self.open:
                return []
            if not completion.error:
                self.finished += 1
            elif ticket.abandoned:
                self.cancelled += 1
            else:
                self.failed += 1
            self.queued.discard(ticket)
            ticket.completion = completion
            if ticket.deliver:
                ticket.deliver(ticket)
            self.open.remove(ticket)
            self._let_in()
            if adapter := ticket.adapter:
                adapter.users -= 1
                if adapter.on_unused and not adapter.users:
                    adapter.on_unused()
            return [ticket.signal] if self.open else [ticket.signal, self.emptied]

    def turn_away(self, ticket: Ticket, error: Exception) -> None:
        """Fails a ticket that was never added."""
        with self._lock:
            self.open.add(ticket)
        wake_waiters(self.close(ticket, ticket.failure(error)))

    def refuse(self, reason: str, cause: BaseException | None = None) -> None:
        """Takes no more."""
        with self._lock:
            if not (self._refusal and self._refusal[1]):
                self._refusal = reason, cause

    def drain(self) -> None:
        with self._lock:
            self._refusal = self._refusal or _DRAINING

    def refusal(self) -> EngineClosed:
        reason, cause = self._refusal or ("The engine is closed.", None)
        return caused_by(EngineClosed(reason), cause)

    def fail_all(self) -> None:
        with self._lock:
            self._outside.clear()
            tickets = list(self.open)
        wake_waiters([signal for ticket in tickets for signal in self.close(ticket, ticket.failure(self.refusal()))])
