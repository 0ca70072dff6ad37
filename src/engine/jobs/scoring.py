"""The log-probabilities of tokens that are already known."""

import math

from ...errors import RequestFailed
from ...kernels.step import DRAW, NOT_FINITE, UNUSED_DRAW, Draw, Draws, Sampled
from ...params import MAX_TOP_LOGPROBS
from ...results import Score, Usage
from ..requests.tasks import Scored
from ..requests.ticket import Ticket
from ..scheduling.images import PromptImages
from ..scheduling.sequence import ScheduledSequence
from .protocol import Finished


def predicted_positions(scheduled: ScheduledSequence) -> range:
    """Returns the position of the token that each of the sequence's rows of logits predicts."""
    end = scheduled.span.start + len(scheduled.span.tokens)
    return range(end - scheduled.span.logit_rows + 1, end + 1)


def check_finite(token: int, position: int) -> None:
    if token == NOT_FINITE:
        raise RequestFailed(
            f"The model's logits at position {position:,} are NaN or infinite. If it runs in float16, try "
            'dtype="bfloat16" or "float32"; otherwise check its weights.'
        )


def likeliest(sampled: Sampled, row: int, count: int) -> dict[int, float]:
    top = slice(row * MAX_TOP_LOGPROBS, row * MAX_TOP_LOGPROBS + count)
    return dict(zip(sampled.top_tokens[top], sampled.top_logprobs[top]))


class PromptScores:
    """A prompt's log-probabilities from position `first` on, if any. A recomputed position is scored only once."""

    def __init__(self, prompt: list[int], first: int | None, top_count: int = 0) -> None:
        self._top_count = top_count
        self._prompt = prompt if first else []
        self.logprobs: list[float | None] = [None] * (first or 0)
        self.tops: list[dict[int, float] | None] = [None] * (first or 0)
        self.greedy = True  # whether every scored token was the likeliest

    def _wants(self, position: int) -> bool:
        return len(self.logprobs) <= position < len(self._prompt)

    def add_draw(self, draws: Draws, position: int) -> None:
        if self._wants(position):
            draws.rows += DRAW.pack(*Draw(target=self._prompt[position], top_count=self._top_count))
            draws.wants_top |= self._top_count > 0
        else:
            draws.rows += UNUSED_DRAW

    def take(self, position: int, sampled: Sampled, row: int) -> None:
        if self._wants(position):
            skipped = [None] * (position - len(self.logprobs))  # within an image that attends both ways
            self.logprobs += skipped
            self.tops += skipped
            self.logprobs.append(sampled.logprobs[row])
            if self._top_count:
                self.tops.append(likeliest(sampled, row, self._top_count))
            self.greedy &= sampled.tokens[row] == self._prompt[position]


class Scoring:
    """A job that scores the end of its prompt, and generates nothing. Its last token need not be run."""

    may_draft = False

    def __init__(
        self, ticket: Ticket[Scored], prompt: list[int], first: int, truncated: int, images: PromptImages | None
    ) -> None:
        self.ticket = ticket
        self.sequence = ticket.sequence(prompt[:-1], len(prompt) - 1, first, images)
        self.finished = False
        self._scores = PromptScores(prompt, first)
        self._continuation = tuple(prompt[first:])
        self._truncated = truncated

    def add_draws(self, draws: Draws, scheduled: ScheduledSequence) -> None:
        for position in predicted_positions(scheduled):
            self._scores.add_draw(draws, position)

    def take(self, scheduled: ScheduledSequence, sampled: Sampled) -> list[int]:
        for row, position in enumerate(predicted_positions(scheduled), scheduled.row):
            check_finite(sampled.tokens[row], position)
            self._scores.take(position, sampled, row)
        self.finished = scheduled.span.end == self.sequence.limit
        return []

    def complete(self, error: Exception | None = None) -> Finished:
        sequence = self.sequence
        logprobs = [each for each in self._scores.logprobs if each is not None]
        score = Score(logprob=math.fsum(logprobs), tokens=len(logprobs), is_greedy=self._scores.greedy)
        usage = Usage(
            prompt_tokens=sequence.prompt_length + 1,
            cached_tokens=sequence.cached or 0,
            truncated_tokens=self._truncated,
        )
        return Finished(Scored(score=score, token_ids=self._continuation, usage=usage, error=error))
