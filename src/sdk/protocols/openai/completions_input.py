"""This module reads the body of a chat completion or a text completion."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from ....errors import InvalidRequest
from ....params import SamplingParams, merge
from ..bodies import Json
from ..generation import Generation, ReplyContext, ReplyWriter
from .completions_output import ChatCompletionWriter, TextCompletionWriter, WriterOptions
from .fields import split_fields
from .tools import ToolName, Tools, past_call

MAX_CHOICES = 4096
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # gpt-oss knows low, medium and high
_ITEMS_AT_ONCE = 4096
_ADVICE = {
    "modalities": 'The only modalities that this engine writes are ["text"].',
    "suffix": "Write the model's fill-in-the-middle tokens into the prompt instead.",
    "response_format": 'It must have the type "text", "json_object", or "json_schema" with a schema.',
}


class JsonSchema(Struct):
    schema: Any = None


class _TextFormat(Struct, tag="text"): ...


class _JsonObjectFormat(Struct, tag="json_object"): ...


class _JsonSchemaFormat(Struct, tag="json_schema"):
    json_schema: JsonSchema


class _CacheOptions(Struct):
    prewarm: bool | None = None


class _Body(Struct, kw_only=True):
    """Any field that is not declared here is a sampling option."""

    n: Annotated[int, Meta(ge=1)] = 1
    best_of: Any = None
    stream: Any = False
    stream_options: Any = None
    echo: Any = False
    modalities: tuple[Literal["text"]] = ("text",)
    response_format: _TextFormat | _JsonObjectFormat | _JsonSchemaFormat | None = None
    reasoning_effort: str = ""
    max_completion_tokens: Any = None
    chat_template_kwargs: Json | None = None
    template_kwargs: Json | None = None
    prompt_cache_key: Annotated[str, Meta(max_length=1024)] = ""
    prompt_cache_options: _CacheOptions = field(default_factory=_CacheOptions)
    functions: Any = None  # the older form of `tools`
    function_call: Any = None  # the older form of `tool_choice`


class _ChatBody(_Body):
    messages: list[Any]
    tools: list[Any] | None = None


class _TextBody(_Body):
    prompt: str | list[Any]
    suffix: Literal[""] = ""


def read_chat_completion(body: Json) -> Generation:
    fields, options = split_fields(body, _ChatBody, _ADVICE)
    tools = Tools()
    if fields.tools is not None:
        tools.add_chat_tools(fields.tools)
        options["tools"] = tools.functions
    if "tool_choice" in options:
        options["tool_choice"] = tools.choice(options["tool_choice"])
    messages = [_message(message, number) for number, message in enumerate(fields.messages)]
    return _generation(fields, [messages], options, partial(ChatCompletionWriter, tools))


def _message(message: Any, number: int) -> Any:
    """Rewrites what only OpenAI's service understands. The engine checks the rest."""
    match message:
        case {"audio": dict()}:
            raise InvalidRequest(f"messages[{number}].audio refers to stored audio, and this server keeps no state.")
        case {"tool_calls": list(calls)}:
            return message | {"tool_calls": list(map(_call, calls))}
    return message


def _call(call: Any) -> Any:
    match call:
        case {"type": "custom", "custom": {"name": str(name), "input": text}}:
            return past_call(call.get("id"), ToolName(name, is_custom=True), text)
    return call


def read_text_completion(body: Json) -> Generation:
    fields, options = split_fields(body, _TextBody, _ADVICE)
    prompts: list[Any] = [fields.prompt]
    if isinstance(fields.prompt, list) and fields.prompt and not isinstance(fields.prompt[0], int):
        prompts = fields.prompt
    if options.get("logprobs", False) is not False:  # here it is a count of the likeliest tokens, and may be 0
        count = options.get("top_logprobs", 1) if options["logprobs"] is True else options["logprobs"]
        options |= {"logprobs": True, "top_logprobs": count, "prompt_logprobs": bool(fields.echo)}
    return _generation(fields, prompts, {"max_tokens": 16} | options, partial(TextCompletionWriter, prompts))


