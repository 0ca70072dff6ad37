"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ...errors import InvalidRequest
from .grammar_limits import MAX_GRAMMAR_CHARACTERS, check_schema

# One optional space after each separator, so that a model can't go on writing whitespace.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}}
_MOST_IN_ANY_ORDER = 64  # the bits of a rule's parameter
COMMA = "/, ?/"


class Member(NamedTuple):
    expression: str
    required: bool


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Lark:
    """Methods add rules, and return expressions. `special` has the markers that are control tokens, with their ids."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self._special = special
        self._splitter = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")
        self._lines: list[str] = []
        self._names: dict[object, str] = {}
        self._size = 0

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def name_for(self, key: object) -> tuple[str, bool]:
        """A rule's name, and whether it is new and must be defined."""
        new = key not in self._names
        return self._names.setdefault(key, f"r{len(self._names)}"), new

    def define(self, head: str, body: str) -> None:
        self._size += len(body)
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise InvalidRequest(f"The schema, choices or tools take more than {MAX_GRAMMAR_CHARACTERS:,} characters.")
        self._lines.append(f"{head}: {body}")

    def rule(self, body: str, attributes: str = "") -> str:
        name, new = self.name_for((body, attributes))
        if new:
            self.define(name + attributes, body)
        return name

    def plain(self, options: Iterable[str]) -> str:
        """One of some texts, in which nothing is a control token."""
        return self.terminal(" | ".join(map(quote, options)))

    def terminal(self, body: str) -> str:
        name, new = self.name_for(body)
        if new:
            self.define(name.upper(), body)
        return name.upper()

    def text(self, text: str) -> str:
        pieces = filter(None, self._splitter.split(text))
        return " ".join(f"<[{self._special[each]}]>" if each in self._special else quote(each) for each in pieces)

    def any_text_then(self, marker: str) -> str:
        if marker in self._special:
            return f"/(?s:.+)/? {self.text(marker)}"
        return self.rule("/(?s:.*)/", f"[suffix={quote(marker)}]")

    def json(self, schema: Any, root: Mapping[str, Any] | None = None) -> str:
        """A value of a schema, or of a part of the schema `root`."""
        schema = dict(schema) if isinstance(schema, Mapping) else {}
        if root and '"$ref"' in json.dumps(schema):
            schema |= {name: root[name] for name in ("$defs", "definitions") if name in root}
        check_schema(schema)
        return self.rule(f"%json {json.dumps(schema | _LAYOUT)}")

    def members(self, members: list[Member], separator: str) -> str:
        """Each at most once. Models write arguments in any order, so that is allowed."""
        name, new = self.name_for((*members, separator))
        if new and len(members) > _MOST_IN_ANY_ORDER:
            self._in_order(name, members, separator)
        elif new:
            self._in_any_order(name, sorted(members, key=lambda member: not member.required), separator)
        return name

    def _in_any_order(self, name: str, members: list[Member], separator: str) -> None:
        """The rule's parameter has a bit for each member that has been written. The required ones are lowest."""
        required = sum(1 for member in members if member.required)
        rules = [self.rule(member.expression) for member in members]
        firsts = [f"{rule} {name}_rest::{1 << bit:#x}" for bit, rule in enumerate(rules)]
        self.define(name, " | ".join(firsts if required else ['""', *firsts]))
        later = [
            f"{separator} {rule} {name}_rest::set_bit({bit}) %if bit_clear({bit})" for bit, rule in enumerate(rules)
        ]
        if members:
            self.define(
                f"{name}_rest::_", " | ".join([f'"" %if is_ones([0:{required}])' if required else '""', *later])
            )

    def _in_order(self, name: str, members: list[Member], separator: str) -> None:
        first = rest = '""'
        for expression, required in reversed(members):
            written = f"{self.rule(expression)} {rest}"
            first = self.rule(written if required else f"{written} | {first}")
            rest = self.rule(f"{separator} {written}" if required else f"{separator} {written} | {rest}")
        self.define(name, first)
