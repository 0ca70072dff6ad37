"""Job format 1, as its differences from format 2. Never change these formulas: stored jobs are compared by them."""

import codecs
import hashlib
import inspect
import json
from collections import Counter
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ..job import JobFile
from ..rows import Input
from .format_2 import Format2
from .text_reader import Header, TextReader


class Format1(Format2):
    version = 1

    def has_only_grown(self, saved: JobFile, rows: Input) -> bool:
        if "rows_sha256" in saved["input"]:  # the job has been extended once already
            return super().has_only_grown(saved, rows)
        return rows.format != "parquet" and _begins_with(rows.source.path, saved["input"]["sha256"])

    def encoding(self, saved: JobFile, path: Path) -> str | None:
        """Any encoding but cp1252 is detected again, so that rows which failed to decode as UTF-8 can be retried."""
        return "cp1252" if _detected_encoding(path) == "cp1252" else None

    def misreading(self, rows: Input) -> str | None:
        if rows.format != "csv":
            return None
        assert rows.encoding
        path, column = rows.source.path, rows.source.column or "prompt"
        old_reader, reader = TextReader(path, _detected_encoding(path)), TextReader(path, rows.encoding)
        old_header, header = _header(old_reader, column), reader.header("csv", rows.source.prompt_columns[0])
        if old_header.record.number != header.record.number:
            return f"it took line {old_header.record.number} for the header, which is line {header.record.number}"
        for old, new in zip_longest(old_reader.rows("csv", old_header), reader.rows("csv", header)):
            if not (old and new and old.number == new.number):
                return f"it divided the rows differently from line {(old or new).number} on"
        return None

    def _schema(self, given: Any) -> Any:
        if isinstance(given, str | Mapping):
            return json.loads(given) if isinstance(given, str) else given
        return _closed(super()._schema(given))

    def _function(self, tool: Any) -> Any:
        if not callable(tool):
            return {key: value for key, value in tool.get("function", tool).items() if key != "type"}
        parameters = TypeAdapter(tool).json_schema()
        for field in parameters.get("properties", {}).values():
            field.pop("title", None)
        name = getattr(tool, "__name__", type(tool).__name__)
        return {"name": name, "description": inspect.getdoc(tool) or "", "parameters": parameters}


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    if "$defs" in schema:
        schema = {**schema, "$defs": {name: _closed(each) for name, each in schema["$defs"].items()}}
    return {"additionalProperties": False, **schema} if "properties" in schema else schema


def _detected_encoding(path: Path) -> str:
    """Format 1 took a file for cp1252 if it had bytes past ASCII, and not one multi-byte character of UTF-8."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    all_ascii = no_utf8 = True
    with path.open("rb") as file:
        unicode = json.detect_encoding(file.peek(4)[:4])
        while chunk := file.read(2**18):
            all_ascii &= chunk.isascii()
            no_utf8 &= decoder.decode(chunk).isascii()
    return "cp1252" if unicode == "utf-8" and no_utf8 and not all_ascii else unicode


def _header(reader: TextReader, column: str) -> Header:
    """Of the records that name the column, format 1 took the one whose number of fields is the most common."""
    candidates = reader.header_candidates()
    widths = Counter((each.delimiter, len(each.record.fields)) for each in candidates if len(each.record.fields) > 1)
    found = [each for each in candidates if each.has_column(column)]
    return Header.of(*max(found or candidates, key=lambda each: widths[each.delimiter, len(each.record.fields)]))


def _begins_with(path: Path, sha256: str) -> bool:
    """Returns whether the file has this hash up to some line's end. Format 1 recorded no more about its input."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for line in file:
            text = line.rstrip(b"\r\n")
            for part in (text, line[len(text) :]):
                digest.update(part)
                if digest.hexdigest() == sha256:
                    return True
    return False
