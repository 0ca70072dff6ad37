"""Waiting for the engine from asyncio, trio or a plain thread."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import anyio
import sniffio

from ..engine.tickets import Signal

_Result = TypeVar("_Result")


def loop_caller() -> Callable[..., Any]:
    """A way for any thread to have the current event loop call a function, without waiting for it."""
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


class _Waiter:
    def __init__(self, blocking: bool) -> None:
        self.event = threading.Event() if blocking else anyio.Event()
        self.call_soon: Callable[..., Any] = _call_now if blocking else loop_caller()

    def wake(self) -> None:
        self.event.set()


async def wait_until(signal: Signal, ready: Callable[[], object], blocking: bool, timeout: float | None = None) -> bool:
    """Returns whether `ready()` came true in time. When `blocking`, it never yields to an event loop."""
    while not ready():
        waiter = _Waiter(blocking)
        signal.waiters.add(waiter)
        try:
            if ready():
                break
            if isinstance(waiter.event, threading.Event):
                waiter.event.wait(timeout)
            elif timeout is None:
                await waiter.event.wait()
            else:
                with anyio.move_on_after(timeout):
                    await waiter.event.wait()
            if not waiter.event.is_set():
                return False
        finally:
            signal.waiters.discard(waiter)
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
