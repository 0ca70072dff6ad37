"""How job format 3 reads Parquet, as its differences from format 2: it uses what pandas notes in a file's metadata."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.dataset

from ....errors import InvalidRequest
from .parquet_reader import ParquetReader


class PandasNotes:
    """pandas stores a named RangeIndex only as its bounds, and a Period as a count of periods since 1970."""

    def __init__(self, schema: Any, count_rows: Callable[[], int]) -> None:
        self._ranges, self._periods = _ranges(schema, count_rows), _periods(schema)

    def applied_to(self, schema: Any) -> Any:
        for name in self._ranges.keys() - set(schema.names):
            schema = schema.append(pyarrow.field(name, pyarrow.int64()))
        for name in self._periods:
            schema = schema.set(schema.names.index(name), pyarrow.field(name, pyarrow.string()))
        return schema

    def restore(self, batches: Iterator[dict[str, Any]], columns: list[str]) -> Iterator[dict[str, Any]]:
        ranges, periods, first = self._ranges, self._periods, 0
        for batch in batches:
            count = len(batch[columns[0]])
            batch |= {name: pyarrow.array(ranges[name][first : first + count]) for name in ranges.keys() & columns}
            yield batch | {name: _period_texts(name, batch[name], periods[name]) for name in periods.keys() & columns}
            first += count


class PandasReader(ParquetReader):
    def __init__(self, path: Path, listed: list[Path] | None = None) -> None:
        super().__init__(path, listed)
        with self._reading():
            for part in self._parts:
                self.schema = _notes_of(part).applied_to(self.schema)

    def _dataset(self, open_with: Callable[..., Any]) -> Any:
        """Arrow takes the partition zip=007 for the number 7. A key with such a value is read as text."""
        dataset = super()._dataset(open_with)
        folders = {folder for file in dataset.files for folder in Path(file).parent.parts}
        padded = {match[1] for folder in folders if (match := re.fullmatch(r"(.+)=-?0[\dxX]\w*", folder))}
        keys = dataset.partitioning.schema
        if padded.isdisjoint(keys.names):
            return dataset
        fields = [key.with_type(pyarrow.string()) if key.name in padded else key for key in keys]
        return open_with(partitioning=pyarrow.dataset.partitioning(pyarrow.schema(fields), flavor="hive"))

    def _batches_of(self, part: Any, columns: list[str]) -> Iterator[dict[str, Any]]:
        return _notes_of(part).restore(super()._batches_of(part, columns), columns)


def _notes_of(part: Any) -> PandasNotes:
    return PandasNotes(part.physical_schema, lambda: part.metadata.num_rows)


def _noted(schema: Any, key: str) -> list[dict[str, Any]]:
    return [each for each in (schema.pandas_metadata or {}).get(key, ()) if isinstance(each, dict)]


def _ranges(schema: Any, count_rows: Callable[[], int]) -> dict[str, range]:
    """Arrow keeps the metadata of a table that it filters, so a range of another length says nothing of these rows."""
    named = (each for each in _noted(schema, "index_columns") if each["kind"] == "range" and each["name"] is not None)
    ranges = {str(each["name"]): range(each["start"], each["stop"], each["step"]) for each in named}
    return {name: each for name, each in ranges.items() if name not in schema.names and len(each) == count_rows()}


def _periods(schema: Any) -> dict[str, str]:
    """Returns the pandas dtype of each column of periods."""
    dtypes = {each.get("field_name"): str(each.get("numpy_type")) for each in _noted(schema, "columns")}
    counts = (each for each in schema if getattr(each.type, "storage_type", each.type) == pyarrow.int64())
    return {each.name: dtypes[each.name] for each in counts if dtypes.get(each.name, "").startswith("period[")}


def _period_texts(name: str, column: Any, dtype: str) -> Any:
    try:
        import pandas  # type: ignore[import-untyped]

        frequency = pandas.PeriodDtype(dtype).freq
    except (ImportError, ValueError, TypeError) as error:
        raise InvalidRequest(f"The column {name!r} is a {dtype}, which only pandas can read ({error}).") from None
    counts = column.cast(pyarrow.int64()).to_pylist()
    texts = [None if each is None else str(pandas.Period(ordinal=each, freq=frequency)) for each in counts]
    return pyarrow.array(texts, pyarrow.string())
