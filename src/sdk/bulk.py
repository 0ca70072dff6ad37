"""`map`: many prompts, read only a window ahead of the results that have been taken."""

import logging
import time
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sized
from contextlib import suppress
from typing import Any

import anyio
import anyio.lowlevel

from ..engine.prompts.intake import as_request, is_one_prompt, snapshot
from ..engine.tickets import Signal, Ticket, ring
from ..errors import EngineClosed, InvalidRequest
from ..params import Prompt, Request, SamplingParams, derive_seed, merge
from ..progress import ProgressBar
from ..results import Completion
from .session import Session
from .stream import Stream
from .waiting import loop_caller, spawn

logger = logging.getLogger("headrace")
BULK_PRIORITY = 10
MAX_SAMPLES = 65536
_BURST_SECONDS = 0.001  # of reading prompts, before results and other tasks get their turn


def samples(prompt: Prompt, n: int, *options: SamplingParams | dict[str, Any] | None) -> Iterator[Request]:
    """`n` requests for one prompt, each with its own seed."""
    if type(n) is not int or not 1 <= n <= MAX_SAMPLES:
        raise InvalidRequest(f"n must be a whole number from 1 to {MAX_SAMPLES:,}, not {n!r}.")
    request = as_request(prompt)
    shared = merge({"priority": 0}, request.params, *options)
    copy = snapshot(request.prompt)[0]
    seeds = (None if shared.seed is None else derive_seed(shared.seed, index) for index in range(n))
    return (Request(copy, shared.model_copy(update={"seed": seed}), request.id, request.metadata) for seed in seeds)


class Feed:
    """The requests of one bulk call. It does not hold its stream, so that dropping the stream can end it."""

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
        self._amend = amend
        self._params = params if params.priority is not None else params.model_copy(update={"priority": BULK_PRIORITY})
        self.signal = Signal()
        self.room = Signal()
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
            self.session.submit_in_bulk(ticket)
        except InvalidRequest as error:
            self.session.turn_away(ticket, error.with_traceback(None))
        self.outstanding[self.count] = ticket
        ticket.place = self.count
        self.count += 1

    def read(self, prompts: Iterator[Any]) -> None:
        deadline = time.perf_counter() + _BURST_SECONDS
        try:
            while self.has_room() and time.perf_counter() < deadline:
                self.add(next(prompts))
        except StopIteration:
            self.exhausted = True
        except Exception as error:
            self.exhausted = True
            self.error = error

    async def produce(self, prompts: AsyncIterable[Any], scope: anyio.CancelScope) -> None:
        try:
            with scope:
                async for prompt in prompts:
                    if self.stopped:
                        break
                    self.add(prompt)
                    await anyio.lowlevel.checkpoint()
                    await self.session.wait(self.room, self.has_room)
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
        self._feed = feed
        self._prompts = prompts
        self._ordered = ordered
        self._raises = on_error == "raise"
        self._progress = progress
        self._started = self._logged = False
        self._plain: Iterator[Any] | None = None
        if is_one_prompt(prompts) or not isinstance(prompts, Iterable | AsyncIterable):
            raise InvalidRequest(
                "This call takes an iterable of prompts. For one, use generate(), or put it in a list."
            )
        if feed.session.blocking and not isinstance(prompts, Iterable):
            raise InvalidRequest("The blocking Engine takes a plain iterable. Use AsyncEngine for an async one.")
        if on_error not in ("return", "raise"):
            raise InvalidRequest(f'on_error must be "return" or "raise", not {on_error!r}.')
        if feed.window is not None and (type(feed.window) is not int or feed.window < 1):
            raise InvalidRequest(f"window must be a whole number from 1 up, not {feed.window!r}.")

    async def _start(self) -> None:
        feed, prompts = self._feed, self._prompts
        self._started = True
        plan = (await feed.session.loaded()).plan
        # In order, one long request holds up delivery, so more must be ready to run behind it.
        feed.window = feed.window or max(16, plan.max_running * (8 if self._ordered else 4))
        if self._progress:
            self._bar = ProgressBar("Generating", len(prompts) if isinstance(prompts, Sized) else None)
        if isinstance(prompts, AsyncIterable) and not feed.session.blocking:
            scope, call_soon = anyio.CancelScope(), loop_caller()
            self._stop_producer = lambda: call_soon(scope.cancel)
            self._task = spawn(lambda: feed.produce(prompts, scope))
            feed.session.watch(feed.signal)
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
        feed = self._feed
        session = feed.session
        if not self._started:
            await self._start()
        while True:
            if self._plain:
                feed.read(self._plain)
            await session.checkpoint()
            if ticket := self._ready():
                return self._take(ticket)
            if feed.exhausted and not feed.outstanding:
                raise feed.error or StopAsyncIteration
            if session.finished:
                raise session.refusal()
            if not (self._plain and feed.has_room()):
                await session.wait(feed.signal, self._can_go_on)

    def _can_go_on(self) -> object:
        feed = self._feed
        return self._ready() or (feed.exhausted and not feed.outstanding) or feed.session.finished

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
        feed.session.unwatch(feed.signal)
        for ticket in list(feed.outstanding.values()):
            feed.session.cancel(ticket)
        if self._stop_producer and not feed.exhausted:
            with suppress(RuntimeError):  # its event loop has closed
                self._stop_producer()
        if self._bar:
            self._bar.close()

    async def _released(self) -> None:
        feed = self._feed
        for ticket in list(feed.outstanding.values()):
            await feed.session.wait(feed.signal, lambda: ticket.completion)  # noqa: B023
        if self._stop_producer:
            await feed.session.wait(feed.signal, lambda: feed.exhausted)
