"""Streams of tokens and of results. Leaving a stream in any way aborts its requests."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from pydantic_core import from_json

from ..engine.requests.tasks import GenerateTask
from ..engine.requests.ticket import Call, PlainToken, Ticket
from ..errors import InvalidRequest, RequestFailed
from ..keywords import Parsed
from ..results import Completion, Token
from .parking import ParkingSpot
from .session import Session

Item = TypeVar("Item")
_TURN_SECONDS = 0.001
_GROWTH_BETWEEN_PARTIALS = 256  # a value is parsed again once it has grown by this part, so that the work stays linear
_NO_VALUE = object()
_Self = TypeVar("_Self", bound="Stream")  # type: ignore[type-arg]


class Stream(ABC, Generic[Item]):
    _left = _has_released = False
    _was_interrupted = False

    @abstractmethod
    async def _read(self, iterator: object) -> Item:
        """Returns the next item. If it raises, it must call `read_failed`. If the stream was left, it ends at once.

        `__anext__` returns this coroutine unwrapped, because each wrapper would cost time for every token.
        `iterator` is passed only to keep it alive, since its finalizer would abandon the stream during the read.
        """

    @abstractmethod
    def _release(self) -> None:
        """Cancels what is unfinished. It takes no lock, since a finalizer may call it."""

    @abstractmethod
    async def _released(self) -> None: ...

    def abandon(self) -> None:
        """Closes the stream as `aclose` does, without waiting for the engine."""
        self._left = True
        if not self._has_released:
            self._release()
            self._has_released = True

    def read_failed(self, error: BaseException) -> None:
        self._was_interrupted |= not (self._left or isinstance(error, Exception))
        self.abandon()

    def _end(self) -> Exception:
        """A loop that puts a timeout around each read must not take a reply that it has cut short for a whole one."""
        if self._was_interrupted:
            return RequestFailed("An earlier read of this stream was cancelled, and that cancelled the rest of it.")
        return StopAsyncIteration()

    def __anext__(self) -> Coroutine[Any, Any, Item]:
        return self._read(None)

    def __aiter__(self) -> "_Loop[Item]":
        return _Loop(self, self._read)

    async def read_all(self) -> list[Item]:
        """A plain loop would not do: after Ctrl-C, the traceback keeps its iterator, and so its requests, alive."""
        try:
            return [item async for item in self]
        finally:
            self.abandon()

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
    """The iterator that an `async for` holds. Its finalizer is the only way to notice a `break`."""

    __slots__ = ("_read", "_stream")

    def __init__(self, stream: Stream[Item], read: Callable[[object], Coroutine[Any, Any, Item]]) -> None:
        self._stream = stream
        self._read = read

    def __aiter__(self) -> "_Loop[Item]":
        return self

    def __anext__(self) -> Coroutine[Any, Any, Item]:
        return self._read(self)

    async def aclose(self) -> None:
        await self._stream.aclose()

    def __del__(self) -> None:
        self._stream.abandon()


class TokenStream(Stream[Token], Generic[Parsed]):
    """One request's tokens. If nobody reads them, the request keeps running and they are buffered."""

    _submitted = False

    def __init__(self, session: Session, task: GenerateTask, call: Call | None = None) -> None:
        """The first read submits the request."""
        self._session = session
        self._ticket = ticket = Ticket(task, call, streamed=True)
        assert ticket.tokens is not None
        self._tokens = ticket.tokens
        self._waiters = ticket.signal.waiters
        self._spot: ParkingSpot | None = None
        self._turn_due = 0.0
        self._texts_read: list[str] = []

    async def accepted(self) -> "TokenStream[Parsed]":
        """Submits the request, and returns once it is in the queue. This raises if the request was refused."""
        ticket = self._ticket
        try:
            await self._submit()
            await self._session.wait(ticket.signal, lambda: ticket.accepted or ticket.result)
        except BaseException:
            self.abandon()
            raise
        if ticket.result and ticket.result.error and not ticket.accepted:
            raise ticket.result.error
        return self

    async def _submit(self) -> None:
        await self._session.until_running()
        if not (self._submitted or self._left):  # another task may have read or closed the stream meanwhile
            self._ticket.created = time.monotonic()  # a stream may have been made long before it was read
            self._submitted = True
            self._session.submit(self._ticket)

    @property
    def completion(self) -> Completion[Parsed] | None:
        """The whole result, once the request has ended."""
        return self._ticket.result

    def partials(self) -> "Partials":
        """Yields the growing value of output under a `schema`, as dicts and lists. It reads the tokens for you."""
        if self._ticket.task.params.schema is None:
            raise InvalidRequest("partials() needs a request with a schema.")
        return Partials(self, self._ticket, self._texts_read)

    def has_token(self) -> bool:
        """Whether the next read would give a token without waiting for the engine."""
        return self._has_news() and bool(self._tokens)

    def _has_news(self) -> bool:
        ticket, tokens = self._ticket, self._tokens
        # The last token waits for the completion, so that whoever has one can read the other.
        return bool(ticket.result or (tokens and not tokens[0].finish_reason))

    async def _read(self, iterator: object) -> Token:
        try:
            ticket, tokens = self._ticket, self._tokens
            if not (self._submitted or self._left):
                await self._submit()
            elif tokens and (now := time.monotonic()) > self._turn_due:
                # A reader that is slower than the engine never has to wait, and would starve the other tasks.
                self._turn_due = now + _TURN_SECONDS
                await self._session.checkpoint()
            if self._left:
                raise self._end()
            # This loop runs for every token, so `_has_news` is inlined and the wait is not a coroutine of its own.
            while not ((tokens and not tokens[0].finish_reason) or ticket.result):
                spot = self._spot
                if not (spot and spot.is_usable()):
                    spot = self._spot = self._session.parking_spot()
                if not spot:  # the caller is on trio, is blocking, or has a time limit
                    await self._session.wait(ticket.signal, self._has_news)
                    break
                self._waiters.add(spot)
                # The engine wakes only the waiters that it finds, so look again for a token that came just before.
                if (tokens or ticket.result) and self._has_news():
                    self._waiters.discard(spot)
                else:
                    await spot
            if tokens:
                token = tokens.popleft()
                self._texts_read.append(token.text)
                if isinstance(token, PlainToken):
                    return Token(id=token.id, text=token.text, reasoning=token.reasoning)
                return token
            if ticket.result and ticket.result.error and not ticket.abandoned:
                raise ticket.result.error
            raise self._end()
        except BaseException as error:
            self.read_failed(error)
            raise

    def _release(self) -> None:
        if self._submitted:
            self._session.cancel(self._ticket)

    async def _released(self) -> None:
        await self._session.until_closed(self._ticket)


