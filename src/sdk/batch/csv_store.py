"""A job whose output is CSV or TSV, written so that a spreadsheet shows each cell and runs none."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

from .answers import EXTRAS, kept_as, usual_fields
from .formats.table_reader import TableReader
from .offsets import sorted_on_disk
from .ordered_store import OrderedStore
from .store import has_content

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


def _json_cells(row: dict[str, str], *names: str) -> dict[str, Any]:
    """Parses those of the named cells that are there, and are JSON."""
    values = {}
    for name in names:
        with suppress(KeyError, ValueError, RecursionError):
            values[name] = json.loads(row[name])
    return values


class CsvStore(OrderedStore):
    def __init__(self, output: Path) -> None:
        super().__init__(output)
        self._delimiter = "\t" if output.suffix.lower() == ".tsv" else ","

    def published(self) -> tuple[list[str], Iterator[dict[str, str]]]:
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
        for row in self.published()[1]:
            outcome = {name: row.get(name) or None for name in ("error", "finish_reason", "parse_error", "reasoning")}
            yield outcome | _json_cells(row, "index", "sample", "usage")

    def _line(self, cells: Iterable[str]) -> bytes:
        quoted = ('"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell for cell in cells)
        return (self._delimiter.join(quoted) + "\r\n").encode(errors="backslashreplace")

    def _own_columns(self, present: set[str]) -> list[str]:
        return usual_fields(self.task) + [name for name in EXTRAS if name in present]

    def _start(self, names: list[str], file: IO[bytes]) -> list[str]:
        header = list(dict.fromkeys(names))
        file.write(codecs.BOM_UTF8 + self._line(header))  # without the mark, Excel reads the file as a code page
        return header

    def _write(self, indices: range, file: IO[bytes]) -> None:
        rows, (earlier_header, earlier_rows) = self._input, self.published()
        own = self._own_columns({*earlier_header}.union(name for *_, answer in self.saved_rows() for name in answer))
        kept = {name: _cell(output) for name, output in kept_as(rows.kept_names, own).items()}
        header = self._start([*own, *kept.values(), *earlier_header], file)  # someone may have added a column
        skipped = bytearray([1]) * rows.count
        skipped[indices.start : indices.stop : indices.step] = bytes(len(indices))
        with closing(self._new_answers()) as answers:
            for row in rows.rows(skipped):
                row_id, values = rows.plain_cells(row)
                copied = {"id": _cell(row_id)} | {output: _cell(values.get(name)) for name, output in kept.items()}
                for answer in islice(answers, self.layout.samples):
                    cells = next(earlier_rows, {})
                    if answer:
                        cells |= {name: _cell(answer.get(name)) for name in own} | copied
                    file.write(self._line(cells.get(name, "") for name in header))

    def join(self, shards: list["CsvStore"], file: IO[bytes]) -> None:
        names = [name for shard in shards for name in shard.published()[0]]
        header = self._start([*self._own_columns(set(names)), *names], file)
        lines = (
            (
                self.layout.position(_json_cells(row, "index", "sample")),
                self._line(row.get(name, "") for name in header),
            )
            for shard in shards
            for row in shard.published()[1]
        )
        file.writelines(sorted_on_disk(lines, self.layout.size, self.output.parent))
