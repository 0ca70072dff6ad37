"""This module reads a request to the Messages API, by rewriting it as a chat completion."""

import json
import reprlib
from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from ....engine.prompts.intake import map_strings
from ....errors import InvalidRequest
from ..bodies import Json, convert
from ..generation import Generation
from ..openai.completions_input import read_chat_completion
from ..openai.fields import split_fields
from .messages_output import MessageWriter

# These tell Anthropic's service how to handle a request. Every prefix is cached here, and no context is edited.
_IGNORED = (
    "cache_control", "inference_geo", "speed", "diagnostics", "billing_policy", "betas", "context_management",
    "user_profile_id", "workspace_id", "server_timeout_minutes", "anthropic_version",
)  # fmt: skip
_HOSTED = ("container", "mcp_servers", "compaction", "thread", "resumption")
_ONLY_IN_CHAT = (
    "n", "logprobs", "top_logprobs", "functions", "function_call", "response_format", "max_completion_tokens", "stop",
)  # fmt: skip
_ADVICE = {"type": "The only tools here are those with an input_schema, which the client runs."}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class _Tool(Struct):
    name: str
    input_schema: Json | None = None
    description: str | None = None
    type: Literal["custom"] | None = None
    input_examples: list[Any] | None = None
    allowed_callers: list[str] | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Format | None = None


class _Body(Struct):
    """Any field that is not declared here is a sampling option."""

    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[Json] = ""
    stop_sequences: list[str] = []
    tools: list[Any] = []
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig = field(default_factory=_OutputConfig)
    output_format: _Format | None = None  # the older form of output_config.format


class _Text(Struct):
    text: str


