"""The job of embedding and reranking, which pools its tokens into one vector."""

import numpy

from ...errors import RequestFailed
from ...kernels.step import UNUSED_DRAW, Draws, Sampled
from ...results import Usage
from ..requests.tasks import Pooled
from ..requests.ticket import Ticket
from ..scheduling.sequence import ScheduledSequence, Sequence
from .protocol import Finished


class PoolingJob:
    may_draft = False

    def __init__(self, ticket: Ticket[Pooled], sequence: Sequence, truncated: int) -> None:
        self.ticket = ticket
        self.sequence = sequence
        self.finished = False
        self._truncated = truncated
        self._vector = numpy.empty(0, numpy.float32)

    def add_draws(self, draws: Draws, scheduled: ScheduledSequence) -> None:
        draws.rows += UNUSED_DRAW * scheduled.span.logit_rows
        draws.wants_pooled = True

    def take(self, scheduled: ScheduledSequence, sampled: Sampled) -> list[int]:
        assert sampled.pooled is not None
        vector = sampled.pooled[scheduled.row + scheduled.span.logit_rows - 1]
        if not numpy.isfinite(vector).all():
            raise RequestFailed(
                'The model\'s output is NaN or infinite. If it runs in float16, try dtype="bfloat16" or "float32"; '
                "otherwise check its weights."
            )
        if scheduled.span.end == self.sequence.limit:
            self._vector = vector
            self.finished = True
        return []

    def complete(self, error: Exception | None = None) -> Finished:
        sequence = self.sequence
        usage = Usage(
            prompt_tokens=sequence.prompt_length, cached_tokens=sequence.cached or 0, truncated_tokens=self._truncated
        )
        return Finished(Pooled(vector=self._vector, usage=usage, error=error))
