"""This module writes the bodies and stream chunks of chat completions and text completions."""

import codecs
import functools
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, repeat
from typing import Any

from ....results import Completion, Token
from ..bodies import Json, data_event
from ..generation import ReplyContext, ReplyWriter
from .calls import CallPiece, PartReader, tokens_of_whole
from .errors import error_response
from .tools import Tools
from .usage import reasoning_tokens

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
    def _result_fields(self, choice: int, result: Completion, tokens: Sequence[Token]) -> Json: ...

    @abstractmethod
    def _token_fields(self, choice: int, token: Token, result: Completion | None) -> Json: ...

    def whole(self, results: list[Completion], tokens: Sequence[Sequence[Token]] = ()) -> Json:
        choices = [
            self._choice(number, result.finish_reason, self._result_fields(number, result, own_tokens))
            for number, (result, own_tokens) in enumerate(zip(results, tokens or repeat(())))
        ]
        return {**self._header, "object": self._object, "choices": choices, "usage": self._usage(results)}

    def begin(self) -> bytes:
        return b""

    def add(self, choice: int, tokens: list[Token], result: Completion | None) -> bytes:
        deltas = (self._choice(choice, each.finish_reason, self._token_fields(choice, each, result)) for each in tokens)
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

    def __init__(self, tools: Tools, options: WriterOptions, context: ReplyContext) -> None:
        super().__init__(options, context)
        self._tools = tools
        self._readers: dict[int, PartReader] = {}

    def _usage(self, results: list[Completion]) -> Json:
        reasoning = sum(reasoning_tokens(result, self._tokenizer) for result in results)
        return super()._usage(results) | {"completion_tokens_details": {"reasoning_tokens": reasoning}}

    def _result_fields(self, choice: int, result: Completion, tokens: Sequence[Token]) -> Json:
        parts = list(map(PartReader(self._tools).read, tokens_of_whole(result, tokens)))
        calls = []
        for _, group in groupby((piece for part in parts for piece in part.calls), lambda piece: piece.number):
            pieces = list(group)
            calls.append(_call(pieces[0]._replace(text="".join(piece.text for piece in pieces))))
        text = "".join(part.text for part in parts)
        message: Json = {"role": "assistant", "content": None if calls and not text else text}
        message |= self._reasoning_and_calls(result.reasoning, calls)
        if not self._options.logprobs:
            return {"message": message}
        scored = _scored(result.token_ids, result.logprobs, result.top_logprobs)
        return {"message": message, "logprobs": self._logprobs(scored[:-1] if _has_end_token(result) else scored)}

    def _token_fields(self, choice: int, token: Token, result: Completion | None) -> Json:
        delta: Json = {}
        if choice not in self._readers:
            self._readers[choice] = PartReader(self._tools)
            delta = {"role": "assistant", "content": ""}
        reasoning, text, pieces = self._readers[choice].read(token)
        if text:
            delta["content"] = text
        delta |= self._reasoning_and_calls(reasoning, [{"index": piece.number} | _call(piece) for piece in pieces])
        is_end_token = token.finish_reason and result and _has_end_token(result)
        if not self._options.logprobs or token.logprob is None or is_end_token:
            return {"delta": delta}
        return {"delta": delta, "logprobs": self._logprobs([(token.id, token.logprob, token.top_logprobs)])}

    def _reasoning_and_calls(self, reasoning: str | None, calls: list[Json]) -> Json:
        fields: Json = {"reasoning_content": reasoning} if reasoning else {}
        if calls:
            fields |= {"function_call": calls[0]["function"]} if self._options.functions else {"tool_calls": calls}
        return fields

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

    def __init__(self, start: int = 0) -> None:
        self._characters = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, raw: bytes) -> int:
        """Returns the offset at which the token begins."""
        start = self._characters
        self._characters += len(self._decoder.decode(raw))
        return start


class TextCompletionWriter(_CompletionWriter):
    _id_prefix, _object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, prompts: list[Any], options: WriterOptions, context: ReplyContext) -> None:
        super().__init__(options, context)
        self._prompts = prompts
        self._offsets: defaultdict[int, _TextOffsets] = defaultdict(_TextOffsets)

    def _result_fields(self, choice: int, result: Completion, tokens: Sequence[Token]) -> Json:
        echo = self._echo(self._prompts[choice // self._options.n], result) if self._options.echo else ""
        if not self._options.logprobs:
            return {"text": echo + result.text}
        scored = _scored(result.token_ids, result.logprobs, result.top_logprobs)
        offsets = self._reply_offsets(result.token_ids, _TextOffsets(len(echo)))
        if self._options.echo:
            scored = _scored(result.prompt_token_ids, result.prompt_logprobs, result.prompt_top_logprobs) + scored
            offsets = self._echo_offsets(result.prompt_token_ids, echo) + offsets
        return {"text": echo + result.text, "logprobs": self._logprobs(scored, offsets)}

    def _echo(self, prompt: Any, result: Completion) -> str:
        """Returns the prompt as it was sent, or the part of it that truncation kept."""
        if isinstance(prompt, str) and not result.usage.truncated_tokens:
            return prompt
        return self._tokenizer.decode(result.prompt_token_ids, skip_special_tokens=False)

    def _echo_offsets(self, ids: list[int], echo: str) -> list[int]:
        """The tokenizer may have added a special token, or a space before a word. Neither is in the text."""
        text, at, offsets, starts = echo.encode(), 0, _TextOffsets(), []
        for token in ids:
            raw = self._token_bytes(token)
            if not text.startswith(raw, at):
                raw = b"" if token in self._tokenizer.special else raw.removeprefix(b" ")
            starts.append(offsets.advance(text[at : at + len(raw)]))
            at += len(raw)
        return starts

    def _reply_offsets(self, ids: list[int], offsets: _TextOffsets) -> list[int]:
        return [offsets.advance(b"" if token in self._tokenizer.special else self._token_bytes(token)) for token in ids]

    def _token_fields(self, choice: int, token: Token, result: Completion | None) -> Json:
        if not self._options.logprobs or token.logprob is None:
            return {"text": token.text}
        scored: list[_Scored] = [(token.id, token.logprob, token.top_logprobs)]
        offsets = self._reply_offsets([token.id], self._offsets[choice])
        return {"text": token.text, "logprobs": self._logprobs(scored, offsets)}

    def _logprobs(self, scored: list[_Scored], offsets: list[int]) -> Json:
        def name(token: int) -> str:
            return _printable(self._token_bytes(token), "bytes:")

        return {
            "tokens": [name(token) for token, _, _ in scored],
            "token_logprobs": [_finite(logprob) for _, logprob, _ in scored],
            "top_logprobs": [top and {name(token): _finite(top[token]) for token in top} for _, _, top in scored],
            "text_offset": offsets,
        }


def _has_end_token(result: Completion) -> bool:
    return result.token_ids[-1:] == [result.stop_reason]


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


def _call(piece: CallPiece) -> Json:
    kind, field = ("custom", "input") if piece.tool.is_custom else ("function", "arguments")
    if not piece.is_first:
        return {kind: {field: piece.text}}
    return {"id": piece.id, "type": kind, kind: {"name": piece.tool.name, field: piece.text}}
