"""This module writes the bodies and stream chunks of chat completions and text completions."""

import codecs
import functools
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat

from ....results import Completion, Token, ToolCallDelta
from ..bodies import Json, data_event
from ..generation import ReplyContext, ReplyWriter
from .errors import error_response

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_Scored = tuple[int, float | None, dict[int, float] | None]  # a token, its logprob and the top logprobs


@dataclass(frozen=True, kw_only=True)
class WriterOptions:
    n: int
    logprobs: bool
    echo: bool
    include_usage: bool
    functions: bool  # the request gave `functions`, so a call is written as `function_call`


class _CompletionWriter(ReplyWriter):
    _id_prefix: str
    _object: str
    _chunk_object: str

    def __init__(self, options: WriterOptions, context: ReplyContext) -> None:
        self._options = options
        self._tokenizer = context.tokenizer
        self._token_bytes = functools.cache(context.tokenizer.spell)
        self._header = {"id": f"{self._id_prefix}-{context.id}", "created": context.created, "model": context.model}

    @abstractmethod
    def _result_fields(self, result: Completion) -> Json: ...

    @abstractmethod
    def _token_fields(self, choice: int, token: Token) -> Json: ...

    def whole(self, results: list[Completion]) -> Json:
        choices = [self._choice(n, each.finish_reason, self._result_fields(each)) for n, each in enumerate(results)]
        return {**self._header, "object": self._object, "choices": choices, "usage": self._usage(results)}

    def begin(self) -> bytes:
        return b""

    def add(self, choice: int, tokens: list[Token]) -> bytes:
        deltas = (self._choice(choice, token.finish_reason, self._token_fields(choice, token)) for token in tokens)
        return b"".join(self._chunk(choices=[delta]) for delta in deltas)

    def end(self, results: list[Completion]) -> bytes:
        usage = self._chunk(choices=[], usage=self._usage(results)) if self._options.include_usage else b""
        return usage + b"data: [DONE]\n\n"

    def fail(self, error: Exception) -> bytes:
        return data_event(error_response(error).body)

    def _chunk(self, **fields: object) -> bytes:
        return data_event({**self._header, "object": self._chunk_object, **fields})

    def _choice(self, index: int, finish_reason: str | None, fields: Json) -> Json:
        if finish_reason == "tool_calls" and self._options.functions:
            finish_reason = "function_call"
        return {"index": index, "finish_reason": finish_reason, "logprobs": None, **fields}

    def _usage(self, results: list[Completion]) -> Json:
        prompts = [result.usage for result in results[:: self._options.n]]  # a prompt counts once for its n choices
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(len(result.token_ids) for result in results)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
        }


class ChatCompletionWriter(_CompletionWriter):
    """A chat's logprobs leave out the end token, as its content does."""

    _id_prefix, _object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, options: WriterOptions, context: ReplyContext) -> None:
        super().__init__(options, context)
        self._started: set[int] = set()

    def _result_fields(self, result: Completion) -> Json:
        message = result.message
        if result.tool_calls and not result.text:
            message["content"] = None
        if result.tool_calls and self._options.functions:
            message["function_call"] = message.pop("tool_calls")[0]["function"]
        if not self._options.logprobs:
            return {"message": message}
        scored = _scored(result.token_ids, result.logprobs, result.top_logprobs)
        if result.token_ids[-1:] == [result.stop_reason]:
            scored = scored[:-1]
        return {"message": message, "logprobs": self._logprobs(scored)}

    def _token_fields(self, choice: int, token: Token) -> Json:
        delta: Json = {} if choice in self._started else {"role": "assistant", "content": ""}
        self._started.add(choice)
        if token.text:
            delta["content"] = token.text
        if token.reasoning:
            delta["reasoning_content"] = token.reasoning
        if calls := [_call_delta(each) for each in token.tool_call_deltas]:
            delta |= {"function_call": calls[0]["function"]} if self._options.functions else {"tool_calls": calls}
        is_end_token = token.finish_reason in ("stop", "tool_calls") and token.id in self._tokenizer.special
        if not self._options.logprobs or token.logprob is None or is_end_token:
            return {"delta": delta}
        return {"delta": delta, "logprobs": self._logprobs([(token.id, token.logprob, token.top_logprobs)])}

    def _logprobs(self, scored: list[_Scored]) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            raw = self._token_bytes(token)
            return {"token": _printable(raw), "logprob": _finite(logprob), "bytes": list(raw)}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*each) for each in (top or {}).items()]}
            for token, logprob, top in scored
        ]
        return {"content": content}


class _TextOffsets:
    """This counts a text's characters as its tokens' bytes arrive. A character may span several tokens."""

    def __init__(self) -> None:
        self._characters = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, raw: bytes) -> int:
        """Returns the offset at which the token begins."""
        start = self._characters
        self._characters += len(self._decoder.decode(raw))
        return start


class TextCompletionWriter(_CompletionWriter):
    _id_prefix, _object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, options: WriterOptions, context: ReplyContext) -> None:
        super().__init__(options, context)
        self._offsets: defaultdict[int, _TextOffsets] = defaultdict(_TextOffsets)

    def _result_fields(self, result: Completion) -> Json:
        text = self._tokenizer.decode(result.prompt_token_ids) + result.text if self._options.echo else result.text
        if not self._options.logprobs:
            return {"text": text}
        scored = _scored(result.token_ids, result.logprobs, result.top_logprobs)
        if self._options.echo:
            scored = _scored(result.prompt_token_ids, result.prompt_logprobs, result.prompt_top_logprobs) + scored
        return {"text": text, "logprobs": self._logprobs(scored, _TextOffsets())}

    def _token_fields(self, choice: int, token: Token) -> Json:
        if not self._options.logprobs or token.logprob is None:
            return {"text": token.text}
        scored: list[_Scored] = [(token.id, token.logprob, token.top_logprobs)]
        return {"text": token.text, "logprobs": self._logprobs(scored, self._offsets[choice])}

    def _logprobs(self, scored: list[_Scored], offsets: _TextOffsets) -> Json:
        def name(token: int) -> str:
            return _printable(self._token_bytes(token), "bytes:")

        ids, special = [token for token, _, _ in scored], self._tokenizer.special
        return {
            "tokens": [name(token) for token in ids],
            "token_logprobs": [_finite(logprob) for _, logprob, _ in scored],
            "top_logprobs": [top and {name(token): _finite(top[token]) for token in top} for _, _, top in scored],
            "text_offset": [offsets.advance(b"" if token in special else self._token_bytes(token)) for token in ids],
        }


def _scored(
    ids: list[int], logprobs: Sequence[float | None] | None, tops: Iterable[dict[int, float] | None] | None
) -> list[_Scored]:
    return list(zip(ids, logprobs or repeat(None), tops or repeat(None)))


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LEAST_LOGPROB)


def _printable(raw: bytes, escape_prefix: str = "") -> str:
    """A token that is not whole UTF-8 is shown as escaped bytes."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return escape_prefix + "".join(f"\\x{byte:02x}" for byte in raw)


def _call_delta(delta: ToolCallDelta) -> Json:
    if delta.id is None:
        return {"index": delta.index, "function": {"arguments": delta.arguments}}
    function = {"name": delta.name, "arguments": delta.arguments}
    return {"index": delta.index, "id": delta.id, "type": "function", "function": function}
