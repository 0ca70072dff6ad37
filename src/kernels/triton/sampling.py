"""Samples a token from each row of logits, as `Draw` describes, without sorting.

`summarize_logits` spreads a row over many programs, and stores the max and the softmax mass of each run of RUN tokens.
`sample` then works from those. The tokens that top-k, top-p or min-p keep nearly always lie in the few runs with the
highest maxima, and so fit in registers. When they don't, it scans the whole row. Tile sizes depend only on the
vocabulary's size, so a row is summed in the same order in every batch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...params import MAX_TOP_LOGPROBS
from .. import step
from .fields import offsets_of
from .row_scans import LOWEST, as_float, best_after, bisect, from_ordered, sample_from_row, to_ordered

BEST_RUNS = 128


class Header(NamedTuple):
    """The header precedes a step's draws, and gives the words at which the adjustments and the masks begin."""

    adjustments: int
    masks: int


_NORMALIZER = tl.constexpr(step.NORMALIZER)
_TOP, _BEST_RUNS = tl.constexpr(MAX_TOP_LOGPROBS), tl.constexpr(BEST_RUNS)
_HEADER = offsets_of(Header)
_DRAW = offsets_of(step.Draw)
_ADJUSTMENT = offsets_of(step.Adjustment)
_NOT_FINITE, _NOTHING_ALLOWED = tl.constexpr(step.NOT_FINITE), tl.constexpr(step.NOTHING_ALLOWED)
_NEG_INF = tl.constexpr(float("-inf"))


@triton.jit
def _is_processed(draw: tl.tensor) -> tl.tensor:
    """A row with a token mask, penalties or biases is sampled from its processed copy in scratch."""
    return (tl.load(draw + _DRAW.mask) >= 0) | (tl.load(draw + _DRAW.adjustments) > 0)


@triton.jit
def _adjust(row: tl.tensor, draw: tl.tensor, adjustments: tl.tensor, low: tl.tensor, high: tl.tensor) -> None:
    """Applies the draw's penalties and biases to the tokens in [low, high)."""
    count, penalty = tl.load(draw + _DRAW.adjustments), as_float(tl.load(draw + _DRAW.repetition_penalty))
    for first in range(0, count, 256):
        index = first + tl.arange(0, 256)
        entry = adjustments + _ADJUSTMENT.WORDS * (tl.load(draw + _DRAW.first_adjustment) + index)
        token = tl.load(entry + _ADJUSTMENT.token, mask=index < count, other=-1)
        valid = (token >= low) & (token < high)
        value = tl.load(row + token, mask=valid, other=0.0)
        tl.debug_barrier()
        penalized = tl.where(value > 0, value / penalty, value * penalty)
        value = tl.where(tl.load(entry + _ADJUSTMENT.repeated, mask=valid, other=0) > 0, penalized, value)
        added = as_float(tl.load(entry + _ADJUSTMENT.added, mask=valid, other=0))
        tl.store(row + token, tl.minimum(value + added, -LOWEST), mask=valid)


