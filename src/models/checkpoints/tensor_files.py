"""The files that tensors are read from. They may be replaced, truncated or deleted at any time after they are opened.

They are read with `pread`, since touching a mapped page of a truncated file kills the process.
"""

import os
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...errors import ModelError
from ...sizes import MiB

_WINDOW_BYTES = 4 * MiB


class FileChanged(ModelError):
    pass


class Rectangle(NamedTuple):
    """Bytes `left` to `right` of each of `rows` rows. The first row begins at `offset`, and each has `stride` bytes."""

    offset: int
    rows: int
    stride: int
    left: int
    right: int


def _fill(descriptor: int, offset: int, into: NDArray[np.uint8]) -> None:
    unfilled = into.reshape(-1)
    while len(unfilled):
        if not (count := os.preadv(descriptor, [unfilled.data], offset)):
            raise EOFError
        unfilled, offset = unfilled[count:], offset + count


def _read(descriptor: int, part: Rectangle) -> NDArray[np.uint8]:
    result = np.empty((part.rows, part.right - part.left), np.uint8)
    if part.right - part.left == part.stride:
        _fill(descriptor, part.offset, result)
        return result
    together = max(1, _WINDOW_BYTES // part.stride)
    window = np.empty((min(together, part.rows), part.stride), np.uint8)
    for first in range(0, part.rows, together):
        rows = window[: part.rows - first]
        _fill(descriptor, part.offset + first * part.stride, rows)
        result[first : first + together] = rows[:, part.left : part.right]
    return result


class _Status(NamedTuple):
    size: int
    mtime: int
    ctime: int  # a writer can't set this one back, but chmod and some backup tools also advance it

    @classmethod
    def of(cls, path: Path) -> "_Status":
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class CheckpointFile:
    """Every read gives the content that the file had when it was opened, or raises `FileChanged`.

    The first read of each part notes a digest, and is trusted only while the file has its first size and time. Later
    reads of that part, such as those of waking, are checked against the digest. So a restored copy is as good as new.
    """

    def __init__(self, path: Path, status: _Status | None = None) -> None:
        self.path = path.absolute()
        self._first_status = self._trusted = status or _Status.of(path)
        self._digests: dict[Hashable, bytes] = {}
        _opened[self.path, self._trusted[:2]] = self

    def __reduce__(self) -> tuple[object, ...]:
        return _reopen, (self.path, self._first_status)

    def _status(self) -> _Status:
        try:
            return _Status.of(self.path)
        except OSError as error:
            raise self.changed() from error

    def check(self) -> None:
        """Raises `FileChanged` unless the file is untouched, or still has the content of every part that was read."""
        if (status := self._status()) == self._trusted:
            return
        for part in list(self._digests):
            if status.size != self._trusted.size or not isinstance(part, Rectangle):
                raise self.changed()
            self.read(part)
        if self._status() != status:
            raise self.changed()
        self._trusted = status

    def read_through(self) -> None:
        """Notes the digests of a whole file that another library reads, so that `check` covers all of it."""
        for offset in range(0, self._trusted.size, _WINDOW_BYTES):
            size = min(_WINDOW_BYTES, self._trusted.size - offset)
            self.read(Rectangle(offset, 1, size, 0, size))

    def read(self, part: Rectangle) -> NDArray[np.uint8]:
        try:
            with self.path.open("rb", buffering=0) as file:
                data = _read(file.fileno(), part)
        except (FileNotFoundError, EOFError) as error:
            raise self.changed() from error
        self.verify(part, data)
        return data

    def verify(self, part: Hashable, data: NDArray[np.uint8]) -> None:
        digest = xxhash.xxh3_128_digest(data.data)
        if part not in self._digests and self._status()[:2] == self._trusted[:2]:
            self._digests[part] = digest
        if self._digests.get(part) != digest:
            raise self.changed()

    def content_digest(self) -> bytes:
        """Returns a digest of all the parts that have been read so far."""
        return xxhash.xxh3_128_digest(
            ascii(sorted((ascii(part), each) for part, each in self._digests.items())).encode()
        )

    def changed(self) -> FileChanged:
        return FileChanged(f"{self.path} has changed, or is gone, since it was opened.")


_opened: "weakref.WeakValueDictionary[tuple[Path, tuple[int, int]], CheckpointFile]" = weakref.WeakValueDictionary()


def _reopen(path: Path, status: _Status) -> CheckpointFile:
    """A tensor parallel rank that is sent a file uses the object that it has, which holds that rank's own digests."""
    return _opened.get((path, status[:2])) or CheckpointFile(path, status)


@dataclass(frozen=True)
class FileRegion:
    """One updated tensor, in a file that only the engine can write. Every rank has the same descriptor for it."""

    descriptor: int
    start: int
    path = "the update"  # as error messages name it

    def read(self, part: Rectangle) -> NDArray[np.uint8]:
        return _read(self.descriptor, part._replace(offset=self.start + part.offset))


class InMemory:
    """Stands in for the file of a tensor that has none, and so must have its own `load`."""

    path = "the model"  # as error messages name it

    def read(self, part: Rectangle) -> NDArray[np.uint8]:
        raise AssertionError("a tensor in memory is read by its load")
