"""A job's input as JSON Lines, CSV or plain lines."""

import contextlib
import json
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from ...engine.prompts.intake import map_strings
from ...errors import InvalidRequest
from .rows import Entry, Input, Source, by_key, column_key, first_missing
from .text_file import Record, TextFile

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv", ".txt": "lines"}
_HEADER_WITHIN = 32  # records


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


class TextInput(Input):
    def __init__(self, source: Source, encoding: str | None = None) -> None:
        """`encoding` is that which an earlier run of the job used."""
        super().__init__(source)
        self.file = TextFile(source.path)
        if encoding := source.encoding or encoding:
            self.file.use_encoding(encoding)
        start = list(islice((line.text.strip() for line in self.file.lines() if line.text.strip()), _HEADER_WITHIN))
        self.format = source.format or self._likely_format(start)
        if self.format == "jsonl" and start and (start[0] in ("[", "{") or (len(start) == 1 and start[0][:2] == "[{")):
            raise InvalidRequest(f"{source.path} is one JSON document. Save it as JSON Lines, with an object a line.")
        self.has_messages = self.has_options = self.format == "jsonl"
        is_openais = self.format == "jsonl" and any('"custom_id"' in text and '"body"' in text for text in start)
        self.openai = is_openais and not source.framing.template
        if self.format != "jsonl" and not encoding:
            self.file.settle_encoding()
        self.sha256, self.encoding = self.file.sha256, self.file.encoding
        self.header = Header(",", Record(0, []))
        if self.format == "csv" and start:
            self.header = self._find_header()
        if self.format == "lines" and (len(source.prompt_columns) > 1 or source.id_column):
            raise InvalidRequest(f"{source.path} is plain lines, each of which is one field. Use CSV or JSON Lines.")
        self.header_line = self.header.record.number
        above = islice(self.file.lines(), max(0, self.header_line - 1))
        self.skipped = sum(1 for line in above if line.problem or line.text.strip(' ,;\t|"'))
        for entry in self.entries():
            self.count += 1
            if self.format == "jsonl" and not entry.problem:
                self._survey(entry)

    def _likely_format(self, start: list[str]) -> str:
        source = self.source
        by_name = _FORMATS.get("." + source.path.name.lower().removesuffix(".gz").rpartition(".")[2], "lines")
        if by_name != "lines":
            return by_name
        if start and start[0].startswith('{"'):
            return "jsonl"
        return "csv" if source.column or source.id_column or len(source.prompt_columns) > 1 else "lines"

    def _find_header(self) -> Header:
        """The first row that names the column, read with the delimiter that gives it the most fields."""
        source, starts = self.source, first_records(self.file)
        found = [each for each in starts if not first_missing(source.prompt_columns[:1], each.record.fields)]
        delimiter, header = min(found or starts, key=lambda each: (each.record.number, -len(each.record.fields)))
        if missing := first_missing(source.prompt_columns + source.required_columns, header.fields):
            advice = "" if source.framing.template else " Name the one that holds the prompts with --column."
            raise InvalidRequest(
                f"{source.path} has no column {missing!r}. Its header seems to be {str(header.fields)[:300]}.{advice}"
            )
        return Header.of(delimiter, header)

    def _survey(self, entry: Entry) -> None:
        """JSON Lines has no header, so each row must be asked what it has."""
        source, columns = self.source, None
        wanted = [*source.framing.fields, *filter(None, [source.id_column])]
        if wanted or '"adapter"' in entry.content[0]:
            with contextlib.suppress(InvalidRequest):  # it will be a row with an error
                columns = _object(entry.content[0])
        if columns is None:
            return
        if missing := first_missing(wanted, columns):
            raise InvalidRequest(
                f"{source.path} has no field {missing!r} on {entry.place}, only {str([*columns])[:300]}."
            )
        options = by_key(columns).get("body" if self.openai else "options")
        if isinstance(options, dict) and isinstance(options.get("adapter"), str):
            self.adapters.add(options["adapter"])

    def records(self, header: Header) -> Iterator[Record]:
        if self.format == "csv":
            records = (each for each in self.file.records(header.delimiter) if each.number > header.record.number)
        else:
            records = (Record(line.number, [line.text], line.problem) for line in self.file.lines())
        return (record for record in records if record.problem or any(text.strip() for text in record.fields))

    def entries(self) -> Iterator[Entry]:
        return (Entry(f"line {each.number}", each.fields, each.problem) for each in self.records(self.header))

    def identity_of(self, entry: Entry) -> bytes:
        return json.dumps([self.header.record.fields, entry.content]).encode()

    def columns_of(self, entry: Entry) -> dict[str, Any]:
        fields, header = entry.content, self.header.record.fields
        if self.format == "jsonl":
            return dict(map_strings(_object(fields[0]), str))
        if self.format == "lines":
            return {column_key(self.source.prompt_columns[0]): fields[0]}
        if any(text.strip() for text in fields[len(header) :]):
            raise InvalidRequest(f"has {len(fields)} fields, and the header has {len(header)}")
        return {name.strip(): text for name, text in zip(header, fields + [""] * len(header)) if name.strip()}
