"""Writes the shape that an output must have as a Lark grammar, and reads the output back."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import llguidance
import msgspec
from pydantic import TypeAdapter

from ...errors import InvalidRequest, describe
from ...params import SamplingParams
from .intake import map_strings

MAX_GRAMMAR_CHARACTERS = 2**21
# One optional space after each separator, so that a model can't go on writing whitespace.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}}

Parser = Callable[[str], Any]


def shape_of(
    params: SamplingParams, functions: list[dict[str, Any]], must_call: bool
) -> tuple[str | None, Parser | None]:
    """The grammar, if there is one. A required call is bare JSON, which any model can write."""
    rule, parse = (None, None) if must_call else _answer(params)
    if not rule and not must_call:
        return None, None
    rules = {"answer": rule} if rule else {}
    for number, function in enumerate(functions):
        opening = f'{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "arguments": '
        arguments = _closed({"type": "object", **(function.get("parameters") or {"properties": {}})})
        rules[f"arguments_{number}"] = _json_rule(arguments)
        rules[f"call_{number}"] = f'{_literal(opening)} arguments_{number} "}}"'
    start = " | ".join(name for name in rules if not name.startswith("arguments"))
    grammar = "\n".join(f"{name}: {body}" for name, body in {"start": start, **rules}.items())
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequest(f"The schema, choices or tools take more than {MAX_GRAMMAR_CHARACTERS:,} characters.")
    return grammar, parse


def _answer(params: SamplingParams) -> tuple[str | None, Parser | None]:
    if params.regex is not None:
        return f"/{llguidance.regex_to_lark(params.regex, '')}/", str
    if params.choices:
        return "CHOICE\nCHOICE: " + " | ".join(map(_literal, params.choices)), str
    if params.schema is None:
        return None, None
    schema, parse = json_schema(params.schema)
    return _json_rule(schema), parse


def json_schema(given: Any) -> tuple[dict[str, Any], Parser]:
    try:
        given = json.loads(given) if isinstance(given, str) else given
        return (map_strings(given, str), json.loads) if isinstance(given, Mapping) else _from_type(given)
    except InvalidRequest:
        raise
    except Exception as error:
        raise InvalidRequest(
            f"schema must be a pydantic model, a msgspec struct or a JSON Schema ({describe(error)[:300]})."
        ) from error


@functools.lru_cache(maxsize=256)
def _from_type(kind: Any) -> tuple[dict[str, Any], Parser]:
    if any(
        isinstance(each, type) and issubclass(each, msgspec.Struct) for each in (kind, *getattr(kind, "__args__", ()))
    ):
        return _closed(msgspec.json.schema(kind)), msgspec.json.Decoder(kind).decode
    adapter = TypeAdapter(kind)
    return _closed(adapter.json_schema()), adapter.validate_json


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Forbids fields that the type would only throw away."""
    if "$defs" in schema:
        schema = {**schema, "$defs": {name: _closed(each) for name, each in schema["$defs"].items()}}
    return {"additionalProperties": False, **schema} if "properties" in schema else schema


def _json_rule(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, **_LAYOUT})}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
