"""The slow paths of sampling, in which one program scans a whole row of logits, a tile at a time."""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def as_float(word: tl.tensor) -> tl.tensor:
    return word.to(tl.float32, bitcast=True)


@triton.jit
def to_ordered(value: tl.tensor) -> tl.tensor:
    """Maps floats to integers that sort in the same order, so that a bisection can search all floats."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64)


@triton.jit
def from_ordered(number: tl.tensor) -> tl.tensor:
    bits = number.to(tl.int32)
    return as_float(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))


@triton.jit
def bisect(enough: tl.tensor, reached: tl.tensor, middle: tl.tensor, beyond: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Halves the interval, keeping the upper half if its middle was `enough`."""
    return tl.where(enough, middle, reached), tl.where(enough, beyond, middle)


@triton.jit
def best_after(
    row: tl.tensor, below: tl.tensor, after: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the logit and token that come next after (`below`, `after`), by falling logit and then rising token."""
    maxima, argmax = tl.full((TILE,), float("-inf"), tl.float32), tl.zeros((TILE,), tl.int32)
    for first in range(0, VOCAB, TILE):
        tokens = first + tl.arange(0, TILE)
        values = tl.load(row + tokens, mask=tokens < VOCAB, other=float("-inf"))
        better = (values > maxima) & ((values < below) | ((values == below) & (tokens > after)))
        maxima, argmax = tl.where(better, values, maxima), tl.where(better, tokens, argmax)
    highest = tl.max(maxima, 0)
    return highest, tl.min(tl.where(maxima == highest, argmax, VOCAB), 0)


@triton.jit
def _measure(row: tl.tensor, floor: tl.tensor, SUM: tl.constexpr, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Returns the SUM of the values that are at least `floor`, or else their number."""
    sums = tl.zeros((TILE,), tl.float32)
    for first in range(0, VOCAB, TILE):
        tokens = first + tl.arange(0, TILE)
        values = tl.load(row + tokens, mask=tokens < VOCAB, other=float("-inf"))
        sums += tl.where(values >= floor, values if SUM else 1.0, 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _threshold(
    row: tl.tensor, low: tl.tensor, high: tl.tensor, wanted: tl.tensor,
    SUM: tl.constexpr, VOCAB: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the highest floor between `low` and `high` for which `_measure` reaches `wanted`."""
    reached, beyond = to_ordered(low), to_ordered(high) + 1
    while beyond - reached > 1:
        middle = reached + (beyond - reached) // 2
        enough = _measure(row, from_ordered(middle), SUM, VOCAB, TILE) >= wanted
        reached, beyond = bisect(enough, reached, middle, beyond)
    return from_ordered(reached)


@triton.jit
def sample_from_row(
    row: tl.tensor, spare: tl.tensor, highest: tl.tensor, greedy: tl.tensor, temperature: tl.tensor, top_k: tl.tensor,
    top_p: tl.tensor, min_p: tl.tensor, uniform: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Applies top-k, top-p and min-p, and samples. `spare` gets the weights, and may be `row` itself."""
    floor, zero = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32)
    if top_k > 0:
        floor = _threshold(row, floor, highest, top_k.to(tl.float32), False, VOCAB, TILE)
    for first in range(0, VOCAB, TILE):
        tokens = first + tl.arange(0, TILE)
        values = tl.load(row + tokens, mask=tokens < VOCAB, other=float("-inf"))
        tl.debug_barrier()
        to = spare + tokens
        tl.store(to, tl.where(values >= floor, tl.exp((values - highest) / temperature), 0.0), mask=tokens < VOCAB)
    tl.debug_barrier()
    if top_p < 1:
        wanted = top_p * _measure(spare, zero, True, VOCAB, TILE)
        min_p = tl.maximum(min_p, _threshold(spare, zero, zero + 1, wanted, True, VOCAB, TILE))
    left = uniform * _measure(spare, min_p, True, VOCAB, TILE)
    token = tl.full((), VOCAB, tl.int32)
    for first in range(0, VOCAB, TILE):
        tokens = first + tl.arange(0, TILE)
        weights = tl.load(spare + tokens, mask=tokens < VOCAB, other=0.0)
        weights = tl.where(weights >= min_p, weights, 0.0)
        token = tl.minimum(token, tl.min(tl.where((tl.cumsum(weights, 0) > left) & (weights > 0), tokens, VOCAB), 0))
        left -= tl.sum(weights, 0)
    return tl.where(token < VOCAB, token, greedy)  # rounding may carry the draw past the last token
