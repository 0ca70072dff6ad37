"""Answers one HTTP request. The in-process clients and the ASGI app both hand theirs to this."""

import json
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...engine.prompts.intake import make_ticket
from ...engine.requests.ticket import Ticket
from ...errors import HeadraceError, InvalidRequest
from ...params import Request
from ...results import Token
from ...sizes import MiB
from ..bulk import Samples
from ..session import Session
from ..stream import TokenStream
from . import retrieval
from .completions import Call
from .errors import error_body, refusal
from .response_input import chat_call
from .responses import Event, ResponseWriter

MAX_BODY_BYTES = 32 * MiB
_SMALL_RESPONSE = 2048  # numbers. A larger one is encoded off the caller's loop.
_TOKENS_A_WRITE = 64


@dataclass
class Reply:
    """It has a body, or server-sent `events`. Whoever takes one with events must call `leave`."""

    status: int
    body: bytes = b""
    events: AsyncGenerator[bytes, None] | None = None
    streams: Sequence[TokenStream] = field(default_factory=list)

    @classmethod
    def of(cls, status: int, content: dict[str, Any]) -> "Reply":
        return cls(status, json.dumps(content, default=retrieval.plain_vector).encode())

    @property
    def content_type(self) -> str:
        return "text/event-stream" if self.events else "application/json"

    def leave(self) -> None:
        for stream in self.streams:
            stream.abandon()


def route_of(path: str) -> str:
    """The version may be left out, or be part of where the app is mounted."""
    return path.removeprefix("/v1").removeprefix("/v2").rstrip("/")


async def answer(session: Session, method: str, path: str, body: bytes) -> Reply:
    route = route_of(path)
    try:
        if method == "GET" and (route == "/models" or route.startswith("/models/")):
            return await _models(session, route.removeprefix("/models").removeprefix("/"))
        if method == "POST" and route in _POSTS:
            content = _parse(body)
            if content.get("model") in session.adapter_names:
                content = {"adapter": content["model"], **content}
            return await _POSTS[route](session, content, route)
    except HeadraceError as error:
        return Reply.of(*error_body(error))
    routes = ", ".join(f"POST /v1{each}" for each in _POSTS)
    message = f"There is no {method[:16]} {path[:80]}. The engine serves {routes} and GET /v1/models."
    return Reply.of(404, refusal(message, "invalid_request"))


def _parse(body: bytes) -> dict[str, Any]:
    try:
        content = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The body is not valid JSON ({error}).") from None
    if not isinstance(content, dict):
        raise InvalidRequest("The body must be a JSON object.")
    return content


async def _models(session: Session, wanted: str) -> Reply:
    names = [session.model, *session.adapter_names]
    models = [{"id": name, "object": "model", "created": 0, "owned_by": "headrace"} for name in names]
    if not wanted:
        return Reply.of(200, {"object": "list", "data": models})
    for model in models:
        if str(model["id"]).strip("/") == wanted.strip("/"):
            return Reply.of(200, model)
    return Reply.of(404, refusal(f"There is no model {wanted[:80]!r} here.", "model_not_found"))


async def _encoded(session: Session, content: Callable[[], dict[str, Any]], size: int) -> Reply:
    if size < _SMALL_RESPONSE:
        return Reply.of(200, content())
    # In pieces, since the C encoder would hold the GIL from start to end.
    encoder = json.JSONEncoder(default=retrieval.plain_vector)
    return Reply(200, await session.aside(lambda: "".join(encoder.iterencode(content())).encode(), size, slow=True))


async def _retrieve(session: Session, body: dict[str, Any], route: str) -> Reply:
    content, size = await (retrieval.rerank if route == "/rerank" else retrieval.embeddings)(session, body)
    return await _encoded(session, lambda: content, size)


