"""A job's input as a Parquet file, or a folder of them."""

from collections.abc import Iterator
from typing import Any

from ...errors import InvalidRequest
from .formats.parquet_reader import ParquetReader
from .rows import Entry, Input, Source, column_key, first_missing


class ParquetInput(Input):
    format = "parquet"
    has_messages = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._reader = ParquetReader(source.path)
        self.schema = self._reader.schema
        self.count = self._reader.count
        names = self.schema.names
        by_messages = not source.column and not source.framing.template and not first_missing(["messages"], names)
        if missing := first_missing([*([] if by_messages else source.prompt_columns), *source.required_columns], names):
            raise InvalidRequest(f"{source.path} has no column {missing!r}. It has {str(names)[:300]}.")
        used = {*map(column_key, [*source.prompt_columns, self.id_column]), *(["messages"] if by_messages else [])}
        self._columns = [name for name in names if column_key(name) in used or name in self.kept(names)]
        self.sha256 = self._reader.sha256()

    def batches(self) -> Iterator[Any]:
        """Yields record batches with the columns that the job uses."""
        return self._reader.batches(self._columns)

    def entries(self) -> Iterator[Entry]:
        return (Entry(f"row {number}", row) for number, row in enumerate(self._reader.rows(self._columns), 1))

    def columns_of(self, entry: Entry) -> dict[str, Any]:
        return dict(entry.content)
