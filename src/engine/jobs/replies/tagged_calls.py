"""These tool call syntaxes have a tag for each argument: Qwen's XML, and those of GLM, MiniMax and DeepSeek V3.2.

Strings are written without quotes, so in most of them only the tool's schema can tell "3" from 3.
"""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from ..grammar_limits import check_regexes, resolve
from ..lark import Lark, Member, either, quote
from .calls import CallSyntax, Schema, Sink, fields_of, inside_json_string, to_json
from .reader import Emit, Malformed, Reader, Reading

_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_AS_PYTHON_WRITES = {"boolean": '"True" | "False"', "null": '"None"'}
_TAG_OR_LINE = re.compile(r"[<\n]")


def alternatives(schema: Any, root: Schema, depth: int = 8) -> list[Schema]:
    """Splits a schema into a union of schemas with one type each. An alternative that allows any type has no "type"."""
    if not isinstance(schema, Mapping) or not depth:
        return [{}]
    if "$ref" in schema:
        return alternatives(resolve(root, schema["$ref"]), root, depth - 1)
    if "type" not in schema and isinstance(parts := schema.get("allOf"), list) and parts:
        # The first part gives the type. The others narrow it, as a bound or a union's required tag does.
        return [_with_parts(each, parts[1:]) for each in alternatives(parts[0], root, depth - 1)]
    if isinstance(options := schema.get("anyOf") or schema.get("oneOf"), list):
        return [each for option in options for each in alternatives(option, root, depth - 1)][:256]
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return [{"type": _JSON_TYPES.get(type(value)), "const": value} for value in values]
    kinds = schema.get("type")
    return [{**schema, "type": kind} for kind in kinds] if isinstance(kinds, list) else [schema]


def _with_parts(schema: Schema, parts: list[Any]) -> Schema:
    for part in parts if "type" in schema else ():
        if isinstance(part, Mapping) and part.keys() == {"required"}:
            schema = {**schema, "required": [*schema.get("required", ()), *part["required"]]}
        else:
            schema = {**schema, "allOf": [*schema.get("allOf", ()), part]}
    return schema


def _typed(text: str, options: list[Schema]) -> Any:
    if any(option.get("const") == text for option in options):
        return text
    kinds = {str(option.get("type")) for option in options}
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text.strip())
            json.dumps(value, allow_nan=False)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        kind = _JSON_TYPES.get(type(value))
        fits = kind in kinds or (kind == "integer" and "number" in kinds)
        if kind != "string" and (fits or "string" not in kinds):
            return value
    return text


