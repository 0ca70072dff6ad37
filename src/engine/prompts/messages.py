"""This module converts messages from OpenAI's format to the form that chat templates expect."""

import contextlib
import json
import reprlib
from typing import Any

from ...errors import InvalidRequest

_ROLES = ("system", "user", "assistant", "tool")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_MEDIA = {"image": "an image", "audio": "audio", "video": "a video", "file": "a file"}


def normalize(messages: list[Any], template: str) -> list[dict[str, Any]]:
    """Makes each content a string, moves reasoning to `reasoning_content`, and parses tool call arguments."""
    result = []
    for number, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
            raise InvalidRequest(
                f"Message {number} must be a dict with a role and content, not {reprlib.repr(message)}."
            )
        if role == "function":  # OpenAI's older name for the role
            role = "tool"
        if role not in _ROLES and f"'{role}'" not in template and f'"{role}"' not in template:
            if role != "developer":
                raise InvalidRequest(f"Message {number} has the role {role[:40]!r}. Use one of {', '.join(_ROLES)}.")
            role = "system"
        clean = {name: value for name, value in message.items() if value is not None and value != []}
        if "content" not in clean and role != "assistant":
            raise InvalidRequest(f"Message {number} has no content.")
        if clean.get("images"):  # Ollama's field for images
            clean["content"] = [{"type": "image"}]
        content, thoughts = _content(clean.get("content", clean.get("refusal", "")), number)
        clean |= {"role": role, "content": content}
        reasonings = [thoughts, *(clean[name] for name in _REASONING_FIELDS if isinstance(clean.get(name), str))]
        if any(reasonings):
            clean["reasoning_content"] = next(filter(None, reasonings))
        if "function_call" in clean:
            clean.setdefault("tool_calls", [clean.pop("function_call")])
        if "tool_calls" in clean:
            clean["tool_calls"] = _calls(clean["tool_calls"], number)
        result.append(clean)
    return result


def _content(content: Any, number: int) -> tuple[str, str]:
    """Returns a message's text and its reasoning, each joined from the content's parts."""
    texts: list[str] = []
    thoughts: list[str] = []
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type") if isinstance(part, dict) else None
        if medium := next((name for name in _MEDIA if name in str(kind)), None):
            raise InvalidRequest(
                f"Message {number} has {_MEDIA[medium]}, and headrace takes only text. Of a multimodal model it runs "
                "the text model alone."
            )
        text = part.get(kind if kind in ("refusal", "thinking") else "text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise InvalidRequest(f"The content of message {number} must be text, not {reprlib.repr(content)}.")
        (thoughts if kind == "thinking" else texts).append(text)
    return "".join(texts), "".join(thoughts)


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


def turn_starts(messages: list[dict[str, Any]]) -> tuple[int, list[int]]:
    """Returns the number of leading system messages, and the index at which each turn after the first begins."""
    system = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    return system, [at for at in range(system + 1, len(messages)) if messages[at]["role"] == "user"]
