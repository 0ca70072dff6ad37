"""A job's input as Python objects in memory: a pandas frame, a mapping of columns, or a list of rows."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy

from ...errors import InvalidRequest
from ..fields import as_plain
from ..framing import is_null
from .columns import Names, header_names
from .formats.format_5 import object_checksum
from .rows import Entry
from .source import Source
from .table_input import TableInput

_ROWS_AT_ONCE = 256


class _Column:
    """One field of a list of rows, which can be sliced like a frame's column."""

    def __init__(self, rows: Sequence[Mapping[Any, Any]], name: Any) -> None:
        self._rows, self._name = rows, name

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, part: slice) -> list[Any]:
        return [row.get(self._name) for row in self._rows[part]]


def _columns(table: Any) -> list[tuple[Any, Any]]:
    """Returns each column's name and cells. A named level of a pandas index is a column."""
    if isinstance(table, Sequence):
        return [(name, _Column(table, name)) for name in dict.fromkeys(name for row in table for name in row)]
    if isinstance(table, Mapping):
        # The values of a DatasetDict are tables, which have `num_rows`.
        are_columns = all(
            isinstance(each, Sized) and not isinstance(each, str | Mapping) and not hasattr(each, "num_rows")
            for each in table.values()
        )
        if not are_columns or len(set(map(len, table.values()))) > 1:
            raise InvalidRequest("A mapping must hold columns of one length. Of a DatasetDict, pass one split.")
        return list(table.items())
    levels = [name for name in table.index.names if name is not None and name not in table.columns]
    return [*((name, table.index.get_level_values(name).to_series()) for name in levels), *table.items()]


def _plain(value: Any) -> Any:
    """Turns numpy's values into Python's, and each kind of missing value into None."""
    if type(value) in (str, int):
        return value
    if isinstance(value := as_plain(value), Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if is_null(value) else value


def _as_image(cell: Any) -> Any:
    """Ray Data holds a decoded image as a tensor of bytes, in a form for each kind of batch."""
    pixels = cell.to_numpy() if hasattr(cell, "to_numpy") else cell.as_py() if hasattr(cell, "as_py") else cell
    if isinstance(pixels, numpy.ndarray) and pixels.dtype == numpy.uint8 and pixels.shape[2:] in ((), (3,), (4,)):
        from PIL import Image

        return Image.fromarray(pixels) if pixels.ndim > 1 else pixels.tobytes()
    return pixels


class ObjectInput(TableInput):
    format = "objects"

    def __init__(self, source: Source, table: Any) -> None:
        columns = _columns(table)
        given = [str(name) for name, _ in columns]
        names = given if len(set(given)) == len(given) else header_names(given)
        self._columns = {name: cells for name, (_, cells) in zip(names, columns)}
        self._image_names = Names(source.image_columns)
        self._is_pandas = hasattr(table, "iloc")
        self._length = len(columns[0][1]) if columns else 0
        # An empty list has no names, and lacks none.
        names = names or [*source.prompt_columns, *source.id_columns, *source.listed_columns]
        super().__init__(source, "The table", names)
        self._check_unique(Names(given), source.used_columns(Names(names)) + source.id_columns)
        self._survey()

    def entries(self) -> Iterator[Entry]:
        for start in range(0, self._length, _ROWS_AT_ONCE):
            end = min(start + _ROWS_AT_ONCE, self._length)
            parts = {name: self._slice(name, start, end) for name in self.used_names}
            for offset in range(end - start):
                place = f"row {start + offset + 1}"
                try:
                    row = {name: _plain(cells[offset]) for name, cells in parts.items()}
                    yield Entry(place, row, object_checksum(row))
                except (RecursionError, OSError, IndexError) as error:  # such as a damaged image
                    yield Entry(place, {}, 0, f"can't be read ({str(error)[:200]})")

    def _slice(self, name: str, start: int, end: int) -> list[Any]:
        column = self._columns[name]
        cells = getattr(column, "iloc", column)[start:end]
        if isinstance(cells, numpy.ndarray) and cells.dtype == "datetime64[ns]":
            cells = cells.astype("datetime64[us]")  # numpy would give these to Python as whole numbers
        return list(map(_as_image, cells) if self._image_names.has(name) else as_plain(cells))

    def arrow_columns(self) -> Iterator[tuple[int, Any, dict[str, Any]]] | None:
        """A pandas frame keeps its types, unless a column to copy has none in Arrow."""
        import pyarrow

        if not self._is_pandas:
            return None
        try:
            kept = {name: pyarrow.array(self._columns[name]) for name in self.kept_names}
            ids = pyarrow.array(self._columns[self.id_name]) if self.id_name else pyarrow.nulls(self.count, "string")
        except (pyarrow.ArrowException, ValueError, OverflowError):
            return None
        for index, entry in enumerate(self.entries()):
            self.check_unchanged(index, entry)
        return (
            (
                min(_ROWS_AT_ONCE, self.count - at),
                ids.slice(at, _ROWS_AT_ONCE),
                {name: cells.slice(at, _ROWS_AT_ONCE) for name, cells in kept.items()},
            )
            for at in range(0, max(self.count, 1), _ROWS_AT_ONCE)
        )
