"""A job whose output is Parquet."""

from bisect import bisect_left
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy
import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from ...errors import InvalidConfig
from .answers import kept_as
from .arrow_answers import answer_types, converted_answer
from .arrow_types import NOTHING, convert, storage_of, widen
from .formats.arrow_reader import without_views
from .formats.parquet_reader import ROWS_AT_ONCE, read_batches
from .offsets import sorted_on_disk
from .ordered_store import OrderedStore
from .rows import Input
from .store import has_content

_GROUP_BYTES = 8 * 2**20
_JOINED_ROWS = 8192


def _input_columns(rows: Input) -> Iterator[tuple[int, Any, dict[str, Any]]]:
    """Yields each batch's row count, ids and kept columns. Even an empty input gives one batch.

    The types are those of the whole input, so that every shard of a job has the same.
    """
    if (typed := rows.arrow_columns()) is not None:
        yield from typed
        return
    id_type, types = NOTHING, dict.fromkeys(rows.kept_names, NOTHING)
    for row_id, columns in map(rows.plain_cells, rows.rows()):
        id_type = widen(id_type, row_id)
        types |= {name: widen(types[name], value) for name, value in columns.items()}
    remaining = map(rows.plain_cells, rows.rows())
    for _ in range(0, max(rows.count, 1), ROWS_AT_ONCE):
        some = list(islice(remaining, ROWS_AT_ONCE))
        kept = {name: _array([columns.get(name) for _, columns in some], kind) for name, kind in types.items()}
        ids = _array([row_id for row_id, _ in some], pyarrow.string() if id_type == NOTHING else id_type)
        yield len(some), ids, kept


def _array(values: list[Any], kind: Any) -> Any:
    return pyarrow.array([convert(value, kind) for value in values], storage_of(kind))


class ParquetStore(OrderedStore):
    def _published_rows(self, columns: list[str]) -> Iterator[dict[str, Any]]:
        try:
            names = pyarrow.parquet.read_schema(self.output).names if has_content(self.output) else None
            for batch in read_batches(self.output, [name for name in columns if name in names]) if names else ():
                yield from batch.to_pylist()
        except pyarrow.ArrowException as error:
            raise self._not_ours(self.output, f" ({str(error)[:200]})") from error

    def _published_outcomes(self) -> Iterator[dict[str, Any]]:
        return self._published_rows(["index", "sample", "error", "finish_reason", "parse_error", "reasoning", "usage"])

    def _write(self, indices: range, file: IO[bytes]) -> None:
        _write_groups(self._tables(indices), file)

    def _answers(self, types: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
        published = self._published_rows(list(types))
        for row in self._new_answers():
            earlier = next(published, None)
            if row is None:
                assert earlier
                yield earlier
                continue
            answer = converted_answer(row, types)
            if answer.get("parse_error") and not row.get("parse_error"):
                self.tally["unparsed"] += 1
            yield answer

    def _tables(self, indices: range) -> Iterator[Any]:
        types = answer_types(self.task, any_extra=self._input.has_options)
        schema = pyarrow.schema({name: storage_of(kind) for name, kind in types.items()})
        samples, first = self.layout.samples, 0
        with closing(self._answers(types)) as answers:
            for count, ids, kept in _input_columns(self._input):
                own = indices[bisect_left(indices, first) : bisect_left(indices, first + count)]
                size = len(own) * samples
                for start in range(0, size if first else max(size, 1), ROWS_AT_ONCE):  # the first gives the schema
                    index = own.start + numpy.arange(start, min(start + ROWS_AT_ONCE, size)) // samples * own.step
                    answered = pyarrow.Table.from_pylist(list(islice(answers, len(index))), schema)
                    at = index - first
                    table = {"index": index, "id": _take(ids, at), **dict(zip(types, answered.columns))}
                    copied = {output: _take(kept[name], at) for name, output in kept_as(kept, table).items()}
                    yield pyarrow.table(table | copied)
                first += count
                if first >= indices.stop:
                    break

    def join(self, shards: list["ParquetStore"], file: IO[bytes]) -> None:
        """Each shard is cut into pieces that cover the same input rows as the other shards' pieces."""
        first = pyarrow.parquet.read_metadata(shards[0].output)
        schema = pyarrow.parquet.read_schema(shards[0].output)
        for shard in shards[1:]:
            if not pyarrow.parquet.read_schema(shard.output).equals(schema):
                raise InvalidConfig(f"{shard.output} has other columns or types than {shards[0].output}.")
        stored = sum(first.row_group(at).total_byte_size for at in range(first.num_row_groups))
        joined = min(_JOINED_ROWS, _GROUP_BYTES * first.num_rows // max(stored, 1))
        size = max(1, joined // (len(shards) * self.layout.samples)) * self.layout.samples
        records = (
            (number * len(shards) + place, _packed(piece))
            for place, shard in enumerate(shards)
            for number, piece in enumerate(_pieces(shard.output, size))
        )
        count = (shards[0].layout.size // size + 1) * len(shards)
        pieces = (
            pyarrow.ipc.open_stream(each).read_all() for each in sorted_on_disk(records, count, self.output.parent)
        )
        # The sort is stable, so a row's samples stay in order.
        rounds = iter(lambda: list(islice(pieces, len(shards))), [])
        _write_groups(
            chain([schema.empty_table()], (pyarrow.concat_tables(each).sort_by("index") for each in rounds)), file
        )


def _take(column: Any, positions: Any) -> Any:
    return column.cast(without_views(column.type)).take(positions)


def _pieces(path: Path, size: int) -> Iterator[Any]:
    """Yields a file's rows in tables of this size, but for the last."""
    left = pyarrow.parquet.read_schema(path).empty_table()
    for batch in read_batches(path):
        left = pyarrow.concat_tables([left, pyarrow.Table.from_batches([batch])])
        while len(left) >= size:
            yield left.slice(0, size)
            left = left.slice(size)
    if len(left):
        yield left


def _packed(table: Any) -> bytes:
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def _write_groups(tables: Iterator[Any], file: IO[bytes]) -> None:
    group = [next(tables)]
    size = group[0].nbytes
    with pyarrow.parquet.ParquetWriter(file, group[0].schema, compression="zstd") as writer:
        for table in tables:
            if size > _GROUP_BYTES:
                writer.write_table(pyarrow.concat_tables(group))
                group, size = [], 0
            group.append(table)
            size += table.nbytes
        writer.write_table(pyarrow.concat_tables(group))
