"""Provides CUDA streams that nothing else in the process uses.

torch hands out the same 32 streams to everyone in turn. If the application or another engine captured a CUDA graph on
one that we were using, our launches would join that graph and never run.
"""

import collections
import ctypes
import threading
import weakref
from typing import Any, TypeAlias

import torch

from . import driver

Stream: TypeAlias = Any  # of torch.cuda or torch.xpu
_NON_BLOCKING = 1  # the stream does not wait for the default stream
# Streams are reused and never destroyed, since torch's allocators keep referring to any stream that they have seen.
_idle: collections.defaultdict[int, list[Stream]] = collections.defaultdict(list)
_thread = threading.local()


def has_streams(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


def take(device: torch.device) -> Stream:
    if not driver.is_nvidia(device):
        return torch.get_device_module(device).Stream(device)
    index = torch.cuda.current_device() if device.index is None else device.index
    try:
        return _idle[index].pop()
    except IndexError:
        return _create(index)


def _create(index: int) -> Stream:
    # A new thread has no context until torch first has work for the device.
    card, context, handle = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
    driver.call("DeviceGet", ctypes.byref(card), index)
    driver.call("DevicePrimaryCtxRetain", ctypes.byref(context), card)
    driver.call("CtxSetCurrent", context)
    driver.call("StreamCreate", ctypes.byref(handle), _NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value, torch.device("cuda", index))


def give_back(stream: Stream) -> None:
    if driver.is_nvidia(stream.device):
        _idle[stream.device.index].append(stream)


class _ThreadStream:
    def __init__(self, device: torch.device) -> None:
        self.stream = take(device)
        weakref.finalize(self, give_back, self.stream)


def bind_thread(device: torch.device) -> None:
    """Binds this thread to the device and to one stream, which all the models that it runs share."""
    module = torch.get_device_module(device)
    module.set_device(device.index or 0)
    if not hasattr(_thread, "own"):
        _thread.own = _ThreadStream(device)
    module.set_stream(_thread.own.stream)
