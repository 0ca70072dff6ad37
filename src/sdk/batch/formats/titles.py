"""How job format 5 tells a table's header from a title or note above it that happens to name the same column."""

from collections.abc import Callable

from .table_reader import TableReader
from .text_reader import Header, Record


def width(row: Record) -> int:
    return sum(1 for text in row.fields if text.strip())


def header_below(rows: list[Record], first: Record, is_header: Callable[[Record], bool]) -> Record | None:
    """Returns a later row that also names the column, if it and the next are wider than any row from `first` on."""
    below, widest = [row for row in rows if row.number > first.number and width(row)], width(first)
    for row, following in zip(below, [*below[1:], *below[-1:]]):
        if min(width(row), width(following)) > widest and is_header(row):
            return row
        widest = max(widest, width(row))
    return None


class TitledTableReader(TableReader):
    def header(self, format: str, column: str) -> Header:
        header = super().header(format, column)
        candidates = self.header_candidates() if header.has_column(column) else []
        for delimiter in dict.fromkeys(each.delimiter for each in candidates):
            rows = [each.record for each in candidates if each.delimiter == delimiter]
            if found := header_below(rows, header.record, lambda row: Header("", row).has_column(column)):
                return Header.of(delimiter, found)
        return header
