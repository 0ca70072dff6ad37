"""Calls the CUDA or HIP driver directly, for the few things that torch's API can't do safely."""

import contextlib
import ctypes
import functools
from pathlib import Path

import torch

# The CUDA functions whose names differ from HIP's in more than the prefix.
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
    try:
        function = getattr(_library(), symbol)
    except (OSError, AttributeError) as error:
        raise DriverError(f"{symbol} is not available ({error})") from error
    if status := function(*arguments):
        raise DriverError(f"{symbol} returned {status}")


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def version(device: torch.device) -> str:
    """Returns the version of the device's driver, in as much detail as is available."""
    parts = []
    if device.type == "xpu":
        parts.append(str(torch.xpu.get_device_properties(device).driver_version))
    if device.type == "cuda":
        with contextlib.suppress(OSError):  # some containers don't show the kernel's module
            parts.append(Path(f"/sys/module/{'nvidia' if is_nvidia(device) else 'amdgpu'}/version").read_text().strip())
        with contextlib.suppress(DriverError):
            call("DriverGetVersion", ctypes.byref(number := ctypes.c_int()))
            major, minor = number.value // 1000, number.value % 1000 // 10
            parts.append(f"CUDA {major}.{minor}" if is_nvidia(device) else f"HIP {number.value}")
    return ", ".join(parts) or "unknown"
