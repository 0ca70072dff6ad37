"""How job formats 2 and 3 read and hash a Parquet file, or a folder of them in the order of their names."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import pyarrow
import pyarrow.dataset
import pyarrow.parquet

from ....errors import InvalidRequest
from .text_reader import sha256_of

ROWS_AT_ONCE = 1024
_BYTES_AT_ONCE = 2**25  # fewer rows are read at once where they are large, as those with images are
_NOTES = (".md", ".txt", ".json", ".yaml", ".yml", ".py", ".pdf", ".crc", "license", "readme", "notice")
_IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")


def read_batches(path: Any, columns: list[str] | None = None) -> Iterator[Any]:
    """Reads one file without read-ahead, so that a large row group takes no more memory than a small one."""
    with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        rows = min(ROWS_AT_ONCE, 1 + _BYTES_AT_ONCE // max(row_bytes, 1))
        yield from file.iter_batches(rows, columns=columns, use_threads=False)


class ParquetReader:
    def __init__(self, path: Path, listed: list[Path] | None = None) -> None:
        """`listed` names the files to read under the folder `path`."""
        self._path = path
        with self._reading():
            files: Any = path
            folder = str(path) if path.is_dir() else None
            if folder:
                files = list(map(str, listed)) if listed else _parquet_files(path)
            dataset = self._dataset(
                partial(pyarrow.dataset.dataset, files, format="parquet", partition_base_dir=folder)
            )
            self._parts = sorted(dataset.get_fragments(), key=lambda part: part.path)
            if not self._parts:
                raise InvalidRequest(f"{path} holds no Parquet file.")
            schemas = [dataset.schema, *(part.physical_schema for part in self._parts)]
            self.schema = pyarrow.unify_schemas(schemas, promote_options="permissive")

    def _dataset(self, open_with: Callable[..., Any]) -> Any:
        return open_with(partitioning="hive")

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
        kinds = {name: self.schema.field(name).type for name in columns}
        for part in self._parts:
            with self._reading():
                for batch in self._batches_of(part, columns):
                    yield pyarrow.record_batch({name: batch[name].cast(kind) for name, kind in kinds.items()})

    def _batches_of(self, part: Any, columns: list[str]) -> Iterator[dict[str, Any]]:
        keys, stored = pyarrow.dataset.get_partition_keys(part.partition_expression), set(part.physical_schema.names)
        for batch in read_batches(part.path, [name for name in columns if name in stored]):
            yield {name: self._column(batch, name, stored, keys) for name in columns}

    def _column(self, batch: Any, name: str, stored: set[str], keys: dict[str, Any]) -> Any:
        if name in stored:
            return batch[name]
        return pyarrow.repeat(pyarrow.scalar(keys.get(name), self.schema.field(name).type), len(batch))

    def rows(self, columns: list[str]) -> Iterator[dict[str, Any]]:
        return (row for batch in self.batches(columns) for row in rows_of(batch))


def _parquet_files(folder: Path) -> list[str]:
    """Leaves out a folder's notes, such as a dataset's card. Rows in another format are never passed over."""
    files = []
    for name in pyarrow.dataset.dataset(folder, pyarrow.schema([]), format="parquet").files:
        with open(name, "rb") as file:
            is_parquet = file.read(4) == b"PAR1" or name.lower().endswith((".parquet", ".pq"))
        if is_parquet:
            files.append(name)
        elif not name.lower().endswith(_NOTES + _IMAGES):
            raise InvalidRequest(f"{name} is not Parquet. A folder is read only if all its rows are in Parquet files.")
    return files


def rows_of(batch: Any) -> Iterator[dict[str, Any]]:
    names = batch.schema.names
    return (dict(zip(names, values)) for values in zip(*map(_as_values, names, batch.columns)))


def _as_values(name: str, column: Any) -> list[Any]:
    with contextlib.suppress(ValueError, OverflowError):  # Python has no nanoseconds, and no year past 9999
        return list(column.to_pylist())
    try:
        return list(column.cast(pyarrow.string()).to_pylist())
    except (ValueError, pyarrow.ArrowException) as error:
        raise InvalidRequest(f"The column {name!r} has a value that can't be read ({str(error)[:200]}).") from None
