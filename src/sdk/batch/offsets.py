"""Puts a file's records in order with constant memory, by keeping where each begins in a table on disk."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path


class OffsetTable:
    def __init__(self, folder: Path, size: int) -> None:
        self._size = size
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._file.truncate(8 * size)

    def __setitem__(self, position: int, offset: int) -> None:
        os.pwrite(self._file.fileno(), (offset + 1).to_bytes(8, "little"), 8 * position)

    def __iter__(self) -> Iterator[int | None]:
        """Yields the offset at each position, or None if none was set."""
        for _ in range(self._size):
            stored = int.from_bytes(self._file.read(8), "little")
            yield stored - 1 if stored else None

    def close(self) -> None:
        self._file.close()


def sorted_on_disk(records: Iterator[tuple[int, bytes]], size: int, folder: Path) -> Iterator[bytes]:
    """Takes records with their positions below `size`, and yields them in that order. The last at a position counts."""
    with closing(OffsetTable(folder, size)) as offsets, tempfile.TemporaryFile(dir=folder) as spool:
        end = 0
        for position, record in records:
            offsets[position] = end
            end += spool.write(len(record).to_bytes(8, "little") + record)
        spool.flush()
        for offset in offsets:
            if offset is not None:
                length = int.from_bytes(os.pread(spool.fileno(), 8, offset), "little")
                yield os.pread(spool.fileno(), length, offset + 8)
