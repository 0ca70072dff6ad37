"""Makes Triton's interpreter multiply as a GPU does, so that bit-identity can be checked in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def batch_invariant_dot() -> Iterator[None]:
    """A GPU sums every row of a tile in the same order. The interpreter calls BLAS, which on some CPUs does not."""
    import numpy
    from triton.runtime import interpreter

    def dot(builder: Any, a: Any, b: Any, start: Any, *_: Any) -> Any:
        product = numpy.einsum("...ik,...kj->...ij", a.data, b.data, dtype=start.data.dtype)
        return interpreter.TensorHandle(product + start.data, start.dtype.scalar)

    original = interpreter.InterpreterBuilder.create_dot
    interpreter.InterpreterBuilder.create_dot = dot
    try:
        yield
    finally:
        interpreter.InterpreterBuilder.create_dot = original
