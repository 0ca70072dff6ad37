"""A job's input as several files, one after another. Each is read as it would be alone, so their formats may differ."""

import os
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ...errors import InvalidRequest
from ..framing import Filler
from .columns import Names
from .rows import Entry, Input, Row
from .source import Source


class FilesInput(Input):
    """An entry's content is the file's input and its own entry."""

    format = "files"

    def __init__(self, source: Source, name: str, parts: list[Input]) -> None:
        super().__init__(source)
        self.name, self._parts = name, [part for part in parts if part.count]
        self.skipped = sum(part.skipped for part in parts)
        self.openai_url = self._parts[0].openai_url if self._parts else None
        for part in self._parts:
            if bool(part.openai_url) != bool(self.openai_url):
                raise InvalidRequest(
                    f"Only one of {self._parts[0].name} and {part.name} is an OpenAI Batch file. Make each a job."
                )
            self.checksums.extend(part.checksums)
            self.adapters |= part.adapters
            self.embedding_options |= part.embedding_options
            self.has_options |= part.has_options
            self.has_typed_cells |= part.has_typed_cells
            self.has_chats |= part.has_chats
        self.kept_names = list(dict.fromkeys(name for part in self._parts for name in part.kept_names))
        unseen = [part.unseen_fields for part in self._parts if part.unseen_fields is not None]
        self.unseen_fields = set.intersection(*unseen) if unseen else None

    def entries(self) -> Iterator[Entry]:
        for part in self._parts:
            name = os.path.relpath(part.source.path, self.source.path)
            for entry in islice(part.entries(), part.count):
                yield Entry(f"{name}, {entry.place}", (part, entry), entry.checksum, entry.problem)

    def columns_of(self, entry: Entry) -> dict[str, Any]:
        part, own = entry.content
        return dict(part.columns_of(own))

    def read_request(self, row: Row, entry: Entry, columns: dict[str, Any], names: Names, filler: Filler) -> None:
        part, own = entry.content
        part.read_request(row, own, columns, names, filler)
