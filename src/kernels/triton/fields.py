"""Lets a kernel read the fields of a packed NamedTuple by name."""

from types import ModuleType
from typing import Any

import triton.language as tl


def offsets_of(kind: Any) -> Any:
    """Each field's word, and WORDS in all. It is a module because a kernel may only read those and constants."""
    offsets = ModuleType(kind.__name__)
    vars(offsets).update({name: tl.constexpr(word) for word, name in enumerate(kind._fields)})
    vars(offsets)["WORDS"] = tl.constexpr(len(kind._fields))
    return offsets
