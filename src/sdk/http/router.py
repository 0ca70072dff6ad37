"""The router reads a request's body with a protocol, runs it on the engine, and has the protocol write the reply."""

import json
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from functools import partial

from ...engine.prompts.intake import generate_task
from ...errors import HeadraceError, RequestFailed, caused_by, describe
from ...params import Request
from ...results import Token
from .. import vectors
from ..bulk import Samples
from ..protocols.bodies import Json, encode_vector, parse_json
from ..protocols.generation import Generation, ReplyContext, ReplyWriter
from ..protocols.openai import completions_input, errors, models, responses_input, retrieval
from ..session import Session
from ..stream import TokenStream

logger = logging.getLogger("headrace")

_LARGE_REPLY = 2048  # numbers. A reply with this many is encoded on a worker thread, to keep the event loop free.
_TOKENS_PER_WRITE = 64
_GENERATION_READERS = {
    "/chat/completions": completions_input.read_chat_completion,
    "/completions": completions_input.read_text_completion,
    "/responses": responses_input.read_response,
}
_POSTS = (*_GENERATION_READERS, "/embeddings", "/rerank")


@dataclass(frozen=True)
class JsonReply:
    status: int
    body: bytes

    @classmethod
    def of(cls, status: int, content: Json) -> "JsonReply":
        return cls(status, json.dumps(content, default=encode_vector).encode())

    @classmethod
    def refusal(cls, status: int, message: str, code: str) -> "JsonReply":
        return cls.of(status, errors.error_body(message, code))


@dataclass(frozen=True)
class StreamReply:
    """A stream has status 200, and no piece of `events` is empty. The caller must `close` it to free its requests."""

    events: AsyncGenerator[bytes, None]
    close: Callable[[], None]


Reply = JsonReply | StreamReply


def route_of(path: str) -> str:
    """The API's version may be left out, or be part of the path at which the app is mounted."""
    return path.removeprefix("/v1").removeprefix("/v2").rstrip("/")


class Router:
    """The router turns every exception into a reply, except the TimeoutError of a wait beyond `client_timeout`."""

    def __init__(self, session: Session, *, blocking: bool, client_timeout: float | None = None) -> None:
        self._session = session.view(blocking, client_timeout)
        self._client_timeout = client_timeout

    async def answer(self, method: str, path: str, raw: bytes) -> Reply:
        route = route_of(path)
        try:
            if method == "GET" and (route == "/models" or route.startswith("/models/")):
                return self._models(route.removeprefix("/models").removeprefix("/"))
            if method == "POST" and route in _POSTS:
                return await self._post(route, parse_json(raw))
        except Exception as error:
            return JsonReply.of(*errors.error_response(self._error_to_report(error)))
        routes = ", ".join(f"POST /v1{each}" for each in _POSTS)
        message = f"There is no {method[:16]} {path[:80]}. The engine serves {routes} and GET /v1/models."
        return JsonReply.refusal(404, message, "invalid_request")

    def _error_to_report(self, error: Exception) -> HeadraceError:
        """An exception that is not one of headrace's errors is our own bug, so it becomes a RequestFailed."""
        if not isinstance(error, HeadraceError):
            if isinstance(error, TimeoutError) and self._client_timeout is not None:
                raise error
            error = caused_by(RequestFailed(f"The server failed to answer ({describe(error)})."), error)
        if errors.error_response(error).status == 500:
            logger.error("An HTTP request failed.", exc_info=error)
        return error

    def _models(self, wanted: str) -> JsonReply:
        names = [self._session.model, *self._session.adapter_names]
        if not wanted:
            return JsonReply.of(200, models.model_list_body(names))
        for name in names:
            if name.strip("/") == wanted.strip("/"):
                return JsonReply.of(200, models.model_body(name))
        return JsonReply.refusal(404, f"There is no model {wanted[:80]!r} here.", "model_not_found")

    async def _post(self, route: str, body: Json) -> Reply:
        if body.get("model") in self._session.adapter_names:
            body = {"adapter": body["model"], **body}
        if route == "/embeddings":
            return await self._embed(body)
        if route == "/rerank":
            return await self._rerank(body)
        return await self._generate(_GENERATION_READERS[route](body))

    async def _embed(self, body: Json) -> JsonReply:
        fields, params = retrieval.read_embeddings(body)
        rows, tokens = await vectors.embed(self._session, fields.texts, fields.dimensions, fields.prompt_name, params)
        return await self._encode(partial(fields.reply, self._session.model, rows, tokens), numbers=rows.size)

    async def _rerank(self, body: Json) -> JsonReply:
        fields, params = retrieval.read_rerank(body)
        ranking, tokens = await vectors.rerank(self._session, fields.query, fields.texts, fields.top_n, params)
        reply = partial(fields.reply, self._session.model, secrets.token_hex(12), ranking, tokens)
        return await self._encode(reply, numbers=tokens)

    async def _generate(self, generation: Generation) -> Reply:
        session, params = self._session, generation.params
        tokenizer = (await session.model_info()).tokenizer
        model = params.adapter or session.model
        writer = generation.make_writer(
            ReplyContext(model=model, tokenizer=tokenizer, id=secrets.token_hex(12), created=int(time.time()))
        )
        tasks = []
        for prompt in generation.prompts:
            for request in Samples(prompt, generation.n, params) if generation.n > 1 else [Request(prompt, params)]:
                tasks.append(generate_task(request))
                await session.checkpoint()
        if not generation.stream:
            results = await session.complete(*tasks)
            scored = sum(len(each.logprobs or ()) + len(each.prompt_logprobs or ()) + 4 for each in results)
            return await self._encode(partial(writer.whole, results), numbers=8 * scored * (1 + params.top_logprobs))
        # The engine accepts every request before the first byte is sent, so that a refusal can still have its status.
        streams: list[TokenStream] = []
        try:
            for task in tasks:
                streams.append(await TokenStream(session, task).accepted())
        except BaseException:
            _abandon(streams)
            raise
        return StreamReply(self._events(writer, streams), close=partial(_abandon, streams))

    async def _events(self, writer: ReplyWriter, streams: list[TokenStream]) -> AsyncGenerator[bytes, None]:
        unfinished = dict(enumerate(streams))
        try:
            if events := writer.begin():
                yield events
            while unfinished:
                for choice, stream in list(unfinished.items()):
                    tokens = await _next_tokens(stream)
                    if tokens[-1].finish_reason:
                        del unfinished[choice]
                    if events := writer.add(choice, tokens):
                        yield events
            yield writer.end([stream.completion for stream in streams if stream.completion])
        except Exception as error:
            yield writer.fail(self._error_to_report(error))

    async def _encode(self, make_body: Callable[[], Json], numbers: int) -> JsonReply:
        if numbers < _LARGE_REPLY:
            return JsonReply.of(200, make_body())

        def encode() -> bytes:
            # `json.dumps` would hold the GIL from start to end, and `iterencode` lets other threads run.
            return "".join(json.JSONEncoder(default=encode_vector).iterencode(make_body())).encode()

        return JsonReply(200, await self._session.aside(encode, numbers, slow=True))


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
