"""Reads the prompts of one bulk call, only a window ahead of the results that have been taken."""

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from typing import Any, Generic

import anyio
import anyio.lowlevel
from msgspec.structs import replace

from ..engine.prompts.intake import as_request, snapshot, snapshot_options
from ..engine.requests.signals import Signal, wake_waiters
from ..engine.requests.tasks import GenerateTask, Result, Task
from ..engine.requests.ticket import Call, Ticket
from ..engine.weights.adapters import AdapterHold
from ..errors import InvalidRequest
from ..interrupts import locked
from ..params import Request, SamplingParams, derive_seed, merge
from ..sizes import MiB
from .session import Session
from .waiting import loop_caller, spawn

BULK_PRIORITY = 10
_WINDOW_SIZE = 256 * MiB  # no prompt is read while those in the window hold this much, as large images soon do
_BURST_SECONDS = 0.001  # prompts are read for this long before results and other tasks get a turn


def size_of(prompts: Any) -> int | None:
    try:
        return len(prompts)
    except TypeError:  # a progress bar around a generator has a `__len__` that raises this too
        return None


class BadInput(InvalidRequest):
    """An item has a fault that every other item would have too, so no more are read."""


class TaskMaker(Generic[Result]):
    """Turns the items of a bulk call into tasks. In this base class, each item is a prompt to generate from."""

    def task(self, request: Request, params: SamplingParams, index: int) -> Task[Result]:
        """This must not raise, since the task is also what the item's failure is reported with."""
        task: Task[Any] = GenerateTask(
            prompt=request.prompt, params=params, index=index, id=request.id, metadata=request.metadata
        )
        return task

    def prompt(self, task: Task[Result]) -> Any:
        """Returns the prompt to run. An InvalidRequest fails only this item."""
        return task.prompt


class Feed(Generic[Result]):
    """A feed does not refer to its stream, so that dropping the stream can end it."""

    def __init__(
        self,
        session: Session,
        params: SamplingParams,
        maker: TaskMaker[Result],
        *,
        ordered: bool,
        window: int | None = None,
        holds_weights: bool = False,
    ) -> None:
        """Only a call that takes its own results may hold the weights, since a caller's code might await an update.

        For the same reason it holds them only if its prompts are a collection, and not the caller's own iterator.
        """
        self.session = session
        self.ordered = ordered
        self.window = window
        self.outstanding: set[Ticket[Result]] = set()  # read and not yet taken
        # Tickets join this as they are read if results are taken in order, and otherwise as they end.
        self._deliverable: deque[Ticket[Result]] = deque()
        self._call = Call(True, holds_weights, on_close=None if ordered else self._deliverable.append)
        self.signal = self._call.signal
        self._room = Signal()
        self._count = 0
        self._size_left = _WINDOW_SIZE
        self.exhausted = False
        self.error: BaseException | None = None  # raised once all that was taken in is delivered
        self._maker = maker
        self._params = snapshot_options(params)
        if params.priority is None:
            self._params = self._params.model_copy(update={"priority": BULK_PRIORITY})
        self._plain: Iterator[Any] | None = None
        self._is_sized = self._stopped = False
        self._stop_producer: Callable[[], object] | None = None
        self.lock = threading.RLock()  # drain may read from another thread

    def start(self, prompts: Iterable[Any] | AsyncIterable[Any]) -> None:
        if self.session.state == "draining":
            raise self.session.refusal()
        if isinstance(prompts, AsyncIterable) and not self.session.blocking:
            scope, call_soon = anyio.CancelScope(), loop_caller()
            self._stop_producer = lambda: call_soon(scope.cancel)
            self._task = spawn(lambda: self._produce(prompts, scope))
        elif isinstance(prompts, Iterable):
            self._plain = iter(prompts)
            self._is_sized = size_of(prompts) is not None
        self._call.holds_weights &= self._is_sized
        if self._call.holds_weights:  # such a call counts as one request
            self.session.check_room(self._params.tenant)
        if self._is_sized:
            self._call.adapter_hold = AdapterHold(is_awaited=self._call.holds_weights)
        self.session.open_bulk_call(self._call, self._wind_up)

    @property
    def can_read(self) -> bool:
        return self._plain is not None and self._has_room()

    @property
    def is_quiet(self) -> bool:
        """Whether no task is still reading the caller's async iterable."""
        return self.exhausted or not self._stop_producer

    def next_ended(self) -> Ticket[Result] | None:
        return self._deliverable[0] if self._deliverable and self._deliverable[0].result else None

    def take(self) -> None:
        """Takes the ticket that `next_ended` gave, which makes room for another."""
        self.outstanding.remove(ticket := self._deliverable.popleft())
        self._size_left += ticket.task.size
        wake_waiters([self._room])

    def _has_room(self) -> bool:
        return not self.exhausted and len(self.outstanding) < (self.window or 0) and self._size_left > 0

    @locked
    def read(self) -> None:
        deadline = time.perf_counter() + _BURST_SECONDS
        try:
            while self._plain is not None and self._has_room() and time.perf_counter() < deadline:
                if self._stopped or not (self.session.accepts_requests or self._is_sized):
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
            self.window = self._size_left = sys.maxsize
            while not self.exhausted:
                await self.session.uninterrupted(self.read)
                await self.session.checkpoint()
        elif not self.exhausted:
            self.error = self.session.refusal()
            self._cancel_producer()
        wake_waiters([self.signal])

    def stop(self) -> None:
        """Cancels what is unfinished. It takes no lock, since a finalizer may call it."""
        self._stopped = True
        self.session.close_bulk_call(self._call)
        for ticket in list(self.outstanding):
            self.session.cancel(ticket)
        self._cancel_producer()

    def _cancel_producer(self) -> None:
        if self._stop_producer and not self.exhausted:
            with contextlib.suppress(RuntimeError):  # its event loop has closed
                self._stop_producer()

    def _add(self, item: Any) -> None:
        request = as_request(item)
        task = self._maker.task(request, self._params, self._count)
        self._count += 1
        ticket = Ticket(task, self._call)
        self.outstanding.add(ticket)
        if self.ordered:
            self._deliverable.append(ticket)
        try:
            own = snapshot_options(merge(request.params))
            params = self._params if request.params is None else merge(self._params, own)
            if self._params.seed is not None and own.seed is None:
                params = params.model_copy(update={"seed": derive_seed(self._params.seed, task.index or 0)})
            prompt, size = snapshot(self._maker.prompt(task))
            ticket.task = replace(task, params=params, prompt=prompt, size=size)
            self._size_left -= size
            self.session.submit(ticket)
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
                    await self.session.wait(self._room, self._has_room)
                    if not self.session.accepts_requests:
                        raise self.session.refusal()
        except BaseException as error:
            self.error = error
            if not isinstance(error, Exception):
                raise
        finally:
            self.exhausted = True
            wake_waiters([self.signal])
