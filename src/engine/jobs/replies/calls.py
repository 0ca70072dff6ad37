"""Every tool call syntax implements this interface, to parse calls, write one, and build a grammar for them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from ..lark import Lark
from .reader import Malformed, Reader, Reading

Schema = Mapping[str, Any]


class Sink(Protocol):
    """A sink receives tool calls as they are parsed. `tools` maps each tool's name to the schema of its parameters."""

    tools: Mapping[str, Schema]

    def name_call(self, name: str) -> None:
        """Receives a name as soon as it is whole, in a syntax that has more text between it and the arguments."""

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, fragment: str) -> None:
        """Receives the next fragment of the arguments. A call's fragments join into one JSON object."""

    def end_call(self) -> None: ...


class _Trial:
    """This sink stops the parser at the name of the first call."""

    def __init__(self, tools: Mapping[str, Schema]) -> None:
        self.tools = tools
        self.name: str | None = None

    def name_call(self, name: str) -> None: ...

    def begin_call(self, name: str) -> None:
        self.name = name
        raise Malformed

    def add_arguments(self, fragment: str) -> None: ...

    def end_call(self) -> None: ...


class CallSyntax(ABC):
    """A syntax describes a block of tool calls, which begins with one of `openings`. The first is the usual one."""

    openings: tuple[str, ...]
    markers: tuple[str, ...] = ()  # the other strings in a block that may be special tokens
    only_at_start = False  # an opening counts only at the start of a reply's part, since elsewhere it may be plain text

    @abstractmethod
    def read(self, reader: Reader, sink: Sink, opening: str) -> Reading[None]:
        """Parses a block after its opening, and raises Malformed if it is not a tool call."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Mapping[str, Schema], several: bool) -> str:
        """Returns the Lark expression for a block after its opening."""

    def begins_call(self, opening: str, text: str, tools: Mapping[str, Schema]) -> bool | None:
        """Returns whether `text`, after `opening`, starts a call of one of the tools, or None if it is too short."""
        reader, trial = Reader(), _Trial(tools)
        reader.push(text)
        try:
            next(self.read(reader, trial, opening))
        except (Malformed, StopIteration):
            return trial.name in tools
        return None

    @abstractmethod
    def write(self, name: str, arguments: Any) -> str:
        """Formats a call, for a chat template that doesn't render tool calls itself.

        Arguments that are not an object may be left out. Probing then finds that, and has them wrapped in one.
        """


class Field(NamedTuple):
    name: str
    schema: Any
    required: bool


def fields_of(parameters: Schema) -> list[Field] | None:
    """Returns the tool's parameters, or None if its schema is more than a plain list of named fields."""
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
