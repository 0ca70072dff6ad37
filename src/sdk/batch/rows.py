"""Reads a job's input as requests. A row that can't be read keeps its index, and carries its error."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InvalidRequest
from ...params import Request, SamplingParams
from ..framing import Framing
from ..protocols.generation import Generation
from ..protocols.openai.completions_input import read_batch_request

FORMATS = ("jsonl", "csv", "lines", "parquet")
# Only these options are read from the top level of a row. Never add to them: a new option would take over a column of
# that name in someone's data. Every option can be given under `options`.
_ROW_OPTIONS = {
    "max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids",
    "ignore_eos", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "logprobs",
    "prompt_logprobs", "top_logprobs", "priority", "timeout", "truncate", "continue_final_message", "cache_salt",
    "schema", "regex", "choices", "tools", "tool_choice", "template_kwargs",
}  # fmt: skip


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
    def prompt_columns(self) -> list[str]:
        return self.framing.fields or [self.column or "prompt"]

    @property
    def required_columns(self) -> list[str]:
        """The columns that the input must have, beside the prompt's."""
        kept = self.keep_columns if isinstance(self.keep_columns, list) else []
        return [*kept, *filter(None, [self.id_column])]


@dataclass
class Row:
    index: int
    place: str  # such as "line 3", to start an error message
    id: Any = None
    prompt: Any = ""
    params: SamplingParams | None = None
    columns: dict[str, Any] = field(default_factory=dict)  # those to keep
    generation: Generation | None = None  # of a row in OpenAI's format
    problem: str | None = None
    is_typed: bool = False  # whether values may be of types that JSON lacks, such as dates, decimals or bytes

    def request(self) -> Request:
        return Request(self.prompt, self.params, self.id, self)


def column_key(name: str) -> str:
    return name.strip().casefold()


def by_key(columns: dict[str, Any]) -> dict[str, Any]:
    """Indexes the columns for `value_in`, which prefers an exact name and otherwise ignores case."""
    return {column_key(name): value for name, value in columns.items()} | columns


def value_in(named: dict[str, Any], name: str) -> Any:
    return named[name] if name in named else named.get(column_key(name))


def first_missing(wanted: Iterable[str], names: Iterable[str]) -> str | None:
    present = set(map(column_key, names))
    return next((name for name in wanted if column_key(name) not in present), None)


class Entry(NamedTuple):
    """One row, before it is parsed."""

    place: str
    content: Any
    problem: str | None = None


class Input(ABC):
    """A job's input. The constructor reads all of it once, to hash it and count its rows."""

    format: str
    sha256: str  # of the input's bytes
    encoding: str | None = None
    openai = False
    header_line = 0
    skipped = 0  # lines above the header
    has_messages = False  # whether a row may have `messages` for a prompt
    has_options = False

    def __init__(self, source: Source) -> None:
        self.source = source
        self.count = 0
        self.adapters: set[str] = set()  # the LoRA adapters that rows name

    @abstractmethod
    def entries(self) -> Iterator[Entry]: ...

    @abstractmethod
    def columns_of(self, entry: Entry) -> dict[str, Any]:
        """Parses a row into its columns, or raises InvalidRequest."""

    def rows(self, done: bytearray) -> Iterator[Row]:
        for index, entry in enumerate(self.entries()):
            if index >= self.count:
                return  # the input has grown since it was opened, and the next run takes the new rows
            if not done[index]:
                row = Row(index, entry.place, problem=entry.problem, is_typed=self.format == "parquet")
                try:
                    if not row.problem:
                        self._fill(row, self.columns_of(entry))
                except InvalidRequest as error:
                    row.problem = str(error)
                yield row

    @property
    def id_column(self) -> str:
        return self.source.id_column or ("custom_id" if self.openai else "id")

    def kept(self, names: Iterable[str]) -> list[str]:
        keep = self.source.keep_columns
        if keep is True:
            return [name for name in names if column_key(name) != "id" or self.source.id_column]
        wanted = set(map(column_key, keep or ()))
        return [name for name in names if column_key(name) in wanted]

    def _fill(self, row: Row, columns: dict[str, Any]) -> None:
        named, framing = by_key(columns), self.source.framing
        row.id = value_in(named, self.id_column)
        row.columns = {name: columns[name] for name in self.kept(columns)}
        if self.openai:
            row.generation = read_batch_request(str(named.get("url", "/v1/chat/completions")), named.get("body"))
            if len(row.generation.prompts) * row.generation.n > 1:
                raise InvalidRequest("asks for several completions. Give each a row of its own")
            row.prompt = row.generation.prompts[0]
            row.params = row.generation.params
            return
        if self.has_options:
            row.params = _row_options(columns, framing.fields)
        if framing.template:
            row.prompt = framing.frame(framing.fill(lambda name: value_in(named, name)))
            return
        (column,) = self.source.prompt_columns
        prompt = value_in(named, column)
        prompt = named.get("messages") if prompt is None and self.has_messages else prompt
        if prompt is None or prompt == "":
            raise InvalidRequest(f"has no {column_key(column)}{' or messages' if self.has_messages else ''}")
        row.prompt = framing.frame(prompt)


def _row_options(columns: dict[str, Any], fields: list[str]) -> SamplingParams:
    """A column that the template uses is data, whatever its name."""
    data = set(map(column_key, fields))
    named = {column_key(name): value for name, value in columns.items() if column_key(name) not in data}
    options = {name: value for name, value in named.items() if name in _ROW_OPTIONS}
    if isinstance(nested := named.get("options"), dict) and nested.keys() <= SamplingParams.model_fields.keys():
        options |= nested
    return SamplingParams(**{name: value for name, value in options.items() if value is not None})
