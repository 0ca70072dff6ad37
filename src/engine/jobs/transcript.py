"""A reply's tokens, and the text, reasoning and calls that they come to."""

import itertools
import threading
from collections import deque
from dataclasses import dataclass, field

from ...results import FinishReason, Token, ToolCall, ToolCallDelta
from .replies.parser import ReplyParser
from .text import Detokenizer


@dataclass(slots=True)
class Reading:
    """How tokens become a reply's parts."""

    detokenizer: Detokenizer
    end_tokens: frozenset[int]
    reply: ReplyParser | None
    marker_tokens: dict[int, str]  # special tokens that `reply` must see
    begun_call: list[ToolCallDelta]


@dataclass(slots=True)
class Transcript:
    """The step thread adds ids. A `Token` is made only for a stream, or where the text decides what comes next."""

    reading: Reading
    stream: "deque[Token] | None"
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    tops: list[dict[int, float]] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    reasonings: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    ending: tuple[int, FinishReason | None] = (0, None)  # how many tokens there are in all. It is set before the last.
    _written: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def begin_token(self) -> Token:
        """The first that has not been written, with its text."""
        index, reading = self._written, self.reading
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
        self._written += 1
        self.texts.append(token.text)
        if self.reading.reply:
            self.reasonings.append(token.reasoning)
            self.calls += token.tool_calls
        if self.stream is not None:
            self.stream.append(token)

    def write_next(self) -> bool:
        """Returns whether there was one to write. A stream's reader calls this, from its own thread."""
        if self._written == len(self.ids):
            return False
        with self._lock:
            if self._written == len(self.ids):  # the step thread has finished the reply meanwhile
                return False
            token = self.begin_token()
            count, reason = self.ending
            if self._written + 1 == count:
                token.finish_reason = reason
                self.end_text(token)
            self.add_token(token)
            return True

    def write_rest(self) -> None:
        if self.stream is None and self.ending[1] and not self._written:
            self._write_whole()
        while self.write_next():
            pass

    def _write_whole(self) -> None:
        """In one piece, which the parser reads as it would many."""
        reading, pieces = self.reading, []
        ids = self.ids[:-1] if self.ids[-1] in reading.end_tokens else self.ids
        for are_markers, run in itertools.groupby(ids, reading.marker_tokens.__contains__):
            own = list(run)
            pieces += (
                [reading.marker_tokens[token] for token in own] if are_markers else [reading.detokenizer.push_all(own)]
            )
        whole = Token(id=self.ids[-1])
        self._split("".join(pieces), whole)
        self.end_text(whole)
        self.add_token(whole)
        self._written = len(self.ids)

    def _split(self, text: str, token: Token, last: bool = False) -> None:
        if self.reading.reply:
            self.reading.reply.feed(text, token, last)
        else:
            token.text += text
