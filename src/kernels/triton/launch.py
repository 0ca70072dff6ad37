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
_MOST_COMPILERS = 8
_interpreter_lock = threading.Lock()  # it keeps its state in globals


@dataclass
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]

    def __call__(self) -> None:
        try:
            self.kernel[self.grid](*self.arguments, **self.constants)
        except Exception as error:
            # A compiler's error begins with the kernel's source, and ends with what is wrong.
            lines = describe(error).strip().splitlines()
            summary = lines[0] if len(lines) == 1 else f"{type(error).__name__}: {' '.join(lines[-3:])}"
            raise KernelError(f"the {self.kernel.__name__} kernel failed ({summary})") from error

    @property
    def specialization(self) -> Hashable:
        """Launches that agree in this run the same compiled code."""

        def traits(argument: Any) -> Hashable:
            if isinstance(argument, Tensor):
                return argument.dtype, argument.data_ptr() % 16 == 0
            return (argument == 1, argument % 16 == 0) if isinstance(argument, int) else type(argument)

        return self.kernel.__name__, *map(traits, self.arguments), *self.constants.items()


def launch_on(target: Target, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> Launch:
    # With fusion off, the compiler never chooses where a multiply and an add are joined.
    constants["enable_fp_fusion"] = False
    if "FOLLOWS" in kernel.arg_names:
        constants["FOLLOWS"] = target.has_dependent_launch
        if target.has_dependent_launch:
            constants["launch_pdl"] = True
    return Launch(kernel, grid, arguments, constants)


def run_all(calls: Iterable[Call]) -> None:
    with contextlib.ExitStack() as held:
        if INTERPRETED:
            held.enter_context(_interpreter_lock)
            held.enter_context(np.errstate(all="ignore"))  # masked lanes may overflow
        for call in calls:
            call()


def compile_all(calls: Iterable[Call], device: torch.device, checkpoint: Callable[[], None]) -> None:
    """On several threads, to save time. A kernel that does not compile says so when it is launched."""
    module = torch.get_device_module(device)
    index = module.current_device()

    def compile_one(launch: Launch) -> None:
        module.set_device(index)
        with contextlib.suppress(Exception):
            launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.constants)

    distinct = {call.specialization: call for call in calls if isinstance(call, Launch)}
    threads = ThreadPoolExecutor(min(_MOST_COMPILERS, os.cpu_count() or 1), "headrace-compile")
    try:
        for _ in threads.map(compile_one, distinct.values()):
            checkpoint()
    finally:
        threads.shutdown(cancel_futures=True)
