"""The sampler keeps one request's sampling state, and packs it into the `Draw` records that the kernels read."""

import math
from typing import Any

import numpy

from ...kernels.step import ADJUSTMENT, DRAW, Draw, Draws
from ...params import SamplingParams
from .token_filter import TokenFilter

_UNIFORM = Draw._fields.index("uniform")
_DRAWS_AT_ONCE = 256
_DRAW_BYTES = DRAW.size
_GOLDEN = 0x9E3779B97F4A7C15
_MASK = 2**64 - 1
_NEARLY_GREEDY = 1e-30  # the reciprocal of a lower temperature may overflow


def _scramble(bits: Any) -> Any:
    """Applies SplitMix64's output function to an integer or an array of them."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return bits ^ bits >> 31


class Sampler:
    """A token's random number depends only on the seed and its position. Stored batch jobs rely on this formula."""

    __slots__ = (
        "_adjustments", "_banned", "_counts", "_filter", "_filters", "_generated", "_greedy", "_key", "_offsets",
        "_params", "_penalized", "_plain", "_ready", "_ready_from", "_repeated", "_repetition", "_top_count",
        "_top_k",
    )  # fmt: skip

    def __init__(
        self, params: SamplingParams, prompt: list[int], end_tokens: frozenset[int], token_filter: TokenFilter | None
    ) -> None:
        self._filter = token_filter
        self._params = params
        self._key = _scramble((params.seed or 0) & _MASK)
        greedy = (params.temperature or 0) < _NEARLY_GREEDY or params.top_k == 1
        self._filters = (0.0 if greedy else params.temperature or 0.0, params.top_p or 1.0, params.min_p or 0.0)
        self._top_k = min(max(params.top_k or 0, 0), 2**31 - 1)
        self._top_count = params.top_logprobs if params.logprobs or params.top_logprobs else -1
        self._repetition = params.repetition_penalty or 1.0
        self._penalized = self._repetition != 1 or bool(params.presence_penalty or params.frequency_penalty)
        self._repeated = set(prompt) if self._repetition != 1 else set()
        self._counts: dict[int, int] = {}
        self._banned = end_tokens if params.min_tokens else frozenset()
        self._generated = 0
        self._adjustments = bytearray()
        self._offsets: dict[int, int] = {}  # where each token's entry is in `_adjustments`
        for token in {*self._repeated, *self._banned, *(params.logit_bias or ())}:
            self._adjust(token)
        self._greedy = greedy
        self._plain = DRAW.pack(*Draw(*self._filters, 0.0, self._repetition, self._top_k, top_count=self._top_count))
        # A batch of draws without a mask or logit adjustments, packed in advance, and the position of the first.
        self._ready = b""
        self._ready_from = -_DRAWS_AT_ONCE

    @property
    def is_plain(self) -> bool:
        """Whether `plain_draw` can replace `add_draw` for a token that has no mask."""
        return not (self._filter or self._offsets or self._penalized or self._top_count > 0)

    @property
    def depends_on_output(self) -> bool:
        """Whether a draw depends on earlier output. If not, it can be made before the previous token is known."""
        return self._penalized or bool(self._banned or (self._filter and self._filter.depends_on_output))

    def _adjust(self, token: int) -> None:
        params, count = self._params, self._counts.get(token, 0)
        added = max((params.logit_bias or {}).get(token, 0.0), -1e38)
        if count:
            added -= params.presence_penalty + params.frequency_penalty * count
        entry = ADJUSTMENT.pack(
            token, count > 0 or token in self._repeated, -math.inf if token in self._banned else added
        )
        at = self._offsets.setdefault(token, len(self._adjustments))
        self._adjustments[at : at + ADJUSTMENT.size] = entry

    def plain_draw(self, position: int) -> bytes:
        """Returns the packed `Draw` for the token at `position`, without a mask or logit adjustments."""
        if self._greedy:
            return self._plain
        index = position - self._ready_from
        if not 0 <= index < _DRAWS_AT_ONCE:
            self._make_ready(position)
            index = 0
        return self._ready[index * _DRAW_BYTES : (index + 1) * _DRAW_BYTES]

    def _make_ready(self, position: int) -> None:
        bits = numpy.arange(position, position + _DRAWS_AT_ONCE, dtype=numpy.uint64) * numpy.uint64(_GOLDEN)
        bits += numpy.uint64(self._key)
        packed = bytearray(self._plain * _DRAWS_AT_ONCE)
        words = numpy.frombuffer(packed, numpy.float32).reshape(_DRAWS_AT_ONCE, -1)
        words[:, _UNIFORM] = (_scramble(bits) >> 40) / 2**24
        self._ready = bytes(packed)
        self._ready_from = position

    def add_draw(self, draws: Draws, position: int, allowed: bytearray | None) -> None:
        packed = self.plain_draw(position)
        if self._top_count > 0:
            draws.wants_top = True
        if self._filter:
            allowed = self._filter.narrow(allowed)
        if allowed or self._offsets:
            mask = len(draws.masks) // len(allowed) if allowed else -1
            first = len(draws.adjustments) // ADJUSTMENT.size
            adjusted = Draw(*DRAW.unpack(packed))._replace(
                mask=mask, first_adjustment=first, adjustments=len(self._offsets)
            )
            packed = DRAW.pack(*adjusted)
            draws.masks += allowed or b""
            draws.adjustments += self._adjustments
        draws.rows += packed

    def observe(self, token: int) -> None:
        self._generated += 1
        if self._filter:
            self._filter.observe(token)
        if self._penalized:
            self._counts[token] = self._counts.get(token, 0) + 1
            self._adjust(token)
        if self._banned and self._generated >= self._params.min_tokens:
            allowed = self._banned
            self._banned = frozenset()
            for each in allowed:
                self._adjust(each)
