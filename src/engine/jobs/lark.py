"""This module builds grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ...errors import InvalidRequest
from .grammar_limits import MAX_GRAMMAR_CHARACTERS, check_schema

# JSON may have only one optional space after each separator, so that a model can't generate whitespace forever.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}}
_MOST_IN_ANY_ORDER = 64  # a rule's parameter has 64 bits, one for each member
COMMA = "/, ?/"


class Member(NamedTuple):
    expression: str
    required: bool


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Lark:
    """This builder's methods add rules to a grammar, and return expressions that refer to them.

    `special` maps the markers that are special tokens to their ids.
    """

    def __init__(self, special: Mapping[str, int]) -> None:
        self._special = special
        self._splitter = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")
        self._lines: list[str] = []
        self._names: dict[object, str] = {}
        self._size = 0

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def name_for(self, key: object) -> tuple[str, bool]:
        """Returns the name of the rule for `key`, and whether that rule is new and must be defined."""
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
        """Matches any one of the strings, as ordinary text with no special tokens."""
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
        if special := self._splitter.search(marker):  # the text runs up to that token, and so has what precedes it
            text = self.terminal(f"/(?s:.*)/ {quote(marker[: special.start()])}")
            return f"{text} {self.text(marker[special.start() :])}"
        return self.rule("/(?s:.*)/", f"[suffix={quote(marker)}]")

    def json(self, schema: Any, root: Mapping[str, Any] | None = None) -> str:
        """Matches a JSON value of `schema`. If that is part of a larger schema, `root` supplies the definitions."""
        schema = dict(schema) if isinstance(schema, Mapping) else {}
        if root and '"$ref"' in json.dumps(schema):
            schema |= {name: root[name] for name in ("$defs", "definitions") if name in root}
        check_schema(schema)
        return self.rule(f"%json {json.dumps(schema | _LAYOUT)}")

    def members(self, members: list[Member], separator: str) -> str:
        """Matches each member at most once. Up to 64 members may come in any order, as models write arguments."""
        name, new = self.name_for((*members, separator))
        if new and len(members) > _MOST_IN_ANY_ORDER:
            self._in_order(name, members, separator)
        elif new:
            self._in_any_order(name, sorted(members, key=lambda member: not member.required), separator)
        return name

    def _in_any_order(self, name: str, members: list[Member], separator: str) -> None:
        """The rule's parameter has a bit for each member already written. Required members take the lowest bits."""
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
