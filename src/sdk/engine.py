"""The engine, as applications use it."""

import os
from collections.abc import AsyncIterable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from typing_extensions import Unpack

from ..config import EngineConfig
from ..engine.prompts.intake import generate_task
from ..engine.runtime.service import EngineState, Service
from ..errors import InvalidConfig, InvalidRequest
from ..keywords import BatchOptions, BulkOptions, EngineOptions, Parsed, SamplingOptions
from ..memory_plan import MemoryPlan
from ..params import Prompt, SamplingParams, merge
from ..results import BatchSummary, Completion, Ranked, Score, Stats
from ..validation import given_options
from . import scores, vectors
from .bulk import CompletionStream, Samples
from .feed import Feed, TaskMaker
from .framing import Framing
from .session import Session
from .stream import TokenStream
from .tables import BatchInput, Item, Items, RowPrompts

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray
    from torch import Tensor
    from torch.nn import Module

_Self = TypeVar("_Self", bound="AsyncEngine")


def _settings(model: Any, config: EngineConfig | None, options: Mapping[str, Any]) -> tuple[str, EngineConfig]:
    name = os.fspath(model) if isinstance(model, os.PathLike) else model
    if not isinstance(name, str) or not name.strip():
        raise InvalidConfig(f"model must be a hub name or a folder, not {model!r}.")
    if config is not None and not isinstance(config, EngineConfig):
        raise InvalidConfig(f"config must be an EngineConfig, not {type(config).__name__}. Give options by name.")
    return name, EngineConfig(**{**(given_options(config) if config else {}), **options})


def plan(
    model: str | os.PathLike[str], config: EngineConfig | None = None, **options: Unpack[EngineOptions]
) -> MemoryPlan:
    """Returns the memory plan that an engine would have. This reads no weights, and downloads none."""
    name, config = _settings(model, config, options)
    from ..engine.runtime.loading import make_plan

    return make_plan(name, config)


async def _in_input_order(stream: CompletionStream[Parsed]) -> list[Completion[Parsed]]:
    return sorted(await stream.read_all(), key=lambda completion: completion.index or 0)


