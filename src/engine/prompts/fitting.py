"""This module rewrites a conversation into forms that its chat template renders, so that no text is lost.

Each step changes only a form that the template lacks, so a conversation that renders whole passes through unchanged.
The exception is the order of tool results, which always becomes that of their calls. No step changes its input.
"""

import contextlib
import itertools
import re
import secrets
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from ...errors import InvalidRequest
from ...models.tokenizers.chat import ChatTemplate
from ..images import marks
from ..jobs.replies.calls import to_json
from ..jobs.replies.formats import ReplyFormat
from .forms import Form
from .messages import INSTRUCTION_ROLES, Message, calls_of, count_instructions
from .tool_results import fit_results, missing_result, result_as_text

_GUIDE = "You can call these functions:\n{tools}\n\nTo call one, write:\n{example}"
_MARK = "q" + secrets.token_hex(12)
_LAST_CALL = _MARK + "last"


class Fitter(NamedTuple):
    """A fitter renders conversations with one template, and avoids the forms in `lacks`."""

    template: ChatTemplate
    format: ReplyFormat
    placeholder: str = ""  # what the template writes for an image
    lacks: Form = Form(0)
    image_roles: frozenset[str] = frozenset()  # the roles whose images it writes. Other images stay in the text.
    parts_roles: frozenset[str] = frozenset()  # the roles whose content the template reads only as a list of parts
    reasoning_field: str | None = None  # the message field that it reads reasoning from; "content" means a part
    tools_in_system_message: bool = False
    call_lead: str | None = None  # what it writes between the start of a reply and the name of the first call
    turn_end: str = ""  # what it writes after a reply

    def render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        continues: bool,
        now: datetime,
        variables: dict[str, Any],
    ) -> str:
        def attempt(fitted: list[Message], text_first: bool = False) -> str:
            return self._render(fitted, tools, continues, now, variables, text_first)

        messages = fit_results(_fit_instructions(messages, self.lacks), self.lacks)
        text = attempt(messages)
        if continues or not variables.get("add_generation_prompt", True) or self._leaves_turn_open(text):
            return text
        if calls := calls_of(messages[-1]):
            messages = fit_results([*messages, *map(missing_result, calls)], self.lacks)
            if self._leaves_turn_open(text := attempt(messages)):
                return text
        if messages[-1]["role"] == "tool" and self._leaves_turn_open(text := attempt(messages, text_first=True)):
            return text
        return attempt([*messages, {"role": "user", "content": ""}])

    def _leaves_turn_open(self, text: str) -> bool:
        """Some templates open a turn only after the user's, and Gemma 4's ends one at any text among its calls."""
        if not self.turn_end or self.turn_end not in text:
            return True
        rest = text.rpartition(self.turn_end)[2].strip()
        starts = [self.call_lead or "", *(reasoning.opening for reasoning in self.format.reasonings)]
        return bool(rest) and not (self.call_lead and self.call_lead in rest and rest.startswith(tuple(starts)))

    def _render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        continues: bool,
        now: datetime,
        variables: dict[str, Any],
        text_first: bool,
    ) -> str:
        """With `text_first`, all that the model has said since the user spoke goes before its calls, in one turn."""
        lacks = self.lacks
        if text_first:
            start = _start_of_last_turn(messages)
            joins = [_is_same_turn(*pair) for pair in itertools.pairwise(messages[start:])]
            messages = messages[:start] + _merge(messages[start:], joins)
        messages = self._write_as_text([_fit_arguments(message, lacks) for message in messages])
        if Form.SAME_ROLE_TWICE in lacks:
            messages = _merge(messages, [_is_same_turn(*pair) for pair in itertools.pairwise(messages)])
        if tools and Form.TOOLS in lacks:
            messages = self._add_tools(messages, [tool["function"] for tool in tools])
        messages, texts = self._move_text_off_calls(messages, continues, text_first)
        messages = list(_add_missing_turns(messages, lacks, continues))
        finished = len(messages) - 1 if continues else len(messages)
        messages[:finished] = map(self._fill, messages[:finished])
        messages = list(map(self._place_reasoning, messages))
        render = partial(self._write, tools=self._offered(tools), now=now, variables=variables)
        if continues and calls_of(messages[-1]):
            text = _continue_after_calls(messages, partial(render, continue_final_message=True))
        else:
            text = render(messages, continue_final_message=continues)
        return self._put_back(text, texts) if texts else text

    def _write(self, messages: list[Message], **options: Any) -> str:
        """Hands the template its images as parts. If it doesn't write them all, they stay in the text instead."""
        numbers = [marks.numbers_in(each["content"]) if each["role"] in self.image_roles else [] for each in messages]
        if any(numbers):
            split = [
                message | {"content": marks.as_parts(message["content"])} if own else self._as_parts(message)
                for message, own in zip(messages, numbers)
            ]
            with contextlib.suppress(InvalidRequest):
                rendered = self.template.render(split, **options)
                if text := marks.place(rendered, self.placeholder, list(itertools.chain(*numbers))):
                    return text
        return self.template.render(list(map(self._as_parts, messages)), **options)

    def _write_as_text(self, messages: list[Message]) -> list[Message]:
        if Form.RESULTS in self.lacks:
            joins = [first["role"] == second["role"] == "tool" for first, second in itertools.pairwise(messages)]
            written = [result_as_text(message) if message["role"] == "tool" else message for message in messages]
            messages = _merge(written, joins, "\n")
        if Form.CALLS in self.lacks:
            messages = list(map(dict, messages))
            for message in messages:
                calls = [self.format.calls[0].write(**call["function"]) for call in message.pop("tool_calls", [])]
                message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        return messages

    def _add_tools(self, messages: list[Message], functions: list[Any]) -> list[Message]:
        first, *rest = messages
        if self.tools_in_system_message:
            if first["role"] != "system":
                first, rest = {"role": "system", "content": ""}, messages
            return [first | {"tools": to_json(functions)}, *rest]
        example = self.format.calls[0].write("the function's name", {_MARK: 0})
        example = example.replace(to_json({_MARK: 0}), "{its arguments}").replace(f"{_MARK}=0", "its arguments")
        example = example.replace(_MARK, "an argument's name")  # where each has a tag of its own
        guide = _GUIDE.format(tools="\n".join(map(to_json, functions)), example=example)
        # The guide joins the first message, because some templates refuse system messages.
        parts = (first["content"], guide) if first["role"] == "system" else (guide, first["content"])
        return [first | {"content": "\n\n".join(parts)}, *rest]

    def _offered(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        if not tools or Form.TOOLS in self.lacks:
            return None
        if Form.TERSE_TOOLS not in self.lacks:
            return tools
        blanks = {"description": "", "parameters": {"type": "object", "properties": {}}}
        given = [{key: value for key, value in tool["function"].items() if value is not None} for tool in tools]
        return [tool | {"function": blanks | function} for tool, function in zip(tools, given)]

    def _move_text_off_calls(
        self, messages: list[Message], continues: bool, text_first: bool
    ) -> tuple[list[Message], list[str]]:
        """Takes out the text that the template would drop beside a call.

        A model writes such text and its call in one turn. So where the start of that turn is known, the call's name is
        marked, and the text is returned for `_put_back`. Otherwise the text becomes a message of its own.
        """
        end = 0
        if Form.TEXT_WITH_CALL in self.lacks:
            end = len(messages) - 1 if continues else len(messages)
        elif Form.TEXT_WITH_EARLIER_CALL in self.lacks:
            end = max((at for at, message in enumerate(messages) if _is_plain_reply(message)), default=0)
        start = _start_of_last_turn(messages) if text_first else len(messages)
        result: list[Message] = []
        texts: list[str] = []
        for at, message in enumerate(messages):
            if end <= at < start or not calls_of(message) or not message["content"].strip():
                result.append(message)
            elif self.call_lead is None:
                result += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
            else:
                first, *rest = calls_of(message)
                marked = _with_function(first, name=f"{_MARK}{len(texts)}q{first['function']['name']}")
                result.append(message | {"content": "", "tool_calls": [marked, *rest]})
                texts.append(message["content"])
        return result, texts

    def _put_back(self, rendered: str, texts: list[str]) -> str:
        lead = self.call_lead or ""
        gap = "\n" if lead.startswith("{") else ""  # bare JSON has no marker to set it off
        mark = rf"{_MARK}(\d+)q"
        rendered = re.sub(re.escape(lead) + mark, lambda match: texts[int(match[1])] + gap + lead, rendered)
        return re.sub(mark, "", rendered)  # a template may repeat the name in the call's result

    def _fill(self, message: Message) -> Message:
        is_refused = Form.EMPTY_CONTENT in self.lacks and not message["content"] and not calls_of(message)
        return message | {"content": " "} if is_refused else message

    def _place_reasoning(self, message: Message) -> Message:
        reasoning, field = message.get("reasoning_content"), self.reasoning_field
        if not reasoning or not field:
            return message
        if field == "content":
            parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
            return message | {"content": parts}
        if Form.TEXT_WITH_REASONED_CALL in self.lacks and calls_of(message) and message["content"]:
            # gpt-oss has a single field for all text that precedes a tool call.
            return message | {field: f"{reasoning}\n\n{message['content']}", "content": ""}
        return message | {field: reasoning}

    def _as_parts(self, message: Message) -> Message:
        if message["role"] in self.parts_roles and isinstance(message["content"], str):
            return message | {"content": [{"type": "text", "text": message["content"]}]}
        return message


def _continue_after_calls(messages: list[Message], render: Callable[[list[Message]], str]) -> str:
    """A message is continued from the end of its content, which only a few templates write after the calls."""
    *earlier, last = calls_of(messages[-1])
    marked = _with_function(last, name=_LAST_CALL + last["function"]["name"])
    with contextlib.suppress(InvalidRequest):  # some templates take no content beside a call
        if _LAST_CALL in (text := render([*messages[:-1], messages[-1] | {"tool_calls": [*earlier, marked]}])):
            return text.replace(_LAST_CALL, "")
    raise InvalidRequest(
        "continue_final_message can't continue a message that has tool_calls, since this chat template writes nothing "
        "after them. Append the calls' results instead, or remove tool_calls to go on from the text."
    )


def _merge(messages: list[Message], joins: list[bool], separator: str = "\n\n") -> list[Message]:
    """`joins` says, for each message after the first, whether it becomes part of the one before it."""
    starts = [at for at, is_joined in enumerate([False, *joins]) if not is_joined]
    result = []
    for start, end in itertools.pairwise([*starts, len(messages)]):
        run = messages[start:end]
        merged = {name: value for message in run for name, value in message.items()}
        for name in merged.keys() & {"content", "reasoning_content"}:
            merged[name] = separator.join(filter(None, (message.get(name) for message in run)))
        result.append(merged)
    return result


def _is_same_turn(first: Message, second: Message) -> bool:
    return first["role"] == second["role"] and (first["role"] == "user" or _is_plain_reply(first))


def _start_of_last_turn(messages: list[Message]) -> int:
    return max((at + 1 for at, each in enumerate(messages) if each["role"] not in ("assistant", "tool")), default=0)


def _is_plain_reply(message: Message) -> bool:
    return message["role"] == "assistant" and not calls_of(message)


def _fit_instructions(messages: list[Message], lacks: Form) -> list[Message]:
    """Joins the leading system messages, and makes the others part of the user's turn.

    Moving a late one to the front would change what it refers to, and would empty the conversation's prefix cache.
    """
    if Form.DEVELOPER in lacks:
        messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    leading = count_instructions(messages)
    moved = {at for at, message in enumerate(messages) if message["role"] in INSTRUCTION_ROLES}
    if Form.SYSTEM in lacks or (Form.SYSTEM_WITHOUT_FINAL_USER in lacks and messages[-1]["role"] != "user"):
        leading = 0
    elif (Form.LATE_SYSTEM if len(moved) > 1 else Form.ONLY_SYSTEM_LATE) in lacks:
        moved -= set(range(leading))
    else:
        moved.clear()
    messages = [message | {"role": "user"} if at in moved else message for at, message in enumerate(messages)]

    def joins(at: int) -> bool:
        if at < leading:
            return Form.SECOND_SYSTEM in lacks
        return (at in moved or at - 1 in moved) and _is_same_turn(messages[at - 1], messages[at])

    return _merge(messages, list(map(joins, range(1, len(messages)))))


def _fit_arguments(message: Message, lacks: Form) -> Message:
    def fit(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        form = Form.TEXT_ARGUMENTS if isinstance(arguments, str) else Form.OTHER_ARGUMENTS
        if isinstance(arguments, dict) or form not in lacks:
            return call
        return _with_function(call, arguments={"arguments": arguments})

    return message | {"tool_calls": list(map(fit, calls_of(message)))} if calls_of(message) else message


def _with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | changes}


def _add_missing_turns(messages: list[Message], lacks: Form, continues: bool) -> Iterator[Message]:
    """Yields the messages with an empty turn wherever the template needs the other side to have spoken."""
    leading = count_instructions(messages)
    yield from messages[:leading]
    if continues and leading == len(messages):
        return
    opening = Form(0) if any(message["role"] == "user" for message in messages) else Form.NO_USER
    if leading < len(messages) and messages[leading]["role"] != "user":
        call_first = Form.CALL_AFTER_SYSTEM if leading else Form.CALL_FIRST
        opening |= call_first if calls_of(messages[leading]) else Form.REPLY_FIRST
    speaker = "assistant"
    if opening & lacks:
        speaker = "user"
        yield {"role": speaker, "content": ""}
    for message in messages[leading:]:
        # Mistral's templates want the two sides to alternate, and don't count calls and results.
        if Form.USER_AFTER_RESULT in lacks and (message["role"] == "user" or _is_plain_reply(message)):
            if message["role"] == speaker:
                yield {"role": "assistant" if speaker == "user" else "user", "content": ""}
            speaker = message["role"]
        yield message
