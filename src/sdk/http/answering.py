"""This module runs one HTTP request on one engine: a protocol reads its body, and then writes the reply."""

import json
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from ...engine.prompts.intake import generate_task, snapshot_options
from ...engine.requests.tasks import GenerateTask
from ...engine.requests.ticket import Call
from ...errors import HeadraceError, RequestFailed, caused_by, describe
from ...params import SamplingParams
from ...results import Completion, Token
from .. import vectors
from ..bulk import Samples
from ..protocols import tokens as token_bodies
from ..protocols.anthropic import messages_input
from ..protocols.bodies import Json, encode_vector
from ..protocols.generation import Generation, ReplyContext, ReplyWriter
from ..protocols.openai import completions_input, errors, responses_input, retrieval
from ..session import Session
from ..stream import TokenStream
from .exchange import Exchange
from .replies import JsonReply, Reply, StreamReply

logger = logging.getLogger("headrace")

_Result = TypeVar("_Result")
_INLINE_BYTES = 32768  # larger bodies and replies are read and written on a worker thread, to keep the event loop free
_BYTES_PER_NUMBER = 16
_TOKENS_PER_WRITE = 64
_GENERATION_READERS = {
    "/chat/completions": completions_input.read_chat_completion,
    "/completions": completions_input.read_text_completion,
    "/responses": responses_input.read_response,
    "/messages": messages_input.read_message,
}
POSTS = (*_GENERATION_READERS, "/messages/count_tokens", "/embeddings", "/rerank", "/tokenize", "/detokenize")


def error_to_report(error: Exception, exchange: Exchange) -> HeadraceError:
    """An exception that is not one of headrace's errors is our own bug, so it becomes a RequestFailed."""
    if not isinstance(error, HeadraceError):
        if isinstance(error, TimeoutError) and exchange.client_timeout is not None:
            raise error
        error = caused_by(RequestFailed(f"The server failed to answer ({describe(error)})."), error)
    if errors.error_response(error).status == 500:
        logger.error("An HTTP request failed.", exc_info=error)
    exchange.error = type(error).__name__
    return error


async def work_on(session: Session, function: Callable[[], _Result], size: int) -> _Result:
    """`size` is about how many bytes the function reads or writes. A closed engine has no threads to lend."""
    if size <= _INLINE_BYTES or session.state in ("closed", "failed"):
        return function()
    return await session.aside(function, size, slow=True)


