"""The reader gives parsers incremental access to text that arrives in pieces.

Each parsing method is a generator that yields while it needs more text, and makes no decision that more text could
change. A parser built from them therefore gives the same result however the text is split.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

_Value = TypeVar("_Value")
Reading: TypeAlias = Generator[None, None, _Value]
Emit: TypeAlias = Callable[[str], object]

_NOT_SPACE = re.compile(r"\S")


class Malformed(Exception):
    """Text that began like a tool call turned out not to be one."""


class Reader:
    def __init__(self) -> None:
        self.ended = False
        self.log: list[str] = []  # the text consumed since the parser last cleared this list
        self._text = ""
        self._at = 0

    def push(self, text: str) -> None:
        self._text = self.unread + text
        self._at = 0

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    def ahead(self, count: int) -> str:
        """Returns up to `count` characters of the unread text."""
        return self._text[self._at : self._at + count]

    def _take_to(self, end: int) -> str:
        piece = self._text[self._at : end]
        self._at = end
        self.log.append(piece)
        return piece

    def _may_become(self, at: int, options: tuple[str, ...]) -> bool:
        left = len(self._text) - at
        return not self.ended and any(left < len(each) and each.startswith(self._text[at:]) for each in options)

    def peek(self, *options: str) -> Reading[str | None]:
        """Returns the longest option that comes next, without consuming it."""
        while self._may_become(self._at, options):
            yield
        return max((each for each in options if self._text.startswith(each, self._at)), key=len, default=None)

    def accept(self, *options: str) -> Reading[str | None]:
        found = yield from self.peek(*options)
        if found:
            self._take_to(self._at + len(found))
        return found

    def expect(self, *options: str) -> Reading[str]:
        """Consumes any whitespace and then one of the options, or raises Malformed."""
        yield from self.space()
        found = yield from self.accept(*options)
        if not found:
            raise Malformed
        return found

    def _emit_up_to(self, pattern: re.Pattern[str], emit: Emit) -> Reading[None]:
        while not (match := pattern.search(self._text, self._at)) and not self.ended:
            emit(self._take_to(len(self._text)))
            yield
        emit(self._take_to(match.start() if match else len(self._text)))

    def up_to(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Consumes and returns the text before the first character that matches, or up to the end."""
        pieces: list[str] = []
        yield from self._emit_up_to(pattern, pieces.append)
        return "".join(pieces)

    def space(self) -> Reading[str]:
        return self.up_to(_NOT_SPACE)

    def emit_space(self, emit: Emit) -> Reading[None]:
        return self._emit_up_to(_NOT_SPACE, emit)

    def until(self, markers: tuple[str, ...], emit: Emit) -> Reading[str | None]:
        """Emits the text before the first marker, and returns that marker unconsumed, or None at the end of the
        text."""
        longest = max(map(len, markers), default=0)
        while True:
            text = self._text
            first = min((at for each in markers if (at := text.find(each, self._at)) >= 0), default=len(text))
            undecided = range(max(self._at, len(text) - longest + 1), first)
            safe = next((at for at in undecided if self._may_become(at, markers)), first)
            if piece := self._take_to(safe):
                emit(piece)
            if safe == first < len(text):
                return (yield from self.peek(*markers))
            if self.ended:
                return None
            yield

    def through(self, markers: tuple[str, ...], emit: Emit) -> Reading[str]:
        """Works like `until`, but consumes the marker, and raises Malformed if there is none."""
        marker = yield from self.until(markers, emit)
        if not marker:
            raise Malformed
        self._take_to(self._at + len(marker))
        return marker

    def word(self, *markers: str) -> Reading[str]:
        """Returns the text before the first marker, and consumes both."""
        pieces: list[str] = []
        yield from self.through(markers, pieces.append)
        return "".join(pieces)

    def characters(self, count: int) -> Reading[str]:
        while len(self._text) < self._at + count:
            if self.ended:
                raise Malformed
            yield
        return self._take_to(self._at + count)

    def quoted(self, quote: str, emit: Emit) -> Reading[None]:
        """Emits a backslash-escaped string verbatim, from after its opening quote through its closing one."""
        while (mark := (yield from self.through((quote, "\\"), emit))) != quote:
            emit(mark + (yield from self.characters(1)))
        emit(quote)

    def bracketed(self, emit: Emit) -> Reading[None]:
        """Emits a JSON object, array or string verbatim."""
        depth = 0
        mark = yield from self.expect('"', "{", "[")
        while True:
            emit(mark)
            if mark == '"':
                yield from self.quoted(mark, emit)
            else:
                depth += 1 if mark in "{[" else -1
            if not depth:
                return
            mark = yield from self.through(('"', "{", "}", "[", "]"), emit)
