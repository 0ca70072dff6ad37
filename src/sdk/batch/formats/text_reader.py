"""How job format 2 divides a text file into rows. The file may have any line endings, and may be in gzip.

An output row refers to its input row only by index, so a change here would attach stored answers to other prompts.
"""

import contextlib
import gzip
import hashlib
import json
import re
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from ....errors import InvalidRequest

_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
UNDECODED = re.compile("[\udc80-\udcff]")
_HEADER_WITHIN = 32  # records
_MAX_RECORD = 2**24  # characters, after which an open quotation counts as unclosed
_MAX_LINE = 2**25  # characters


class Line(NamedTuple):
    number: int
    text: str  # without its line ending
    problem: str | None = None
    undecoded: bytes = b""  # the line as it is stored, if it is not in the file's encoding
    ending: str = "\n"


class Record(NamedTuple):
    number: int  # the line on which it starts
    fields: list[str]
    problem: str | None = None
    lines: Sequence[Line] = ()  # those of a record of CSV


class Header(NamedTuple):
    delimiter: str
    record: Record

    @classmethod
    def of(cls, delimiter: str, record: Record) -> "Header":
        if len(record.fields) == 1:
            return cls("\n", record)  # so that a comma is part of the prompt
        spaced = all(name.startswith(" ") for name in record.fields[1:])
        return cls(f"{delimiter} " if spaced else delimiter, record)

    def has_column(self, name: str) -> bool:
        return name.strip().casefold() in (field.strip().casefold() for field in self.record.fields)


def sha256_of(path: Path | str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(2**18):
            digest.update(chunk)
    return digest.hexdigest()


@contextlib.contextmanager
def unpacked(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    with path.open("rb") as raw:
        open_file: Any = gzip.open if raw.read(2) == b"\x1f\x8b" else open
    try:
        with open_file(path, mode, **options) as file:
            yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InvalidRequest(f"{path} is a truncated or damaged gzip file ({error}).") from error


def first_bytes(path: Path) -> bytes:
    """Returns the first 16 bytes, after any gzip is unpacked."""
    with unpacked(path, "rb") as file:
        return bytes(file.read(16))


def unicode_encoding(path: Path) -> str:
    """Tells UTF-8, UTF-16 and UTF-32 apart, by a byte-order mark or by where the zero bytes are."""
    return json.detect_encoding(first_bytes(path))


class TextReader:
    newline: str | None = None  # as `open` takes it
    lines_below = 0  # the lines after the table that were skipped and are not blank, once `rows` has reached the end

    def __init__(self, path: Path, encoding: str) -> None:
        self.path = path
        self.encoding = encoding

    def first_lines(self) -> list[str]:
        """Returns the first few lines that are not blank, stripped."""
        return list(islice((line.text.strip() for line in self.lines() if line.text.strip()), _HEADER_WITHIN))

    def guess_format(self, names_columns: bool) -> str:
        """`names_columns` says whether the job's options need the input to have columns."""
        if by_name := _SUFFIXES.get("." + self.path.name.lower().removesuffix(".gz").rpartition(".")[2]):
            return by_name
        if any(text.startswith('{"') for text in self.first_lines()[:1]):
            return "jsonl"
        return "csv" if names_columns else "lines"

    def header_candidates(self) -> list[Header]:
        return [Header(each, record) for each in ",;\t|" for record in islice(self.records(each), _HEADER_WITHIN)]

    def header(self, format: str, column: str) -> Header:
        """Finds the first record that names the column, split by the delimiter that gives it the most fields.

        Input that is empty or not CSV gets a header without fields, on line 0.
        """
        if format != "csv" or not self.first_lines():
            return Header(",", Record(0, []))
        candidates = self.header_candidates()
        found = [each for each in candidates if each.has_column(column)]
        return Header.of(*min(found or candidates, key=lambda each: (each.record.number, -len(each.record.fields))))

    def rows(self, format: str, header: Header) -> Iterator[Record]:
        """Yields the records that are a job's rows. Outside CSV, a line is a record with one field."""
        if format == "csv":
            records = (each for each in self.records(header.delimiter) if each.number > header.record.number)
        else:
            records = (Record(line.number, [line.text], line.problem) for line in self.lines())
        return (record for record in records if record.problem or any(text.strip() for text in record.fields))

    def lines(self) -> Iterator[Line]:
        """Only \\n and \\r end a line."""
        errors = "replace" if self.encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        with unpacked(self.path, "rt", encoding=self.encoding, errors=errors, newline=self.newline) as file:
            for number, text in enumerate(iter(lambda: file.readline(_MAX_LINE), ""), 1):
                problem = None
                while len(text) == _MAX_LINE and not text.endswith(("\n", "\r")):
                    problem = f"is longer than {_MAX_LINE:,} characters"
                    text = file.readline(_MAX_LINE)
                undecoded = b""
                if UNDECODED.search(text):
                    problem = problem or f"is not valid {self.encoding.removesuffix('-sig').upper()}"
                    undecoded = text.encode(self.encoding, "surrogateescape")
                yield self._line(number, text, problem, undecoded)

    def _line(self, number: int, text: str, problem: str | None, undecoded: bytes) -> Line:
        """Files that were concatenated have a byte-order mark at the start of each."""
        return Line(number, "" if problem else text.removesuffix("\n").removeprefix("\ufeff"), problem, undecoded)

    def records(self, delimiter: str) -> Iterator[Record]:
        """Parses the file as CSV. A delimiter such as ", " also matches without its space.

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
            while quoted and first.number >= unclosed_until and size <= _MAX_RECORD and (line := next_line()):
                fields[-1].append(taken[-1].ending)
                taken.append(line)
                size += len(line.text) + 1
                quoted = _split(line.text, delimiter, fields, True)
            if quoted is not False:
                unclosed_until = max(unclosed_until, taken[-1].number)
                put_back.extendleft(reversed(taken[1:]))
                yield Record(first.number, [], "has a quotation mark that is not closed", [first])
            else:
                problem = next((line.problem for line in taken if line.problem), None)
                yield Record(first.number, ["".join(parts) for parts in fields], problem, taken)


def _split(text: str, delimiter: str, fields: list[list[str]], continued: bool) -> bool | None:
    """Adds a line to `fields`. Returns whether it ends inside quotes, or None if it can't continue the open field."""
    at = 0
    quoted = continued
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
            fields[-1] = ['"', text[start:at]]  # an unquoted field that happens to begin with a quotation
        fields[-1].append(rest if rest.strip() or not was_quoted else "")
        if end < 0:
            return False
        at = end + (len(delimiter) if text.startswith(delimiter, end) else 1)
        continued = False