class Answering:
    def __init__(self, session: Session, exchange: Exchange) -> None:
        self._session = session
        self._exchange = exchange

    async def post(self, body: Json, size: int) -> Reply:
        """`size` is the body's, in bytes."""

        async def read(reader: Callable[[Json], _Result]) -> _Result:
            return await self._work(partial(reader, body), size)

        match route := self._exchange.route:
            case "/embeddings":
                return await self._embed(*await read(retrieval.read_embeddings))
            case "/rerank":
                return await self._rerank(*await read(retrieval.read_rerank), body_bytes=size)
            case "/tokenize":
                return await self._tokenize(await read(token_bodies.read_tokenize), size)
            case "/detokenize":
                text = await self._session.detokenize(await read(token_bodies.read_detokenize), False)
                return await self._encode(lambda: {"prompt": text}, len(text))
            case "/messages/count_tokens":
                _, (task,) = await read(lambda body: _with_tasks(messages_input.read_message_to_count(body)))
                return JsonReply.of(200, {"input_tokens": len(await self._session.tokenize(task))})
        generation, tasks = await read(lambda body: _with_tasks(_GENERATION_READERS[route](body)))
        return await self._generate(generation, tasks, body_bytes=size)

    async def _tokenize(self, asked: token_bodies.Tokenizing, size: int) -> JsonReply:
        session = self._session
        task, tokenizer = await self._work(partial(generate_task, asked.prompt, asked.params), size), session.tokenizer
        ids = await session.tokenize(task) if asked.prompt else list(tokenizer.opening)
        if asked.is_bare:
            ids = await self._work(partial(tokenizer.encode, asked.prompt), size)

        def reply() -> Json:
            spellings = list(map(tokenizer.fast.id_to_token, ids)) if asked.with_spellings else None
            return {
                "count": len(ids),
                "max_model_len": session.plan.max_context,
                "tokens": ids,
                "token_strs": spellings,
            }

        return await self._encode(reply, _BYTES_PER_NUMBER * len(ids))

    async def _embed(self, fields: retrieval.EmbeddingBody, params: SamplingParams) -> JsonReply:
        rows, tokens = await vectors.embed(self._session, fields.texts, fields.dimensions, fields.prompt_name, params)
        reply = partial(fields.reply, self._exchange.model, rows, tokens)
        self._exchange.prompt_tokens = tokens
        return await self._encode(reply, _BYTES_PER_NUMBER * rows.size)

    async def _rerank(self, fields: retrieval.RerankBody, params: SamplingParams, body_bytes: int) -> JsonReply:
        ranking, tokens = await vectors.rerank(self._session, fields.query, fields.texts, fields.top_n, params)
        reply = partial(fields.reply, self._exchange.model, secrets.token_hex(12), ranking, tokens)
        self._exchange.prompt_tokens = tokens
        return await self._encode(reply, body_bytes + _BYTES_PER_NUMBER * len(ranking))

    async def _generate(self, generation: Generation, tasks: list[GenerateTask], body_bytes: int) -> Reply:
        """A reply may repeat parts of its request, so `body_bytes` counts towards its size."""
        session, params = self._session, generation.params
        tokenizer = (await session.model_info()).tokenizer
        model = self._exchange.model
        writer = generation.make_writer(
            ReplyContext(model=model, tokenizer=tokenizer, id=secrets.token_hex(12), created=int(time.time()))
        )
        if generation.stream:
            # Every request is accepted before the first byte is sent, so that a refusal can still have its status.
            streams = await self._submit(tasks)
            return StreamReply(self._events(writer, streams, body_bytes), close=partial(_abandon, streams))
        tokens: list[list[Token]] = []
        if params.tools:  # only the tokens tell where each call came, and whether one was cut off
            call, streams = Call(holds_weights=len(tasks) > 1), []
            try:
                streams = await self._submit(tasks, call)
                for stream in streams:
                    tokens.append(await stream.read_all())
            finally:
                _abandon(streams)
                session.release_weights(call)
            results = _results(streams)
        else:
            results = await session.complete(*tasks)
        self._exchange.count(results)
        scored = sum(len(each.logprobs or ()) + len(each.prompt_logprobs or ()) + 4 for each in results)
        numbers = 8 * scored * (1 + params.top_logprobs) + sum(len(each.token_ids) for each in results)
        return await self._encode(partial(writer.whole, results, tokens), body_bytes + _BYTES_PER_NUMBER * numbers)

    async def _submit(self, tasks: list[GenerateTask], call: Call | None = None) -> list[TokenStream[Any]]:
        streams: list[TokenStream[Any]] = []
        try:
            for task in tasks:
                streams.append(await TokenStream(self._session, task, call).accepted())
        except BaseException:
            _abandon(streams)
            raise
        return streams

    async def _events(
        self, writer: ReplyWriter, streams: list[TokenStream[Any]], body_bytes: int
    ) -> AsyncGenerator[bytes, None]:
        unfinished = dict(enumerate(streams))
        try:
            if events := await self._work(writer.begin, body_bytes):
                yield events
            while unfinished:
                for choice, stream in list(unfinished.items()):
                    tokens = await _next_tokens(stream)
                    if tokens[-1].finish_reason:
                        del unfinished[choice]
                    if events := writer.add(choice, tokens, None if choice in unfinished else stream.completion):
                        yield events
            results = _results(streams)
            self._exchange.count(results)
            numbers = sum(len(each.token_ids) for each in results)
            yield await self._work(partial(writer.end, results), body_bytes + _BYTES_PER_NUMBER * numbers)
        except Exception as error:
            yield writer.fail(error_to_report(error, self._exchange))

    async def _encode(self, make_body: Callable[[], Json], size: int) -> JsonReply:
        if size <= _INLINE_BYTES:
            return JsonReply.of(200, make_body())

        def encode() -> bytes:
            # `json.dumps` would hold the GIL from start to end, and `iterencode` lets other threads run.
            return "".join(json.JSONEncoder(default=encode_vector).iterencode(make_body())).encode()

        return JsonReply(200, await self._work(encode, size))

    async def _work(self, function: Callable[[], _Result], size: int) -> _Result:
        return await work_on(self._session, function, size)


def _with_tasks(generation: Generation) -> tuple[Generation, list[GenerateTask]]:
    """Makes a task for each choice. They share one copy of each prompt, and one of the options."""
    params = snapshot_options(generation.params)
    choices = [each.params for each in Samples("", generation.n, params)] if generation.n > 1 else [params]
    tasks = map(generate_task, generation.prompts)
    return generation, [replace(task, params=choice) for task in tasks for choice in choices]


def _results(streams: list[TokenStream[Any]]) -> list[Completion[Any]]:
    return [stream.completion for stream in streams if stream.completion]


async def _next_tokens(stream: TokenStream) -> list[Token]:
    """Waits for one token, and adds those that are already buffered."""
    # With max_tokens=0 the stream is empty, so a stand-in token carries the finish reason.
    tokens = [await anext(stream, Token(id=0, finish_reason="length"))]
    while not tokens[-1].finish_reason and len(tokens) < _TOKENS_PER_WRITE and stream.has_token():
        tokens.append(await anext(stream))
    return tokens


def _abandon(streams: list[TokenStream]) -> None:
    for stream in streams:
        stream.abandon()
