"""A kernel with its grid and arguments, ready to be launched any number of times."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from .common import INTERPRETED
from .tiles import Target

Call: TypeAlias = Callable[[], object]
_interpreter_lock = threading.Lock()  # it keeps its state in globals


@dataclass
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]

    def __call__(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.constants)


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
