"""The blocking engine runs `AsyncEngine`'s coroutines with waits that block, so it needs no event loop."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from typing_extensions import Unpack

from ..config import EngineConfig
from ..engine.runtime.service import EngineState
from ..errors import InvalidRequest
from ..keywords import BatchOptions, BulkOptions, EngineOptions, Parsed, SamplingOptions
from ..memory_plan import MemoryPlan
from ..params import Prompt, SamplingParams
from ..results import BatchSummary, Completion, Ranked, Score, Stats, Token
from .engine import AsyncEngine
from .stream import Item, Stream, TokenStream
from .tables import BatchInput, Items
from .waiting import run_blocking

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray
    from torch import Tensor
    from torch.nn import Module

_Self = TypeVar("_Self", bound="Engine")


class BlockingStream(Generic[Item, Parsed]):
    """A stream as an iterator and a context manager. Leaving it in any way aborts its requests."""

    def __init__(self, stream: Stream[Item]) -> None:
        self._stream = stream

    @property
    def completion(self) -> Completion[Parsed] | None:
        """A stream of tokens has its whole result here, once it has ended."""
        return self._stream.completion if isinstance(self._stream, TokenStream) else None

    def __next__(self) -> Item:
        try:
            return run_blocking(self._stream.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None
        except KeyboardInterrupt as error:  # an item may have been taken, and later reads must not just skip it
            self._stream.read_failed(error)
            raise

    def __iter__(self) -> Iterator[Item]:
        try:
            yield from iter(self.__next__, object())
        finally:
            self._stream.abandon()

    def partials(self) -> "BlockingStream[Any, Parsed]":
        """A stream of tokens under a `schema` yields the growing value instead."""
        if not isinstance(self._stream, TokenStream):
            raise InvalidRequest("partials() is for the stream of one request, from stream() or submit().")
        return BlockingStream(self._stream.partials())

    def close(self) -> None:
        run_blocking(self._stream.aclose())

    def __enter__(self) -> "BlockingStream[Item, Parsed]":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        run_blocking(self._stream.__aexit__(kind))


class _NeverYields(AsyncEngine):
    _blocking = True


class Engine:
    """`AsyncEngine` for scripts, threads and notebooks. Its methods and options are the same."""

    def __init__(
        self, model: str | os.PathLike[str], config: EngineConfig | None = None, **options: Unpack[EngineOptions]
    ) -> None:
        self._engine = _NeverYields(model, config, **options)
        self.session = self._engine.session  # internal: not part of the API
        self.model = self._engine.model
        self.config = self._engine.config

    def __repr__(self) -> str:
        return f"<Engine {self.model!r}, {self.state}>"

    @property
    def state(self) -> EngineState:
        return self._engine.state

    @property
    def plan(self) -> MemoryPlan:
        return self._engine.plan

    def stats(self) -> Stats:
        return self._engine.stats()

    def start(self) -> None:
        run_blocking(self._engine.start())

    def drain(self, timeout: float | None = None) -> bool:
        return run_blocking(self._engine.drain(timeout))

    def clear_cache(self) -> None:
        run_blocking(self._engine.clear_cache())

    def sleep(self) -> None:
        run_blocking(self._engine.sleep())

    def wake(self) -> None:
        run_blocking(self._engine.wake())

    def load_adapter(self, name: str, source: "str | os.PathLike[str] | Module", *, replace: bool = False) -> None:
        run_blocking(self._engine.load_adapter(name, source, replace=replace))

    def unload_adapter(self, name: str) -> None:
        run_blocking(self._engine.unload_adapter(name))

    def update_weights(self, named_tensors: "Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]") -> None:
        run_blocking(self._engine.update_weights(named_tensors))

    def close(self) -> None:
        run_blocking(self._engine.aclose())

    def __enter__(self: _Self) -> _Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[SamplingOptions[Parsed]]
    ) -> Completion[Parsed]:
        return run_blocking(self._engine.generate(prompt, params, **options))

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[SamplingOptions[Parsed]]
    ) -> BlockingStream[Token, Parsed]:
        return BlockingStream(self._engine.stream(prompt, params, **options))

    def submit(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[SamplingOptions[Parsed]]
    ) -> BlockingStream[Token, Parsed]:
        return BlockingStream(run_blocking(self._engine.submit(prompt, params, **options)))

    def map(
        self, prompts: Items, params: SamplingParams | None = None, **options: Unpack[BulkOptions[Parsed]]
    ) -> BlockingStream[Completion[Parsed]]:
        return BlockingStream(self._engine.map(prompts, params, **options))

    def generate_many(
        self, prompts: Items, params: SamplingParams | None = None, **options: Unpack[BulkOptions[Parsed]]
    ) -> list[Completion[Parsed]]:
        return run_blocking(self._engine.generate_many(prompts, params, **options))

    def sample(
        self, prompt: Prompt, n: int, params: SamplingParams | None = None, **options: Unpack[SamplingOptions[Parsed]]
    ) -> list[Completion[Parsed]]:
        return run_blocking(self._engine.sample(prompt, n, params, **options))

    def score(
        self,
        prompt: Prompt,
        continuations: Iterable[str | Sequence[int]],
        params: SamplingParams | None = None,
        **options: Unpack[SamplingOptions[Any]],
    ) -> list[Score]:
        return run_blocking(self._engine.score(prompt, continuations, params, **options))

    def classify(
        self,
        prompt: Prompt,
        labels: Iterable[str],
        params: SamplingParams | None = None,
        **options: Unpack[SamplingOptions[Any]],
    ) -> dict[str, float]:
        return run_blocking(self._engine.classify(prompt, labels, params, **options))

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
        tenant: str | None = None,
    ) -> "NDArray[numpy.float32]":
        return run_blocking(
            self._engine.embed(texts, dimensions=dimensions, prompt_name=prompt_name, truncate=truncate, tenant=tenant)
        )

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        truncate: bool = False,
        tenant: str | None = None,
    ) -> list[Ranked]:
        return run_blocking(self._engine.rerank(query, documents, top_n=top_n, truncate=truncate, tenant=tenant))

    def tokenize(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[SamplingOptions[Any]]
    ) -> list[int]:
        return run_blocking(self._engine.tokenize(prompt, params, **options))

    def detokenize(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        return run_blocking(self._engine.detokenize(ids, skip_special_tokens=skip_special_tokens))

    def run_batch(
        self,
        input: BatchInput,
        output: str | os.PathLike[str],
        params: SamplingParams | None = None,
        **options: Unpack[BatchOptions],
    ) -> BatchSummary:
        return run_blocking(self._engine.run_batch(input, output, params, **options))
