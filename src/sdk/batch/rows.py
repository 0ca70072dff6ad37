"""Reads a job's input as requests. A row that can't be read keeps its index, and carries its error."""

import hashlib
import json
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from ...errors import InvalidConfig, InvalidRequest
from ...params import FILE_OPTIONS, SamplingParams, refuse_python_only
from ..fields import ABSENT, find
from ..framing import Filler
from .columns import Names, column_key
from .foreign_options import USUAL_DATA, refuse_foreign_options
from .image_cells import add_images
from .source import Source

if TYPE_CHECKING:
    from ...models.tokenizers.tokenizer import Tokenizer

_JSON_SCALARS = (str, int, bool, type(None))


@dataclass
class Row:
    index: int
    place: str  # such as "line 3", to start an error message
    id: Any = None
    columns: dict[str, Any] = field(default_factory=dict)  # those to keep
    prompt: Any = ""
    params: SamplingParams | None = None
    continuation: Any = None  # to score
    url: str = ""  # a row in OpenAI's format has this and a body, in place of a prompt and params
    body: Any = None
    problem: str | None = None


class Entry(NamedTuple):
    """One row, before it is parsed."""

    place: str
    content: Any
    checksum: int
    problem: str | None = None


class Input(ABC):
    """A job's input. The constructor reads all of it once, and every later pass is checked against that one."""

    format: str
    encoding: str | None = None
    openai_url: str | None = None  # that of the first row, if this is an OpenAI Batch file
    skipped = 0  # lines above the header or below the table
    has_messages = False  # whether a row may have `messages` for a prompt
    has_options = False
    has_typed_cells = False  # whether cells may have types that JSON lacks, such as dates, decimals and bytes

    def __init__(self, source: Source) -> None:
        self.source = source
        self.name = str(source.path)
        self.has_chats = source.framing.makes_chats  # whether any row may go through the chat template
        self.unseen_fields: set[str] | None = None  # the template's that no row has, once a row has been read
        self.checksums = array("I")
        self.kept_names: list[str] = []  # the columns to keep, of all rows together
        self.adapters: set[str] = set()  # the names by which rows may choose a LoRA adapter
        self.embedding_options: set[tuple[int | None, str | None]] = set()  # the dimensions and prompt_name of bodies

    @property
    def count(self) -> int:
        return len(self.checksums)

    @cached_property
    def sha256(self) -> str:
        """A digest of the input. A file's reader replaces it with that of the file's bytes."""
        return hashlib.sha256(self.checksums).hexdigest()

    @cached_property
    def _image_folder(self) -> Path:
        path = self.source.path.absolute()
        return self.source.image_folder or (path if path.is_dir() else path.parent)

    @property
    def id_column(self) -> str:
        return self.source.id_column or ("custom_id" if self.openai_url else "id")

    @abstractmethod
    def entries(self) -> Iterator[Entry]: ...

    @abstractmethod
    def columns_of(self, entry: Entry) -> dict[str, Any]:
        """Parses a row into its columns, or raises InvalidRequest."""

    def arrow_columns(self) -> Iterator[tuple[int, Any, dict[str, Any]]] | None:
        """If the input has Arrow types, returns its batches: each one's row count, ids and kept columns."""
        return None

    def plain_cells(self, row: Row) -> tuple[Any, dict[str, Any]]:
        """Returns a row's id and kept columns in JSON's types."""
        if not self.has_typed_cells or all(type(each) in _JSON_SCALARS for each in (row.id, *row.columns.values())):
            return row.id, row.columns
        plain = msgspec.to_builtins([row.id, row.columns], enc_hook=str, str_keys=True)
        row_id, columns = json.loads(json.dumps(plain), parse_constant=lambda name: None)
        return row_id, columns

    def _note_row(self, columns: dict[str, Any]) -> None:
        """Notes what a row has, in the constructor's pass."""
        if self.unseen_fields is None:
            self.unseen_fields = set(self.source.framing.fields)
        if self.unseen_fields:
            names = Names(columns)
            self.unseen_fields = {name for name in self.unseen_fields if field_in(columns, names, name) is ABSENT}
        if not self.has_chats and not self.source.framing.template:
            wanted = column_key(self.source.prompt_columns[0]), "messages"
            self.has_chats = any(
                isinstance(cell, list) and column_key(name) in wanted for name, cell in columns.items()
            )

    def check_fields(self) -> None:
        """A misspelled field would otherwise fail every row, or silently give every row its default."""
        if self.unseen_fields:
            raise InvalidRequest(f"No row of {self.name} has a field {min(self.unseen_fields)!r}.")

    def kept(self, names: Names) -> list[str]:
        """A column that the output already has as its `id` is not kept again."""
        if self.source.keep_columns is True:
            copied = None if self.source.id_column or self.openai_url else names.first("id")
            return [name for name in names.all if name != copied]
        wanted = set(map(column_key, self.source.listed_columns))
        return [name for name in names.all if column_key(name) in wanted]

    def _check_unique(self, names: Names, wanted: list[str]) -> None:
        for name in wanted:
            if len(found := names.matches(name)) > 1:
                raise InvalidRequest(f"{self.name} has {len(found)} columns named {name!r}. Rename all but one.")

    def check_unchanged(self, index: int, entry: Entry | None) -> None:
        """An answer refers to its row only by index, so it must never be made from another row, or joined to one."""
        if not entry or entry.checksum != self.checksums[index]:
            raise InvalidConfig(
                f"{self.name} changed while the job ran. The answers so far are saved: restore it and "
                "run the job again, or choose another output."
            )

    def _parsed(self, done: bytearray) -> Iterator[tuple[Row, Entry, dict[str, Any], Names]]:
        entries = self.entries()
        for index in range(
            done.rfind(0) + 1
        ):  # if the input has grown since it was opened, the next run takes the rest
            self.check_unchanged(index, entry := next(entries, None))
            assert entry
            if done[index]:
                continue
            row, columns = Row(index, entry.place, problem=entry.problem), {}
            try:
                columns = {} if row.problem else self.columns_of(entry)
            except InvalidRequest as error:
                row.problem = str(error)
            names = Names(columns)
            row.id = value_in(columns, names, self.id_column)
            row.columns = {name: columns[name] for name in self.kept(names)}
            yield row, entry, columns, names

    def rows(self, skipped: bytearray | None = None) -> Iterator[Row]:
        """Yields every row whose flag is not set, with only its id and the columns to keep."""
        return (row for row, *_ in self._parsed(skipped or bytearray(self.count)))

    def requests(self, done: bytearray, tokenizer: "Tokenizer | None") -> Iterator[Row]:
        """Yields the rows that are not done, with what they ask for."""
        filler = Filler(self.source.framing, tokenizer)
        for row, entry, columns, names in self._parsed(done):
            try:
                self.read_request(row, entry, columns, names, filler)
            except InvalidRequest as error:
                row.problem = str(error)
            yield row

    def read_request(self, row: Row, entry: Entry, columns: dict[str, Any], names: Names, filler: Filler) -> None:
        """Fills in what a row asks for, or raises InvalidRequest."""
        source = self.source
        if self.openai_url:
            row.url, row.body = openai_request(columns, names)
        if self.openai_url or row.problem:
            return
        if not source.is_data:
            self._check_request(columns, names)
        if self.has_options and (options := self.options_of(columns, names)):
            refuse_python_only(options, "a batch job")
            row.params = SamplingParams(**options)
        row.prompt = self._prompt(columns, names, filler)
        for column in source.image_columns:
            cell = self._cell(value_in(columns, names, column))
            row.prompt = add_images(row.prompt, cell, column, self._image_folder)
        if scored := source.score_column:
            row.continuation = filler.continuation(scored, self._cell(value_in(columns, names, scored)))

    def _check_request(self, columns: dict[str, Any], names: Names) -> None:
        """Raises InvalidRequest if a part of the request would be ignored. A field that the job names is data."""
        source = self.source
        data = set(map(column_key, source.id_columns + source.listed_columns + source.other_columns))
        prompt, messages = (value_in(columns, names, name) for name in ("prompt", "messages"))
        if prompt not in (None, "") and messages and isinstance(messages, list) and "messages" not in data:
            raise InvalidRequest("has both prompt and messages. Remove one, or choose one with --column")
        if self.has_options:
            refuse_foreign_options(columns, data | USUAL_DATA if source.keep_columns is True else data)

    def options_of(self, columns: dict[str, Any], names: Names) -> dict[str, Any]:
        """Returns a row's sampling options, unchecked. A null is an option that is left out."""
        known, nested = FILE_OPTIONS, value_in(columns, names, "options")
        nested = nested if isinstance(nested, dict) else {}
        if self.source.is_data:
            # A table's own `options`, such as the answers to choose from, are data like any other column.
            is_own = (
                not nested or "options" in map(column_key, self.source.used_columns(names)) or known.isdisjoint(nested)
            )
            layers = [] if is_own else [nested]
        else:
            layers = [{column_key(name): columns[name] for name in columns if column_key(name) in known}, nested]
        return {name: value for layer in layers for name, value in layer.items() if value is not None}

    def _cell(self, value: Any) -> Any:
        """Returns what a cell gives to a prompt, or None if it is empty."""
        return value

    def _prompt(self, columns: dict[str, Any], names: Names, filler: Filler) -> Any:
        def cell(name: str) -> Any:
            return self._cell(value_in(columns, names, name))

        source = self.source
        if source.framing.template:
            return filler.fill(lambda name: self._cell(field_in(columns, names, name)))
        column = source.prompt_columns[0]
        prompt = cell(column)
        if prompt in (None, "") and self.has_messages:
            prompt = cell("messages")
        if prompt in (None, ""):
            raise InvalidRequest(f"has no {column_key(column)}{' or messages' if self.has_messages else ''}")
        return filler.from_cell(column, prompt) if source.column else source.framing.frame(prompt)


def value_in(columns: dict[str, Any], names: Names, wanted: str) -> Any:
    if wanted in columns:
        return columns[wanted]
    name = names.first(wanted)
    return None if name is None else columns[name]


def field_in(columns: dict[str, Any], names: Names, name: str) -> Any:
    return find(name, names.has, lambda column: value_in(columns, names, column))


def openai_request(columns: dict[str, Any], names: Names) -> tuple[str, Any]:
    """Returns the url and the body of a line of an OpenAI Batch file."""
    return str(value_in(columns, names, "url") or "/v1/chat/completions"), value_in(columns, names, "body")
