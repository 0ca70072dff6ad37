"""Captures launches as a graph, through the driver itself.

torch's own capture takes over the default random generator, which breaks the host's threads while it lasts.
"""

import ctypes
import weakref
from collections.abc import Callable

import torch

from . import driver

_THIS_THREAD_ONLY = 1  # the capture mode that leaves other threads' calls alone


def current_stream() -> ctypes.c_void_p:
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)


class Graph:
    """Of what `run` launches, which must allocate nothing. The current stream can't be the default one."""

    def __init__(self, run: Callable[[], object]) -> None:
        call, self._stream = driver.call, current_stream()
        captured, self._ready = ctypes.c_void_p(), ctypes.c_void_p()
        call("StreamBeginCapture", self._stream, _THIS_THREAD_ONLY)
        try:
            try:
                run()
            finally:
                call("StreamEndCapture", self._stream, ctypes.byref(captured))
            call("GraphInstantiateWithFlags", ctypes.byref(self._ready), captured, ctypes.c_ulonglong(0))
        finally:
            if captured:
                call("GraphDestroy", captured)
        weakref.finalize(self, call, "GraphExecDestroy", self._ready).atexit = False

    def __call__(self) -> None:
        driver.call("GraphLaunch", self._ready, self._stream)
