"""A `libcuda.so.1` with the functions of Triton's own `cuda.h`. Each calls the method of `Driver` with its name."""

import ctypes
import importlib.util
import re
import subprocess
import threading
import traceback
from ctypes import c_int, c_uint, c_uint64
from pathlib import Path

from tests.standin.card import SHARED_BYTES, Capture, Refusal
from tests.standin.launches import Kernel, Launch

_MOST_ARGUMENTS = 6  # of the calls that are answered. All are integers or pointers, and so arrive in registers.
_HANDLER = ctypes.CFUNCTYPE(c_int, ctypes.c_char_p, *[c_uint64] * _MOST_ARGUMENTS)


def build(folder):
    """Leaves the library there, and the header with its macros expanded."""
    header = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include/cuda.h"
    text = subprocess.run(["cc", "-E", "-P", header], check=True, capture_output=True, text=True).stdout
    arguments = ", ".join(f"a{index}" for index in range(_MOST_ARGUMENTS))
    parameters = arguments.replace("a", "long a")
    source = [f"int (*handler)(const char *name, {parameters});"] + [
        f'int {name}({parameters}) {{ return handler("{name}", {arguments}); }}'
        for name in sorted(set(re.findall(r"^CUresult\s+(cu\w+)\s*\(", text, re.MULTILINE)))
    ]
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", Path(folder, "libcuda.so.1")]
    subprocess.run(command, input="\n".join(source), check=True, text=True)
    Path(folder, "cuda.i").write_text(text)


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint), ("stream", c_uint64),
        ("attributes", c_uint64), ("attribute_count", c_uint),
    )  # fmt: skip


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class Graph(list):
    pass


def _give(address, value, kind=c_uint64):
    kind.from_address(address).value = value


