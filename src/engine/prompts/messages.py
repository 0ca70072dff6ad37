"""Brings messages in OpenAI's shape into the one that chat templates read."""

import contextlib
import json
import reprlib
from typing import Any

from ...errors import InvalidRequest

_ROLES = ("system", "user", "assistant", "tool")
_TOOL_GUIDE = (
    "You can call these functions:\n{tools}\n\nTo call one, write:\n"
    '<tool_call>\n{{"name": "the function\'s name", "arguments": {{its arguments}}}}\n</tool_call>'
)


def normalize(messages: list[Any], template: str) -> list[dict[str, Any]]:
    """Content becomes one string, and a call's arguments an object."""
    result = []
    for number, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
            raise InvalidRequest(
                f"Message {number} must be a dict with a role and content, not {reprlib.repr(message)}."
            )
        if role not in _ROLES and f"'{role}'" not in template and f'"{role}"' not in template:
            if role != "developer":
                raise InvalidRequest(f"Message {number} has the role {role[:40]!r}. Use one of {', '.join(_ROLES)}.")
            role = "system"
        clean = {name: value for name, value in message.items() if value is not None and value != []}
        if "content" not in clean and role != "assistant":
            raise InvalidRequest(f"Message {number} has no content.")
        clean |= {"role": role, "content": _text(clean.get("content", ""), number)}
        if "tool_calls" in clean:
            clean["tool_calls"] = _calls(clean["tool_calls"], number)
        result.append(clean)
    return result


def _text(content: Any, number: int) -> str:
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidRequest(f"The content of message {number} must be text, not {reprlib.repr(content)}.")
    return "".join(texts)


def _calls(calls: Any, number: int) -> list[dict[str, Any]]:
    result = []
    listed: list[Any] = calls if isinstance(calls, list) else [None]
    for call in listed:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InvalidRequest(f"Each of the tool_calls of message {number} needs a function with a name.")
        arguments: Any = function.get("arguments") or {}
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            arguments = json.loads(arguments)
        result.append({**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return result


def spell_out_tools(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that knows nothing of tools: writes them, calls and results as text, in Hermes' format."""
    result: list[dict[str, Any]] = []
    for message, previous in zip(messages, [{}, *messages]):
        content = message["content"]
        if message["role"] == "tool":
            content = f"<tool_response>\n{content}\n</tool_response>"
            if previous.get("role") == "tool":
                content = f"{result.pop()['content']}\n{content}"
            message = {"role": "user"}
        calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", [])]
        result.append({**message, "content": "\n".join(filter(None, [content, *calls]))})
    if tools:
        # Not as a system message of its own: some templates refuse those.
        guide, first = _TOOL_GUIDE.format(tools="\n".join(_json(tool["function"]) for tool in tools)), result[0]
        parts = (first["content"], guide) if first["role"] == "system" else (guide, first["content"])
        first["content"] = "\n\n".join(parts)
    return result


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def turn_starts(messages: list[dict[str, Any]]) -> tuple[int, list[int]]:
    """How many system messages come first, and each place from which the rest is whole turns."""
    system = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    return system, [at for at in range(system + 1, len(messages)) if messages[at]["role"] == "user"]