async def _tickets(session: Session, call: Call) -> list[Ticket]:
    tickets = []
    for prompt in call.prompts:
        for each in Samples(prompt, call.n, call.params) if call.n > 1 else [Request(prompt, call.params)]:
            tickets.append(make_ticket(each))
            await session.checkpoint()
    return tickets


async def _stream(
    session: Session, tickets: list[Ticket], events: Callable[[list[TokenStream]], AsyncGenerator[bytes, None]]
) -> Reply:
    """Every request is accepted before the first byte, so that a refusal can still have its status."""
    streams: list[TokenStream] = []
    reply = Reply(200, streams=streams)
    try:
        for ticket in tickets:
            streams.append(await TokenStream.submitted(session, ticket))
    except BaseException:
        reply.leave()
        raise
    reply.events = events(streams)
    return reply


async def _completions(session: Session, body: dict[str, Any], route: str) -> Reply:
    call = Call(route, body)
    tokenizer = await session.tokenizer()
    call.answer_as(call.params.adapter or session.model, tokenizer, secrets.token_hex(12), int(time.time()))
    tickets = await _tickets(session, call)
    if call.streams:
        return await _stream(session, tickets, lambda streams: _chunks(call, streams))
    results = await session.complete(*tickets)
    scored = sum(len(each.logprobs or ()) + len(each.prompt_logprobs or ()) + 4 for each in results)
    return await _encoded(session, lambda: call.response(results), 8 * scored * (1 + call.params.top_logprobs))


async def _responses(session: Session, body: dict[str, Any], route: str) -> Reply:
    call = chat_call(body)
    tokenizer = await session.tokenizer()
    writer = ResponseWriter(
        body, call.params.adapter or session.model, tokenizer, secrets.token_hex(12), int(time.time())
    )
    tickets = await _tickets(session, call)
    if call.streams:
        return await _stream(session, tickets, lambda streams: _response_events(writer, streams[0]))
    return Reply.of(200, writer.whole(*await session.complete(*tickets)))


async def _some_tokens(stream: TokenStream) -> list[Token]:
    """The next, and those already behind it. With max_tokens=0 there is no token to carry the reason."""
    tokens = [await anext(stream, Token(id=0, finish_reason="length"))]
    while not tokens[-1].finish_reason and len(tokens) < _TOKENS_A_WRITE and stream.has_token():
        tokens.append(await anext(stream))
    return tokens


def _data(content: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()


async def _chunks(call: Call, streams: list[TokenStream]) -> AsyncGenerator[bytes, None]:
    unfinished = dict(enumerate(streams))
    try:
        while unfinished:
            for index, stream in list(unfinished.items()):
                tokens = await _some_tokens(stream)
                if tokens[-1].finish_reason:
                    del unfinished[index]
                yield b"".join(_data(call.chunk(index, token, token.finish_reason)) for token in tokens)
        if call.streams_usage:
            yield _data(call.usage_chunk([stream.completion for stream in streams if stream.completion]))
        yield b"data: [DONE]\n\n"
    except HeadraceError as error:
        yield _data(error_body(error)[1])


def _named(events: Iterable[Event]) -> bytes:
    return b"".join(f"event: {event['type']}\n".encode() + _data(event) for event in events)


async def _response_events(writer: ResponseWriter, stream: TokenStream) -> AsyncGenerator[bytes, None]:
    yield _named(writer.begin())
    try:
        tokens: list[Token] = []
        while not (tokens and tokens[-1].finish_reason):
            tokens = await _some_tokens(stream)
            if written := _named(event for token in tokens for event in writer.add(token)):
                yield written
        assert stream.completion
        yield _named(writer.end(stream.completion))
    except HeadraceError as error:
        yield _named([writer.fail(error)])


_POSTS: dict[str, Callable[[Session, dict[str, Any], str], Awaitable[Reply]]] = {
    "/chat/completions": _completions,
    "/completions": _completions,
    "/responses": _responses,
    "/embeddings": _retrieve,
    "/rerank": _retrieve,
}
