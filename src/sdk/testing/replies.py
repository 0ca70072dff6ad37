"""This module spells a scripted reply as a model would, and runs it as a job."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from ...engine.jobs.generation import Generation, Prepared
from ...engine.jobs.protocol import Finished, Job
from ...engine.prompts.encoding import PromptEncoder
from ...engine.prompts.preparer import ModelTraits, Preparer
from ...engine.prompts.tools import read_tools, tool_choice
from ...engine.requests.tasks import GenerateTask
from ...engine.requests.ticket import Ticket
from ...engine.scheduling.sequence import ScheduledSequence
from ...errors import EngineClosed, EngineOverloaded, InvalidRequest, RequestFailed
from ...kernels.step import Sampled
from ...models.tokenizers.tokenizer import Tokenizer
from ...params import SamplingParams
from ...results import ToolCall
from .vocabulary import END


def _as_call(part: Any, params: SamplingParams) -> tuple[str, Any] | None:
    if isinstance(part, ToolCall):
        return part.name, part.arguments
    if params.tools and isinstance(part, Mapping) and part.keys() - {"id"} == {"name", "arguments"}:
        return part["name"], part["arguments"]
    return None


def _json(value: Any) -> str:
    return json.dumps(to_jsonable_python(value), ensure_ascii=False)


def _spell(reply: Any, params: SamplingParams) -> str:
    """This raises for a reply that a real engine could not have given to the request."""
    tools, must_call = tool_choice(params, read_tools(params))
    has_calls = isinstance(reply, list | tuple) and any(_as_call(part, params) for part in reply)
    parts = list(reply) if has_calls else [reply]
    calls = [call for part in parts if (call := _as_call(part, params))]
    if unknown := {name for name, _ in calls} - {tool.name for tool in tools}:
        raise RequestFailed(f"The script calls {min(unknown)!r}, which this request does not offer.")
    if must_call and not calls:
        raise RequestFailed("This request requires a tool call, and the script's reply has none.")
    if reply is None and params.schema is None:
        raise RequestFailed("The script's reply is None. Does its function return one?")
    texts = [part if isinstance(part, str) else _json(part) for part in parts if not _as_call(part, params)]
    written = (_json({"name": name, "arguments": arguments}).replace("</", "<\\/") for name, arguments in calls)
    return "\n".join([*texts, *(f"<tool_call>\n{call}\n</tool_call>" for call in written)])


def _within_budget(reply: str, prepared: Prepared, tokenizer: Tokenizer) -> str:
    """Shortens the reply's reasoning, as the engine would make a model do."""
    budget = prepared.constraints.reasoning_budget if prepared.constraints else None
    if budget is None or not reply.startswith("<think>"):
        return reply
    reasoning, closing, answer = reply.removeprefix("<think>").partition("</think>")
    kept = tokenizer.fast.decode(tokenizer.encode(reasoning)[:budget])
    return f"<think>{kept}{closing}{answer}" if budget else answer.lstrip("\n")


class _ScriptedGeneration(Generation):
    """It takes the script's tokens in place of the sampled ones. Past their end, it repeats the end token."""

    __slots__ = ("_error", "_script")

    def __init__(
        self, ticket: Ticket[Any], prepared: Prepared, tokenizer: Tokenizer, script: list[int], error: Exception | None
    ) -> None:
        prepared.constraints = None  # the script is not held to a grammar, and is parsed like any reply
        super().__init__(ticket, prepared, tokenizer)
        self._script = script
        self._error = error

    def take(self, scheduled: ScheduledSequence, sampled: Sampled) -> list[int]:
        if self._error:
            self.finished = True
            return []
        written = len(self.sequence.tokens) - self.sequence.prompt_length
        sampled.tokens[scheduled.row + scheduled.span.logit_rows - 1] = self._script[
            min(written, len(self._script) - 1)
        ]
        return super().take(scheduled, sampled)

    def complete(self, error: Exception | None = None) -> Finished:
        return super().complete(error or self._error)


class ScriptedPreparer(Preparer):
    def __init__(self, encoder: PromptEncoder, reply_to: Callable[[Ticket[Any]], Any]) -> None:
        reason = "A scripted engine only generates."
        super().__init__(ModelTraits("scripted", {}, why_no_pooling=reason, why_no_states=reason), encoder)
        self._reply_to = reply_to

    def prepare(self, ticket: Ticket[Any], draw_aside: object) -> Job:
        """The script decides the tokens, so logits processors are not called."""
        assert isinstance(ticket.task, GenerateTask)
        prepared, tokenizer = self._prepare_generation(ticket.task), self.encoder.tokenizer
        try:
            reply = self._reply_to(ticket)
        except Exception as error:
            reply = error
        if isinstance(reply, type) and issubclass(reply, Exception):
            reply = reply("The script raises this error.")
        if isinstance(reply, InvalidRequest | EngineOverloaded | EngineClosed):
            raise reply  # a real engine refuses these before it accepts the request
        if isinstance(reply, Exception):
            return _ScriptedGeneration(ticket, prepared, tokenizer, [], reply)
        script = tokenizer.encode(_within_budget(_spell(reply, ticket.task.params), prepared, tokenizer) + END)
        return _ScriptedGeneration(ticket, prepared, tokenizer, script, None)
