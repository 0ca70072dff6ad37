"""The parts of sampling for which one program goes through a whole row of logits, a tile at a time."""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def as_float(word: tl.tensor) -> tl.tensor:
    return word.to(tl.float32, bitcast=True)


@triton.jit
def to_ordered(value: tl.tensor) -> tl.tensor:
    """Floats in order, as integers in order."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64)


@triton.jit
def unordered(number: tl.tensor) -> tl.tensor:
    bits = number.to(tl.int32)
    return as_float(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))


@triton.jit
def narrow(enough: tl.tensor, reached: tl.tensor, middle: tl.tensor, beyond: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """One step of a bisection."""
    return tl.where(enough, middle, reached), tl.where(enough, beyond, middle)


@triton.jit
def best_after(
    row: tl.tensor, below: tl.tensor, after: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The highest value that ranks behind token `after`, whose value is `below`, and its first token."""
    peaks, places = tl.full((TILE,), float("-inf"), tl.float32), tl.zeros((TILE,), tl.int32)
    for first in range(0, COUNT, TILE):
        tokens = first + tl.arange(0, TILE)
        values = tl.load(row + tokens, mask=tokens < COUNT, other=float("-inf"))
        better = (values > peaks) & ((values < below) | ((values == below) & (tokens > after)))
        peaks, places = tl.where(better, values, peaks), tl.where(better, tokens, places)
    peak = tl.max(peaks, 0)
    return peak, tl.min(tl.where(peaks == peak, places, COUNT), 0)


@triton.jit
def _measure(row: tl.tensor, least: tl.tensor, SUM: tl.constexpr, COUNT: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """The sum, or else the number, of the values from `least` up."""
    sums = tl.zeros((TILE,), tl.float32)
    for first in range(0, COUNT, TILE):
        tokens = first + tl.arange(0, TILE)
        values = tl.load(row + tokens, mask=tokens < COUNT, other=float("-inf"))
        sums += tl.where(values >= least, values if SUM else 1.0, 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _threshold(
    row: tl.tensor, low: tl.tensor, high: tl.tensor, wanted: tl.tensor,
    SUM: tl.constexpr, COUNT: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest value from `low` to `high` whose measure reaches `wanted`."""
    reached, beyond = to_ordered(low), to_ordered(high) + 1
    while beyond - reached > 1:
        middle = reached + (beyond - reached) // 2
        reached, beyond = narrow(_measure(row, unordered(middle), SUM, COUNT, TILE) >= wanted, reached, middle, beyond)
    return unordered(reached)


@triton.jit
def draw_from_row(
    row: tl.tensor, spare: tl.tensor, peak: tl.tensor, best: tl.tensor, temperature: tl.tensor, top_k: tl.tensor,
    top_p: tl.tensor, least: tl.tensor, uniform: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`spare` gets the weights, and may be the row itself."""
    floor, zero = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32)
    if top_k > 0:
        floor = _threshold(row, floor, peak, top_k.to(tl.float32), False, COUNT, TILE)
    for first in range(0, COUNT, TILE):
        tokens = first + tl.arange(0, TILE)
        values = tl.load(row + tokens, mask=tokens < COUNT, other=float("-inf"))
        tl.debug_barrier()
        tl.store(spare + tokens, tl.where(values >= floor, tl.exp((values - peak) / temperature), 0.0), tokens < COUNT)
    tl.debug_barrier()
    if top_p < 1:
        wanted = top_p * _measure(spare, zero, True, COUNT, TILE)
        least = tl.maximum(least, _threshold(spare, zero, zero + 1, wanted, True, COUNT, TILE))
    left = uniform * _measure(spare, least, True, COUNT, TILE)
    token = tl.full((), COUNT, tl.int32)
    for first in range(0, COUNT, TILE):
        tokens = first + tl.arange(0, TILE)
        weights = tl.load(spare + tokens, mask=tokens < COUNT, other=0.0)
        weights = tl.where(weights >= least, weights, 0.0)
        token = tl.minimum(token, tl.min(tl.where((tl.cumsum(weights, 0) > left) & (weights > 0), tokens, COUNT), 0))
        left -= tl.sum(weights, 0)
    return tl.where(token < COUNT, token, best)  # rounding may carry the draw past the last token
