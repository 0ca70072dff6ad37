"""Reads a bulk call's items as rows: of pandas, polars, Arrow or a Hugging Face dataset, or plain mappings."""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol, TypeAlias

from ..engine.prompts.intake import as_python, is_table
from ..engine.requests.tasks import Task
from ..errors import InvalidRequest
from ..keywords import TextOrPath
from ..params import Prompt, Request, SamplingParams
from ..results import Completion
from .feed import BadInput, TaskMaker
from .fields import ABSENT, column_for, find
from .framing import Filler, Framing, without_padding
from .session import Session

_ROWS_AT_ONCE = 256
_ARROW_LIBRARIES = ("pyarrow", "polars", "datasets")


class Table(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


Item: TypeAlias = Prompt | Mapping[str, Any]
Items: TypeAlias = Iterable[Item] | Table
BatchInput: TypeAlias = TextOrPath | Sequence[TextOrPath] | Table | Sequence[Mapping[str, Any]] | Mapping[str, Any]


class _Frame:
    """Some columns of a table, as mappings. Only a slice at a time becomes Python objects."""

    def __init__(self, table: Any, columns: list[str]) -> None:
        self._table = table
        self._columns = columns

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        table, columns = self._table, self._columns
        if hasattr(table, "select_columns"):  # a dataset, whose other columns may be costly to decode
            table = table.select_columns(columns)
        for start in range(0, len(table), _ROWS_AT_ONCE):
            part = getattr(table, "iloc", table)[start : start + _ROWS_AT_ONCE]
            values = [as_python(part[name]) for name in columns]
            lists = (each.to_list() if hasattr(each, "to_list") else each for each in values)
            yield from (dict(zip(columns, row)) for row in zip(*lists))


def is_arrow_backed(items: Any) -> bool:
    return type(items).__module__.partition(".")[0] in _ARROW_LIBRARIES


def _column_names(items: Any) -> list[str] | None:
    names = getattr(items, "column_names", None) or (items.columns if is_table(items) else None)
    return None if names is None or isinstance(names, Mapping) else list(names)


class RowPrompts(TaskMaker[Completion[Any]]):
    """Makes a prompt of each row by its template. `items` is what to feed."""

    def __init__(self, session: Session, items: Any, framing: Framing, id_column: str | None) -> None:
        self._session = session
        self._is_arrow = is_arrow_backed(items)
        self._framing = framing
        self._id_column = id_column
        self.items = items
        names = _column_names(items)
        if framing.template is None:
            if names is not None or id_column is not None:
                raise InvalidRequest('Rows need a template, such as "{text}". Or pass the table\'s column of prompts.')
        elif names is not None:
            self._check(counts := Counter(names), framing.fields, "The table")
            columns = [column_for(name, counts.get) for name in framing.fields] + [id_column]
            wanted = [name for name in dict.fromkeys(columns) if name is not None]
            if repeated := next((name for name in wanted if counts[name] > 1), None):
                raise InvalidRequest(
                    f"The table has {counts[repeated]} columns named {repeated!r}. Rename all but one."
                )
            if hasattr(items, "__len__"):
                self.items = _Frame(items, wanted)
                self._check_some_row_has([name for name in framing.fields if name not in counts], self.items)
        elif isinstance(items, Sequence) and not isinstance(items, str):
            rows = [self._row(getattr(item, "prompt", item), number) for number, item in enumerate(items)]
            self._check_some_row_has(framing.fields, rows)
            self.items = deque(items)  # in a list, rows with a field named "role" would look like one chat

    def _check(
        self, names: Collection[Any], fields: list[str], owner: str, kind: type[InvalidRequest] = InvalidRequest
    ) -> None:
        missing = [name for name in fields if not column_for(name, names.__contains__)]
        if self._id_column is not None and self._id_column not in names:
            missing.append(self._id_column)
        if missing:
            raise kind(f"{owner} has no field {missing[0]!r}. It has {str(list(names))[1:-1][:300]}.")

    def _check_some_row_has(self, fields: list[str], rows: _Frame | list[Mapping[str, Any]]) -> None:
        """A misspelled field would otherwise fail every row, or silently give every row its default."""
        for name in fields if len(rows) else ():
            if all(find(name, row.__contains__, row.__getitem__) is ABSENT for row in rows):
                raise InvalidRequest(f"No row has a field {name!r}.")

    def _row(self, item: Any, number: int | None) -> Mapping[str, Any]:
        if not isinstance(item, Mapping):
            raise InvalidRequest(f"With a template, item {number} must be a mapping, not {type(item).__name__}.")
        self._check(item, self._framing.required_fields, f"Item {number}", InvalidRequest if number else BadInput)
        return item

    def task(self, request: Request, params: SamplingParams, index: int) -> Task[Completion[Any]]:
        row: Any = request.prompt
        if self._id_column is not None and isinstance(row, Mapping) and self._id_column in row:
            request = replace(request, id=as_python(row[self._id_column]))
        return super().task(request, params, index)

    @cached_property
    def _filler(self) -> Filler:
        return Filler(self._framing, self._session.tokenizer)

    def _cell(self, value: Any) -> Any:
        return without_padding(value) if self._is_arrow else value

    def prompt(self, task: Task[Completion[Any]]) -> Any:
        if self._framing.template is None:
            return self._framing.frame(self._cell(task.prompt))
        row = self._row(task.prompt, task.index)
        return self._filler.fill(lambda name: self._cell(find(name, row.__contains__, row.__getitem__)))
