"""OpenAI's HTTP API as an ASGI app. It adds what a socket calls for: a key, a size limit, and noticing who has left."""

import hashlib
import hmac
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

import anyio
import prometheus_client
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ...errors import InvalidConfig
from ...sizes import format_size
from ..http.api import MAX_BODY_BYTES, Reply, answer, route_of
from ..http.errors import refusal
from ..session import Session
from .prometheus import EngineCollector


def make_app(session: Session, api_key: str | None) -> Starlette:
    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        """A server that runs the app by itself also runs its engine, unless somebody has started that."""
        is_ours = session.state == "new" and not session.blocking
        if is_ours:
            await session.start()
        try:
            yield
        finally:
            if is_ours:
                await session.close()

    return Starlette(routes=[Route("/{path:path}", _Door(session, api_key))], lifespan=lifespan)


def _digest(key: bytes) -> bytes:
    """Digests are compared, so that not even the key's length shows in the time taken."""
    return hashlib.sha256(key).digest()


class _Door:
    def __init__(self, session: Session, api_key: str | None) -> None:
        if api_key is not None and (not isinstance(api_key, str) or not api_key.strip()):
            raise InvalidConfig("api_key must be a string that is not empty. Leave it out to serve without a key.")
        self._session = session.view(blocking=False)
        self._key = None if api_key is None else _digest(api_key.strip().encode())
        self._metrics = prometheus_client.CollectorRegistry()
        self._metrics.register(EngineCollector(session))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        path = "/" + request.path_params["path"]
        try:
            response = self._own_answer(request, route_of(path))
            body = b"" if response else await _read(request)
        except ClientDisconnect:
            return
        if body is None:
            message = f"The body is larger than the limit of {format_size(MAX_BODY_BYTES)}."
            return await _response(Reply.of(413, refusal(message, "request_too_large")))(scope, receive, send)
        if response:
            return await response(scope, receive, send)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_cancel_on_disconnect, receive, tasks.cancel_scope)
            reply = await answer(self._session, request.method, path, body)
            await (_send_events(reply, send) if reply.events else _response(reply)(scope, receive, send))
            tasks.cancel_scope.cancel()

    def _own_answer(self, request: Request, route: str) -> Response | None:
        if route == "/health" and request.method in ("GET", "HEAD"):
            state = self._session.state
            return _response(Reply.of(200 if state == "running" else 503, {"status": state}))
        if not self._has_key(request):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            return _response(Reply.of(401, refusal(message, "invalid_api_key")), {"www-authenticate": "Bearer"})
        if route == "/metrics" and request.method == "GET":
            metrics = prometheus_client.generate_latest(self._metrics)
            return Response(metrics, media_type=prometheus_client.CONTENT_TYPE_LATEST)
        return None

    def _has_key(self, request: Request) -> bool:
        if self._key is None:
            return True
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        return hmac.compare_digest(_digest(given.strip().encode("latin-1")), self._key) and scheme.lower() == "bearer"


def _response(reply: Reply, headers: dict[str, str] | None = None) -> Response:
    return Response(reply.body, reply.status, headers, reply.content_type)


async def _read(request: Request) -> bytes | None:
    """None if it is too large."""
    stated = request.headers.get("content-length", "")
    if stated.isdecimal() and float(stated) > MAX_BODY_BYTES:
        return None
    body = bytearray()
    async with aclosing(request.stream()) as pieces:
        async for piece in pieces:
            body += piece
            if len(body) > MAX_BODY_BYTES:
                return None
    return bytes(body)


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


async def _send_events(reply: Reply, send: Send) -> None:
    assert reply.events
    headers = [(b"content-type", reply.content_type.encode()), (b"cache-control", b"no-cache")]
    try:
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        async with aclosing(reply.events) as events:
            async for event in events:
                await send({"type": "http.response.body", "body": event, "more_body": True})
        await send({"type": "http.response.body"})
    except OSError:  # how some servers say that the client has left
        pass
    finally:
        reply.leave()
