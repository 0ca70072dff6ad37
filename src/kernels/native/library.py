"""Finds the compiled kernels, one library for each instruction set."""

import ctypes
import functools
from pathlib import Path
from typing import Any

VARIANTS = ("portable", "avx2", "avx512", "avx512_vnni", "amx")  # each needs the instructions of the earlier ones
_FOLDER = Path(__file__).parent


def open_library(path: Path) -> ctypes.CDLL:
    """ctypes releases the GIL for each call into the library."""
    library = ctypes.CDLL(str(path))
    address: Any = ctypes.c_void_p
    integer: Any = ctypes.c_int64
    for function, result, arguments in (
        (library.headrace_replay, None, [address, address, address, integer]),
        (library.headrace_structs, ctypes.c_char_p, []),
        (library.headrace_pack, None, [address]),
        (library.headrace_open_team, address, [integer]),
        (library.headrace_close_team, None, [address]),
        (library.headrace_read, None, [address, integer, integer]),
        (library.headrace_multiply, integer, [integer, integer]),
        (library.headrace_supported_variants, integer, []),
        (library.headrace_has_amx, integer, [integer]),
        (library.headrace_has_arm_dot_product, integer, []),
    ):
        function.restype = result
        function.argtypes = arguments
    return library


@functools.cache
def load(variant: str) -> ctypes.CDLL | None:
    """Returns the library, or None if it was not built."""
    path = _FOLDER / f"lib{variant}.so"
    library = open_library(path) if path.exists() else None
    if library and variant == "portable" and library.headrace_has_arm_dot_product():
        return load("portable_dotprod") or library
    return library


def usable_variants() -> list[str]:
    """Lists the variants that were built and that this CPU can run, slowest first."""
    portable = load("portable")
    count = portable.headrace_supported_variants() if portable else 0
    if portable and count == VARIANTS.index("amx"):
        count += portable.headrace_has_amx(False)
    return [variant for variant in VARIANTS[:count] if (_FOLDER / f"lib{variant}.so").exists()]


def start_variant(wanted: str | None) -> str:
    """Returns the variant to run. AMX runs only if it is asked for, since it has not been measured to be faster."""
    portable = load("portable")
    if wanted == "amx" and portable and not portable.headrace_has_amx(True):
        wanted = None  # Linux refused, and every variant gives the same output
    return wanted or [variant for variant in usable_variants() if variant != "amx"][-1]
