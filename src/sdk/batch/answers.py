"""The fields of a batch job's output rows, and what a saved row says of how it ended."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .columns import output_names
from .job import RowTask

EXTRAS = (
    "reasoning", "tool_calls", "parsed", "parse_error", "logprobs", "prompt_logprobs", "top_logprobs",
    "prompt_top_logprobs",
)  # fmt: skip


def answer_fields(task: RowTask) -> list[str]:
    """Returns the fields that hold a row's answer. They are in every row, and EXTRAS only in those that have them."""
    if task.embedding is not None:
        return ["embedding"]
    if task.labels:
        return ["label", "probabilities"]
    if task.scores:
        return ["logprob", "tokens", "is_greedy", *(["token_ids"] if task.token_ids else [])]
    return ["text", "finish_reason", *(["token_ids", "prompt_token_ids"] if task.token_ids else [])]


def usual_fields(task: RowTask) -> list[str]:
    """Returns all the fields that every row has, in order."""
    return ["index", "id", *(["sample"] if task.n else []), *answer_fields(task), "usage", "error"]


def kept_as(kept: Iterable[str], answer: Iterable[str]) -> dict[str, str]:
    """Returns the name in the output of each kept column. It is the same in every row, whichever extras a row has."""
    return output_names(kept, {*answer, *EXTRAS})


class Outcome(NamedTuple):
    error: str | None
    is_cut_off: bool
    is_unparsed: bool
    has_reasoning: bool
    usage: Mapping[str, int]

    @classmethod
    def of(cls, row: Mapping[str, Any], task: RowTask, is_openai: bool) -> "Outcome":
        error, answer, usage = row["error"], row, row.get("usage")
        if is_openai:
            body = (row["response"] or {}).get("body", {})
            error, answer, usage = error and error["message"], body.get("choices", [{}])[0], body.get("usage")
        is_cut_off = task.generates and answer.get("finish_reason") == "length"
        usage = usage if isinstance(usage, dict) else {}
        return cls(error, is_cut_off, bool(row.get("parse_error")), bool(row.get("reasoning")), usage)

    @property
    def length(self) -> int:
        """The tokens of the prompt and the output together."""
        return self.usage.get("prompt_tokens", 0) + self.usage.get("completion_tokens", 0)
