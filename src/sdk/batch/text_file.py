"""Reads text as people save it: in any usual encoding, with any line endings, perhaps in gzip, as lines or as CSV."""

import codecs
import contextlib
import gzip
import hashlib
import json
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer

from ...engine.prompts.intake import MAX_CHARACTERS
from ...errors import InvalidRequest

_NOT_TEXT = {
    b"\x1f\x8b": "compressed twice",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zX": "compressed with xz",
    b"PK\x03\x04": "a workbook or a zip file",
    b"PAR1": "Parquet",
    b"\xd0\xcf": "a workbook",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_SAMPLE_BYTES = 2**16
_BROKEN_LINES_A_WHOLE_ONE = 10  # a code page seldom spells valid UTF-8, so a few such lines mean a damaged Unicode file


class Line(NamedTuple):
    number: int
    text: str  # without its line ending
    problem: str | None = None
    undecoded: bytes = b""  # the line as it is stored, if it is not in the file's encoding


class Record(NamedTuple):
    number: int  # of its first line
    fields: list[str]
    problem: str | None = None


def sha256_of(path: Path | str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(2**18):
            digest.update(chunk)
    return digest.hexdigest()


class TextFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise InvalidRequest(f"{path} is not a file. A job reads its input more than once, so it can't be a pipe.")
        self.sha256 = sha256_of(path)
        with path.open("rb") as file:
            self._open: Callable[..., Any] = gzip.open if file.read(2) == b"\x1f\x8b" else open
        with self._unpacking(), self._open(path, "rb") as file:
            start = file.read(4)
        for magic, kind in _NOT_TEXT.items():
            if start.startswith(magic):
                raise InvalidRequest(f"{path} is {kind}. Save it as JSON Lines, CSV or plain text, or as Parquet.")
        self.encoding: str = json.detect_encoding(start)

    @contextlib.contextmanager
    def _unpacking(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InvalidRequest(f"{self.path} is a truncated or damaged gzip file ({error}).") from error

    def use_encoding(self, encoding: str) -> None:
        try:
            "".encode(encoding)
        except (LookupError, TypeError):
            raise InvalidRequest(f'encoding={encoding!r} is unknown. Give one such as "cp1251" or "utf-8".') from None
        self.encoding = codecs.lookup(encoding).name

    def settle_encoding(self) -> None:
        """A file that is not Unicode is in the code page that Excel writes in the West, or is refused."""
        if self.encoding != "utf-8":
            return
        whole = broken = 0
        sample = bytearray()
        for line in self.lines():
            if line.undecoded:
                broken += 1
                sample += line.undecoded[: max(0, _SAMPLE_BYTES - len(sample))]
            elif not line.text.isascii():
                whole += 1
        if broken <= _BROKEN_LINES_A_WHOLE_ONE * whole:
            return
        if not charset_normalizer.from_bytes(bytes(sample), cp_isolation=["cp1252"]):
            raise InvalidRequest(
                f"{self.path} is neither Unicode nor cp1252. Save it as UTF-8, or say what it is with encoding= "
                '(--encoding), such as "cp1251" or "shift_jis".'
            )
        self.encoding = "cp1252"

    def lines(self) -> Iterator[Line]:
        """Only \\n and \\r end a line."""
        wide = self.encoding.startswith(("utf-16", "utf-32"))
        errors = "replace" if wide else "surrogateescape"
        with self._unpacking(), self._open(self.path, "rt", encoding=self.encoding, errors=errors) as file:
            for number, text in enumerate(iter(lambda: file.readline(2 * MAX_CHARACTERS), ""), 1):
                problem = None
                while len(text) == 2 * MAX_CHARACTERS and not text.endswith("\n"):
                    problem = f"is longer than {2 * MAX_CHARACTERS:,} characters"
                    text = file.readline(2 * MAX_CHARACTERS)
                undecoded = b""
                if _UNDECODED.search(text):
                    problem = problem or f"is not valid {self.encoding.removesuffix('-sig').upper()}"
                    undecoded = text.encode(self.encoding, "surrogateescape")
                # Files that were joined have a byte-order mark at each seam.
                yield Line(
                    number, "" if problem else text.removesuffix("\n").removeprefix("\ufeff"), problem, undecoded
                )

    def records(self, delimiter: str) -> Iterator[Record]:
        """A delimiter such as ", " also matches without its space.

        The csv module is not used because its limit on a field's size is one setting for the whole process.
        """
        lines = self.lines()
        put_back = deque[Line]()

        def next_line() -> Line | None:
            return put_back.popleft() if put_back else next(lines, None)

        unclosed_until = 0  # a quotation that is open before this line is known never to close
        while first := next_line():
            fields = list[list[str]]()
            taken = [first]
            quoted = _split(first.text, delimiter, fields, False)
            size = 0
            while quoted and first.number >= unclosed_until and size <= MAX_CHARACTERS and (line := next_line()):
                taken.append(line)
                size += len(line.text) + 1
                quoted = _split(line.text, delimiter, fields, True)
            if quoted is not False:
                unclosed_until = max(unclosed_until, taken[-1].number)
                put_back.extendleft(reversed(taken[1:]))
                yield Record(first.number, [], "has a quotation mark that is not closed")
            else:
                problem = next((line.problem for line in taken if line.problem), None)
                yield Record(first.number, ["".join(parts) for parts in fields], problem)


def _split(text: str, delimiter: str, fields: list[list[str]], continued: bool) -> bool | None:
    """Adds a line to `fields`, and returns whether it ends inside quotes. None if it can't continue the last."""
    at = 0
    quoted = continued
    if continued:
        fields[-1].append("\n")
    while True:
        if not quoted:
            fields.append([])
            quoted = text.startswith('"', at)
            if quoted:
                at += 1
        start, was_quoted = at, quoted
        while quoted:
            close = text.find('"', at)
            fields[-1].append(text[at:] if close < 0 else text[at:close])
            if close < 0:
                return True
            quoted = text.startswith('"', close + 1)
            at = close + 1
            if quoted:  # a doubled mark stands for one
                fields[-1].append('"')
                at += 1
        end = text.find(delimiter[0], at)
        rest = text[at:] if end < 0 else text[at:end]
        if was_quoted and rest.strip():
            if continued:
                return None
            fields[-1] = ['"', text[start:at]]  # it merely begins with a quotation
        fields[-1].append(rest if rest.strip() or not was_quoted else "")
        if end < 0:
            return False
        at = end + (len(delimiter) if text.startswith(delimiter, end) else 1)
        continued = False
