"""Arguments for the C++ kernels, as structs of 8-byte fields."""

import struct
from array import array
from typing import TypeAlias

from torch import Tensor

Field: TypeAlias = "int | float | Tensor | Record | array[int] | array[float] | None"


class Record:
    """Integers and floats are stored as they are. All else is stored by address, and kept alive."""

    def __init__(self, *fields: Field) -> None:
        self._fields = fields
        packed = (struct.pack("d", f) if isinstance(f, float) else struct.pack("Q", _word(f)) for f in fields)
        self._memory = array("Q", b"".join(packed))
        self.address = self._memory.buffer_info()[0]


def _word(field: Field) -> int:
    if isinstance(field, Record):
        return field.address
    if isinstance(field, array):
        return field.buffer_info()[0]
    if isinstance(field, Tensor):
        return field.data_ptr()
    return int(field or 0)
