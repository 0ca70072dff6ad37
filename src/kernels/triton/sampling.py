"""Draws a token from each row of logits, as `Draw` describes, without sorting. One program takes a whole row."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...params import MAX_TOP_LOGPROBS
from .. import step
from .fields import offsets_of

_TOP = tl.constexpr(MAX_TOP_LOGPROBS)


class Header(NamedTuple):
    """What comes before a step's draws: the words at which its other parts begin."""

    adjustments: int
    masks: int


_HEADER = offsets_of(Header)
_DRAW = offsets_of(step.Draw)
_ADJUSTMENT = offsets_of(step.Adjustment)
_NOT_FINITE, _NOTHING_ALLOWED = tl.constexpr(step.NOT_FINITE), tl.constexpr(step.NOTHING_ALLOWED)
_LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _float(word: tl.tensor) -> tl.tensor:
    return word.to(tl.float32, bitcast=True)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Floats in order, as integers in order. It is its own inverse."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _best(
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
    """The highest value from `low` to `high` whose measure reaches `wanted`, by bisection."""
    reached = _ordered(low.to(tl.int32, bitcast=True)).to(tl.int64)
    beyond = _ordered(high.to(tl.int32, bitcast=True)).to(tl.int64) + 1
    while beyond - reached > 1:
        middle = reached + (beyond - reached) // 2
        enough = _measure(row, _float(_ordered(middle.to(tl.int32))), SUM, COUNT, TILE) >= wanted
        reached, beyond = tl.where(enough, middle, reached), tl.where(enough, beyond, middle)
    return _float(_ordered(reached.to(tl.int32)))


@triton.jit
def _draw(
    row: tl.tensor, draw: tl.tensor, peak: tl.tensor, best: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    floor, zero = tl.full((), _LOWEST, tl.float32), tl.zeros((), tl.float32)
    if tl.load(draw + _DRAW.top_k) > 0:
        floor = _threshold(row, floor, peak, tl.load(draw + _DRAW.top_k).to(tl.float32), False, COUNT, TILE)
    for first in range(0, COUNT, TILE):
        tokens = first + tl.arange(0, TILE)
        values = tl.load(row + tokens, mask=tokens < COUNT, other=float("-inf"))
        tl.debug_barrier()
        weights = tl.where(values >= floor, tl.exp((values - peak) / _float(tl.load(draw + _DRAW.temperature))), 0.0)
        tl.store(row + tokens, weights, mask=tokens < COUNT)
    tl.debug_barrier()
    least, top_p = _float(tl.load(draw + _DRAW.min_p)), _float(tl.load(draw + _DRAW.top_p))
    if top_p < 1:
        wanted = top_p * _measure(row, zero, True, COUNT, TILE)
        least = tl.maximum(least, _threshold(row, zero, zero + 1, wanted, True, COUNT, TILE))
    left = _float(tl.load(draw + _DRAW.uniform)) * _measure(row, least, True, COUNT, TILE)
    token = tl.full((), COUNT, tl.int32)
    for first in range(0, COUNT, TILE):
        tokens = first + tl.arange(0, TILE)
        weights = tl.load(row + tokens, mask=tokens < COUNT, other=0.0)
        weights = tl.where(weights >= least, weights, 0.0)
        token = tl.minimum(token, tl.min(tl.where((tl.cumsum(weights, 0) > left) & (weights > 0), tokens, COUNT), 0))
        left -= tl.sum(weights, 0)
    return tl.where(token < COUNT, token, best)  # rounding may carry the draw past the last token


@triton.jit
def _adjust(row: tl.tensor, draw: tl.tensor, adjustments: tl.tensor, TILE: tl.constexpr) -> None:
    count, penalty = tl.load(draw + _DRAW.adjustments), _float(tl.load(draw + _DRAW.repetition_penalty))
    for first in range(0, count, TILE):
        index = first + tl.arange(0, TILE)
        entry, live = adjustments + _ADJUSTMENT.WORDS * (tl.load(draw + _DRAW.first_adjustment) + index), index < count
        at = row + tl.load(entry + _ADJUSTMENT.token, mask=live, other=0)
        value = tl.load(at, mask=live, other=0.0)
        tl.debug_barrier()
        penalized = tl.where(value > 0, value / penalty, value * penalty)
        value = tl.where(tl.load(entry + _ADJUSTMENT.repeated, mask=live, other=0) > 0, penalized, value)
        tl.store(
            at, tl.minimum(value + _float(tl.load(entry + _ADJUSTMENT.added, mask=live, other=0)), -_LOWEST), mask=live
        )


@triton.jit
def sample(
    drawn: tl.tensor, logprobs: tl.tensor, top_tokens: tl.tensor, top_logprobs: tl.tensor, logits: tl.tensor,
    scratch: tl.tensor, packed: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """`packed` is a `Header`, the draws, the adjustments and the masks."""
    index = tl.program_id(0).to(tl.int64)
    draw = packed + _HEADER.WORDS + index * _DRAW.WORDS
    original, row = logits + index * COUNT, scratch + index * COUNT
    mask = tl.load(draw + _DRAW.mask)
    bits = packed + tl.load(packed + _HEADER.masks) + tl.maximum(mask, 0) * ((COUNT + 31) // 32)
    peaks, broken = tl.full((TILE,), _LOWEST, tl.float32), tl.zeros((TILE,), tl.int32)
    for first in range(0, COUNT, TILE):
        tokens = first + tl.arange(0, TILE)
        values = tl.load(original + tokens, mask=tokens < COUNT, other=_LOWEST)
        peaks, broken = tl.maximum(peaks, values), tl.where(tl.abs(values) < float("inf"), broken, 1)
        allowed = (
            tl.load(bits + tokens // 32, mask=tokens < tl.where(mask >= 0, COUNT, 0), other=-1) >> (tokens % 32) & 1
        )
        tl.store(row + tokens, tl.where(allowed > 0, values, float("-inf")), mask=tokens < COUNT)
    tl.debug_barrier()
    _adjust(row, draw, packed + tl.load(packed + _HEADER.adjustments), 256)
    tl.debug_barrier()

    above_all, none = tl.full((), float("inf"), tl.float32), tl.full((), -1, tl.int32)
    peak, token = _best(row, above_all, none, COUNT, TILE)
    if tl.max(broken, 0) > 0:
        token = tl.full((), _NOT_FINITE, tl.int32)
    elif peak == float("-inf"):
        token = tl.full((), _NOTHING_ALLOWED, tl.int32)
    elif _float(tl.load(draw + _DRAW.temperature)) > 0:
        token = _draw(row, draw, peak, token, COUNT, TILE)
    tl.store(drawn + index, token)

    if (tl.load(draw + _DRAW.top_count) >= 0) & (token >= 0):
        highest, sums = tl.max(peaks, 0), tl.zeros((TILE,), tl.float32)
        for first in range(0, COUNT, TILE):
            tokens = first + tl.arange(0, TILE)
            sums += tl.exp(tl.load(original + tokens, mask=tokens < COUNT, other=float("-inf")) - highest)
        log_total, target = highest + tl.log(tl.sum(sums, 0)), tl.load(draw + _DRAW.target)
        tl.store(logprobs + index, tl.load(original + tl.where(target >= 0, target, token)) - log_total)
        below, after = above_all, none
        for place in range(tl.load(draw + _DRAW.top_count)):
            below, after = _best(original, below, after, COUNT, TILE)
            tl.store(top_tokens + index * _TOP + place, after)
            tl.store(top_logprobs + index * _TOP + place, below - log_total)
