"""Threads for the work that must stay off both the step thread and the caller's loop."""

import atexit
import contextlib
import heapq
import itertools
import math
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
        self._tasks: list[tuple[tuple[float, ...], int, Callable[[], None]]] = []  # a heap
        self._serial = itertools.count()
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()  # one for each task, and False to end a thread
        self._started: list[threading.Thread] = []
        self._idle = 0
        self._closed = False
        self._lock = threading.Lock()
        self._add_thread()

    def run(self, task: Callable[[], None], rank: tuple[float, ...] = (-math.inf,)) -> None:
        """Of the tasks that are waiting, the one of the lowest rank runs first. This takes no lock."""
        heapq.heappush(self._tasks, (rank, next(self._serial), task))
        self._wakeups.put(True)

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
        thread.start()
        self._started.append(thread)
        self._idle += 1

    def _serve(self) -> None:
        while self._wakeups.get():
            # Ctrl-C may have kept a task from getting its wake-up, so each wake-up serves all that are left.
            while not self._closed and (task := self._next_task()):
                task()
                del task  # an idle thread must not keep the last prompt alive
                with self._lock:
                    self._idle += 1

    def _next_task(self) -> Callable[[], None] | None:
        with self._lock:
            if not self._tasks:
                return None
            self._idle -= 1
            if not self._idle and len(self._started) < self._most and not self._closed:
                with contextlib.suppress(RuntimeError):  # at the system's limit on threads
                    self._add_thread()
            return heapq.heappop(self._tasks)[2]

    def close(self) -> None:
        """Drops the tasks that have not begun. One that will not end, such as a user's validator, is left behind."""
        with self._lock:
            self._closed = True
        for _ in self._started:
            self._wakeups.put(False)
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in self._started:
            thread.join(max(0, deadline - time.monotonic()))
            _stragglers[thread] = self._exit_patience


@atexit.register
def _wait_for_stragglers() -> None:
    """This is registered before any engine's own handler, and so runs after the engines have closed."""
    for thread, patience in list(_stragglers.items()):
        thread.join(patience)
