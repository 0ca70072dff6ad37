"""This module reads a request to the Responses API, by rewriting it as a chat completion."""

import reprlib
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from msgspec import Struct, field

from ....errors import InvalidRequest
from ..bodies import Json, convert
from ..generation import Generation
from .completions_input import JsonSchema, read_chat_completion
from .fields import split_fields
from .responses_output import ResponseWriter, echoed_fields
from .tools import ToolName, Tools, past_call

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt", "context_management")
_ONLY_IN_CHAT = ("messages", "logprobs", "top_logprobs", "functions")
_ADVICE = {
    "include": "Responses include nothing extra here. For logprobs, use chat completions.",
    "n": "A response has one output.",
}


class _Format(JsonSchema, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]


class _Text(Struct, forbid_unknown_fields=True):
    format: Any = None
    verbosity: Any = None


class _Reasoning(Struct, forbid_unknown_fields=True):
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None
    summary: Any = None  # ignored, since the reply has the reasoning itself
    generate_summary: Any = None


class _Body(Struct):
    """Any field that is not declared here is read as a chat completion's."""

    input: str | list[Json]
    instructions: Any = None
    max_output_tokens: Any = None
    truncation: Literal["auto", "disabled"] | None = None
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    text: _Text = field(default_factory=_Text)
    tools: list[Any] = []
    n: Literal[1] = 1
    include: tuple[Literal["reasoning.encrypted_content"], ...] = ()  # the reasoning comes as plain text anyway
    max_tool_calls: Any = None  # ignored, since it limits only hosted tools


class _TextPart(Struct):
    text: str = ""


class _Call(Struct):
    name: str
    namespace: str | None = None
    call_id: Any = None
    arguments: Any = None
    input: str = ""


def read_response(body: Json) -> Generation:
    fields, chat = split_fields(body, _Body, _ADVICE)
    for name in _STATEFUL:
        if chat.pop(name, None):
            raise InvalidRequest(f"This server keeps no state, so it takes no {name}. Send the whole input each time.")
    for name in _ONLY_IN_CHAT:
        if chat.pop(name, None):
            raise InvalidRequest(f"{name} is not supported here. Use chat completions for it.")
    tools = Tools()
    tools.add_response_tools(fields.tools, "tools")
    translated = {
        "messages": _messages(fields, tools),
        "max_completion_tokens": fields.max_output_tokens,
        "truncate": fields.truncation and fields.truncation == "auto",
        "reasoning_effort": fields.reasoning.effort,
        "tools": tools.functions or None,
        "tool_choice": tools.choice(chat.get("tool_choice")),
    }
    if fields.text.format:
        wanted = convert(fields.text.format, _Format, "text.format")
        translated["response_format"] = {"type": wanted.type, "json_schema": {"schema": wanted.schema}}
    generation = read_chat_completion(chat | {name: value for name, value in translated.items() if value is not None})
    return replace(generation, make_writer=partial(ResponseWriter, echoed_fields(body), tools))


def _messages(fields: _Body, tools: Tools) -> list[Json]:
    """An assistant's turn comes as several items (its reasoning, its text and each call), which make one message.

    The engine checks the messages, so an item's values are copied as they are. Items may also add to `tools`.
    """
    messages: list[Json] = [{"role": "system", "content": fields.instructions}] if fields.instructions else []
    items: list[Json] = [{"role": "user", "content": fields.input}] if isinstance(fields.input, str) else fields.input
    reasoning_from = 0
    if fields.reasoning.context == "current_turn":
        reasoning_from = max((number for number, item in enumerate(items) if item.get("role") == "user"), default=0)
    for number, item in enumerate(items):
        path = f"input[{number}]"
        match kind := item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message"):
            case "message" if item.get("role") == "assistant":
                _assistant_message(messages, unless_it_has={"content"})["content"] = item.get("content")
            case "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            case "reasoning":
                if (text := _reasoning(item, path)) and number >= reasoning_from:
                    message = _assistant_message(messages, unless_it_has={"content", "reasoning_content"})
                    message["reasoning_content"] = text
            case "function_call" | "custom_tool_call":
                call = convert(item, _Call, path)
                tool = ToolName(call.name, call.namespace, is_custom=kind == "custom_tool_call")
                calls = _assistant_message(messages, unless_it_has=set()).setdefault("tool_calls", [])
                calls.append(past_call(call.call_id, tool, call.input if tool.is_custom else call.arguments))
            case "function_call_output" | "custom_tool_call_output":
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
            case "additional_tools":
                tools.add_response_tools(convert(item.get("tools"), list[Any], f"{path}.tools"), f"{path}.tools")
            case _:
                raise InvalidRequest(
                    f"{path} has the type {reprlib.repr(kind)}, which is not supported. Send whole messages, "
                    "reasoning, and the calls and outputs of functions and custom tools."
                )
    return messages


def _reasoning(item: Json, path: str) -> str:
    name, separator = ("content", "") if item.get("content") else ("summary", "\n\n")
    return separator.join(part.text for part in convert(item.get(name) or [], list[_TextPart], f"{path}.{name}"))


def _assistant_message(messages: list[Json], unless_it_has: set[str]) -> Json:
    """Returns the last message if it is an assistant's that the item can join, and otherwise appends a new one."""
    if not messages or messages[-1]["role"] != "assistant" or unless_it_has & messages[-1].keys():
        messages.append({"role": "assistant"})
    return messages[-1]
