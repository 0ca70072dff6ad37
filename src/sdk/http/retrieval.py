"""Embeddings in OpenAI's shape, and reranking in the one that Cohere, Jina and vLLM share."""

import base64
import secrets
from typing import Any

from ...errors import InvalidRequest
from ...params import SamplingParams
from .. import vectors
from ..session import Session
from .completions import IGNORED

MAX_TEXTS = 8192


def _fields(body: dict[str, Any], *known: str) -> tuple[dict[str, Any], SamplingParams]:
    fields = {name: value for name, value in body.items() if value is not None and name not in IGNORED}
    options = {name: fields.pop(name) for name in ("truncate", "priority", "timeout", "adapter") if name in fields}
    if unknown := fields.keys() - set(known):
        raise InvalidRequest(f"Unknown field {min(unknown)[:80]!r}. This route takes {', '.join(known)} and truncate.")
    return fields, SamplingParams(**{"priority": 0, **options})


def _texts(given: Any, name: str) -> list[Any]:
    if not isinstance(given, list) or not 1 <= len(given) <= MAX_TEXTS:
        raise InvalidRequest(f"{name} must be a list of 1 to {MAX_TEXTS:,} texts.")
    return given


async def embeddings(session: Session, body: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """The body, with arrays still in it, and how many numbers it has."""
    fields, params = _fields(body, "input", "dimensions", "encoding_format", "prompt_name")
    given, encoding = fields.get("input"), fields.get("encoding_format", "float")
    if encoding not in ("float", "base64"):
        raise InvalidRequest('encoding_format must be "float" or "base64".')
    is_one = isinstance(given, str) or (isinstance(given, list) and given and type(given[0]) is int)
    texts = _texts([given] if is_one else given, "input")
    rows, tokens = await vectors.embed(session, texts, fields.get("dimensions"), fields.get("prompt_name"), params)
    data = [
        {"object": "embedding", "index": index, "embedding": row.data if encoding == "base64" else row}
        for index, row in enumerate(rows)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": session.model, "data": data, "usage": usage}, rows.size


def plain_vector(vector: Any) -> Any:
    """For the JSON encoder."""
    return base64.b64encode(vector).decode() if isinstance(vector, memoryview) else vector.tolist()


async def rerank(session: Session, body: dict[str, Any]) -> tuple[dict[str, Any], int]:
    fields, params = _fields(body, "query", "documents", "top_n", "return_documents")
    documents = _texts(fields.get("documents"), "documents")
    texts = [each.get("text") if isinstance(each, dict) else each for each in documents]
    ranking, tokens = await vectors.rerank(session, fields.get("query"), texts, fields.get("top_n"), params)
    results: list[dict[str, Any]] = [{"index": each.index, "relevance_score": each.score} for each in ranking]
    for result in results if fields.get("return_documents", True) else ():
        result["document"] = {"text": texts[result["index"]]}
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"id": f"rerank-{secrets.token_hex(12)}", "model": session.model, "results": results, "usage": usage}, tokens
