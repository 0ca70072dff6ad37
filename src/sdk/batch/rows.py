"""Reads a job's input as requests. A row that can't be read keeps its index, and carries its error."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...errors import InvalidConfig, InvalidRequest
from ...params import SamplingParams
from ..framing import Filler, Framing
from .columns import Names, column_key
from .foreign_options import USUAL_DATA, refuse_foreign_options
from .image_cells import add_images

if TYPE_CHECKING:
    from ...models.tokenizers.tokenizer import Tokenizer

FORMATS = ("jsonl", "csv", "tsv", "lines", "parquet")


@dataclass(frozen=True)
class Source:
    """The input's path, and the options that say how to read it."""

    path: Path
    format: str | None
    column: str | None
    id_column: str | None
    framing: Framing
    keep_columns: bool | list[str]
    encoding: str | None

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise InvalidRequest(f"format must be one of {', '.join(FORMATS)}, not {self.format!r}.")
        if self.column and self.framing.template:
            raise InvalidRequest("Give either a column or a template, which names its own columns.")

    @property
    def is_data(self) -> bool:
        """Whether the rows are data to make prompts of. Otherwise each is a request, with `prompt` or `messages`."""
        return bool(self.column or self.framing.template)

    @property
    def prompt_columns(self) -> list[str]:
        texts = self.framing.fields if self.framing.template else [self.column or "prompt"]
        return texts + self.image_columns

    @property
    def image_columns(self) -> list[str]:
        return [self.framing.image_column] if self.framing.image_column else []

    @property
    def id_columns(self) -> list[str]:
        return [self.id_column] if self.id_column else []

    @property
    def listed_columns(self) -> list[str]:
        """The columns that are kept by name."""
        return self.keep_columns if isinstance(self.keep_columns, list) else []


@dataclass
class Row:
    index: int
    place: str  # such as "line 3", to start an error message
    id: Any = None
    columns: dict[str, Any] = field(default_factory=dict)  # those to keep
    prompt: Any = ""
    params: SamplingParams | None = None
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
    sha256: str  # of the input's bytes
    encoding: str | None = None
    openai_url: str | None = None  # that of the first row, if this is an OpenAI Batch file
    skipped = 0  # lines above the header or below the table
    has_messages = False  # whether a row may have `messages` for a prompt
    has_options = False

    def __init__(self, source: Source) -> None:
        self.source = source
        self.checksums = array("I")
        self.kept_names: list[str] = []  # the columns to keep, of all rows together
        self.adapters: set[str] = set()  # the names by which rows may choose a LoRA adapter
        self.embedding_options: set[tuple[int | None, str | None]] = set()  # the dimensions and prompt_name of bodies

    @property
    def count(self) -> int:
        return len(self.checksums)

    @property
    def id_column(self) -> str:
        return self.source.id_column or ("custom_id" if self.openai_url else "id")

    @abstractmethod
    def entries(self) -> Iterator[Entry]: ...

    @abstractmethod
    def columns_of(self, entry: Entry) -> dict[str, Any]:
        """Parses a row into its columns, or raises InvalidRequest."""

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
                raise InvalidRequest(f"{self.source.path} has {len(found)} columns named {name!r}. Rename all but one.")

    def check_unchanged(self, index: int, entry: Entry | None) -> None:
        """An answer refers to its row only by index, so it must never be made from another row, or joined to one."""
        if not entry or entry.checksum != self.checksums[index]:
            raise InvalidConfig(
                f"{self.source.path} changed while the job ran. The answers so far are saved: restore the file and "
                "run the job again, or choose another output."
            )

    def _parsed(self, done: bytearray) -> Iterator[tuple[Row, dict[str, Any], Names]]:
        entries = self.entries()
        for index in range(self.count):  # if the input has grown since it was opened, the next run takes the new rows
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
            yield row, columns, names

    def rows(self) -> Iterator[Row]:
        """Yields every row, with only its id and the columns to keep."""
        return (row for row, _, _ in self._parsed(bytearray(self.count)))

    def requests(self, done: bytearray, tokenizer: "Tokenizer | None") -> Iterator[Row]:
        """Yields the rows that are not done, with what they ask for."""
        filler, path = Filler(self.source.framing, tokenizer), self.source.path.absolute()
        folder = path if path.is_dir() else path.parent
        for row, columns, names in self._parsed(done):
            try:
                if self.openai_url:
                    row.url, row.body = openai_request(columns, names)
                elif not row.problem:
                    if not self.source.is_data:
                        self._check_request(columns, names)
                    row.params = SamplingParams(**self.options_of(columns, names)) if self.has_options else None
                    row.prompt = self._prompt(columns, names, filler)
                    for column in self.source.image_columns:
                        cell = self._cell(value_in(columns, names, column))
                        row.prompt = add_images(row.prompt, cell, column, folder)
            except InvalidRequest as error:
                row.problem = str(error)
            yield row

    def _check_request(self, columns: dict[str, Any], names: Names) -> None:
        """Raises InvalidRequest if a part of the request would be ignored. A field that the job names is data."""
        source = self.source
        data = set(map(column_key, source.id_columns + source.listed_columns + source.image_columns))
        prompt, messages = (value_in(columns, names, name) for name in ("prompt", "messages"))
        if prompt not in (None, "") and messages and isinstance(messages, list) and "messages" not in data:
            raise InvalidRequest("has both prompt and messages. Remove one, or choose one with --column")
        if self.has_options:
            refuse_foreign_options(columns, data | USUAL_DATA if source.keep_columns is True else data)

    def options_of(self, columns: dict[str, Any], names: Names) -> dict[str, Any]:
        """Returns a row's sampling options, unchecked. A null is an option that is left out."""
        known, nested = SamplingParams.model_fields.keys(), value_in(columns, names, "options")
        nested = nested if isinstance(nested, dict) else {}
        if self.source.is_data:
            # A table's own `options`, such as the answers to choose from, are data like any other column.
            is_own = "options" in map(column_key, self.source.prompt_columns) or known.isdisjoint(nested)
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
            return filler.fill(cell)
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


def openai_request(columns: dict[str, Any], names: Names) -> tuple[str, Any]:
    """Returns the url and the body of a line of an OpenAI Batch file."""
    return str(value_in(columns, names, "url") or "/v1/chat/completions"), value_in(columns, names, "body")
