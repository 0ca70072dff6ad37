"""Job format 3, as its differences from format 2. Never change these formulas: stored jobs are compared by them."""

import base64
import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy

from ..job import JobFile, ModelIdentity, RowTask
from ..rows import Input
from .format_2 import Format2
from .text_reader import TextReader, sha256_of, unicode_encoding

_ENGINE_OPTIONS = ("reply_format", "trust_remote_code")


class Format3(Format2):
    """The job's file has a checksum for each row, so that a row which has no answer yet may be corrected."""

    version = 3
    may_change_encoding = True
    recorded_options: Mapping[str, tuple[str, ...]] = {
        **Format2.recorded_options,
        "numerics": (*Format2.recorded_options["numerics"], "deterministic"),
        "model": (*Format2.recorded_options["model"], *_ENGINE_OPTIONS),
    }

    def describe(self, rows: Input, model: ModelIdentity, task: RowTask, seed: int, date: str) -> JobFile:
        job = super().describe(rows, model, task, seed, date)
        job["numerics"]["deterministic"] = model.options.deterministic
        job["engine"] = {name: getattr(model.options, name) for name in _ENGINE_OPTIONS}
        if column := rows.source.framing.image_column:
            job["input"]["image_column"] = column
        if model.vision:
            described = json.dumps(model.vision, sort_keys=True).encode()
            job["fingerprints"]["vision settings or weights"] = hashlib.sha256(described).hexdigest()
        if model.is_gguf:
            del job["fingerprints"]["settings"]
        return job

    def extend(self, job: JobFile, rows: Input) -> JobFile:
        checksums = base64.b64encode(numpy.asarray(rows.checksums, "<u4").tobytes()).decode()
        changed = {"sha256": rows.sha256, "encoding": rows.encoding, "rows": rows.count}
        return job | {"input": job["input"] | changed, "row_checksums": checksums}

    def encoding(self, saved: JobFile, path: Path) -> str | None:
        """A corrected file may have been saved in another encoding. A code page holds while the file is not Unicode."""
        encoding = str(saved["input"]["encoding"])
        if saved["input"]["sha256"] == sha256_of(path):
            return encoding
        if encoding.startswith("utf-") or unicode_encoding(path) != "utf-8":
            return None
        return encoding if any(line.undecoded for line in TextReader(path, "utf-8").lines()) else None

    def has_only_grown(self, saved: JobFile, rows: Input) -> bool:
        """Only the count is compared here. `changed_rows` compares the rows."""
        return bool(saved["input"]["rows"] <= rows.count)

    def changed_rows(self, saved: JobFile, rows: Input) -> Iterator[int]:
        stored = numpy.frombuffer(base64.b64decode(saved["row_checksums"]), "<u4")
        return map(int, numpy.flatnonzero(stored != numpy.asarray(rows.checksums)[: len(stored)]))


def text_checksum(fields: list[str], header_checksum: int = 0) -> int:
    return zlib.crc32(json.dumps(fields).encode(), header_checksum)


def parquet_checksum(row: dict[str, Any]) -> int:
    return zlib.crc32(msgspec.json.encode(row, enc_hook=str))
