"""A job's input as a Parquet file, or a folder of them in the order of their names."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import msgspec
import pyarrow
import pyarrow.dataset
import pyarrow.parquet

from ...errors import InvalidRequest
from .rows import Entry, Input, Source, column_key, first_missing
from .text_file import sha256_of

ROWS_AT_ONCE = 1024


def read_batches(path: Any, columns: list[str] | None = None) -> Iterator[Any]:
    """Without reading ahead, so that a large row group takes no more memory than a small one."""
    with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        yield from file.iter_batches(ROWS_AT_ONCE, columns=columns, use_threads=False)


class ParquetInput(Input):
    format = "parquet"
    has_messages = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        with self._reading():
            dataset = pyarrow.dataset.dataset(source.path, format="parquet", partitioning="hive")
            self._parts = sorted(dataset.get_fragments(), key=lambda part: part.path)
            if not self._parts:
                raise InvalidRequest(f"{source.path} holds no Parquet file.")
            schemas = [dataset.schema, *(part.physical_schema for part in self._parts)]
            self.schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
            self.count = sum(part.metadata.num_rows for part in self._parts)
        names, root = self.schema.names, len(str(source.path))
        by_messages = not source.column and not source.framing.template and not first_missing(["messages"], names)
        if missing := first_missing([*([] if by_messages else source.prompt_columns), *source.required_columns], names):
            raise InvalidRequest(f"{source.path} has no column {missing!r}. It has {str(names)[:300]}.")
        used = {*map(column_key, [*source.prompt_columns, self.id_column]), *(["messages"] if by_messages else [])}
        self._columns = [name for name in names if column_key(name) in used or name in self.kept(names)]
        files = [(part.path[root:], sha256_of(part.path)) for part in self._parts]
        self.sha256 = hashlib.sha256(msgspec.json.encode(files)).hexdigest()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pyarrow.ArrowException, OSError) as error:
            raise InvalidRequest(f"{self.source.path} can't be read as Parquet ({str(error)[:300]}).") from error

    def batches(self) -> Iterator[Any]:
        """The columns that the job uses. A folder's name such as year=2026 gives its files a column."""
        for part in self._parts:
            keys = pyarrow.dataset.get_partition_keys(part.partition_expression)
            with self._reading():
                for batch in read_batches(
                    part.path, [each for each in self._columns if each in part.physical_schema.names]
                ):
                    yield pyarrow.record_batch({name: self._column(batch, name, keys) for name in self._columns})

    def _column(self, batch: Any, name: str, keys: dict[str, Any]) -> Any:
        kind = self.schema.field(name).type
        if name in batch.schema.names:
            return batch[name].cast(kind)
        return pyarrow.repeat(pyarrow.scalar(keys.get(name), kind), len(batch))

    def entries(self) -> Iterator[Entry]:
        rows = (row for batch in self.batches() for row in _as_rows(batch))
        return (Entry(f"row {number}", row) for number, row in enumerate(rows, 1))

    def identity_of(self, entry: Entry) -> bytes:
        return msgspec.json.encode(entry.content, enc_hook=str)

    def columns_of(self, entry: Entry) -> dict[str, Any]:
        return dict(entry.content)


def _as_rows(batch: Any) -> Iterator[dict[str, Any]]:
    columns = [_as_values(column) for column in batch.columns]
    return (dict(zip(batch.schema.names, row)) for row in zip(*columns))


def _as_values(column: Any) -> list[Any]:
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):  # Python has no nanoseconds, and no year past 9999
        return list(column.cast(pyarrow.string()).to_pylist())
