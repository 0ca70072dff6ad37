"""How job format 5 divides a workbook into rows. A change here would attach stored answers to other prompts."""

import contextlib
import re
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.datetime import from_excel

from ....errors import InvalidRequest
from .cell_formats import shown
from .table_reader import width
from .text_reader import Record
from .titles import header_below

_HEADER_WITHIN = 32  # rows that are not empty
_MAX_ROWS = 2**20  # as in Excel
_MAX_UNPACKED = 2**32  # bytes
_WORKBOOK, _STALE = "xl/workbook.xml", re.compile(rb'fullCalcOnLoad="(1|true)"')
_EAST_ASIAN_DATES = frozenset((*range(27, 37), *range(50, 59)))  # built-in formats, which openpyxl takes for numbers


class SheetReader:
    """Reads one sheet: the one that is named, or else the only visible one with a row that `is_header` accepts."""

    def __init__(self, path: Path, sheet: str | None, is_header: Callable[[list[str]], bool]) -> None:
        self._path = path
        self.uncalculated: set[int] = set()  # the numbers of the rows read so far that have such a formula
        with self._workbook() as (book, formulas):
            starts = {
                each.title: list(islice(self._filled_rows(each, formulas), _HEADER_WITHIN))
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
        self.uncalculated.clear()
        self.rows_above = sum(1 for row in start if row.number < self.header.number)

    @contextlib.contextmanager
    def _workbook(self) -> Iterator[tuple[Any, Any]]:
        """Gives the workbook's values, and also its formulas if it says that they have yet to be calculated."""
        with self._path.open("rb") as file:
            try:
                archive = zipfile.ZipFile(file)
                if sum(each.file_size for each in archive.infolist()) > _MAX_UNPACKED:
                    raise ValueError("it unpacks to more than 4 GiB")
                load = partial(openpyxl.load_workbook, file, read_only=True, keep_links=False)
                is_stale = _WORKBOOK in archive.namelist() and _STALE.search(archive.read(_WORKBOOK))
                yield load(data_only=True), load() if is_stale else None
            except InvalidRequest:
                raise
            except Exception as error:  # openpyxl lets the errors of zip, XML and its own checks through
                raise InvalidRequest(
                    f"{self._path} can't be read as a workbook ({str(error)[:200]}). Save it as .xlsx without a "
                    "password, or as CSV."
                ) from error

    def rows(self) -> Iterator[Record]:
        """Yields the rows below the header. An empty row keeps its place, unless only empty ones follow it."""
        with self._workbook() as (book, formulas):
            last = self.header.number
            for row in self._filled_rows(book[self._title], formulas):
                if row.number > last:
                    yield from (Record(number, []) for number in range(last + 1, row.number))
                    yield row
                    last = row.number

    def _filled_rows(self, sheet: Any, formulas: Any) -> Iterator[Record]:
        """Libraries that write formulas don't calculate them, and save no result or a 0. Such a cell is empty."""
        sources = _rows_of(formulas[sheet.title]) if formulas else repeat(())
        for number, (cells, own_sources) in enumerate(zip(_rows_of(sheet), sources), 1):
            if number > _MAX_ROWS:
                raise ValueError(f"a sheet has more than {_MAX_ROWS:,} rows")
            lacking = {at for at, each in enumerate(own_sources) if each.data_type == "f" and not cells[at].value}
            texts = ["" if at in lacking else _text(cell, sheet) for at, cell in enumerate(cells)]
            while texts and not texts[-1]:
                texts.pop()
            if lacking:
                self.uncalculated.add(number)
            if lacking or any(text.strip() for text in texts):
                yield Record(number, texts)


def _rows_of(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some programs state too small a size, and openpyxl would stop there
    yield from sheet.iter_rows()


def _header(rows: list[Record], is_header: Callable[[list[str]], bool]) -> Record | None:
    first = next((row for row in rows if is_header(row.fields)), None)
    if not first:
        return None
    following = next((row for row in rows if row.number > first.number), Record(0, []))
    if width(first) == 1 and width(following) > 1 and is_header(following.fields):
        return following
    return header_below(rows, first, lambda row: is_header(row.fields)) or first


def _text(cell: Any, sheet: Any) -> str:
    if (value := cell.value) is None or isinstance(value, str):
        return shown(value, cell.number_format if value else "")
    if cell.data_type == "n" and cell.style_array.numFmtId in _EAST_ASIAN_DATES:
        value = from_excel(value, sheet.parent.epoch)
    return shown(value, cell.number_format)
