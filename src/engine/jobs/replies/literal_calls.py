"""These tool call syntaxes write arguments as literals that are not JSON: Gemma 4's notation, and LFM's Python."""

import ast
import json
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from ..lark import COMMA, Lark, Member, either, quote
from .calls import CallSyntax, Schema, Sink, fields_of, inside_json_string, to_json
from .reader import Emit, Malformed, Reader, Reading
from .tagged_calls import alternatives, bare_string_regex

_MOST_NESTED = 64
_ATOM_END = re.compile(r"[\s,\]})]")
_KEY_END = re.compile(r"[:=,{}\[\]()<]")
_WORDS = {"True": "true", "False": "false", "None": "null"}
_SCALARS = {"boolean": '"true" | "false" | "True" | "False"', "null": '"null" | "None"'}
_ANY = [{"type": kind} for kind in ("string", "number", "boolean", "null", "array", "object")]
_GEMMA_QUOTE = '<|"|>'
# Neither notation quotes a key, so a key may hold any character that leaves its end certain. Other keys are quoted.
_KEYWORD = r"""[^=,()\s"']([^=,()\n]{0,254}[^=,()\s])?"""
_KEYWORD_END = re.compile(r"[=,()\n]")
_GEMMA_WORD = r"[^:,{}<\[(\s]([^:,{}<\n]{0,254}[^:,{}<\s])?"  # a key is such words, with colons between them
_GEMMA_KEY = re.compile(f"{_GEMMA_WORD}(:({_GEMMA_WORD})?)*")
_GEMMA_WORD_END = re.compile(r"[:,{}<\n]")
_GEMMA_MARK = re.compile(r"[:,{}<\[(]")
_GEMMA_VALUE = re.compile(r"\s*([{<\[(]|(-?[0-9][0-9.eE+-]*|[Tt]rue|[Ff]alse|null|None)\s*[,}])")
_LONGEST_SCALAR = 512


class _Literals(CallSyntax):
    """Both notations have JSON's brackets and numbers. Subclasses define their strings and keys."""

    quotes: tuple[str, ...]

    @abstractmethod
    def _read_string(self, reader: Reader, opening: str, emit: Emit) -> Reading[None]:
        """Parses a string after its opening quote, and emits its characters."""

    @abstractmethod
    def _string(self, lark: Lark, schema: Schema) -> str: ...

    @abstractmethod
    def _key(self, lark: Lark, name: str | None) -> str:
        """Returns the expression for a nested object's key and colon. A `name` of None matches any key."""

    @abstractmethod
    def _read_bare_key(self, reader: Reader, assign: str) -> Reading[str]:
        """Parses a key that has no quotes, and the `assign` after it."""

    def _matching_key(self, lark: Lark, pattern: str) -> str:
        """Returns the expression for a key that matches `pattern`, and its colon."""
        return f"({self._string(lark, {'type': 'string', 'pattern': pattern})}) /: ?/"

    def _read_members(self, reader: Reader, emit: Emit, assign: str, closing: str, depth: int = 0) -> Reading[None]:
        emit("{")
        separator = ""
        while (yield from _has_more(reader, closing, bool(separator))):
            pieces: list[str] = []
            if opening := (yield from reader.accept(*self.quotes)):
                yield from self._read_string(reader, opening, pieces.append)
                yield from reader.expect(assign)
            else:
                pieces.append((yield from self._read_bare_key(reader, assign)).strip())
            emit(f"{separator}{to_json(''.join(pieces))}: ")
            yield from self._read_value(reader, emit, depth + 1)
            separator = ", "
        emit("}")

    def _read_value(self, reader: Reader, emit: Emit, depth: int) -> Reading[None]:
        if depth > _MOST_NESTED:
            raise Malformed
        yield from reader.space()
        opening = yield from reader.accept("{", "[", "(", *self.quotes)
        if opening == "{":
            yield from self._read_members(reader, emit, ":", "}", depth)
        elif opening in ("[", "("):
            emit("[")
            separator = ""
            while (yield from _has_more(reader, "]" if opening == "[" else ")", bool(separator))):
                emit(separator)
                yield from self._read_value(reader, emit, depth + 1)
                separator = ", "
            emit("]")
        elif opening:
            emit('"')
            yield from self._read_string(reader, opening, lambda text: emit(inside_json_string(text)))
            emit('"')
        elif atom := (yield from reader.up_to(_ATOM_END)):
            emit(_WORDS.get(atom, atom))
        else:
            raise Malformed

    def _value(self, lark: Lark, schema: Any, root: Schema) -> str:
        name, new = lark.name_for((type(self), id(root), json.dumps(schema)))
        if new:
            options = [
                each for option in alternatives(schema, root) for each in ([option] if option.get("type") else _ANY)
            ]
            lark.define(name, " | ".join(self._typed_value(lark, option, root) for option in options))
        return name

    def _typed_value(self, lark: Lark, schema: Schema, root: Schema) -> str:
        match schema["type"]:
            case "string":
                return self._string(lark, schema)
            case "array":
                return f'"[" {self._items(lark, schema, root)} "]"'
            case "object":
                return f'"{{" {self._members(lark, schema, root, self._key)} "}}"'
            case "boolean" if "const" in schema:
                return lark.plain([str(schema["const"]), to_json(schema["const"])])
        return _SCALARS.get(schema["type"]) or lark.json(schema, root)

    def _items(self, lark: Lark, schema: Schema, root: Schema) -> str:
        if "prefixItems" in schema:
            return f" {COMMA} ".join(self._value(lark, item, root) for item in schema["prefixItems"])
        return _listed(self._value(lark, schema.get("items"), root), schema.get("minItems", 0), schema.get("maxItems"))

    def _members(self, lark: Lark, schema: Schema, root: Schema, key: Callable[[Lark, str | None], str]) -> str:
        fields = fields_of(schema)
        if fields is None:
            patterns = schema.get("patternProperties") if schema.get("additionalProperties") is False else None
            options = [
                f"{self._matching_key(lark, pattern)} {self._value(lark, values, root)}"
                for pattern, values in (patterns.items() if patterns and schema is not root else ())
            ] or [f"{key(lark, None)} {self._value(lark, schema.get('additionalProperties'), root)}"]
            return _listed(lark.rule(" | ".join(options)), schema.get("minProperties", 0), schema.get("maxProperties"))
        members = [
            Member(f"{key(lark, name)} {self._value(lark, each, root)}", needed) for name, each, needed in fields
        ]
        return lark.members(members, COMMA)


