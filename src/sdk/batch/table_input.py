"""The base of the inputs whose columns are known before their rows are read."""

from typing import Any

from ...errors import InvalidRequest
from ..framing import without_padding
from .columns import Names, column_key
from .rows import Entry, Input
from .source import Source


class TableInput(Input):
    """An entry's content is a dictionary of cells."""

    has_typed_cells = True

    def __init__(self, source: Source, name: str, columns: list[str]) -> None:
        super().__init__(source)
        self.name, names = name, Names(columns)
        # Cells that are only text, as a sheet's are, can't hold messages.
        self.has_messages = self.has_typed_cells and not source.is_data and names.has("messages")
        required = (source.other_columns if self.has_messages else source.required_columns(names)) + source.id_columns
        if missing := names.first_missing(required + source.listed_columns):
            advice = " Name the one that holds the prompts with column= (--column)." if missing == "prompt" else ""
            raise InvalidRequest(f"{name} has no column {missing!r}. It has {str(names.all)[:300]}.{advice}")
        self._check_unique(names, required if self.has_messages else source.used_columns(names) + source.id_columns)
        self.kept_names, self.id_name = self.kept(names), names.first(self.id_column)
        used = [*source.used_columns(names), self.id_column, *self.kept_names]
        keys = set(map(column_key, [*used, "messages"] if self.has_messages else used))
        self.used_names = [name for name in names.all if column_key(name) in keys]

    def _survey(self) -> None:
        for entry in self.entries():
            self.checksums.append(entry.checksum)
            if not entry.problem:
                self._note_row(entry.content)

    def columns_of(self, entry: Entry) -> dict[str, Any]:
        return dict(entry.content)

    def _cell(self, value: Any) -> Any:
        return without_padding(value)
