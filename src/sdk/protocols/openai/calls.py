"""This module makes a reply's tool calls the same, whether the reply is streamed or whole.

A stream sends a call's arguments as they are generated, and can't take them back. So a call that a length limit cuts
off is an unfinished call in both forms, as it is in OpenAI's service, although the engine returns it as text.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from ....results import Completion, Token, ToolCall, ToolCallDelta
from .tools import ToolName, Tools

_INPUT_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# The whole characters at the start of a JSON string's content. An escaped surrogate pair is one character.
_HEX = "[0-9a-fA-F]"
_CHARACTERS = re.compile(
    rf'(?:[^"\\]+|\\["\\/bfnrt]|\\u[dD][89abAB]{_HEX}{{2}}\\u{_HEX}{{4}}|\\u(?![dD][89abAB]){_HEX}{{4}})*'
)


class CallPiece(NamedTuple):
    number: int  # of the call in the reply
    id: str
    tool: ToolName
    is_first: bool
    text: str  # more of a function's arguments, or of a custom tool's input


class Parts(NamedTuple):
    """This is what one token adds to a reply."""

    reasoning: str
    text: str
    calls: list[CallPiece]


@dataclass
class _CustomInput:
    """This decodes the text of a custom tool's input, while the arguments that hold it arrive."""

    unread: str = ""
    has_begun: bool = False
    pieces: list[str] = field(default_factory=list)

    def decode(self, fragment: str) -> str:
        self.unread += fragment
        if not self.has_begun and (opening := _INPUT_OPENING.match(self.unread)):
            self.unread, self.has_begun = self.unread[opening.end() :], True
        if not self.has_begun or not (whole := _CHARACTERS.match(self.unread)):
            return ""
        self.unread = self.unread[whole.end() :]
        self.pieces.append(json.loads(f'"{whole[0]}"', strict=False))
        return self.pieces[-1]

    def rest(self, call: ToolCall) -> str:
        """A call that no grammar held to its schema may have other arguments, which then become the input."""
        text = call.arguments.get("input")
        return (text if isinstance(text, str) else _arguments(call))[sum(map(len, self.pieces)) :]


class PartReader:
    """This reads one choice's tokens in order."""

    def __init__(self, tools: Tools) -> None:
        self.completed: set[str] = set()  # the ids of the calls that are whole
        self._tools = tools
        self._latest: CallPiece | None = None
        self._inputs: dict[str, tuple[CallPiece, _CustomInput]] = {}

    def read(self, token: Token) -> Parts:
        self.completed.update(call.id for call in token.tool_calls)
        text = token.text.removesuffix(token.unfinished_call)
        pieces = [self._piece(delta) for delta in token.tool_call_deltas]
        for call in token.tool_calls:
            if call.id in self._inputs:
                first, custom = self._inputs[call.id]
                rest = first._replace(is_first=False, text=custom.rest(call))
                pieces = sorted([*pieces, rest], key=lambda piece: piece.number)
        return Parts(token.reasoning, text, [piece for piece in pieces if piece.is_first or piece.text])

    def _piece(self, delta: ToolCallDelta) -> CallPiece:
        if delta.id is not None:
            self._latest = CallPiece(delta.index, delta.id, self._tools.name_of(delta.name or ""), True, "")
            if self._latest.tool.is_custom:
                self._inputs[delta.id] = self._latest, _CustomInput()
        assert self._latest
        call = self._latest
        text = self._inputs[call.id][1].decode(delta.arguments) if call.tool.is_custom else delta.arguments
        return call._replace(is_first=delta.id is not None, text=text)


def tokens_of_whole(result: Completion, streamed: Sequence[Token]) -> list[Token]:
    """Returns tokens that spell a whole reply. Without the `streamed` ones, a call that was cut off stays text.

    A call that is neither complete nor cut off did not parse. The reply's text has it, so it is left out.
    """
    complete = {call.id: call for call in result.tool_calls}

    def in_one_piece(number: int, call: ToolCall) -> ToolCallDelta:
        return ToolCallDelta(index=number, id=call.id, name=call.name, arguments=_arguments(call))

    if not streamed:
        deltas = [in_one_piece(*each) for each in enumerate(result.tool_calls)]
        reasoning, calls = result.reasoning or "", result.tool_calls
        return [Token(id=0, reasoning=reasoning, text=result.text, tool_call_deltas=deltas, tool_calls=calls)]
    begun = [delta for token in streamed for delta in token.tool_call_deltas if delta.id is not None]
    cut_off = [delta.index for delta in begun[-1:] if streamed[-1].unfinished_call and delta.id not in complete]
    return [
        replace(
            token,
            tool_call_deltas=[
                in_one_piece(delta.index, complete[delta.id]) if delta.id in complete else delta
                for delta in token.tool_call_deltas
                if delta.id in complete or delta.index in cut_off
            ],
        )
        for token in streamed
    ]


def _arguments(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)
