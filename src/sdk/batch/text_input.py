"""A job's input as JSON Lines, a JSON array, CSV or plain lines."""

import contextlib
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ...engine.prompts.intake import map_strings
from ...errors import InvalidRequest
from ..fields import column_for
from ..protocols.openai.retrieval import read_embeddings
from .columns import Names, column_key, header_names
from .formats.format_3 import text_checksum
from .formats.json_reader import JsonArrayReader
from .formats.table_reader import TableReader
from .formats.text_reader import Header, Record, TextReader, sha256_of
from .formats.titles import TitledTableReader
from .rows import Entry, Input, openai_request, value_in
from .source import Source
from .text_file import detect_encoding, is_misread_utf8, open_text

logger = logging.getLogger("headrace")
_SAMPLE_ROWS = 32
_BACKSLASHED_QUOTE = re.compile(r'"[^"]*\\"')


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key[:80]!r} is repeated")
    return content


def _escapes_with_backslashes(record: Record, width: int) -> bool:
    """Such a cell seems to end at its first escaped mark. It is split there, or read as unquoted with all its marks."""
    endings = "".join(field[-1:] for field in record.fields)
    if len(record.fields) > width and '"' in endings.partition("\\")[2]:
        return True
    cell = next(filter(_BACKSLASHED_QUOTE.match, record.fields), None)
    return cell is not None and cell.replace('"', '""') not in "".join(line.text + line.ending for line in record.lines)


