"""Makes a job of a ticket: fills in defaults, tokenizes, and compiles its grammar."""

import secrets
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any

from ...errors import InvalidRequest, ModelError
from ...models.source import ModelSource
from ...params import SamplingParams, merge
from ...validation import given_options
from ..jobs.generation import Generation, Prepared
from ..jobs.protocol import Job
from ..jobs.scoring import Scoring
from ..tickets import Ticket
from .encoding import Encoded, PromptEncoder
from .reply_rules import ReplyRules
from .tools import read_tools, tool_choice

BULK_MAX_TOKENS = 4096
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


class Preparer:
    def __init__(self, source: ModelSource, encoder: PromptEncoder) -> None:
        self.encoder = encoder
        tokenizer = encoder.tokenizer
        generation = source.files.json("generation_config.json")
        try:
            stated = SamplingParams(**{name: generation[name] for name in _NEUTRAL if generation.get(name) is not None})
            ends = generation.get("eos_token_id")
            ends = source.config.get("eos_token_id", tokenizer.eos) if ends is None else ends
            listed = merge({"stop_token_ids": [ends] if isinstance(ends, int) else ends})
        except InvalidRequest as error:
            raise ModelError(f"generation_config.json of {source.files.name} has {error}.") from error
        self._defaults = _NEUTRAL | given_options(stated)
        self._text_ends = self._in_vocabulary(*listed.stop_token_ids)
        # Some chat models end a turn with a token that their generation config leaves out.
        turn_ends = map(tokenizer.fast.token_to_id, ("<end_of_turn>", *encoder.chats.format.ends))
        self._chat_ends = self._text_ends | self._in_vocabulary(tokenizer.eos, *turn_ends)
        self._replies = ReplyRules(tokenizer, encoder.chats, encoder.vocabulary, self._text_ends)

    def _in_vocabulary(self, *tokens: int | None) -> frozenset[int]:
        return frozenset(token for token in tokens if token is not None and 0 <= token < self.encoder.vocabulary)

    def tokenize(self, prompt: str | list[Any], params: SamplingParams) -> list[int]:
        shown = [tool.shown for tool in read_tools(params)]
        return self.encoder.encode(prompt, params, shown, datetime.now(), must_fit=False).ids

    def prepare(self, ticket: Ticket) -> Job:
        encoder = self.encoder.limited(ticket.max_context)
        given = ticket.params
        tools = read_tools(given)
        encoder.check_ids(list(given.logit_bias or ()), "logit_bias")
        encoder.check_ids(list(given.stop_token_ids), "stop_token_ids")
        callable_tools, must_call = tool_choice(given, tools)
        encode = partial(
            encoder.encode,
            ticket.prompt,
            tools=[tool.shown for tool in tools],
            now=ticket.now or datetime.now(),
            must_fit=True,
        )
        if ticket.continuation is not None:
            return _scoring(ticket, ticket.continuation, encoder, encode)
        encoded = encode(given)
        params = ticket.params = self._resolve(given, bulk=ticket.index is not None)

        limit = encoder.max_context
        if params.max_tokens is not None:
            limit = min(limit, len(encoded.ids) + params.max_tokens)
        prepared = Prepared(encoded.ids, limit, self._end_tokens(params, bool(encoded.chat)), encoded.truncated)
        if encoded.chat:
            prepared.continues_text = params.continue_final_message
            seeded = given.model_copy(update={"seed": params.seed})
            self._replies.for_chat(prepared, seeded, encoded.chat, callable_tools, must_call)
        else:
            self._replies.for_text(prepared, given)
        return Generation(ticket, prepared, encoder.tokenizer)

    def _end_tokens(self, params: SamplingParams, is_chat: bool) -> frozenset[int]:
        if params.ignore_eos:
            return frozenset(params.stop_token_ids)
        return (self._chat_ends if is_chat else self._text_ends).union(params.stop_token_ids)

    def _resolve(self, params: SamplingParams, bulk: bool) -> SamplingParams:
        defaults: dict[str, Any] = {**self._defaults, "seed": secrets.randbits(53)}
        if bulk:
            defaults["max_tokens"] = max(BULK_MAX_TOKENS, params.min_tokens)
        return params.model_copy(
            update={name: value for name, value in defaults.items() if getattr(params, name) is None}
        )


def _scoring(
    ticket: Ticket, continuation: str | list[Any], encoder: PromptEncoder, encode: Callable[[SamplingParams], Encoded]
) -> Scoring:
    params = ticket.params
    encoded = encode(params)
    ending = encoder.continuation(ticket.prompt, encoded, continuation)
    if params.truncate and (encoded.truncated or len(encoded.ids) + len(ending) > encoder.max_context):
        # Alike for all but very long continuations, so that their scores can be compared.
        encoded = encode(params.model_copy(update={"max_tokens": max(len(ending), encoder.max_context // 4)}))
        ending = encoder.continuation(ticket.prompt, encoded, continuation)
    encoder.check_fits(len(encoded.ids) + len(ending), params)
    return Scoring(ticket, encoded.ids + ending, len(encoded.ids), encoded.truncated)
