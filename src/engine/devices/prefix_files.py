"""Keeps the disk cache's entries as files, in a folder that several processes may share without a lock.

An entry is a checksum of its name and content, and then the content. It appears by a rename, so it is whole or absent,
and the checksum catches whatever a crash of the machine left. An entry's time of modification is that of its last use.
"""

import contextlib
import logging
import os
import secrets
import time
from collections.abc import Iterable
from pathlib import Path

import xxhash

from ...errors import InvalidConfig

logger = logging.getLogger("headrace")
_CHECKSUM_BYTES = 16
_DRAFT = ".part"
_ABANDONED_SECONDS = 600  # by then, the process that was writing a draft has died
_TRIMS = 16  # a trim frees this part of the limit, and the next comes once as much has been written


def _checksum(name: str, content: bytes | bytearray | memoryview) -> bytes:
    digest = xxhash.xxh3_128(name.encode())
    digest.update(content)
    return digest.digest()


class PrefixFiles:
    """One thread writes, trims and clears. Any thread may read."""

    def __init__(self, folder: Path, limit: int) -> None:
        # The entries have a folder of their own, so that nothing else in the user's is ever deleted.
        self._folder = folder.expanduser().absolute() / "headrace-prefixes"
        self._limit = limit
        self._room = 0  # bytes that may be written before the next trim
        self._last_stamp = time.time_ns()
        self._has_warned = False
        try:
            self._make_folder()
        except OSError as error:
            raise InvalidConfig(f"disk_cache={str(folder)!r} can't be used as a folder: {error.strerror}.") from error

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = self._folder.stat()
        if status.st_uid != os.geteuid():  # its owner could put any answers into it
            raise PermissionError(0, f"{self._folder} belongs to another user")
        if status.st_mode & 0o077:
            self._folder.chmod(0o700)

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}"

    def has(self, name: str) -> bool:
        return os.path.isfile(self._path(name))

    def read(self, name: str, size: int) -> memoryview | None:
        """Returns None unless the entry is there and sound. A damaged one is removed, so that it is written again."""
        data = memoryview(bytearray(_CHECKSUM_BYTES + size + 1))
        try:
            with open(self._path(name), "rb", buffering=0) as file:
                count = file.readinto(data)
        except OSError:
            return None
        content = data[_CHECKSUM_BYTES:-1]
        if count == len(data) - 1 and data[:_CHECKSUM_BYTES] == _checksum(name, content):
            return content
        self._remove(self._path(name))
        return None

    def write(self, name: str, content: bytes | bytearray) -> None:
        """A failure only leaves the entry out."""
        size = _CHECKSUM_BYTES + len(content)
        if self.has(name) or size > self._limit:
            return
        draft = self._path(secrets.token_hex(8) + _DRAFT)
        try:
            if size > self._room:
                self._trim(size)
            self._room -= size
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(_checksum(name, content))
                file.write(content)
            os.replace(draft, self._path(name))
            self._stamp(name)
        except OSError as error:
            self._remove(draft)
            self._room *= not isinstance(error, FileNotFoundError)  # the next trim makes the folder again
            if not self._has_warned:
                logger.warning("A prefix could not be written to disk_cache (%s). Answers are not affected.", error)
            self._has_warned = True

    def touch(self, names: Iterable[str]) -> None:
        """Marks a prefix's entries as just used."""
        self._last_stamp = time.time_ns()
        for name in names:
            self._stamp(name)

    def _stamp(self, name: str) -> None:
        """An entry counts as older than the one before it, without which it is useless."""
        self._last_stamp -= 1000
        with contextlib.suppress(OSError):
            os.utime(self._path(name), ns=(self._last_stamp,) * 2)

    def _entries(self) -> list[tuple[int, int, str]]:
        """Lists each file's time of last use, size and path."""
        found = []
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    status = entry.stat(follow_symlinks=False)
                    found.append((status.st_mtime_ns, status.st_size, entry.path))
        return found

    def _trim(self, wanted: int) -> None:
        """Removes the entries that were used longest ago. It counts the folder anew, since others write to it too."""
        self._make_folder()
        entries, abandoned = sorted(self._entries()), time.time_ns() - _ABANDONED_SECONDS * 10**9
        self._room = max(wanted, self._limit // _TRIMS)
        excess = sum(size for _, size, _ in entries) + self._room - self._limit
        for used, size, path in entries:
            if excess > 0 or (path.endswith(_DRAFT) and used < abandoned):
                self._remove(path)
                excess -= size

    def clear(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            for _, _, path in self._entries():
                Path(path).unlink(missing_ok=True)

    def _remove(self, path: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(path)
