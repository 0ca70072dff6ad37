"""Lets a kernel read the fields of a packed NamedTuple by name."""

from typing import Any

import triton.language as tl


class _Offsets(tl.constexpr):  # type: ignore[misc]
    """Triton's cache knows a kernel by its source and by the text of the constants that it reads, and by no other
    global. So the layout is a constant, and a kernel that was compiled for another layout is never loaded.
    """

    def __init__(self, fields: tuple[str, ...]) -> None:
        super().__init__(_Fields(fields))
        vars(self).update(vars(self.value))  # for the interpreter, which does not unwrap a constant


class _Fields(tuple[str, ...]):
    def __init__(self, fields: tuple[str, ...]) -> None:
        vars(self).update({name: tl.constexpr(word) for word, name in enumerate(fields)}, WORDS=tl.constexpr(len(self)))


def offsets_of(kind: Any) -> Any:
    """Each field's word, and WORDS in all."""
    return _Offsets(kind._fields)
