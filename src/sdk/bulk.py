"""`map`: many prompts, read only a window ahead of the results that have been taken."""

import logging
import time
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sized
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import anyio
import anyio.lowlevel

from ..engine.tickets import Signal, Ticket, ring
from ..errors import EngineClosed, InvalidRequest
from ..params import SamplingParams, derive_seed, merge
from ..results import Completion
from .progress import ProgressBar
from .prompts import as_request, is_one_prompt, snapshot
from .stream import Stream
from .waiting import loop_caller, spawn

if TYPE_CHECKING:
    from .engine import AsyncEngine

logger = logging.getLogger("headrace")
BULK_PRIORITY = 10
_BURST_SECONDS = 0.001  # of reading prompts, before results and other tasks get their turn


class Feed:
    """The requests of one bulk call. It does not hold its stream, so that dropping the stream can end it."""

    def __init__(
        self,
        engine: "AsyncEngine",
        params: SamplingParams,
        window: int | None,
        amend: Callable[[Ticket], None] | None = None,
    ) -> None:
        """`amend` may change each ticket before it is submitted, or raise InvalidRequest."""
        self.engine, self.window, self._amend = engine, window, amend
        self._params = params if params.priority is not None else params.model_copy(update={"priority": BULK_PRIORITY})
        self.signal, self.room = Signal(), Signal()
        self.outstanding: dict[int, Ticket] = {}  # read and not yet taken, oldest first
        self.finished: deque[Ticket] = deque()
        self.count = 0
        self.exhausted = self.stopped = False
        self.error: BaseException | None = None  # raised once all that was taken in is delivered

    def has_room(self) -> bool:
        return not self.exhausted and len(self.outstanding) < (self.window or 0)

    def add(self, prompt: Any) -> None:
        request = as_request(prompt)
        ticket = Ticket(request, self._params, self.signal, self.count)
        ticket.deliver = self.finished.append
        try:
            ticket.params = merge(self._params, request.params)
            if self._amend:
                self._amend(ticket)
            own_seed = merge(request.params).seed
            if self._params.seed is not None and own_seed is None:
                ticket.params = ticket.params.model_copy(
                    update={"seed": derive_seed(self._params.seed, ticket.index or 0)}
                )
            ticket.prompt, ticket.size = snapshot(request.prompt)
            self.engine._service.submit(ticket, wait_for_room=True)
        except InvalidRequest as error:
            self.engine._service.register.turn_away(ticket, error.with_traceback(None))
        self.outstanding[self.count] = ticket
        ticket.place = self.count
        self.count += 1

    def read(self, prompts: Iterator[Any]) -> None:
        deadline = time.perf_counter() + _BURST_SECONDS
        try:
            while self.has_room() and time.perf_counter() < deadline:
                self.add(next(prompts))
        except Exception as error:
            self.exhausted, self.error = True, None if isinstance(error, StopIteration) else error

    async def produce(self, prompts: AsyncIterable[Any], scope: anyio.CancelScope) -> None:
        try:
            with scope:
                async for prompt in prompts:
                    if self.stopped:
                        break
                    self.add(prompt)
                    await anyio.lowlevel.checkpoint()
                    await self.engine._wait(self.room, self.has_room)
        except BaseException as error:
            self.error = error
            if not isinstance(error, Exception):
                raise
        finally:
            self.exhausted = True
            ring([self.signal])


