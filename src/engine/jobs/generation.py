"""A job that generates: it turns sampled rows into tokens, text and finally a completion."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...errors import RequestFailed, describe
from ...kernels.step import NOTHING_ALLOWED, Draws, Sampled
from ...models.tokenizers.tokenizer import Tokenizer
from ...params import MAX_TOP_LOGPROBS
from ...results import Completion, FinishReason, Token, Usage
from ..scheduling.sequence import Sequence, Share
from ..tickets import Ticket
from .reply import ReplyParser
from .sampler import Constraint, Sampler
from .scoring import PromptScores, check_finite, predicted_positions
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


class Generation:
    def __init__(self, ticket: Ticket, prepared: Prepared, tokenizer: Tokenizer) -> None:
        params = self.params = ticket.params
        score_from = 1 if params.prompt_logprobs else None
        self.ticket = ticket
        self.sequence = Sequence(prepared.prompt, prepared.limit, params.cache_salt, score_from)
        self.sampler = Sampler(params, prepared.prompt, prepared.end_tokens, prepared.constraint)
        self.finish_reason: FinishReason | None = None
        self._prepared = prepared
        self._stop_reason: str | int | None = None
        self._detokenizer = Detokenizer(tokenizer, prepared.continues_text)
        self._stops = Markers(params.stop) if params.stop else None
        self._wants_logprobs = params.logprobs or params.top_logprobs > 0
        self._output: list[Token] = []
        self._prompt_scores = PromptScores(prepared.prompt, score_from)

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def may_draft(self) -> bool:
        return not self.sampler.depends_on_output

    def add_draws(self, draws: Draws, share: Share) -> None:
        known, limit = len(self.sequence.tokens), self.sequence.limit
        for position in predicted_positions(share):
            if known <= position < limit:
                self.sampler.add_draw(draws, position)
            else:
                draws.rows += self._prompt_scores.draw(position)

    def take(self, share: Share, sampled: Sampled) -> list[int]:
        """The new tokens end at a stop, or after a wrong draft."""
        known, limit = len(self.sequence.tokens), self.sequence.limit
        new: list[int] = []
        for row, position in enumerate(predicted_positions(share), share.row):
            token = sampled.tokens[row]
            check_finite(token, position)
            if position < known:
                self._prompt_scores.take(position, sampled, row)
                continue
            if position >= limit:
                self._reach_limit()
                break
            if token == NOTHING_ALLOWED:
                raise RequestFailed("No token is allowed: the grammar, logit_bias and min_tokens together forbid all.")
            new.append(token)
            self._emit(token, sampled, row, position + 1 == limit)
            if self.finish_reason or len(new) > len(share.drafts) or token != share.drafts[len(new) - 1]:
                break
        return new

    def _finish(self, reason: FinishReason, stop_reason: str | int) -> None:
        self.finish_reason = reason
        self._stop_reason = stop_reason

    def _reach_limit(self) -> None:
        by_request = self.sequence.limit - self.sequence.prompt_length == self.params.max_tokens
        self._finish("length", "max_tokens" if by_request else "max_context")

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
            self._finish("stop", token_id)
        else:
            text = self._detokenizer.push(token_id) + prepared.marker_tokens.get(token_id, "")
            if self.sampler.observe(token_id):
                self._finish("stop", "grammar")
            elif at_limit:
                self._reach_limit()
        if self.finish_reason:
            text += self._detokenizer.flush()
        if self._stops and len(self._output) >= self.params.min_tokens:
            text, stop, _ = self._stops.scan(text)
            if stop:
                self._finish("stop", stop)
            elif self.finish_reason:
                text += self._stops.held

        if prepared.reply:
            prepared.reply.feed(text, token, self.finish_reason is not None)
            if self.finish_reason == "stop" and any(each.tool_calls for each in self._output):
                self.finish_reason = "tool_calls"
        else:
            token.text = text
        token.finish_reason = self.finish_reason
        if self.ticket.tokens is not None:
            self.ticket.tokens.append(token)

    def complete(self, error: Exception | None = None) -> Completion:
        output = self._output
        params = self.params
        sequence = self.sequence
        completion = self.ticket.outcome(
            text="".join([token.text for token in output]),
            token_ids=[token.id for token in output],
            finish_reason="error" if error else self.finish_reason,
            stop_reason=None if error else self._stop_reason,
            prompt_token_ids=self._prepared.prompt,
            usage=Usage(
                prompt_tokens=sequence.prompt_length,
                completion_tokens=len(output),
                cached_tokens=sequence.cached or 0,
                truncated_tokens=self._prepared.truncated,
            ),
            logprobs=[token.logprob for token in output] if self._wants_logprobs else None,
            top_logprobs=[token.top_logprobs for token in output] if params.top_logprobs else None,
            prompt_logprobs=self._prompt_scores.logprobs or None,
            timings=self.ticket.timings(),
            preemptions=sequence.preemptions,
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
