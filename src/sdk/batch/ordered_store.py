"""A job whose output is a table in input order, which can't be appended to.

Rows go to OUTPUT.job.rows, as they would to JSON Lines. When all are there, they are joined with the input's columns
in a draft that then takes the output's name. A later run, over errors or new rows, does the same, and takes from the
earlier output each row that it has not answered again. A run that `limit` ends early writes the rows so far.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, Any

from ...errors import InvalidConfig
from .answers import Outcome
from .offsets import OffsetTable
from .rows import Row
from .store import DONE, MISSING, Store, has_content, replacing


class OrderedStore(Store, ABC):
    def __init__(self, output: Path) -> None:
        super().__init__(output)
        self.rows_path = self.job_path.with_name(self.job_path.name + ".rows")

    @abstractmethod
    def _published_outcomes(self) -> Iterator[dict[str, Any]]:
        """Yields the fields of each row of the output that say which row it is, and how it ended."""

    @abstractmethod
    def _write(self, indices: range, file: IO[bytes]) -> None:
        """Writes the table with the results of these input rows."""

    def with_columns(self, answer: dict[str, Any], row: Row) -> dict[str, Any]:
        return answer

    def check_suits(self, is_openai: bool) -> None:
        if is_openai:
            raise InvalidConfig("An OpenAI Batch file is answered in OpenAI's format. End the output's name in .jsonl.")

    def outcomes(self, repairs: bool = False) -> Iterator[tuple[int, Outcome]]:
        yield from super().outcomes(repairs)
        for position, row in enumerate(self._published_outcomes() if has_content(self.output) else ()):
            try:
                if self.layout.position(row) != position:
                    raise KeyError(position)
                outcome = self._outcome(row)
            except KeyError:
                raise self._not_ours(self.output, f": row {position + 1} is not one of its rows") from None
            yield position, outcome

    def finish(self) -> None:
        """The table ends before the first row that lacks a result. Any results past that stay where they are."""
        self.sync()
        layout = self.layout
        count = (layout.size if (gap := self.states.find(MISSING)) < 0 else gap) // layout.samples
        if has_content(self.rows_path) or not has_content(self.output):
            real = self.output.resolve()
            with self._writing(), replacing(real, real.with_name(real.name + ".job.draft")) as file:
                self._write(layout.indices[:count], file)
        if self.states.rfind(DONE) < count * layout.samples:
            self.rows_path.unlink()

    def _new_answers(self) -> Generator[dict[str, Any] | None, None, None]:
        """Yields each position's answer in order, or None if only the earlier output has it."""
        with (
            closing(OffsetTable(self.rows_path.parent, self.layout.size)) as offsets,
            self.rows_path.open("rb") as file,
        ):
            end = 0
            for line in file:
                if line.strip():
                    offsets[self.layout.position(json.loads(line))] = end
                end += len(line)
            for offset in offsets:
                if offset is not None:
                    file.seek(offset)
                yield None if offset is None else json.loads(file.readline())
