"""One request in the engine: it turns sampled rows into tokens, text and finally a completion."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...errors import RequestFailed, describe
from ...kernels.step import NOT_FINITE, NOTHING_ALLOWED, Draws, Sampled
from ...models.tokenizers.tokenizer import Tokenizer
from ...params import MAX_TOP_LOGPROBS
from ...results import Completion, FinishReason, Timings, Token, Usage
from ..scheduling.sequence import Sequence, Share
from ..tickets import Ticket
from .reply import ReplyParser
from .sampler import UNUSED_DRAW, Constraint, Sampler, scoring_draw
from .text import Detokenizer, Markers


@dataclass
class Prepared:
    """A valid request, ready to run."""

    prompt: list[int]
    limit: int
    end_tokens: frozenset[int]
    truncated: int = 0
    continues_text: bool = True
    constraint: Constraint | None = None
    parse: Callable[[str], Any] | None = None
    reply: ReplyParser | None = None
    marker_tokens: dict[int, str] = field(default_factory=dict)  # special tokens that `reply` must see


class Job(Sequence):
    def __init__(self, ticket: Ticket, prepared: Prepared, tokenizer: Tokenizer) -> None:
        params = ticket.params
        self._score_from = 1 if params.prompt_logprobs else ticket.score_from
        super().__init__(prepared.prompt, prepared.limit, params.cache_salt, self._score_from)
        self.ticket, self.params, self._prepared = ticket, params, prepared
        self.sampler = Sampler(params, prepared.prompt, prepared.end_tokens, prepared.constraint)
        self.started: float | None = None
        self.first_token: float | None = None
        self.last_token = 0.0
        self.finish_reason: FinishReason | None = None
        self._stop_reason: str | int | None = None
        self._detokenizer = Detokenizer(tokenizer, prepared.continues_text)
        self._stops = Markers(params.stop) if params.stop else None
        self._wants_logprobs = params.logprobs or params.top_logprobs > 0
        self._output: list[Token] = []
        self._prompt_logprobs: list[float | None] = [None] * (self._score_from or 0)

    def add_draws(self, draws: Draws, share: Share) -> None:
        end = share.span.start + len(share.span.tokens)
        for position in range(end - share.span.logit_rows + 1, end + 1):  # of the token that a row predicts
            if len(self.tokens) <= position < self.limit:
                self.sampler.add_draw(draws, position)
            elif self._scores(position):
                draws.rows += scoring_draw(self.tokens[position])
            else:
                draws.rows += UNUSED_DRAW

    def _scores(self, position: int) -> bool:
        return self._score_from is not None and len(self._prompt_logprobs) <= position < self.prompt_length

    def take(self, share: Share, sampled: Sampled) -> list[int]:
        """Reads its rows of a step, and returns its new tokens. They end at a stop or after a wrong draft."""
        span, new = share.span, list[int]()
        first = span.start + len(span.tokens) - span.logit_rows + 1
        for offset in range(span.logit_rows):
            row, position = share.row + offset, first + offset
            token = sampled.tokens[row]
            if token == NOT_FINITE:
                raise RequestFailed(
                    f"The model's logits at position {position:,} are NaN or infinite. If it runs in float16, try "
                    'dtype="bfloat16" or "float32"; otherwise check its weights.'
                )
            if position < len(self.tokens):
                if self._scores(position):
                    self._prompt_logprobs.append(sampled.logprobs[row])
                    self.ticket.greedy &= token == self.tokens[position]
                continue
            if position >= self.limit:
                self._reach_limit()
                break
            if token == NOTHING_ALLOWED:
                raise RequestFailed("No token is allowed: the grammar, logit_bias and min_tokens together forbid all.")
            new.append(token)
            self._emit(token, sampled, row, position + 1 == self.limit)
            if self.finish_reason or len(new) > len(share.drafts) or token != share.drafts[len(new) - 1]:
                break
        return new

    def _reach_limit(self) -> None:
        by_request = self.limit - self.prompt_length == self.params.max_tokens
        self.finish_reason, self._stop_reason = "length", "max_tokens" if by_request else "max_context"

    def _emit(self, token_id: int, sampled: Sampled, row: int, at_limit: bool) -> None:
        token, prepared = Token(id=token_id), self._prepared
        if self._wants_logprobs:
            token.logprob = sampled.logprobs[row]
            if self.params.top_logprobs:
                top = slice(row * MAX_TOP_LOGPROBS, row * MAX_TOP_LOGPROBS + self.params.top_logprobs)
                token.top_logprobs = dict(zip(sampled.top_tokens[top], sampled.top_logprobs[top]))
        self._output.append(token)

        text = ""
        if token_id in prepared.end_tokens:
            self.finish_reason, self._stop_reason = "stop", token_id
        else:
            text = self._detokenizer.push(token_id) + prepared.marker_tokens.get(token_id, "")
            if self.sampler.observe(token_id):
                self.finish_reason, self._stop_reason = "stop", "grammar"
            elif at_limit:
                self._reach_limit()
        if self.finish_reason:
            text += self._detokenizer.flush()
        if self._stops and len(self._output) >= self.params.min_tokens:
            text, stop, _ = self._stops.scan(text)
            if stop:
                self.finish_reason, self._stop_reason = "stop", stop
            elif self.finish_reason:
                text += self._stops.held

        if prepared.reply:
            prepared.reply.feed(text, token, self.finish_reason is not None)
            if self.finish_reason == "stop" and any(each.tool_calls for each in self._output):
                self.finish_reason = "tool_calls"
        else:
            token.text = text
        token.finish_reason = self.finish_reason

    def latest(self, count: int) -> list[Token]:
        return self._output[-count:]

    def complete(self, error: Exception | None = None) -> Completion:
        """The outcome. After an error, it has what was made before."""
        output, params, created, now = self._output, self.params, self.ticket.created, time.monotonic()
        completion = self.ticket.outcome(
            text="".join([token.text for token in output]),
            token_ids=[token.id for token in output],
            finish_reason="error" if error else self.finish_reason,
            stop_reason=None if error else self._stop_reason,
            prompt_token_ids=self._prepared.prompt,
            usage=Usage(
                prompt_tokens=self.prompt_length,
                completion_tokens=len(output),
                cached_tokens=self.cached or 0,
                truncated_tokens=self._prepared.truncated,
            ),
            logprobs=[token.logprob for token in output] if self._wants_logprobs else None,
            top_logprobs=[token.top_logprobs for token in output] if params.top_logprobs else None,
            prompt_logprobs=self._prompt_logprobs or None,
            timings=Timings(
                queued=(self.started or now) - created,
                first_token=self.first_token and self.first_token - created,
                total=now - created,
            ),
            preemptions=self.preemptions,
            error=error,
        )
        if self._prepared.reply:
            completion.reasoning = "".join([token.reasoning for token in output]) or None
            completion.tool_calls = [call for token in output for call in token.tool_calls]
        if self._prepared.parse and completion.finish_reason == "length":
            completion.parse_error = f"The output was cut off by {self._stop_reason} after {len(output):,} tokens."
        elif self._prepared.parse and completion.finish_reason == "stop":
            try:
                completion.parsed = self._prepared.parse(completion.text)
            except Exception as problem:  # the user's own validators run here
                completion.parse_error = describe(problem)
        return completion
