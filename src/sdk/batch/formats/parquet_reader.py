"""How job format 2 reads and hashes a Parquet file, or a folder of them in the order of their names."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import pyarrow
import pyarrow.dataset
import pyarrow.parquet

from ....errors import InvalidRequest
from .text_reader import sha256_of

ROWS_AT_ONCE = 1024


def read_batches(path: Any, columns: list[str] | None = None) -> Iterator[Any]:
    """Reads one file without read-ahead, so that a large row group takes no more memory than a small one."""
    with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        yield from file.iter_batches(ROWS_AT_ONCE, columns=columns, use_threads=False)


class ParquetReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._reading():
            dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")
            self._parts = sorted(dataset.get_fragments(), key=lambda part: part.path)
            if not self._parts:
                raise InvalidRequest(f"{path} holds no Parquet file.")
            schemas = [dataset.schema, *(part.physical_schema for part in self._parts)]
            self.schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
            self.count: int = sum(part.metadata.num_rows for part in self._parts)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pyarrow.ArrowException, OSError) as error:
            raise InvalidRequest(f"{self._path} can't be read as Parquet ({str(error)[:300]}).") from error

    def sha256(self) -> str:
        files = [(part.path[len(str(self._path)) :], sha256_of(part.path)) for part in self._parts]
        return hashlib.sha256(msgspec.json.encode(files)).hexdigest()

    def batches(self, columns: list[str]) -> Iterator[Any]:
        """Yields record batches with these columns. A folder with a name such as year=2026 gives its files a column."""
        for part in self._parts:
            keys = pyarrow.dataset.get_partition_keys(part.partition_expression)
            with self._reading():
                for batch in read_batches(part.path, [name for name in columns if name in part.physical_schema.names]):
                    yield pyarrow.record_batch({name: self._column(batch, name, keys) for name in columns})

    def _column(self, batch: Any, name: str, keys: dict[str, Any]) -> Any:
        kind = self.schema.field(name).type
        if name in batch.schema.names:
            return batch[name].cast(kind)
        return pyarrow.repeat(pyarrow.scalar(keys.get(name), kind), len(batch))

    def rows(self, columns: list[str]) -> Iterator[dict[str, Any]]:
        for batch in self.batches(columns):
            for values in zip(*map(_as_values, batch.columns)):
                yield dict(zip(columns, values))


def _as_values(column: Any) -> list[Any]:
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):  # Python has no nanoseconds, and no year past 9999
        return list(column.cast(pyarrow.string()).to_pylist())
