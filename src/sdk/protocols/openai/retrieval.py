"""This module translates embeddings in OpenAI's format, and reranking in the one that Cohere, Jina and vLLM share."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, Struct

from ....errors import InvalidRequest
from ....params import SamplingParams
from ....results import Ranked
from ..bodies import Json
from .fields import split_fields

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

MAX_TEXTS = 8192
_OPTIONS = ("truncate", "priority", "timeout", "adapter", "tenant")
_ADVICE = {"encoding_format": 'It must be "float" or "base64".'}
_Count = Annotated[int, Meta(ge=1)]


class EmbeddingBody(Struct):
    input: str | list[str | int | list[int]]
    dimensions: _Count | None = None
    encoding_format: Literal["float", "base64"] = "float"
    prompt_name: str | None = None

    @property
    def texts(self) -> list[Any]:
        """A string or a list of token ids is one text."""
        if isinstance(self.input, str) or (self.input and type(self.input[0]) is int):
            return [self.input]
        return self.input

    def reply(self, model: str, vectors: "NDArray[numpy.float32]", tokens: int) -> Json:
        """The vectors stay arrays, for `encode_vector` to expand one at a time."""
        data = [
            {"object": "embedding", "index": index, "embedding": row.data if self.encoding_format == "base64" else row}
            for index, row in enumerate(vectors)
        ]
        return {"object": "list", "model": model, "data": data, "usage": _usage(tokens)}


class _Document(Struct):
    text: str | list[int]


class RerankBody(Struct):
    query: str
    documents: list[str | list[int] | _Document]
    top_n: _Count | None = None
    return_documents: Any = True

    @property
    def texts(self) -> list[Any]:
        return [each.text if isinstance(each, _Document) else each for each in self.documents]

    def reply(self, model: str, reply_id: str, ranking: list[Ranked], tokens: int) -> Json:
        results: list[Json] = [{"index": each.index, "relevance_score": each.score} for each in ranking]
        if self.return_documents:
            texts = self.texts
            results = [result | {"document": {"text": texts[result["index"]]}} for result in results]
        return {"id": f"rerank-{reply_id}", "model": model, "results": results, "usage": _usage(tokens)}


def read_embeddings(body: Json) -> tuple[EmbeddingBody, SamplingParams]:
    fields, options = split_fields(body, EmbeddingBody, _ADVICE)
    return fields, _checked_params(fields, "input", options)


def read_rerank(body: Json) -> tuple[RerankBody, SamplingParams]:
    fields, options = split_fields(body, RerankBody, _ADVICE)
    return fields, _checked_params(fields, "documents", options)


def _checked_params(fields: EmbeddingBody | RerankBody, texts_field: str, options: Json) -> SamplingParams:
    options.pop("prompt_cache_key", None)  # these replies don't say what was cached
    if unknown := options.keys() - _OPTIONS:
        known = ", ".join(fields.__struct_fields__ + _OPTIONS)
        raise InvalidRequest(f"Unknown field {min(unknown)[:80]!r}. This route takes {known}.")
    if not 1 <= len(fields.texts) <= MAX_TEXTS:
        raise InvalidRequest(f"{texts_field} must be a list of 1 to {MAX_TEXTS:,} texts.")
    return SamplingParams(**{"priority": 0, **options})


def _usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
