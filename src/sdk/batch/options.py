"""Checks the keywords of a batch job, and sorts them into how to read rows, what to do with them, and how to run."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import datetime
from pathlib import Path
from typing import Any

from ...engine.prompts.structured_output import json_schema
from ...engine.prompts.tools import read_tools
from ...errors import InvalidRequest
from ...params import EMBEDDING_OPTIONS, SamplingParams, constraints_in, merge, refuse_python_only
from ...validation import given_options
from ..bulk import check_sample_count
from ..framing import Framing
from ..scores import label_names
from .job import RowTask
from .rows import Input
from .source import Source

_EMBEDDING_KEYWORDS = ("dimensions", "prompt_name")
_MAX_SHARDS = 2**20


@dataclass(frozen=True)
class RunOptions:
    """The options of one run. They are no part of the job's identity, so the next run may have others."""

    limit: int | None = None
    max_errors: int | None = None
    retry_errors: bool = False
    retry_cut_off: bool = False
    progress: bool = False

    def __post_init__(self) -> None:
        for name, value in (("limit", self.limit), ("max_errors", self.max_errors)):
            if value is not None and (type(value) is not int or value < 0):
                raise InvalidRequest(f"{name} must be a whole number from 0 up, not {value!r}.")


def read_options(
    path: Path, params: SamplingParams | Mapping[str, Any] | None, given: Mapping[str, Any]
) -> tuple[Source, RowTask, RunOptions]:
    """`given` holds `BatchOptions`."""
    options = dict(given)
    source = _take_source(path, options)
    run = RunOptions(**{each.name: options.pop(each.name) for each in fields(RunOptions) if each.name in options})
    task = _take_task(params, options, source)
    if run.retry_cut_off and not task.generates:
        raise InvalidRequest("retry_cut_off is for a job that generates.")
    return source, task, run


def _take_source(path: Path, options: dict[str, Any]) -> Source:
    take = options.pop
    framing = Framing(take("template", None), take("system", None), take("chat", False), take("image_column", None))
    keep = take("keep_columns", False)
    keep = keep if isinstance(keep, bool) else list(keep.split(",") if isinstance(keep, str) else keep or ())
    names = {name: take(name, None) for name in ("format", "column", "id_column", "encoding", "sheet", "score_column")}
    for name, value in names.items():
        if not isinstance(value, str | None):
            raise InvalidRequest(f"{name} must be a string, not {type(value).__name__}.")
    folder = take("image_folder", None)
    return Source(path, framing=framing, keep_columns=keep, image_folder=folder and Path(folder).absolute(), **names)


def _take_task(params: SamplingParams | Mapping[str, Any] | None, options: dict[str, Any], source: Source) -> RowTask:
    take = options.pop
    embeds, embedding = take("embed", False), {name: take(name, None) for name in _EMBEDDING_KEYWORDS}
    labels, n, token_ids = take("labels", None), take("n", None), bool(take("token_ids", False))
    shard, date = _shard(take("shard", None)), _date(take("date", None))
    if n is not None:
        check_sample_count(n)
    labels = None if labels is None else tuple(label_names(labels))
    if labels and len(labels) < 2:
        raise InvalidRequest(f"labels has only {labels[0]!r:.80}. Give two or more, each as an argument of its own.")
    asked = {"embed": embeds, "labels": labels, "score_column": source.score_column, "n": n}
    if len(named := [name for name, value in asked.items() if value]) > 1:
        raise InvalidRequest(f"{named[0]} and {named[1]} can't be combined. Give only one.")
    if token_ids and (embeds or labels):
        raise InvalidRequest(f"token_ids can't be combined with {named[0]}, which writes no tokens.")
    if not embeds and any(value is not None for value in embedding.values()):
        raise InvalidRequest("dimensions and prompt_name are for embedding. Add embed=True (--embed).")
    if embeds and source.framing.makes_chats:
        raise InvalidRequest("Embedding takes plain text, so it can't be combined with chat, system or image_column.")
    task = RowTask(
        merge(params, options),
        embedding if embeds else None,
        labels,
        bool(source.score_column),
        n,
        token_ids,
        shard,
        date,
    )
    _check_params(task)
    return task


def _shard(given: Any) -> tuple[int, int] | None:
    if given is None:
        return None
    is_pair = isinstance(given, tuple | list) and [type(each) for each in given] == [int, int]
    if not is_pair or not 0 <= given[0] < given[1] <= _MAX_SHARDS:
        raise InvalidRequest(
            f"shard must be a number from 0 and a count above it, such as (0, 8) to (7, 8), not {given!r}. The count "
            f"is at most {_MAX_SHARDS:,}."
        )
    return given[0], given[1]


def _date(given: Any) -> str | None:
    if given is None:
        return None
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(str(given)).isoformat(timespec="seconds")
    raise InvalidRequest(f'date must be a date, such as "2026-01-31", not {given!r}.')


def _check_params(task: RowTask) -> None:
    refuse_python_only(given_options(task.params), "a batch job")
    if task.embedding is not None and given_options(task.params).keys() - EMBEDDING_OPTIONS:
        raise InvalidRequest("Embedding takes plain text, and of the sampling options only truncate and adapter.")
    if not task.generates and (constraints := constraints_in(task.params)):
        raise InvalidRequest(f"{constraints[0]} constrains generated text, and labels and score_column generate none.")


def check_schemas(params: SamplingParams) -> None:
    """Raises InvalidRequest for a malformed schema or tool, which a job format's formulas don't check for."""
    if params.schema is not None:
        json_schema(params.schema)
    read_tools(params)


def suited_to(task: RowTask, rows: Input) -> RowTask:
    """Returns the task for this input. An OpenAI Batch file says itself whether it is to be embedded."""
    if not (url := rows.openai_url):
        return task
    if rows.source.image_columns:
        raise InvalidRequest(f"{rows.name} is an OpenAI Batch file, whose images go in its messages.")
    if task.n or task.labels or task.scores or task.token_ids:
        raise InvalidRequest(
            f"{rows.name} is an OpenAI Batch file, whose output has no place for n, labels, score_column or token_ids."
        )
    if url.endswith("/embeddings"):
        _check_params(task := task._replace(embedding=task.embedding or dict.fromkeys(_EMBEDDING_KEYWORDS)))
    elif task.embedding:
        raise InvalidRequest(f"{rows.name} asks for {url[:80]}, so it can't be embedded.")
    return task
