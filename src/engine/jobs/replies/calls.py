"""What every spelling of tool calls offers: to read them, to write one, and a grammar for them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from ..lark import Lark
from .reader import Reader, Reading

Schema = Mapping[str, Any]


class Sink(Protocol):
    """Hears of calls as they are read. `tools` has each tool's parameters, by its name."""

    tools: Mapping[str, Schema]

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, fragment: str) -> None:
        """Together, a call's fragments are a JSON object."""

    def end_call(self) -> None: ...


class CallSyntax(ABC):
    """A block of calls begins with one of the `openings`, of which the first is the usual one."""

    openings: tuple[str, ...]
    markers: tuple[str, ...] = ()  # the other texts in a block that may be control tokens
    only_at_start = False  # of a part, since an opening could be ordinary text elsewhere

    @abstractmethod
    def read(self, reader: Reader, sink: Sink, opening: str) -> Reading[None]:
        """The rest of a block. It raises Malformed if that is no call."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Mapping[str, Schema], several: bool) -> str:
        """For the rest of a block."""

    def write(self, name: str, arguments: Any) -> str:
        """For a template that does not write calls itself."""
        return f"<tool_call>\n{to_json({'name': name, 'arguments': arguments})}\n</tool_call>"


class Field(NamedTuple):
    name: str
    schema: Any
    required: bool


def fields_of(parameters: Schema) -> list[Field] | None:
    """None if the arguments are more than a list of named fields."""
    properties, required = parameters.get("properties"), parameters.get("required") or ()
    combined = parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}
    if not isinstance(properties, Mapping) or combined or parameters.get("additionalProperties"):
        return None
    if any(name not in properties for name in required) or '"$ref": "#"' in json.dumps(properties):
        return None
    return [Field(name, schema, name in required) for name, schema in properties.items()]


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def inside_json_string(text: str) -> str:
    return to_json(text)[1:-1]
