"""Streams of results. However one is left, its requests are freed."""

from abc import ABC, abstractmethod
from collections import deque
from typing import TYPE_CHECKING, Generic, TypeVar

from ..engine.tickets import Ticket
from ..results import Completion, Token

if TYPE_CHECKING:
    from .engine import AsyncEngine

Item = TypeVar("Item")
_Self = TypeVar("_Self", bound="Stream")  # type: ignore[type-arg]


class Stream(ABC, Generic[Item]):
    _left = False

    @abstractmethod
    async def _next(self) -> Item: ...

    @abstractmethod
    def _release(self) -> None:
        """Cancels what is unfinished. It takes no lock, since a finalizer may call it."""

    @abstractmethod
    async def _released(self) -> None: ...

    def _leave(self) -> None:
        if not self._left:
            self._left = True
            self._release()

    async def __anext__(self) -> Item:
        try:
            if self._left:
                raise StopAsyncIteration
            return await self._next()
        except BaseException:
            self._leave()
            raise

    def __aiter__(self) -> "_Loop[Item]":
        return _Loop(self)

    async def aclose(self) -> None:
        """Cancels what is unfinished, and returns once the engine has let go of it."""
        self._leave()
        await self._released()

    async def __aenter__(self: _Self) -> _Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._leave()
        if kind is None or issubclass(kind, Exception):  # cancellation does not wait
            await self._released()

    def __del__(self) -> None:
        self._leave()


class _Loop(Generic[Item]):
    """What an `async for` holds. Its release is the only sign of a `break`."""

    def __init__(self, stream: Stream[Item]) -> None:
        self._stream = stream

    def __aiter__(self) -> "_Loop[Item]":
        return self

    async def __anext__(self) -> Item:
        return await self._stream.__anext__()

    async def aclose(self) -> None:
        await self._stream.aclose()

    def __del__(self) -> None:
        self._stream._leave()


class TokenStream(Stream[Token]):
    """One request's tokens. If nobody reads them, it runs on into a buffer."""

    def __init__(self, engine: "AsyncEngine", ticket: Ticket) -> None:
        self._engine, self._ticket, self._submitted = engine, ticket, False
        self._tokens = ticket.tokens = deque[Token]()

    @property
    def completion(self) -> Completion | None:
        """The whole result, once the request has ended."""
        return self._ticket.completion

    async def _submit(self) -> None:
        if not self._submitted:
            await self._engine._submit(self._ticket)
            self._submitted = True

    async def _accepted(self) -> None:
        ticket = self._ticket
        ticket.awaits_acceptance = True
        await self._submit()
        await self._engine._wait(ticket.signal, lambda: ticket.accepted or ticket.completion)
        if ticket.completion and ticket.completion.error and not ticket.accepted:
            raise ticket.completion.error

    async def _next(self) -> Token:
        ticket, tokens = self._ticket, self._tokens
        await self._submit()
        # The last token waits for the completion, so that whoever has one can read the other.
        await self._engine._wait(ticket.signal, lambda: ticket.completion or (tokens and not tokens[0].finish_reason))
        if tokens:
            return tokens.popleft()
        if ticket.completion and ticket.completion.error and not ticket.abandoned:
            raise ticket.completion.error
        raise StopAsyncIteration

    def _release(self) -> None:
        if self._submitted:
            self._engine._service.cancel(self._ticket)

    async def _released(self) -> None:
        if self._submitted:
            await self._engine._wait(self._ticket.signal, lambda: self._ticket.completion)
