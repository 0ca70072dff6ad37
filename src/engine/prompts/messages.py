"""This module converts messages from OpenAI's format to the form that chat templates expect."""

import contextlib
import json
import reprlib
from typing import Any

from ...content import HOW_TO_PASS
from ...errors import InvalidRequest
from ..images.marks import mark
from ..images.parts import GivenImage

Message = dict[str, Any]

INSTRUCTION_ROLES = ("system", "developer")
_ROLES = ("system", "user", "assistant", "tool")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_ARGUMENT_KEYS = ("arguments", "args", "parameters", "input")  # OpenAI's, LangChain's, Llama's and Anthropic's
_OTHER_CALL_KEYS = ("function", "extra_content", "provider_specific_fields", "cache_control")
_MISNAMED_CALLS = ("tool_call", "toolCall", "toolCalls", "function_calls", "functionCall")
_IMAGE_KEYS = ("images", "image", "image_url")  # the first is Ollama's
_MEDIA = {"audio": "audio", "video": "a video", "file": "a file"}


def normalize(messages: list[Any], template: str) -> tuple[list[Message], list[GivenImage]]:
    """Makes each content a string, moves reasoning to `reasoning_content`, and parses tool call arguments.

    An image leaves a mark in the content, with its index in the list that is returned.
    """
    result = []
    images: list[GivenImage] = []
    for number, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
            raise InvalidRequest(
                f"Message {number} must be a dict with a role and content, not {reprlib.repr(message)}."
            )
        if role == "function":  # OpenAI's older name for the role
            role = "tool"
        if role not in _ROLES and not has_literal(template, role):
            if role != "developer":
                raise InvalidRequest(f"Message {number} has the role {role[:40]!r}. Use one of {', '.join(_ROLES)}.")
            role = "system"
        clean = {name: value for name, value in message.items() if value is not None and value != []}
        # A tool that returns nothing has an empty result, however a client spells that.
        is_empty = message.get("content") == [] or (role == "tool" and "content" in message)
        if "content" not in clean and role != "assistant" and not is_empty:
            raise InvalidRequest(f"Message {number} has no content.")
        if misplaced := next(filter(clean.get, _IMAGE_KEYS), None):
            raise InvalidRequest(f"Message {number} has the unknown key {misplaced!r}. {HOW_TO_PASS}")
        content, thoughts = _content(clean.get("content", ""), number, images)
        clean |= {"role": role, "content": _join([content, _content(clean.get("refusal", ""), number, images)[0]])}
        reasonings = [thoughts, *(clean[name] for name in _REASONING_FIELDS if isinstance(clean.get(name), str))]
        if any(reasonings):
            clean["reasoning_content"] = next(filter(None, reasonings))
        elif not isinstance(clean.get("reasoning_content", ""), str):
            raise InvalidRequest(f"The reasoning_content of message {number} must be text.")
        if misnamed := next(filter(clean.get, _MISNAMED_CALLS), None):
            raise InvalidRequest(f"Message {number} has the unknown key {misnamed!r}. Put its calls in tool_calls.")
        if "function_call" in clean:
            clean.setdefault("tool_calls", [clean.pop("function_call")])
        if "tool_calls" in clean:
            if role in ("user", "tool", *INSTRUCTION_ROLES):
                raise InvalidRequest(f"Message {number} has tool_calls, which only an assistant's message may have.")
            clean["tool_calls"] = _calls(clean["tool_calls"], number)
        result.append(clean)
    return result, images


def _content(content: Any, number: int, images: list[GivenImage]) -> tuple[str, str]:
    """Returns a message's text and its reasoning, each joined from the content's parts."""
    written: list[str] = []  # up to the last image
    texts: list[str] = []
    thoughts: list[str] = []
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "image" and isinstance(part.get("image"), GivenImage):
            written += [_join(texts), mark(len(images))]
            images.append(part["image"])
            texts.clear()
            continue
        if "image" in str(kind):
            raise InvalidRequest(f"Message {number} has a part of the unknown type {reprlib.repr(kind)}. {HOW_TO_PASS}")
        if medium := next((name for name in _MEDIA if name in str(kind)), None):
            raise InvalidRequest(f"Message {number} has {_MEDIA[medium]}, and headrace takes only text and images.")
        text = part.get(kind if kind in ("refusal", "thinking") else "text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise InvalidRequest(f"The content of message {number} must be text, not {reprlib.repr(content)}.")
        (thoughts if kind == "thinking" else texts).append(text)
    return "".join([*written, _join(texts)]), _join(thoughts)


def _join(parts: list[str]) -> str:
    """Joins texts, with a newline between two that would otherwise run together."""
    pieces: list[str] = []
    for part in filter(None, parts):
        if pieces and not pieces[-1][-1].isspace() and not part[0].isspace():
            pieces.append("\n")
        pieces.append(part)
    return "".join(pieces)


def _calls(calls: Any, number: int) -> list[dict[str, Any]]:
    result = []
    listed: list[Any] = calls if isinstance(calls, list) else [None]
    for call in listed:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InvalidRequest(f"Each of the tool_calls of message {number} needs a function with a name.")
        arguments = _arguments([*function.items(), *call.items()], number)
        result.append({**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return result


def _arguments(fields: list[tuple[Any, Any]], number: int) -> Any:
    """Returns a call's arguments. Any that went unnoticed would show the model a call that had none."""
    given = {key: parsed for key, value in fields if key in _ARGUMENT_KEYS and (parsed := _parsed(value)) != {}}
    arguments: Any = next(iter(given.values()), {})
    if any(value is not arguments and value != arguments for value in given.values()):
        raise InvalidRequest(f"A call in message {number} has different arguments under {' and '.join(given)}.")
    if not any(key in _ARGUMENT_KEYS and value is not None for key, value in fields):
        for key, value in fields:
            if key not in _OTHER_CALL_KEYS and isinstance(parsed := _parsed(value), dict | list) and parsed:
                raise InvalidRequest(
                    f"A call in message {number} has no arguments, and has the unknown key {reprlib.repr(key)}. Put "
                    'its arguments under "arguments".'
                )
    return arguments


def _parsed(arguments: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(arguments)
    return arguments or {}


def calls_of(message: Message) -> list[dict[str, Any]]:
    calls: list[dict[str, Any]] = message.get("tool_calls", [])
    return calls


def has_literal(template: str, word: str) -> bool:
    return f"'{word}'" in template or f'"{word}"' in template


def count_instructions(messages: list[Message]) -> int:
    """Returns the number of system and developer messages at the start."""
    return next((at for at, message in enumerate(messages) if message["role"] not in INSTRUCTION_ROLES), len(messages))
