"""The few calls to a GPU's driver for which torch's own would not do."""

import ctypes
import functools

import torch

# Where the two differ in more than their prefix.
_CUDA_NAMES = {
    "StreamBeginCapture": "StreamBeginCapture_v2",
    "HostRegister": "MemHostRegister_v2",
    "HostUnregister": "MemHostUnregister",
    "HostGetDevicePointer": "MemHostGetDevicePointer_v2",
}


class DriverError(RuntimeError):
    pass


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libamdhip64.so" if torch.version.hip else "libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    symbol = f"hip{name}" if torch.version.hip else f"cu{_CUDA_NAMES.get(name, name)}"
    if status := getattr(_library(), symbol)(*arguments):
        raise DriverError(f"{symbol} returned {status}")
