"""Keeps updated tensors on disk, in one file that has no name and so cannot outlive the process.

A tensor is written as the trainer hands it over. That makes a snapshot which takes no memory, which every tensor
parallel rank can read, and which waking or undoing a failed update can read again.
"""

import collections
import contextlib
import mmap
import os
import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO

from ...models.checkpoints.tensor_files import FileRegion
from ...sizes import round_up


class Lease:
    """The region's space is reused once its lease has been dropped."""

    def __init__(self, region: FileRegion) -> None:
        self.region = region


class Spool:
    """Any thread may call this."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._end = 0
        # Offsets of free regions, by size. A trainer sends tensors of the same sizes again and again.
        self._free: collections.defaultdict[int, list[int]] = collections.defaultdict(list)
        self._lock = threading.Lock()

    def file(self) -> IO[bytes]:
        with self._lock:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            return self._file

    def write(self, data: memoryview) -> Lease:
        file, size = self.file(), round_up(max(len(data), 1), mmap.ALLOCATIONGRANULARITY)
        with self._lock:
            start = self._free[size].pop() if self._free[size] else self._end
            self._end = max(self._end, start + size)
        lease = Lease(FileRegion(file.fileno(), start))
        weakref.finalize(lease, _give_back, os.getpid(), file, start, size, self._free[size]).atexit = False
        written = 0
        while written < len(data):
            written += os.pwrite(file.fileno(), data[written:], start + written)
        return lease

    def close(self) -> None:
        if self._file:
            self._file.close()


def _give_back(process: int, file: IO[bytes], start: int, size: int, free: list[int]) -> None:
    """Returns the region's whole pages to the file system, where it can punch holes. A finalizer takes no lock."""
    if os.getpid() != process:  # a forked child, such as a data loader's, shares the file but not the leases
        return
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if (held := min(size, os.fstat(file.fileno()).st_size - start)) > 0:  # a write may have failed
            with mmap.mmap(file.fileno(), held, offset=start) as pages:
                pages.madvise(mmap.MADV_REMOVE)
    free.append(start)
