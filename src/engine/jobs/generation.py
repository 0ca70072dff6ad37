"""A job that generates: it turns sampled rows into tokens, text and finally a completion."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...errors import RequestFailed, describe
from ...kernels.step import NOTHING_ALLOWED, Draws, Sampled
from ...models.tokenizers.tokenizer import Tokenizer
from ...params import SamplingParams
from ...results import Completion, FinishReason, Token, ToolCallDelta, Usage
from ..requests.ticket import Ticket
from ..scheduling.images import PromptImages
from ..scheduling.sequence import ScheduledSequence
from .constraints import Constraints
from .hidden_states import PromptStates
from .protocol import Finished
from .replies.parser import ReplyParser
from .sampler import Sampler
from .scoring import PromptScores, check_finite, likeliest, predicted_positions
from .stops import Stops
from .text import Detokenizer
from .token_filter import TokenFilter
from .transcript import Reading, Transcript


@dataclass
class Prepared:
    """A valid request, ready to run."""

    params: SamplingParams  # with the model's defaults and a seed filled in
    prompt: list[int]
    limit: int
    end_tokens: frozenset[int]
    truncated: int = 0
    images: PromptImages | None = None
    stops: tuple[str, ...] = ()
    continues_text: bool = True
    constraints: Constraints | None = None
    token_filter: TokenFilter | None = None
    parse: Callable[[str], Any] | None = None  # it may run the user's validators
    begun: str = ""  # the start of the structured output, where the prompt gave it
    reply: ReplyParser | None = None
    marker_tokens: dict[int, str] = field(default_factory=dict)  # special tokens that `reply` must see
    begun_call: list[ToolCallDelta] = field(default_factory=list)


class Generation:
    __slots__ = (
        "_draws_plainly", "_end_tokens", "_follows_text", "_ids", "_is_streamed", "_last_start", "_needs_only_ids",
        "_prepared", "_prompt_scores", "_states", "_stop_reason", "_stop_took_text", "_stops", "_tokenizer",
        "_transcript", "_wants_logprobs", "finish_reason", "finished", "params", "sampler", "sequence", "ticket",
    )  # fmt: skip

    def __init__(self, ticket: Ticket[Completion[Any]], prepared: Prepared, tokenizer: Tokenizer) -> None:
        params = self.params = prepared.params
        score_from = 1 if params.prompt_logprobs else None
        self.ticket, ticket.begun = ticket, prepared.begun
        wants_all_states = params.hidden_states == "all"
        first_row = 1 if wants_all_states else score_from
        self.sequence = ticket.sequence(prepared.prompt, prepared.limit, first_row, prepared.images)
        self._states = PromptStates(len(prepared.prompt), wants_all_states) if params.hidden_states else None
        self.sampler = Sampler(params, prepared.prompt, prepared.end_tokens, prepared.token_filter)
        self.finished = False
        self.finish_reason: FinishReason | None = None
        self._prepared = prepared
        self._stop_reason: str | int | None = None
        self._stop_took_text = False
        self._stops = Stops(prepared.stops) if prepared.stops else None
        self._tokenizer = tokenizer
        self._wants_logprobs = params.logprobs or params.top_logprobs > 0
        detokenizer = Detokenizer(tokenizer, prepared.continues_text, params.skip_special_tokens)
        reading = Reading(detokenizer, prepared.end_tokens, prepared.reply, prepared.marker_tokens, prepared.begun_call)
        self._transcript = Transcript(reading, ticket.tokens)
        # The text matters at every token if it may end the request, or change which tokens are allowed.
        depends_on_text = bool(self._stops or prepared.constraints or (prepared.reply and prepared.reply.tools))
        self._is_streamed = ticket.tokens is not None
        self._follows_text = depends_on_text or self._is_streamed  # otherwise the reply is detokenized at its end
        self._needs_only_ids = not (depends_on_text or self._wants_logprobs or self.sampler.depends_on_output)
        self._draws_plainly = self.sampler.is_plain and not prepared.constraints
        # These are copied here because most of the cost of an ordinary token is that of following references.
        self._ids = self._transcript.ids
        self._end_tokens = prepared.end_tokens
        self._last_start = prepared.limit - 2
        self._prompt_scores = PromptScores(prepared.prompt, score_from, params.top_logprobs)

    @property
    def may_draft(self) -> bool:
        return not self.sampler.depends_on_output and not self._mask_may_change

    @property
    def _mask_may_change(self) -> bool:
        return bool(self._prepared.constraints and self._prepared.constraints.mask_may_change)

    def add_draws(self, draws: Draws, scheduled: ScheduledSequence) -> None:
        if scheduled.decodes and self._draws_plainly:
            draws.rows += self.sampler.plain_draw(scheduled.span.start + 1)
            return
        if scheduled.decodes and self._needs_only_ids:
            return self.sampler.add_draw(draws, scheduled.span.start + 1, None)
        known, limit = len(self.sequence.tokens), self.sequence.limit
        for position in predicted_positions(scheduled):
            if self._states:
                self._states.ask(draws, position)
            if known <= position < limit:
                self._add_draw(draws, position)
            else:
                self._prompt_scores.add_draw(draws, position)

    def _add_draw(self, draws: Draws, position: int) -> None:
        constraints = self._prepared.constraints
        self.sampler.add_draw(draws, position, constraints.mask() if constraints else None)

    def take(self, scheduled: ScheduledSequence, sampled: Sampled) -> list[int]:
        """The new tokens end at a stop, or after the first draft token that was rejected."""
        if scheduled.decodes and self._needs_only_ids:
            token = sampled.tokens[scheduled.row]
            if token >= 0 and scheduled.span.start < self._last_start and token not in self._end_tokens:
                if self._is_streamed:
                    self._transcript.stream_plain(token)
                else:
                    self._ids.append(token)
                return [token]
        known, limit = len(self.sequence.tokens), self.sequence.limit
        new: list[int] = []
        for row, position in enumerate(predicted_positions(scheduled), scheduled.row):
            check_finite(sampled.tokens[row], position)
            if self._states:
                self._states.take(position, sampled, row)
            if position < known:
                self._prompt_scores.take(position, sampled, row)
                continue
            if position >= limit:
                self._reach_limit()
                break
            if (taken := self._take_token(position, sampled, row)) is None:
                break
            new.append(taken)
            if self.finish_reason or len(new) > len(scheduled.drafts) or taken != scheduled.drafts[len(new) - 1]:
                break
            if self._mask_may_change:  # the later rows were sampled without the mask
                break
        return new

    def _take_token(self, position: int, sampled: Sampled, row: int) -> int | None:
        """Returns the token at this position, or None if it is still to be drawn."""
        if (token := sampled.tokens[row]) == NOTHING_ALLOWED:
            raise RequestFailed("No token is allowed: the options that each forbid some together forbid all.")
        self._emit(token, sampled, row, position + 1 == self.sequence.limit)
        return token

    def _finish(self, reason: FinishReason, stop_reason: str | int) -> None:
        self.finished = True
        self.finish_reason = reason
        self._stop_reason = stop_reason

    def _reach_limit(self) -> None:
        by_request = self.sequence.limit - self.sequence.prompt_length == self.params.max_tokens
        self._finish("length", "max_tokens" if by_request else "max_context")

    def _emit(self, token_id: int, sampled: Sampled, row: int, at_limit: bool) -> None:
        transcript = self._transcript
        if self._wants_logprobs:
            transcript.logprobs.append(sampled.logprobs[row])
            if self.params.top_logprobs:
                transcript.tops.append(likeliest(sampled, row, self.params.top_logprobs))
        self.sampler.observe(token_id)
        if token_id in self._end_tokens:
            self._finish("stop", token_id)
        elif at_limit:
            self._reach_limit()
        transcript.ids.append(token_id)
        if self._follows_text:
            self._follow_text()

    def _follow_text(self) -> None:
        transcript, reply, constraints = self._transcript, self._prepared.reply, self._prepared.constraints
        was_reasoning = bool(reply and reply.reasoning)
        token = transcript.begin_token()
        is_text = token.id not in self._end_tokens
        if is_text and ((constraints and constraints.advance(token.id, was_reasoning)) or (reply and reply.done)):
            self._finish("stop", "grammar")
        if not is_text and constraints and token.id in self.params.stop_token_ids:
            self._stop_took_text = token.id not in self._tokenizer.special and constraints.allows(token.id)
        # A call that is cut off goes into the text, but it is not content.
        cuts_call = self.finish_reason == "length" and reply is not None and reply.cut_off(token)
        if self.finish_reason:
            certain = len(token.text)
            transcript.end_text(token)
            if cuts_call:
                token.unfinished_call = token.text[certain:]
        if self._stops:
            self._apply_stops(self._stops, token, len(transcript.ids) >= self.params.min_tokens and not cuts_call)
        if self.finish_reason == "stop" and reply and reply.calls:
            self.finish_reason = "tool_calls"
        token.finish_reason = self.finish_reason
        transcript.add_token(token)

    def _apply_stops(self, stops: Stops, token: Token, may_stop: bool) -> None:
        """Stop strings apply to the content, and not to reasoning or tool calls."""
        reply = self._prepared.reply
        skipped = self._skipped_spelling(token.id) if not reply or reply.in_content else ""
        pending = reply.held_content if reply and (skipped or stops.has_skipped) else ""
        length = len(stops.held) + len(token.text) + len(pending)
        token.text, stop = stops.scan(token.text, pending, skipped, may_stop)
        if stop:
            self._stop_took_text |= len(token.text) < length
            self._finish("stop", token.id if stop == skipped and token.id in self._end_tokens else stop)
        elif self.finish_reason:
            token.text += stops.held

    def _skipped_spelling(self, token: int) -> str:
        """Returns the spelling of a special token that is left out of the text, and "" for any other token."""
        if token not in self._tokenizer.special:
            return ""
        is_skipped = self.params.skip_special_tokens and token not in self._prepared.marker_tokens
        return str(self._tokenizer.fast.id_to_token(token)) if is_skipped or token in self._end_tokens else ""

    def complete(self, error: Exception | None = None) -> Finished:
        transcript = self._transcript
        transcript.write_rest(ended=self.finished)
        params = self.params
        sequence = self.sequence
        task, validate = self.ticket.task, None
        completion: Completion[Any] = Completion(
            params=params,
            index=task.index,
            id=task.id,
            metadata=task.metadata,
            text="".join(transcript.texts),
            token_ids=transcript.ids,
            finish_reason="error" if error or not self.finish_reason else self.finish_reason,
            stop_reason=None if error else self._stop_reason,
            prompt_token_ids=self._prepared.prompt,
            usage=Usage(
                prompt_tokens=sequence.prompt_length,
                completion_tokens=len(transcript.ids),
                cached_tokens=sequence.cached or 0,
                truncated_tokens=self._prepared.truncated,
            ),
            logprobs=transcript.logprobs if self._wants_logprobs else None,
            top_logprobs=transcript.tops if params.top_logprobs else None,
            prompt_logprobs=self._prompt_scores.logprobs or None,
            prompt_top_logprobs=self._prompt_scores.tops if params.prompt_logprobs and params.top_logprobs else None,
            hidden_states=self._states.result() if self._states else None,
            weights_version=self.ticket.weights_version,
            timings=self.ticket.timings(),
            preemptions=sequence.preemptions,
            error=error,
        )
        if self._prepared.reply:
            completion.reasoning = "".join(transcript.reasonings) or None
            completion.tool_calls = transcript.calls
        if self._prepared.parse and completion.finish_reason == "length":
            count = len(transcript.ids)
            completion.parse_error = f"The output was cut off by {self._stop_reason} after {count:,} tokens."
        elif self._prepared.parse and completion.finish_reason == "stop":
            constraints = self._prepared.constraints
            if constraints and not constraints.may_end and not isinstance(self._stop_reason, str):
                completion.parse_error = f"The end token {self._stop_reason} came before the output was complete."
            elif self._stop_took_text and (params.schema is not None or params.choices):
                # What is left may be valid too, as 123 is of 12345, but it is not the value that the model wrote.
                completion.parse_error = f"The output was cut off by the stop {self._stop_reason!r}."
            else:
                validate = partial(_parse, self._prepared.parse, self._prepared.begun, completion)
        return Finished(completion, validate)


def _parse(parse: Callable[[str], Any], begun: str, completion: Completion) -> None:
    try:
        completion.parsed = parse(begun + completion.text)
    except BaseException as problem:  # even a validator that exits
        completion.parse_error = describe(problem)