class CompletionStream(Stream[Completion]):
    """A completion for each prompt, with its `index`."""

    _stop_producer: Callable[[], object] | None = None
    _bar: ProgressBar | None = None

    def __init__(
        self,
        feed: Feed,
        prompts: Iterable[Any] | AsyncIterable[Any],
        ordered: bool = False,
        on_error: str = "return",
        progress: bool = False,
    ) -> None:
        self._feed, self._prompts, self._ordered, self._raises = feed, prompts, ordered, on_error == "raise"
        self._progress, self._started, self._logged = progress, False, False
        self._plain: Iterator[Any] | None = None
        if is_one_prompt(prompts) or not isinstance(prompts, Iterable | AsyncIterable):
            raise InvalidRequest(
                "This call takes an iterable of prompts. For one, use generate(), or put it in a list."
            )
        if feed.engine._blocking and not isinstance(prompts, Iterable):
            raise InvalidRequest("The blocking Engine takes a plain iterable. Use AsyncEngine for an async one.")
        if on_error not in ("return", "raise"):
            raise InvalidRequest(f'on_error must be "return" or "raise", not {on_error!r}.')
        if feed.window is not None and (type(feed.window) is not int or feed.window < 1):
            raise InvalidRequest(f"window must be a whole number from 1 up, not {feed.window!r}.")

    async def _start(self) -> None:
        feed, prompts, self._started = self._feed, self._prompts, True
        plan = (await feed.engine._loaded()).plan
        # In order, one long request holds up delivery, so more must be ready to run behind it.
        feed.window = feed.window or max(16, plan.max_running * (8 if self._ordered else 4))
        if self._progress:
            self._bar = ProgressBar("Generating", len(prompts) if isinstance(prompts, Sized) else None)
        if isinstance(prompts, AsyncIterable) and not feed.engine._blocking:
            scope, call_soon = anyio.CancelScope(), loop_caller()
            self._stop_producer = lambda: call_soon(scope.cancel)
            self._task = spawn(lambda: feed.produce(prompts, scope))
            feed.engine._service.watchers.add(feed.signal)
        elif isinstance(prompts, Iterable):
            self._plain = iter(prompts)

    def _ready(self) -> Ticket | None:
        feed = self._feed
        if not self._ordered:
            return feed.finished[0] if feed.finished else None
        feed.finished.clear()
        oldest = feed.outstanding.get(feed.count - len(feed.outstanding))
        return oldest if oldest and oldest.completion else None

    async def _next(self) -> Completion:
        feed, engine = self._feed, self._feed.engine
        if not self._started:
            await self._start()
        while True:
            if self._plain:
                feed.read(self._plain)
            await engine._checkpoint()
            if ticket := self._ready():
                return self._take(ticket)
            if feed.exhausted and not feed.outstanding:
                raise feed.error or StopAsyncIteration
            if engine._service.finished:
                raise engine._service.register.refusal()
            if not (self._plain and feed.has_room()):
                await engine._wait(feed.signal, self._can_go_on)

    def _can_go_on(self) -> object:
        feed = self._feed
        return self._ready() or (feed.exhausted and not feed.outstanding) or feed.engine._service.finished

    def _take(self, ticket: Ticket) -> Completion:
        feed, completion = self._feed, ticket.completion
        assert completion
        if not self._ordered:
            feed.finished.popleft()
        del feed.outstanding[ticket.place]
        ring([feed.room])
        if self._bar:
            self._bar.advance(tokens=completion.usage.completion_tokens)
        if completion.error and (self._raises or isinstance(completion.error, EngineClosed)):
            raise completion.error
        if completion.error and not self._logged:
            self._logged = True
            logger.warning("Item %s failed, and the rest go on: %s", completion.index, completion.error)
        return completion

    def _release(self) -> None:
        feed = self._feed
        feed.stopped = True
        feed.engine._service.watchers.discard(feed.signal)
        for ticket in list(feed.outstanding.values()):
            feed.engine._service.cancel(ticket)
        if self._stop_producer and not feed.exhausted:
            with suppress(RuntimeError):  # its event loop has closed
                self._stop_producer()
        if self._bar:
            self._bar.close()

    async def _released(self) -> None:
        feed = self._feed
        for ticket in list(feed.outstanding.values()):
            await feed.engine._wait(feed.signal, lambda: ticket.completion)  # noqa: B023
        if self._stop_producer:
            await feed.engine._wait(feed.signal, lambda: feed.exhausted)
