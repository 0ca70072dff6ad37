"""One budget bounds the memory of all request bodies, each from its first byte until its reply has been sent.

Nothing waits for room, so nothing can deadlock. Two rules keep a few clients from shutting out the others:

- A body is charged for the bytes that have arrived, never for those that it announces. When room is short, the bodies
  that have been arriving for the longest are dropped, so a slow sender holds nothing that another request needs.
- Large bodies can't take the last quarter of the budget.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ...errors import EngineOverloaded
from ...sizes import MiB, format_size

_LARGE_BODY = MiB


@dataclass(eq=False)
class Body:
    content: bytearray = field(default_factory=bytearray)
    charged: int = 0
    is_dropped: bool = False


class BodyBudget:
    """Any thread may call this."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._charged = 0
        self._arriving: dict[Body, None] = {}  # oldest first
        self._lock = threading.RLock()

    @contextmanager
    def body(self) -> Iterator[Body]:
        body = Body()
        try:
            yield body
        finally:
            self._drop(body)

    def append(self, body: Body, piece: bytes, is_last: bool) -> None:
        with self._lock:
            self.charge(body, len(piece))
            body.content += piece
            if is_last:
                self._arriving.pop(body, None)
            else:
                self._arriving.setdefault(body)

    def charge(self, body: Body, size: int) -> None:
        """Raises EngineOverloaded if there is no room, or if the body was dropped to make room for another."""
        with self._lock:
            limit = self._size if body.charged + size <= _LARGE_BODY else self._size * 3 // 4
            if size and not body.is_dropped:
                self._make_room(body, self._charged + size - limit)
            if body.is_dropped:
                raise EngineOverloaded(
                    f"The server holds at most {format_size(self._size)} of request bodies, and has no room for this "
                    "one. Try again when fewer large requests are open."
                )
            body.charged += size
            self._charged += size

    def _make_room(self, body: Body, lacking: int) -> None:
        """Drops enough bodies that began before this one and are still arriving. Failing that, it drops this one."""
        older = []
        for other in self._arriving:
            if lacking <= 0 or other is body:
                break
            older.append(other)
            lacking -= other.charged
        for each in older if lacking <= 0 else [body]:
            self._drop(each)

    def _drop(self, body: Body) -> None:
        with self._lock:
            self._charged -= body.charged
            self._arriving.pop(body, None)
            body.content, body.charged, body.is_dropped = bytearray(), 0, True
