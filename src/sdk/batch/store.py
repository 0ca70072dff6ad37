"""A job's two files: OUTPUT, with one row on each line, and OUTPUT.job, which identifies the job.

The job file is written before the first row, and its lock keeps out a second run. The rows themselves are the
record of progress, so the two files can never disagree about it.
"""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from ...errors import InvalidConfig
from .answers import Columns, kept_as
from .formats import CURRENT_FORMAT
from .job import JobFile
from .rows import Input, Row

_JOB_START = b'{"headrace_job":'
_ROW_START = b'{"index":'
_SYNC_SECONDS = 2
# Some readers take these for line endings.
_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def _line(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, ensure_ascii=False).translate(_ESCAPES) + "\n").encode(errors="backslashreplace")


def _begins_like(data: bytes, start: bytes) -> bool:
    return start.startswith(data[: len(start)].rstrip(b"\0"))  # a crash of the machine can leave zeros


def _write(file: IO[bytes], data: bytes) -> None:
    while data:
        data = data[file.write(data) :]


def has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def plain_cells(rows: Input, row: Row) -> tuple[Any, dict[str, Any]]:
    """Returns a row's id and kept columns in JSON's types. Parquet has others, such as dates, decimals and bytes."""
    if rows.format != "parquet":
        return row.id, row.columns
    row_id, columns = json.loads(msgspec.json.encode([row.id, row.columns], enc_hook=str))
    return row_id, columns


def _lock(file: IO[bytes], output: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InvalidConfig(f"Another run is already writing {output}. Wait for it, or stop it.") from None


@contextlib.contextmanager
def replacing(path: Path, draft: Path) -> Iterator[IO[bytes]]:
    """Yields `draft` to write to, and then replaces `path` with it atomically."""
    try:
        with draft.open("wb") as file:
            if path.exists():
                os.fchmod(file.fileno(), path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        with contextlib.suppress(OSError):  # some file systems can't sync a folder
            os.fsync(folder)
        os.close(folder)
    finally:
        draft.unlink(missing_ok=True)


class Store:
    def __init__(self, output: Path) -> None:
        self.output = output
        self.job_path = output.with_name(output.name + ".job")
        self.rows_path = output
        self.rows = 0
        self.tally = {"errors": 0, "cut_off": 0, "unparsed": 0}
        self.vector_width: int | None = None  # of the saved embeddings
        self._files = contextlib.ExitStack()
        self._synced = time.monotonic()
        self._drops_errors = False
        self._kept_as: dict[str, str] = {}

    def _has_rows(self) -> bool:
        if self.output.exists() and not self.output.is_file():
            raise InvalidConfig(f"{self.output} is not a file. Name a new file for the output.")
        return has_content(self.output) or has_content(self.rows_path)

    def _not_ours(self, path: Path, detail: str = "") -> InvalidConfig:
        return InvalidConfig(f"{path} exists and is not this job's{detail}. Move it away, or choose another output.")

    def saved_job(self) -> JobFile | None:
        """Returns the job that the saved rows belong to. Without rows it returns None, and any job may start here."""
        data = self.job_path.read_bytes() if self.job_path.exists() else b""
        if not _begins_like(data, _JOB_START):
            raise self._not_ours(self.job_path)
        if not self._has_rows():
            return None
        try:
            job: JobFile = json.loads(data)
        except ValueError:
            raise self._not_ours(self.output, f": {self.job_path.name} is missing or damaged") from None
        if job["headrace_job"] not in range(1, CURRENT_FORMAT.version + 1):
            raise InvalidConfig(f"{self.job_path} is in format {job['headrace_job']}, of a newer headrace. Upgrade it.")
        return job

    def lock(self) -> None:
        self.saved_job()  # it may refuse, which must not leave a new file behind
        self.output.parent.mkdir(parents=True, exist_ok=True)
        file = self._files.enter_context(self.job_path.open("ab"))
        _lock(file, self.output)
        if not os.path.samestat(os.fstat(file.fileno()), self.job_path.stat()):  # another run has just replaced it
            self.lock()

    def save_job(self, job: JobFile) -> None:
        real = self.job_path.resolve()
        draft = real.with_name(real.name + ".new")
        with replacing(real, draft) as file:
            _lock(self._files.enter_context(draft.open("ab")), self.output)
            file.write(_line(job))

    def _saved_rows(self, count: int) -> Iterator[tuple[bytes, dict[str, Any]]]:
        """Yields each complete row, as its line and parsed. A half-written last row is truncated from the file."""
        with self.rows_path.open("r+b") as file:
            end = 0
            for number, line in enumerate(file, 1):
                if line.strip():
                    try:
                        row = json.loads(line)
                        if row["index"] not in range(count) or "error" not in row:
                            raise KeyError(number)
                    except (ValueError, KeyError, TypeError):
                        if line.endswith(b"\n") or not _begins_like(line, _ROW_START):
                            raise self._not_ours(self.rows_path, f": line {number} is not one of its rows") from None
                        file.truncate(end)
                        return
                    yield line.rstrip() + b"\n", row
                end += len(line)
                if not line.endswith(b"\n"):
                    file.write(b"\n")

    def check_suits(self, rows: Input) -> None:
        """Raises InvalidConfig if this input's answers can't be written in the output's format."""

    def progress(self, rows: Input, retry_errors: bool) -> bytearray:
        """Counts the saved rows, and returns a flag for each input row that says whether it is done."""
        self._input, done = rows, bytearray(rows.count)
        for _, row in self._saved_rows(rows.count) if has_content(self.rows_path) else ():
            if row["error"] is None or not retry_errors:
                done[int(row["index"])] = 1
                self._count(row)
                if isinstance(vector := row.get("embedding"), list):
                    self.vector_width = len(vector)
            else:
                self._drops_errors = True
        return done

    def open(self, done: bytearray) -> None:
        """Drops the rows that will be retried, and opens the output for appending."""
        if self._drops_errors:
            real = self.rows_path.resolve()
            with replacing(real, real.with_name(real.name + ".job.rewrite")) as file:
                file.writelines(line for line, row in self._saved_rows(len(done)) if row["error"] is None)
        self.rows = done.count(1)
        self._output = self._files.enter_context(self.rows_path.open("ab", buffering=0))

    def with_columns(self, answer: dict[str, Any], row: Row) -> dict[str, Any]:
        self._kept_as = self._kept_as or kept_as(self._input.kept_names, answer)
        answer["custom_id" if self._input.openai_url else "id"], columns = plain_cells(self._input, row)
        return answer | {self._kept_as[name]: value for name, value in columns.items()}

    def _count(self, row: dict[str, Any]) -> None:
        answer = row
        if self._input.openai_url:
            answer = (row["response"] or {}).get("body", {}).get("choices", [{}])[0]
        if row["error"] is not None:
            self.tally["errors"] += 1
        if answer.get("finish_reason") == "length":
            self.tally["cut_off"] += 1
        if row.get("parse_error"):
            self.tally["unparsed"] += 1

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = (
                f"{error.strerror or error}. {self.rows:,} rows are saved, and the same command will go on from them"
            )
            raise OSError(error.errno, advice, str(self.output)) from error

    def append(self, row: dict[str, Any]) -> None:
        with self._writing():
            _write(self._output, _line(row))
        self.rows += 1
        self._count(row)
        if time.monotonic() > self._synced + _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        os.fsync(self._output.fileno())
        self._synced = time.monotonic()

    def finish(self, rows: Input, columns: Columns) -> None:
        """Completes the output, after the last row has been appended."""
        self.sync()

    def close(self) -> None:
        self._files.close()
