"""The engines of a process share their threads, and take turns on the CPU.

Each engine brings a team of threads, but a step takes whichever suitable team ran last, since its threads are still
awake. Steps run in the order in which they asked, and side by side only while there are cores for all their threads.
"""

import ctypes
import os
import threading
from collections import defaultdict, deque


class Teams:
    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._idle: defaultdict[tuple[ctypes.CDLL, int], list[int]] = defaultdict(list)
        self._line: deque[object] = deque()
        self._busy = 0  # threads

    def add(self, library: ctypes.CDLL, threads: int) -> None:
        team = library.headrace_open_team(threads)
        with self._changed:
            self._idle[library, threads].insert(0, team)

    def remove(self, library: ctypes.CDLL, threads: int) -> None:
        """The caller is not running a step, so one of the teams is idle."""
        with self._changed:
            team = self._idle[library, threads].pop(0)
        library.headrace_close_team(team)

    def take(self, library: ctypes.CDLL, threads: int, cores: int) -> int:
        with self._changed:
            if self._line or (self._busy and self._busy + threads > cores):
                self._line.append(turn := object())
                self._changed.wait_for(
                    lambda: self._line[0] is turn and (not self._busy or self._busy + threads <= cores)
                )
                self._line.popleft()
                self._changed.notify_all()
            self._busy += threads
            return self._idle[library, threads].pop()

    def give_back(self, library: ctypes.CDLL, threads: int, team: int) -> None:
        with self._changed:
            self._busy -= threads
            self._idle[library, threads].append(team)
            if self._line:
                self._changed.notify_all()


TEAMS = Teams()
os.register_at_fork(after_in_child=TEAMS.__init__)  # type: ignore[misc]  # no thread comes along into a child
