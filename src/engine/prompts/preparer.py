"""Turns a task into a job: fills in defaults, tokenizes the prompt, and compiles any output constraint."""

import secrets
from collections.abc import Callable
from datetime import datetime
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ...errors import InvalidRequest, ModelError
from ...params import NEUTRAL_VALUES, SamplingParams, constraints_in, merge
from ...validation import given_options
from ..jobs.bad_words import BadWords, Spellings, forbidden_texts
from ..jobs.generation import Generation, Prepared
from ..jobs.logits_processors import Drawn, ProcessedGeneration
from ..jobs.protocol import Job
from ..jobs.scoring import Scoring
from ..jobs.token_filter import TokenFilter
from ..requests.tasks import GenerateTask, PoolTask, ScoreTask, Task
from ..requests.ticket import Ticket
from .encoding import Encoded, PromptEncoder
from .reply_rules import ReplyRules
from .tools import Tool, read_tools, tool_choice
from .turn_ends import TurnEnd, learn_turn_end

if TYPE_CHECKING:
    from ...models.pooling import Pooling
    from ...models.source import ModelSource
    from .texts import TextPreparer

BULK_MAX_TOKENS = 4096


class ModelTraits(NamedTuple):
    """What preparing a request needs to know of the model."""

    name: str
    generation_config: dict[str, Any]
    eos_token_id: Any = None  # as config.json has it
    generates: bool = True
    is_encoder: bool = False
    pooling: "Pooling | None" = None
    why_no_pooling: str = ""
    why_no_states: str = ""

    @classmethod
    def of(cls, source: "ModelSource") -> "ModelTraits":
        return cls(
            source.files.name, source.files.json("generation_config.json"), source.config.get("eos_token_id"),
            source.generates, source.is_encoder, source.pooling, source.why_no_pooling,
            "" if source.family else source.why_transformers,
        )  # fmt: skip


