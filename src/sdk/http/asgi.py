"""The ASGI app adds what a socket calls for: an API key, a limit on bodies, and cancellation on disconnect."""

import hashlib
import hmac
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

import anyio
import prometheus_client
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ...errors import InvalidConfig
from ...sizes import MiB, format_size
from ..session import Session
from .router import JsonReply, Router, StreamReply, route_of

MAX_BODY_BYTES = 32 * MiB


def make_app(session: Session, api_key: str | None, collector: Collector) -> Starlette:
    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        """An app that is not mounted in another starts and closes its engine, unless that has been started."""
        owns_engine = session.state == "new" and not session.blocking
        if owns_engine:
            await session.start()
        try:
            yield
        finally:
            if owns_engine:
                await session.close()

    return Starlette(routes=[Route("/{path:path}", _Endpoint(session, api_key, collector))], lifespan=lifespan)


def _digest(key: bytes) -> bytes:
    """Keys are compared by digest, so that the time taken reveals nothing, not even the key's length."""
    return hashlib.sha256(key).digest()


class _Endpoint:
    def __init__(self, session: Session, api_key: str | None, collector: Collector) -> None:
        if api_key is not None and (not isinstance(api_key, str) or not api_key.strip()):
            raise InvalidConfig("api_key must be a string that is not empty. Leave it out to serve without a key.")
        self._session = session
        self._router = Router(session, blocking=False)
        self._key = None if api_key is None else _digest(api_key.strip().encode())
        self._metrics = prometheus_client.CollectorRegistry()
        self._metrics.register(collector)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        path = "/" + request.path_params["path"]
        if response := self._answer_from_headers(request, route_of(path)):
            return await response(scope, receive, send)
        try:
            body = await _read_body(request)
        except ClientDisconnect:
            return
        if body is None:
            message = f"The body is larger than the limit of {format_size(MAX_BODY_BYTES)}."
            return await _response(JsonReply.refusal(413, message, "request_too_large"))(scope, receive, send)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_cancel_on_disconnect, receive, tasks.cancel_scope)
            reply = await self._router.answer(request.method, path, body)
            if isinstance(reply, StreamReply):
                await _send_events(reply, send)
            else:
                await _response(reply)(scope, receive, send)
            tasks.cancel_scope.cancel()

    def _answer_from_headers(self, request: Request, route: str) -> Response | None:
        """Answers /health, a wrong key and /metrics without reading a body. None leaves the request to the router."""
        if route == "/health" and request.method in ("GET", "HEAD"):
            state = self._session.state
            return _response(JsonReply.of(200 if state == "running" else 503, {"status": state}))
        if not self._has_key(request):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            return _response(JsonReply.refusal(401, message, "invalid_api_key"), {"www-authenticate": "Bearer"})
        if route == "/metrics" and request.method == "GET":
            metrics = prometheus_client.generate_latest(self._metrics)
            return Response(metrics, media_type=prometheus_client.CONTENT_TYPE_LATEST)
        return None

    def _has_key(self, request: Request) -> bool:
        if self._key is None:
            return True
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        return hmac.compare_digest(_digest(given.strip().encode("latin-1")), self._key) and scheme.lower() == "bearer"


def _response(reply: JsonReply, headers: dict[str, str] | None = None) -> Response:
    return Response(reply.body, reply.status, headers, "application/json")


async def _read_body(request: Request) -> bytes | None:
    """Returns None if the body is too large."""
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


async def _send_events(reply: StreamReply, send: Send) -> None:
    headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
    try:
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async with aclosing(reply.events) as events:
            async for event in events:
                await send({"type": "http.response.body", "body": event, "more_body": True})
        await send({"type": "http.response.body"})
    except OSError:  # some servers report a disconnect this way
        pass
    finally:
        reply.close()
