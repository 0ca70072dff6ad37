"""Each request is an OpenTelemetry span under its caller's, with the attributes of the GenAI conventions."""

import json
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

from ...params import SamplingParams, constraints_in
from ...results import Completion
from ...version import __version__
from ..requests.tasks import GenerateTask, PoolTask, Task
from ..requests.ticket import Ticket

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_REQUESTED = ("max_tokens", "temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty")


def _operation(task: Task[Any]) -> str:
    if isinstance(task, GenerateTask):
        is_chat = isinstance(task.prompt, list) and task.prompt and not isinstance(task.prompt[0], int)
        return "chat" if is_chat else "text_completion"
    if isinstance(task, PoolTask):
        return "embeddings" if task.query is None else "rerank"
    return "score"


def trace(ticket: Ticket[Any], model: str, with_content: bool) -> None:
    """Call this in the caller's context. An application that has not imported OpenTelemetry pays nothing."""
    if "opentelemetry.trace" not in sys.modules:
        return
    from opentelemetry.trace import get_tracer

    task, operation = ticket.task, _operation(ticket.task)
    attributes = {"gen_ai.operation.name": operation, "gen_ai.provider.name": "headrace", "gen_ai.request.model": model}
    span = get_tracer("headrace", __version__).start_span(f"{operation} {model}", attributes=attributes)
    if span.is_recording():
        if isinstance(task, GenerateTask):
            span.set_attribute("gen_ai.request.stream", ticket.tokens is not None)
        ticket.observer = partial(_end, span, ticket, model, with_content)


def _end(span: "Span", ticket: Ticket[Any], model: str, with_content: bool, result: Any) -> None:
    from opentelemetry.trace import StatusCode

    params, usage = ticket.task.params, result.usage
    attributes: dict[str, Any] = {
        "gen_ai.response.model": params.adapter or model,
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "headrace.queue_time": ticket.timings().queued,
        "headrace.tenant": params.tenant,
    }
    if isinstance(result, Completion):
        attributes |= _of_completion(result, result.params or params)
    if with_content:
        attributes |= _content(ticket.task.prompt, result)
    if result.error and ticket.abandoned:
        attributes["headrace.cancelled"] = True
    elif result.error:  # its message is left out, since it may quote the prompt
        attributes["error.type"] = type(result.error).__name__
        span.set_status(StatusCode.ERROR)
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
    span.end()


def _of_completion(result: Completion[Any], params: SamplingParams) -> dict[str, Any]:
    return {
        **{f"gen_ai.request.{name}": getattr(params, name) for name in _REQUESTED},
        "gen_ai.request.seed": params.seed if abs(params.seed or 0) < 2**63 else None,
        "gen_ai.request.stop_sequences": params.stop or None,
        "gen_ai.output.type": ("json" if params.schema is not None else "text") if constraints_in(params) else None,
        "gen_ai.response.finish_reasons": [result.finish_reason],
        "gen_ai.response.time_to_first_chunk": result.timings.first_token,
        "gen_ai.usage.output_tokens": result.usage.completion_tokens,
        "headrace.preemptions": result.preemptions,
    }


def _content(prompt: Any, result: Any) -> dict[str, str]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    given = [_message(each) for each in messages if isinstance(each, dict)]
    content = {"gen_ai.input.messages": given}
    if isinstance(result, Completion):
        content["gen_ai.output.messages"] = [_message(result.message) | {"finish_reason": result.finish_reason}]
    return {name: json.dumps(each, ensure_ascii=False, default=repr, skipkeys=True) for name, each in content.items()}


def _message(message: dict[str, Any]) -> dict[str, Any]:
    """The message has not been checked, and may be the reason why its request failed. Images are left out."""
    content, calls = message.get("content"), message.get("tool_calls")
    if isinstance(content, list):
        content = "\n".join(str(part["text"]) for part in content if isinstance(part, dict) and "text" in part)
    if message.get("role") == "tool":
        answer = {"type": "tool_call_response", "id": message.get("tool_call_id"), "response": content}
        return {"role": "tool", "parts": [answer]}
    texts = (("reasoning", message.get("reasoning_content")), ("text", content))
    parts = [{"type": kind, "content": text} for kind, text in texts if text]
    for call in calls if isinstance(calls, list) else ():
        if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
            parts.append({"type": "tool_call", "id": call.get("id"), **function})
    return {"role": message.get("role"), "parts": parts}
