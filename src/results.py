"""The results that calls return."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias

import msgspec
from pydantic import BaseModel
from pydantic_core import core_schema

from .content import content_of
from .errors import describe
from .keywords import Parsed
from .params import SamplingParams, as_reported
from .tool_functions import Functions, bind, call_async, call_blocking
from .validation import given_options

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "error"]


def _plain(value: Any) -> Any:
    if isinstance(value, SamplingParams):
        return {name: each for name, each in given_options(value).items() if name != "cache_salt"}
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, BaseException):
        return describe(value)
    if hasattr(value, "tolist"):  # an array
        return value.tolist()
    return getattr(value, "__name__", None) or repr(value)


class Result(msgspec.Struct, kw_only=True):
    def to_dict(self) -> dict[str, Any]:
        """Returns the data as dictionaries, lists and scalars, ready for `json.dumps`."""
        plain: dict[str, Any] = msgspec.to_builtins(self, enc_hook=_plain)
        return plain

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """Yields each name and value, so that `dict(result)` works. FastAPI serializes unknown types that way."""
        return iter(self.to_dict().items())

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        """Lets a result be the type of a pydantic field, or a FastAPI endpoint's return type."""
        as_dict = core_schema.plain_serializer_function_ser_schema(cls.to_dict, return_schema=core_schema.dict_schema())
        checks = core_schema.dict_schema(), core_schema.is_instance_schema(cls)
        return core_schema.json_or_python_schema(*checks, serialization=as_dict)


class Usage(Result, kw_only=True):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    truncated_tokens: int = 0


class Timings(Result, kw_only=True):
    """The seconds from the call to the request's first step, to its first token (if any) and to its end."""

    queued: float = 0.0
    first_token: float | None = None
    total: float = 0.0


class ToolCall(Result, kw_only=True):
    id: str
    name: str
    arguments: dict[str, Any]

    async def invoke(self, tools: Functions) -> dict[str, Any]:
        """Calls the function in `tools` that has this name, and returns the tool message to append to the chat.

        A function that is not async runs in a thread. An unknown name or invalid arguments raise InvalidRequest, and
        the function's own exceptions pass through.
        """
        return self._answer(await call_async(bind(tools, self.name, self.arguments)))

    def invoke_blocking(self, tools: Functions) -> dict[str, Any]:
        return self._answer(call_blocking(bind(tools, self.name, self.arguments)))

    def _answer(self, result: object) -> dict[str, Any]:
        return {"role": "tool", "tool_call_id": self.id, "content": content_of(result)}


class ToolCallDelta(Result, kw_only=True):
    """A streamed piece of tool call `index`. Its first piece has the id and name, and its `arguments` join to JSON."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


class Token(Result, kw_only=True):
    """One generated token. `text` is empty while a character or a possible stop string is incomplete."""

    id: int
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = msgspec.field(default_factory=list)
    tool_call_deltas: list[ToolCallDelta] = msgspec.field(default_factory=list)
    unfinished_call: str = ""  # the end of `text`, if it spells a call that the length limit cut off
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None
    finish_reason: FinishReason | None = None


class Completion(Result, Generic[Parsed], kw_only=True):
    """The outcome of one request."""

    text: str = ""
    token_ids: list[int] = msgspec.field(default_factory=list)
    finish_reason: FinishReason
    stop_reason: str | int | None = None
    prompt_token_ids: list[int] = msgspec.field(default_factory=list)
    usage: Usage = msgspec.field(default_factory=Usage)
    logprobs: list[float] | None = None
    prompt_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    hidden_states: "NDArray[numpy.float32] | None" = None
    weights_version: int | None = None  # None if the request never began
    params: SamplingParams | None = None
    timings: Timings = msgspec.field(default_factory=Timings)
    preemptions: int = 0
    parsed: Parsed | None = None
    parse_error: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = msgspec.field(default_factory=list)
    index: int | None = None
    id: Any = None
    metadata: Any = None
    error: Exception | None = None

    def __post_init__(self) -> None:
        if self.params is not None:
            self.params = as_reported(self.params)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Completion) and _comparable(self) == _comparable(other)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message in OpenAI's format, ready to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [openai_tool_call(call) for call in self.tool_calls]
        return message

    def to_dict(self) -> dict[str, Any]:
        return {**Result.to_dict(self), "message": self.message}


def _comparable(completion: Completion[Any]) -> dict[str, Any]:
    """Comparing two arrays gives an array, so they become lists."""
    states = None if completion.hidden_states is None else completion.hidden_states.tolist()
    return msgspec.structs.asdict(completion) | {"hidden_states": states}


def openai_tool_call(call: ToolCall) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


class Score(Result, kw_only=True):
    """A continuation's summed log-probability, its length in tokens, and whether greedy decoding would produce it."""

    logprob: float
    tokens: int
    is_greedy: bool


class Ranked(Result, kw_only=True):
    """A document's index in the list that was given, and its relevance to the query."""

    index: int
    score: float


class Stats(Result, kw_only=True):
    """The engine's current load, and counters since it started."""

    running: int = 0
    waiting: int = 0
    swapped: int = 0
    kv_tokens_total: int = 0
    kv_tokens_used: int = 0
    kv_bytes_held: int = 0
    preemptions: int = 0
    swap_outs: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    computed_tokens: int = 0
    recomputed_tokens: int = 0
    encoded_image_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    steps: int = 0
    finished: int = 0
    failed: int = 0
    cancelled: int = 0


class BatchSummary(Result, kw_only=True):
    """A batch job's counts. `rows` and `errors` cover every run, and `resumed` is the rows that earlier runs wrote."""

    rows: int
    errors: int
    resumed: int
    generated_tokens: int
    seconds: float
    cut_off: int = 0  # rows that ended at a length limit
    unparsed: int = 0  # rows with a parse_error
    skipped: int = 0  # lines of a CSV file above its header or below its last row
    remaining: int = 0  # rows that `limit` left for a later run

    @property
    def advice(self) -> list[str]:
        """One line of advice for each kind of row that was cut off, did not parse, failed or is left."""
        counted = {
            "were cut off. With a larger max_tokens, retry_cut_off (--retry-cut-off) runs them again.": self.cut_off,
            "did not parse. Each has a parse_error: raise max_tokens, or loosen the schema's checks.": self.unparsed,
            "have an error. Once its cause is gone, retry_errors (--retry-errors) runs them again.": self.errors,
            "are left. The same command without limit (--limit) answers them.": self.remaining,
        }
        return [f"{count:,} rows {text}" for text, count in counted.items() if count]
