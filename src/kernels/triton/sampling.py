"""Draws a token from each row of logits, as `Draw` describes, without sorting.

`survey` spreads a row over many programs, and notes the peak and the mass of each short run of tokens. `choose` then
works from those. The tokens that a filter keeps nearly always lie in the few runs with the highest peaks, and so fit
in registers. Where they don't, it goes through the whole row.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...params import MAX_TOP_LOGPROBS
from .. import step
from .fields import offsets_of
from .row_scans import LOWEST, as_float, best_after, draw_from_row, narrow, to_ordered, unordered

BEST_RUNS = 128


class Header(NamedTuple):
    """What comes before a step's draws: the words at which its other parts begin."""

    adjustments: int
    masks: int


_TOP, _BEST_RUNS = tl.constexpr(MAX_TOP_LOGPROBS), tl.constexpr(BEST_RUNS)
_HEADER = offsets_of(Header)
_DRAW = offsets_of(step.Draw)
_ADJUSTMENT = offsets_of(step.Adjustment)
_NOT_FINITE, _NOTHING_ALLOWED = tl.constexpr(step.NOT_FINITE), tl.constexpr(step.NOTHING_ALLOWED)
_NONE = tl.constexpr(float("-inf"))


@triton.jit
def _is_steered(draw: tl.tensor) -> tl.tensor:
    """If so, its values are in scratch. Otherwise they are the logits themselves."""
    return (tl.load(draw + _DRAW.mask) >= 0) | (tl.load(draw + _DRAW.adjustments) > 0)


@triton.jit
def _adjust(row: tl.tensor, draw: tl.tensor, adjustments: tl.tensor, low: tl.tensor, high: tl.tensor) -> None:
    """Only the tokens from `low` up to `high`."""
    count, penalty = tl.load(draw + _DRAW.adjustments), as_float(tl.load(draw + _DRAW.repetition_penalty))
    for first in range(0, count, 256):
        index = first + tl.arange(0, 256)
        entry = adjustments + _ADJUSTMENT.WORDS * (tl.load(draw + _DRAW.first_adjustment) + index)
        token = tl.load(entry + _ADJUSTMENT.token, mask=index < count, other=-1)
        live = (token >= low) & (token < high)
        value = tl.load(row + token, mask=live, other=0.0)
        tl.debug_barrier()
        penalized = tl.where(value > 0, value / penalty, value * penalty)
        value = tl.where(tl.load(entry + _ADJUSTMENT.repeated, mask=live, other=0) > 0, penalized, value)
        added = as_float(tl.load(entry + _ADJUSTMENT.added, mask=live, other=0))
        tl.store(row + token, tl.minimum(value + added, -LOWEST), mask=live)


