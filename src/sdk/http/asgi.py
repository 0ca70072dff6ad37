"""The ASGI app adds what a socket calls for: access rules, limits on bodies, and cancellation on disconnect."""

import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial

import anyio
import prometheus_client
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from ...errors import HeadraceError
from ...sizes import MiB, format_size
from ..protocols.bodies import BodyTooLarge
from ..session import Session
from .access import Access
from .body_budget import Body, BodyBudget
from .exchange import Exchange
from .replies import JsonReply, StreamReply
from .router import Router

logger = logging.getLogger("headrace.http")

MAX_BODY_BYTES = 32 * MiB
MAX_BYTES_OF_ALL_BODIES = 256 * MiB


def make_app(sessions: Mapping[str, Session], access: Access, collector: Collector) -> Starlette:
    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        """An app that is not mounted in another starts and closes its engines, except those that have been started."""
        async with AsyncExitStack() as owned:
            for session in sessions.values():
                if session.state == "new" and not session.blocking:
                    await session.start()
                    owned.push_async_callback(session.close)
            yield

    app = Starlette(routes=[Route("/{path:path}", _Endpoint(sessions, access, collector))], lifespan=lifespan)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    return app


class _Endpoint:
    def __init__(self, sessions: Mapping[str, Session], access: Access, collector: Collector) -> None:
        self._sessions = sessions
        self._access = access
        self._router = Router(sessions, blocking=False)
        self._budget = BodyBudget(MAX_BYTES_OF_ALL_BODIES)
        self._metrics = prometheus_client.CollectorRegistry()
        self._metrics.register(collector)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        exchange = Exchange(request.method, "/" + request.path_params["path"], request.headers)

        async def send_and_note(message: Message) -> None:
            exchange.status = message.get("status", exchange.status)
            exchange.is_answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self._answer(request, exchange, send_and_note)
        finally:
            is_probe = exchange.route in ("/health", "/metrics") and exchange.status == 200
            logger.log(logging.DEBUG if is_probe else logging.INFO, "%s", exchange)

    async def _answer(self, request: Request, exchange: Exchange, send: Send) -> None:
        scope, receive = request.scope, request.receive
        if response := self._answer_from_headers(request, exchange):
            return await response(scope, receive, send)
        with self._budget.body() as body:
            try:
                await self._read(request, body)
            except ClientDisconnect:
                return
            except HeadraceError as error:
                return await _response(exchange.failure(error))(scope, receive, send)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_cancel_on_disconnect, receive, tasks.cancel_scope)
                reply = await self._router.answer(exchange, body.content, partial(self._budget.charge, body))
                if isinstance(reply, StreamReply):
                    await _send_events(reply, send)
                else:
                    await _response(reply)(scope, receive, send)
                tasks.cancel_scope.cancel()

    def _answer_from_headers(self, request: Request, exchange: Exchange) -> Response | None:
        """Answers /health, a refusal and /metrics without reading a body. None leaves the request to the router."""
        route = exchange.route
        if route == "/health" and request.method in ("GET", "HEAD"):  # a probe has no key, and may send any host
            state = next((each.state for each in self._sessions.values() if each.state != "running"), "running")
            return _response(JsonReply.of(200 if state == "running" else 503, {"status": state}))
        if refusal := self._access.refusal(request, exchange):
            return _response(refusal)
        if route == "/metrics" and request.method == "GET":
            metrics = prometheus_client.generate_latest(self._metrics)
            return Response(metrics, media_type=prometheus_client.CONTENT_TYPE_LATEST)
        return None

    async def _read(self, request: Request, body: Body) -> None:
        stated = request.headers.get("content-length", "")
        _check_size(float(stated) if stated.isdecimal() else 0)
        while self._take(await request.receive(), body):
            pass

    def _take(self, message: Message, body: Body) -> bool:
        """Returns whether more of the body follows."""
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        piece, more = message.get("body", b""), bool(message.get("more_body"))
        _check_size(len(body.content) + len(piece))
        self._budget.append(body, piece, is_last=not more)
        return more


def _check_size(size: float) -> None:
    if size > MAX_BODY_BYTES:
        raise BodyTooLarge(f"The body is larger than the limit of {format_size(MAX_BODY_BYTES)}.")


def _response(reply: JsonReply) -> Response:
    headers = {"www-authenticate": "Bearer"} if reply.status == 401 else None
    return Response(reply.body, reply.status, headers, "application/json")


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
