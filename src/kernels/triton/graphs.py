"""Captures launches as CUDA graphs, through the driver itself.

torch's own capture takes over the default random generator, which breaks the host's threads while it lasts. So torch
does not know of these captures, and they hold only our own launches, which allocate nothing.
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

# The capture mode that forbids nothing, to other threads or to finalizers that happen to run on this one.
_RELAXED = 2
_ATTEMPTS = 3  # since another thread spoils a capture if it waits for the whole device meanwhile


class Graph:
    """It is captured on `stream`, which nothing else may use meanwhile, and launched on the current stream."""

    def __init__(self, launches: list[Call], stream: Stream) -> None:
        handle, captured, self._ready = ctypes.c_void_p(stream.cuda_stream), ctypes.c_void_p(), ctypes.c_void_p()
        driver.call("StreamBeginCapture", handle, _RELAXED)
        try:
            try:
                with torch.cuda.stream(stream):
                    run_all(launches)
            finally:
                driver.call("StreamEndCapture", handle, ctypes.byref(captured))
            driver.call("GraphInstantiateWithFlags", ctypes.byref(self._ready), captured, ctypes.c_ulonglong(0))
        finally:
            if captured:
                driver.call("GraphDestroy", captured)
        weakref.finalize(self, _destroy, self._ready).atexit = False

    def __call__(self) -> None:
        driver.call("GraphLaunch", self._ready, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))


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
