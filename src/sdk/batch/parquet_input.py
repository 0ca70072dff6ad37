"""A job's input as a Parquet file, or a folder of them."""

from collections.abc import Iterator
from typing import Any

from ...errors import InvalidRequest
from ..framing import without_padding
from .columns import Names, column_key
from .formats.format_3 import parquet_checksum
from .formats.pandas_reader import PandasReader
from .formats.parquet_reader import ParquetReader, rows_of
from .rows import Entry, Input, Source


class ParquetInput(Input):
    format = "parquet"
    _reader_type: type[ParquetReader] = PandasReader

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._reader = self._reader_type(source.path)
        self.schema = self._reader.schema
        names = Names(self.schema.names)
        self.has_messages = not source.is_data and names.first("messages") is not None
        required = [*(source.image_columns if self.has_messages else source.prompt_columns), *source.id_columns]
        if missing := names.first_missing(required + source.listed_columns):
            raise InvalidRequest(f"{source.path} has no column {missing!r}. It has {str(names.all)[:300]}.")
        self._check_unique(names, required)
        self.kept_names, self.id_name = self.kept(names), names.first(self.id_column)
        used = [*source.prompt_columns, self.id_column, *self.kept_names, *(["messages"] if self.has_messages else [])]
        keys = set(map(column_key, used))
        self._columns = [name for name in names.all if column_key(name) in keys]
        self.sha256 = self._reader.sha256()
        self.checksums.extend(entry.checksum for entry in self.entries())

    def batches(self) -> Iterator[Any]:
        """Yields record batches with the columns that the job uses, and exactly the rows that it was opened with."""
        index = 0
        for batch in self._reader.batches(self._columns):
            batch = batch[: self.count - index]
            for entry in _entries(batch, index):
                self.check_unchanged(index, entry)
                index += 1
            yield batch
        if index < self.count:
            self.check_unchanged(index, None)

    def entries(self) -> Iterator[Entry]:
        first = 0
        for batch in self._reader.batches(self._columns):
            yield from _entries(batch, first)
            first += len(batch)

    def columns_of(self, entry: Entry) -> dict[str, Any]:
        return dict(entry.content)

    def _cell(self, value: Any) -> Any:
        return without_padding(value)


def _entries(batch: Any, first: int) -> Iterator[Entry]:
    return (Entry(f"row {number}", row, parquet_checksum(row)) for number, row in enumerate(rows_of(batch), first + 1))
