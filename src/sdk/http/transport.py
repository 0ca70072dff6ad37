"""This transport takes a client's requests straight to the router. httpx2's ASGI transport buffers streams."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import httpx2

from ..session import Session
from ..waiting import run_blocking
from .exchange import Exchange
from .replies import StreamReply
from .router import Router


def client_settings(session: Session, blocking: bool) -> dict[str, Any]:
    """Returns the arguments with which OpenAI's or Anthropic's client talks to an engine."""
    client = (httpx2.Client if blocking else httpx2.AsyncClient)(transport=_Transport(session), trust_env=False)
    address = "http://headrace.invalid/"
    return {"api_key": "unused", "base_url": address, "max_retries": 0, "timeout": None, "http_client": client}


@contextmanager
def _as_read_timeout(request: httpx2.Request) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise httpx2.ReadTimeout("The engine did not answer within the client's timeout.", request=request) from None


class _Transport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    def __init__(self, session: Session) -> None:
        self._session = session

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        return run_blocking(self._respond(request, request.read(), blocking=True))

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        return await self._respond(request, await request.aread(), blocking=False)

    async def _respond(self, request: httpx2.Request, body: bytes, blocking: bool) -> httpx2.Response:
        timeout = request.extensions.get("timeout", {}).get("read")
        router = Router({self._session.model: self._session}, blocking=blocking, client_timeout=timeout)
        exchange = Exchange(request.method, request.url.path, request.headers, client_timeout=timeout)
        with _as_read_timeout(request):
            reply = await router.answer(exchange, body)
        if isinstance(reply, StreamReply):
            return httpx2.Response(200, headers={"content-type": "text/event-stream"}, stream=_Events(reply, request))
        return httpx2.Response(reply.status, headers={"content-type": "application/json"}, content=reply.body)


class _Events(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, reply: StreamReply, request: httpx2.Request) -> None:
        self._reply = reply
        self._request = request

    async def _next(self) -> bytes:
        """Returns no bytes at the end of the stream."""
        with _as_read_timeout(self._request):
            return await anext(self._reply.events, b"")

    def __iter__(self) -> Iterator[bytes]:
        try:
            while event := run_blocking(self._next()):
                yield event
        finally:
            self.close()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while event := await self._next():
                yield event
        finally:
            self.close()

    def close(self) -> None:
        self._reply.close()

    async def aclose(self) -> None:
        self.close()
