"""Sampling, one row at a time, exactly as `Draw` describes it."""

from torch import Tensor

from ...params import MAX_TOP_LOGPROBS
from ..host_sampling import draw_token
from ..step import DRAW, NORMALIZER, NOT_FINITE, Draw, Draws, Sampled


def sample(logits: Tensor, draws: Draws) -> Sampled:
    result = Sampled([], [], [], [])
    for row, fields in zip(logits[: len(draws)].cpu(), DRAW.iter_unpack(draws.rows)):
        draw = Draw(*fields)
        token = draw_token(row.numpy(), draw, draws) if row.isfinite().all() else NOT_FINITE
        log_total = row.logsumexp(0)
        logprobs = row - log_total
        scored = draw.target if draw.target >= 0 else max(token, 0)
        result.tokens.append(token)
        result.logprobs.append(float(-log_total if draw.target == NORMALIZER else logprobs[scored]))
        if draws.wants_top:
            top = logprobs.topk(min(MAX_TOP_LOGPROBS, len(row)))
            padding = [0] * (MAX_TOP_LOGPROBS - len(top.values))
            result.top_tokens.extend(top.indices.tolist() + padding)
            result.top_logprobs.extend(top.values.tolist() + padding)
    return result
