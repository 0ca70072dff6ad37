"""Lets a kernel read the fields of a packed NamedTuple by name."""

from typing import Any

import triton.language as tl


class _Offsets(tl.constexpr):  # type: ignore[misc]
    """Triton's cache key covers a kernel's source and the constexpr globals that it reads, but no other globals.

    Making the layout a constexpr ensures that a kernel compiled for another layout is never loaded.
    """

    def __init__(self, fields: tuple[str, ...]) -> None:
        super().__init__(_Fields(fields))
        self.__dict__.update(vars(self.value))  # for the interpreter, which does not unwrap a constexpr


class _Fields(tuple[str, ...]):
    def __init__(self, fields: tuple[str, ...]) -> None:
        for word, name in enumerate([*fields, "WORDS"]):
            setattr(self, name, tl.constexpr(word))


def offsets_of(kind: Any) -> Any:
    """Returns an object with each field's index as an attribute, and their number as WORDS."""
    return _Offsets(kind._fields)
