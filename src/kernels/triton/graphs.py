"""Captures launches as CUDA graphs, by calling the CUDA driver directly.

torch's capture takes over the default random generator, which breaks the application's other threads while it lasts.
So torch is not told of these captures, and they may hold only our own launches, which allocate nothing.
"""

import contextlib
import ctypes
import itertools
import weakref

import torch

from .. import driver
from ..backend import KernelError
from ..streams import Stream
from .launch import Call, Launch, run_all

# This capture mode forbids no calls, whether from other threads or from finalizers that happen to run on this one.
_RELAXED = 2
_ATTEMPTS = 3  # Another thread invalidates a capture if it synchronizes the device meanwhile.


class Graph:
    """A CUDA graph is captured on `stream`, which nothing else may use meanwhile, and runs on the current stream."""

    def __init__(self, launches: list[Call], stream: Stream) -> None:
        handle, captured, self._executable = ctypes.c_void_p(stream.cuda_stream), ctypes.c_void_p(), ctypes.c_void_p()
        driver.call("StreamBeginCapture", handle, _RELAXED)
        try:
            try:
                with torch.cuda.stream(stream):
                    run_all(launches)
            finally:
                driver.call("StreamEndCapture", handle, ctypes.byref(captured))
            driver.call("GraphInstantiateWithFlags", ctypes.byref(self._executable), captured, ctypes.c_ulonglong(0))
        finally:
            if captured:
                driver.call("GraphDestroy", captured)
        weakref.finalize(self, _destroy, self._executable).atexit = False

    def __call__(self) -> None:
        driver.call("GraphLaunch", self._executable, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))


def _destroy(graph: ctypes.c_void_p) -> None:
    with contextlib.suppress(driver.DriverError):  # a device that has failed stays failed
        driver.call("GraphExecDestroy", graph)


def _capture(launches: list[Call], stream: Stream) -> Graph:
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(driver.DriverError, KernelError):
            return Graph(launches, stream)
    return Graph(launches, stream)


def as_graphs(calls: list[Call], stream: Stream) -> list[Call]:
    """Each run of launches becomes a graph, and copies and the vendor's matmuls stay between them.

    The launches must have run before, so that their kernels are loaded.
    """
    replaced: list[Call] = []
    for are_launches, group in itertools.groupby(calls, lambda call: isinstance(call, Launch)):
        run = list(group)
        replaced += [_capture(run, stream)] if are_launches else run
    return replaced
