"""A job's two files: OUTPUT, with one row on each line, and OUTPUT.job, which identifies the job.

The job file is written before the first row, and its lock keeps out a second run. The rows themselves are the
record of progress, so the two files can never disagree about it.
"""

import contextlib
import fcntl
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from ...errors import InvalidConfig
from .answers import Outcome, kept_as
from .formats import CURRENT_FORMAT
from .job import JobFile, RowTask
from .layout import Layout
from .offsets import sorted_on_disk
from .rows import Input, Row

_JOB_START = b'{"headrace_job":'
_ROW_START = b'{"index":'
_SYNC_SECONDS = 2
_ENCODER = json.JSONEncoder(ensure_ascii=False)
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")  # some readers take these for line endings
MISSING, DONE, TO_RETRY = range(3)  # the state of a result

Retries = Callable[[int, Outcome], bool]  # says by a saved row's index and outcome whether to run it again


def _line(content: dict[str, Any]) -> bytes:
    text = _ENCODER.encode(content)
    if not text.isascii():
        text = _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    return (text + "\n").encode(errors="backslashreplace")


def _begins_like(data: bytes, start: bytes) -> bool:
    return start.startswith(data[: len(start)].rstrip(b"\0"))  # a crash of the machine can leave zeros


def _write(file: IO[bytes], data: bytes) -> None:
    while data:
        data = data[file.write(data) :]


def has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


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
        self._drops_rows = False
        self.last_error: str | None = None
        self._kept_as: dict[str, str] = {}

    def _has_rows(self) -> bool:
        if self.output.exists() and not self.output.is_file():
            raise InvalidConfig(f"{self.output} is not a file. Name a new file for the output.")
        return has_content(self.output) or has_content(self.rows_path)

    def _not_ours(self, path: Path, detail: str = "") -> InvalidConfig:
        return InvalidConfig(f"{path} exists and is not this job's{detail}. Move it away, or choose another output.")

    def saved_job(self) -> JobFile | None:
        """Returns the job that the saved rows belong to. Without rows it returns None, and any job may start here."""
        with contextlib.suppress(FileNotFoundError), self.job_path.open("rb") as file:
            if not _begins_like(file.read(len(_JOB_START)), _JOB_START):
                raise self._not_ours(self.job_path)
        return self.read_job() if self._has_rows() else None

    def read_job(self) -> JobFile:
        try:
            job: JobFile = json.loads(self.job_path.read_bytes())
            if not isinstance(job, dict) or "headrace_job" not in job:
                raise ValueError("not a job")
        except (ValueError, FileNotFoundError):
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

    def expect(self, task: RowTask, input_rows: int, is_openai: bool) -> None:
        """Says which rows the output is to have. It comes before any of them is read or written."""
        self.task, self._is_openai = task, is_openai
        self.layout = Layout(task, input_rows)
        self.states = bytearray(self.layout.size)

    def saved_rows(self, repairs: bool = False) -> Iterator[tuple[int, bytes, dict[str, Any]]]:
        """Yields each complete row's position, line and content. `repairs` truncates a half-written last row."""
        if not has_content(self.rows_path):
            return
        with self.rows_path.open("r+b" if repairs else "rb") as file:
            end = 0
            for number, line in enumerate(file, 1):
                if line.strip():
                    try:
                        position = self.layout.position(row := json.loads(line))
                        if "error" not in row:
                            raise KeyError(number)
                    except (ValueError, KeyError, TypeError):
                        if line.endswith(b"\n") or not _begins_like(line, _ROW_START):
                            raise self._not_ours(self.rows_path, f": line {number} is not one of its rows") from None
                        if repairs:
                            file.truncate(end)
                        return
                    yield position, line.rstrip() + b"\n", row
                end += len(line)
                if repairs and not line.endswith(b"\n"):
                    file.write(b"\n")

    def outcomes(self, repairs: bool = False) -> Iterator[tuple[int, Outcome]]:
        """Yields the position and outcome of each saved row. Of two at one position, the first is the one in force."""
        for position, _, row in self.saved_rows(repairs):
            if isinstance(vector := row.get("embedding"), list):
                self.vector_width = len(vector)
            yield position, self._outcome(row)

    def _outcome(self, row: dict[str, Any]) -> Outcome:
        return Outcome.of(row, self.task, self._is_openai)

    def check_suits(self, is_openai: bool) -> None:
        """Raises InvalidConfig if the job's answers can't be written in the output's format."""

    def read_progress(self, retries: Retries) -> None:
        """Counts the saved rows, and sets the state of each."""
        for position, outcome in self.outcomes(repairs=True):
            if self.states[position] != MISSING:
                continue
            if (outcome.error is not None or outcome.is_cut_off) and retries(self.layout.key(position)[0], outcome):
                self.states[position], self._drops_rows = TO_RETRY, True
            else:
                self.count(position, outcome)

    def open(self, rows: Input) -> None:
        """Drops the rows that will be retried, and opens the output for appending."""
        if self._drops_rows and has_content(self.rows_path):
            real = self.rows_path.resolve()
            with replacing(real, real.with_name(real.name + ".job.rewrite")) as file:
                file.writelines(line for position, line, _ in self.saved_rows() if self.states[position] == DONE)
        self.states = self.states.replace(bytes([TO_RETRY]), bytes([MISSING]))
        self._input = rows
        self._output = self._files.enter_context(self.rows_path.open("ab", buffering=0))

    def with_columns(self, answer: dict[str, Any], row: Row) -> dict[str, Any]:
        self._kept_as = self._kept_as or kept_as(self._input.kept_names, answer)
        answer["custom_id" if self._is_openai else "id"], columns = self._input.plain_cells(row)
        return answer | {self._kept_as[name]: value for name, value in columns.items()}

    def count(self, position: int, outcome: Outcome) -> None:
        self.states[position] = DONE
        self.rows += 1
        if outcome.error is not None:
            self.tally["errors"] += 1
            self.last_error = outcome.error
        self.tally["cut_off"] += outcome.is_cut_off
        self.tally["unparsed"] += outcome.is_unparsed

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
        self.count(self.layout.position(row), self._outcome(row))
        if time.monotonic() > self._synced + _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        os.fsync(self._output.fileno())
        self._synced = time.monotonic()

    def finish(self) -> None:
        """Completes the output, after the last row has been appended."""
        self.sync()

    def join(self, shards: list[Any], file: IO[bytes]) -> None:
        """Writes the rows of finished shards in input order. Their stores are of this one's class."""
        lines = ((self.layout.position(row), line) for shard in shards for _, line, row in shard.saved_rows())
        file.writelines(sorted_on_disk(lines, self.layout.size, self.output.parent))

    def close(self) -> None:
        self._files.close()
