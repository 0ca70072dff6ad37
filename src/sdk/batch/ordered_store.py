"""A job whose output is a table in input order, which can't be appended to.

Rows go to OUTPUT.job.rows, as they would to JSON Lines. When all are there, they are joined with the input's columns
in a draft that then takes the output's name. A later run, over errors or new rows, does the same, and takes from the
earlier output each row that it has not answered again.
"""

import json
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, Any

from ...errors import InvalidConfig
from .answers import Columns
from .rows import Input, Row
from .store import Store, has_content, replacing


class OrderedStore(Store, ABC):
    def __init__(self, output: Path) -> None:
        super().__init__(output)
        self.rows_path = self.job_path.with_name(self.job_path.name + ".rows")

    @abstractmethod
    def _published_outcomes(self) -> Iterator[dict[str, Any]]:
        """Yields the `index`, `error`, `finish_reason` and `parse_error` of each row that the output has."""

    @abstractmethod
    def _write(self, rows: Input, columns: Columns, file: IO[bytes]) -> None: ...

    def with_columns(self, answer: dict[str, Any], row: Row) -> dict[str, Any]:
        return answer

    def check_suits(self, rows: Input) -> None:
        if rows.openai_url:
            raise InvalidConfig("An OpenAI Batch file is answered in OpenAI's format. End the output's name in .jsonl.")

    def progress(self, rows: Input, retry_errors: bool) -> bytearray:
        done = super().progress(rows, retry_errors)
        for index, row in enumerate(self._published_outcomes() if has_content(self.output) else ()):
            if row.get("index") != index or index >= rows.count or "error" not in row:
                raise self._not_ours(self.output, f": row {index + 1} is not one of its rows")
            if not done[index] and (row["error"] is None or not retry_errors):
                done[index] = 1
                self._count(row)
        return done

    def finish(self, rows: Input, columns: Columns) -> None:
        self.sync()
        if has_content(self.rows_path) or not has_content(self.output):
            real = self.output.resolve()
            with self._writing(), replacing(real, real.with_name(real.name + ".job.draft")) as file:
                self._write(rows, columns, file)
        self.rows_path.unlink()

    def _new_answers(self, count: int) -> Generator[dict[str, Any] | None, None, None]:
        """Yields each row's answer in input order, or None if only the earlier output has it.

        Each row's offset (plus 1) is kept on disk, so memory use is constant.
        """
        with tempfile.TemporaryFile(dir=self.rows_path.parent) as offsets, self.rows_path.open("rb") as file:
            offsets.truncate(8 * count)
            end = 0
            for line in file:
                if line.strip():
                    os.pwrite(offsets.fileno(), (end + 1).to_bytes(8, "little"), 8 * json.loads(line)["index"])
                end += len(line)
            for _ in range(count):
                if offset := int.from_bytes(offsets.read(8), "little"):
                    file.seek(offset - 1)
                yield json.loads(file.readline()) if offset else None
