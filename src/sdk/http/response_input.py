"""A request to the Responses API, as the chat completion that answers it."""

import reprlib
from typing import Any

from ...errors import InvalidRequest
from .completions import Call

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt", "context_management")
_HARMLESS_INCLUDES = {"reasoning.encrypted_content"}  # the reasoning comes back as plain text anyway


def chat_call(body: dict[str, Any]) -> Call:
    options = {name: value for name, value in body.items() if value is not None}
    for name in _STATEFUL:
        if options.pop(name, None):
            raise InvalidRequest(f"This server keeps no state, so it takes no {name}. Send the whole input each time.")
    include = options.pop("include", [])
    if options.pop("top_logprobs", 0) or not isinstance(include, list) or set(map(str, include)) - _HARMLESS_INCLUDES:
        raise InvalidRequest("Responses include nothing extra here. For log-probabilities, use chat completions.")
    options.pop("max_tool_calls", None)  # it limits only hosted tools
    options["messages"] = _messages(options.pop("instructions", None), options.pop("input", None))
    options["max_tokens"] = options.pop("max_output_tokens", None)
    options["truncate"] = options.pop("truncation", "disabled") == "auto"
    options["reasoning_effort"] = _object(options.pop("reasoning", {}), "reasoning").get("effort")
    if shape := _object(options.pop("text", {}), "text").get("format"):
        options["response_format"] = {"type": _object(shape, "text.format").get("type"), "json_schema": shape}
    options["tools"] = [_function(tool) for tool in _list(options.pop("tools", []), "tools")] or None
    choice = options.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        options["tool_choice"] = {"allowed_tools": choice}
    if options.get("n", 1) != 1:
        raise InvalidRequest("A response has one output, so n is not supported.")
    return Call("/chat/completions", options)


def _object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidRequest(f"{name} must be an object, not {reprlib.repr(value)}.")
    return value


def _list(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list):
        raise InvalidRequest(f"{name} must be a list, not {reprlib.repr(value)}.")
    return value


def _function(tool: Any) -> dict[str, Any]:
    if _object(tool, "A tool").get("type") != "function":
        raise InvalidRequest(f"The only tools here are functions, not {reprlib.repr(tool.get('type'))}.")
    return {name: tool[name] for name in ("name", "description", "parameters") if tool.get(name) is not None}


def _messages(instructions: Any, given: Any) -> list[dict[str, Any]]:
    """An assistant's turn comes as several items: its reasoning, its text and each call."""
    messages: list[dict[str, Any]] = [{"role": "system", "content": instructions}] if instructions else []

    def turn(field: str) -> dict[str, Any]:
        """The assistant's message that this field belongs to."""
        last = messages[-1] if messages else {}
        is_full = field != "tool_calls" and bool({field, "content"} & last.keys())
        if last.get("role") != "assistant" or is_full:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in [{"role": "user", "content": given}] if isinstance(given, str) else _list(given, "input"):
        match _object(item, "An item of input").get("type") or "message":
            case "message" if item.get("role") == "assistant":
                turn("content")["content"] = item.get("content")
            case "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            case "reasoning":
                parts = _list(item.get("content") or item.get("summary") or [], "The content of reasoning")
                texts = [str(_object(part, "A part of reasoning").get("text", "")) for part in parts]
                turn("reasoning_content")["reasoning_content"] = "".join(texts)
            case "function_call":
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                turn("tool_calls").setdefault("tool_calls", []).append(
                    {"id": item.get("call_id"), "function": function}
                )
            case "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
            case kind:
                raise InvalidRequest(f"Input of the type {reprlib.repr(kind)} is not supported. Send the items whole.")
    return messages
