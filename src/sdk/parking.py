"""Where a stream's asyncio reader waits for each token.

A plain `asyncio.Future` can be used only once, and resumes its task through the event loop's queue. With a future for
each token, that costs more than everything else that the reader does. So a stream reuses one future that is never
done, which resumes its task directly from the one callback that the engine sends to the event loop each step.
"""

import asyncio
import contextvars
from collections.abc import Callable
from typing import Any

import sniffio


class ParkingSpot(asyncio.Future[None]):
    """A `Waiter` for one task at a time. The task may be resumed for no reason, so it must check why.

    It is a real future because libraries such as anyio inspect the future that a task is waiting on.
    """

    __slots__ = ("_context", "_resume", "call_soon")
    _context: contextvars.Context

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop=loop)
        self.call_soon: Callable[..., Any] = loop.call_soon_threadsafe
        self._resume: Callable[[ParkingSpot], object] | None = None

    def is_usable(self) -> bool:
        """Whether the spot is free, and the caller is an asyncio task of its loop. After a fork, no loop is running."""
        try:
            return not self._resume and asyncio.get_running_loop() is self._loop and not sniffio.thread_local.name
        except RuntimeError:
            return False

    def wake(self) -> None:
        """Runs the task until it waits again. Only a callback of the event loop may call this, never a task."""
        if resume := self._resume:
            self._resume = None
            self._context.run(resume, self)

    def __await__(self) -> Any:
        self._asyncio_future_blocking = True
        return iter((self,))  # this yields the spot to the task, and is cheaper than a generator

    # `asyncio.Task` calls the methods below on the future that it awaits.

    def add_done_callback(  # type: ignore[override]
        self, resume: Callable[["ParkingSpot"], object], *, context: contextvars.Context
    ) -> None:
        self._resume = resume
        self._context = context

    def result(self) -> None:
        pass

    def cancel(self, msg: object = None) -> bool:
        """Declines, and resumes the task soon. A task whose future declines raises `CancelledError` itself."""
        self._loop.call_soon(self.wake)
        return False
