"""A job whose output is CSV or TSV, written so that a spreadsheet shows each cell and runs none."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, Any

from .answers import EXTRAS, Columns, kept_as
from .formats.table_reader import TableReader
from .ordered_store import OrderedStore
from .rows import Input
from .store import has_content, plain_cells

# A spreadsheet takes such a cell for a formula, unless an apostrophe goes before it. A cell that only looks escaped
# is escaped too, so that a reader can always take the apostrophe off again.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@＝＋－＠])")
_NUMBER = re.compile(r"-[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


def _cell(value: Any) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


class CsvStore(OrderedStore):
    def __init__(self, output: Path) -> None:
        super().__init__(output)
        self._delimiter = "\t" if output.suffix.lower() == ".tsv" else ","

    def _published(self) -> tuple[list[str], Iterator[dict[str, str]]]:
        """Returns the output's header and its rows, with their cells still escaped."""
        if not has_content(self.output):
            return [], iter(())
        records = TableReader(self.output, "utf-8", "csv").records(self._delimiter)
        header = next(records).fields

        def rows() -> Iterator[dict[str, str]]:
            for record in records:
                if record.problem or len(record.fields) != len(header):
                    raise self._not_ours(self.output, f": line {record.number} is not one of its rows")
                yield dict(zip(header, record.fields))

        if header[:2] != ["index", "id"] or "error" not in header:
            raise self._not_ours(self.output, ": it has another header")
        return header, rows()

    def _published_outcomes(self) -> Iterator[dict[str, Any]]:
        for index, row in enumerate(self._published()[1]):
            outcome = {name: row.get(name) or None for name in ("error", "finish_reason", "parse_error")}
            yield outcome | {"index": index if row["index"] == str(index) else None}

    def _line(self, cells: Iterable[str]) -> bytes:
        quoted = ('"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell for cell in cells)
        return (self._delimiter.join(quoted) + "\r\n").encode(errors="backslashreplace")

    def _write(self, rows: Input, columns: Columns, file: IO[bytes]) -> None:
        earlier_header, earlier_rows = self._published()
        present = {*earlier_header, *(name for _, answer in self._saved_rows(rows.count) for name in answer)}
        own = ["index", "id", *(["embedding"] if columns.vector_width else ["text", "finish_reason"]), "usage", "error"]
        own += [name for name in EXTRAS if name in present]
        kept = {name: _cell(output) for name, output in kept_as(rows.kept_names, own).items()}
        header = list(dict.fromkeys([*own, *kept.values(), *earlier_header]))  # someone may have added a column
        file.write(codecs.BOM_UTF8 + self._line(header))  # without the mark, Excel reads the file as a code page
        with closing(self._new_answers(rows.count)) as answers:
            for row, answer in zip(rows.rows(), answers):
                cells = next(earlier_rows, {})
                if answer:
                    row_id, values = plain_cells(rows, row)
                    cells |= {name: _cell(answer.get(name)) for name in own} | {"id": _cell(row_id)}
                    cells |= {output: _cell(values.get(name)) for name, output in kept.items()}
                file.write(self._line(cells.get(name, "") for name in header))
