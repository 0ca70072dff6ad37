"""How job format 5 divides a JSON array into rows. It holds one item at a time, however long the array is."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from ....errors import InvalidRequest
from .text_reader import UNDECODED, Header, Record, TextReader, unpacked

_CHUNK = 2**16  # characters
_MAX_ITEM = 2**25  # characters
_OPENING = r"[\s\ufeff]*(?:(?://|#).*\n\s*)*(?:```\w*\s*)?\["  # comment lines and a Markdown fence may come first
_SPACE = re.compile(r"\s*")


class _Scanner:
    """A window on the file, which grows until the next item is whole in it."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._text = ""
        self._at = 0
        self._lines_before = 0
        self._repeated: list[str] = []
        self._decoder = json.JSONDecoder(strict=False, object_pairs_hook=self._object)

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content = dict(pairs)
        if len(content) < len(pairs):
            self._repeated.append(Counter(key for key, _ in pairs).most_common(1)[0][0])
        return content

    def _read_more(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self._text) - self._at))
        if more:
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def line(self, at: int | None = None) -> int:
        return 1 + self._lines_before + self._text.count("\n", 0, self._at if at is None else at)

    def take(self, pattern: str) -> bool:
        """Skips white space, and then what a short pattern matches, if it does."""
        while (space := _SPACE.match(self._text, self._at)) and len(self._text) - space.end() < 64:
            self._at = space.end()
            if not self._read_more():
                break
        match = re.compile(rf"\s*(?:{pattern})").match(self._text, self._at)
        self._at = match.end() if match else self._at
        return bool(match)

    def item(self) -> tuple[str, str | None]:
        """Returns the next item in one spelling, whatever its layout, and what is wrong with it."""
        self.take("")
        while True:
            self._repeated.clear()
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError:
                if len(self._text) - self._at > _MAX_ITEM or not self._read_more():
                    raise
                continue
            if len(self._text) - end > 2 or not self._read_more():  # a number may go on past the window
                break
        problem = "has a byte that is not valid text" if UNDECODED.search(self._text, self._at, end) else None
        if self._repeated:
            problem = f"not valid JSON (the key {self._repeated[0][:80]!r} is repeated)"
        self._at = end
        return json.dumps(value), problem


class JsonArrayReader(TextReader):
    def _open(self) -> Any:
        errors = "replace" if self.encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        return unpacked(self.path, "rt", encoding=self.encoding, errors=errors)

    def is_array(self) -> bool:
        """Under another name than .json, only an array of objects counts, since a line of text may begin with `[`."""
        with self._open() as file:
            start = file.read(4096)
        is_named = self.path.name.lower().removesuffix(".gz").endswith(".json")
        return bool(re.match(_OPENING if is_named else _OPENING + r'\s*\{\s*"', start))

    def rows(self, format: str, header: Header) -> Iterator[Record]:
        """Yields each item as a record with one field, numbered from 1. A comma may follow the last."""
        with self._open() as file:
            scanner, number = _Scanner(file), 0
            try:
                if not scanner.take(_OPENING):
                    raise ValueError("it does not begin with [")
                while not scanner.take(r"\]"):
                    text, problem = scanner.item()
                    number += 1
                    yield Record(number, [text], problem)
                    if not scanner.take(r",|(?=\])"):
                        raise ValueError(f"item {number:,} is followed by neither a comma nor ]")
                scanner.take("```")
                if not scanner.take(r"\Z"):
                    raise ValueError("more text follows the array")
            except (ValueError, RecursionError) as error:
                if isinstance(error, InvalidRequest):
                    raise
                line, cause = scanner.line(getattr(error, "pos", None)), getattr(error, "msg", error)
                raise InvalidRequest(f"{self.path} is not a valid JSON array. See line {line:,}: {cause}.") from None
