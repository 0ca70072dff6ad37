"""A kernel with its grid and arguments, ready to be launched any number of times."""

import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ...errors import describe
from ..backend import KernelError
from .common import INTERPRETED
from .tiles import Target

Call: TypeAlias = Callable[[], object]
_MAX_COMPILER_THREADS = 8
_interpreter_lock = threading.Lock()  # Triton's interpreter keeps its state in globals.


@dataclass
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]  # the kernel's parameters, and compiler options such as num_warps

    def __call__(self) -> None:
        try:
            self.kernel[self.grid](**self.arguments)
        except Exception as error:
            # A compiler's error begins with the kernel's source, and ends with what is wrong.
            lines = describe(error).strip().splitlines()
            summary = lines[0] if len(lines) == 1 else f"{type(error).__name__}: {' '.join(lines[-3:])}"
            raise KernelError(f"the {self.kernel.__name__} kernel failed ({summary})") from error

    @property
    def specialization(self) -> Hashable:
        """Launches with equal specializations run the same compiled code."""
        at_runtime = {parameter.name for parameter in self.kernel.params if not parameter.is_constexpr}

        def traits(name: str) -> Hashable:
            argument = self.arguments[name]
            if name not in at_runtime:
                return repr(argument)
            if isinstance(argument, Tensor):
                return argument.dtype, argument.data_ptr() % 16 == 0
            return (argument == 1, argument % 16 == 0) if isinstance(argument, int) else type(argument).__name__

        return self.kernel.__name__, *((name, traits(name)) for name in sorted(self.arguments))


def launch_on(target: Target, kernel: Any, grid: tuple[int, ...], /, **arguments: Any) -> Launch:
    # Otherwise the compiler would choose which multiplies and adds become FMAs, and that changes the rounding.
    arguments["enable_fp_fusion"] = False
    if "PDL" in kernel.arg_names:
        arguments["PDL"] = target.has_dependent_launch
        if target.has_dependent_launch:
            arguments["launch_pdl"] = True
    return Launch(kernel, grid, arguments)


def run_all(calls: Iterable[Call]) -> None:
    with contextlib.ExitStack() as held:
        if INTERPRETED:
            held.enter_context(_interpreter_lock)
            held.enter_context(np.errstate(all="ignore"))  # masked lanes may overflow
        for call in calls:
            call()


def compile_all(calls: Iterable[Call], device: torch.device, checkpoint: Callable[[], None]) -> None:
    """Compiles the launches in parallel. A kernel that fails to compile raises its error when it is launched."""
    module = torch.get_device_module(device)
    index = module.current_device()

    def compile_one(launch: Launch) -> None:
        module.set_device(index)
        with contextlib.suppress(Exception):
            launch.kernel.warmup(grid=launch.grid, **launch.arguments)

    distinct = {call.specialization: call for call in calls if isinstance(call, Launch)}
    threads = ThreadPoolExecutor(min(_MAX_COMPILER_THREADS, os.cpu_count() or 1), "headrace-compile")
    try:
        for _ in threads.map(compile_one, distinct.values()):
            checkpoint()
    finally:
        threads.shutdown(cancel_futures=True)
