"""Computes the tensors that loading derives, so that they don't depend on which of its kernels torch picks."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..portable_math import power


def each(function: Callable[[float], float], values: Tensor) -> Tensor:
    """Applies a function of portable_math to a small tensor, and returns float32."""
    return torch.tensor([function(value) for value in values.flatten().tolist()], dtype=torch.float32).view(
        values.shape
    )


def powers(base: float, exponents: Tensor) -> Tensor:
    return each(lambda exponent: power(base, exponent), exponents)


def row_sums(values: Tensor) -> Tensor:
    """Sums the last axis by adding its halves, and keeps it. The order of `Tensor.sum` follows the CPU's vectors."""
    while values.shape[-1] > 1:
        first, second = (pad(values, (0, 1)) if values.shape[-1] % 2 else values).chunk(2, dim=-1)
        values = first + second
    return values
