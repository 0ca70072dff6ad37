"""Admits requests up to `max_queued`, and closes each of them exactly once."""

import heapq
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from ...errors import EngineClosed, EngineOverloaded, caused_by
from ...interrupts import locked
from ..scheduling.fairness import FairShares, Rank, Share
from ..weights.adapters import AdapterTable
from .signals import Signal, wake_waiters
from .tasks import Result
from .ticket import Call, Ticket

_DRAINING = ("The engine is draining, and takes no more requests.", None)


class OpenRequests:
    """Any thread may call this.

    A request counts against `max_queued` until its first step. Requests past that limit wait outside the queue,
    untokenized, and enter by rank. `on_entry` is called as each one enters.
    """

    def __init__(self, max_queued: int, adapters: AdapterTable, on_entry: Callable[[Ticket[Any]], None]) -> None:
        self.finished = self.failed = self.cancelled = 0
        self.emptied = Signal()
        self.open: set[Ticket[Any]] = set()
        self.queued: set[Ticket[Any]] = set()
        self._max_queued = max_queued
        self._adapters = adapters
        self._on_entry = on_entry
        # The references are weak, so that a request that ends out here does not keep its prompt in memory.
        self._outside: list[tuple[Rank, int, weakref.ref[Ticket[Any]]]] = []
        self._fair = FairShares()
        self._shares: dict[Ticket[Any], Share] = {}
        self._waiting: Counter[str | None] = Counter()  # by tenant, in the queue and outside it
        self._exempt: Collection[Call] = ()
        self._serial = itertools.count()
        self._refusal: tuple[str, BaseException | None] | None = None
        self.lock = threading.RLock()

    @locked
    def add(self, ticket: Ticket[Any], wait: bool, step: int) -> None:
        """`step` is the scheduler's count. `close` cleans up after any part of this, should Ctrl-C cut it short."""
        params, is_bulk = ticket.task.params, ticket.call.is_bulk
        if self._refusal and not (self._refusal is _DRAINING and is_bulk):
            raise self.refusal()
        may_wait = wait or is_bulk
        if not may_wait:
            self.check_room(params.tenant)
        ticket.adapter = self._adapters.acquire(params.adapter, ticket, ticket.call.adapter_hold)
        self.open.add(ticket)
        share = self._fair.join(params.tenant, params.priority or 0, ticket.task.expected_tokens, step)
        self._shares[ticket] = share
        self._waiting[params.tenant] += 1
        ticket.rank = share.rank._replace(step=share.rank.step + lag) if (lag := ticket.task.lag) else share.rank
        if ticket.call in self._exempt or not may_wait:
            return self._enter(ticket)
        heapq.heappush(self._outside, (ticket.rank, next(self._serial), weakref.ref(ticket)))
        self._let_in()

    def check_room(self, tenant: str | None) -> None:
        """A tenant that has less than an equal part of a full queue may still join it."""
        own, tenants = self._waiting[tenant], len(self._waiting) + (tenant not in self._waiting)
        if len(self.queued) >= self._max_queued and own >= self._max_queued // tenants:
            raise EngineOverloaded(
                f"{self._max_queued:,} requests are already queued. Try again later, raise max_queued, or use "
                'when_full="wait".'
            )

    def exempt(self, calls: Collection[Call]) -> None:
        """Lets these calls' requests into a full queue. Those who fill it may be waiting for these calls to end."""
        with self.lock:
            self._exempt = calls
            for _, _, reference in sorted(self._outside) if calls else ():
                if (ticket := reference()) and ticket.call in calls:
                    self._enter(ticket)

    def _let_in(self) -> None:
        while self._outside and len(self.queued) < self._max_queued:
            if ticket := heapq.heappop(self._outside)[2]():
                self._enter(ticket)

    def _enter(self, ticket: Ticket[Any]) -> None:
        if ticket in self.open and ticket not in self.queued and ticket.started is None:
            self.queued.add(ticket)
            self._on_entry(ticket)

    def leave_queue(self, ticket: Ticket[Any]) -> None:
        with self.lock:
            self.queued.discard(ticket)
            if (share := self._shares.get(ticket)) and share.is_waiting:
                self._stop_waiting(share)
                self._fair.begin(share)
            self._let_in()

    def _stop_waiting(self, share: Share) -> None:
        self._waiting[share.tenant] -= 1
        if self._waiting[share.tenant] <= 0:
            del self._waiting[share.tenant]

    def _settle_share(self, ticket: Ticket[Result], result: Result) -> None:
        if share := self._shares.pop(ticket, None):
            if share.is_waiting:
                self._stop_waiting(share)
            usage = result.usage
            work = usage.prompt_tokens - usage.cached_tokens + usage.completion_tokens
            self._fair.leave(share, 0 if share.is_waiting else work)

    def close(self, ticket: Ticket[Result], result: Result) -> list[Signal]:
        """Returns the signals whose waiters must be woken."""
        ticket.tell_observer(result)
        with self.lock:
            self._adapters.release(ticket)
            if ticket not in self.open:
                return []
            if not result.error:
                self.finished += 1
            elif ticket.abandoned:
                self.cancelled += 1
            else:
                self.failed += 1
            self.queued.discard(ticket)
            self._settle_share(ticket, result)
            ticket.result = result
            if ticket.call.on_close:
                ticket.call.on_close(ticket)
            self.open.remove(ticket)
            self._let_in()
            return [ticket.signal] if self.open else [ticket.signal, self.emptied]

    @locked
    def turn_away(self, ticket: Ticket[Any], error: Exception) -> None:
        """Fails a ticket that was never added."""
        self.failed += 1
        ticket.result = ticket.failure(error)
        if ticket.call.on_close:
            ticket.call.on_close(ticket)

    @locked
    def refuse(self, reason: str, cause: BaseException | None = None) -> None:
        """Refuses all later requests. The reason for a failure is kept over that for the closing which follows it."""
        if not (self._refusal and self._refusal[1]):
            self._refusal = reason, cause

    @locked
    def drain(self) -> None:
        self._refusal = self._refusal or _DRAINING

    def refusal(self) -> EngineClosed:
        reason, cause = self._refusal or ("The engine is closed.", None)
        return caused_by(EngineClosed(reason), cause)

    def fail_all(self) -> None:
        with self.lock:
            self._outside.clear()
            tickets = list(self.open)
        wake_waiters([signal for ticket in tickets for signal in self.close(ticket, ticket.failure(self.refusal()))])
