"""Where a job's rows come from: a file, a folder, a glob, a list of those, or a table in memory."""

import fnmatch
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from ...errors import InvalidConfig, InvalidRequest
from ..extras import require
from ..tables import is_arrow_backed
from .files_input import FilesInput
from .formats.file_list import binary_format, list_files
from .identity import is_older, saved_encoding
from .job import JobFile
from .object_input import ObjectInput
from .older_input import OlderInput, OlderTextInput
from .rows import Input
from .source import Source
from .text_input import TextInput

logger = logging.getLogger("headrace")
_WILDCARD = re.compile(r"[*?[]")
_TEXT_FORMATS = ("jsonl", "csv", "tsv", "lines")


def origin_of(given: Any) -> "Files | Memory":
    items = given if isinstance(given, list | tuple) else [given]
    if items and all(isinstance(each, str | os.PathLike) for each in items):
        return Files([Path(each) for each in items])
    return Memory(given)


def is_glob(path: Path) -> bool:
    """A file whose own name has a wildcard is not a glob."""
    return bool(_WILDCARD.search(str(path))) and not path.exists()


def _before_wildcards(path: Path) -> Path:
    return Path(*takewhile(lambda part: not _WILDCARD.search(part), path.parts)) if is_glob(path) else path


class Memory:
    path = Path()

    def __init__(self, table: Any) -> None:
        is_rows = isinstance(table, Sequence) and all(isinstance(row, Mapping) for row in table)
        is_frame = len(getattr(table, "shape", ())) == 2 and (is_arrow_backed(table) or hasattr(table, "iloc"))
        if not (is_rows or is_frame or isinstance(table, Mapping)):
            raise InvalidRequest(
                f"A batch job's input is a path, or a table that can be read more than once, not "
                f"{type(table).__name__}. Pass a pandas or polars DataFrame, an Arrow table, a Hugging Face Dataset, "
                "or a list of mappings."
            )
        if is_frame and hasattr(table, "with_format") and table.format["type"] == "custom":
            raise InvalidRequest("A batch job reads a dataset's stored rows, not its transform's. Apply it with map().")
        self._table = table

    def includes(self, path: Path) -> bool:
        return False

    def open(self, source: Source, saved: JobFile | None) -> Input:
        if source.format or source.encoding or source.sheet:
            raise InvalidRequest("format, encoding and sheet are for files, and the input is a table in memory.")
        if is_older(saved):
            raise InvalidConfig("The output belongs to a job that read a file. Choose another output.")
        if isinstance(self._table, Mapping) or not is_arrow_backed(self._table):
            return ObjectInput(source, self._table)
        require("pyarrow", "parquet")
        from .arrow_input import ArrowInput
        from .formats.arrow_reader import ArrowReader, table_part

        return ArrowInput(source, "The table", "arrow", ArrowReader([table_part(self._table)]))


class Files:
    """`path` is the one file, or else the folder that the files are under."""

    def __init__(self, given: list[Path]) -> None:
        if len(given) == 1:
            self._given, self._name, self.path = given, str(given[0]), _before_wildcards(given[0])
            return
        self._given, self._name = [each.absolute() for each in given], f"{given[0]} and the other inputs"
        starts = map(_before_wildcards, self._given)
        self.path = Path(os.path.commonpath([each if each.is_dir() else each.parent for each in starts]))

    def includes(self, path: Path) -> bool:
        """Returns whether a file at this path would be read as input."""
        places = [path.resolve(), *path.resolve().parents]
        return any(
            any(_matches(place, each.resolve()) for place in places) if is_glob(each) else each.resolve() in places
            for each in self._given
        )

    def open(self, source: Source, saved: JobFile | None) -> Input:
        if saved and is_older(saved):
            if len(self._given) > 1 or is_glob(self._given[0]):
                raise InvalidConfig("The output belongs to a job that read one file or folder. Choose another output.")
            return _open_older(source, saved)
        files = self._list(source)
        formats = {_format(file, source) for file in files}
        is_one = files == [self.path]
        if is_one and saved and saved["input"]["format"] in _TEXT_FORMATS:  # its first bytes may suggest another now
            return TextInput(source, saved_encoding(saved, source), saved["headrace_job"])
        if source.sheet and "xlsx" not in formats:
            raise InvalidRequest(f"sheet is for workbooks, and {self._name} is not one.")
        if is_one:
            return _open_file(source)
        # Files of one of these formats are read as one table, which keeps its types. Parquet goes by its files' names.
        if formats == {"arrow"} or (formats == {"parquet"} and files == sorted(set(files), key=str)):
            return _open_arrow(source, self._name, str(formats.pop()), files)
        return FilesInput(source, self._name, [_open_file(replace(source, path=file)) for file in files])

    def _list(self, source: Source) -> list[Path]:
        files = []
        for each in self._given:
            if not each.is_dir() and not is_glob(each):
                files.append(each)
                continue
            listing = list_files(each, has_format=bool(source.format))
            files += listing.files
            if notes := listing.passed_over:
                logger.warning("%s: took %d files beside its tables for notes, such as %s.", each, len(notes), notes[0])
        return files


def _matches(path: Path, pattern: Path) -> bool:
    if "**" in pattern.parts:
        return fnmatch.fnmatchcase(str(path), str(pattern).replace("**/", "*"))
    return path.match(str(pattern))


def _format(file: Path, source: Source) -> str | None:
    """Returns None for text whose format is still to be detected."""
    return source.format or (binary_format(file) if file.is_file() else None)


def _open_file(source: Source) -> Input:
    format = _format(source.path, source)
    if format in ("parquet", "arrow"):
        return _open_arrow(source, str(source.path), format, [source.path])
    if format != "xlsx":
        return TextInput(source)
    require("openpyxl", "xlsx")
    from .sheet_input import SheetInput

    return SheetInput(source)


def _open_arrow(source: Source, name: str, format: str, files: list[Path]) -> Input:
    require("pyarrow", "parquet")
    from .arrow_input import ArrowInput
    from .formats.arrow_reader import ArrowReader, file_part
    from .formats.pandas_reader import PandasReader

    reader = PandasReader(source.path, files) if format == "parquet" else ArrowReader(list(map(file_part, files)))
    return ArrowInput(source, name, format, reader)


def _open_older(source: Source, saved: JobFile) -> Input:
    if not source.path.is_dir() and _format(source.path, source) != "parquet":
        return OlderTextInput(source, saved_encoding(saved, source), saved["headrace_job"])
    require("pyarrow", "parquet")
    from .arrow_input import ArrowInput
    from .formats.parquet_reader import ParquetReader

    class OlderParquetInput(OlderInput, ArrowInput): ...

    return OlderParquetInput(source, str(source.path), "parquet", ParquetReader(source.path))