@triton.jit
def summarize_logits(
    runs: tl.tensor, tiles: tl.tensor, logits: tl.tensor, scratch: tl.tensor, packed: tl.tensor,
    VOCAB: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr, TILE_RUNS: tl.constexpr,
) -> None:  # fmt: skip
    """Summarizes logits[rows, VOCAB]. The grid is (tiles, rows). `packed` is a `Header`, draws, adjustments and masks.

    runs is [rows, max or mass, RUNS], for the processed logits at the draw's temperature. tiles is
    [rows, max or mass, RUNS / TILE_RUNS], for the raw logits, with a mass of NaN if any of them is not finite.
    """
    tile, index = tl.program_id(0), tl.program_id(1).to(tl.int64)
    draw, row = packed + _HEADER.WORDS + index * _DRAW.WORDS, scratch + index * VOCAB
    tile_runs = tile * TILE_RUNS + tl.arange(0, TILE_RUNS)
    tokens = tile_runs[:, None] * RUN + tl.arange(0, RUN)[None, :]
    in_vocab = tokens < VOCAB
    values = tl.load(logits + index * VOCAB + tokens, mask=in_vocab, other=LOWEST)
    highest = tl.max(values)
    summary = tiles + index * 2 * (RUNS // TILE_RUNS) + tile
    tl.store(summary, highest)
    tl.store(summary + RUNS // TILE_RUNS, tl.sum(tl.exp(values - highest) + values * 0))
    if _is_processed(draw):
        mask = tl.load(draw + _DRAW.mask)
        bits = packed + tl.load(packed + _HEADER.masks) + tl.maximum(mask, 0) * ((VOCAB + 31) // 32)
        words = tl.load(bits + tokens // 32, mask=tokens < tl.where(mask >= 0, VOCAB, 0), other=-1)
        tl.store(row + tokens, tl.where(words >> (tokens % 32) & 1 > 0, values, _NEG_INF), mask=in_vocab)
        tl.debug_barrier()
        first = tile * TILE_RUNS * RUN
        _adjust(row, draw, packed + tl.load(packed + _HEADER.adjustments), first, first + TILE_RUNS * RUN)
        tl.debug_barrier()
        values = tl.load(row + tokens, mask=in_vocab, other=LOWEST)
    values = tl.where(in_vocab, values, _NEG_INF)
    maxima, temperature = tl.max(values, 1), as_float(tl.load(draw + _DRAW.temperature))
    tl.store(runs + index * 2 * RUNS + tile_runs, maxima)
    if temperature > 0:
        weights = tl.exp((values - tl.maximum(maxima, LOWEST)[:, None]) / temperature)
        tl.store(runs + (index * 2 + 1) * RUNS + tile_runs, tl.sum(weights, 1))


@triton.jit
def _threshold(values: tl.tensor, measures: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Returns the highest value for which the measures of all values from it up reach `wanted`, or else the lowest."""
    reached, beyond = to_ordered(tl.min(values)), to_ordered(tl.max(values)) + 1
    while beyond - reached > 1:
        middle = reached + (beyond - reached) // 2
        enough = tl.sum(tl.where(values >= from_ordered(middle), measures, 0.0)) >= wanted
        reached, beyond = bisect(enough, reached, middle, beyond)
    return from_ordered(reached)


@triton.jit
def _first_past(weights: tl.tensor, target: tl.tensor) -> tl.tensor:
    """Returns where the running sum passes the target, or the last nonzero weight if rounding keeps it short."""
    indices = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, indices, 0))
    return tl.min(tl.where((tl.cumsum(weights, 0) > target) & (weights > 0), indices, last))


@triton.jit
def _read_run(row: tl.tensor, run: tl.tensor, VOCAB: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    tokens = run * RUN + tl.arange(0, RUN)
    return tl.load(row + tokens, mask=tokens < VOCAB, other=_NEG_INF)


@triton.jit
def _sample_from_best_runs(
    row: tl.tensor, listed: tl.tensor, draw: tl.tensor, maxima: tl.tensor, highest: tl.tensor, total: tl.tensor,
    VOCAB: tl.constexpr, RUN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the sampled token, or -1 if the filters may keep a token outside the best runs."""
    temperature, top_k = as_float(tl.load(draw + _DRAW.temperature)), tl.load(draw + _DRAW.top_k)
    top_p, min_p = as_float(tl.load(draw + _DRAW.top_p)), as_float(tl.load(draw + _DRAW.min_p))
    bound = _threshold(maxima, 1.0, _BEST_RUNS)  # every value above it is in a run that is taken
    taken = (maxima > bound).to(tl.int32)
    tl.store(listed + tl.cumsum(taken, 0) - 1, tl.arange(0, maxima.shape[0]), mask=taken > 0)
    tl.debug_barrier()
    indices = tl.arange(0, _BEST_RUNS * RUN)
    tokens = tl.load(listed + indices // RUN, mask=indices // RUN < tl.sum(taken), other=VOCAB) * RUN + indices % RUN
    values = tl.load(row + tokens, mask=tokens < VOCAB, other=_NEG_INF)
    weights = tl.where(values > bound, tl.exp((values - highest) / temperature), 0.0)
    outside = tl.exp((bound - highest) / temperature)  # the largest weight that a token in another run can have
    complete = (outside == 0) | (outside < min_p)
    if (top_k > 0) & (tl.sum((values > bound).to(tl.int32)) >= top_k):
        weights = tl.where(values >= _threshold(values, 1.0, top_k), weights, 0.0)
        total, complete = tl.sum(weights), top_k > 0
    known_total = (top_k == 0) | (outside == 0) | (tl.sum((values > bound).to(tl.int32)) >= top_k)
    if top_p < 1:
        complete = known_total & (complete | (tl.sum(weights) >= top_p * total))
        min_p = tl.maximum(min_p, _threshold(weights, weights, top_p * total))
    weights = tl.where(weights >= min_p, weights, 0.0)
    picked = _first_past(weights, as_float(tl.load(draw + _DRAW.uniform)) * tl.sum(weights))
    return tl.where(complete & (highest > bound), tl.sum(tl.where(indices == picked, tokens, 0)), -1)


@triton.jit
def sample(
    sampled: tl.tensor, logprobs: tl.tensor, top_tokens: tl.tensor, top_logprobs: tl.tensor, runs: tl.tensor,
    tiles: tl.tensor, best_runs: tl.tensor, logits: tl.tensor, scratch: tl.tensor, packed: tl.tensor,
    VOCAB: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr, TILE_RUNS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Samples one row per program, from the summaries that `summarize_logits` wrote.

    top_tokens and top_logprobs are [rows, MAX_TOP_LOGPROBS]. best_runs is scratch: [rows, BEST_RUNS].
    """
    TILES: tl.constexpr = RUNS // TILE_RUNS
    index = tl.program_id(0).to(tl.int64)
    draw = packed + _HEADER.WORDS + index * _DRAW.WORDS
    raw, spare = logits + index * VOCAB, scratch + index * VOCAB
    row = spare if _is_processed(draw) else raw
    numbers, summarized = tl.arange(0, RUNS), tl.arange(0, TILES) * (TILE_RUNS * RUN) < VOCAB
    maxima = tl.load(runs + index * 2 * RUNS + numbers, mask=numbers * RUN < VOCAB, other=_NEG_INF)
    tile_maxima = tl.load(tiles + index * 2 * TILES + tl.arange(0, TILES), mask=summarized, other=LOWEST)
    tile_masses = tl.load(tiles + (index * 2 + 1) * TILES + tl.arange(0, TILES), mask=summarized, other=0)
    log_total = tl.max(tile_maxima) + tl.log(tl.sum(tile_masses * tl.exp(tile_maxima - tl.max(tile_maxima))))

    highest, temperature = tl.max(maxima), as_float(tl.load(draw + _DRAW.temperature))
    run = tl.min(tl.where(maxima == highest, numbers, RUNS - 1))
    token = run * RUN + tl.argmax(_read_run(row, run, VOCAB, RUN), 0, tie_break_left=True)
    if log_total != log_total:
        token = tl.full((), _NOT_FINITE, tl.int32)
    elif highest == _NEG_INF:
        token = tl.full((), _NOTHING_ALLOWED, tl.int32)
    elif temperature > 0:
        masses = tl.load(runs + (index * 2 + 1) * RUNS + numbers, mask=numbers * RUN < VOCAB, other=0)
        masses *= tl.exp((maxima - highest) / temperature)
        top_k, top_p = tl.load(draw + _DRAW.top_k), as_float(tl.load(draw + _DRAW.top_p))
        min_p, uniform = as_float(tl.load(draw + _DRAW.min_p)), as_float(tl.load(draw + _DRAW.uniform))
        if (top_k > 0) | (top_p < 1) | (min_p > 0):
            found = _sample_from_best_runs(
                row, listed=best_runs + index * _BEST_RUNS, draw=draw, maxima=maxima, highest=highest,
                total=tl.sum(masses), VOCAB=VOCAB, RUN=RUN,
            )  # fmt: skip
            if found < 0:
                found = sample_from_row(
                    row, spare, highest=highest, greedy=token, temperature=temperature, top_k=top_k, top_p=top_p,
                    min_p=min_p, uniform=uniform, VOCAB=VOCAB, TILE=TILE,
                )  # fmt: skip
            token = found
        else:
            target = uniform * tl.sum(masses)
            run = _first_past(masses, target)
            weights = tl.exp((_read_run(row, run, VOCAB, RUN) - highest) / temperature)
            token = run * RUN + _first_past(weights, target - tl.sum(tl.where(numbers < run, masses, 0.0)))
    tl.store(sampled + index, token)

    if (tl.load(draw + _DRAW.top_count) >= 0) & (token >= 0):
        scored = tl.load(draw + _DRAW.target)
        logit = tl.load(raw + tl.where(scored >= 0, scored, token), mask=scored != _NORMALIZER, other=0)
        tl.store(logprobs + index, logit - log_total)
        below, after = tl.full((), float("inf"), tl.float32), tl.full((), -1, tl.int32)
        for nth in range(tl.load(draw + _DRAW.top_count)):
            below, after = best_after(raw, below, after, VOCAB, TILE)
            tl.store(top_tokens + index * _TOP + nth, after)
            tl.store(top_logprobs + index * _TOP + nth, below - log_total)