class Partials(Stream[Any]):
    """Each value is a new object that extends the one before. A string may be unfinished, but a number is whole."""

    def __init__(self, tokens: TokenStream[Any], ticket: Ticket[Any], texts_read: list[str]) -> None:
        """`texts_read` grows as `tokens` is read, also by the caller."""
        self._tokens, self._ticket, self._texts_read = tokens, ticket, texts_read
        self._parsed_text = ""
        self._parsed_tokens = self._new_length = 0
        self._may_be_in_number = True
        self._value: Any = _NO_VALUE

    async def _read(self, iterator: object) -> Any:
        try:
            while not (self._is_due(await anext(self._tokens)) and self._parse()):
                pass
            return self._fresh_value()  # the caller may change it
        except BaseException as error:
            self.read_failed(error)
            raise

    def _is_due(self, token: Token) -> bool:
        self._new_length += len(token.text)
        if token.text:
            self._may_be_in_number = token.text[-1] in "0123456789.eE+-"
        if self._may_be_in_number:
            return token.finish_reason == "stop" and not (self._ticket.result and self._ticket.result.parse_error)
        return bool(token.finish_reason) or self._new_length * _GROWTH_BETWEEN_PARTIALS >= len(self._parsed_text)

    def _fresh_value(self) -> Any:
        return from_json(self._ticket.begun + self._parsed_text, allow_partial="trailing-strings")

    def _parse(self) -> bool:
        """Returns whether the value has changed."""
        self._parsed_text += "".join(self._texts_read[self._parsed_tokens :])
        self._parsed_tokens, self._new_length, last = len(self._texts_read), 0, self._value
        with contextlib.suppress(ValueError):  # nothing of the value has come yet
            self._value = self._fresh_value()
        return self._value is not last and bool(self._value != last)

    def _release(self) -> None:
        self._tokens.abandon()

    async def _released(self) -> None:
        await self._tokens.aclose()
