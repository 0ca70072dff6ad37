"""Runs the parts of a benchmark as processes, so that one that fails, crashes or hangs leaves the others their time."""

import contextlib
import os
import signal
import subprocess
import time
from typing import NamedTuple


class Part(NamedTuple):
    name: str
    process: "subprocess.Popen[bytes]"


class Supervisor:
    """A deadline is given as a share of `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.failures: list[str] = []
        self._began, self._seconds = time.monotonic(), seconds
        self._parts: list[Part] = []

    @property
    def share_used(self) -> float:
        return (time.monotonic() - self._began) / self._seconds

    def start(self, name: str, *command: object) -> Part:
        # In a session of its own, so that the processes that it starts can be stopped with it.
        process = subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, start_new_session=True)
        self._parts.append(Part(name, process))
        return self._parts[-1]

    def finish(self, part: Part, deadline: float) -> None:
        """Closes its input, and waits for it."""
        try:
            part.process.communicate(timeout=max(0, deadline - self.share_used) * self._seconds)
            failure = f"ended with status {part.process.returncode}" if part.process.returncode else None
        except subprocess.TimeoutExpired:
            failure = "ran out of time" if part.process.poll() != 0 else None
        self._stop(part)
        if failure:
            self.failures.append(f"{part.name} {failure}")
            print(f"{self.failures[-1]}. The rest goes on.", flush=True)

    def _stop(self, part: Part) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(part.process.pid, signal.SIGKILL)
        self._parts.remove(part)

    def close(self) -> None:
        for part in list(self._parts):
            self._stop(part)
