"""A job's input as JSON Lines, CSV or plain lines."""

import contextlib
import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ...engine.prompts.intake import map_strings
from ...errors import InvalidRequest
from .formats.text_reader import TextReader, sha256_of
from .rows import Entry, Input, Source, by_key, column_key, first_missing
from .text_file import detect_encoding, open_text


def _object(text: str) -> dict[str, Any]:
    try:
        content = json.loads(text, strict=False, parse_constant=lambda name: None)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"not valid JSON ({getattr(error, 'msg', error)})") from None
    if not isinstance(content, dict):
        raise InvalidRequest("not a JSON object")
    return content


class TextInput(Input):
    def __init__(self, source: Source, saved_encoding: str | None = None) -> None:
        super().__init__(source)
        encoding = source.encoding or saved_encoding
        reader = open_text(source.path, encoding)
        self.sha256 = sha256_of(source.path)
        start = reader.first_lines()
        names_columns = bool(source.column or source.id_column or len(source.prompt_columns) > 1)
        self.format = source.format or reader.guess_format(names_columns)
        if self.format == "jsonl" and start and (start[0] in ("[", "{") or (len(start) == 1 and start[0][:2] == "[{")):
            raise InvalidRequest(f"{source.path} is one JSON document. Save it as JSON Lines, with an object a line.")
        self.has_messages = self.has_options = self.format == "jsonl"
        is_openai_batch = self.format == "jsonl" and any('"custom_id"' in text and '"body"' in text for text in start)
        self.openai = is_openai_batch and not source.framing.template
        if self.format != "jsonl" and not encoding:
            reader = TextReader(source.path, detect_encoding(reader))
        self._reader, self.encoding = reader, reader.encoding
        self._header = reader.header(self.format, source.prompt_columns[0])
        self.header_line = self._header.record.number
        if self.header_line:
            self._check_header()
        if self.format == "lines" and (len(source.prompt_columns) > 1 or source.id_column):
            raise InvalidRequest(f"{source.path} is plain lines, each of which is one field. Use CSV or JSON Lines.")
        above = islice(reader.lines(), max(0, self.header_line - 1))
        self.skipped = sum(1 for line in above if line.problem or line.text.strip(' ,;\t|"'))
        for entry in self.entries():
            self.count += 1
            if self.format == "jsonl" and not entry.problem:
                self._survey(entry)

    def _check_header(self) -> None:
        source, names = self.source, self._header.record.fields
        if missing := first_missing(source.prompt_columns + source.required_columns, names):
            advice = "" if source.framing.template else " Name the one that holds the prompts with --column."
            raise InvalidRequest(
                f"{source.path} has no column {missing!r}. Its header seems to be {str(names)[:300]}.{advice}"
            )

    def _survey(self, entry: Entry) -> None:
        """Checks a row's fields and notes its adapter. JSON Lines has no header, so every row must be looked at."""
        source, columns = self.source, None
        wanted = [*source.framing.fields, *filter(None, [source.id_column])]
        if wanted or '"adapter"' in entry.content[0]:
            with contextlib.suppress(InvalidRequest):  # the row gets its error when it is run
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

    def entries(self) -> Iterator[Entry]:
        records = self._reader.rows(self.format, self._header)
        return (Entry(f"line {each.number}", each.fields, each.problem) for each in records)

    def columns_of(self, entry: Entry) -> dict[str, Any]:
        fields, header = entry.content, self._header.record.fields
        if self.format == "jsonl":
            return dict(map_strings(_object(fields[0]), str))
        if self.format == "lines":
            return {column_key(self.source.prompt_columns[0]): fields[0]}
        if any(text.strip() for text in fields[len(header) :]):
            raise InvalidRequest(f"has {len(fields)} fields, and the header has {len(header)}")
        return {name.strip(): text for name, text in zip(header, fields + [""] * len(header)) if name.strip()}
