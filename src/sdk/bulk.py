"""`map`: the stream of a bulk call's results."""

import logging
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

from ..engine.prompts.intake import as_request, is_one_prompt, is_table, snapshot, snapshot_options
from ..engine.requests.ticket import Ticket, wake_waiters
from ..errors import EngineClosed, InvalidRequest
from ..keywords import Parsed
from ..params import Prompt, Request, SamplingParams, derive_seed, merge
from ..progress import ProgressBar
from ..results import Completion
from .feed import BadInput, Feed
from .stream import Stream

logger = logging.getLogger("headrace")
MAX_SAMPLES = 65536


class Samples:
    """`n` requests for one prompt, each with its own seed."""

    def __init__(self, prompt: Prompt, n: int, *options: SamplingParams | Mapping[str, Any] | None) -> None:
        if type(n) is not int or not 1 <= n <= MAX_SAMPLES:
            raise InvalidRequest(f"n must be a whole number from 1 to {MAX_SAMPLES:,}, not {n!r}.")
        request = as_request(prompt)
        self._n = n
        self._params = snapshot_options(merge({"priority": 0}, request.params, *options))
        self._request = replace(request, prompt=snapshot(request.prompt)[0])

    def __len__(self) -> int:
        return self._n

    def __iter__(self) -> Iterator[Request]:
        for index in range(self._n):
            seed = None if self._params.seed is None else derive_seed(self._params.seed, index)
            yield replace(self._request, params=self._params.model_copy(update={"seed": seed}))


class CompletionStream(Stream[Completion[Parsed]]):
    """A completion for each prompt, with its `index`."""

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
        self._taken = 0
        self._started = self._logged = False
        if is_table(prompts):
            raise InvalidRequest("This call takes an iterable of prompts. Pass the table's column of them.")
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
        feed.start(prompts)
        if self._progress:
            self._bar = ProgressBar("Generating", len(prompts) if isinstance(prompts, Sized) else None)

    def _ready(self) -> Ticket | None:
        feed = self._feed
        if not self._ordered:
            return feed.finished[0] if feed.finished else None
        feed.finished.clear()
        oldest = feed.outstanding.get(self._taken)
        return oldest if oldest and oldest.completion else None

    async def _read(self, iterator: object) -> Completion[Parsed]:
        try:
            if self._left:
                raise StopAsyncIteration
            return await self._next()
        except BaseException:
            self.abandon()
            raise

    async def _next(self) -> Completion[Parsed]:
        feed = self._feed
        session = feed.session
        if not self._started:
            await self._start()
        while True:
            feed.read()
            await session.checkpoint()
            if ticket := self._ready():
                return self._take(ticket)
            if feed.exhausted and not feed.outstanding:
                raise feed.error or StopAsyncIteration
            if session.finished and not feed.outstanding:
                raise session.refusal()
            if not feed.can_read:
                await session.wait(feed.signal, self._can_go_on)

    def take_finished(self) -> list[Completion[Parsed]]:
        """Those that have succeeded and are next, without a wait."""
        taken = []
        while (ticket := self._ready()) and ticket.completion and not ticket.completion.error:
            taken.append(self._take(ticket))
        return taken

    def _can_go_on(self) -> object:
        feed = self._feed
        return (
            self._ready()
            or (feed.exhausted and not feed.outstanding)
            or (feed.session.finished and not feed.outstanding)
        )

    def _take(self, ticket: Ticket) -> Completion:
        feed, completion = self._feed, ticket.completion
        assert completion
        if not self._ordered:
            feed.finished.popleft()
        del feed.outstanding[ticket.place]
        self._taken += 1
        wake_waiters([feed.room])
        if self._bar:
            self._bar.advance(tokens=completion.usage.completion_tokens)
        if completion.error and (self._raises or isinstance(completion.error, EngineClosed | BadInput)):
            raise completion.error
        if completion.error and not self._logged:
            self._logged = True
            logger.warning("Item %s failed, and the rest go on: %s", completion.index, completion.error)
        return completion

    def _release(self) -> None:
        self._feed.stop()
        if self._bar:
            self._bar.close()

    async def _released(self) -> None:
        feed = self._feed
        for ticket in list(feed.outstanding.values()):
            await feed.session.wait(feed.signal, lambda: ticket.completion)  # noqa: B023
        await feed.session.wait(feed.signal, lambda: feed.is_quiet)
