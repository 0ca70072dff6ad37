"""This module writes the output of the Responses API: its items, and the events that build them."""

import itertools
from collections.abc import Iterator
from typing import Any

from ....engine.prompts.intake import map_strings
from ....results import Completion, Token
from ..bodies import Json, named_event
from ..event_writer import EventWriter
from ..generation import ReplyContext
from .calls import CallPiece, PartReader
from .tools import Tools
from .usage import reasoning_tokens

# A response repeats these fields of its request. The values here are the defaults.
_ECHOED: Json = {
    "instructions": None, "max_output_tokens": None, "metadata": {}, "parallel_tool_calls": True, "reasoning": None,
    "temperature": None, "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [], "top_p": None,
    "truncation": "disabled",
}  # fmt: skip
_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}
_CALL_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}


def echoed_fields(body: Json) -> Json:
    """The copy refuses what is too large or too deep to write back."""
    echoed: Json = map_strings(
        {name: default if body.get(name) is None else body[name] for name, default in _ECHOED.items()}, str
    )
    return echoed


class ResponseWriter(EventWriter):
    """One output item is open at a time."""

    def __init__(self, echoed: Json, tools: Tools, context: ReplyContext) -> None:
        self._reader = PartReader(tools)
        self._context = context
        self._sequence_numbers = itertools.count()
        self._items: list[Json] = []
        self._open: Json | None = None
        self._has_message = False
        self._pieces: list[str] = []  # the open item's text or arguments so far
        self._body: Json = {
            "id": f"resp_{context.id}", "object": "response", "created_at": context.created, "model": context.model,
            "store": False, "status": "in_progress", "error": None, "incomplete_details": None, "output": self._items,
            "usage": None, **echoed,
        }  # fmt: skip

    def begin(self) -> bytes:
        return b"".join(named_event(self._event(kind, response=self._body)) for kind in ("created", "in_progress"))

    def fail(self, error: Exception) -> bytes:
        self._body |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return named_event(self._event("failed", response=self._body))

    def _token_events(self, token: Token) -> Iterator[Json]:
        parts = self._reader.read(token)
        open_call = self._open and self._open.get("call_id")
        # The rest of a call that is open comes before the text that follows it.
        yield from self._call_events([piece for piece in parts.calls if piece.id == open_call])
        message = parts.text
        if self._open and self._open["type"] != "message":
            message = message.lstrip("\n") if self._has_message else message  # items need no line break between them
        self._has_message |= bool(message)
        for kind, text in (("reasoning", parts.reasoning), ("message", message)):
            if text:
                if not self._open or self._open["type"] != kind:
                    yield from self._begin_text(kind)
                self._pieces.append(text)
                yield self._text_event("delta", delta=text)
        yield from self._call_events([piece for piece in parts.calls if piece.id != open_call])

    def _call_events(self, pieces: list[CallPiece]) -> Iterator[Json]:
        for piece in pieces:
            kind = "custom_tool_call" if piece.tool.is_custom else "function_call"
            if piece.is_first:
                fields = {"call_id": piece.id, "name": piece.tool.name, _CALL_FIELDS[kind]: ""}
                if piece.tool.namespace:
                    fields["namespace"] = piece.tool.namespace
                yield from self._begin_item(kind, **fields)
            if piece.text:
                self._pieces.append(piece.text)
                yield self._item_event(f"{kind}_{_CALL_FIELDS[kind]}.delta", delta=piece.text)

    def _final_events(self, result: Completion) -> Iterator[Json]:
        status = "incomplete" if result.finish_reason == "length" else "completed"
        if not any(item["type"] != "reasoning" for item in self._items) and status == "completed":
            yield from self._begin_text("message")
        yield from self._end_item(status)
        usage = result.usage
        self._body |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens(result, self._context.tokenizer)},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        yield self._event(status, response=self._body)

    def _event(self, kind: str, /, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}

    def _item_event(self, kind: str, /, **fields: Any) -> Json:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _text_event(self, stage: str, **fields: Any) -> Json:
        part = _PART_TYPES[self._items[-1]["type"]]
        extra: Json = {"logprobs": []} if part == "output_text" else {}
        return self._item_event(f"{part}.{stage}", content_index=0, **fields, **extra)

    def _begin_item(self, kind: str, /, **fields: Any) -> Iterator[Json]:
        yield from self._end_item("completed")
        item_id = f"{_ID_PREFIXES[kind]}_{self._context.id}{len(self._items):04}"
        self._open = {"id": item_id, "type": kind, "status": "in_progress", **fields}
        self._items.append(self._open)
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=self._open)

    def _begin_text(self, kind: str) -> Iterator[Json]:
        fields: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
        yield from self._begin_item(kind, content=[], **fields)
        part: Json = {"type": _PART_TYPES[kind], "text": ""}
        if kind == "message":
            part |= {"annotations": [], "logprobs": []}
        self._items[-1]["content"].append(part)
        yield self._item_event("content_part.added", content_index=0, part=part)

    def _end_item(self, status: str) -> Iterator[Json]:
        if not (item := self._open):
            return
        text = "".join(self._pieces)
        self._pieces.clear()
        self._open = None
        if field := _CALL_FIELDS.get(item["type"]):
            item |= {"status": "completed" if item["call_id"] in self._reader.completed else "incomplete", field: text}
            yield self._item_event(f"{item['type']}_{field}.done", name=item["name"], **{field: text})
        else:
            item["status"] = status
            item["content"][0]["text"] = text
            yield self._text_event("done", text=text)
            yield self._item_event("content_part.done", content_index=0, part=item["content"][0])
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)
