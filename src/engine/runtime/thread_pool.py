"""Threads for the work that must stay off both the step thread and the caller's loop."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable

_GRACE_SECONDS = 0.5


class ThreadPool:
    """A slow task delays no other: when the last idle thread takes a task, another thread starts, up to `most`."""

    def __init__(self, name: str, most: int) -> None:
        self._name = name
        self._most = most
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._started: list[threading.Thread] = []
        self._idle = 0
        self._closed = False
        self._lock = threading.Lock()
        self._add_thread()

    def run(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
        thread.start()
        self._started.append(thread)
        self._idle += 1

    def _serve(self) -> None:
        while (task := self._tasks.get()) and not self._closed:
            with self._lock:
                self._idle -= 1
                if not self._idle and len(self._started) < self._most and not self._closed:
                    with contextlib.suppress(RuntimeError):  # at the system's limit on threads
                        self._add_thread()
            task()
            del task  # an idle thread must not keep the last prompt alive
            with self._lock:
                self._idle += 1

    def close(self) -> None:
        """Drops the tasks that have not begun. One that will not end, such as a user's validator, is left behind."""
        with self._lock:
            self._closed = True
        for _ in self._started:
            self._tasks.put(None)
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in self._started:
            thread.join(max(0, deadline - time.monotonic()))
