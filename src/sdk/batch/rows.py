"""Reads a job's input as requests. A row that can't be read is still a row, with its problem."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from ...engine.prompts.intake import map_strings
from ...errors import InvalidRequest
from ...params import Request, SamplingParams
from ..openai_format import Call
from .text_file import Record, TextFile

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv", ".txt": "lines"}
_HEADER_WITHIN = 32  # records


@dataclass(frozen=True)
class Source:
    """The input file, and how to read it."""

    path: Path
    format: str | None
    column: str | None
    chat: bool
    keep_columns: bool | list[str]

    @classmethod
    def of(
        cls,
        path: str | os.PathLike[str],
        format: str | None,
        column: str | None,
        chat: bool,
        keep: bool | Sequence[str],
    ) -> "Source":
        if format not in (None, "jsonl", "csv", "lines"):
            raise InvalidRequest(f'format must be "jsonl", "csv" or "lines", not {format!r}.')
        if isinstance(keep, str):
            keep = keep.split(",")
        return cls(Path(path), format, column, chat, keep if isinstance(keep, bool) else list(keep or ()))


@dataclass
class Row:
    index: int
    line: int
    id: Any = None
    prompt: Any = ""
    params: SamplingParams | None = None
    columns: dict[str, Any] = field(default_factory=dict)  # those to keep
    call: Call | None = None  # of a row in OpenAI's format
    problem: str | None = None

    def request(self) -> Request:
        return Request(self.prompt, self.params, self.id, self)


def _key(name: str) -> str:
    return name.strip().casefold()


def _object(text: str) -> dict[str, Any]:
    try:
        content = json.loads(text, strict=False, parse_constant=lambda name: None)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"not valid JSON ({getattr(error, 'msg', error)})") from None
    if not isinstance(content, dict):
        raise InvalidRequest("not a JSON object")
    return content


class Input:
    """Opening it reads it through, to count its rows and take its hash."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.file = TextFile(source.path)
        self._column = _key(source.column or "prompt")
        start = list(islice((line.text.strip() for line in self.file.lines() if line.text.strip()), _HEADER_WITHIN))
        looks_like = "csv" if source.column else "lines"
        if start and start[0].startswith('{"'):
            looks_like = "jsonl"
        suffix = _FORMATS.get(source.path.suffix.lower())
        self.format = source.format or (suffix if suffix and suffix != "lines" else looks_like)
        if self.format == "jsonl" and start and (start[0] in ("[", "{") or (len(start) == 1 and start[0][:2] == "[{")):
            raise InvalidRequest(f"{source.path} is one JSON document. Save it as JSON Lines, with an object a line.")
        self.openai = self.format == "jsonl" and any('"custom_id"' in text and '"body"' in text for text in start)
        self._delimiter, self._header = self._find_header() if self.format == "csv" and start else (",", Record(0, []))
        self.count = sum(1 for _ in self._records())

    def _find_header(self) -> tuple[str, Record]:
        starts = [(each, record) for each in ",;\t|" for record in islice(self.file.records(each), _HEADER_WITHIN)]
        found = [(each, record) for each, record in starts if self._column in map(_key, record.fields)]
        shapes = Counter((each, len(record.fields)) for each, record in starts if len(record.fields) > 1)
        # A title has fewer fields than the header, and the header as many as the rows.
        delimiter, header = max(found or starts, key=lambda entry: shapes[entry[0], len(entry[1].fields)])
        wanted = [self._column, *(self.source.keep_columns if isinstance(self.source.keep_columns, list) else ())]
        if missing := [name for name in wanted if _key(name) not in map(_key, header.fields)]:
            raise InvalidRequest(
                f"{self.source.path} has no column {missing[0]!r}. Its header seems to be {str(header.fields)[:300]}. "
                "Name the one that holds the prompts with --column."
            )
        if len(header.fields) == 1:
            return "\n", header  # so that a comma is part of the prompt
        spaced = all(name.startswith(" ") for name in header.fields[1:])
        return f"{delimiter} " if spaced else delimiter, header

    def _records(self) -> Iterator[Record]:
        if self.format == "csv":
            records = (each for each in self.file.records(self._delimiter) if each.number > self._header.number)
        else:
            records = (
                Record(line.number, [line.text], line.problem) for line in self.file.lines(self.format == "lines")
            )
        return (record for record in records if record.problem or any(text.strip() for text in record.fields))

    def rows(self, done: bytearray) -> Iterator[Row]:
        for index, record in enumerate(self._records()):
            if index >= self.count:
                raise InvalidRequest(f"{self.source.path} has grown while the job ran. Restore it, and run again.")
            if not done[index]:
                row = Row(index, record.number, problem=record.problem)
                try:
                    if not row.problem:
                        self._fill(row, record.fields)
                except InvalidRequest as error:
                    row.problem = str(error)
                yield row

    def _fill(self, row: Row, fields: list[str]) -> None:
        columns: dict[str, Any] = {self._column: fields[0]}
        if self.format == "jsonl":
            columns = map_strings(_object(fields[0]), str)
        elif self.format == "csv":
            header = self._header.fields
            columns = {name.strip(): text for name, text in zip(header, fields + [""] * len(header)) if name.strip()}
            if any(text.strip() for text in fields[len(header) :]):
                raise InvalidRequest(f"has {len(fields)} fields, and the header has {len(header)}")
        named, keep = {_key(name): value for name, value in columns.items()}, self.source.keep_columns
        row.id = named.get("custom_id" if self.openai else "id")
        if keep:
            kept = {*named} - {"id"} if keep is True else set(map(_key, keep))
            row.columns = {name: value for name, value in columns.items() if _key(name) in kept}

        if self.openai:
            row.call = Call(str(named.get("url", "/v1/chat/completions")), named.get("body"))
            if len(row.call.prompts) * row.call.n > 1:
                raise InvalidRequest("asks for several completions. Give each a row of its own")
            row.prompt = row.call.prompts[0]
            row.params = row.call.params
            return
        row.prompt = named.get(self._column)
        if self.format == "jsonl":
            row.prompt = named.get("messages") if row.prompt is None else row.prompt
            options = {name: value for name, value in named.items() if name in SamplingParams.model_fields}
            row.params = SamplingParams(**{name: value for name, value in options.items() if value is not None})
        if row.prompt is None or row.prompt == "":
            raise InvalidRequest(
                f"has no {self._column} or messages" if self.format == "jsonl" else f"has no {self._column}"
            )
        if self.source.chat and isinstance(row.prompt, str):
            row.prompt = [{"role": "user", "content": row.prompt}]