@triton.jit
def survey(
    runs: tl.tensor, tiles: tl.tensor, logits: tl.tensor, scratch: tl.tensor, packed: tl.tensor,
    COUNT: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr, TILE_RUNS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (tiles, rows). `packed` is a `Header`, the draws, the adjustments and the masks.

    runs is [rows, peak or mass, RUNS], as steered and at the draw's temperature. tiles is [rows, 2, RUNS / TILE_RUNS],
    the same of the model's own logits, with a mass of NaN if any is not finite.
    """
    tile, index = tl.program_id(0), tl.program_id(1).to(tl.int64)
    draw, row = packed + _HEADER.WORDS + index * _DRAW.WORDS, scratch + index * COUNT
    own_runs = tile * TILE_RUNS + tl.arange(0, TILE_RUNS)
    tokens = own_runs[:, None] * RUN + tl.arange(0, RUN)[None, :]
    inside = tokens < COUNT
    values = tl.load(logits + index * COUNT + tokens, mask=inside, other=LOWEST)
    peak = tl.max(values)
    summary = tiles + index * 2 * (RUNS // TILE_RUNS) + tile
    tl.store(summary, peak)
    tl.store(summary + RUNS // TILE_RUNS, tl.sum(tl.exp(values - peak) + values * 0))
    if _is_steered(draw):
        mask = tl.load(draw + _DRAW.mask)
        bits = packed + tl.load(packed + _HEADER.masks) + tl.maximum(mask, 0) * ((COUNT + 31) // 32)
        words = tl.load(bits + tokens // 32, mask=tokens < tl.where(mask >= 0, COUNT, 0), other=-1)
        tl.store(row + tokens, tl.where(words >> (tokens % 32) & 1 > 0, values, _NONE), mask=inside)
        tl.debug_barrier()
        first = tile * TILE_RUNS * RUN
        _adjust(row, draw, packed + tl.load(packed + _HEADER.adjustments), first, first + TILE_RUNS * RUN)
        tl.debug_barrier()
        values = tl.load(row + tokens, mask=inside, other=LOWEST)
    values = tl.where(inside, values, _NONE)
    peaks, temperature = tl.max(values, 1), as_float(tl.load(draw + _DRAW.temperature))
    tl.store(runs + index * 2 * RUNS + own_runs, peaks)
    if temperature > 0:
        weights = tl.exp((values - tl.maximum(peaks, LOWEST)[:, None]) / temperature)
        tl.store(runs + (index * 2 + 1) * RUNS + own_runs, tl.sum(weights, 1))


@triton.jit
def _threshold(values: tl.tensor, measures: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The highest value such that the measures of those from it up reach `wanted`, or else the lowest."""
    reached, beyond = to_ordered(tl.min(values)), to_ordered(tl.max(values)) + 1
    while beyond - reached > 1:
        middle = reached + (beyond - reached) // 2
        enough = tl.sum(tl.where(values >= unordered(middle), measures, 0.0)) >= wanted
        reached, beyond = narrow(enough, reached, middle, beyond)
    return unordered(reached)


@triton.jit
def _first_past(weights: tl.tensor, target: tl.tensor) -> tl.tensor:
    """Where their running sum passes the target. Rounding may carry that past the last weight, which then serves."""
    places = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, places, 0))
    return tl.min(tl.where((tl.cumsum(weights, 0) > target) & (weights > 0), places, last))


