"""A job's input as a sheet of a workbook. Each cell is the text that it shows, so a sheet reads like its CSV."""

import logging
from collections.abc import Iterator
from typing import Any

from ..fields import column_for
from .columns import Names, header_names
from .formats.format_3 import text_checksum
from .formats.sheet_reader import SheetReader
from .rows import Entry
from .source import Source
from .table_input import TableInput

logger = logging.getLogger("headrace")


class SheetInput(TableInput):
    format = "xlsx"
    has_typed_cells = False

    def __init__(self, source: Source) -> None:
        def is_header(cells: list[str]) -> bool:
            column, names = source.prompt_columns[0], Names(cells)
            return bool(column_for(column, names.has)) if source.framing.fields else names.has(column)

        self._reader = reader = SheetReader(source.path, source.sheet, is_header)
        self._header = reader.header.fields
        self._names = header_names(self._header)
        self._unnamed = set[str]()  # such a column counts only if it has content
        super().__init__(source, str(source.path), self._names)
        self._check_unique(Names(self._header), source.used_columns(Names(self._names)) + source.id_columns)
        self._survey()
        named = {name for name, own in zip(self._names, self._header) if own.strip()}
        self.kept_names = self.kept(Names(name for name in self._names if name in named or name in self._unnamed))
        self.skipped = reader.rows_above
        if rows := reader.uncalculated:
            logger.warning(
                "%s: %d rows, from row %d on, have formulas that were never calculated, and those cells are read as "
                "empty. Save the file with a spreadsheet program.", self.name, len(rows), min(rows)
            )  # fmt: skip
        if self.skipped:
            logger.warning(
                "%s: skipped %d rows above the header in row %d.", self.name, self.skipped, reader.header.number
            )

    def entries(self) -> Iterator[Entry]:
        header_checksum = text_checksum(self._header)
        for record in self._reader.rows():
            problem = "repeats the header" if len(self._header) > 1 and record.fields == self._header else None
            checksum = text_checksum(record.fields, header_checksum)
            yield Entry(f"row {record.number}", self._cells(record.fields), checksum, problem)

    def _cells(self, texts: list[str]) -> dict[str, str]:
        header = self._header + [""] * (len(texts) - len(self._header))
        if len(header) > len(self._names):
            self._names = header_names(header)
        cells = {}
        for name, own, text in zip(self._names, header, texts + [""] * len(header)):
            if text and not own.strip():
                self._unnamed.add(name)
            if text or own.strip():
                cells[name] = text
        return cells

    def _cell(self, value: Any) -> Any:
        return None if value == "" else value
