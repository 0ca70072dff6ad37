"""Turns each result of a batch job into an output row."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from ...engine.requests.tasks import Pooled
from ...params import SamplingParams
from ...results import Completion
from .columns import output_names
from .rows import Row

EXTRAS = (
    "reasoning", "tool_calls", "parsed", "parse_error", "logprobs", "prompt_logprobs", "top_logprobs",
    "prompt_top_logprobs",
)  # fmt: skip


class Columns(NamedTuple):
    """These settings decide which columns an output has."""

    params: SamplingParams
    vector_width: int | None


def kept_as(kept: Iterable[str], answer: Iterable[str]) -> dict[str, str]:
    """Returns the name in the output of each kept column. It is the same in every row, whichever extras a row has."""
    return output_names(kept, {*answer, *EXTRAS})


def vector_row(row: Row, result: Pooled, vector: list[float]) -> dict[str, Any]:
    embedding, error = None if result.error else vector, _error_text(row, result.error)
    return {"index": row.index, "id": None, "embedding": embedding, "usage": result.usage.to_dict(), "error": error}


def _error_text(row: Row, error: Exception | None) -> str | None:
    return f"{row.place}: {error}" if error else None


def plain_row(row: Row, result: Completion) -> dict[str, Any]:
    plain = msgspec.structs.replace(result, id=None, metadata=None, params=None).to_dict()
    usual = {name: plain[name] for name in ("index", "id", "text", "finish_reason", "usage")}
    extras = {name: plain[name] for name in EXTRAS if plain[name] not in (None, [])}
    return usual | {"error": _error_text(row, result.error)} | extras
