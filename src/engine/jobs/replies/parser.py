"""The reply parser splits a streaming reply into reasoning, content and tool calls. A malformed call stays content."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ....results import Token, ToolCall, ToolCallDelta
from .calls import CallSyntax, Schema
from .formats import Reasoning, ReplyFormat
from .json_calls import BARE
from .reader import Malformed, Reader, Reading

_LONGEST_CALL_HEADER = 512  # characters from a call's opening to its arguments


@dataclass(frozen=True)
class Expected:
    """These settings say what one request's reply may contain."""

    tools: Mapping[str, Schema] = field(default_factory=dict)
    one_call: bool = False
    reasoning: Reasoning | None = None  # the reasoning block that the prompt leaves open
    may_reason: bool = True
    constrained: bool = False  # the content is structured output, so nothing in it is a marker
    gap: int = 0  # the most line breaks that the output constraint allows between the reasoning and the content
    identity: bytes = b""  # makes the tool call ids differ from those of other turns
    allows_after_reasoning: Callable[[str], bool] = lambda text: True  # the output constraint's verdict


class ReplyParser:
    def __init__(self, format: ReplyFormat, expected: Expected) -> None:
        self.tools = expected.tools
        self.reasoning = expected.reasoning  # the reasoning block that is open
        self.in_call = False
        self.calls = 0
        self.done = False  # the only call allowed has been made
        self.only_content_follows = False  # once this is set, `feed` would pass all further text on unchanged
        # The text that the latest `feed` had left after the end of the reasoning, or after the family's own tool call
        # opening. Each is None unless that `feed` passed such a marker.
        self.after_reasoning: str | None = None
        self.after_opening: str | None = None
        self._format = format
        self._expected = expected
        self._reader = Reader()
        self._token = Token(id=0)
        self._space = ""  # whitespace held back, since it may only separate two parts
        self._given = 0  # characters that came from the prompt and are still undecided, which must not be repeated
        self._reasoned = False
        self._ends_in_word = False  # whether the content so far ends in something other than whitespace
        self._joint = ""  # what sets the next content apart from the content before a call or another message
        self._is_bare = False  # whether the open block may still turn out to be plain JSON
        self._named = ""  # the name of a call whose arguments have not begun
        self._announced = 0  # calls begun, whether or not they were completed
        self._call = ToolCall(id="", name="", arguments={})
        self._fragments: list[str] = []
        syntaxes = format.calls[:1] if expected.constrained else format.calls
        self._syntaxes = {opening: each for each in reversed(syntaxes) for opening in each.openings if self.tools}
        within = (opening for opening, each in self._syntaxes.items() if not each.only_at_start and opening != BARE)
        self._within_content = () if expected.constrained else (*within, *format.framing)
        self._reading = self._read()

    @property
    def in_content(self) -> bool:
        return not (self.reasoning or self.in_call)

    @property
    def held_content(self) -> str:
        """The text that is held back, and that becomes content unless a marker follows."""
        return self._space + self._reader.unread[self._given :] if self.in_content else ""

    def feed(self, text: str, token: Token, last: bool = False) -> None:
        """Parses more text, and adds to `token` the content, reasoning and tool calls that are now certain."""
        self._token = token
        self.after_reasoning = self.after_opening = None
        self._reader.push(text)
        self._reader.ended = last
        next(self._reading, None)

    def resume(self, begun: str) -> list[ToolCallDelta]:
        """Parses the start of a reply that is part of the prompt, and returns the deltas of any call left open."""
        self.feed(begun, token := Token(id=0))
        self._space = ""
        self._given = len(self._reader.unread) + (sum(map(len, self._reader.log)) if self.in_call else 0)
        return [delta for delta in token.tool_call_deltas if self.in_call and delta.index == self._announced - 1]

    def cut_off(self, token: Token) -> bool:
        """Returns whether the text that is held back is part of a call, and begins that call if its name is known."""
        if not self.in_call:
            own = self._format.calls[0]  # gpt-oss's opening is a header of several tokens
            return bool(
                self.tools and self.in_content and own.only_at_start and self._reader.unread.startswith(own.markers)
            )
        if self._named:
            self._token = token
            self.begin_call(self._named)
        return not self._is_bare

    def _read(self) -> Reading[None]:
        reader, format = self._reader, self._format
        reasonings = {each.opening: each for each in format.reasonings if self._expected.may_reason}
        later_reasonings = reasonings if format.next_message else {}
        framing = format.framing
        separated = False  # whether another part of the reply has just ended
        while True:
            if reasoning := self.reasoning:
                if not (yield from self._read_reasoning(reasoning)):
                    framing = (*format.framing, reasoning.closing)  # the model may still write it after the call
                reasonings = later_reasonings
                separated = True
            yield from self._read_gap() if separated else reader.emit_space(self._hold)
            reader.log.clear()
            opening = yield from reader.accept(*reasonings, *framing, *self._syntaxes)
            space, self._space = self._space, ""
            self.reasoning = reasonings.get(opening or "")
            reasonings = later_reasonings
            is_marker = bool(self.reasoning or opening in framing)
            if is_marker or (opening and (yield from self._read_calls(self._syntaxes[opening], opening))):
                self._given, separated = 0, True
                self._joint = "\n" if self._ends_in_word else ""
            else:
                self._add_content(space + "".join(reader.log))
                separated = False
                self.only_content_follows = not (self._within_content or self.tools)
                if not (yield from reader.until(self._within_content, self._add_content)):
                    self._token.text += self._space
                    self._space = ""
                    return

    def _read_gap(self) -> Reading[None]:
        """Drops the line breaks between two parts, and holds back the whitespace that may begin the content."""
        reader = self._reader
        if self._expected.constrained and not self.calls:
            for _ in range(self._expected.gap):
                yield from reader.accept("\n")
            yield from reader.emit_space(self._hold)
        else:
            yield from reader.emit_space(self._hold_indent)
            if not reader.ahead(1):
                self._space = ""

    def _read_reasoning(self, reasoning: Reasoning) -> Reading[bool]:
        """Returns whether the closing marker ended the reasoning. A tool call ends it too, as does the reply's end."""
        reader = self._reader
        markers = (reasoning.closing, *(opening for opening in self._syntaxes if opening != BARE))
        self._space = "\n\n" if self._reasoned else ""
        while (marker := (yield from reader.until(markers, self._add_reasoning))) and marker != reasoning.closing:
            if (yield from self._is_call(marker, reasoning.closing)):
                self.after_reasoning = self._format.next_message + reader.unread
                break
            self._add_reasoning((yield from reader.characters(len(marker))))
        if marker == reasoning.closing:
            yield from reader.accept(marker)
            self.after_reasoning, self._given = reader.unread, 0
        self._space = ""
        self.reasoning = None
        return marker == reasoning.closing

    def _is_call(self, opening: str, closing: str) -> Reading[bool]:
        """Reasoning often mentions a call's opening. That is a call only if it goes on to name one of the tools."""
        reader = self._reader
        while True:
            ahead = reader.ahead(_LONGEST_CALL_HEADER)
            header, closed, _ = ahead.removeprefix(opening).partition(closing)
            verdict = self._syntaxes[opening].begins_call(opening, header, self.tools)
            if verdict is not None or closed or reader.ended or len(ahead) == _LONGEST_CALL_HEADER:
                break
            yield
        return bool(verdict and self._expected.allows_after_reasoning(self._format.next_message + reader.unread))

    def _hold(self, space: str) -> None:
        self._space += space

    def _hold_indent(self, space: str) -> None:
        _, line_break, indent = space.rpartition("\n")
        self._space = indent if line_break else self._space + indent

    def _new_part(self, text: str) -> str:
        given, self._given = self._given, max(self._given - len(text), 0)
        return text[given:]

    def _add_reasoning(self, text: str) -> None:
        if words := self._release(self._new_part(text) if self._given else text):
            self._token.reasoning += words if self._reasoned else words.lstrip()
            self._reasoned = True

    def _add_content(self, text: str) -> None:
        text = self._new_part(text) if self._given else text
        if text := self._release(text) if self.tools and not self._expected.constrained else text:
            self._token.text += self._joint + text
            self._joint, self._ends_in_word = "", not text[-1].isspace()

    def _release(self, text: str) -> str:
        """Returns any held whitespace and the text, holding back the text's own trailing whitespace."""
        self._reader.log.clear()
        words = text.rstrip()
        if not words:
            self._space += text
            return ""
        released = self._space + words
        self._space = text[len(words) :]
        return released

    def _read_calls(self, syntax: CallSyntax, opening: str) -> Reading[bool]:
        """Returns whether the whole block was parsed. If not, the reader's log has the text that made no call."""
        is_usual = (opening == syntax.openings[0] and opening != BARE) or syntax.only_at_start
        if syntax is self._format.calls[0] and is_usual:
            self.after_opening = self._reader.unread
        self.in_call, self._is_bare, self._named = True, opening == BARE, ""
        whole = False
        with contextlib.suppress(Malformed):
            yield from syntax.read(self._reader, self, opening)
            whole = True
        self.in_call = False
        self.done = self._expected.one_call and self.calls > 0
        return whole

    @property
    def _wants_call(self) -> bool:
        return not (self._expected.one_call and self.calls)

    def name_call(self, name: str) -> None:
        self._named = name

    def begin_call(self, name: str) -> None:
        if not name:
            raise Malformed
        self._is_bare, self._named = False, ""
        # Mistral's chat templates accept only ids of nine letters and digits.
        identity = hashlib.sha256(self._expected.identity + b"%d" % self._announced).hexdigest()[:9]
        self._call = ToolCall(id=identity, name=name, arguments={})
        self._fragments = []
        if self._wants_call:
            self._token.tool_call_deltas.append(ToolCallDelta(index=self._announced, id=identity, name=name))
            self._announced += 1

    def add_arguments(self, fragment: str) -> None:
        self._fragments.append(fragment)
        if fragment and self._wants_call:
            deltas = self._token.tool_call_deltas
            if not deltas or deltas[-1].index != self._announced - 1:
                deltas.append(ToolCallDelta(index=self._announced - 1))
            deltas[-1].arguments += fragment

    def end_call(self) -> None:
        try:
            arguments = json.loads("".join(self._fragments), strict=False)
        except (ValueError, RecursionError):
            raise Malformed from None
        if not isinstance(arguments, dict):
            raise Malformed
        self._reader.log.clear()
        self._given = 0
        if self._wants_call:
            self._call.arguments = arguments
            self._token.tool_calls.append(self._call)
            self.calls += 1
