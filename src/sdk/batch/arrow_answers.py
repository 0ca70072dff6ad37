"""Gives a job's answers Arrow types. They follow from the job alone, so every batch of rows has the same."""

from typing import Any

import pyarrow

from ...params import constraints_in
from ...results import Usage
from .answers import answer_fields
from .arrow_types import JSON, convert, parsed_type
from .job import RowTask

_TEXT, _INTEGER, _FLOAT = pyarrow.string(), pyarrow.int64(), pyarrow.float64()
_NUMBER_LISTS = {
    "embedding": pyarrow.list_(pyarrow.float32()),
    **dict.fromkeys(("logprobs", "prompt_logprobs"), pyarrow.list_(_FLOAT)),
    **dict.fromkeys(("token_ids", "prompt_token_ids"), pyarrow.list_(_INTEGER)),
}


def answer_types(task: RowTask, any_extra: bool) -> dict[str, Any]:
    """Returns each answer column's type. With `any_extra`, rows have their own options, so any column may be needed."""
    params, probabilities = task.params, pyarrow.struct(dict.fromkeys(task.labels or (), _FLOAT))
    known = _NUMBER_LISTS | {
        "text": _TEXT, "finish_reason": _TEXT, "label": _TEXT, "probabilities": probabilities, "logprob": _FLOAT,
        "tokens": _INTEGER, "is_greedy": pyarrow.bool_(),
    }  # fmt: skip
    types = ({"sample": _INTEGER} if task.n else {}) | {name: known[name] for name in answer_fields(task)}
    types |= {"usage": pyarrow.struct(dict.fromkeys(Usage.__struct_fields__, _INTEGER)), "error": _TEXT}
    if not task.generates:
        return types
    types["reasoning"] = _TEXT
    if params.schema is not None:
        types |= {"parsed": parsed_type(params.schema), "parse_error": _TEXT}
    elif constraints_in(params) or any_extra:
        types |= {"parsed": _TEXT if constraints_in(params) else JSON, "parse_error": _TEXT}
    extras = {
        "tool_calls": (params.tools, pyarrow.list_(pyarrow.struct({"id": _TEXT, "name": _TEXT, "arguments": JSON}))),
        "logprobs": (params.logprobs or params.top_logprobs, known["logprobs"]),
        "prompt_logprobs": (params.prompt_logprobs, known["prompt_logprobs"]),
        "top_logprobs": (params.top_logprobs, JSON),
        "prompt_top_logprobs": (params.top_logprobs and params.prompt_logprobs, JSON),
    }
    return types | {name: kind for name, (asked, kind) in extras.items() if asked or any_extra}


def converted_answer(row: dict[str, Any], types: dict[str, Any]) -> dict[str, Any]:
    """Returns an output row's values as Arrow takes them. A parsed value that doesn't fit becomes a parse_error."""
    answer = {name: row.get(name) for name in types if name in _NUMBER_LISTS or name == "usage"}
    answer |= {name: convert(row.get(name), kind) for name, kind in types.items() if name not in (*answer, "parsed")}
    try:
        return answer | ({"parsed": convert(row.get("parsed"), types["parsed"])} if "parsed" in types else {})
    except ValueError as error:
        return answer | {"parse_error": f"{error}. The text has it."}
