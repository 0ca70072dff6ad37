"""Makes a job of a ticket: fills in defaults, tokenizes, and compiles its grammar."""

import secrets
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ...errors import InvalidRequest, ModelError
from ...models.source import ModelSource
from ...params import SamplingParams, merge
from ...validation import given_options
from ..jobs.generation import Generation, Prepared
from ..jobs.protocol import Job
from ..jobs.reply import CALL_MARKERS, REASONING_MARKERS, ReplyParser
from ..jobs.scoring import Scoring
from ..tickets import Ticket
from .encoding import Encoded, PromptEncoder
from .output_shapes import shape_of
from .tools import tool_choice, tool_schemas

if TYPE_CHECKING:
    from ..jobs.grammar import Grammars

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
        turn_ends = (tokenizer.eos, tokenizer.fast.token_to_id("<end_of_turn>"))
        self._chat_ends = self._text_ends | self._in_vocabulary(*turn_ends)

    def _in_vocabulary(self, *tokens: int | None) -> frozenset[int]:
        return frozenset(token for token in tokens if token is not None and 0 <= token < self.encoder.vocabulary)

    @cached_property
    def _grammars(self) -> "Grammars":
        from ..jobs.grammar import Grammars

        return Grammars(self.encoder.tokenizer, self.encoder.vocabulary, self._text_ends)

    def tokenize(self, prompt: str | list[Any], params: SamplingParams) -> list[int]:
        return self.encoder.encode(prompt, params, tool_schemas(params), datetime.now(), must_fit=False).ids

    def prepare(self, ticket: Ticket) -> Job:
        encoder = self.encoder.limited(ticket.max_context)
        given = ticket.params
        tools = tool_schemas(given)
        encoder.check_ids(list(given.logit_bias or ()), "logit_bias")
        encoder.check_ids(list(given.stop_token_ids), "stop_token_ids")
        functions, must_call = tool_choice(given, tools)
        encoded = encoder.encode(ticket.prompt, given, tools, ticket.now or datetime.now(), must_fit=True)
        ids = encoded.ids
        if ticket.continuation is not None:
            scored = ids + encoder.continuation(ticket.prompt, encoded, ticket.continuation)
            encoder.check_fits(len(scored), given)
            return Scoring(ticket, scored, len(ids), encoded.truncated)
        params = ticket.params = self._resolve(given, bulk=ticket.index is not None)

        limit = (
            encoder.max_context if params.max_tokens is None else min(encoder.max_context, len(ids) + params.max_tokens)
        )
        prepared = Prepared(ids, limit, self._end_tokens(params, encoded.is_chat), encoded.truncated)
        prepared.continues_text = not encoded.is_chat or params.continue_final_message
        grammar, prepared.parse = shape_of(params, functions, must_call)
        if grammar:
            prepared.constraint = self._grammars.start(grammar)
            prepared.continues_text = True
            prepared.end_tokens |= self._in_vocabulary(self._grammars.end_token)
        if encoded.is_chat and (functions or not grammar):
            self._parse_reply(prepared, encoded, frozenset(each["name"] for each in functions), params.seed or 0)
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

    def _parse_reply(self, prepared: Prepared, encoded: Encoded, tools: frozenset[str], seed: int) -> None:
        tokenizer, free = self.encoder.tokenizer, prepared.constraint is None
        prepared.reply = ReplyParser(tools, encoded.in_reasoning and free, free, seed)
        for marker in REASONING_MARKERS + (CALL_MARKERS if tools else ()):
            if (token := tokenizer.fast.token_to_id(marker)) in tokenizer.special:
                prepared.marker_tokens[token] = marker
