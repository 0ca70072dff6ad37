"""This module reads the body of a chat completion or a text completion."""

from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from ....errors import InvalidRequest
from ....params import SamplingParams
from ..bodies import Json
from ..generation import Generation
from .completions_output import ChatCompletionWriter, TextCompletionWriter, WriterOptions
from .fields import split_fields

MAX_CHOICES = 4096
_RENAMED = {"max_completion_tokens": "max_tokens", "chat_template_kwargs": "template_kwargs"}
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high"}  # gpt-oss knows only low, medium and high
_ADVICE = {
    "modalities": 'The only modalities that this engine writes are ["text"].',
    "response_format": 'It must have the type "text", "json_object", or "json_schema" with a schema.',
}


class JsonSchema(Struct):
    schema: Any = field(default_factory=lambda: {"type": "object"})


class _TextFormat(Struct, tag="text"): ...


class _JsonObjectFormat(Struct, tag="json_object"): ...


class _JsonSchemaFormat(Struct, tag="json_schema"):
    json_schema: JsonSchema


class _Body(Struct, kw_only=True):
    """Any field that is not declared here is a sampling option."""

    n: Annotated[int, Meta(ge=1)] = 1
    best_of: Any = None
    stream: Any = False
    stream_options: Any = None
    echo: Any = False
    modalities: tuple[Literal["text"]] = ("text",)
    response_format: _TextFormat | _JsonObjectFormat | _JsonSchemaFormat | None = None
    reasoning_effort: Any = None
    functions: Any = None  # the older form of `tools`
    function_call: Any = None  # the older form of `tool_choice`


class _ChatBody(_Body):
    messages: list[Any]


class _TextBody(_Body):
    prompt: str | list[Any]


def read_chat_completion(body: Json) -> Generation:
    fields, options = split_fields(body, _ChatBody, _ADVICE)
    return _generation(fields, [fields.messages], options, ChatCompletionWriter)


def read_text_completion(body: Json) -> Generation:
    fields, options = split_fields(body, _TextBody, _ADVICE)
    prompts: list[Any] = [fields.prompt]
    if isinstance(fields.prompt, list) and fields.prompt and not isinstance(fields.prompt[0], int):
        prompts = fields.prompt
    if "logprobs" in options:  # here it is a count of the likeliest tokens
        options |= {"logprobs": True, "top_logprobs": options["logprobs"], "prompt_logprobs": bool(fields.echo)}
    return _generation(fields, prompts, {"max_tokens": 16} | options, TextCompletionWriter)


def read_batch_request(url: str, body: Any) -> Generation:
    """Reads the `url` and `body` of a line of an OpenAI Batch file."""
    if not url.endswith("/completions") or not isinstance(body, dict):
        raise InvalidRequest(f"Expected a JSON body for /v1/chat/completions or /v1/completions, not for {url[:80]}.")
    return read_chat_completion(body) if url.endswith("/chat/completions") else read_text_completion(body)


def _generation(
    fields: _Body, prompts: list[Any], options: Json, writer: type[ChatCompletionWriter | TextCompletionWriter]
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
        functions=fields.functions is not None,
    )
    make_writer = partial(writer, writer_options)
    return Generation(prompts=prompts, n=fields.n, params=params, stream=bool(fields.stream), make_writer=make_writer)


def _sampling_params(fields: _Body, given: Json) -> SamplingParams:
    """Only what the body gives is set, so that a batch job's own options can fill in the others."""
    options = {_RENAMED.get(name, name): value for name, value in given.items()}
    match fields.response_format:
        case _JsonObjectFormat():
            options["schema"] = {"type": "object"}
        case _JsonSchemaFormat(JsonSchema(schema)) if schema is not None:
            options["schema"] = schema
    if options.get("top_p") == 0:  # OpenAI takes this to mean the likeliest token alone
        options |= {"top_p": None, "top_k": 1}
    if fields.functions is not None:
        options |= {"tools": fields.functions, "parallel_tool_calls": False}
    if fields.function_call is not None:
        options["tool_choice"] = fields.function_call
    if (effort := fields.reasoning_effort) and isinstance(variables := options.get("template_kwargs", {}), dict):
        # gpt-oss's template reads the level, and most other templates read the switch.
        thinking = {"reasoning_effort": _EFFORTS.get(str(effort), effort), "enable_thinking": effort != "none"}
        options["template_kwargs"] = thinking | variables
    return SamplingParams(**options)
