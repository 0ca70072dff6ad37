"""This module writes the output of the Responses API: its items, and the events that build them."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from ....results import Completion, Token, ToolCallDelta
from ..bodies import Json, named_event
from ..generation import ReplyContext, ReplyWriter

# A response repeats these fields of its request. The values here are the defaults.
_ECHOED: Json = {
    "instructions": None, "max_output_tokens": None, "metadata": {}, "parallel_tool_calls": True, "reasoning": None,
    "temperature": None, "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [], "top_p": None,
    "truncation": "disabled",
}  # fmt: skip
_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}


class ResponseWriter(ReplyWriter):
    """One output item is open at a time.

    Jsons share their dicts with the response that is being built, so each is encoded before the next is made.
    """

    def __init__(self, request: Json, context: ReplyContext) -> None:
        self._context = context
        self._sequence_numbers = itertools.count()
        self._items: list[Json] = []
        self._open: Json | None = None
        self._pieces: list[str] = []  # the open item's text or arguments so far
        echoed = {name: default if request.get(name) is None else request[name] for name, default in _ECHOED.items()}
        self._response: Json = {
            "id": f"resp_{context.id}", "object": "response", "created_at": context.created, "model": context.model,
            "store": False, "status": "in_progress", "error": None, "incomplete_details": None, "output": self._items,
            "usage": None, **echoed,
        }  # fmt: skip

    def whole(self, results: list[Completion]) -> Json:
        (result,) = results
        calls = [
            ToolCallDelta(index=n, id=call.id, name=call.name, arguments=json.dumps(call.arguments, ensure_ascii=False))
            for n, call in enumerate(result.tool_calls)
        ]
        everything = Token(id=0, reasoning=result.reasoning or "", text=result.text, tool_call_deltas=calls)
        for _ in itertools.chain(self._token_events(everything), self._final_events(result)):
            pass  # making the events is what builds the response
        return self._response

    def begin(self) -> bytes:
        return b"".join(named_event(self._event(kind, response=self._response)) for kind in ("created", "in_progress"))

    def add(self, choice: int, tokens: list[Token]) -> bytes:
        return b"".join(named_event(event) for token in tokens for event in self._token_events(token))

    def end(self, results: list[Completion]) -> bytes:
        return b"".join(named_event(event) for event in self._final_events(*results))

    def fail(self, error: Exception) -> bytes:
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return named_event(self._event("failed", response=self._response))

    def _token_events(self, token: Token) -> Iterator[Json]:
        for kind, text in (("reasoning", token.reasoning), ("message", token.text)):
            if text:
                if not self._open or self._open["type"] != kind:
                    yield from self._begin_text(kind)
                self._pieces.append(text)
                yield self._text_event("delta", delta=text)
        for delta in token.tool_call_deltas:
            if delta.id is not None:
                yield from self._begin_item("function_call", call_id=delta.id, name=delta.name, arguments="")
            if delta.arguments:
                self._pieces.append(delta.arguments)
                yield self._item_event("function_call_arguments.delta", delta=delta.arguments)

    def _final_events(self, result: Completion) -> Iterator[Json]:
        status = "incomplete" if result.finish_reason == "length" else "completed"
        if not any(item["type"] != "reasoning" for item in self._items) and status == "completed":
            yield from self._begin_text("message")
        yield from self._end_item(status)
        usage, reasoning_tokens = result.usage, len(self._context.tokenizer.encode(result.reasoning or ""))
        self._response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": min(reasoning_tokens, usage.completion_tokens)},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        yield self._event(status, response=self._response)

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
        item["status"] = status
        if item["type"] == "function_call":
            item["arguments"] = text
            yield self._item_event("function_call_arguments.done", name=item["name"], arguments=text)
        else:
            item["content"][0]["text"] = text
            yield self._text_event("done", text=text)
            yield self._item_event("content_part.done", content_index=0, part=item["content"][0])
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)
