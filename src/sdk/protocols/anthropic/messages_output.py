"""This module writes the output of the Messages API: a message's content blocks, and the events that build them."""

import contextlib
from collections.abc import Iterator

from pydantic_core import from_json

from ....results import Completion, Token
from ..bodies import Json, named_event
from ..event_writer import EventWriter
from ..generation import ReplyContext
from ..openai.calls import CallPiece, PartReader
from ..openai.errors import error_response
from ..openai.tools import Tools
from .errors import error_body

_SIGNATURE = "unsigned"  # clients send a thinking block back only if it has one
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessageWriter(EventWriter):
    """One content block is open at a time."""

    def __init__(self, context: ReplyContext) -> None:
        self._reader = PartReader(Tools())
        self._blocks: list[Json] = []
        self._open: Json | None = None
        self._pieces: list[str] = []  # the open block's text or input so far
        self._body: Json = {
            "id": f"msg_{context.id}", "type": "message", "role": "assistant", "model": context.model,
            "content": self._blocks, "stop_reason": None, "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }  # fmt: skip

    def begin(self) -> bytes:
        return named_event({"type": "message_start", "message": self._body})

    def fail(self, error: Exception) -> bytes:
        return named_event(error_body(error_response(error).status, str(error)))

    def _token_events(self, token: Token) -> Iterator[Json]:
        parts = self._reader.read(token)
        open_call = self._open and self._open.get("id")
        # The rest of a call that is open comes before the text that follows it.
        yield from self._call_events([piece for piece in parts.calls if piece.id == open_call])
        for kind, text in (("thinking", parts.reasoning), ("text", parts.text)):
            if not (self._open and self._open["type"] == kind):
                text = text.lstrip("\n") if any(block["type"] == kind for block in self._blocks) else text
                if text:
                    yield from self._begin({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
            yield from self._add(text)
        yield from self._call_events([piece for piece in parts.calls if piece.id != open_call])

    def _call_events(self, pieces: list[CallPiece]) -> Iterator[Json]:
        for piece in pieces:
            if piece.is_first:
                yield from self._begin({"type": "tool_use", "id": piece.id, "name": piece.tool.name, "input": {}})
            yield from self._add(piece.text)

    def _event(self, kind: str, **fields: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks) - 1, **fields}

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._end_block()
        self._open = block
        self._blocks.append(block)
        yield self._event("start", content_block=block)

    def _add(self, text: str) -> Iterator[Json]:
        if text and self._open:
            self._pieces.append(text)
            kind, name = _DELTAS[self._open["type"]]
            yield self._event("delta", delta={"type": kind, name: text})

    def _end_block(self) -> Iterator[Json]:
        if not (block := self._open):
            return
        text, self._pieces, self._open = "".join(self._pieces), [], None
        if block["type"] == "tool_use":
            with contextlib.suppress(ValueError):  # the length limit cut it off before its first brace
                block["input"] = from_json(text, allow_partial=True)
        else:
            block[block["type"]] = text
        if block["type"] == "thinking":
            block["signature"] = _SIGNATURE
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._event("stop")

    def _final_events(self, result: Completion) -> Iterator[Json]:
        yield from self._end_block()
        usage = {
            "input_tokens": result.usage.prompt_tokens - result.usage.cached_tokens,  # Anthropic counts these apart
            "cache_read_input_tokens": result.usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": result.usage.completion_tokens,
        }
        ending = _ending(result)
        self._body |= ending | {"usage": usage}
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}


def _ending(result: Completion) -> Json:
    reason = "tool_use" if result.finish_reason == "tool_calls" else "end_turn"
    if result.finish_reason == "length":
        reason = "max_tokens" if result.stop_reason == "max_tokens" else "model_context_window_exceeded"
    elif reason == "end_turn" and result.params and result.stop_reason in result.params.stop:
        return {"stop_reason": "stop_sequence", "stop_sequence": result.stop_reason}
    return {"stop_reason": reason, "stop_sequence": None}
