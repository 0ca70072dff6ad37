"""How job format 5 divides a workbook into rows. A change here would attach stored answers to other prompts."""

import contextlib
import zipfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.datetime import from_excel

from ....errors import InvalidRequest
from .cell_formats import shown
from .text_reader import Record

_HEADER_WITHIN = 32  # rows that are not empty
_MAX_ROWS = 2**20  # as in Excel
_MAX_UNPACKED = 2**32  # bytes
_EAST_ASIAN_DATES = frozenset((*range(27, 37), *range(50, 59)))  # built-in formats, which openpyxl takes for numbers


class SheetReader:
    """Reads one sheet: the one that is named, or else the only visible one with a row that `is_header` accepts."""

    def __init__(self, path: Path, sheet: str | None, is_header: Callable[[list[str]], bool]) -> None:
        self._path = path
        with self._workbook() as book:
            starts = {
                each.title: list(islice(_filled_rows(each), _HEADER_WITHIN))
                for each in book.worksheets
                if (each.sheet_state == "visible" if sheet is None else each.title.casefold() == sheet.casefold())
            }
            if not starts:
                raise InvalidRequest(f"{path} has no sheet {sheet!r}, only {str(book.sheetnames)[:300]}.")
        headers = {title: header for title, rows in starts.items() if (header := _header(rows, is_header))}
        if len(headers) > 1:
            raise InvalidRequest(
                f"{path} has the job's column in {len(headers)} sheets, {str(list(headers))[:300]}. Choose one with "
                "sheet= (--sheet)."
            )
        # If no row fits, the first is taken, so that the error for the missing column can show it.
        self._title = next(iter(headers), None) or next(filter(starts.get, starts), next(iter(starts)))
        start = starts[self._title]
        self.header = headers.get(self._title) or next(iter(start), Record(0, []))
        self.rows_above = sum(1 for row in start if row.number < self.header.number)

    @contextlib.contextmanager
    def _workbook(self) -> Iterator[Any]:
        with self._path.open("rb") as file:
            try:
                if sum(each.file_size for each in zipfile.ZipFile(file).infolist()) > _MAX_UNPACKED:
                    raise ValueError("it unpacks to more than 4 GiB")
                yield openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            except InvalidRequest:
                raise
            except Exception as error:  # openpyxl lets the errors of zip, XML and its own checks through
                raise InvalidRequest(
                    f"{self._path} can't be read as a workbook ({str(error)[:200]}). Save it as .xlsx without a "
                    "password, or as CSV."
                ) from error

    def rows(self) -> Iterator[Record]:
        """Yields the rows below the header. An empty row keeps its place, unless only empty ones follow it."""
        with self._workbook() as book:
            last = self.header.number
            for row in _filled_rows(book[self._title]):
                if row.number > last:
                    yield from (Record(number, []) for number in range(last + 1, row.number))
                    yield row
                    last = row.number


def _header(rows: list[Record], is_header: Callable[[list[str]], bool]) -> Record | None:
    """A title may be the column's name. Then the next row names it too, among others."""
    for row, following in zip(rows, [*rows[1:], Record(0, [])]):
        if is_header(row.fields):
            is_title = _width(row) == 1 and _width(following) > 1 and is_header(following.fields)
            return following if is_title else row
    return None


def _width(row: Record) -> int:
    return sum(1 for text in row.fields if text.strip())


def _filled_rows(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # some programs state too small a size, and openpyxl would stop there
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if number > _MAX_ROWS:
            raise ValueError(f"a sheet has more than {_MAX_ROWS:,} rows")
        texts = [_text(cell, sheet) for cell in cells]
        while texts and not texts[-1]:
            texts.pop()
        if any(text.strip() for text in texts):
            yield Record(number, texts)


def _text(cell: Any, sheet: Any) -> str:
    if (value := cell.value) is None or isinstance(value, str):
        return shown(value, "")
    if cell.data_type == "n" and cell.style_array.numFmtId in _EAST_ASIAN_DATES:
        value = from_excel(value, sheet.parent.epoch)
    return shown(value, cell.number_format)