class Preparer:
    def __init__(self, source: ModelTraits, encoder: PromptEncoder) -> None:
        self.encoder = encoder
        tokenizer = encoder.tokenizer
        generation = source.generation_config
        try:
            stated = SamplingParams(
                **{name: generation[name] for name in NEUTRAL_VALUES if generation.get(name) is not None}
            )
            stated_ends = (generation.get("eos_token_id"), source.eos_token_id, tokenizer.eos)
            ends = next((each for each in stated_ends if each is not None), None)
            listed = merge({"stop_token_ids": [ends] if isinstance(ends, int) else ends})
        except InvalidRequest as error:
            raise ModelError(f"generation_config.json of {source.name} has {error}.") from error
        self._defaults = NEUTRAL_VALUES | given_options(stated)
        self._text_ends = self._in_vocabulary(*listed.stop_token_ids)
        format_ends = map(tokenizer.fast.token_to_id, encoder.chats.format.ends)
        self._chat_ends = self._text_ends | self._in_vocabulary(tokenizer.eos, *format_ends)
        self._bad_words = lru_cache(maxsize=8)(BadWords)
        self._source = source
        self._texts = None
        if source.pooling:
            from .texts import TextPreparer  # it imports torch, which a scripted engine does without

            self._texts = TextPreparer(encoder, source.pooling, source.is_encoder)
        self._generates = source.generates
        if source.generates:
            self._replies = ReplyRules(tokenizer, encoder.chats, encoder.vocabulary, self._text_ends)

    @cached_property
    def _turn_end(self) -> TurnEnd:
        return learn_turn_end(self.encoder)

    @cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self.encoder.tokenizer, self.encoder.vocabulary)

    def texts(self, task: str) -> "TextPreparer":
        """`task` is "embed" or "rerank". This raises unless the model was made for it."""
        if self._texts and self._texts.pooling.task == task:
            return self._texts
        raise self._wrong_call(task)

    def check_generates(self) -> None:
        if not self._generates:
            raise self._wrong_call("generate")

    def _wrong_call(self, call: str) -> InvalidRequest:
        source = self._source
        if source.pooling:
            return InvalidRequest(f"{source.name} can't {call}. Use {source.pooling.task}() with it.")
        example = "sentence-transformers/all-MiniLM-L6-v2" if call == "embed" else "cross-encoder/ms-marco-MiniLM-L6-v2"
        return InvalidRequest(
            f"{source.why_no_pooling} Use generate(), score() or classify() with it, and for {call}() a model that "
            f"was made for that, such as {example}."
        )

    def _in_vocabulary(self, *tokens: int | None) -> frozenset[int]:
        return frozenset(token for token in tokens if token is not None and 0 <= token < self.encoder.vocabulary)

    def tokenize(self, task: GenerateTask) -> list[int]:
        shown = [tool.shown for tool in read_tools(task.params)]
        return self.encoder.encode(task.prompt, task.params, shown, datetime.now(), must_fit=False).ids

    def prepare(self, ticket: Ticket[Any], draw_aside: Callable[[Callable[[], Drawn]], None]) -> Job:
        match task := ticket.task:
            case GenerateTask() if task.params.logits_processors:
                return ProcessedGeneration(ticket, self._prepare_generation(task), self.encoder.tokenizer, draw_aside)
            case GenerateTask():
                return Generation(ticket, self._prepare_generation(task), self.encoder.tokenizer)
            case ScoreTask():
                return self._scoring(ticket, task)
            case PoolTask():
                return self.texts("embed" if task.query is None else "rerank").prepare(ticket, task)
        raise TypeError(f"No job runs a {type(task).__name__}.")

    def _encoding(
        self, task: Task[Any], encoder: PromptEncoder, tools: list[Tool], now: datetime | None
    ) -> Callable[..., Encoded]:
        encoder.check_ids(list(task.params.logit_bias or ()), "logit_bias")
        encoder.check_ids(list(task.params.stop_token_ids), "stop_token_ids")
        shown = [tool.shown for tool in tools]
        return partial(encoder.encode, task.prompt, tools=shown, now=now or datetime.now(), must_fit=True)

    def _scoring(self, ticket: Ticket[Any], task: ScoreTask) -> Scoring:
        self.check_generates()
        encoder, params = self.encoder.limited(task.max_context), task.params
        encode = partial(self._encoding(task, encoder, read_tools(params), task.now), to_answer=self._is_answer(task))
        encoded = encode(params)
        ending = encoder.continuation(task.prompt, encoded, task.continuation)
        if params.truncate and (encoded.truncated or len(encoded.ids) + len(ending) > encoder.max_context):
            # The prompt is cut alike for all but very long continuations, so that their scores can be compared.
            encoded = encode(params.model_copy(update={"max_tokens": max(len(ending), encoder.max_context // 4)}))
            ending = encoder.continuation(task.prompt, encoded, task.continuation)
        encoder.check_fits(len(encoded.ids) + len(ending) - 1, params)
        return Scoring(ticket, encoded.ids + ending, len(encoded.ids), encoded.truncated, encoded.images)

    def _is_answer(self, task: ScoreTask) -> bool:
        """Returns whether a chat's continuation is scored as the answer, and not as whatever the model writes next.

        Token ids are taken as they are, so that a reply's own tokens get the log-probabilities they were sampled with.
        """
        params, text = task.params, task.continuation
        if params.max_reasoning_tokens == 0:
            return True
        return (
            isinstance(text, str)
            and not params.continue_final_message
            and self.encoder.chats.format.is_only_answer(text)
        )

    def _prepare_generation(self, task: GenerateTask) -> Prepared:
        self.check_generates()
        encoder, given = self.encoder.limited(task.max_context), task.params
        tools = read_tools(given)
        callable_tools, must_call = tool_choice(given, tools)
        encoded = self._encoding(task, encoder, tools, task.now)(given)
        params = self._resolve(given, bulk=task.index is not None)

        limit = encoder.max_context
        if params.max_tokens is not None:
            limit = min(limit, len(encoded.ids) + params.max_tokens)
        prepared = Prepared(params, encoded.ids, limit, self._end_tokens(params, bool(encoded.chat)), encoded.truncated)
        self._check_outputs(params, encoded)
        prepared.stops = params.stop
        prepared.images = encoded.images
        if encoded.chat:
            if not (params.ignore_eos or must_call or constraints_in(params)):
                prepared.stops += self._turn_end.stops
            prepared.continues_text = params.continue_final_message
            seeded = given.model_copy(update={"seed": params.seed})
            self._replies.for_chat(prepared, seeded, encoded.chat, callable_tools, must_call)
        else:
            self._replies.for_text(prepared, given)
        prepared.token_filter = self._token_filter(prepared)
        return prepared

    def _check_outputs(self, params: SamplingParams, encoded: Encoded) -> None:
        if params.hidden_states and (reason := self._source.why_no_states):
            raise InvalidRequest(f"hidden_states needs a model that runs on headrace's own kernels. {reason}")
        if params.hidden_states == "all" and encoded.images and encoded.images.both_ways:
            raise InvalidRequest(f'With images, {self._source.name} gives only hidden_states="last".')

    def _end_tokens(self, params: SamplingParams, is_chat: bool) -> frozenset[int]:
        if params.ignore_eos:
            return frozenset(params.stop_token_ids)
        ends = self._chat_ends | self._in_vocabulary(self._turn_end.token) if is_chat else self._text_ends
        return ends.union(params.stop_token_ids)

    def _token_filter(self, prepared: Prepared) -> TokenFilter | None:
        params, encoder = prepared.params, self.encoder
        if params.allowed_token_ids is None and not params.bad_words:
            return None
        allowed = params.allowed_token_ids and encoder.check_ids(list(params.allowed_token_ids), "allowed_token_ids")
        words = None
        if params.bad_words:
            skipped = encoder.tokenizer.special if params.skip_special_tokens else ()
            controls = self._in_vocabulary(*prepared.end_tokens, *self._replies.markers(prepared.reply), *skipped)
            words = self._bad_words(self._spellings, forbidden_texts(params.bad_words), controls)
        return TokenFilter(encoder.vocabulary, allowed, words, prepared.constraints)

    def _resolve(self, params: SamplingParams, bulk: bool) -> SamplingParams:
        defaults: dict[str, Any] = {**self._defaults, "seed": secrets.randbits(53)}
        if bulk:
            defaults["max_tokens"] = max(BULK_MAX_TOKENS, params.min_tokens)
        return params.model_copy(
            update={name: value for name, value in defaults.items() if getattr(params, name) is None}
        )
