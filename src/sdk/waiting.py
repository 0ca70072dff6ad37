"""Waiting for the engine from asyncio, trio or a plain thread."""

import asyncio
import contextvars
import queue
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import anyio
import sniffio

from ..engine.requests.signals import Signal

_Result = TypeVar("_Result")


def loop_caller() -> Callable[..., Any]:
    """Returns a way for any thread to have the current event loop call a function, without waiting for it."""
    if sniffio.current_async_library() == "trio":
        import trio

        return trio.lowlevel.current_trio_token().run_sync_soon
    return asyncio.get_running_loop().call_soon_threadsafe


def spawn(function: Callable[[], Coroutine[Any, Any, None]]) -> object:
    """Starts a task outside any task group. Keep the result: asyncio holds tasks weakly."""
    if sniffio.current_async_library() == "trio":
        import trio

        return trio.lowlevel.spawn_system_task(function, context=contextvars.copy_context())
    return asyncio.get_running_loop().create_task(function())


def _call_now(function: Callable[..., None], *arguments: Any) -> None:
    function(*arguments)


class _ThreadWaiter:
    """Ctrl-C inside a `threading.Event` can leave its lock held, and the step thread would then hang in `wake`."""

    def __init__(self) -> None:
        self.call_soon: Callable[..., Any] = _call_now
        self._wakings: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def wake(self) -> None:
        self._wakings.put(True)

    async def wait(self, timeout: float | None) -> bool:
        try:
            return self._wakings.get(timeout=timeout and max(timeout, 0))
        except queue.Empty:
            return False


class _LoopWaiter:
    def __init__(self) -> None:
        self.call_soon = loop_caller()
        self.event = anyio.Event()

    def wake(self) -> None:
        self.event.set()

    async def wait(self, timeout: float | None) -> bool:
        with anyio.move_on_after(timeout):
            await self.event.wait()
        return self.event.is_set()


class _FutureWaiter:
    """A waiter for asyncio without a timeout, which takes a third of the time of `_LoopWaiter`."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.call_soon: Callable[..., Any] = loop.call_soon_threadsafe
        self.future: asyncio.Future[bool] = loop.create_future()

    def wake(self) -> None:
        if not self.future.done():
            self.future.set_result(True)

    def wait(self, timeout: float | None) -> Awaitable[bool]:
        return self.future


def _waiter(blocking: bool, timeout: float | None) -> _ThreadWaiter | _LoopWaiter | _FutureWaiter:
    if blocking:
        return _ThreadWaiter()
    if timeout is None and sniffio.current_async_library() == "asyncio":
        return _FutureWaiter(asyncio.get_running_loop())
    return _LoopWaiter()


async def wait_until(signal: Signal, ready: Callable[[], object], blocking: bool, timeout: float | None = None) -> bool:
    """Returns whether `ready()` came true in time. When `blocking`, it never yields to an event loop."""
    while True:
        waiter = _waiter(blocking, timeout)
        signal.waiters.add(waiter)
        try:
            if ready():
                return True
            if not await waiter.wait(timeout):
                return False
        finally:
            signal.waiters.discard(waiter)
        if ready():
            return True


def run_blocking(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    """Runs a coroutine whose waits are all blocking. It needs no event loop, and disturbs none."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: _Result = finished.value
        return result
    coroutine.close()
    raise RuntimeError("A blocking call tried to await.")
