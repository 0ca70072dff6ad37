"""A job whose output is Parquet."""

from collections.abc import Generator, Iterator
from itertools import islice
from typing import IO, Any

import numpy
import pyarrow
import pyarrow.parquet

from ...params import constraints_in
from ...results import Usage
from .answers import Columns, kept_as
from .arrow_types import JSON, NOTHING, convert, parsed_type, storage_of, widen
from .formats.parquet_reader import ROWS_AT_ONCE, read_batches
from .ordered_store import OrderedStore
from .parquet_input import ParquetInput
from .rows import Input
from .store import has_content

_GROUP_BYTES = 8 * 2**20
_TEXT, _FLOATS = pyarrow.string(), pyarrow.list_(pyarrow.float64())


def _answer_types(columns: Columns, any_extra: bool) -> dict[str, Any]:
    """Returns each answer column's type. With `any_extra`, rows have their own options, so any column may be needed."""
    params, usage = columns.params, pyarrow.struct(dict.fromkeys(Usage.__struct_fields__, pyarrow.int64()))
    if columns.vector_width:
        return {"embedding": pyarrow.list_(pyarrow.float32()), "usage": usage, "error": _TEXT}
    types = {"text": _TEXT, "finish_reason": _TEXT, "usage": usage, "error": _TEXT, "reasoning": _TEXT}
    if params.schema is not None:
        types |= {"parsed": parsed_type(params.schema), "parse_error": _TEXT}
    elif constraints_in(params) or any_extra:
        types |= {"parsed": _TEXT if constraints_in(params) else JSON, "parse_error": _TEXT}
    extras = {
        "tool_calls": (params.tools, pyarrow.list_(pyarrow.struct({"id": _TEXT, "name": _TEXT, "arguments": JSON}))),
        "logprobs": (params.logprobs or params.top_logprobs, _FLOATS),
        "prompt_logprobs": (params.prompt_logprobs, _FLOATS),
        "top_logprobs": (params.top_logprobs, JSON),
        "prompt_top_logprobs": (params.top_logprobs and params.prompt_logprobs, JSON),
    }
    return types | {name: kind for name, (asked, kind) in extras.items() if asked or any_extra}


def _converted_answer(row: dict[str, Any], types: dict[str, Any]) -> dict[str, Any]:
    answer = {name: row.get(name) for name in types if name in ("embedding", "logprobs", "prompt_logprobs")}
    answer |= {name: convert(row.get(name), kind) for name, kind in types.items() if name not in (*answer, "parsed")}
    try:
        return answer | ({"parsed": convert(row.get("parsed"), types["parsed"])} if "parsed" in types else {})
    except ValueError as error:
        return answer | {"parse_error": f"{error}. The text has it."}


def _input_columns(rows: Input) -> Iterator[tuple[int, Any, dict[str, Any]]]:
    """Yields each batch's row count, ids and kept columns. Even an empty input gives one batch."""
    if isinstance(rows, ParquetInput):
        for batch in rows.batches() if rows.count else [rows.schema.empty_table()]:
            ids = pyarrow.nulls(len(batch), _TEXT) if rows.id_name is None else batch[rows.id_name]
            yield len(batch), ids, {name: batch[name] for name in rows.kept_names}
        return
    id_type, types = NOTHING, dict.fromkeys(rows.kept_names, NOTHING)
    for row in rows.rows():
        id_type = widen(id_type, row.id)
        types |= {name: widen(types[name], value) for name, value in row.columns.items()}
    remaining = rows.rows()
    for _ in range(0, max(rows.count, 1), ROWS_AT_ONCE):
        some = list(islice(remaining, ROWS_AT_ONCE))
        kept = {name: _array([row.columns.get(name) for row in some], kind) for name, kind in types.items()}
        yield len(some), _array([row.id for row in some], _TEXT if id_type == NOTHING else id_type), kept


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
        return self._published_rows(["index", "error", "finish_reason", "parse_error"])

    def _write(self, rows: Input, columns: Columns, file: IO[bytes]) -> None:
        _write_groups(self._tables(rows, columns), file)

    def _answers(self, count: int, types: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
        published = self._published_rows(list(types))
        for row in self._new_answers(count):
            earlier = next(published, None)
            if row is None:
                assert earlier
                yield earlier
                continue
            answer = _converted_answer(row, types)
            if answer.get("parse_error") and not row.get("parse_error"):
                self.tally["unparsed"] += 1
            yield answer

    def _tables(self, rows: Input, columns: Columns) -> Iterator[Any]:
        types = _answer_types(columns, any_extra=rows.has_options)
        schema = pyarrow.schema({name: storage_of(kind) for name, kind in types.items()})
        answers, first = self._answers(rows.count, types), 0
        for count, ids, kept in _input_columns(rows):
            own = pyarrow.Table.from_pylist(list(islice(answers, count)), schema)
            table = {"index": numpy.arange(first, first + count), "id": ids, **dict(zip(types, own.columns))}
            yield pyarrow.table(table | {output: kept[name] for name, output in kept_as(kept, table).items()})
            first += count
        answers.close()


def _write_groups(tables: Iterator[Any], file: IO[bytes]) -> None:
    group = [next(tables)]
    with pyarrow.parquet.ParquetWriter(file, group[0].schema, compression="zstd") as writer:
        for table in tables:
            if sum(each.nbytes for each in group) > _GROUP_BYTES:
                writer.write_table(pyarrow.concat_tables(group))
                group.clear()
            group.append(table)
        writer.write_table(pyarrow.concat_tables(group))
