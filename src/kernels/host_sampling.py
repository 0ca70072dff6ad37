"""Draws one token on the host, exactly as `Draw` describes it. numpy starts no threads for this, as torch would."""

import numpy
from numpy.typing import NDArray

from .step import ADJUSTMENT, NOTHING_ALLOWED, Draw, Draws, mask_bytes


def draw_token(logits: NDArray[numpy.float32], draw: Draw, draws: Draws) -> int:
    """The logits may be -inf, and are left as they are."""
    with numpy.errstate(over="ignore", under="ignore"):
        return _choose(_adjust(logits.copy(), draw, draws), draw)


def _adjust(logits: NDArray[numpy.float32], draw: Draw, draws: Draws) -> NDArray[numpy.float32]:
    if draw.adjustments:
        start = draw.first_adjustment * ADJUSTMENT.size
        entries = ADJUSTMENT.iter_unpack(draws.adjustments[start : start + draw.adjustments * ADJUSTMENT.size])
        tokens, repeated, added = map(numpy.array, zip(*entries))
        penalty = numpy.where(repeated > 0, draw.repetition_penalty, 1.0).astype(numpy.float32)
        old = logits[tokens]
        logits[tokens] = numpy.where(old > 0, old / penalty, old * penalty) + added.astype(numpy.float32)
    if draw.mask >= 0:
        size = mask_bytes(len(logits))
        mask = numpy.frombuffer(draws.masks[draw.mask * size : (draw.mask + 1) * size], numpy.uint8)
        logits[numpy.unpackbits(mask, count=len(logits), bitorder="little") == 0] = -numpy.inf
    return logits


def _choose(logits: NDArray[numpy.float32], draw: Draw) -> int:
    if logits.max() == -numpy.inf:
        return NOTHING_ALLOWED
    if draw.temperature == 0:
        return int(logits.argmax())
    weights = numpy.exp((logits - logits.max()).astype(numpy.float64) / draw.temperature)
    if 0 < draw.top_k < len(weights):
        weights[weights < numpy.partition(weights, -draw.top_k)[-draw.top_k]] = 0
    if draw.top_p < 1:
        ranked = numpy.sort(weights[weights > 0])[::-1]
        sums = ranked.cumsum()
        weights[weights < ranked[sums.searchsorted(draw.top_p * sums[-1])]] = 0
    weights[weights < draw.min_p] = 0
    sums = weights.cumsum()
    return int(sums.searchsorted(draw.uniform * sums[-1], side="right"))
