"""What a job writes for each row."""

from collections.abc import Container, Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from ...params import SamplingParams
from ...results import Completion
from ..http.errors import error_body

if TYPE_CHECKING:
    from ...engine.runtime.loading import Loaded

EXTRAS = ("reasoning", "tool_calls", "parsed", "parse_error", "logprobs", "prompt_logprobs", "top_logprobs")


class Columns(NamedTuple):
    """What decides an output's columns."""

    params: SamplingParams
    vector_width: int | None


def output_names(kept: Iterable[str], taken: Container[str]) -> list[str]:
    """For the input's columns."""
    names: list[str] = []
    for name in kept:
        while name in taken or name in EXTRAS or name in names:
            name = f"input_{name}"
        names.append(name)
    return names


def vector_row(result: Completion, vector: list[float] | None) -> dict[str, Any]:
    usage = result.usage.to_dict()
    return {"index": result.index, "id": None, "embedding": vector, "usage": usage, "error": _error_text(result)}


def _error_text(result: Completion) -> str | None:
    return f"{result.metadata.place}: {result.error}" if result.error else None


def plain_row(result: Completion) -> dict[str, Any]:
    plain = msgspec.structs.replace(result, id=None, metadata=None, params=None).to_dict()
    usual = {name: plain[name] for name in ("index", "id", "text", "finish_reason", "usage")}
    return (
        usual | {"error": _error_text(result)} | {name: plain[name] for name in EXTRAS if plain[name] not in (None, [])}
    )


def openai_row(result: Completion, loaded: "Loaded", now: datetime) -> dict[str, Any]:
    row = {
        "index": result.index,
        "id": f"batch_req_{result.index}",
        "custom_id": result.id,
        "response": None,
        "error": None,
    }
    if result.error:
        return row | {"error": {"code": error_body(result.error)[1]["error"]["code"], "message": _error_text(result)}}
    call = result.metadata.call
    call.answer_as(loaded.plan.model, loaded.preparer.encoder.tokenizer, str(result.index), int(now.timestamp()))
    return row | {
        "response": {"status_code": 200, "request_id": f"req_{result.index}", "body": call.response([result])}
    }
