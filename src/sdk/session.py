"""Every operation on a running engine. The public engines, streams, batches and integrations all go through it."""

import asyncio
import contextlib
import copy
import weakref
from collections.abc import Awaitable, Callable, Container, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import anyio
import anyio.lowlevel
import sniffio

from ..engine.requests.signals import Signal, wake_waiters
from ..engine.requests.tasks import GenerateTask, Result, Task
from ..engine.requests.ticket import Call, Ticket
from ..engine.runtime.service import EngineState, Service, for_the_caller
from ..errors import EngineClosed, InvalidRequest
from ..histogram import Latencies
from ..memory_plan import MemoryPlan
from ..results import Stats
from .parking import ParkingSpot
from .waiting import wait_until

if TYPE_CHECKING:
    from torch.nn import Module

    from ..engine.runtime.loaded import Loaded, ModelInfo
    from ..kernels.backend import Backend
    from ..models.tokenizers.tokenizer import Tokenizer

_Result = TypeVar("_Result")


class PoolingSettings(NamedTuple):
    prefix: str
    width: int
    normalizes: bool
    sigmoid: bool
    dimensions: int | None  # the width to which the checkpoint cuts its vectors


class Weights(NamedTuple):
    """Which weights the engine serves at one moment."""

    version: int
    samples: dict[str, str]
    vision_samples: dict[str, str]


