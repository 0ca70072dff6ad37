"""These tool call syntaxes have JSON arguments: Hermes, Qwen, Llama 3, Phi-4-mini, Mistral, DeepSeek, Kimi, gpt-oss."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..lark import COMMA, Lark, Member, either, quote
from .calls import CallSyntax, Schema, Sink, fields_of, to_json
from .reader import Malformed, Reader, Reading

_GAP = r"/\s{1,4}/?"
_NAME_END = re.compile(r"[\s<\[{]")
BARE = "{"


def _arguments_grammar(lark: Lark, parameters: Schema) -> str:
    fields = fields_of(parameters)
    if fields is None:
        return lark.json(parameters)
    members = [
        Member(f"{quote(to_json(name))} /: ?/ {lark.json(schema, parameters)}", required)
        for name, schema, required in fields
    ]
    return f'"{{" {lark.members(members, COMMA)} "}}"'


def _read_value(reader: Reader) -> Reading[Any]:
    pieces: list[str] = []
    yield from reader.bracketed(pieces.append)
    try:
        return json.loads("".join(pieces), strict=False)
    except (ValueError, RecursionError):
        raise Malformed from None


def _read_arguments(reader: Reader, sink: Sink, name: str) -> Reading[None]:
    sink.name_call(name)
    yield from reader.space()
    if not name or not (yield from reader.peek("{")):
        raise Malformed
    sink.begin_call(name)
    yield from reader.bracketed(sink.add_arguments)
    sink.end_call()


def _read_object(reader: Reader, sink: Sink, must_be_known: bool) -> Reading[None]:
    """Parses {"name": ..., "arguments": ...} after its first brace. The arguments stream if the name comes first."""
    name = None
    arguments: Any = {}
    streamed = False
    while True:
        key = yield from _read_value(reader)
        yield from reader.expect(":")
        yield from reader.space()
        if key in ("arguments", "parameters") and name and not streamed and (yield from reader.peek("{")):
            sink.begin_call(name)
            yield from reader.bracketed(sink.add_arguments)
            streamed = True
        elif key in ("arguments", "parameters"):
            arguments = yield from _read_value(reader)
        elif key == "name":
            name = yield from _read_value(reader)
            if not isinstance(name, str) or (must_be_known and name not in sink.tools):
                raise Malformed
            if not streamed:
                sink.name_call(name)
        elif key in ("id", "type"):
            yield from _read_value(reader)
        else:
            raise Malformed
        if (yield from reader.expect(",", "}")) == "}":
            break
    if not name:
        raise Malformed
    if not streamed:
        sink.begin_call(name)
        sink.add_arguments(arguments if isinstance(arguments, str) else to_json(arguments))
    sink.end_call()


def _read_objects(reader: Reader, sink: Sink, opening: str) -> Reading[None]:
    """Parses one object, several in a row, or an array of them. Bare JSON is a call only if it names a known tool."""
    listed = opening != BARE and (yield from reader.expect("{", "[")) == "["
    if listed:
        yield from reader.expect("{")
    while True:
        yield from _read_object(reader, sink, must_be_known=opening == BARE)
        yield from reader.space()
        if (yield from reader.accept(",", ";")):
            yield from reader.space()
        if not (yield from reader.accept("{")):
            break
    if listed:
        yield from reader.accept("]")


def _close(reader: Reader, closing: str) -> Reading[None]:
    """Skips the closing marker. The call is already complete, so a model may omit it."""
    if closing:
        yield from reader.space()
        yield from reader.accept(closing)


@dataclass(frozen=True)
class Objects(CallSyntax):
    """In this syntax each call is a JSON object with a name and arguments."""

    openings: tuple[str, ...]
    closing: str = ""
    listed: bool = False
    key: str = "arguments"

    @property
    def markers(self) -> tuple[str, ...]:  # type: ignore[override]
        return (self.closing,) if self.closing else ()

    def read(self, reader: Reader, sink: Sink, opening: str) -> Reading[None]:
        yield from _read_objects(reader, sink, opening)
        yield from _close(reader, self.closing)

    def _rest_of_object(self, lark: Lark, tools: Mapping[str, Schema]) -> str:
        calls = (
            f"{quote(to_json(name))} {COMMA} {quote(to_json(self.key))} /: ?/ {_arguments_grammar(lark, parameters)}"
            for name, parameters in tools.items()
        )
        identity = r'/, ?"id": ?"[a-zA-Z0-9]{9}"/?' if self.listed else ""  # early Mistral models write an id
        return lark.rule(f'/"name": ?/ {either(calls)} {identity} "}}"')

    def grammar(self, lark: Lark, tools: Mapping[str, Schema], several: bool) -> str:
        rest = self._rest_of_object(lark, tools)
        if self.openings[0] == BARE:
            return rest
        calls = f'"{{" {rest}'
        if self.listed:
            calls = f'"[" {calls} ({COMMA} {calls})* "]"' if several else f'"[" {calls} "]"'
        return f"{_GAP} {calls} {_GAP} {lark.text(self.closing)}" if self.closing else f"{_GAP} {calls}"

    def write(self, name: str, arguments: Any) -> str:
        call = {"name": name, self.key: arguments}
        if self.openings[0] == BARE:
            return to_json(call)
        return self.openings[0] + (to_json([call]) if self.listed else f"\n{to_json(call)}\n") + self.closing


class Mistral(CallSyntax):
    """Mistral writes [TOOL_CALLS]name[CALL_ID]id[ARGS]{...}. Some models omit the id, and early ones write an array."""

    openings = ("[TOOL_CALLS]",)
    markers = ("[CALL_ID]", "[ARGS]")

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling
        self._array = Objects(self.openings, listed=True)

    def read(self, reader: Reader, sink: Sink, opening: str) -> Reading[None]:
        yield from reader.space()
        if (yield from reader.peek("[", "{")):
            return (yield from _read_objects(reader, sink, opening))
        sink.name_call(name := (yield from reader.up_to(_NAME_END)))
        if (yield from reader.accept("[CALL_ID]")):
            yield from reader.up_to(_NAME_END)
        yield from reader.accept("[ARGS]")
        yield from _read_arguments(reader, sink, name)

    def grammar(self, lark: Lark, tools: Mapping[str, Schema], several: bool) -> str:
        if self._spelling == "array":
            return self._array.grammar(lark, tools, several)
        identity = f"({lark.text('[CALL_ID]')} /[a-zA-Z0-9]{{1,16}}/)?" if self._spelling == "id" else ""
        return either(
            f"{quote(name)} {identity} {lark.text('[ARGS]')} {_arguments_grammar(lark, parameters)}"
            for name, parameters in tools.items()
        )

    def write(self, name: str, arguments: Any) -> str:
        if self._spelling == "array":
            return self._array.write(name, arguments)
        return f"[TOOL_CALLS]{name}[ARGS]{to_json(arguments)}"


@dataclass(frozen=True)
class Section(CallSyntax):
    """In this syntax a section encloses the calls, each written as `begin`, name, `middle`, arguments, `end`."""

    openings: tuple[str, ...]
    begin: str
    middle: str
    end: str
    closing: str
    numbered: bool = False  # the name is followed by a colon and a number

    @property
    def markers(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(re.findall(r"<[^<>]+>", self.begin + self.middle + self.end + self.closing))

    def read(self, reader: Reader, sink: Sink, opening: str) -> Reading[None]:
        yield from reader.expect(self.begin)
        while True:
            name = (yield from reader.word(self.middle.strip())).strip()
            yield from _read_arguments(reader, sink, re.sub(r":\d+$", "", name) if self.numbered else name)
            yield from _close(reader, self.end.strip())
            yield from reader.space()
            if (yield from reader.accept(self.begin, self.closing)) != self.begin:
                return

    def grammar(self, lark: Lark, tools: Mapping[str, Schema], several: bool) -> str:
        number = "/:[0-9]{1,6}/" if self.numbered else ""
        named = either(
            f"{quote(name)} {number} {lark.text(self.middle)} {_arguments_grammar(lark, parameters)}"
            for name, parameters in tools.items()
        )
        call = lark.rule(f"{lark.text(self.begin)} {named} {lark.text(self.end)} {_GAP}")
        return f"{_GAP} {call}{'+' if several else ''} {lark.text(self.closing)}"

    def write(self, name: str, arguments: Any) -> str:
        name = f"{name}:0" if self.numbered else name
        return f"{self.openings[0]}{self.begin}{name}{self.middle}{to_json(arguments)}{self.end}{self.closing}"


class Harmony(CallSyntax):
    """In gpt-oss's syntax a call is a message with to=functions.name, which may come before or after the channel."""

    openings = ("<|channel|>commentary to=functions.", "to=functions.", "<|channel|>analysis to=functions.")
    markers = ("<|channel|>", "<|constrain|>", "<|message|>")
    only_at_start = True

    def read(self, reader: Reader, sink: Sink, opening: str) -> Reading[None]:
        sink.name_call(name := (yield from reader.up_to(_NAME_END)))
        yield from reader.word("<|message|>")
        yield from _read_arguments(reader, sink, name)

    def write(self, name: str, arguments: Any) -> str:
        return f"{self.openings[0]}{name} <|constrain|>json<|message|>{to_json(arguments)}"

    def grammar(self, lark: Lark, tools: Mapping[str, Schema], several: bool) -> str:
        kind = f'" json" | " "? {lark.text("<|constrain|>json")}'
        header = lark.rule(f"({lark.text('<|channel|>commentary')})? ({kind})? {lark.text('<|message|>')}")
        return either(
            f"{quote(name)} {header} {_arguments_grammar(lark, parameters)}" for name, parameters in tools.items()
        )
