"""Splits a chat reply into reasoning, content and tool calls as it streams.

Hermes and Qwen:  <tool_call>{"name": ..., "arguments": ...}</tool_call>
Mistral:          [TOOL_CALLS][{"name": ..., "arguments": ...}]  or  [TOOL_CALLS]name[ARGS]{...}
Llama 3:          {"name": ..., "parameters": ...} as the whole reply, perhaps after <|python_tag|>

What looks like a call but does not parse stays in the content.
"""

import hashlib
import json
import re
from typing import Any

from ...results import Token, ToolCall
from .text import Markers

_THINK = "<think>"
_END_THINK = "</think>"
_CALL = "<tool_call>"
_END_CALL = "</tool_call>"
_MISTRAL = "[TOOL_CALLS]"
_PYTHON = "<|python_tag|>"
REASONING_MARKERS = (_THINK, _END_THINK)
CALL_MARKERS = (_CALL, _END_CALL, _MISTRAL, "[ARGS]", _PYTHON)
_BETWEEN_CALLS = re.compile(r"(?:[\s;,]|\[TOOL_CALLS\])*")
_NAME_FIRST = re.compile(r"([\w.-]+)(?:\[ARGS\])?\s*(?=\{)")
_DECODER = json.JSONDecoder(strict=False)


def opens_reasoning(prompt: str) -> bool:
    return prompt[-64:].rstrip().endswith(_THINK)


class ReplyParser:
    """Each state is a method that takes text, adds to the token, and returns what it left for the next."""

    def __init__(self, tools: frozenset[str], reasoning: bool, may_reason: bool, seed: int) -> None:
        self._tools = tools
        self._may_reason = may_reason
        self._seed = seed
        self._state = self._in_reasoning if reasoning else self._at_start
        self._markers = Markers([_END_THINK])
        self._opening = ""
        self._held: list[str] = []
        self._reasoned = False
        self._trim = False  # whitespace here only separates the parts of the reply
        self._calls = 0

    def feed(self, text: str, token: Token, last: bool) -> None:
        while text:
            text = self._state(text, token)
        if not last:
            return
        held = "".join(self._held)
        if self._state == self._in_call:
            self._finish_call(held + self._markers.held, "", token)
        elif self._state == self._in_reasoning:
            token.reasoning += (held + self._markers.held).rstrip()
        else:
            token.text += held + self._markers.held

    def _at_start(self, text: str, token: Token) -> str:
        text = "".join(self._held) + text
        start = text.lstrip()
        self._held.clear()
        if self._may_reason and start.startswith(_THINK):
            self._state = self._in_reasoning
            return start.removeprefix(_THINK)
        if not start or (self._may_reason and _THINK.startswith(start)):
            self._held.append(start if self._trim else text)
            return ""
        if self._tools and start.startswith("{"):
            self._begin_call("")
        else:
            self._begin_content()
        return start if self._trim else text

    def _in_reasoning(self, text: str, token: Token) -> str:
        before, marker, rest = self._markers.scan(text)
        if words := before.rstrip():
            token.reasoning += "".join(self._held) + words if self._reasoned else words.lstrip()
            self._held = []
            self._reasoned = True
        self._held.append(before[len(words) :])
        if marker:
            self._held = []
            self._state = self._at_start
            self._may_reason = False
            self._trim = True
        return rest

    def _begin_content(self) -> None:
        self._state = self._in_content
        self._markers = Markers([_CALL, _MISTRAL, _PYTHON] if self._tools else [])

    def _in_content(self, text: str, token: Token) -> str:
        before, marker, rest = self._markers.scan(text) if self._tools else (text, None, "")
        if self._trim:
            before = before.lstrip()
            self._trim = not before
        token.text += before
        if marker:
            self._begin_call(marker)
        return rest

    def _begin_call(self, opening: str) -> None:
        self._state = self._in_call
        self._opening = opening
        self._markers = Markers([_END_CALL] if opening == _CALL else [])

    def _in_call(self, text: str, token: Token) -> str:
        before, marker, rest = self._markers.scan(text)
        self._held.append(before)
        if marker:
            self._finish_call("".join(self._held), marker, token)
            self._held = []
            self._begin_content()
        return rest

    def _finish_call(self, body: str, closing: str, token: Token) -> None:
        calls = _parse_calls(body, names_first=self._opening == _MISTRAL)
        # Bare JSON is a call only if it names a tool.
        if not calls or (not self._opening and any(name not in self._tools for name, _ in calls)):
            token.text += self._opening + body + closing
            return
        self._trim = True
        for name, arguments in calls:
            self._calls += 1
            # Mistral's templates accept only nine letters and digits.
            identity = hashlib.sha256(f"{self._seed}:{self._calls}:{body!a}".encode()).hexdigest()[:9]
            token.tool_calls.append(ToolCall(id=identity, name=name, arguments=arguments))


def _parse_calls(text: str, names_first: bool) -> list[tuple[str, dict[str, Any]]]:
    calls = []
    at = 0
    try:
        while (gap := _BETWEEN_CALLS.match(text, at)) and gap.end() < len(text):
            named = _NAME_FIRST.match(text, gap.end()) if names_first else None
            value, at = _DECODER.raw_decode(text, (named or gap).end())
            values = (
                [{"name": named[1], "arguments": value}] if named else value if isinstance(value, list) else [value]
            )
            for call in values:
                arguments = call.get("arguments", call.get("parameters", {}))
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                if not isinstance(call["name"], str) or not isinstance(arguments, dict):
                    return []
                calls.append((call["name"], arguments))
    except (ValueError, KeyError, AttributeError, RecursionError):
        return []
    return calls
