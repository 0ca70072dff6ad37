"""Answers one of Ray Data's batches as a batch job would answer its rows, and adds the answers as columns."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import anyio.to_thread
import numpy
import pyarrow

from ...errors import InvalidRequest
from ...params import Request, SamplingParams, derive_seed
from ..bulk import ResultStream
from ..feed import Feed
from ..fields import as_plain
from ..framing import without_padding
from ..session import Session
from .answering import Answering, Conditions, answering_for, check_engine
from .arrow_answers import answer_types, converted_answer
from .arrow_types import storage_of
from .columns import Names, output_names
from .formats.format_5 import fingerprint
from .object_input import ObjectInput
from .options import check_schemas, read_options

_FILE_OPTIONS = ("format", "encoding", "sheet", "shard", "limit", "max_errors", "retry_errors", "retry_cut_off")
_RENAMED = {"text": "generated_text", "reasoning": "generated_reasoning"}  # datasets often have these columns
_COUNTS = ("prompt_tokens", "completion_tokens")
_EMPTY_IF_NULL = ("error", "parse_error", "reasoning")  # so that Ray infers one type for every batch


class RayRows:
    def __init__(self, params: SamplingParams | Mapping[str, Any] | None, options: dict[str, Any]) -> None:
        if name := next((name for name in _FILE_OPTIONS if name in options), None):
            raise InvalidRequest(f"{name} is for run_batch. Ray Data reads, divides and retries the rows itself.")
        if options.get("column") == "prompt":  # that column holds finished prompts, whose control tokens are tokens
            options = options | {"column": None}
        source, self._task, _ = read_options(Path(), params, {"keep_columns": True} | options)
        self._source, self._keep = replace(source, keep_columns=False), source.keep_columns
        check_schemas(self._task.params)
        self._now = datetime.fromisoformat(self._task.date) if self._task.date else datetime.now()
        self._types = answer_types(self._task, any_extra=False)

    async def answer(self, session: Session, batch: Any) -> Any:
        pooler = await check_engine(session, self._source, self._task)
        answering = answering_for(self._task, Conditions(None, self._now, None), pooler)
        requests = await anyio.to_thread.run_sync(lambda: list(self._requests(session, batch, answering)))
        answers: list[dict[str, Any]] = []
        async with ResultStream(Feed(session, answering.params, answering, ordered=True), requests) as results:
            while ended := await results.ended_tickets():
                answers += filter(None, map(answering.answer, ended))
        return await anyio.to_thread.run_sync(self._joined, batch, answers)

    def _requests(self, session: Session, batch: Any, answering: Answering) -> Iterator[Request]:
        columns = {name: batch[name] for name in _names(batch)}
        has_prompt = not self._source.is_data and "prompt" in columns
        rows = ObjectInput(
            self._source, {name: each for name, each in columns.items() if not (has_prompt and name == "messages")}
        )
        seeds = self._seeds(rows, columns)
        for row in rows.requests(bytearray(rows.count), session.tokenizer):
            row.place = ""  # a row's place in its batch says nothing of where it is in the dataset
            if self._task.params.seed is not None:
                row.params = SamplingParams(seed=next(seeds))
            yield from answering.requests(row, range(self._task.n or 1))

    def _seeds(self, rows: ObjectInput, columns: dict[str, Any]) -> Iterator[int]:
        """Ray does not tell a row's place in the dataset, so its seed comes from its id, or else from its content."""
        seed = self._task.params.seed or 0
        for index, entry in enumerate(rows.entries()):
            if self._source.id_column and (key := _whole(entry.content.get(rows.id_name))) is not None:
                yield derive_seed(seed, key)
                continue
            others = ((name, getattr(each, "iloc", each)[index]) for name, each in columns.items())
            plain = ((name, as_plain(cell)) for name, cell in others if not getattr(cell, "ndim", 0))
            cells = {name: cell for name, cell in plain if isinstance(cell, str | int | float | bytes) and cell == cell}
            content = sorted((str(name), _whole(cell)) for name, cell in without_padding(cells | entry.content).items())
            digest = hashlib.sha256(json.dumps([seed, content], default=fingerprint, skipkeys=True).encode()).digest()
            yield derive_seed(int.from_bytes(digest, "little"), 0)

    def _columns(self, answers: list[dict[str, Any]]) -> dict[str, Any]:
        """Returns the columns to add, as Arrow arrays."""
        rows = [converted_answer(answer, self._types) for answer in answers]
        added: dict[str, Any] = {}
        for name, kind in self._types.items():
            values = [row[name] or "" if name in _EMPTY_IF_NULL else row.get(name) for row in rows]
            array = pyarrow.array(values, storage_of(kind))
            if name == "usage":
                added |= {count: array.field(count) for count in _COUNTS}
            else:
                added[_RENAMED.get(name, name)] = array
        return added

    def _joined(self, batch: Any, answers: list[dict[str, Any]]) -> Any:
        names, added = _names(batch), self._columns(answers)
        if self._keep is not True:
            wanted = [*self._source.id_columns, *(self._keep or ())]
            if missing := Names(names).first_missing(wanted):
                raise InvalidRequest(f"The data has no column {missing!r} to keep. It has {str(names)[:300]}.")
            names = list(filter(Names(wanted).has, names))
        renamed = output_names(names, added)
        taken = numpy.array([answer["index"] for answer in answers], numpy.int64)
        if isinstance(batch, pyarrow.Table):
            copied = {renamed[name]: batch[name].take(taken) if self._task.n else batch[name] for name in names}
            return pyarrow.table(copied | added)
        lists = {name: array.to_pylist() for name, array in added.items()}
        if hasattr(batch, "iloc"):
            frame = batch[names].iloc[taken].reset_index(drop=True) if self._task.n else batch[names]
            return frame.rename(columns=renamed).assign(**lists)
        return {renamed[name]: _take(batch[name], taken) if self._task.n else batch[name] for name in names} | lists


def _names(batch: Any) -> list[str]:
    return list(getattr(batch, "column_names", batch))


def _take(column: Any, indices: Any) -> Any:
    return column[indices] if isinstance(column, numpy.ndarray) else [column[index] for index in indices]


def _whole(cell: Any) -> Any:
    """A column of whole numbers arrives as floats in a batch that has a null in it."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell
