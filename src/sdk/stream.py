"""Streams of results. However one is left, its requests are freed."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Any, Generic, TypeVar

from ..engine.tickets import Ticket
from ..keywords import Parsed
from ..results import Completion, Token
from .session import Session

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

    def abandon(self) -> None:
        """Like `aclose`, without the wait."""
        if not self._left:
            self._left = True
            self._release()

    async def __anext__(self) -> Item:
        try:
            if self._left:
                raise StopAsyncIteration
            return await self._next()
        except BaseException:
            self.abandon()
            raise

    def __aiter__(self) -> "_Loop[Item]":
        return _Loop(self)

    async def aclose(self) -> None:
        """Cancels what is unfinished, and returns once the engine has let go of it."""
        self.abandon()
        await self._released()

    async def __aenter__(self: _Self) -> _Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.abandon()
        if kind is None or issubclass(kind, Exception):  # cancellation does not wait
            await self._released()

    def __del__(self) -> None:
        self.abandon()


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
        self._stream.abandon()


class TokenStream(Stream[Token], Generic[Parsed]):
    """One request's tokens. If nobody reads them, it runs on into a buffer."""

    def __init__(self, session: Session, ticket: Ticket, submitted: bool) -> None:
        """If the ticket has not been submitted, the first read does that."""
        self._session = session
        self._ticket = ticket
        self._submitted = submitted
        assert ticket.tokens is not None
        self._tokens = ticket.tokens

    @classmethod
    async def submitted(cls, session: Session, ticket: Ticket) -> "TokenStream[Any]":
        ticket.tokens = deque()
        await session.submit_and_validate(ticket)
        return cls(session, ticket, submitted=True)

    @property
    def completion(self) -> Completion[Parsed] | None:
        """The whole result, once the request has ended."""
        return self._ticket.completion

    def has_token(self) -> bool:
        """Whether the next read would give one, without a wait."""
        return self._has_news() and bool(self._tokens)

    def _has_news(self) -> bool:
        ticket, tokens = self._ticket, self._tokens
        if not tokens and ticket.write_token:
            ticket.write_token()
        # The last token waits for the completion, so that whoever has one can read the other.
        return bool(ticket.completion or (tokens and not tokens[0].finish_reason))

    async def _next(self) -> Token:
        ticket, tokens = self._ticket, self._tokens
        if not self._submitted:
            await self._session.submit(ticket)
            self._submitted = True
        await self._session.wait(ticket.signal, self._has_news)
        if tokens:
            return tokens.popleft()
        if ticket.completion and ticket.completion.error and not ticket.abandoned:
            raise ticket.completion.error
        raise StopAsyncIteration

    def _release(self) -> None:
        if self._submitted:
            self._session.cancel(self._ticket)

    async def _released(self) -> None:
        if self._submitted:
            await self._session.wait(self._ticket.signal, lambda: self._ticket.completion)
