"""Reads the input of a job in format 1 or 2 as the release that began the job did."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import chardet

from ...errors import InvalidRequest
from ...params import FILE_OPTIONS
from .columns import Names, column_key
from .formats.text_reader import Record, TextReader
from .rows import Input, Row, value_in
from .text_file import detect_encoding
from .text_input import TextInput

_TOP_LEVEL_OPTIONS = {
    "max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids",
    "ignore_eos", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "logprobs",
    "prompt_logprobs", "top_logprobs", "priority", "timeout", "truncate", "continue_final_message", "cache_salt",
    "schema", "regex", "choices", "tools", "tool_choice", "template_kwargs",
}  # fmt: skip


class OlderInput(Input):
    """Cells go into prompts as they are, and the last of several columns with one name counts."""

    def requests(self, done: bytearray, tokenizer: Any) -> Iterator[Row]:
        self.has_messages |= self.has_options
        for row in super().requests(done, None):
            if isinstance(row.body, dict):
                row.body.pop("model", None)
            yield row

    def _check_unique(self, names: Names, wanted: list[str]) -> None: ...

    def _check_request(self, columns: dict[str, Any], names: Names) -> None: ...

    def _cell(self, value: Any) -> Any:
        return value

    def options_of(self, columns: dict[str, Any], names: Names) -> dict[str, Any]:
        data = set(map(column_key, self.source.framing.fields))
        options = {
            key: value for name, value in columns.items() if (key := column_key(name)) in _TOP_LEVEL_OPTIONS - data
        }
        nested = None if "options" in data else value_in(columns, names, "options")
        if isinstance(nested, dict) and nested.keys() <= FILE_OPTIONS:
            options |= nested
        return {name: value for name, value in options.items() if value is not None}


class OlderTextInput(OlderInput, TextInput):
    _json = json.JSONDecoder(strict=False, parse_constant=lambda name: None)

    def _make_reader(self, reader: TextReader, is_known: bool) -> TextReader:
        with contextlib.suppress(InvalidRequest):  # format 1 did not store the encoding, and took such a file for UTF-8
            if not is_known:
                return TextReader(reader.path, detect_encoding(reader, chardet.EncodingEra.MODERN_WEB))
        return reader

    def _check_is_json_lines(self, start: list[str]) -> None: ...

    def _check_has_fields(self, names: Names) -> None: ...

    def _doubt(self, record: Record) -> None: ...

    def _find_openai_url(self, start: list[str]) -> str | None:
        is_openai = any('"custom_id"' in text and '"body"' in text for text in start)
        return "/v1/chat/completions" if is_openai and not self.source.framing.template else None

    def _parse(self, fields: list[str]) -> dict[str, Any]:
        header = self._header.record.fields
        if self.format != "csv" or any(text.strip() for text in fields[len(header) :]):
            return super()._parse(fields)
        return {name.strip(): text for name, text in zip(header, fields + [""] * len(header)) if name.strip()}
