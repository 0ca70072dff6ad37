"""This module reads a request to the Responses API, by rewriting it as a chat completion."""

import reprlib
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from msgspec import Struct, field, structs

from ....errors import InvalidRequest
from ..bodies import Json, convert
from ..generation import Generation
from .completions_input import JsonSchema, read_chat_completion
from .fields import split_fields
from .responses_output import ResponseWriter

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt", "context_management")
_ADVICE = {
    "include": "Responses include nothing extra here. For logprobs, use chat completions.",
    "n": "A response has one output.",
    "tools": "The only tools here are functions.",
}


class _Tool(Struct):
    type: Literal["function"]
    name: str
    description: Any = None
    parameters: Any = None


class _Format(JsonSchema, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]


class _Text(Struct):
    format: Any = None


class _Reasoning(Struct):
    effort: Any = None


class _Body(Struct):
    """Any field that is not declared here is read as a chat completion's."""

    input: str | list[dict[str, Any]]
    instructions: Any = None
    max_output_tokens: Any = None
    truncation: Any = "disabled"
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    text: _Text = field(default_factory=_Text)
    tools: list[_Tool] = field(default_factory=list)
    n: Literal[1] = 1
    top_logprobs: Any = 0
    include: tuple[Literal["reasoning.encrypted_content"], ...] = ()  # the reasoning comes as plain text anyway
    max_tool_calls: Any = None  # ignored, since it limits only hosted tools


class _TextPart(Struct):
    text: Any = ""


def read_response(body: Json) -> Generation:
    fields, chat = split_fields(body, _Body, _ADVICE)
    for name in _STATEFUL:
        if chat.pop(name, None):
            raise InvalidRequest(f"This server keeps no state, so it takes no {name}. Send the whole input each time.")
    if fields.top_logprobs:
        raise InvalidRequest("top_logprobs is not supported here. For logprobs, use chat completions.")
    chat |= {
        "messages": _messages(fields),
        "max_tokens": fields.max_output_tokens,
        "truncate": fields.truncation == "auto",
        "reasoning_effort": fields.reasoning.effort,
        "tools": [_function(tool) for tool in fields.tools] or None,
    }
    if fields.text.format:
        wanted = convert(fields.text.format, _Format, "text.format")
        chat["response_format"] = {"type": wanted.type, "json_schema": {"schema": wanted.schema}}
    match chat.get("tool_choice"):
        case {"type": "allowed_tools"} as allowed:
            chat["tool_choice"] = {"allowed_tools": allowed}
    return replace(read_chat_completion(chat), make_writer=partial(ResponseWriter, body))


def _function(tool: _Tool) -> Json:
    return {name: value for name, value in structs.asdict(tool).items() if name != "type" and value is not None}


def _messages(fields: _Body) -> list[Json]:
    """An assistant's turn comes as several items (its reasoning, its text and each call), which make one message.

    The engine checks the messages, so an item's values are copied as they are.
    """
    messages: list[Json] = [{"role": "system", "content": fields.instructions}] if fields.instructions else []
    items: list[Json] = [{"role": "user", "content": fields.input}] if isinstance(fields.input, str) else fields.input
    for number, item in enumerate(items):
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                _assistant_message(messages, unless_it_has={"content"})["content"] = item.get("content")
            case "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            case "reasoning":
                name = "content" if item.get("content") else "summary"
                parts = convert(item.get(name) or [], list[_TextPart], f"input[{number}].{name}")
                message = _assistant_message(messages, unless_it_has={"content", "reasoning_content"})
                message["reasoning_content"] = "".join(str(part.text) for part in parts)
            case "function_call":
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                calls = _assistant_message(messages, unless_it_has=set()).setdefault("tool_calls", [])
                calls.append({"id": item.get("call_id"), "function": function})
            case "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
            case kind:
                raise InvalidRequest(
                    f"input[{number}] has the type {reprlib.repr(kind)}, which is not supported. Send the items whole."
                )
    return messages


def _assistant_message(messages: list[Json], unless_it_has: set[str]) -> Json:
    """Returns the last message if it is an assistant's that the item can join, and otherwise appends a new one."""
    if not messages or messages[-1]["role"] != "assistant" or unless_it_has & messages[-1].keys():
        messages.append({"role": "assistant"})
    return messages[-1]
