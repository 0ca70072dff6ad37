"""The options that say how to read a job's input, and which of its columns they use."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import get_args

from ...errors import InvalidRequest
from ...keywords import InputFormat
from ..fields import column_for
from ..framing import Framing
from .columns import Names

FORMATS = get_args(InputFormat)


@dataclass(frozen=True)
class Source:
    """The input's path, and the options that say how to read it. A table in memory has the current folder's."""

    path: Path
    format: str | None
    column: str | None
    id_column: str | None
    framing: Framing
    keep_columns: bool | list[str]
    encoding: str | None
    sheet: str | None = None
    score_column: str | None = None
    image_folder: Path | None = None

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise InvalidRequest(f"format must be one of {', '.join(FORMATS)}, not {self.format!r}.")
        if self.column and self.framing.template:
            raise InvalidRequest("Give either a column or a template, which names its own columns.")

    @property
    def is_data(self) -> bool:
        """Whether the rows are data to make prompts of. Otherwise each is a request, with `prompt` or `messages`."""
        return bool(self.column or self.framing.template)

    @cached_property
    def prompt_columns(self) -> list[str]:
        """The names that a prompt is made from. A template's field may name a value inside a column."""
        texts = self.framing.fields if self.framing.template else [self.column or "prompt"]
        return texts + self.other_columns

    @property
    def other_columns(self) -> list[str]:
        """The columns that a request takes beside its text."""
        return self.image_columns + ([self.score_column] if self.score_column else [])

    def used_columns(self, names: Names) -> list[str]:
        """Returns `prompt_columns`, with each of a template's fields replaced by the column that holds it."""
        return [self._column_of(name, names) for name in self.prompt_columns]

    def required_columns(self, names: Names) -> list[str]:
        """Returns the used columns, but for those of fields that have a default."""
        if not self.framing.template:
            return self.prompt_columns
        return [self._column_of(name, names) for name in self.framing.required_fields] + self.other_columns

    def _column_of(self, name: str, names: Names) -> str:
        return ("." in name and name in self.framing.fields and column_for(name, names.has)) or name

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
