"""How job format 3 divides a text file into rows, as its differences from format 2. The same rule holds: no change."""

import re
from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from .text_reader import Header, Line, Record, TextReader

_FENCE = re.compile(r"\s*```+\s*\w*\s*")  # of a code block in Markdown


class TableReader(TextReader):
    """The format "tsv" is tab-separated text in which a quotation mark is an ordinary character."""

    newline = ""  # a line ending inside a quoted cell stays as it is

    def __init__(self, path: Path, encoding: str, format: str) -> None:
        super().__init__(path, encoding)
        self._has_quoting = format != "tsv"
        if format in ("csv", "tsv") and any(line.ending == "\n" for line in islice(self.lines(), 1)):
            self.newline = "\n"  # pandas leaves a cell with a lone \r unquoted in such a file

    def _line(self, number: int, text: str, problem: str | None, undecoded: bytes) -> Line:
        """A line with an invalid byte keeps its quotation marks, which say where its row ends."""
        content = text.rstrip("\r\n")
        return Line(number, content.removeprefix("\ufeff"), problem, undecoded, text[len(content) :])

    def records(self, delimiter: str) -> Iterator[Record]:
        if self._has_quoting:
            return super().records(delimiter)
        return (Record(line.number, line.text.split("\t"), line.problem, [line]) for line in self.lines())

    def header(self, format: str, column: str) -> Header:
        header = super().header("csv" if format == "tsv" else format, column)
        if not header.has_column(column) or any(name.strip() for name in header.record.fields[1:]):
            return header
        # A title may be the column's name. Then the next record names it too, and has the shape of those after it.
        below = [
            each
            for each in self.header_candidates()
            if each.record.number > header.record.number and width(each.record)
        ]
        for first in (each for each in below if each.record.number == below[0].record.number):
            widths = {len(each.record.fields) for each in below if each.delimiter == first.delimiter}
            if first.has_column(column) and width(first.record) > 1 and len(widths) == 1:
                return Header.of(*first)
        return header

    def rows(self, format: str, header: Header) -> Iterator[Record]:
        if format in ("csv", "tsv"):
            return self._table_rows(header)
        rows = super().rows(format, header)
        return (each for each in rows if not _FENCE.fullmatch(each.fields[0])) if format == "jsonl" else rows

    def _table_rows(self, header: Header) -> Iterator[Record]:
        """A row of empty cells keeps its place, so that the later rows keep their indices.

        Such rows at the very end are a spreadsheet's padding. A blank line is a row only if there is one column.
        """
        if not header.record.number:
            return
        above = islice(self.lines(), header.record.number - 1)
        is_fenced = sum(1 for line in above if _FENCE.fullmatch(line.text)) % 2 == 1
        has_one_column = len(header.record.fields) == 1
        empty = array("q")  # the line numbers of the empty rows since the last that had content
        records = (each for each in self.records(header.delimiter) if each.number > header.record.number)
        for record in records:
            text = record.lines[0].text
            if is_fenced and _FENCE.fullmatch(text):
                break
            if has_one_column or record.problem or text.strip(header.delimiter + " "):
                yield from (Record(number, []) for number in empty)
                del empty[:]
                yield record
            elif header.delimiter[0] in text:
                empty.append(record.number)
        self.lines_below = len(empty) + sum(1 for each in records for line in each.lines if line.text.strip())


def width(row: Record) -> int:
    return sum(1 for text in row.fields if text.strip())
