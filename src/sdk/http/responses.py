"""The output of the Responses API: its items, and the events that build them."""

import itertools
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ...results import Completion, Token, ToolCallDelta

if TYPE_CHECKING:
    from ...models.tokenizers.tokenizer import Tokenizer

Event = dict[str, Any]
_ECHOED: dict[str, Any] = {
    "instructions": None, "max_output_tokens": None, "metadata": {}, "parallel_tool_calls": True, "reasoning": None,
    "temperature": None, "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [], "top_p": None,
    "truncation": "disabled",
}  # fmt: skip
_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
_PARTS = {"reasoning": "reasoning_text", "message": "output_text"}


class ResponseWriter:
    """One item is open at a time. An event must be encoded before the next is asked for, since they share parts."""

    def __init__(
        self, request: dict[str, Any], model: str, tokenizer: "Tokenizer", identity: str, created: int
    ) -> None:
        self._tokenizer = tokenizer
        self._identity = identity
        self._numbers = itertools.count()
        self._items: list[dict[str, Any]] = []
        self._open: dict[str, Any] | None = None
        self._pieces: list[str] = []
        echoed = {name: usual if request.get(name) is None else request[name] for name, usual in _ECHOED.items()}
        self.response: dict[str, Any] = {
            "id": f"resp_{identity}", "object": "response", "created_at": created, "model": model, "store": False,
            "status": "in_progress", "error": None, "incomplete_details": None, "output": self._items, "usage": None,
            **echoed,
        }  # fmt: skip

    def whole(self, result: Completion) -> dict[str, Any]:
        calls = [
            ToolCallDelta(index=n, id=call.id, name=call.name, arguments=json.dumps(call.arguments, ensure_ascii=False))
            for n, call in enumerate(result.tool_calls)
        ]
        everything = Token(id=0, reasoning=result.reasoning or "", text=result.text, tool_call_deltas=calls)
        for _ in itertools.chain(self.add(everything), self.end(result)):
            pass
        return self.response

    def begin(self) -> Iterator[Event]:
        yield self._event("created", response=self.response)
        yield self._event("in_progress", response=self.response)

    def add(self, token: Token) -> Iterator[Event]:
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

    def end(self, result: Completion) -> Iterator[Event]:
        status = "incomplete" if result.finish_reason == "length" else "completed"
        if not any(item["type"] != "reasoning" for item in self._items) and status == "completed":
            yield from self._begin_text("message")
        yield from self._end_item(status)
        usage, reasoned = result.usage, len(self._tokenizer.encode(result.reasoning or ""))
        self.response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": min(reasoned, usage.completion_tokens)},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        yield self._event(status, response=self.response)

    def fail(self, error: Exception) -> Event:
        self.response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._event("failed", response=self.response)

    def _event(self, kind: str, /, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, kind: str, /, **fields: Any) -> Event:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _text_event(self, stage: str, **fields: Any) -> Event:
        part = _PARTS[self._items[-1]["type"]]
        extra: dict[str, Any] = {"logprobs": []} if part == "output_text" else {}
        return self._item_event(f"{part}.{stage}", content_index=0, **fields, **extra)

    def _begin_item(self, kind: str, /, **fields: Any) -> Iterator[Event]:
        yield from self._end_item("completed")
        identity = f"{_PREFIXES[kind]}_{self._identity}{len(self._items):04}"
        self._open = {"id": identity, "type": kind, "status": "in_progress", **fields}
        self._items.append(self._open)
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=self._open)

    def _begin_text(self, kind: str) -> Iterator[Event]:
        own: dict[str, Any] = {"role": "assistant"} if kind == "message" else {"summary": []}
        yield from self._begin_item(kind, content=[], **own)
        part: dict[str, Any] = {"type": _PARTS[kind], "text": ""}
        if kind == "message":
            part |= {"annotations": [], "logprobs": []}
        self._items[-1]["content"].append(part)
        yield self._item_event("content_part.added", content_index=0, part=part)

    def _end_item(self, status: str) -> Iterator[Event]:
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
