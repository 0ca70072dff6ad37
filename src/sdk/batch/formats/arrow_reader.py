"""How job format 5 reads Arrow data: IPC files and streams, and tables in memory."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.ipc

from ....errors import InvalidRequest
from .pandas_reader import PandasNotes

_ROWS_AT_ONCE = 256


class Part(NamedTuple):
    """One file or table. `read` yields its rows in pieces that have at least the given columns."""

    name: str
    schema: Any
    read: Callable[[list[str]], Iterator[Any]]


@contextlib.contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        raise InvalidRequest(f"{name} can't be read as Arrow data ({str(error)[:300]}).") from error


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with _reading(path), pyarrow.OSFile(str(path)) as file:  # a mapped file would count in the process's memory
        is_stream = file.read_at(6, 0) != b"ARROW1"
        file.seek(0)
        yield pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file)


def file_part(path: Path) -> Part:
    def read(columns: list[str]) -> Iterator[Any]:
        with _opened(path) as reader:
            is_stream = isinstance(reader, pyarrow.RecordBatchReader)
            yield from reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))

    with _opened(path) as reader:
        return Part(str(path), reader.schema, read)


def table_part(table: Any) -> Part:
    """Takes an Arrow table, a polars frame or a Hugging Face dataset. Only a slice at a time is converted."""

    def piece(columns: Any, start: int, count: int) -> Any:
        sliced = columns[start : start + count]
        return sliced.to_arrow() if hasattr(sliced, "to_arrow") else sliced

    def read(names: list[str]) -> Iterator[Any]:
        columns = table.select_columns(names) if hasattr(table, "select_columns") else table.select(names)
        return (piece(columns, start, _ROWS_AT_ONCE) for start in range(0, len(table), _ROWS_AT_ONCE))

    if hasattr(table, "with_format"):  # which also keeps a dataset from decoding its images
        table = table.with_format("arrow")
    return Part("The table", piece(table, 0, 0).schema, read)


def without_views(kind: Any) -> Any:
    """Replaces string and binary views, which polars writes, and from which Arrow can't take rows."""
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct([each.with_type(without_views(each.type)) for each in kind])
    if pyarrow.types.is_list(kind) or pyarrow.types.is_large_list(kind):
        make = pyarrow.list_ if pyarrow.types.is_list(kind) else pyarrow.large_list
        return make(kind.value_field.with_type(without_views(kind.value_type)))
    if pyarrow.types.is_dictionary(kind):
        return pyarrow.dictionary(kind.index_type, without_views(kind.value_type), kind.ordered)
    if pyarrow.types.is_string_view(kind):
        return pyarrow.large_string()
    return pyarrow.large_binary() if pyarrow.types.is_binary_view(kind) else kind


def _count_rows(part: Part) -> int:
    return sum(map(len, part.read(part.schema.names[:1])))


class ArrowReader:
    def __init__(self, parts: list[Part]) -> None:
        self._parts = [(part, PandasNotes(part.schema, partial(_count_rows, part))) for part in parts]
        schemas = [
            notes.applied_to(pyarrow.schema([each.with_type(without_views(each.type)) for each in part.schema]))
            for part, notes in self._parts
        ]
        with _reading(parts[0].name):
            self.schema = pyarrow.unify_schemas(schemas, promote_options="permissive") if parts[1:] else schemas[0]

    def batches(self, columns: list[str]) -> Iterator[Any]:
        """Yields tables with these columns. A file that lacks one has nulls in it."""
        kinds = {name: self.schema.field(name).type for name in columns}
        for part, notes in self._parts:
            stored = set(part.schema.names)
            wholes = part.read([name for name in columns if name in stored] or part.schema.names[:1])
            pieces = (whole.slice(at, _ROWS_AT_ONCE) for whole in wholes for at in range(0, len(whole), _ROWS_AT_ONCE))
            filled = (
                {name: piece[name] if name in stored else pyarrow.nulls(len(piece)) for name in columns}
                for piece in pieces
            )
            with _reading(part.name):
                for batch in notes.restore(filled, columns):
                    yield pyarrow.table({name: batch[name].cast(kind) for name, kind in kinds.items()})
