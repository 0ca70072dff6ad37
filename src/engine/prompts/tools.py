"""This module reads tool definitions, given as OpenAI's schemas or as typed Python functions."""

import inspect
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from ...errors import InvalidRequest, describe
from ...params import SamplingParams
from ...tool_functions import innermost, name_of, stand_in
from .intake import map_strings
from .typed_schemas import from_adapter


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
    if not isinstance(function.get("parameters") or {}, Mapping):
        raise InvalidRequest(f"The parameters of the tool {function['name']!r} must be a JSON Schema.")
    described = map_strings({key: value for key, value in function.items() if key != "type"}, str)
    parameters = {"type": "object", **(described.get("parameters") or {"properties": {}})}
    return Tool({"type": "function", "function": described}, closed(parameters))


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
        typed = from_adapter(TypeAdapter(tool if function is tool else stand_in(tool)))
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
