"""A job that generates: it turns sampled rows into tokens, text and finally a completion."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...errors import RequestFailed, describe
from ...kernels.step import NOTHING_ALLOWED, Draws, Sampled
from ...models.tokenizers.tokenizer import Tokenizer
from ...results import Completion, FinishReason, Token, ToolCallDelta, Usage
from ..scheduling.sequence import Sequence, Share
from ..tickets import Ticket
from .replies.parser import ReplyParser
from .sampler import Sampler
from .scoring import PromptScores, check_finite, likeliest, predicted_positions
from .steering import Steering
from .text import Detokenizer, Markers


@dataclass
class Prepared:
    """A valid request, ready to run."""

    prompt: list[int]
    limit: int
    end_tokens: frozenset[int]
    truncated: int = 0
    continues_text: bool = True
    steering: Steering | None = None
    parse: Callable[[str], Any] | None = None  # it may run the user's validators
    reply: ReplyParser | None = None
    marker_tokens: dict[int, str] = field(default_factory=dict)  # special tokens that `reply` must see
    begun_call: list[ToolCallDelta] = field(default_factory=list)


class Generation:
    def __init__(self, ticket: Ticket, prepared: Prepared, tokenizer: Tokenizer) -> None:
        params = self.params = ticket.params
        score_from = 1 if params.prompt_logprobs else None
        self.ticket = ticket
        self.sequence = Sequence(prepared.prompt, prepared.limit, params.cache_salt, score_from)
        self.sampler = Sampler(params, prepared.prompt, prepared.end_tokens)
        self.finish_reason: FinishReason | None = None
        self._prepared = prepared
        self._stop_reason: str | int | None = None
        self._detokenizer = Detokenizer(tokenizer, prepared.continues_text)
        self._stops = Markers(params.stop) if params.stop else None
        self._wants_logprobs = params.logprobs or params.top_logprobs > 0
        self._output: list[Token] = []
        self._prompt_scores = PromptScores(prepared.prompt, score_from, params.top_logprobs)

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def may_draft(self) -> bool:
        return not self.sampler.depends_on_output and not self._mask_may_change

    @property
    def _mask_may_change(self) -> bool:
        return bool(self._prepared.steering and self._prepared.steering.mask_may_change)

    def add_draws(self, draws: Draws, share: Share) -> None:
        known, limit = len(self.sequence.tokens), self.sequence.limit
        for position in predicted_positions(share):
            if known <= position < limit:
                steering = self._prepared.steering
                self.sampler.add_draw(draws, position, steering.mask() if steering else None)
            else:
                self._prompt_scores.add_draw(draws, position)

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
            if self._mask_may_change:  # the later rows were drawn without it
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
                token.top_logprobs = likeliest(sampled, row, self.params.top_logprobs)
        self._output.append(token)

        if len(self._output) == 1:
            token.tool_call_deltas += prepared.begun_call
        if token_id in prepared.end_tokens:
            self._finish("stop", token_id)
        else:
            self._write(token)
        if at_limit and not self.finish_reason:
            self._reach_limit()
        if self.finish_reason:
            self._split(self._detokenizer.flush(), token, last=True)
        if self._stops and len(self._output) >= self.params.min_tokens:
            self._apply_stops(self._stops, token)
        if self.finish_reason == "stop" and prepared.reply and prepared.reply.calls:
            self.finish_reason = "tool_calls"
        token.finish_reason = self.finish_reason
        if self.ticket.tokens is not None:
            self.ticket.tokens.append(token)

    def _write(self, token: Token) -> None:
        reply, steering = self._prepared.reply, self._prepared.steering
        was_reasoning = bool(reply and reply.reasoning)
        self._split(self._detokenizer.push(token.id) + self._prepared.marker_tokens.get(token.id, ""), token)
        self.sampler.observe(token.id)
        if (steering and steering.advance(token.id, was_reasoning)) or (reply and reply.done):
            self._finish("stop", "grammar")

    def _split(self, text: str, token: Token, last: bool = False) -> None:
        if self._prepared.reply:
            self._prepared.reply.feed(text, token, last)
        else:
            token.text += text

    def _apply_stops(self, stops: Markers, token: Token) -> None:
        """They apply to the content alone."""
        token.text, stop, _ = stops.scan(token.text)
        if stop:
            self._finish("stop", stop)
        elif self.finish_reason:
            token.text += stops.held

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
            prompt_top_logprobs=self._prompt_scores.tops if params.prompt_logprobs and params.top_logprobs else None,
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
            steering = self._prepared.steering
            if steering and not steering.may_end and not isinstance(self._stop_reason, str):
                completion.parse_error = f"The end token {self._stop_reason} came before the output was complete."
            else:
                self.ticket.finish = partial(_parse, self._prepared.parse, completion)
        return completion


def _parse(parse: Callable[[str], Any], completion: Completion) -> None:
    try:
        completion.parsed = parse(completion.text)
    except BaseException as problem:  # even a validator that exits
        completion.parse_error = describe(problem)
