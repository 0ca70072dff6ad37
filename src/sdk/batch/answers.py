"""Turns each result of a batch job into an output row."""

from collections.abc import Container, Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from ...engine.requests.tasks import Pooled
from ...params import SamplingParams
from ...results import Completion
from ..protocols.generation import ReplyContext
from ..protocols.openai.errors import error_response
from .rows import Row

if TYPE_CHECKING:
    from ...models.tokenizers.tokenizer import Tokenizer

EXTRAS = ("reasoning", "tool_calls", "parsed", "parse_error", "logprobs", "prompt_logprobs", "top_logprobs")


class Columns(NamedTuple):
    """These settings decide which columns an output has."""

    params: SamplingParams
    vector_width: int | None


def output_names(kept: Iterable[str], taken: Container[str]) -> list[str]:
    """Names the input columns that are kept. A name that clashes with another column gets the prefix `input_`."""
    names: list[str] = []
    for name in kept:
        while name in taken or name in EXTRAS or name in names:
            name = f"input_{name}"
        names.append(name)
    return names


def vector_row(row: Row, result: Pooled, vector: list[float]) -> dict[str, Any]:
    embedding, error = None if result.error else vector, _error_text(row, result.error)
    return {"index": row.index, "id": None, "embedding": embedding, "usage": result.usage.to_dict(), "error": error}


def _error_text(row: Row, error: Exception | None) -> str | None:
    return f"{row.place}: {error}" if error else None


def plain_row(result: Completion) -> dict[str, Any]:
    plain = msgspec.structs.replace(result, id=None, metadata=None, params=None).to_dict()
    usual = {name: plain[name] for name in ("index", "id", "text", "finish_reason", "usage")}
    return (
        usual
        | {"error": _error_text(result.metadata, result.error)}
        | {name: plain[name] for name in EXTRAS if plain[name] not in (None, [])}
    )


def openai_row(result: Completion, model: str, tokenizer: "Tokenizer", now: datetime) -> dict[str, Any]:
    row = {
        "index": result.index,
        "id": f"batch_req_{result.index}",
        "custom_id": result.id,
        "response": None,
        "error": None,
    }
    if result.error:
        code = error_response(result.error).body["error"]["code"]
        return row | {"error": {"code": code, "message": _error_text(result.metadata, result.error)}}
    context = ReplyContext(model=model, tokenizer=tokenizer, id=str(result.index), created=int(now.timestamp()))
    body = result.metadata.generation.make_writer(context).whole([result])
    return row | {"response": {"status_code": 200, "request_id": f"req_{result.index}", "body": body}}