class AsyncEngine:
    """Runs a model for any number of tasks, event loops and threads at once.

    Options are those of `EngineConfig`. Sampling options are those of `SamplingParams`, given as one object
    or as keywords, which override it.
    """

    _blocking = False

    def __init__(
        self, model: str | os.PathLike[str], config: EngineConfig | None = None, **options: Unpack[EngineOptions]
    ) -> None:
        self.model, self.config = _settings(model, config, options)
        self.session = Session(self._make_service(), self._blocking)  # internal: not part of the API

    def _make_service(self) -> Service:
        return Service(self.model, self.config)

    def __repr__(self) -> str:
        return f"<AsyncEngine {self.model!r}, {self.state}>"

    @property
    def state(self) -> EngineState:
        return self.session.state

    @property
    def plan(self) -> MemoryPlan:
        """The memory plan, once the engine has started."""
        return self.session.plan

    def stats(self) -> Stats:
        return self.session.stats()

    async def start(self) -> None:
        """Loads the model. Cancelling this closes the engine."""
        await self.session.start()

    async def drain(self, timeout: float | None = None) -> bool:
        """Takes no more requests, and waits for those pending. After `timeout` seconds it is False, and they go on."""
        return await self.session.drain(timeout)

    async def clear_cache(self) -> None:
        """Forgets every cached prefix, on disk too. Running requests go on."""
        await self.session.clear_cache()

    async def sleep(self) -> None:
        """Frees the device's memory. Running requests are preempted, and they and new ones wait for `wake`."""
        await self.session.sleep()

    async def wake(self) -> None:
        """Loads the weights and allocates the KV cache again. If that fails, the engine is still asleep."""
        await self.session.wake()

    async def load_adapter(
        self, name: str, source: "str | os.PathLike[str] | Module", *, replace: bool = False
    ) -> None:
        """Loads a LoRA from a folder, the hub or a `PeftModel`, which is copied. Requests name it as their `adapter`.

        With `replace`, it takes the place of any adapter of that name. Open requests finish on the old one.
        """
        if not isinstance(name, str) or not name:
            raise InvalidConfig(f"An adapter's name must be a string that is not empty, not {name!r}.")
        source = os.fspath(source) if isinstance(source, os.PathLike) else source
        if not (isinstance(source, str) and source) and not hasattr(getattr(source, "module", source), "peft_config"):
            got = repr(source) if isinstance(source, str | None) else f"a {type(source).__name__}"
            raise InvalidConfig(f"An adapter's source must be a hub name, a folder or a PeftModel, not {got}.")
        await self.session.load_adapter(name, source, replace)

    async def unload_adapter(self, name: str) -> None:
        """Unloads an adapter. New requests can't name it, and this returns when those that did have ended."""
        await self.session.unload_adapter(name)

    async def update_weights(self, named_tensors: "Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]") -> None:
        """Replaces weights. Requests that have begun finish on the old ones. If this raises, nothing has changed."""
        await self.session.update_weights(named_tensors)

    async def aclose(self) -> None:
        """Fails what is pending with `EngineClosed`, and gives back all memory and threads."""
        await self.session.close()

    async def __aenter__(self: _Self) -> _Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[SamplingOptions[Parsed]]
    ) -> Completion[Parsed]:
        """Returns the whole reply. Cancelling this frees the request."""
        return (await self.session.complete(generate_task(prompt, params, options)))[0]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[SamplingOptions[Parsed]]
    ) -> TokenStream[Parsed]:
        """Streams the reply, token by token. The request is queued at the first read."""
        return TokenStream(self.session, generate_task(prompt, params, options))

    async def submit(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[SamplingOptions[Parsed]]
    ) -> TokenStream[Parsed]:
        """Like `stream`, but validates and queues now, so that a refusal comes before any response is sent."""
        return await self.stream(prompt, params, **options).accepted()

    def map(
        self,
        prompts: Items | AsyncIterable[Item],
        params: SamplingParams | None = None,
        *,
        template: str | None = None,
        system: str | None = None,
        chat: bool = False,
        id_column: str | None = None,
        ordered: bool = False,
        window: int | None = None,
        on_error: Literal["return", "raise"] = "return",
        progress: bool = False,
        **options: Unpack[SamplingOptions[Parsed]],
    ) -> CompletionStream[Parsed]:
        """Streams a completion for each prompt. At most `window` prompts are read ahead of the results taken."""
        rows = RowPrompts(self.session, prompts, Framing(template, system, chat), id_column)
        feed = Feed(self.session, merge(params, options), rows, ordered=ordered, window=window)
        return CompletionStream(feed, rows.items, on_error, progress)

    async def generate_many(
        self,
        prompts: Items | AsyncIterable[Item],
        params: SamplingParams | None = None,
        **options: Unpack[BulkOptions[Parsed]],
    ) -> list[Completion[Parsed]]:
        """Returns the completions of `map` as a list, in input order."""
        return await _in_input_order(self.map(prompts, params, **options))

    async def sample(
        self, prompt: Prompt, n: int, params: SamplingParams | None = None, **options: Unpack[SamplingOptions[Parsed]]
    ) -> list[Completion[Parsed]]:
        """Returns `n` completions of one prompt, each with its own seed. The prompt is computed once."""
        feed = Feed[Completion[Parsed]](self.session, merge(), TaskMaker(), ordered=False, holds_weights=True)
        return await _in_input_order(CompletionStream(feed, Samples(prompt, n, params, options), on_error="raise"))

    async def score(
        self,
        prompt: Prompt,
        continuations: Iterable[str | Sequence[int]],
        params: SamplingParams | None = None,
        **options: Unpack[SamplingOptions[Any]],
    ) -> list[Score]:
        """Returns each continuation's log-probability after the prompt. The prompt is computed once."""
        return await scores.score(self.session, prompt, continuations, params, options)

    async def classify(
        self,
        prompt: Prompt,
        labels: Iterable[str],
        params: SamplingParams | None = None,
        **options: Unpack[SamplingOptions[Any]],
    ) -> dict[str, float]:
        """Returns each label's probability among the labels, likeliest first. The prompt is computed once."""
        return await scores.classify(self.session, prompt, labels, params, options)

    async def embed(
        self,
        texts: str | Iterable[str] | AsyncIterable[str],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
        tenant: str | None = None,
    ) -> "NDArray[numpy.float32]":
        """Returns a row for each text, or one vector for a string. `truncate` keeps the start of a long text."""
        is_one = isinstance(texts, str)
        params = SamplingParams(truncate=truncate, tenant=tenant, priority=0 if is_one else None)
        rows, _ = await vectors.embed(self.session, [texts] if is_one else texts, dimensions, prompt_name, params)
        return rows.reshape(-1) if is_one else rows

    async def rerank(
        self,
        query: str,
        documents: Iterable[str] | AsyncIterable[str],
        *,
        top_n: int | None = None,
        truncate: bool = False,
        tenant: str | None = None,
    ) -> list[Ranked]:
        """Returns the documents' indices and scores, best first."""
        params = SamplingParams(truncate=truncate, tenant=tenant, priority=0)
        return (await vectors.rerank(self.session, query, documents, top_n, params))[0]

    async def tokenize(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[SamplingOptions[Any]]
    ) -> list[int]:
        """Returns exactly the ids that this prompt would run as, even if they are too many to run."""
        return await self.session.tokenize(generate_task(prompt, params, options))

    async def detokenize(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        if not isinstance(ids, Iterable):
            raise InvalidRequest(f"detokenize() takes a list of token ids, not {type(ids).__name__}.")
        return await self.session.detokenize(list(ids), skip_special_tokens)

    async def run_batch(
        self,
        input: BatchInput,
        output: str | os.PathLike[str],
        params: SamplingParams | None = None,
        **options: Unpack[BatchOptions],
    ) -> BatchSummary:
        """Answers, classifies, scores or embeds a table's rows. If it is interrupted, the same call finishes it."""
        from .batch.run import BatchRun

        return await BatchRun(input, output, params, options).run(self.session)
