"""A job's input as Arrow data: Parquet files, Arrow files, or a table in memory."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import pyarrow

from ...errors import InvalidRequest
from .formats.arrow_reader import ArrowReader
from .formats.format_3 import parquet_checksum
from .formats.parquet_reader import ParquetReader, rows_of
from .rows import Entry
from .source import Source
from .table_input import TableInput


class ArrowInput(TableInput):
    def __init__(self, source: Source, name: str, format: str, reader: ArrowReader | ParquetReader) -> None:
        super().__init__(source, name, reader.schema.names)
        self.format, self._reader = format, reader
        if repeated := next((each for each, count in Counter(self.used_names).items() if count > 1), None):
            raise InvalidRequest(f"{name} has several columns named {repeated!r}. Rename all but one.")
        if not self.used_names:  # every field has a default, and none has a column
            raise InvalidRequest(f"{name} has no column {source.prompt_columns[0]!r}.")
        if isinstance(reader, ParquetReader):
            self.sha256 = reader.sha256()
        self._survey()

    def _batches(self) -> Iterator[Any]:
        """Yields the columns that the job uses, with exactly the rows that it was opened with."""
        index = 0
        for batch in self._reader.batches(self.used_names):
            batch = batch[: self.count - index]
            for entry in _entries(batch, index):
                self.check_unchanged(index, entry)
                index += 1
            yield batch
        if index < self.count:
            self.check_unchanged(index, None)

    def arrow_columns(self) -> Iterator[tuple[int, Any, dict[str, Any]]]:
        for batch in self._batches() if self.count else [self._reader.schema.empty_table()]:
            ids = pyarrow.nulls(len(batch), pyarrow.string()) if self.id_name is None else batch[self.id_name]
            yield len(batch), ids, {name: batch[name] for name in self.kept_names}

    def entries(self) -> Iterator[Entry]:
        first = 0
        for batch in self._reader.batches(self.used_names):
            yield from _entries(batch, first)
            first += len(batch)


def _entries(batch: Any, first: int) -> Iterator[Entry]:
    return (Entry(f"row {number}", row, parquet_checksum(row)) for number, row in enumerate(rows_of(batch), first + 1))
