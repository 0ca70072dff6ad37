"""Sampling, one row at a time, exactly as `Draw` describes it."""

import torch
from torch import Tensor

from ...params import MAX_TOP_LOGPROBS
from ..step import ADJUSTMENT, DRAW, NOT_FINITE, NOTHING_ALLOWED, Draw, Draws, Sampled, mask_bytes


def sample(logits: Tensor, draws: Draws) -> Sampled:
    result = Sampled([], [], [], [])
    for row, fields in zip(logits[: len(draws)].cpu(), DRAW.iter_unpack(draws.rows)):
        draw = Draw(*fields)
        token = _choose(_adjust(row, draw, draws), draw) if row.isfinite().all() else NOT_FINITE
        logprobs = row.log_softmax(0)
        result.tokens.append(token)
        result.logprobs.append(float(logprobs[draw.target if draw.target >= 0 else max(token, 0)]))
        if draws.wants_top:
            top = logprobs.topk(min(MAX_TOP_LOGPROBS, len(row)))
            padding = [0] * (MAX_TOP_LOGPROBS - len(top.values))
            result.top_tokens.extend(top.indices.tolist() + padding)
            result.top_logprobs.extend(top.values.tolist() + padding)
    return result


def _adjust(logits: Tensor, draw: Draw, draws: Draws) -> Tensor:
    logits = logits.clone()
    if draw.adjustments:
        start = draw.first_adjustment * ADJUSTMENT.size
        entries = ADJUSTMENT.iter_unpack(draws.adjustments[start : start + draw.adjustments * ADJUSTMENT.size])
        tokens, repeated, added = (torch.tensor(column) for column in zip(*entries))
        penalty = torch.where(repeated > 0, draw.repetition_penalty, 1.0)
        old = logits[tokens]
        logits[tokens] = torch.where(old > 0, old / penalty, old * penalty) + added
    if draw.mask >= 0:
        size = mask_bytes(len(logits))
        mask = torch.frombuffer(draws.masks[draw.mask * size : (draw.mask + 1) * size], dtype=torch.uint8)
        allowed = (mask[:, None] >> torch.arange(8) & 1).flatten()[: len(logits)]
        logits[allowed == 0] = -torch.inf
    return logits


def _choose(logits: Tensor, draw: Draw) -> int:
    if logits.max() == -torch.inf:
        return NOTHING_ALLOWED
    if draw.temperature == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()).double() / draw.temperature).exp()
    if draw.top_k:
        weights[weights < weights.topk(min(draw.top_k, len(weights))).values[-1]] = 0
    if draw.top_p < 1:
        ranked = weights.sort(descending=True).values
        sums = ranked.cumsum(0)
        weights[weights < ranked[torch.searchsorted(sums, draw.top_p * sums[-1])]] = 0
    weights[weights < draw.min_p] = 0
    sums = weights.cumsum(0)
    return int(torch.searchsorted(sums, draw.uniform * sums[-1], right=True))
