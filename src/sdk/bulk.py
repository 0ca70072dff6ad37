"""The stream of a bulk call's results, such as those of `map`."""

import logging
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..engine.prompts.intake import as_request, is_one_prompt, is_table, snapshot, snapshot_options
from ..engine.requests.tasks import Result
from ..engine.requests.ticket import Ticket
from ..errors import EngineClosed, InvalidRequest
from ..keywords import Parsed
from ..params import Prompt, Request, SamplingParams, derive_seed, merge
from ..progress import ProgressBar
from ..results import Completion
from .feed import BadInput, Feed, size_of
from .stream import Stream

logger = logging.getLogger("headrace")
MAX_SAMPLES = 65536


def check_sample_count(n: object) -> None:
    if type(n) is not int or not 1 <= n <= MAX_SAMPLES:
        raise InvalidRequest(f"n must be a whole number from 1 to {MAX_SAMPLES:,}, not {n!r}.")


class Samples:
    """`n` requests for one prompt, each with its own seed."""

    def __init__(self, prompt: Prompt, n: int, *options: SamplingParams | Mapping[str, Any] | None) -> None:
        check_sample_count(n)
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


class ResultStream(Stream[Result]):
    _bar: ProgressBar | None = None

    def __init__(
        self,
        feed: Feed[Result],
        prompts: Iterable[Any] | AsyncIterable[Any],
        on_error: str = "return",
        progress: bool = False,
    ) -> None:
        self._feed = feed
        self._prompts = prompts
        self._raises = on_error == "raise"
        self._progress = progress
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
        await feed.session.until_running()
        if self._left:
            raise self._end()
        # In order, one long request holds up delivery, so more must be ready to run behind it.
        feed.window = feed.window or max(16, feed.session.plan.max_running * (8 if feed.ordered else 4))
        feed.start(prompts)
        if self._progress:
            self._bar = ProgressBar("Generating", size_of(prompts))

    async def _read(self, iterator: object) -> Result:
        try:
            if self._left:
                raise self._end()
            return self._take(await self._next_ended())
        except BaseException as error:
            self.read_failed(error)
            raise

    async def _next_ended(self) -> Ticket[Result]:
        feed, session = self._feed, self._feed.session
        if not self._started:
            await self._start()
        while True:
            feed.read()
            await session.checkpoint()
            if ticket := feed.next_ended():
                return ticket
            if feed.exhausted and not feed.outstanding:
                raise feed.error or StopAsyncIteration
            if session.finished and not feed.outstanding:
                raise session.refusal()
            if not feed.can_read:
                await session.wait(feed.signal, self._can_go_on)

    def _can_go_on(self) -> object:
        feed = self._feed
        return feed.next_ended() or (not feed.outstanding and (feed.exhausted or feed.session.finished))

    async def ended_tickets(self) -> list[Ticket[Result]]:
        """Reads the next result and the successes that are ready behind it, as tickets. At the end it reads none."""
        try:
            self._take(ticket := await self._next_ended())
        except StopAsyncIteration:
            return []
        tickets = [ticket]
        while (following := self._feed.next_ended()) and following.result and not following.result.error:
            self._take(following)
            tickets.append(following)
        return tickets

    def _take(self, ticket: Ticket[Result]) -> Result:
        result = ticket.result
        assert result
        self._feed.take()
        if self._bar:
            self._bar.advance(tokens=result.usage.completion_tokens)
        if result.error and (self._raises or isinstance(result.error, EngineClosed | BadInput)):
            raise result.error
        if result.error and not self._logged:
            self._logged = True
            logger.warning("Item %s failed, and the rest go on: %s", ticket.task.index, result.error)
        return result

    def _release(self) -> None:
        self._feed.stop()
        if self._bar:
            self._bar.close()

    async def _released(self) -> None:
        feed = self._feed
        for ticket in list(feed.outstanding):
            await feed.session.until_closed(ticket)
        await feed.session.wait(feed.signal, lambda: feed.is_quiet)


class CompletionStream(ResultStream[Completion[Parsed]]):
    """A completion for each prompt, with its `index`."""