@triton.jit
def _read_run(row: tl.tensor, run: tl.tensor, COUNT: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    tokens = run * RUN + tl.arange(0, RUN)
    return tl.load(row + tokens, mask=tokens < COUNT, other=_NONE)


@triton.jit
def _draw_from_best_runs(
    row: tl.tensor, listed: tl.tensor, draw: tl.tensor, peaks: tl.tensor, peak: tl.tensor, total: tl.tensor,
    COUNT: tl.constexpr, RUN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The token, or -1 if the filters keep some outside those runs."""
    temperature, top_k = as_float(tl.load(draw + _DRAW.temperature)), tl.load(draw + _DRAW.top_k)
    top_p, least = as_float(tl.load(draw + _DRAW.top_p)), as_float(tl.load(draw + _DRAW.min_p))
    bound = _threshold(peaks, 1.0, _BEST_RUNS)  # every value above it is in a run that is taken
    taken = (peaks > bound).to(tl.int32)
    tl.store(listed + tl.cumsum(taken, 0) - 1, tl.arange(0, peaks.shape[0]), mask=taken > 0)
    tl.debug_barrier()
    places = tl.arange(0, _BEST_RUNS * RUN)
    tokens = tl.load(listed + places // RUN, mask=places // RUN < tl.sum(taken), other=COUNT) * RUN + places % RUN
    values = tl.load(row + tokens, mask=tokens < COUNT, other=_NONE)
    weights = tl.where(values > bound, tl.exp((values - peak) / temperature), 0.0)
    outside = tl.exp((bound - peak) / temperature)  # the most that a token of the other runs weighs
    complete = (outside == 0) | (outside < least)
    if (top_k > 0) & (tl.sum((values > bound).to(tl.int32)) >= top_k):
        weights = tl.where(values >= _threshold(values, 1.0, top_k), weights, 0.0)
        total, complete = tl.sum(weights), top_k > 0
    known_total = (top_k == 0) | (outside == 0) | (tl.sum((values > bound).to(tl.int32)) >= top_k)
    if top_p < 1:
        complete = known_total & (complete | (tl.sum(weights) >= top_p * total))
        least = tl.maximum(least, _threshold(weights, weights, top_p * total))
    weights = tl.where(weights >= least, weights, 0.0)
    place = _first_past(weights, as_float(tl.load(draw + _DRAW.uniform)) * tl.sum(weights))
    return tl.where(complete & (peak > bound), tl.sum(tl.where(places == place, tokens, 0)), -1)


@triton.jit
def choose(
    drawn: tl.tensor, logprobs: tl.tensor, top_tokens: tl.tensor, top_logprobs: tl.tensor, runs: tl.tensor,
    tiles: tl.tensor, lists: tl.tensor, logits: tl.tensor, scratch: tl.tensor, packed: tl.tensor,
    COUNT: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr, TILE_RUNS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row."""
    TILES: tl.constexpr = RUNS // TILE_RUNS
    index = tl.program_id(0).to(tl.int64)
    draw = packed + _HEADER.WORDS + index * _DRAW.WORDS
    original, spare = logits + index * COUNT, scratch + index * COUNT
    row = spare if _is_steered(draw) else original
    numbers, surveyed = tl.arange(0, RUNS), tl.arange(0, TILES) * (TILE_RUNS * RUN) < COUNT
    peaks = tl.load(runs + index * 2 * RUNS + numbers, mask=numbers * RUN < COUNT, other=_NONE)
    tile_peaks = tl.load(tiles + index * 2 * TILES + tl.arange(0, TILES), mask=surveyed, other=LOWEST)
    tile_masses = tl.load(tiles + (index * 2 + 1) * TILES + tl.arange(0, TILES), mask=surveyed, other=0)
    log_total = tl.max(tile_peaks) + tl.log(tl.sum(tile_masses * tl.exp(tile_peaks - tl.max(tile_peaks))))

    peak, temperature = tl.max(peaks), as_float(tl.load(draw + _DRAW.temperature))
    run = tl.min(tl.where(peaks == peak, numbers, RUNS - 1))
    token = run * RUN + tl.argmax(_read_run(row, run, COUNT, RUN), 0, tie_break_left=True)
    if log_total != log_total:
        token = tl.full((), _NOT_FINITE, tl.int32)
    elif peak == _NONE:
        token = tl.full((), _NOTHING_ALLOWED, tl.int32)
    elif temperature > 0:
        masses = tl.load(runs + (index * 2 + 1) * RUNS + numbers, mask=numbers * RUN < COUNT, other=0)
        masses *= tl.exp((peaks - peak) / temperature)
        top_k, top_p = tl.load(draw + _DRAW.top_k), as_float(tl.load(draw + _DRAW.top_p))
        min_p, uniform = as_float(tl.load(draw + _DRAW.min_p)), as_float(tl.load(draw + _DRAW.uniform))
        if (top_k > 0) | (top_p < 1) | (min_p > 0):
            found = _draw_from_best_runs(row, lists + index * _BEST_RUNS, draw, peaks, peak, tl.sum(masses), COUNT, RUN)
            if found < 0:
                found = draw_from_row(row, spare, peak, token, temperature, top_k, top_p, min_p, uniform, COUNT, TILE)
            token = found
        else:
            target = uniform * tl.sum(masses)
            run = _first_past(masses, target)
            weights = tl.exp((_read_run(row, run, COUNT, RUN) - peak) / temperature)
            token = run * RUN + _first_past(weights, target - tl.sum(tl.where(numbers < run, masses, 0.0)))
    tl.store(drawn + index, token)

    if (tl.load(draw + _DRAW.top_count) >= 0) & (token >= 0):
        scored = tl.load(draw + _DRAW.target)
        tl.store(logprobs + index, tl.load(original + tl.where(scored >= 0, scored, token)) - log_total)
        below, after = tl.full((), float("inf"), tl.float32), tl.full((), -1, tl.int32)
        for place in range(tl.load(draw + _DRAW.top_count)):
            below, after = best_after(original, below, after, COUNT, TILE)
            tl.store(top_tokens + index * _TOP + place, after)
            tl.store(top_logprobs + index * _TOP + place, below - log_total)
