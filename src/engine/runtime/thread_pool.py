"""Threads for the work that must stay off both the step thread and the caller's loop."""

import atexit
import contextlib
import queue
import threading
import time
import weakref
from collections.abc import Callable

_GRACE_SECONDS = 0.5
_stragglers: weakref.WeakKeyDictionary[threading.Thread, float] = weakref.WeakKeyDictionary()


class ThreadPool:
    """A slow task delays no other: when the last idle thread takes a task, another thread starts, up to `most`."""

    def __init__(self, name: str, most: int, exit_patience: float = 0) -> None:
        """The interpreter's exit waits `exit_patience` seconds for tasks that outlive `close`.

        A thread that comes back from torch during that exit would abort the process.
        """
        self._exit_patience = exit_patience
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
            _stragglers[thread] = self._exit_patience


@atexit.register
def _wait_for_stragglers() -> None:
    """This is registered before any engine's own handler, and so runs after the engines have closed."""
    for thread, patience in list(_stragglers.items()):
        thread.join(patience)
