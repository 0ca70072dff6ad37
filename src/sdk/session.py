"""The one door to a running engine. Engines, streams, bulk calls, batches and integrations all go through it."""

import asyncio
import contextlib
import copy
import time
import weakref
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import anyio
import anyio.lowlevel
import sniffio

from ..config import EngineConfig
from ..engine.requests.ticket import Signal, Ticket, wake_waiters
from ..engine.runtime.service import EngineState, Service, as_request_error
from ..errors import EngineClosed
from ..histogram import Latencies
from ..memory_plan import MemoryPlan
from ..params import OWN_ADAPTER
from ..results import Completion, Stats
from .parking import ParkingSpot
from .waiting import wait_until

if TYPE_CHECKING:
    from ..engine.runtime.loading import Loaded
    from ..models.tokenizers.tokenizer import Tokenizer

_Result = TypeVar("_Result")


class Session:
    """When it is `blocking`, its coroutines never yield. The engine stops once nothing holds its session."""

    def __init__(self, model: str, config: EngineConfig, blocking: bool) -> None:
        self.model = model
        self.blocking = blocking
        self._waits_for_room = config.when_full == "wait"
        self._may_be_asleep = False
        self._service = Service(model, config)
        self._bulk_calls: dict[Signal, Callable[[], Awaitable[None]]] = {}
        self._patience: float | None = None
        weakref.finalize(self, self._service.request_stop).atexit = False

    def view(self, blocking: bool, patience: float | None = None) -> "Session":
        """The same engine, for a caller that waits another way. A wait longer than `patience` is a TimeoutError."""
        view = copy.copy(self)
        vars(view).update(blocking=blocking, _patience=patience, _original=self)  # which keeps the engine running
        return view

    @property
    def state(self) -> EngineState:
        return self._service.state

    @property
    def plan(self) -> MemoryPlan:
        loaded = self._service.loaded
        return loaded.plan if loaded else self._service.plan or self._service.require().plan

    @property
    def adapter_names(self) -> list[str]:
        return [name for name in list(self._service.register.adapters) if name != OWN_ADAPTER]

    @property
    def latencies(self) -> Latencies:
        return self._service.latencies

    @property
    def finished(self) -> bool:
        """Whether the engine has stopped, and given everything back."""
        return self._service.finished

    def stats(self) -> Stats:
        return self._service.stats()

    def refusal(self) -> Exception:
        """Why the engine takes no more requests."""
        return self._service.register.refusal()

    async def start(self) -> None:
        service = self._service
        service.check_process()
        service.start()
        try:
            await self.wait(service.changed, lambda: service.state != "starting")
        except BaseException:
            await self.close(patience=2)  # a download can't be interrupted
            raise
        if service.error and not service.plan:
            await self.close()
            raise service.error
        service.require()

    async def drain(self, timeout: float | None) -> None:
        service = self._service
        if self.state == "starting":
            await self.loaded()
        if self.state in ("running", "draining"):
            service.check_process()
            service.drain()
            await self._wake_for_drain()
            for wind_up in list(self._bulk_calls.values()):
                await wind_up()
            await wait_until(service.register.emptied, lambda: not service.register.open, self.blocking, timeout)

    async def _wake_for_drain(self) -> None:
        if self._may_be_asleep:
            with contextlib.suppress(EngineClosed):
                await self.wake()

    async def close(self, patience: float | None = None) -> None:
        service = self._service
        if service.forked:
            return
        service.stop()
        if self.blocking:
            await wait_until(service.changed, lambda: service.finished, True, patience)
        else:
            with anyio.CancelScope(shield=True):
                await wait_until(service.changed, lambda: service.finished, False, patience)
        if service.finished:
            service.join()

    async def loaded(self) -> "Loaded":
        await self.wait(self._service.changed, lambda: self.state != "starting")
        return self._service.require()

    async def tokenizer(self) -> "Tokenizer":
        return (await self.loaded()).preparer.encoder.tokenizer

    async def submit(self, ticket: Ticket) -> None:
        await self.checkpoint()
        await self.loaded()
        if ticket.tokens is not None:
            ticket.created = time.monotonic()  # a stream may have been made long before it was read
        self._service.submit(ticket, self._waits_for_room)

    async def submit_and_validate(self, ticket: Ticket) -> None:
        """Returns once the request is in the queue, and raises if it was refused."""
        ticket.awaits_acceptance = True
        await self.submit(ticket)
        try:
            await self.wait(ticket.signal, lambda: ticket.accepted or ticket.completion)
        except BaseException:
            self.cancel(ticket)
            raise
        if ticket.completion and ticket.completion.error and not ticket.accepted:
            raise ticket.completion.error

    async def complete(self, *tickets: Ticket) -> list[Completion]:
        """Runs them all. If one fails, or this is cancelled, the others are freed."""
        submitted: list[Ticket] = []
        completions = []
        try:
            for ticket in tickets:
                await self.submit(ticket)
                submitted.append(ticket)
            for ticket in tickets:
                await self.wait(ticket.signal, partial(getattr, ticket, "completion"))
                assert ticket.completion
                if ticket.completion.error:
                    raise ticket.completion.error
                completions.append(ticket.completion)
        finally:
            for ticket in submitted:
                self.cancel(ticket)
        return completions

    def submit_in_bulk(self, ticket: Ticket) -> None:
        """A bulk call's window bounds it, so a full queue is no refusal."""
        self._service.submit(ticket, wait_for_room=True)

    def turn_away(self, ticket: Ticket, error: Exception) -> None:
        """Fails a ticket that was never submitted."""
        self._service.register.turn_away(ticket, error)

    def cancel(self, ticket: Ticket) -> None:
        """Takes no lock, so a finalizer may call it."""
        self._service.cancel(ticket)

    def open_bulk_call(self, signal: Signal, wind_up: Callable[[], Awaitable[None]]) -> None:
        """`drain` awaits `wind_up` before it waits for the open requests."""
        self._bulk_calls[signal] = wind_up
        self._watch(signal)

    def close_bulk_call(self, signal: Signal) -> None:
        self._bulk_calls.pop(signal, None)
        self._unwatch(signal)

    def _watch(self, signal: Signal) -> None:
        """Has the signal rung when the engine has finished."""
        self._service.watchers.add(signal)

    def _unwatch(self, signal: Signal) -> None:
        self._service.watchers.discard(signal)

    async def wait(self, signal: Signal, ready: Callable[[], object]) -> None:
        if not ready():
            self._service.check_process()
            if not await wait_until(signal, ready, self.blocking, self._patience):
                raise TimeoutError("The engine did not answer in time.")

    def parking_spot(self) -> ParkingSpot | None:
        """Returns a waiter that is cheaper than `wait`, or None unless the caller is on asyncio with no time limit."""
        self._service.check_process()
        if self.blocking or self._patience is not None or sniffio.current_async_library() != "asyncio":
            return None
        return ParkingSpot(asyncio.get_running_loop())

    async def checkpoint(self) -> None:
        """Gives the caller's other tasks a turn."""
        if not self.blocking:
            await anyio.lowlevel.checkpoint()

    async def aside(self, function: Callable[[], _Result], size: int, slow: bool = False) -> _Result:
        """Runs a function on one of the engine's threads. `size` is that of its input, in characters or tokens."""
        return await self._call(function, partial(self._service.run_aside, size=size, slow=slow))

    async def sleep(self) -> None:
        loaded = await self.loaded()
        if self.state == "draining":
            raise self.refusal()
        self._may_be_asleep = True
        await self.between_steps(loaded.rest.sleep)
        wake_waiters(list(loaded.updates.signals))

    async def wake(self) -> None:
        await self.between_steps((await self.loaded()).rest.wake)

    async def between_steps(self, function: Callable[[], _Result]) -> _Result:
        return await self._call(function, self._service.run_between_steps)

    async def wait_while_running(self, signal: Signal, ready: Callable[[], object]) -> None:
        """It raises if the engine ends first. No other wait may be on this signal."""
        self._watch(signal)
        try:
            await self.wait(signal, lambda: ready() or self.finished)
        finally:
            self._unwatch(signal)
        if not ready():
            raise self.refusal()

    async def _call(self, function: Callable[[], _Result], start: Callable[[Callable[[], None]], None]) -> _Result:
        signal = Signal()
        results: list[_Result] = []
        errors: list[Exception] = []

        def task() -> None:
            try:
                results.append(function())
            except BaseException as error:
                errors.append(as_request_error(error))
            wake_waiters([signal])

        start(task)
        await self.wait_while_running(signal, lambda: results or errors)
        if errors:
            raise errors[0]
        return results[0]
