"""This module rewrites a tool's schema for a template that would show only part of it.

Most templates print a schema as JSON. Some, such as gpt-oss's and Gemma 4's, translate it and skip unknown parts.
Schemas vary too much to probe for, so there each tool is tried with a marker for each name, description and value.
"""

import contextlib
import re
from collections.abc import Callable
from typing import Any

from ..jobs.grammar_limits import resolve
from ..jobs.replies.calls import to_json

Schema = dict[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_NAMED_SCHEMAS = ("properties", "patternProperties", *_DEFINITIONS)
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_KEYWORDS = ("type", "description", "properties", "required", "nullable", "items", "enum", "title", "default", "name")
_FIRST_MARKER = 7_319_000_000
_MARKER = re.compile(r"7319\d{6}")
_MAX_DEPTH = 24
_MAX_GROWTH = 8  # inlined references may add this many times a schema's size
_TEXT = {"type": "string", "description": "A."}
_RECORD = {"type": "object", "properties": {"a": _TEXT, "b": {"type": "integer", "enum": [1]}}}
_INTRICATE = {
    "type": "object",
    "properties": {
        "a": {"anyOf": [{"$ref": "#/$defs/Record"}, _RECORD]},
        "b": {"type": "array", "items": _RECORD},
        "c": {"type": "object", "additionalProperties": _RECORD},
    },
    "$defs": {"Record": _RECORD},
}


class _CannotInline(Exception):
    """The schema is recursive, or would grow too much."""


class ToolFitter:
    def __init__(self, render: Callable[[dict[str, Any]], str], with_tools: bool) -> None:
        """`render` gives the prompt for one tool, or an empty text if the template refuses it."""
        self._render = render
        self._hidden_names = set[str]()
        self._shows_any_schema = True
        if with_tools:
            named = {name: {"type": "string", "description": f"z{name}z"} for name in (*_KEYWORDS, "a")}
            text = render(_tool({"name": "f", "parameters": {"type": "object", "properties": named}}))
            self._hidden_names = {name for name in _KEYWORDS if "zaz" in text and f"z{name}z" not in text}
            intricate = {"name": "f", "parameters": _INTRICATE}
            self._shows_any_schema = not self._hidden_names and self._shows(intricate, _as_given)

    def fit(self, tool: dict[str, Any]) -> dict[str, Any]:
        """Returns the tool in the first form that the template shows whole, or unchanged if there is none."""
        function = tool["function"]
        if not self._shows_any_schema and function.get("parameters"):
            for form in (_as_given, _inlined, _inlined_and_described, _outlined_and_described):
                with contextlib.suppress(_CannotInline):
                    if self._shows(function, form):
                        return _tool(form(function))
        return tool

    def _shows(self, function: Schema, form: Callable[[Schema], Schema]) -> bool:
        markers: list[str] = []

        def mark(value: Any) -> Any:
            markers.append(str(_FIRST_MARKER + len(markers)))
            return markers[-1] if isinstance(value, str) else int(markers[-1])

        def mark_field(name: str, schema: Any) -> tuple[str, Any]:
            if name in self._hidden_names:  # the name itself is the trouble, so it stays and its description is marked
                return name, {"description": mark("")}
            return mark(""), schema

        def visit(schema: Schema) -> Schema:
            schema = _map_children(schema, visit)
            if isinstance(schema.get("properties"), dict):
                schema["properties"] = dict(mark_field(*field) for field in schema["properties"].items())
            if isinstance(schema.get("enum"), list):
                schema["enum"] = [None if value is None else mark(value) for value in schema["enum"]]
            return schema | {key: mark(schema[key]) for key in ("description", "const") if schema.get(key)}

        marked = visit(function["parameters"] | {"description": ""})  # the function's own description stands for this
        text = self._render(_tool(form(function | {"parameters": marked})))
        return bool(text) and set(_MARKER.findall(text)) >= set(_MARKER.findall(to_json(marked))) & set(markers)


def _tool(function: Schema) -> dict[str, Any]:
    return {"type": "function", "function": function}


def _map_children(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    def each(child: Any) -> Any:
        if isinstance(child, list):
            return list(map(each, child))
        return change(child) if isinstance(child, dict) else child

    result = schema | {key: each(schema[key]) for key in _SCHEMAS if key in schema}
    for key in _NAMED_SCHEMAS:
        if isinstance(schema.get(key), dict):
            result[key] = {name: each(child) for name, child in schema[key].items()}
    return result


def _as_given(function: Schema) -> Schema:
    return function


def _inlined(function: Schema) -> Schema:
    """Replaces each $ref by its target, and writes optional fields and constants as OpenAPI does."""
    root = function["parameters"]
    budget = _MAX_GROWTH * len(to_json(root))

    def visit(schema: Schema, depth: int) -> Schema:
        nonlocal budget
        if depth > _MAX_DEPTH or budget < 0:
            raise _CannotInline
        schema = {key: value for key, value in schema.items() if key not in _DEFINITIONS}
        if isinstance(target := resolve(root, schema.get("$ref")), dict):
            budget -= len(to_json(target))
            return visit(_combined(target, schema, "$ref"), depth + 1)
        for key in ("anyOf", "oneOf", "allOf"):
            match schema.get(key):
                case [dict(only)]:
                    return visit(_combined(only, schema, key), depth + 1)
                case [dict(only), {"type": "null"}] | [{"type": "null"}, dict(only)]:
                    if schema.get("default") is None:
                        schema.pop("default", None)
                    return visit(_combined(only, schema, key) | {"nullable": True}, depth + 1)
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        return _map_children(schema, lambda child: visit(child, depth + 1))

    return function | {"parameters": visit(root, 0)}


def _combined(inner: Schema, outer: Schema, link: str) -> Schema:
    """Returns `outer` with the keywords of `inner` in place of the keyword `link`."""
    combined = inner | {key: value for key, value in outer.items() if key != link}
    if inner.get("description") and outer.get("description"):
        combined["description"] = f"{outer['description']} {inner['description']}"
    return combined


def _described(function: Schema) -> Schema:
    schema = f"The JSON Schema of its arguments: {to_json(function['parameters'])}"
    return {"description": f"{function.get('description') or ''} {schema}".lstrip()}


def _inlined_and_described(function: Schema) -> Schema:
    return _inlined(function) | _described(function)


def _outlined_and_described(function: Schema) -> Schema:
    """Leaves only the arguments' names and types to the template."""
    parameters = function["parameters"]
    fields = parameters["properties"] if isinstance(parameters.get("properties"), dict) else {}
    types = {name: {"type": each.get("type", "object")} for name, each in fields.items() if isinstance(each, dict)}
    outline = {"type": "object", "properties": types, "required": parameters.get("required", [])}
    return function | {"parameters": outline} | _described(function)
