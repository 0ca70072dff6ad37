"""A reply is what the router hands to the ASGI app or to the in-process transport."""

import json
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass

from ..protocols.bodies import Json, encode_vector


@dataclass(frozen=True)
class JsonReply:
    status: int
    body: bytes

    @classmethod
    def of(cls, status: int, content: Json) -> "JsonReply":
        return cls(status, json.dumps(content, default=encode_vector).encode())


@dataclass(frozen=True)
class StreamReply:
    """A stream has status 200, and no piece of `events` is empty. The caller must `close` it to free its requests."""

    events: AsyncGenerator[bytes, None]
    close: Callable[[], None]


Reply = JsonReply | StreamReply
