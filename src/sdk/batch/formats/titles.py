"""How job format 5 tells a table's header from a title or note above it that happens to name the same column."""

from collections.abc import Callable

from .table_reader import TableReader, width
from .text_reader import Header, Record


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
            found = header_below(rows, header.record, lambda row: Header("", row).has_column(column))
            if found and _starts_a_table(found, rows):
                return Header.of(delimiter, found)
        return header


def _starts_a_table(header: Record, rows: list[Record]) -> bool:
    """A file of one column may have unquoted sentences. Their commas are followed by spaces, and differ in number."""
    sizes = {len(row.fields) for row in rows if row.number >= header.number and width(row)}
    return len(sizes) == 1 and not any(name.startswith(" ") for name in header.fields)