class _Source(Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""


class _Sourced(Struct):
    source: _Source
    title: str | None = None
    context: str | None = None


class _Thought(Struct):
    thinking: str


class _ToolUse(Struct):
    id: str
    name: str
    input: Json


class _ToolResult(Struct):
    tool_use_id: str
    content: str | list[Json] | None = None
    is_error: bool | None = None


def read_message(body: Json) -> Generation:
    if body.get("max_tokens") is None:
        raise InvalidRequest("max_tokens is required.")
    return read_message_to_count(body)


def read_message_to_count(body: Json) -> Generation:
    fields, chat = split_fields({name: value for name, value in body.items() if name not in _IGNORED}, _Body, {})
    for name in (*_HOSTED, *_ONLY_IN_CHAT):
        if chat.pop(name, None):
            raise InvalidRequest(f"{name} is not supported here.")
    messages = _messages(fields)
    translated: Json = {"messages": messages, "stop": fields.stop_sequences, **_tools(fields), **_thinking(fields)}
    if output := fields.output_config.format or fields.output_format:
        translated["response_format"] = {"type": "json_schema", "json_schema": {"schema": output.schema}}
    if messages[-1]["role"] == "assistant":
        translated["continue_final_message"] = True
    return replace(read_chat_completion(translated | chat), make_writer=MessageWriter)


def _thinking(fields: _Body) -> Json:
    """As in Anthropic's service, a model thinks only if it is asked to."""
    thinking = fields.thinking
    if not thinking or thinking.type == "disabled":
        return {"reasoning_effort": "none", "max_reasoning_tokens": 0}
    return {"reasoning_effort": fields.output_config.effort or "medium", "max_reasoning_tokens": thinking.budget_tokens}


def _tools(fields: _Body) -> Json:
    options: Json = {"tools": [_function(tool, f"tools[{n}]") for n, tool in enumerate(fields.tools)] or None}
    if (choice := fields.tool_choice) and (fields.tools or choice.type not in ("auto", "none")):
        if not fields.tools:
            raise InvalidRequest(f'A tool_choice of the type "{choice.type}" needs tools.')
        if choice.type == "tool" and choice.name not in (tool["function"]["name"] for tool in options["tools"]):
            raise InvalidRequest('A tool_choice of the type "tool" needs the name of one of the tools.')
        options["tool_choice"] = _CHOICES.get(choice.type) or {"type": "function", "function": {"name": choice.name}}
        if choice.disable_parallel_tool_use is not None:
            options["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    return options


def _function(given: Any, path: str) -> Json:
    tool = convert(given, _Tool, path, _ADVICE)
    if tool.input_schema is None:
        raise InvalidRequest(f"{path} has no input_schema.")
    if tool.allowed_callers and "direct" not in tool.allowed_callers:
        raise InvalidRequest(f'{path}.allowed_callers must have "direct", since this server runs no programs.')
    examples = f"Example inputs: {json.dumps(map_strings(tool.input_examples, str))}" if tool.input_examples else None
    function: Json = {"name": tool.name, "parameters": tool.input_schema}
    if description := "\n\n".join(filter(None, [tool.description, examples])):
        function["description"] = description
    return {"type": "function", "function": function}


def _messages(fields: _Body) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": _content(fields.system, "system")}] if fields.system else []
    for number, message in enumerate(fields.messages):
        path = f"messages[{number}].content"
        blocks = [{"type": "text", "text": message.content}] if isinstance(message.content, str) else message.content
        located = [(block, f"{path}[{index}]") for index, block in enumerate(blocks)]
        if message.role == "assistant":
            messages.append(_assistant_message(located))
            continue
        results = [_tool_message(block, at) for block, at in located if block.get("type") == "tool_result"]
        parts = [part for block, at in located if block.get("type") != "tool_result" for part in _parts(block, at)]
        messages += results
        if parts or not results:
            messages.append({"role": message.role, "content": _simplified(parts)})
    return messages


def _assistant_message(located: list[tuple[Json, str]]) -> Json:
    parts, thoughts, calls = [], [], []
    for block, path in located:
        match block.get("type"):
            case "thinking":
                thoughts.append(convert(block, _Thought, path).thinking)
            case "redacted_thinking":  # only Anthropic can read it
                pass
            case "tool_use":
                call = convert(block, _ToolUse, path)
                calls.append({"id": call.id, "function": {"name": call.name, "arguments": call.input}})
            case _:
                parts += _parts(block, path)
    optional = {"reasoning_content": "\n\n".join(thoughts), "tool_calls": calls}
    return {"role": "assistant", "content": _simplified(parts)} | {
        name: each for name, each in optional.items() if each
    }


def _tool_message(block: Json, path: str) -> Json:
    result = convert(block, _ToolResult, path)
    content = _content(result.content or "", f"{path}.content")
    if result.is_error:  # chat templates have no such flag
        content = f"Error: {content}" if isinstance(content, str) else [{"type": "text", "text": "Error:"}, *content]
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}


def _content(given: str | list[Json], path: str) -> str | list[Json]:
    if isinstance(given, str):
        return given
    return _simplified([part for index, block in enumerate(given) for part in _parts(block, f"{path}[{index}]")])


def _simplified(parts: list[Json]) -> str | list[Json]:
    return "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _parts(block: Json, path: str) -> list[Json]:
    match block.get("type"):
        case "text":
            return [{"type": "text", "text": convert(block, _Text, path).text}]
        case "image":
            source = convert(block, _Sourced, path).source
            if source.type not in ("base64", "url"):
                raise InvalidRequest(f'{path}.source must have the type "base64", since this server keeps no files.')
            url = source.url if source.type == "url" else f"data:{source.media_type};base64,{source.data}"
            return [{"type": "image_url", "image_url": {"url": url}}]
        case "document":
            document = convert(block, _Sourced, path)
            if document.source.type != "text":
                raise InvalidRequest(f'{path}.source must have the type "text". Send a PDF as its text or as images.')
            text = "\n".join(filter(None, [document.title, document.context, document.source.data]))
            return [{"type": "text", "text": text}]
    raise InvalidRequest(f"{path} has the type {reprlib.repr(block.get('type'))}, which is not supported there.")
