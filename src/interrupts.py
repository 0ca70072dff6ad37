"""What keeps the engine usable when Ctrl-C stops a caller at an arbitrary line.

Python raises KeyboardInterrupt only on the main thread, so the engine's own threads are safe. Code that runs on a
caller's thread follows three rules:

1. It records a request before it submits it, and cancelling repairs a request that was only partly submitted.
2. Its clean-up may be repeated, and runs again if the interrupt lands in the first attempt.
3. It takes shared locks only through `locked`, and waits only in single C calls.
"""

import contextlib
import threading
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, Protocol, TypeVar


class _HasLock(Protocol):
    lock: "threading.RLock"


_Self = TypeVar("_Self", bound=_HasLock)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def locked(
    method: Callable[Concatenate[_Self, _Arguments], _Result],
) -> Callable[Concatenate[_Self, _Arguments], _Result]:
    """Runs a method under its object's `lock`. Such methods must not call each other."""

    @wraps(method)
    def wrapper(self: _Self, /, *arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        try:
            with self.lock:
                return method(self, *arguments, **keywords)
        except KeyboardInterrupt:
            # Under a debugger, the interrupt can land between the end of the block and the lock's release.
            with contextlib.suppress(RuntimeError):  # this thread has released it
                self.lock.release()
            raise

    return wrapper
