"""The running softmax that dense and sparse attention share. Exponentials are base 2, so its max is in log2 units."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

EMPTY_MAX = tl.constexpr(-1e30)
_BITS_OF_ONE = tl.constexpr(0x3F800000)
LOG2_E = tl.constexpr(math.log2(math.e))


class Softmax(NamedTuple):
    max: tl.tensor  # [queries]
    denominator: tl.tensor  # [queries]
    accumulator: tl.tensor  # [queries, TILE_D], not yet divided


@triton.jit
def empty_softmax(ROWS: tl.constexpr, TILE_D: tl.constexpr) -> Softmax:
    return Softmax(
        tl.full((ROWS,), EMPTY_MAX, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, TILE_D), tl.float32)
    )


@triton.jit
def merge_softmax(old: Softmax, new: Softmax) -> Softmax:
    highest = tl.maximum(old.max, new.max)
    old_scale, new_scale = tl.exp2(old.max - highest), tl.exp2(new.max - highest)
    denominator = tl.fma(old.denominator, old_scale, new.denominator * new_scale)
    accumulator = tl.fma(old.accumulator, old_scale[:, None], new.accumulator * new_scale[:, None])
    return Softmax(highest, denominator, accumulator)


@triton.jit
def normalize(softmax: Softmax, sinks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    denominator = softmax.denominator
    if sinks is not None:
        denominator += tl.exp2(tl.minimum(tl.load(sinks + heads) * LOG2_E - softmax.max, 120.0))
    # IEEE division leaves the compiler no choice of approximation.
    return softmax.accumulator * tl.div_rn(tl.full(denominator.shape, 1, tl.float32), denominator)[:, None]


@triton.jit
def row_sums(weights: tl.tensor) -> tl.tensor:
    """Sums weights in [0, 1] as integers, because the order of a float sum would depend on the tile's layout.

    The mantissa of 1 + weight is the weight in fixed point.
    """
    ones = tl.full((), _BITS_OF_ONE, tl.int32) * weights.shape[1]
    return (tl.sum((weights + 1).to(tl.int32, bitcast=True), 1) - ones).to(tl.float32) * 2.0**-23
