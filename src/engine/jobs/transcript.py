"""A reply's tokens, and the text, reasoning and tool calls that they spell."""

import itertools
from collections import deque
from dataclasses import dataclass, field

from ...results import Token, ToolCall, ToolCallDelta
from ..requests.ticket import PlainToken
from .replies.parser import ReplyParser
from .text import Detokenizer


@dataclass(slots=True)
class Reading:
    """What it takes to turn tokens into a reply's text, reasoning and tool calls."""

    detokenizer: Detokenizer
    end_tokens: frozenset[int]
    reply: ReplyParser | None
    marker_tokens: dict[int, str]  # special tokens that `reply` must see
    begun_call: list[ToolCallDelta]


@dataclass(slots=True)
class Transcript:
    """A `Token` is made only for a stream, or where the text decides what comes next. Other replies are read whole."""

    reading: Reading
    stream: "deque[Token | PlainToken] | None"
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    tops: list[dict[int, float]] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    reasonings: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def begin_token(self) -> Token:
        """Makes a `Token` of the newest id, with its text."""
        index, reading = len(self.ids) - 1, self.reading
        token = Token(id=self.ids[index])
        if self.logprobs:
            token.logprob = self.logprobs[index]
            token.top_logprobs = self.tops[index] if self.tops else None
        if not index:
            token.tool_call_deltas += reading.begun_call
        if token.id not in reading.end_tokens:
            self._split(reading.detokenizer.push(token.id) + reading.marker_tokens.get(token.id, ""), token)
        return token

    def end_text(self, token: Token) -> None:
        """Adds to the last token all that was held back."""
        self._split(self.reading.detokenizer.flush(), token, last=True)

    def add_token(self, token: Token) -> None:
        self.texts.append(token.text)
        if self.reading.reply:
            self.reasonings.append(token.reasoning)
            self.calls += token.tool_calls
        if self.stream is not None:
            self.stream.append(token)

    def stream_plain(self, token_id: int) -> None:
        """Adds and streams a token that has no log-probabilities or calls, and is neither the first nor the last."""
        assert self.stream is not None
        reading = self.reading
        text, reasoning = reading.detokenizer.push(token_id), ""
        if reply := reading.reply:
            text += reading.marker_tokens.get(token_id, "")
            if not reply.only_content_follows:
                reply.feed(text, parts := Token(id=token_id))
                text, reasoning = parts.text, parts.reasoning
                self.reasonings.append(reasoning)
        self.ids.append(token_id)
        self.texts.append(text)
        self.stream.append(PlainToken(token_id, text, reasoning))

    def write_rest(self, ended: bool) -> None:
        """Detokenizes and parses the reply in one piece, unless that was done token by token.

        A reply that failed has not `ended`, so its incomplete characters and markers are left out.
        """
        if self.texts or not self.ids:
            return
        reading, pieces = self.reading, []
        ids = self.ids[:-1] if self.ids[-1] in reading.end_tokens else self.ids
        for are_markers, run in itertools.groupby(ids, reading.marker_tokens.__contains__):
            own = list(run)
            pieces += (
                [reading.marker_tokens[token] for token in own] if are_markers else [reading.detokenizer.push_all(own)]
            )
        whole = Token(id=self.ids[-1])
        self._split("".join(pieces), whole)
        if ended:
            self.end_text(whole)
        self.add_token(whole)

    def _split(self, text: str, token: Token, last: bool = False) -> None:
        if self.reading.reply:
            self.reading.reply.feed(text, token, last)
        else:
            token.text += text
