"""An HTTP transport that answers from an engine. httpx2's own ASGI transport would buffer every stream."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import anyio
import anyio.to_thread
import httpx2
import openai

from ...errors import HeadraceError, InvalidRequest
from ...params import Request
from ...results import Completion, Token
from ..bulk import Samples
from ..engine import AsyncEngine
from ..openai_format import Call, error_body
from ..stream import TokenStream


def make_client(engine: AsyncEngine) -> openai.AsyncOpenAI:
    if not isinstance(engine, AsyncEngine):
        raise InvalidRequest(f"openai_client takes an AsyncEngine, not {type(engine).__name__}.")
    http = httpx2.AsyncClient(transport=_Transport(engine), trust_env=False)
    return openai.AsyncOpenAI(
        api_key="unused", base_url="http://headrace.invalid/v1", http_client=http, max_retries=0, timeout=None
    )


@contextmanager
def _read_timeout(request: httpx2.Request) -> Iterator[None]:
    with anyio.move_on_after(request.extensions.get("timeout", {}).get("read")) as scope:
        yield
    if scope.cancelled_caught:
        raise httpx2.ReadTimeout("The engine did not answer within the client's timeout.", request=request)


class _Transport(httpx2.AsyncBaseTransport):
    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        path = request.url.path.removeprefix("/v1")
        model = {"id": self._engine.model, "object": "model", "created": 0, "owned_by": "headrace"}
        if request.method == "GET" and path in ("/models", f"/models/{self._engine.model}"):
            return httpx2.Response(200, json={"object": "list", "data": [model]} if path == "/models" else model)
        if request.method != "POST" or path not in ("/chat/completions", "/completions"):
            message = (
                f"There is no {request.method} {path}. The engine serves chat completions, completions and models."
            )
            return httpx2.Response(404, json=error_body(InvalidRequest(message))[1])
        try:
            with _read_timeout(request):
                return await self._complete(Call(path, json.loads(await request.aread())), request)
        except HeadraceError as error:
            status, body = error_body(error)
            return httpx2.Response(status, json=body)

    async def _complete(self, call: Call, request: httpx2.Request) -> httpx2.Response:
        engine = self._engine
        tokenizer = (await engine.session.loaded()).preparer.encoder.tokenizer
        call.answer_as(engine.model, tokenizer, secrets.token_hex(12), int(time.time()))
        events = _Events(call, request)
        try:
            for prompt in call.prompts:
                for each in Samples(prompt, call.n, call.params) if call.n > 1 else [Request(prompt, call.params)]:
                    events.streams.append(await engine.submit(each))
            if call.streams:
                return httpx2.Response(200, headers={"content-type": "text/event-stream"}, stream=events)
            for stream in events.streams:
                async for _ in stream:
                    pass
            body = await anyio.to_thread.run_sync(lambda: _encode(call.response(events.results())))
            return httpx2.Response(200, headers={"content-type": "application/json"}, content=body)
        except BaseException:
            events.leave()
            raise


def _encode(content: dict[str, Any]) -> bytes:
    """In pieces, since the C encoder would hold the GIL from a long response's start to its end."""
    return "".join(json.JSONEncoder().iterencode(content)).encode()


def _event(content: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()


class _Events(httpx2.AsyncByteStream):
    def __init__(self, call: Call, request: httpx2.Request) -> None:
        self._call = call
        self._request = request
        self.streams: list[TokenStream] = []

    def results(self) -> list[Completion]:
        return [stream.completion for stream in self.streams if stream.completion]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        call, unfinished = self._call, dict(enumerate(self.streams))
        try:
            while unfinished:
                for index, stream in list(unfinished.items()):
                    with _read_timeout(self._request):
                        # With max_tokens=0 there is no token to carry the reason.
                        token = await anext(stream, Token(id=0, finish_reason="length"))
                    if token.finish_reason:
                        del unfinished[index]
                    yield _event(call.chunk(index, token, token.finish_reason))
            if call.streams_usage:
                yield _event(call.usage_chunk(self.results()))
            yield b"data: [DONE]\n\n"
        except HeadraceError as error:
            yield _event(error_body(error)[1])
        finally:
            self.leave()

    def leave(self) -> None:
        for stream in self.streams:
            stream.abandon()

    async def aclose(self) -> None:
        self.leave()
