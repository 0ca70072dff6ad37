"""Captures launches as a graph, through the driver itself.

torch's own capture takes over the default random generator, which breaks the host's threads while it lasts.
"""

import ctypes
import functools
import weakref
from collections.abc import Callable

import torch

_THIS_THREAD_ONLY = 1  # the capture mode that leaves other threads' calls alone


class GraphError(RuntimeError):
    pass


class _Driver:
    """CUDA's and HIP's calls differ only in their names."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libamdhip64.so" if torch.version.hip else "libcuda.so.1")

    def __call__(self, name: str, *arguments: object) -> None:
        if torch.version.hip:
            symbol = f"hip{name}"
        else:
            symbol = "cuStreamBeginCapture_v2" if name == "StreamBeginCapture" else f"cu{name}"
        if status := getattr(self._library, symbol)(*arguments):
            raise GraphError(f"{symbol} returned {status}")


driver = functools.cache(_Driver)


def current_stream() -> ctypes.c_void_p:
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)


class Graph:
    """Of what `run` launches, which must allocate nothing. The current stream can't be the default one."""

    def __init__(self, run: Callable[[], object]) -> None:
        call, self._stream = driver(), current_stream()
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
        driver()("GraphLaunch", self._ready, self._stream)
