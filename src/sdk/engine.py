"""The engine, as applications use it."""

import os
import time
import weakref
from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import anyio
import anyio.lowlevel

from ..config import EngineConfig
from ..engine.tickets import Signal, Ticket, ring
from ..errors import InvalidConfig, InvalidRequest
from ..memory_plan import MemoryPlan
from ..params import Prompt, Request, SamplingParams, derive_seed, merge
from ..results import BatchSummary, Completion, Score, Stats
from .bulk import CompletionStream, Feed
from .prompts import as_request, snapshot
from .service import EngineState, Service, as_request_error
from .stream import TokenStream
from .waiting import wait_until

if TYPE_CHECKING:
    from .loading import Loaded

_Result = TypeVar("_Result")
_Self = TypeVar("_Self", bound="AsyncEngine")
MAX_SAMPLES = 65536


def _settings(model: Any, config: EngineConfig | None, options: dict[str, Any]) -> tuple[str, EngineConfig]:
    name = os.fspath(model) if isinstance(model, os.PathLike) else model
    if not isinstance(name, str) or not name.strip():
        raise InvalidConfig(f"model must be a hub name or a folder, not {model!r}.")
    if config is not None and not isinstance(config, EngineConfig):
        raise InvalidConfig(f"config must be an EngineConfig, not {type(config).__name__}. Give options by name.")
    return name, EngineConfig(**(config._given() if config else {}) | options)


def plan(model: str | os.PathLike[str], config: EngineConfig | None = None, **options: Any) -> MemoryPlan:
    """Where an engine's memory would go. It reads no weights, and downloads none."""
    name, config = _settings(model, config, options)
    from .loading import make_plan

    return make_plan(name, config)


