"""Turns a prompt into the token ids that the engine runs."""

import bisect
import copy
import operator
from datetime import datetime
from typing import Any, NamedTuple

from ...errors import ContextTooLong, InvalidRequest
from ...models.tokenizers.chat import ChatTemplate
from ...models.tokenizers.tokenizer import Tokenizer
from ...params import SamplingParams
from ..jobs.reply import opens_reasoning
from .intake import check_length, map_strings
from .messages import normalize, spell_out_tools, turn_starts

_SEAM_TOKENS = 256  # how many more tokens the start of a text may have than the same part of the whole


class Encoded(NamedTuple):
    ids: list[int]
    truncated: int = 0
    is_chat: bool = False
    in_reasoning: bool = False


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, max_context: int) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.max_context = max_context
        self._template = ChatTemplate(tokenizer)

    def limited(self, max_context: int | None) -> "PromptEncoder":
        if max_context is None:
            return self
        encoder = copy.copy(self)
        encoder.max_context = max_context
        return encoder

    def encode(
        self,
        prompt: str | list[Any],
        params: SamplingParams,
        tools: list[dict[str, Any]],
        now: datetime,
        must_fit: bool,
    ) -> Encoded:
        # Without truncation, there is no need to tokenize further than it takes to refuse.
        give_up = must_fit and not params.truncate
        if isinstance(prompt, list) and isinstance(prompt[0], dict):
            encoded = self._chat(prompt, params, tools, now, give_up)
        elif tools or params.continue_final_message:
            raise InvalidRequest("tools and continue_final_message need a list of messages as the prompt.")
        else:
            ids = self._frame(self._tokens(prompt, give_up)) if isinstance(prompt, str) else self.check_ids(prompt)
            kept = len(self.tokenizer.opening) if isinstance(prompt, str) else 0
            dropped = max(0, len(ids) - max(self._target(params, len(ids)), kept + 1))
            encoded = Encoded(ids[:kept] + ids[kept + dropped :], dropped)
        if not encoded.ids:
            raise InvalidRequest("The prompt is empty, and this model has no token to begin a text with.")
        if must_fit:
            self.check_fits(len(encoded.ids), params)
            self.check_ids([max(encoded.ids)])
        return encoded

    def check_ids(self, ids: list[Any], what: str = "The prompt") -> list[int]:
        try:
            if bool in set(map(type, ids)):
                raise TypeError("a bool is no token")
            ids = list(map(operator.index, ids))
        except TypeError as error:
            raise InvalidRequest(f"{what} must hold only whole token ids ({error}).") from None
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocabulary:
                raise InvalidRequest(f"{what} has the token id {token}, outside the vocabulary of {self.vocabulary:,}.")
        return ids

    def check_fits(self, length: int, params: SamplingParams) -> None:
        least_output = 0 if params.max_tokens == 0 else 1
        if length + least_output > self.max_context:
            raise self._too_long(f"{length:,}")

    def _too_long(self, length: str) -> ContextTooLong:
        return ContextTooLong(
            f"The prompt has {length} tokens, and max_context is {self.max_context:,} for prompt and output together. "
            "Shorten it, pass truncate=True, or give the engine more memory if the model takes a longer context."
        )

    def _target(self, params: SamplingParams, length: int) -> int:
        """The length to truncate to. It leaves room for max_tokens, or else for a quarter of the context."""
        if params.truncate and params.max_tokens is not None and params.max_tokens < self.max_context:
            return self.max_context - params.max_tokens
        if params.truncate and length >= self.max_context:
            return self.max_context - max(1, self.max_context // 4)
        return length

    def _tokens(self, text: str, give_up: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(f"The prompt has a lone surrogate at character {error.start:,}.") from None
        size = 8 * (self.max_context + _SEAM_TOKENS)
        while give_up and 2 * size < len(text):
            if len(self.tokenizer.encode_shielded(text[:size])) > self.max_context + _SEAM_TOKENS:
                raise self._too_long(f"{len(text):,} characters, far more than {self.max_context:,}")
            size *= 4
        return self.tokenizer.encode_shielded(text)

    def _frame(self, ids: list[int]) -> list[int]:
        opening = self.tokenizer.opening
        return (ids if ids[: len(opening)] == opening else opening + ids) + self.tokenizer.closing

    def continuation(self, prompt: str | list[Any], encoded: Encoded, continuation: str | list[Any]) -> list[int]:
        """As it would be tokenized after the prompt, unless that changes the prompt's own tokens."""
        if not isinstance(continuation, str):
            return self.check_ids(continuation, "A continuation")
        if isinstance(prompt, str) and not encoded.truncated:
            joined = self._frame(self._tokens(prompt + continuation, give_up=True))
            if joined[: len(encoded.ids)] == encoded.ids:
                return self.check_ids(joined[len(encoded.ids) :])
        return self.check_ids(self._tokens(continuation, give_up=True))

    def _chat(
        self, prompt: list[Any], params: SamplingParams, tools: list[dict[str, Any]], now: datetime, give_up: bool
    ) -> Encoded:
        source = self._template.source(bool(tools))
        given = [normalize(prompt, source), tools, params.template_kwargs or {}]
        messages, tools, variables = map_strings(given, self.tokenizer.shield)

        def encode(messages: list[dict[str, Any]]) -> Encoded:
            offered = tools
            if "tool_call" not in source and "tools" not in source:
                messages = spell_out_tools(messages, tools)
                offered = None
            text = self._template.render(messages, offered or None, params.continue_final_message, now, variables)
            check_length(len(text))
            return Encoded(self._tokens(text, give_up), 0, True, opens_reasoning(text))

        whole = encode(messages)
        target = self._target(params, len(whole.ids))
        system, starts = turn_starts(messages)
        if len(whole.ids) <= target or not starts:
            return whole

        def fits(start: int) -> bool:
            return len(encode(messages[:system] + messages[start:]).ids) <= target

        kept = encode(messages[:system] + messages[starts[bisect.bisect_left(starts[:-1], True, key=fits)] :])
        return kept._replace(truncated=len(whole.ids) - len(kept.ids))