class Session:
    """A `blocking` session's coroutines never yield. The engine stops once nothing holds its session."""

    def __init__(self, service: Service, blocking: bool) -> None:
        self.model = service.model
        self.config = service.config
        self.blocking = blocking
        self._may_be_asleep = False
        self._service = service
        self._bulk_calls: dict[Call, Callable[[], Awaitable[None]]] = {}
        self._patience: float | None = None
        weakref.finalize(self, self._service.request_stop).atexit = False

    def view(self, blocking: bool, patience: float | None = None) -> "Session":
        """Returns the same engine, for a caller that waits another way. A wait past `patience` is a TimeoutError."""
        view = copy.copy(self)
        vars(view).update(blocking=blocking, _patience=patience, _original=self)  # which keeps the engine running
        return view

    @property
    def state(self) -> EngineState:
        state, loaded = self._service.state, self._service.loaded
        return "sleeping" if state == "running" and loaded and loaded.weights.asleep else state

    @property
    def accepts_requests(self) -> bool:
        return self._service.state == "running"

    @property
    def plan(self) -> MemoryPlan:
        loaded = self._service.loaded
        return loaded.plan if loaded else self._service.plan or self._service.require().plan

    @property
    def tokenizer(self) -> "Tokenizer":
        return self._service.require().info.tokenizer

    @property
    def adapter_names(self) -> list[str]:
        return self._service.adapters.names()

    @property
    def unloaded_adapter_names(self) -> Container[str]:
        return self._service.adapters.withdrawn_names

    @property
    def adapter_digests(self) -> dict[str, str]:
        return self._service.adapters.digests()

    @property
    def weights_version(self) -> int:
        return self._service.weights_version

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
        """Returns the error that says why the engine takes no more requests."""
        return self._service.requests.refusal()

    async def start(self) -> None:
        service = self._service
        service.check_process()
        try:
            service.start()
            await self.wait(service.changed, lambda: service.state != "starting")
        except BaseException:
            await self.close(patience=2)  # a download can't be interrupted
            raise
        if service.error and not service.plan:
            await self.close()
            raise service.error
        service.require()

    async def drain(self, timeout: float | None) -> bool:
        if not isinstance(timeout, int | float | None):
            raise InvalidRequest(f"timeout must be a number of seconds or None, not {timeout!r}.")
        service = self._service
        if self.state == "starting":
            await self._loaded()
        if service.state in ("running", "draining"):
            service.check_process()
            service.drain()
            await self._wake_for_drain()
            for wind_up in list(self._bulk_calls.values()):
                await wind_up()
            await wait_until(service.requests.emptied, lambda: not service.requests.open, self.blocking, timeout)
            return not service.requests.open and service.state == "draining"
        return not service.requests.open

    async def _wake_for_drain(self) -> None:
        if self._may_be_asleep and (self._service.requests.open or self._bulk_calls):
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

    async def _loaded(self) -> "Loaded":
        await self.wait(self._service.changed, lambda: self.state != "starting")
        return self._service.require()

    async def model_info(self) -> "ModelInfo":
        return (await self._loaded()).info

    async def weights(self) -> Weights:
        store = (await self._loaded()).weights
        return await self.between_steps(lambda: Weights(store.version, store.samples(), store.vision_samples()))

    async def check_generates(self) -> None:
        (await self._loaded()).preparer.check_generates()

    async def check_takes_images(self) -> None:
        (await self._loaded()).preparer.encoder.image_placer()

    def check_adapter(self, name: str | None) -> None:
        self._service.adapters.find(name)

    async def pooling_settings(self, task: str, prompt_name: str | None) -> PoolingSettings:
        """`task` is "embed" or "rerank". This raises unless the model was made for it."""
        loaded = await self._loaded()
        texts = loaded.preparer.texts(task)
        prefix = texts.prompt_named(prompt_name)
        own = texts.pooling
        return PoolingSettings(prefix, loaded.info.pooled_width, own.normalizes, own.sigmoid, own.dimensions)

    async def tokenize(self, task: GenerateTask) -> list[int]:
        return await self.aside(partial((await self._loaded()).preparer.tokenize, task), task.size)

    async def detokenize(self, ids: list[int], skip_special_tokens: bool) -> str:
        encoder = (await self._loaded()).preparer.encoder
        return await self.aside(
            lambda: encoder.tokenizer.decode(encoder.check_ids(ids, "The list"), skip_special_tokens), len(ids)
        )

    async def measure_backend(self, measure: Callable[["Backend"], _Result]) -> _Result:
        """Runs a benchmark's or a diagnosis's function on the step thread, which has the device and its stream."""
        runner = (await self._loaded()).loop.runner
        return await self.between_steps(lambda: measure(runner.backend))

    async def has_draft_head(self) -> bool:
        return bool((await self._loaded()).loop.runner.spec.recording.head)

    async def draft_model_has_failed(self) -> bool:
        drafter = (await self._loaded()).loop.drafter
        return bool(drafter and any(proposer.has_failed for proposer in drafter.proposers))

    async def sleep(self) -> None:
        maintenance = (await self._loaded()).maintenance
        if self.state == "draining":
            raise self.refusal()
        self._may_be_asleep = True
        await self.between_steps(maintenance.sleep)

    async def wake(self) -> None:
        await self.between_steps((await self._loaded()).maintenance.wake)

    async def clear_cache(self) -> None:
        if wait_for_disk := await self.between_steps((await self._loaded()).maintenance.clear_cache):
            await self.aside(wait_for_disk, size=0, slow=True)

    async def load_adapter(self, name: str, source: "str | Module", replace: bool) -> None:
        """If the wait is cancelled before the step thread gets to the adapter, it is not loaded."""
        loaded, is_awaited = await self._loaded(), True
        packed = await self.aside(partial(loaded.weights.pack_adapter, source), size=0, slow=True)
        try:
            add = partial(loaded.maintenance.add_adapter, name, packed, replace)
            await self.between_steps(lambda: add() if is_awaited else None)
        finally:
            is_awaited = False

    async def unload_adapter(self, name: str) -> None:
        """If the wait is cancelled, the adapter is still unloaded once its last request has ended."""
        change = await self.uninterrupted(partial((await self._loaded()).maintenance.withdraw_adapter, name))
        await self._wait_while_running(change.signal, lambda: change.is_done)

    async def update_weights(self, named_tensors: Any) -> None:
        from ..engine.runtime.maintenance import Change

        loaded, change = await self._loaded(), Change()
        maintenance = loaded.maintenance
        try:
            new = await self.aside(
                partial(loaded.weights.stage, named_tensors, change.check_awaited), size=0, slow=True
            )
            await self.between_steps(partial(maintenance.begin_update, new, change))
            await self._wait_while_running(change.signal, lambda: change.is_done or maintenance.updates_wait_for_waking)
        finally:
            change.is_awaited = False
        if change.error:
            raise change.error

    async def until_running(self) -> None:
        """Gives other tasks a turn, and waits for an engine that is starting. This raises unless it then runs."""
        await self.checkpoint()
        await self._loaded()

    def submit(self, ticket: Ticket[Any]) -> None:
        self._service.submit(ticket)

    async def complete(self, *tasks: Task[Result]) -> list[Result]:
        """Runs all the tasks on one set of weights. If one fails, or this is cancelled, the others are freed."""
        call = Call(holds_weights=len(tasks) > 1)
        tickets: list[Ticket[Result]] = []
        try:
            try:
                return await self._complete(tasks, call, tickets)
            finally:
                self._free(call, tickets)
        except KeyboardInterrupt:
            self._free(call, tickets)
            raise

    async def _complete(self, tasks: Sequence[Task[Result]], call: Call, tickets: list[Ticket[Result]]) -> list[Result]:
        for task in tasks:
            await self.until_running()
            tickets.append(Ticket(task, call))
            self.submit(tickets[-1])
        results = []
        for ticket in tickets:
            await self.wait(call.signal, partial(getattr, ticket, "result"))
            assert ticket.result
            if ticket.result.error:
                raise ticket.result.error
            results.append(ticket.result)
        return results

    def _free(self, call: Call, tickets: list[Ticket[Any]]) -> None:
        for ticket in tickets:
            self.cancel(ticket)
        self._service.release_weights(call)

    def check_room(self, tenant: str | None) -> None:
        """Raises EngineOverloaded if a single request would be rejected now."""
        if self.config.when_full == "reject":
            self._service.requests.check_room(tenant)

    def turn_away(self, ticket: Ticket[Any], error: Exception) -> None:
        """Fails a ticket that was never submitted."""
        self._service.requests.turn_away(ticket, error)
        wake_waiters([ticket.signal])

    def cancel(self, ticket: Ticket[Any]) -> None:
        """Takes no lock, so a finalizer may call it."""
        self._service.cancel(ticket)

    async def until_closed(self, ticket: Ticket[Any]) -> None:
        """Returns at once for a ticket that was never submitted."""
        await self.wait(ticket.signal, lambda: ticket not in self._service.requests.open)

    def open_bulk_call(self, call: Call, wind_up: Callable[[], Awaitable[None]]) -> None:
        """`drain` awaits `wind_up` before it waits for the open requests."""
        self._bulk_calls[call] = wind_up
        self._service.watchers.add(call.signal)

    def close_bulk_call(self, call: Call) -> None:
        self._bulk_calls.pop(call, None)
        self._service.watchers.discard(call.signal)
        self.release_weights(call)
        if hold := call.adapter_hold:
            hold.is_over = True
            if hold.adapters:
                self._service.run_between_steps(partial(self._service.adapters.end_hold, hold))

    def release_weights(self, call: Call) -> None:
        self._service.release_weights(call)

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

    async def uninterrupted(self, function: Callable[[], _Result]) -> _Result:
        """Runs a quick function. For a blocking caller it runs on another thread, where Ctrl-C can't cut it short."""
        return await self.aside(function, size=0, slow=True) if self.blocking else function()

    async def between_steps(self, function: Callable[[], _Result]) -> _Result:
        return await self._call(function, self._service.run_between_steps)

    async def _wait_while_running(self, signal: Signal, ready: Callable[[], object]) -> None:
        """Raises if the engine ends first. No other wait may be on this signal."""
        self._service.watchers.add(signal)
        try:
            await self.wait(signal, lambda: ready() or self.finished)
        finally:
            self._service.watchers.discard(signal)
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
                errors.append(for_the_caller(error))
            wake_waiters([signal])

        start(task)
        await self._wait_while_running(signal, lambda: results or errors)
        if errors:
            raise errors[0]
        return results[0]
