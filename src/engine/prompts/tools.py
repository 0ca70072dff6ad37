"""This module reads tool definitions, given as OpenAI's schemas or as typed Python functions."""

import inspect
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from ...errors import InvalidRequest, describe
from ...params import SamplingParams
from ...tool_functions import innermost, name_of, positional_only, stand_in
from .intake import map_strings
from .typed_schemas import from_adapter

_SCHEMA_KEYS = ("parameters", "inputSchema", "input_schema")  # OpenAI's, MCP's and Anthropic's
# These other keys of those formats, and of transformers' and Gemini's, say nothing about a tool's arguments.
_OTHER_KEYS = {
    "type", "function", "name", "title", "description", "strict", "annotations", "icons", "execution", "meta", "_meta",
    "outputSchema", "output_schema", "return", "response", "cache_control", "defer_loading",
}  # fmt: skip


class Tool(NamedTuple):
    shown: dict[str, Any]  # the definition that the model sees, in OpenAI's format
    parameters: dict[str, Any]  # the schema enforced on a call's arguments

    @property
    def name(self) -> str:
        return str(self.shown["function"]["name"])


def read_tools(params: SamplingParams) -> list[Tool]:
    tools = [_from_function(tool) if callable(tool) else _from_schema(tool) for tool in params.tools or ()]
    if len({tool.name for tool in tools}) < len(tools):
        raise InvalidRequest("Two tools have the same name.")
    return tools


def _from_schema(tool: Any) -> Tool:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise InvalidRequest(
            f"A tool is a function, or OpenAI's schema for one with its name, not {reprlib.repr(tool)}."
        )
    described = {key: value for key, value in function.items() if key not in ("type", *_SCHEMA_KEYS[1:])}
    if schema := _schema_in(function["name"], [*tool.items(), *function.items()]):
        described["parameters"] = schema
    described = map_strings(described, str)
    parameters = {"type": "object", **(described.get("parameters") or {"properties": {}})}
    return Tool({"type": "function", "function": described}, closed(parameters))


def _schema_in(name: str, fields: list[tuple[Any, Any]]) -> Any:
    """Returns the schema of a tool's arguments. A schema that went unnoticed would force every call to have none."""
    schemas = {key: value for key, value in fields if key in _SCHEMA_KEYS and value}
    schema = next(iter(schemas.values()), None)
    for key, value in schemas.items():
        if not isinstance(value, Mapping):
            raise InvalidRequest(f"The {key} of the tool {name!r} must be a JSON Schema.")
        if value != schema:
            raise InvalidRequest(f"The tool {name!r} has different schemas under {' and '.join(schemas)}. Give one.")
    if not schema:
        for key, value in fields:
            if key not in _OTHER_KEYS and key not in _SCHEMA_KEYS and _may_be_schema(value):
                raise InvalidRequest(
                    f"The tool {name!r} has no parameters, and has the unknown key {reprlib.repr(key)}. Put the JSON "
                    'Schema of its arguments under "parameters".'
                )
    return schema


def _may_be_schema(value: Any) -> bool:
    if isinstance(value, str):
        return value.lstrip().startswith("{")
    return bool(value) if isinstance(value, Mapping | list | tuple) else isinstance(value, type)


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns the schema with additional properties forbidden by default, at the top level and in its $defs."""
    if isinstance(schema.get("$defs"), dict):
        defined = schema["$defs"].items()
        schema = {**schema, "$defs": {name: closed(each) if isinstance(each, dict) else each for name, each in defined}}
    return {"additionalProperties": False, **schema} if "properties" in schema else schema


def _from_function(tool: Any) -> Tool:
    """Describes a function as a tool. The model can neither see nor set arguments that a partial has bound."""
    function, name = innermost(tool)[0], name_of(tool)
    try:
        is_plain = function is tool and not (inspect.isroutine(tool) and positional_only(tool))
        typed = from_adapter(TypeAdapter(tool if is_plain else stand_in(tool)))
    except Exception as error:
        raise InvalidRequest(f"The tool {name!r} has parameters that JSON can't carry ({describe(error)}).") from error
    if typed.shown.get("type") != "object":
        raise InvalidRequest(f"The tool {name!r} must take its arguments by name.")
    for field in typed.shown.get("properties", {}).values():
        field.pop("title", None)
    described = {"name": name, "description": inspect.getdoc(function) or "", "parameters": typed.shown}
    return Tool({"type": "function", "function": described}, typed.enforced)


def tool_choice(params: SamplingParams, tools: list[Tool]) -> tuple[list[Tool], bool]:
    """Returns the tools that the reply may call, and whether it must call one."""
    choice: Any = params.tool_choice or "auto"
    if choice in ("auto", "none"):
        return tools if choice == "auto" else [], False
    must_call = True
    if choice != "required":
        listed = [choice]
        if isinstance(choice, dict) and isinstance(allowed := choice.get("allowed_tools"), dict):
            listed = allowed["tools"] if isinstance(allowed.get("tools"), list | tuple) else []
            must_call = allowed.get("mode") == "required"
        names = [_name_in(each) for each in listed]
        tools = [tool for tool in tools if tool.name in names]
    if not tools:
        raise InvalidRequest(
            f'tool_choice={reprlib.repr(choice)} matches none of the tools. Use "auto", "none", "required" or a name.'
        )
    return tools, must_call


def _name_in(choice: Any) -> Any:
    named = choice.get("function", choice) if isinstance(choice, dict) else {"name": choice}
    return named.get("name") if isinstance(named, dict) else None
