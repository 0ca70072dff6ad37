"""Tools, from OpenAI's schemas or from typed Python functions."""

import inspect
import reprlib
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter

from ...errors import InvalidRequest, describe
from ...params import SamplingParams
from .intake import map_strings


def tool_schemas(params: SamplingParams) -> list[dict[str, Any]]:
    schemas = [_from_function(tool) if callable(tool) else _from_schema(tool) for tool in params.tools or ()]
    if len({schema["function"]["name"] for schema in schemas}) < len(schemas):
        raise InvalidRequest("Two tools have the same name.")
    return schemas


def _from_schema(tool: Any) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise InvalidRequest(
            f"A tool is a function, or OpenAI's schema for one with its name, not {reprlib.repr(tool)}."
        )
    if not isinstance(function.get("parameters") or {}, Mapping):
        raise InvalidRequest(f"The parameters of the tool {function['name']!r} must be a JSON Schema.")
    return {"type": "function", "function": map_strings({k: v for k, v in function.items() if k != "type"}, str)}


def _from_function(function: Any) -> dict[str, Any]:
    name = getattr(function, "__name__", type(function).__name__)
    try:
        parameters = TypeAdapter(function).json_schema()
    except Exception as error:
        raise InvalidRequest(f"The tool {name!r} has parameters that JSON can't carry ({describe(error)}).") from error
    if parameters.get("type") != "object":
        raise InvalidRequest(f"The tool {name!r} must take its arguments by name.")
    for field in parameters.get("properties", {}).values():
        field.pop("title", None)
    described = {"name": name, "description": inspect.getdoc(function) or "", "parameters": parameters}
    return {"type": "function", "function": described}


def tool_choice(params: SamplingParams, schemas: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], bool]:
    """The functions that the reply may call, and whether it must."""
    choice: Any = params.tool_choice or "auto"
    functions = [schema["function"] for schema in schemas]
    if choice in ("auto", "none"):
        return functions if choice == "auto" else [], False
    if choice != "required":
        named = choice.get("function", choice) if isinstance(choice, dict) else {"name": choice}
        functions = [each for each in functions if isinstance(named, dict) and each["name"] == named.get("name")]
    if not functions:
        raise InvalidRequest(
            f'tool_choice={reprlib.repr(choice)} matches none of the tools. Use "auto", "none", "required" or a name.'
        )
    return functions, True