class AsyncEngine:
    """Runs a model for any number of tasks, event loops and threads at once.

    Options are those of `EngineConfig`. Sampling options are those of `SamplingParams`, given as one object
    or as keywords, which override it.
    """

    _blocking = False

    def __init__(self, model: str | os.PathLike[str], config: EngineConfig | None = None, **options: Any) -> None:
        self.model, self.config = _settings(model, config, options)
        self._service = Service(self.model, self.config)
        weakref.finalize(self, self._service.request_stop).atexit = False

    def __repr__(self) -> str:
        return f"<AsyncEngine {self.model!r}, {self.state}>"

    @property
    def state(self) -> EngineState:
        return self._service.state

    @property
    def plan(self) -> MemoryPlan:
        """Where the memory goes, once the engine has started."""
        return self._service.plan or self._service.require().plan

    def stats(self) -> Stats:
        return self._service.stats()

    async def start(self) -> None:
        """Loads the model. Cancelling this closes the engine."""
        service = self._service
        service.check_process()
        service.start()
        try:
            await self._wait(service.changed, lambda: service.state != "starting")
        except BaseException:
            await self._close(patience=2)  # a download can't be interrupted
            raise
        if service.error and not service.plan:
            await self._close()
            raise service.error
        service.require()

    async def drain(self, timeout: float | None = None) -> None:
        """Takes no more requests, and waits for those pending. After `timeout` seconds it returns, and they go on."""
        service = self._service
        if self.state == "starting":
            await self._loaded()
        if self.state in ("running", "draining"):
            service.check_process()
            service.drain()
            await wait_until(service.register.emptied, lambda: not service.register.open, self._blocking, timeout)

    async def aclose(self) -> None:
        """Fails what is pending with `EngineClosed`, and gives back all memory and threads."""
        await self._close()

    async def _close(self, patience: float | None = None) -> None:
        service = self._service
        if service.forked:
            return
        service.stop()
        if self._blocking:
            await wait_until(service.changed, lambda: service.finished, True, patience)
        else:
            with anyio.CancelScope(shield=True):
                await wait_until(service.changed, lambda: service.finished, False, patience)
        if service.finished:
            service.join()

    async def __aenter__(self: _Self) -> _Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def generate(self, prompt: Prompt, params: SamplingParams | None = None, **options: Any) -> Completion:
        """The whole reply. Cancelling this frees the request."""
        ticket = self._ticket(prompt, params, options)
        try:
            await self._submit(ticket)
            await self._wait(ticket.signal, lambda: ticket.completion)
        finally:
            self._service.cancel(ticket)
        assert ticket.completion
        if ticket.completion.error:
            raise ticket.completion.error
        return ticket.completion

    def stream(self, prompt: Prompt, params: SamplingParams | None = None, **options: Any) -> TokenStream:
        """The reply, token by token. The request is queued when the first is asked for."""
        return TokenStream(self, self._ticket(prompt, params, options))

    async def submit(self, prompt: Prompt, params: SamplingParams | None = None, **options: Any) -> TokenStream:
        """Like `stream`, but validates and queues now, so that a refusal comes before any response is sent."""
        stream = self.stream(prompt, params, **options)
        try:
            await stream._accepted()
        except BaseException:
            stream._leave()
            raise
        return stream

    def map(
        self,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        params: SamplingParams | None = None,
        *,
        ordered: bool = False,
        window: int | None = None,
        on_error: Literal["return", "raise"] = "return",
        progress: bool = False,
        **options: Any,
    ) -> CompletionStream:
        """A completion for each prompt. At most `window` prompts are read ahead of the results taken."""
        return CompletionStream(Feed(self, merge(params, options), window), prompts, ordered, on_error, progress)

    async def generate_many(
        self, prompts: Iterable[Prompt] | AsyncIterable[Prompt], params: SamplingParams | None = None, **options: Any
    ) -> list[Completion]:
        """`map`, as a list in input order."""
        results = [completion async for completion in self.map(prompts, params, **options)]
        return sorted(results, key=lambda completion: completion.index or 0)

    async def sample(
        self, prompt: Prompt, n: int, params: SamplingParams | None = None, **options: Any
    ) -> list[Completion]:
        """`n` completions of one prompt, each with its own seed. The prompt is computed once."""
        return await self.generate_many(self._samples(prompt, n, params, options), on_error="raise")

    def _samples(
        self, prompt: Prompt, n: int, params: SamplingParams | None, options: dict[str, Any]
    ) -> Iterable[Request]:
        if type(n) is not int or not 1 <= n <= MAX_SAMPLES:
            raise InvalidRequest(f"n must be a whole number from 1 to {MAX_SAMPLES:,}, not {n!r}.")
        request = as_request(prompt)
        shared, copy = merge({"priority": 0}, request.params, params, options), snapshot(request.prompt)[0]
        seeds = (None if shared.seed is None else derive_seed(shared.seed, index) for index in range(n))
        return (Request(copy, shared.model_copy(update={"seed": seed}), request.id, request.metadata) for seed in seeds)

    async def score(
        self,
        prompt: Prompt,
        continuations: Iterable[str | Sequence[int]],
        params: SamplingParams | None = None,
        **options: Any,
    ) -> list[Score]:
        """How likely each continuation is after the prompt. The prompt is computed once."""
        if isinstance(continuations, str) or not isinstance(continuations, Iterable):
            raise InvalidRequest("score() takes a list of continuations. Put a single one in a list.")
        request, endings, tickets = as_request(prompt), list(continuations), list[Ticket]()
        fixed = {"max_tokens": 0, "min_tokens": 0, "prompt_logprobs": False}

        def amend(ticket: Ticket) -> None:
            if not (ending := endings[len(tickets)]):
                raise InvalidRequest(f"Continuation {len(tickets)} is empty.")
            ticket.continuation = snapshot(ending)[0]
            tickets.append(ticket)

        feed = Feed(self, merge({"priority": 0}, request.params, params, options, fixed), None, amend)
        scores: list[Score] = []
        async for result in CompletionStream(
            feed, [Request(request.prompt)] * len(endings), ordered=True, on_error="raise"
        ):
            logprobs = [value for value in result.prompt_logprobs or () if value is not None]
            scores.append(Score(logprob=sum(logprobs), tokens=len(logprobs), is_greedy=tickets[len(scores)].greedy))
        return scores

    async def tokenize(self, prompt: Prompt, params: SamplingParams | None = None, **options: Any) -> list[int]:
        """Exactly the ids that this prompt would run as, even if they are too many to run."""
        ticket, preparer = self._ticket(prompt, params, options), (await self._loaded()).preparer
        return await self._aside(lambda: preparer.tokenize(ticket.prompt, ticket.params), ticket.size)

    async def detokenize(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        tokens, encoder = list(ids), (await self._loaded()).preparer.encoder
        return await self._aside(
            lambda: encoder.tokenizer.decode(encoder.check_ids(tokens, "The list"), skip_special_tokens), len(tokens)
        )

    async def run_batch(
        self,
        input: str | os.PathLike[str],
        output: str | os.PathLike[str],
        params: SamplingParams | None = None,
        *,
        format: Literal["jsonl", "csv", "lines"] | None = None,
        column: str | None = None,
        chat: bool = False,
        keep_columns: bool | Sequence[str] = False,
        retry_errors: bool = False,
        progress: bool = False,
        **options: Any,
    ) -> BatchSummary:
        """Answers a file of prompts. If it is interrupted, the same call finishes the job."""
        from .batch.job import BatchJob
        from .batch.rows import Source

        source = Source.of(input, format, column, chat, keep_columns)
        return await BatchJob(source, output, merge(params, options), retry_errors, progress).run(self)

    def _ticket(self, prompt: Prompt, params: SamplingParams | None, options: dict[str, Any]) -> Ticket:
        request = as_request(prompt)
        ticket = Ticket(request, merge(request.params, params, options), Signal())
        ticket.prompt, ticket.size = snapshot(request.prompt)
        return ticket

    async def _submit(self, ticket: Ticket) -> None:
        await self._checkpoint()
        await self._loaded()
        ticket.created = time.monotonic() if ticket.tokens is not None else ticket.created
        self._service.submit(ticket, self.config.when_full == "wait")

    async def _loaded(self) -> "Loaded":
        await self._wait(self._service.changed, lambda: self.state != "starting")
        return self._service.require()

    async def _wait(self, signal: Signal, ready: Callable[[], object]) -> None:
        if not ready():
            self._service.check_process()
            await wait_until(signal, ready, self._blocking)

    async def _checkpoint(self) -> None:
        if not self._blocking:
            await anyio.lowlevel.checkpoint()

    async def _aside(self, function: Callable[[], _Result], size: int) -> _Result:
        """Runs a function on one of the engine's threads."""
        service, signal, results, errors = self._service, Signal(), list[_Result](), list[Exception]()

        def task() -> None:
            try:
                results.append(function())
            except BaseException as error:
                errors.append(as_request_error(error))
            ring([signal])

        service.watchers.add(signal)
        try:
            service.run_aside(task, size)
            await self._wait(signal, lambda: results or errors or service.finished)
        finally:
            service.watchers.discard(signal)
        if results:
            return results[0]
        raise errors[0] if errors else service.register.refusal()
