"""Builds the C++ kernels' argument structs by field name, at the offsets that the library reports."""

import ctypes
import functools
import struct
from array import array
from typing import NamedTuple, TypeAlias

from torch import Tensor

Value: TypeAlias = "int | float | Tensor | Record | array[int] | array[float] | None"


class Field(NamedTuple):
    offset: int
    code: str  # for the struct module


@functools.cache
def structs(library: ctypes.CDLL) -> dict[str, dict[str, Field]]:
    described = {}
    for line in library.headrace_structs().decode().splitlines():
        name, size, *words = line.split()
        parts = (word.split(":") for word in words)
        described[name] = fields = {field: Field(int(offset), code) for field, offset, code in parts}
        assert sum(struct.calcsize(field.code) for field in fields.values()) == int(size), (
            f"fields.h lacks part of {name}"
        )
    return described


class Record:
    """One C++ struct. Numbers are stored by value. Anything else is stored by address, and kept alive."""

    def __init__(self, library: ctypes.CDLL, kind: str, /, **values: Value) -> None:
        fields = structs(library)[kind]
        assert values.keys() == fields.keys(), f"{kind} and its values differ in {values.keys() ^ fields.keys()}"
        self.kind = kind
        self._values = values
        self._memory = array("Q", bytes(8 * len(fields)))
        for name, value in values.items():
            struct.pack_into(fields[name].code, self._memory, fields[name].offset, _number(value))
        self.address = self._memory.buffer_info()[0]


def _number(value: Value) -> int | float:
    if isinstance(value, Record):
        return value.address
    if isinstance(value, array):
        return value.buffer_info()[0]
    if isinstance(value, Tensor):
        return value.data_ptr()
    return 0 if value is None else value
