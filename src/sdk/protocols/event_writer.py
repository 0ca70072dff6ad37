"""The Responses and Messages APIs both build one reply out of named events, whether or not it is streamed."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence

from ...results import Completion, Token
from .bodies import Json, named_event
from .generation import ReplyWriter
from .openai.calls import tokens_of_whole


class EventWriter(ReplyWriter):
    """Events share their dicts with the body that is being built, so each is encoded before the next is made."""

    _body: Json

    @abstractmethod
    def _token_events(self, token: Token) -> Iterator[Json]: ...

    @abstractmethod
    def _final_events(self, result: Completion) -> Iterator[Json]: ...

    def whole(self, results: list[Completion], tokens: Sequence[Sequence[Token]] = ()) -> Json:
        (result,) = results
        events = map(self._token_events, tokens_of_whole(result, tokens[0] if tokens else ()))
        for _ in itertools.chain(itertools.chain.from_iterable(events), self._final_events(result)):
            pass  # making the events is what builds the body
        return self._body

    def add(self, choice: int, tokens: list[Token], result: Completion | None) -> bytes:
        return b"".join(named_event(event) for token in tokens for event in self._token_events(token))

    def end(self, results: list[Completion]) -> bytes:
        return b"".join(named_event(event) for event in self._final_events(*results))