@dataclass(frozen=True)
class Tags(CallSyntax):
    """A call is written as: opening name_start NAME name_end (key_start KEY key_end VALUE value_end)* closing."""

    openings: tuple[str, ...]
    name_start: str
    name_end: str
    key_start: str
    key_end: str
    value_end: str
    closing: str

    @property
    def markers(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(re.findall(r"<[\w/]+>", self.key_start + self.key_end + self.value_end + self.closing))

    def read(self, reader: Reader, sink: Sink, opening: str) -> Reading[None]:
        if self.name_start:
            yield from reader.expect(self.name_start.strip())
            name = yield from reader.word(self.name_end.strip())
        else:
            yield from reader.space()
            name = yield from reader.up_to(_TAG_OR_LINE)
        if not re.fullmatch(r'[^\s{"]+', name := name.strip()) and name not in sink.tools:
            raise Malformed
        sink.name_call(name)
        first_closing, *other_closings = self.closing.split()
        tag = yield from reader.expect(self.key_start, first_closing)
        sink.begin_call(name)
        sink.add_arguments("{")
        while tag == self.key_start:
            tag = yield from self._read_argument(reader, sink, sink.tools.get(name, {}))
            if tag == self.key_start:
                sink.add_arguments(", ")
        sink.add_arguments("}")
        sink.end_call()
        for closing in other_closings:
            yield from reader.space()
            yield from reader.accept(closing)

    def _read_key(self, reader: Reader, parameters: Schema) -> Reading[tuple[str, list[Schema]]]:
        """Returns an argument's name, and what its value may be."""
        first, *others = re.findall(r"[^>]*>", self.key_end) or [self.key_end]
        properties = parameters.get("properties")
        properties = properties if isinstance(properties, Mapping) else {}
        # Nothing is escaped, so only the schema can tell that a key has the tag's end in it, or whitespace around it.
        odd = yield from reader.accept(
            *(f"{key}{first}" for key in properties if first in str(key) or str(key) != str(key).strip())
        )
        key = odd.removesuffix(first) if odd else (yield from reader.word(first)).strip()
        for tag in others:
            yield from reader.expect(tag)
        if self.key_end.endswith("\n"):
            yield from reader.accept("\n")
        return key, alternatives(properties.get(key), parameters)

    def _read_argument(self, reader: Reader, sink: Sink, parameters: Schema) -> Reading[str]:
        key, options = yield from self._read_key(reader, parameters)
        sink.add_arguments(f"{to_json(key)}: ")
        if all(option.get("type") == "string" for option in options):
            sink.add_arguments('"')
            tag = yield from self._read_value(reader, lambda text: sink.add_arguments(inside_json_string(text)))
            sink.add_arguments('"')
        else:
            pieces: list[str] = []
            tag = yield from self._read_value(reader, pieces.append)
            sink.add_arguments(to_json(_typed("".join(pieces), options)))
        return tag

    def _read_value(self, reader: Reader, emit: Emit) -> Reading[str]:
        """A value may contain its own end tag, so that tag ends it only if a key or the call's closing follows."""
        while True:
            end = yield from reader.through((self.value_end.rstrip(), self.value_end.strip()), emit)
            space = yield from reader.space()
            if tag := (yield from reader.accept(self.key_start, self.closing.split()[0])):
                return tag
            emit(end + space)

    def grammar(self, lark: Lark, tools: Mapping[str, Schema], several: bool) -> str:
        calls = (
            f"{lark.text(self.name_start)} {quote(name + self.name_end)} {self._arguments(lark, parameters)}"
            for name, parameters in tools.items()
        )
        return f"{either(calls)} {self._gap} {lark.text(self.closing)}"

    def write(self, name: str, arguments: Any) -> str:
        pairs = arguments.items() if isinstance(arguments, Mapping) else ()
        written = (f"{self.key_start}{key}{self._write_value(value)}{self.value_end}" for key, value in pairs)
        return "".join([*self.openings[:1], self.name_start, name, self.name_end, *written, self.closing])

    def _write_value(self, value: Any) -> str:
        return self.key_end + (value if isinstance(value, str) else to_json(value))

    @property
    def _gap(self) -> str:
        """GLM-4.5 puts a line break between tags, and later GLM models don't."""
        return "" if self.name_start else '"\\n"?'

    def _arguments(self, lark: Lark, parameters: Schema) -> str:
        start = f"{self._gap} {lark.text(self.key_start)}"
        fields = fields_of(parameters)
        if fields is None:
            return f"({start} /[^<>{self.key_end[0]}\\n]{{1,256}}/ {self._after_key(lark, {}, parameters)})*"
        members = [
            Member(f"{start} {quote(name)} {self._after_key(lark, schema, parameters)}", required)
            for name, schema, required in fields
        ]
        return lark.members(members, separator="")

    def _after_key(self, lark: Lark, schema: Any, root: Schema) -> str:
        middle = f" {self._gap} ".join(map(lark.text, re.findall(r"[^>]*>\n?", self.key_end)))
        return f"{middle} {self._value(lark, alternatives(schema, root), root)}"

    def _value(self, lark: Lark, options: list[Schema], root: Schema) -> str:
        strings = list(filter(_may_be_string, options))
        if any("const" not in option and not bare_string_regex(option) for option in strings):
            return lark.any_text_then(self.value_end)
        values = [lark.terminal(bare_string_regex(option)) for option in strings if "const" not in option]
        if constants := [option["const"] for option in strings if "const" in option]:
            values.append(lark.plain(constants))
        for option in (option for option in options if option not in strings):
            values.append(lark.json(option, root))
            if option["type"] in _AS_PYTHON_WRITES and ("const" not in option or option["const"] is None):
                values.append(_AS_PYTHON_WRITES[option["type"]])
        return f"{either(values)} {lark.text(self.value_end)}"


class FlaggedTags(Tags):
    """Here `key_end` is followed by `true">` for a string, and by `false">` for JSON."""

    def _read_key(self, reader: Reader, parameters: Schema) -> Reading[tuple[str, list[Schema]]]:
        key, options = yield from super()._read_key(reader, parameters)
        if (yield from reader.expect('true">', 'false">')) == 'true">':
            return key, [{"type": "string"}] if any(map(_may_be_string, options)) else options
        return key, [option for option in options if option.get("type") != "string"] or options

    def _write_value(self, value: Any) -> str:
        return self.key_end + (f'true">{value}' if isinstance(value, str) else f'false">{to_json(value)}')

    def _arguments(self, lark: Lark, parameters: Schema) -> str:
        """DeepSeek leaves a blank line where a call has no arguments."""
        return f'{super()._arguments(lark, parameters)} "\\n"?'

    def _after_key(self, lark: Lark, schema: Any, root: Schema) -> str:
        options = alternatives(schema, root)
        strings = list(filter(_may_be_string, options))
        values = [f"""{quote(self.key_end + 'true">')} {self._value(lark, strings, root)}"""] if strings else []
        if others := [lark.json(option, root) for option in options if option.get("type") != "string"]:
            values.append(f"""{quote(self.key_end + 'false">')} {either(others)} {lark.text(self.value_end)}""")
        return either(values)


@dataclass(frozen=True)
class Invocations(CallSyntax):
    """In this syntax one block encloses the calls, each on lines of its own."""

    openings: tuple[str, ...]
    call: Tags
    closing: str

    @property
    def markers(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*self.call.markers, self.closing)

    def read(self, reader: Reader, sink: Sink, opening: str) -> Reading[None]:
        while True:
            yield from self.call.read(reader, sink, opening)
            yield from reader.space()
            if not (yield from reader.peek(self.call.name_start)):
                yield from reader.accept(self.closing)
                return

    def grammar(self, lark: Lark, tools: Mapping[str, Schema], several: bool) -> str:
        call = lark.rule(f'{self.call.grammar(lark, tools, several)} "\\n"')
        return f'"\\n" {call}{"+" if several else ""} {lark.text(self.closing)}'

    def write(self, name: str, arguments: Any) -> str:
        return f"{self.openings[0]}\n{self.call.write(name, arguments)}\n{self.closing}"


def _may_be_string(option: Schema) -> bool:
    return option.get("type") in ("string", None)


def bare_string_regex(schema: Schema) -> str:
    """Returns the regex for an unquoted string with a maxLength or an anchored pattern, and otherwise "".

    The regex excludes line breaks and "<", which end the value.
    """
    pattern = schema.get("pattern")
    shortest, longest = int(schema.get("minLength", 0)), schema.get("maxLength")
    limits = [f"/[^<\\n]{{{shortest},{'' if longest is None else int(longest)}}}/"]
    if isinstance(pattern, str) and pattern.startswith("^") and pattern.endswith("$"):
        check_regexes(pattern)
        limits.append(f"/{regex_to_lark(pattern[1:-1], 'd')}/")
    elif longest is None:
        return ""
    return " & ".join(limits)
