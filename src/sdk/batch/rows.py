"""Reads a job's input as requests. A row that can't be read is still a row, with its problem."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ...engine.prompts.intake import map_strings
from ...errors import InvalidRequest
from ...params import Request, SamplingParams
from ..http.completions import Call
from .text_file import Record, TextFile

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv", ".txt": "lines"}
_HEADER_WITHIN = 32  # records
# Only these are read from the top level of a row, so that a later option never takes over a column of data.
_ROW_OPTIONS = {
    "max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids",
    "ignore_eos", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "logprobs",
    "prompt_logprobs", "top_logprobs", "priority", "timeout", "truncate", "continue_final_message", "cache_salt",
    "schema", "regex", "choices", "tools", "tool_choice", "template_kwargs",
}  # fmt: skip


@dataclass(frozen=True)
class Source:
    """The input file, and how to read it."""

    path: Path
    format: str | None
    column: str | None
    chat: bool
    keep_columns: bool | list[str]
    encoding: str | None

    @classmethod
    def of(
        cls,
        path: str | os.PathLike[str],
        format: str | None,
        column: str | None,
        chat: bool,
        keep: bool | Sequence[str],
        encoding: str | None,
    ) -> "Source":
        if format not in (None, "jsonl", "csv", "lines"):
            raise InvalidRequest(f'format must be "jsonl", "csv" or "lines", not {format!r}.')
        if isinstance(keep, str):
            keep = keep.split(",")
        return cls(Path(path), format, column, chat, keep if isinstance(keep, bool) else list(keep or ()), encoding)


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


def column_key(name: str) -> str:
    return name.strip().casefold()


def _object(text: str) -> dict[str, Any]:
    try:
        content = json.loads(text, strict=False, parse_constant=lambda name: None)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"not valid JSON ({getattr(error, 'msg', error)})") from None
    if not isinstance(content, dict):
        raise InvalidRequest("not a JSON object")
    return content


class Header(NamedTuple):
    delimiter: str
    record: Record

    @classmethod
    def of(cls, delimiter: str, record: Record) -> "Header":
        if len(record.fields) == 1:
            return cls("\n", record)  # so that a comma is part of the prompt
        spaced = all(name.startswith(" ") for name in record.fields[1:])
        return cls(f"{delimiter} " if spaced else delimiter, record)


def first_records(file: TextFile) -> list[Header]:
    """Each could be the header."""
    return [Header(each, record) for each in ",;\t|" for record in islice(file.records(each), _HEADER_WITHIN)]


class Input:
    """Opening it reads it through, to count its rows and take its hash."""

    def __init__(self, source: Source, encoding: str | None = None) -> None:
        """`encoding` is that which an earlier run of the job used."""
        self.source = source
        self.file = TextFile(source.path)
        if encoding := source.encoding or encoding:
            self.file.use_encoding(encoding)
        self._column = column_key(source.column or "prompt")
        start = list(islice((line.text.strip() for line in self.file.lines() if line.text.strip()), _HEADER_WITHIN))
        looks_like = "csv" if source.column else "lines"
        if start and start[0].startswith('{"'):
            looks_like = "jsonl"
        suffix = _FORMATS.get(source.path.suffix.lower())
        self.format = source.format or (suffix if suffix and suffix != "lines" else looks_like)
        if self.format == "jsonl" and start and (start[0] in ("[", "{") or (len(start) == 1 and start[0][:2] == "[{")):
            raise InvalidRequest(f"{source.path} is one JSON document. Save it as JSON Lines, with an object a line.")
        self.openai = self.format == "jsonl" and any('"custom_id"' in text and '"body"' in text for text in start)
        if self.format != "jsonl" and not encoding:
            self.file.settle_encoding()
        self.header = Header(",", Record(0, []))
        if self.format == "csv" and any(line.text.strip() for line in self.file.lines()):
            self.header = self._find_header()
        above = islice(self.file.lines(), max(0, self.header.record.number - 1))
        self.skipped = sum(1 for line in above if line.problem or line.text.strip(' ,;\t|"'))
        self.count = sum(1 for _ in self.records(self.header))

    def _find_header(self) -> Header:
        """The first row that names the column, read with the delimiter that gives it the most fields."""
        starts = first_records(self.file)
        found = [each for each in starts if self._column in map(column_key, each.record.fields)]
        delimiter, header = min(found or starts, key=lambda each: (each.record.number, -len(each.record.fields)))
        wanted = [self._column, *(self.source.keep_columns if isinstance(self.source.keep_columns, list) else ())]
        if missing := [name for name in wanted if column_key(name) not in map(column_key, header.fields)]:
            raise InvalidRequest(
                f"{self.source.path} has no column {missing[0]!r}. Its header seems to be {str(header.fields)[:300]}. "
                "Name the one that holds the prompts with --column."
            )
        return Header.of(delimiter, header)

    def records(self, header: Header) -> Iterator[Record]:
        if self.format == "csv":
            records = (each for each in self.file.records(header.delimiter) if each.number > header.record.number)
        else:
            records = (Record(line.number, [line.text], line.problem) for line in self.file.lines())
        return (record for record in records if record.problem or any(text.strip() for text in record.fields))

    def rows(self, done: bytearray) -> Iterator[Row]:
        for index, record in enumerate(self.records(self.header)):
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
            header = self.header.record.fields
            columns = {name.strip(): text for name, text in zip(header, fields + [""] * len(header)) if name.strip()}
            if any(text.strip() for text in fields[len(header) :]):
                raise InvalidRequest(f"has {len(fields)} fields, and the header has {len(header)}")
        named, keep = {column_key(name): value for name, value in columns.items()}, self.source.keep_columns
        row.id = named.get("custom_id" if self.openai else "id")
        if keep:
            kept = {*named} - {"id"} if keep is True else set(map(column_key, keep))
            row.columns = {name: value for name, value in columns.items() if column_key(name) in kept}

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
            options = {name: value for name, value in named.items() if name in _ROW_OPTIONS}
            if isinstance(nested := named.get("options"), dict) and nested.keys() <= SamplingParams.model_fields.keys():
                options |= nested
            row.params = SamplingParams(**{name: value for name, value in options.items() if value is not None})
        if row.prompt is None or row.prompt == "":
            raise InvalidRequest(
                f"has no {self._column} or messages" if self.format == "jsonl" else f"has no {self._column}"
            )
        if self.source.chat and isinstance(row.prompt, str):
            row.prompt = [{"role": "user", "content": row.prompt}]
