"""The formulas of job format 1. Never change these: stored jobs are compared by them."""

import codecs
import copy
import hashlib
import inspect
import json
from collections import Counter
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

import msgspec
from pydantic import TypeAdapter

from ...params import SamplingParams
from .rows import column_key
from .text_input import Header, TextInput, first_records


def shapes(params: SamplingParams) -> dict[str, Any]:
    tools = [{"type": "function", "function": _function(tool)} for tool in params.tools or ()]
    return {"schema": None if params.schema is None else _schema(params.schema), "tools": tools or None}


def _schema(given: Any) -> Any:
    if isinstance(given, str | Mapping):
        return json.loads(given) if isinstance(given, str) else given
    kinds = (given, *getattr(given, "__args__", ()))
    if any(isinstance(each, type) and issubclass(each, msgspec.Struct) for each in kinds):
        return _closed(msgspec.json.schema(given))
    return _closed(TypeAdapter(given).json_schema())


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    if "$defs" in schema:
        schema = {**schema, "$defs": {name: _closed(each) for name, each in schema["$defs"].items()}}
    return {"additionalProperties": False, **schema} if "properties" in schema else schema


def _function(tool: Any) -> dict[str, Any]:
    if not callable(tool):
        return {key: value for key, value in tool.get("function", tool).items() if key != "type"}
    parameters = TypeAdapter(tool).json_schema()
    for field in parameters.get("properties", {}).values():
        field.pop("title", None)
    name = getattr(tool, "__name__", type(tool).__name__)
    return {"name": name, "description": inspect.getdoc(tool) or "", "parameters": parameters}


def encoding(path: Path) -> str:
    """It took a file for cp1252 if that had bytes past ASCII, and not one character of UTF-8."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    all_ascii = no_utf8 = True
    with path.open("rb") as file:
        unicode = json.detect_encoding(file.peek(4)[:4])
        while chunk := file.read(2**18):
            all_ascii &= chunk.isascii()
            no_utf8 &= decoder.decode(chunk).isascii()
    return "cp1252" if unicode == "utf-8" and no_utf8 and not all_ascii else unicode


def begins_with(path: Path, sha256: str) -> bool:
    """Whether some of the file's first lines have this hash, which is all that it recorded of its input."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for line in file:
            text = line.rstrip(b"\r\n")
            for part in (text, line[len(text) :]):
                digest.update(part)
                if digest.hexdigest() == sha256:
                    return True
    return False


def misreading(rows: TextInput) -> str | None:
    """How it saw other rows in this input than there are, if it did."""
    if rows.format != "csv":
        return None
    as_it_read = copy.copy(rows)
    as_it_read.file = copy.copy(rows.file)
    as_it_read.file.encoding = encoding(rows.file.path)
    starts = first_records(as_it_read.file)
    found = [
        each for each in starts if column_key(rows.source.column or "prompt") in map(column_key, each.record.fields)
    ]
    widths = Counter((each.delimiter, len(each.record.fields)) for each in starts if len(each.record.fields) > 1)
    header = Header.of(*max(found or starts, key=lambda each: widths[each.delimiter, len(each.record.fields)]))
    if header.record.number != rows.header.record.number:
        return f"it took line {header.record.number} for the header, which is line {rows.header.record.number}"
    for then, now in zip_longest(as_it_read.records(header), rows.records(rows.header)):
        if not (then and now and then.number == now.number):
            return f"it divided the rows differently from line {(then or now).number} on"
    return None
