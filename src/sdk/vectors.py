"""`embed` and `rerank`: bulk calls whose results are numbers."""

import math
from array import array
from collections.abc import AsyncIterable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ..engine.prompts.intake import check_length
from ..engine.requests.tasks import Pooled, PoolTask, Query, Task
from ..errors import InvalidRequest
from ..params import Request, SamplingParams
from ..portable_math import exp
from ..results import Ranked
from .bulk import ResultStream
from .feed import Feed, TaskMaker
from .session import Session

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

Texts = Iterable[Any] | AsyncIterable[Any]


class Pooler(TaskMaker[Pooled]):
    """Makes the tasks of one `embed` call, or with a `query`, of one `rerank` call."""

    def __init__(self, width: int, prefix: str = "", query: str | None = None, unit_width: int = 0) -> None:
        self.width = width
        self._prefix = prefix
        self._query = None if query is None else Query(query)
        self._unit_width = unit_width  # a vector is scaled so that this many of its values have length 1

    @classmethod
    async def to_embed(cls, session: Session, dimensions: int | None, prompt_name: str | None) -> "Pooler":
        settings = await session.pooling_settings("embed", prompt_name)
        _check_count("dimensions", dimensions, settings.width)
        width = dimensions or min(settings.dimensions or settings.width, settings.width)
        return cls(width, settings.prefix, unit_width=(dimensions or settings.width) if settings.normalizes else 0)

    def task(self, request: Request, params: SamplingParams, index: int) -> Task[Pooled]:
        return PoolTask(
            prompt=request.prompt,
            params=params,
            index=index,
            id=request.id,
            metadata=request.metadata,
            prefix=self._prefix,
            query=self._query,
        )

    def prompt(self, task: Task[Pooled]) -> Any:
        text = task.prompt
        if not isinstance(text, str) and not (isinstance(text, list) and text and type(text[0]) is int):
            raise InvalidRequest(f"Text {task.index:,} must be a string, not {type(text).__name__}.")
        return text

    def vector_of(self, result: Pooled) -> "NDArray[numpy.float32]":
        """A reranker with two outputs gives the logits of yes and no, and its score is their difference."""
        vector = result.vector
        if self._query is not None:
            return vector[:1] - vector[1:] if len(vector) == 2 else vector
        unit = vector[: self._unit_width]
        return vector[: self.width] / (max(math.sqrt((unit * unit).sum()), 1e-12) if self._unit_width else 1.0)

    async def run(self, session: Session, texts: Texts, params: SamplingParams) -> "tuple[array[float], int]":
        """Returns the vectors end to end, and how many tokens were read."""
        values, tokens = array("f"), 0
        results = ResultStream(Feed(session, params, self, ordered=True, holds_weights=True), texts, on_error="raise")
        try:
            async for result in results:
                values.frombytes(self.vector_of(result).tobytes())
                tokens += result.usage.prompt_tokens
        finally:
            results.abandon()
        return values, tokens


def _check_texts(texts: Any, name: str) -> None:
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable | AsyncIterable):
        raise InvalidRequest(f"{name} must be an iterable of strings, not {type(texts).__name__}.")


def _check_count(name: str, value: Any, most: float = math.inf) -> None:
    if value is not None and (type(value) is not int or not 1 <= value <= most):
        limit = "up" if most == math.inf else f"to {most:,}"
        raise InvalidRequest(f"{name} must be a whole number from 1 {limit}, not {value!r}.")


async def embed(
    session: Session, texts: Texts, dimensions: int | None, prompt_name: str | None, params: SamplingParams
) -> "tuple[NDArray[numpy.float32], int]":
    """Returns the vectors, and how many tokens were read."""
    import numpy

    _check_texts(texts, "texts")
    pooler = await Pooler.to_embed(session, dimensions, prompt_name)
    values, tokens = await pooler.run(session, texts, params)
    return numpy.frombuffer(values, numpy.float32).reshape(-1, pooler.width), tokens


async def rerank(
    session: Session, query: object, documents: Texts, top_n: int | None, params: SamplingParams
) -> tuple[list[Ranked], int]:
    if not isinstance(query, str):
        raise InvalidRequest(f"The query must be a string, not {type(query).__name__}.")
    check_length(len(query))
    _check_texts(documents, "documents")
    _check_count("top_n", top_n)
    settings = await session.pooling_settings("rerank", None)
    logits, tokens = await Pooler(1, settings.prefix, query).run(session, documents, params)
    best = sorted(range(len(logits)), key=logits.__getitem__, reverse=True)[:top_n]
    score = _sigmoid if settings.sigmoid else float
    return [Ranked(index=index, score=score(logits[index])) for index in best], tokens


def _sigmoid(logit: float) -> float:
    return 1 / (1 + exp(min(-logit, 700)))
