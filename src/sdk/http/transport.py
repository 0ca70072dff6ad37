"""This transport takes an OpenAI client's requests straight to the router. httpx2's ASGI transport buffers streams."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import httpx2
import openai

from ..session import Session
from ..waiting import run_blocking
from .replies import StreamReply
from .router import Router

_SETTINGS: dict[str, Any] = {
    "api_key": "unused",
    "base_url": "http://headrace.invalid/v1",
    "max_retries": 0,
    "timeout": None,
}


def make_client(session: Session, blocking: bool) -> openai.OpenAI | openai.AsyncOpenAI:
    transport = _Transport(session)
    if blocking:
        return openai.OpenAI(http_client=httpx2.Client(transport=transport, trust_env=False), **_SETTINGS)
    return openai.AsyncOpenAI(http_client=httpx2.AsyncClient(transport=transport, trust_env=False), **_SETTINGS)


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
        router = Router(self._session, blocking=blocking, client_timeout=timeout)
        with _as_read_timeout(request):
            reply = await router.answer(request.method, request.url.path, body)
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