def _listed(item: str, least: int, most: int | None) -> str:
    least = int(least)
    if most is not None and most <= 1:
        return f"{item}{{{least},1}}" if most else ""
    items = f"{item} ({COMMA} {item}){{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
    return items if least else f"({items})?"


def _has_more(reader: Reader, closing: str, after_one: bool) -> Reading[bool]:
    if after_one and (yield from reader.expect(",", closing)) == closing:
        return False
    yield from reader.space()
    return not (yield from reader.accept(closing))


class Gemma(_Literals):
    """Gemma 4 writes <|tool_call>call:name{key:<|"|>text<|"|>,other:3}<tool_call|>."""

    openings = ("<|tool_call>",)
    markers = (_GEMMA_QUOTE, "<tool_call|>")
    quotes = (_GEMMA_QUOTE,)

    def read(self, reader: Reader, sink: Sink, opening: str) -> Reading[None]:
        yield from reader.expect("call:")
        sink.begin_call((yield from reader.word("{")).strip())
        yield from self._read_members(reader, sink.add_arguments, ":", "}")
        sink.end_call()
        yield from reader.space()
        yield from reader.accept("<tool_call|>")

    def _read_bare_key(self, reader: Reader, assign: str) -> Reading[str]:
        """A colon ends the key only if a value follows it, since the key may be one like og:title."""
        words = []
        while True:
            words.append((yield from reader.up_to(_GEMMA_WORD_END)))
            yield from reader.expect(assign)
            while not (mark := _GEMMA_MARK.search(ahead := reader.ahead(_LONGEST_SCALAR))):
                if reader.ended or len(ahead) == _LONGEST_SCALAR:
                    break
                yield
            if not mark or _GEMMA_VALUE.match(ahead):
                return assign.join(words)

    def _read_string(self, reader: Reader, opening: str, emit: Emit) -> Reading[None]:
        """Gemma escapes nothing, so a quote ends the string only if a separator or closing bracket follows it."""
        while True:
            yield from reader.through((opening,), emit)
            space = yield from reader.space()
            if (yield from reader.peek(",", ":", "}", "]")):
                return
            emit(opening + space)

    def grammar(self, lark: Lark, tools: Mapping[str, Schema], several: bool) -> str:
        calls = (
            f"{quote(f'call:{name}{{')} {self._members(lark, each, each, self._key)}" for name, each in tools.items()
        )
        return f'{either(calls)} "}}" {lark.text("<tool_call|>")}'

    def write(self, name: str, arguments: Any) -> str:
        written = self._write_value(arguments if isinstance(arguments, Mapping) else {})
        return f"<|tool_call>call:{name}{written}<tool_call|>"

    def _write_value(self, value: Any) -> str:
        if isinstance(value, Mapping):
            keys = (key if _GEMMA_KEY.fullmatch(key) else self._write_value(key) for key in map(str, value))
            return "{" + ",".join(f"{key}:{self._write_value(each)}" for key, each in zip(keys, value.values())) + "}"
        if isinstance(value, list | tuple):
            return f"[{','.join(map(self._write_value, value))}]"
        return f"{_GEMMA_QUOTE}{value}{_GEMMA_QUOTE}" if isinstance(value, str) else to_json(value)

    def _string(self, lark: Lark, schema: Schema) -> str:
        mark = lark.text(_GEMMA_QUOTE)
        if "const" in schema:
            return f"{mark} {quote(schema['const'])} {mark}"
        if regex := bare_string_regex(schema):
            return f"{mark} {lark.terminal(regex)} {mark}"
        return f"{mark} {lark.any_text_then(_GEMMA_QUOTE)}"

    def _key(self, lark: Lark, name: str | None) -> str:
        if name is None:
            word = lark.terminal(f"/{_GEMMA_WORD}/")
            return f'({word} (":" {word}?){{0,8}} | {self._string(lark, {})}) ":"'
        return quote(f"{name}:") if _GEMMA_KEY.fullmatch(name) else f'{self._string(lark, {"const": name})} ":"'

    def _matching_key(self, lark: Lark, pattern: str) -> str:
        """Gemma quotes a key only if it must."""
        if not (regex := bare_string_regex({"pattern": pattern})):
            return self._key(lark, None)
        bare = lark.terminal(regex + r" & /[^:=,{}\[\]()<\s]+/")
        return f'({bare} ":" | {super()._matching_key(lark, pattern)})'


