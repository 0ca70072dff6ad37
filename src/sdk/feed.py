"""Reads the prompts of one bulk call, only a window ahead of the results that have been taken."""

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sized
from typing import Any

import anyio
import anyio.lowlevel

from ..engine.prompts.intake import as_request, snapshot, snapshot_options
from ..engine.requests.ticket import Signal, Ticket, wake_waiters
from ..errors import InvalidRequest
from ..params import SamplingParams, derive_seed, merge
from .session import Session
from .waiting import loop_caller, spawn

BULK_PRIORITY = 10
_BURST_SECONDS = 0.001  # of reading prompts, before results and other tasks get their turn


class BadInput(InvalidRequest):
    """What is wrong with this item would be wrong with every other, so no more are read."""


class Feed:
    """It does not hold its stream, so that dropping the stream can end it."""

    def __init__(
        self,
        session: Session,
        params: SamplingParams,
        window: int | None,
        amend: Callable[[Ticket], None] | None = None,
    ) -> None:
        """`amend` may change each ticket before it is submitted, or raise InvalidRequest."""
        self.session = session
        self.window = window
        self.signal = Signal()
        self.room = Signal()
        self.outstanding: dict[int, Ticket] = {}  # read and not yet taken, oldest first
        self.finished: deque[Ticket] = deque()
        self.count = 0
        self.exhausted = False
        self.error: BaseException | None = None  # raised once all that was taken in is delivered
        self._amend = amend
        self._params = snapshot_options(params)
        if params.priority is None:
            self._params = self._params.model_copy(update={"priority": BULK_PRIORITY})
        self._plain: Iterator[Any] | None = None
        self._is_sized = self._stopped = False
        self._stop_producer: Callable[[], object] | None = None
        self._reading = threading.Lock()  # drain may read from another thread

    def start(self, prompts: Iterable[Any] | AsyncIterable[Any]) -> None:
        if self.session.state == "draining":
            raise self.session.refusal()
        if isinstance(prompts, AsyncIterable) and not self.session.blocking:
            scope, call_soon = anyio.CancelScope(), loop_caller()
            self._stop_producer = lambda: call_soon(scope.cancel)
            self._task = spawn(lambda: self._produce(prompts, scope))
        elif isinstance(prompts, Iterable):
            self._plain = iter(prompts)
            self._is_sized = isinstance(prompts, Sized)
        self.session.open_bulk_call(self.signal, self._wind_up)

    @property
    def can_read(self) -> bool:
        return self._plain is not None and self._has_room()

    @property
    def is_quiet(self) -> bool:
        """Whether no producer of its is running."""
        return self.exhausted or not self._stop_producer

    def _has_room(self) -> bool:
        return not self.exhausted and len(self.outstanding) < (self.window or 0)

    def read(self) -> None:
        deadline = time.perf_counter() + _BURST_SECONDS
        with self._reading:
            try:
                while self._plain is not None and self._has_room() and time.perf_counter() < deadline:
                    if self._stopped or (self.session.state != "running" and not self._is_sized):
                        raise self.session.refusal()
                    self._add(next(self._plain))
            except StopIteration:
                self.exhausted = True
            except Exception as error:
                self.exhausted = True
                self.error = error

    async def _wind_up(self) -> None:
        """A collection finishes whole, even if nobody takes its results meanwhile. An iterator is read no further."""
        if self._is_sized:
            self.window = sys.maxsize
            while not self.exhausted:
                self.read()
                await self.session.checkpoint()
        elif not self.exhausted:
            self.error = self.session.refusal()
            self._cancel_producer()
        wake_waiters([self.signal])

    def stop(self) -> None:
        """Cancels what is unfinished. It takes no lock, since a finalizer may call it."""
        self._stopped = True
        self.session.close_bulk_call(self.signal)
        for ticket in list(self.outstanding.values()):
            self.session.cancel(ticket)
        self._cancel_producer()

    def _cancel_producer(self) -> None:
        if self._stop_producer and not self.exhausted:
            with contextlib.suppress(RuntimeError):  # its event loop has closed
                self._stop_producer()

    def _add(self, prompt: Any) -> None:
        request = as_request(prompt)
        ticket = Ticket(request, self._params, self.signal, self.count)
        ticket.deliver = self.finished.append
        ticket.outlasts_drain = True  # it has been read, so refusing it would lose it
        ticket.place = self.count
        self.outstanding[self.count] = ticket
        self.count += 1
        try:
            own = snapshot_options(merge(request.params))
            ticket.params = merge(self._params, own) if request.params is not None else self._params
            if self._amend:
                self._amend(ticket)
            if self._params.seed is not None and own.seed is None:
                seed = derive_seed(self._params.seed, ticket.index or 0)
                ticket.params = ticket.params.model_copy(update={"seed": seed})
            ticket.prompt, ticket.size = snapshot(ticket.request.prompt)
            self.session.submit_in_bulk(ticket)
        except Exception as error:
            self.session.turn_away(ticket, error.with_traceback(None))
            if isinstance(error, BadInput) or not isinstance(error, InvalidRequest):
                raise

    async def _produce(self, prompts: AsyncIterable[Any], scope: anyio.CancelScope) -> None:
        try:
            with scope:
                async for prompt in prompts:
                    if self._stopped:
                        break
                    self._add(prompt)
                    await anyio.lowlevel.checkpoint()
                    await self.session.wait(self.room, self._has_room)
                    if self.session.state != "running":
                        raise self.session.refusal()
        except BaseException as error:
            self.error = error
            if not isinstance(error, Exception):
                raise
        finally:
            self.exhausted = True
            wake_waiters([self.signal])