def read_batch_request(url: str, body: Any) -> Generation:
    """Reads the `url` and `body` of a line of an OpenAI Batch file."""
    if not url.endswith("/completions") or not isinstance(body, dict):
        raise InvalidRequest(f"Expected a JSON body for /v1/chat/completions or /v1/completions, not for {url[:80]}.")
    return read_chat_completion(body) if url.endswith("/chat/completions") else read_text_completion(body)


def _generation(
    fields: _Body, prompts: list[Any], options: Json, writer: Callable[[WriterOptions, ReplyContext], ReplyWriter]
) -> Generation:
    if fields.n * len(prompts) > MAX_CHOICES:
        raise InvalidRequest(f"n times the number of prompts may be at most {MAX_CHOICES:,}.")
    if fields.best_of not in (None, fields.n):
        raise InvalidRequest("best_of is not supported, unless it equals n.")
    if fields.echo and (fields.stream or isinstance(fields, _ChatBody)):
        raise InvalidRequest("echo is supported only for text completions that are not streamed.")
    params = _sampling_params(fields, options)
    writer_options = WriterOptions(
        n=fields.n,
        logprobs=bool(params.logprobs or params.top_logprobs),
        echo=bool(fields.echo),
        include_usage=isinstance(fields.stream_options, dict) and bool(fields.stream_options.get("include_usage")),
        functions=bool(fields.functions),
    )
    make_writer = partial(writer, writer_options)
    return Generation(prompts=prompts, n=fields.n, params=params, stream=bool(fields.stream), make_writer=make_writer)


def _sampling_params(fields: _Body, given: Json) -> SamplingParams:
    """Only what the body gives is set, so that a batch job's own options can fill in the others."""
    options = given | _translated(fields, given)
    if options.get("top_p") == 0:  # OpenAI takes this to mean the likeliest token alone
        options |= {"top_p": None, "top_k": 1}
    match options.get("stop"):  # clients send an empty string for no stop string
        case "":
            del options["stop"]
        case list(stops):
            options["stop"] = [stop for stop in stops if stop != ""]
    for name, value in options.items():
        _check_in_slices(name, value)
    return SamplingParams(**options)


def _translated(fields: _Body, given: Json) -> Json:
    """Returns the sampling options that OpenAI's own fields stand for."""
    options: Json = {}
    if fields.max_completion_tokens is not None:
        options["max_tokens"] = fields.max_completion_tokens
    if fields.prompt_cache_options.prewarm:
        options["max_tokens"] = 0
    if key := fields.prompt_cache_key:
        options["cache_salt"] = f"{given['cache_salt']}\0{key}" if "cache_salt" in given else key
    if isinstance(wanted := fields.response_format, _JsonObjectFormat | _JsonSchemaFormat):
        if "schema" in given:
            raise InvalidRequest("response_format and schema each constrain the output: give only one.")
        schema = wanted.json_schema.schema if isinstance(wanted, _JsonSchemaFormat) else None
        options["schema"] = {"type": "object"} if schema is None else schema
    if (fields.functions and given.get("tools")) or (fields.function_call and "tool_choice" in given):
        raise InvalidRequest("functions and function_call are the older form of tools and tool_choice: give only one.")
    if fields.functions:
        options |= {"tools": fields.functions, "parallel_tool_calls": False}
    if fields.function_call is not None:
        options["tool_choice"] = fields.function_call
    variables = (fields.chat_template_kwargs or {}) | (fields.template_kwargs or {})
    if effort := fields.reasoning_effort:
        # gpt-oss's template reads the level, and most other templates read the switch.
        variables = {"reasoning_effort": _EFFORTS.get(effort, effort), "enable_thinking": effort != "none"} | variables
    return options | {"template_kwargs": variables} if variables else options


def _check_in_slices(name: str, value: Any) -> None:
    """pydantic describes every wrong item while it holds the GIL, which takes seconds for a million of them."""
    if isinstance(value, list | dict) and len(value) > _ITEMS_AT_ONCE:
        items = iter(value.items() if isinstance(value, dict) else value)
        while part := type(value)(islice(items, _ITEMS_AT_ONCE)):
            merge({name: part})