class Python(_Literals):
    """LFM writes <|tool_call_start|>[name(key="text", other=3), ...]<|tool_call_end|>."""

    openings = ("<|tool_call_start|>",)
    markers = ("<|tool_call_end|>",)
    quotes = ('"', "'")

    def read(self, reader: Reader, sink: Sink, opening: str) -> Reading[None]:
        yield from reader.expect("[")
        more = True
        while more:
            sink.begin_call((yield from reader.word("(")).strip())
            yield from self._read_members(reader, sink.add_arguments, "=", ")")
            sink.end_call()
            more = yield from _has_more(reader, "]", after_one=True)
        yield from reader.space()
        yield from reader.accept("<|tool_call_end|>")

    def _read_bare_key(self, reader: Reader, assign: str) -> Reading[str]:
        key = yield from reader.up_to(_KEYWORD_END if assign == "=" else _KEY_END)
        yield from reader.expect(assign)
        return key

    def _read_string(self, reader: Reader, opening: str, emit: Emit) -> Reading[None]:
        while (yield from reader.through((opening, "\\"), emit)) != opening:
            code = yield from reader.characters(1)
            code += yield from reader.characters({"x": 2, "u": 4, "U": 8}.get(code, 0))
            if re.fullmatch("u[dD][89abAB]..", code) and (yield from reader.accept("\\u")):  # as JSON writes an emoji
                pair = _unescape(code) + _unescape("u" + (yield from reader.characters(4)))
                emit(pair.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
            else:
                emit(_unescape(code))

    def grammar(self, lark: Lark, tools: Mapping[str, Schema], several: bool) -> str:
        def keyword(lark: Lark, name: str | None) -> str:
            return f"/{_KEYWORD}=/" if name is None else quote(f"{_keyword(name)}=")

        call = lark.rule(
            either(f"{quote(f'{name}(')} {self._members(lark, each, each, keyword)}" for name, each in tools.items())
        )
        more = f'({COMMA} {call} ")")*' if several else ""
        return f'"[" {call} ")" {more} "]" {lark.text("<|tool_call_end|>")}'

    def _string(self, lark: Lark, schema: Schema) -> str:
        if "const" in schema:
            return lark.plain([to_json(schema["const"]), repr(schema["const"])])
        if regex := bare_string_regex(schema):
            single = lark.terminal(rf"{regex} & /[^'\\]*/")
            return f"""{lark.json(schema)} | "'" {single} "'" """
        if schema.keys() & {"minLength", "pattern", "format"}:
            return lark.json(schema)
        return rf"""{lark.json(schema)} | /'([^'\\\n]|\\['"\\nrt])*'/"""

    def _key(self, lark: Lark, name: str | None) -> str:
        return f"({self._string(lark, {'type': 'string'} if name is None else {'const': name})}) /: ?/"

    def write(self, name: str, arguments: Any) -> str:
        pairs = arguments.items() if isinstance(arguments, Mapping) else ()
        spelled = ", ".join(
            f"{_keyword(str(key))}={to_json(value) if isinstance(value, str) else repr(value)}" for key, value in pairs
        )
        return f"<|tool_call_start|>[{name}({spelled})]<|tool_call_end|>"


def _keyword(name: str) -> str:
    return name if re.fullmatch(_KEYWORD, name) else to_json(name)


def _unescape(code: str) -> str:
    if code in ("'", '"', "/", "\\"):
        return code
    if not re.fullmatch("[abfnrtv]|[xuU][0-9a-fA-F]+", code):
        return f"\\{code}"
    try:
        return str(ast.literal_eval(f"'\\{code}'"))
    except SyntaxError:
        raise Malformed from None