class TextInput(Input):
    _json = json.JSONDecoder(strict=False, parse_constant=lambda name: None, object_pairs_hook=_unique_keys)

    def __init__(self, source: Source, saved_encoding: str | None = None, saved_format: int | None = None) -> None:
        """A job that has begun, in the job format `saved_format`, keeps its way of dividing the file into rows."""
        super().__init__(source)
        self._table_reader = TableReader if saved_format and saved_format < 5 else TitledTableReader
        encoding = source.encoding or saved_encoding
        reader = open_text(source.path, encoding)
        self.sha256 = sha256_of(source.path)
        names_columns = bool(source.column or source.id_column or len(source.prompt_columns) > 1)
        self.format = source.format or reader.guess_format(names_columns)
        if not saved_format and not source.format and JsonArrayReader(reader.path, reader.encoding).is_array():
            self.format = "json"
        self.has_options = self._is_json = self.format in ("jsonl", "json")
        self._reader = self._make_reader(reader, is_known=bool(encoding) or self._is_json)
        self.encoding = self._reader.encoding
        self._header = self._find_header()
        self._names = header_names(self._header.record.fields)
        self._width = self._usual_width() if self._names else 0
        self.has_messages = self.has_options and not source.is_data
        if self.format == "jsonl":
            self._check_is_json_lines(start := reader.first_lines())
            self.openai_url = self._find_openai_url(start)
        elif self.format == "json":
            self.openai_url = self._find_openai_url([each.content[0] for each in islice(self.entries(), _SAMPLE_ROWS)])
        elif self.format == "lines" and (len(source.prompt_columns) > 1 or source.id_column):
            raise InvalidRequest(f"{source.path} is plain lines, each of which is one field. Use CSV or JSON Lines.")
        elif self._names:
            self._check_header()
        self.has_chats |= bool(self.openai_url)
        self._survey()
        self._report_skipped()

    def _make_reader(self, reader: TextReader, is_known: bool) -> TextReader:
        """`is_known` says whether `reader` already has the right encoding."""
        if self.format == "json":
            return JsonArrayReader(reader.path, reader.encoding)
        return self._table_reader(reader.path, reader.encoding if is_known else detect_encoding(reader), self.format)

    def _find_header(self) -> Header:
        column = self.source.prompt_columns[0]
        if "." in column and self.source.framing.fields:
            column = column_for(column, lambda name: self._reader.header(self.format, name).has_column(name)) or column
        return self._reader.header(self.format, column)

    def _usual_width(self) -> int:
        """Returns the most fields that a row may have. In some files, every row ends with a spare delimiter."""
        widths = [len(each.fields) for each in islice(self._reader.rows(self.format, self._header), _SAMPLE_ROWS)]
        return max([len(self._names), *(width for width in widths if widths.count(width) > len(widths) / 2)])

    def _object(self, text: str) -> dict[str, Any]:
        try:
            content = self._json.decode(text)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"not valid JSON ({getattr(error, 'msg', error)})") from None
        if self.format == "json" and isinstance(content, str | list):  # an array of prompts
            return {self.source.prompt_columns[0]: content}
        if not isinstance(content, dict):
            raise InvalidRequest("not a JSON object")
        return content

    def _objects(self, lines: list[str]) -> Iterator[dict[str, Any]]:
        for text in lines:
            with contextlib.suppress(InvalidRequest):  # the row gets its error when it is run
                yield self._object(text)

    def _check_is_json_lines(self, start: list[str]) -> None:
        """By default, pandas writes a whole table as one object with a member for each column."""
        source = self.source
        only = next(self._objects(start), {}) if len(start) == 1 and not source.format else {}
        is_by_column = ".json" in source.path.suffixes[-2:] and only and "messages" not in only
        if (is_by_column and all(isinstance(each, dict | list) for each in only.values())) or (
            start and (start[0] in ("[", "{") or start[0].startswith("[{"))
        ):
            raise InvalidRequest(
                f"{source.path} is one JSON document. Save its rows as an array of objects, or as JSON Lines. In "
                'pandas, pass orient="records".'
            )

    def _find_openai_url(self, start: list[str]) -> str | None:
        for row in () if self.source.is_data else self._objects(start):
            if "custom_id" in row and isinstance(row.get("body"), dict) and not row.keys() & {"prompt", "messages"}:
                return openai_request(row, Names(row))[0]
        return None

    def _check_header(self) -> None:
        source, header = self.source, self._header.record
        required = source.required_columns(Names(self._names)) + source.id_columns
        if header.problem:
            raise InvalidRequest(f"The header of {source.path}, on line {header.number}, {header.problem}.")
        if missing := Names(self._names).first_missing(required + source.listed_columns):
            advice = "" if source.framing.template else " Name the one that holds the prompts with --column."
            raise InvalidRequest(
                f"{source.path} has no column {missing!r}. Its header seems to be {str(header.fields)[:300]}.{advice}"
            )
        self._check_unique(Names(header.fields), source.used_columns(Names(self._names)) + source.id_columns)

    def _survey(self) -> None:
        """Reads every row, since any row may have a column or an adapter that the others lack."""
        seen = dict[str, None]()
        for entry in self.entries():
            self.checksums.append(entry.checksum)
            try:
                columns = {} if entry.problem else self._parse(entry.content)
            except InvalidRequest:
                continue  # the row gets its error when it is run
            seen |= dict.fromkeys(columns)
            if not entry.problem:
                self._note_row(columns)
            if self._is_json and not entry.problem:
                self._survey_object(columns, entry.place)
        if self._names:  # an unnamed column counts only if it has content
            seen = {
                name: None for name, own in zip(self._names, self._header.record.fields) if own.strip() or name in seen
            }
        self._check_has_fields(names := Names(seen))
        self.kept_names = self.kept(names)

    def _check_has_fields(self, names: Names) -> None:
        source = self.source
        if names.all and (
            missing := names.first_missing(
                [*filter(None, [source.column, source.score_column]), *source.listed_columns]
            )
        ):
            raise InvalidRequest(f"No row of {source.path} has a field {missing!r}, only {str(names.all)[:300]}.")

    def _survey_object(self, columns: dict[str, Any], place: str) -> None:
        source, names = self.source, Names(columns)
        fields = (name for name in source.framing.required_fields if not column_for(name, names.has))
        if missing := next(fields, None) or names.first_missing(source.id_columns):
            raise InvalidRequest(f"{source.path} has no field {missing!r} on {place}, only {str(names.all)[:300]}.")
        self._check_unique(names, source.used_columns(names) + source.id_columns)
        options = value_in(columns, names, "body") if self.openai_url else self.options_of(columns, names)
        if not isinstance(options, dict):
            return
        self.adapters.update(name for name in map(options.get, ("adapter", "model")) if name and isinstance(name, str))
        if self.openai_url and "input" in options:
            with contextlib.suppress(InvalidRequest):
                body, _ = read_embeddings(options)
                self.embedding_options.add((body.dimensions, body.prompt_name))

    def _report_skipped(self) -> None:
        line, path = self._header.record.number, self.source.path
        above = islice(self._reader.lines(), max(0, line - 1))
        if count := sum(1 for each in above if each.problem or each.text.strip(' ,;\t|"')):
            logger.warning("%s: skipped %d lines above the header on line %d.", path, count, line)
        if below := self._reader.lines_below:
            logger.warning("%s: skipped %d lines below the table's last row.", path, below)
        self.skipped = count + below

    def entries(self) -> Iterator[Entry]:
        header_checksum = text_checksum(self._header.record.fields)
        unit = "item" if self.format == "json" else "line"
        for record in self._reader.rows(self.format, self._header):
            checksum = text_checksum(record.fields, header_checksum)
            yield Entry(f"{unit} {record.number}", record.fields, checksum, record.problem or self._doubt(record))

    def _doubt(self, record: Record) -> str | None:
        """Describes why a record that could be read may not be the row that the file's writer meant."""
        source, header, lines = self.source, self._header, record.lines
        if self.encoding == "cp1252" and not source.encoding and is_misread_utf8(" ".join(record.fields)):
            return 'seems to be UTF-8, in a file that is otherwise cp1252. If it is not, pass encoding="cp1252"'
        if len(self._names) > 1 and record.fields == header.record.fields:
            return "repeats the header"
        if self.format == "csv" and _escapes_with_backslashes(record, len(self._names)):
            return (
                "escapes a quotation mark with a backslash, where CSV doubles it. Save the file with doubled marks, "
                """in Spark with escape='"'. If it is tab-separated text without quoting, pass format="tsv\""""
            )
        # Many programs write TSV without quoting, and then two stray quotation marks look like one long cell.
        may_be_unquoted = header.delimiter[0] == "\t" and len(lines) > 1 and not source.format
        if may_be_unquoted and all(
            each.text.count("\t") == len(self._names) - 1 and each.text[0] != "\t" for each in lines
        ):
            return (
                f"has a quotation that ends on line {lines[-1].number}, yet each of those lines looks like a row. Pass "
                'format="tsv" if quotation marks are ordinary characters in this file, or format="csv" if they quote'
            )
        return None

    def _parse(self, fields: list[str]) -> dict[str, Any]:
        if self._is_json:
            return self._object(fields[0])
        if self.format == "lines":
            return {column_key(self.source.prompt_columns[0]): fields[0]}
        header = self._header.record.fields
        if len(fields) > self._width or any(text.strip() for text in fields[len(header) :]):
            raise InvalidRequest(f"has {len(fields)} fields, and the header has {len(header)}")
        cells = zip(self._names, header, fields + [""] * len(header))
        return {name: text for name, own, text in cells if text or own.strip()}

    def columns_of(self, entry: Entry) -> dict[str, Any]:
        columns = self._parse(entry.content)
        return dict(map_strings(columns, str)) if self._is_json else columns

    def _cell(self, value: Any) -> Any:
        """CSV has no null but the empty cell."""
        return None if value == "" and not self._is_json else value
