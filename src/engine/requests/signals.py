"""Wakes callers that wait on any thread or event loop."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol


class Waiter(Protocol):
    # This runs a function on the waiter's thread or event loop. It is equal for all waiters of one event loop.
    call_soon: Callable[..., Any]

    def wake(self) -> None: ...


class Signal:
    """A caller adds a waiter here before it sleeps, so that only callers who are waiting are woken."""

    __slots__ = ("deserted", "waiters")

    def __init__(self) -> None:
        self.waiters: set[Waiter] = set()
        self.deserted = False  # the caller's event loop has closed


def wake_waiters(signals: Iterable[Signal]) -> None:
    """Wakes each event loop at most once, and never waits for it."""
    loops: dict[Callable[..., Any], dict[Waiter, Signal]] = {}
    call_soon = None
    for signal in signals:
        try:
            while signal.waiters:
                waiter = signal.waiters.pop()
                if waiter.call_soon != call_soon:  # most waiters share one event loop
                    call_soon = waiter.call_soon
                    waiters = loops.setdefault(call_soon, {})
                waiters[waiter] = signal
        except KeyError:  # the last one left by itself
            pass
    for call_soon, waiters in loops.items():
        try:
            call_soon(_wake, iter(waiters))
        except RuntimeError:
            for signal in waiters.values():
                signal.deserted = True


def _wake(waiters: Iterator[Waiter]) -> None:
    for waiter in waiters:
        try:
            waiter.wake()
        except BaseException:
            # Waking may run a task, which lets KeyboardInterrupt and SystemExit through. The loop may run again
            # afterwards, and no later step would wake the rest.
            waiter.call_soon(_wake, waiters)
            raise