class Driver:
    def __init__(self, card, folder):
        self._card = card
        enumerators = re.findall(r"\b(CU\w+)\s*=\s*(0x[\da-fA-F]+|\d+)\s*[,}]", Path(folder, "cuda.i").read_text())
        self._numbers = {name: int(number, 0) for name, number in enumerators}
        self._errors = {
            n: ctypes.create_string_buffer(name.encode()) for name, n in self._numbers.items() if "_ERROR_" in name
        }
        self._kernels = {}
        self._thread = threading.local()
        self._handler = _HANDLER(self._handle)
        library = ctypes.CDLL(str(Path(folder, "libcuda.so.1")), ctypes.RTLD_GLOBAL)
        ctypes.c_void_p.in_dll(library, "handler").value = ctypes.cast(self._handler, ctypes.c_void_p).value

    def about_to_load(self, module, function, name, files, digest):
        """Triton's hook. The driver is given only machine code, and the stand-in runs the IR that it was made from."""
        self._thread.kernel = Kernel(name, files)

    def _handle(self, symbol, *arguments):
        name = re.sub(r"^cu|_v\d$", "", symbol.decode())
        try:
            method = getattr(self, name)
            with self._card.call(name, *([self._thread.kernel] if name == "ModuleLoadData" else [])):
                method(*arguments[: method.__code__.co_argcount - 1])
        except Refusal as refusal:
            return self._numbers[f"CUDA_ERROR_{refusal.status}"]
        except Exception:
            self._card.violation(f"the stand-in failed in {name}: {traceback.format_exc()}")
            return self._numbers["CUDA_ERROR_UNKNOWN"]
        return 0

    def _choose(self, prefix, attribute, values):
        return next(
            (value for name, value in values.items() if self._numbers[prefix + name] == c_int(attribute).value), 0
        )

    def _own(self, address, made):
        handle = next(self._card.handles)
        self._card.owned[handle] = made
        _give(address, handle)

    def _disown(self, handle):
        del self._card.owned[handle]

    def _nothing(self):
        pass

    def _first_device(self, out):
        _give(out, 0, c_int)

    Init = FuncSetCacheConfig = ModuleUnload = _nothing
    DeviceGet = CtxGetDevice = _first_device
    GraphDestroy = GraphExecDestroy = _disown

    def DevicePrimaryCtxRetain(self, out):
        _give(out, 1)

    def CtxSetCurrent(self, context):
        self._thread.context = context

    def CtxGetCurrent(self, out):
        _give(out, getattr(self._thread, "context", 0))

    def DriverGetVersion(self, out):
        _give(out, self._card.driver_version, c_int)

    def GetErrorString(self, status, out):
        _give(out, ctypes.addressof(self._errors[c_int(status).value]))

    GetErrorName = GetErrorString

    def DeviceGetAttribute(self, out, attribute):
        card = self._card
        values = {
            "COMPUTE_CAPABILITY_MAJOR": card.capability // 10,
            "COMPUTE_CAPABILITY_MINOR": card.capability % 10,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": SHARED_BYTES[card.capability],
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": SHARED_BYTES[card.capability] + 1024,
            "MAX_REGISTERS_PER_BLOCK": 65536,
            "MULTIPROCESSOR_COUNT": card.multiprocessors,
            "WARP_SIZE": 32,
        }
        _give(out, self._choose("CU_DEVICE_ATTRIBUTE_", attribute, values), c_int)

    def ModuleLoadData(self, out):
        self._card.forbid_in_capture("a kernel was loaded")
        handle = next(self._card.handles)
        self._kernels[handle] = self._thread.kernel
        _give(out, handle)

    def ModuleGetFunction(self, out, module):
        _give(out, module)

    def FuncGetAttribute(self, out, attribute):
        _give(out, self._choose("CU_FUNC_ATTRIBUTE_", attribute, {"MAX_THREADS_PER_BLOCK": 1024}), c_int)

    def FuncSetAttribute(self, function, attribute, value):
        if c_int(attribute).value != self._numbers["CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"]:
            raise Refusal("INVALID_VALUE")
        self._kernels[function].shared_limit = c_int(value).value

    def PointerGetAttribute(self, out, attribute, address):
        if not self._card.find(address):
            self._card.violation("a kernel was given a pointer outside every live allocation")
            raise Refusal("INVALID_VALUE")
        _give(out, address)

    def MemHostRegister(self, address, size):
        self._card.allocate(address, size, "registered", self._card.default_stream)

    def MemHostGetDevicePointer(self, out, address):
        _give(out, address)

    def MemHostUnregister(self, address):
        self._card.free(self._card.find(address))

    def StreamCreate(self, out, flags):
        if not getattr(self._thread, "context", 0):
            raise Refusal("INVALID_CONTEXT")
        if c_int(flags).value != self._numbers["CU_STREAM_NON_BLOCKING"]:
            self._card.violation("a stream was made that waits for the default stream, which any thread may use")
        _give(out, self._card.new_stream().handle)

    def LaunchKernelEx(self, address, function, parameters):
        config = _LaunchConfig.from_address(address)
        attributes = (_LaunchAttribute * config.attribute_count).from_address(config.attributes or address)
        dependent = self._numbers["CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION"]
        is_dependent = any(each.id == dependent for each in attributes)
        launch = Launch(self._card, self._kernels[function], config, parameters, is_dependent)
        self._start(self._card.streams[config.stream], [launch])

    def _start(self, stream, launches):
        if not stream.capture:
            for launch in launches:
                launch.run(stream)
        elif stream.capture.thread != threading.get_ident():
            self._card.violation("another thread's launch was captured")
        elif stream.capture.is_invalid:
            raise Refusal("STREAM_CAPTURE_INVALIDATED")
        else:
            stream.capture.launches += launches

    def StreamBeginCapture(self, handle, mode):
        stream = self._card.streams[handle]
        if stream.capture or not handle:
            raise Refusal("STREAM_CAPTURE_UNSUPPORTED")
        if c_int(mode).value == self._numbers["CU_STREAM_CAPTURE_MODE_GLOBAL"]:
            self._card.violation("a capture forbade other threads to allocate")
        stream.capture = Capture(threading.get_ident())

    def StreamEndCapture(self, handle, out):
        stream = self._card.streams[handle]
        capture, stream.capture = stream.capture, None
        if capture.is_invalid:
            _give(out, 0)
            raise Refusal("STREAM_CAPTURE_INVALIDATED")
        self._own(out, Graph(capture.launches))

    def GraphInstantiateWithFlags(self, out, graph):
        self._own(out, Graph(self._card.owned[graph]))

    def GraphLaunch(self, graph, stream):
        launches = self._card.owned[graph]
        self._start(self._card.streams[stream], launches[:-1] if "graphs" in self._card.defects else launches)
