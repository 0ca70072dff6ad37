"""Finds the compiled kernels, one library for each instruction set."""

import ctypes
import functools
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

VARIANTS = ("portable", "avx2", "avx512", "avx512_vnni")  # each needs the instructions of the earlier ones
_FOLDER = Path(__file__).parent


@functools.cache
def load(variant: str) -> ctypes.CDLL | None:
    """Returns the library, or None if it was not built. ctypes releases the GIL for each call into it."""
    paths = [path for suffix in EXTENSION_SUFFIXES if (path := _FOLDER / f"_{variant}{suffix}").exists()]
    if not paths:
        return None
    library = ctypes.CDLL(str(paths[0]))
    address: Any = ctypes.c_void_p
    integer: Any = ctypes.c_int64
    for function, result, arguments in (
        (library.headrace_replay, None, [address, address, integer]),
        (library.headrace_structs, ctypes.c_char_p, []),
        (library.headrace_pack, None, [address]),
        (library.headrace_open_team, address, [integer]),
        (library.headrace_close_team, None, [address]),
        (library.headrace_read, None, [address, integer, integer]),
        (library.headrace_multiply, integer, [integer, integer]),
        (library.headrace_supported_variants, integer, []),
        (library.headrace_has_arm_dot_product, integer, []),
    ):
        function.restype = result
        function.argtypes = arguments
    if variant == "portable" and library.headrace_has_arm_dot_product():
        return load("portable_dotprod") or library
    return library


def usable_variants() -> list[str]:
    """Lists the variants that were built and that this CPU can run, slowest first."""
    portable = load("portable")
    supported = VARIANTS[: portable.headrace_supported_variants()] if portable else ()
    return [variant for variant in supported if load(variant)]
