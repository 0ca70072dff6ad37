"""This module rewrites a conversation into forms that its chat template renders, so that no text is lost.

Each step changes only a form that the template lacks, so a conversation that renders whole passes through unchanged.
The exception is the order of tool results, which always becomes that of their calls. No step changes its input.
"""

import hashlib
import itertools
import re
import secrets
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from enum import Flag, auto
from typing import Any, NamedTuple

from ...models.tokenizers.chat import ChatTemplate
from ..jobs.replies.calls import CallSyntax, to_json
from .messages import INSTRUCTION_ROLES, Message, count_instructions
from .pairing import CallIndex, calls_of, pair_results

_GUIDE = "You can call these functions:\n{tools}\n\nTo call one, write:\n{example}"
_NO_RESULT = "(no result)"
_MARK = "q" + secrets.token_hex(12)
_ID_LENGTH = 9  # Mistral's templates refuse any other


class Form(Flag):
    """These are the things in a conversation that a template may drop or refuse. probing.py has an example of each."""

    TOOLS = auto()
    TERSE_TOOLS = auto()  # a tool without a description or parameters
    CALLS = auto()
    RESULTS = auto()
    SYSTEM = auto()
    DEVELOPER = auto()
    SECOND_SYSTEM = auto()
    LATE_SYSTEM = auto()
    ONLY_SYSTEM_LATE = auto()
    SYSTEM_WITHOUT_FINAL_USER = auto()
    NO_USER = auto()
    REPLY_FIRST = auto()
    CALL_FIRST = auto()
    SAME_ROLE_TWICE = auto()
    USER_AFTER_RESULT = auto()
    EMPTY_CONTENT = auto()
    NAME_OUTSIDE_ID = auto()  # a call whose id doesn't spell the function's name
    FOREIGN_ID = auto()
    NO_ID = auto()
    UNNAMED_RESULT = auto()
    PARALLEL_CALLS = auto()
    UNANSWERED_CALL = auto()
    RESULT_WITHOUT_CALL = auto()
    RESULT_AFTER_TEXT = auto()
    RESULT_AFTER_OTHER_CALL = auto()
    TEXT_WITH_CALL = auto()
    TEXT_WITH_EARLIER_CALL = auto()  # a call that a plain reply has since followed
    TEXT_ARGUMENTS = auto()  # arguments that are not JSON, as in a call that was cut off
    OTHER_ARGUMENTS = auto()  # arguments that are JSON, but not an object


class Fitter(NamedTuple):
    """A fitter renders conversations with one template, and avoids the forms in `lacks`."""

    template: ChatTemplate
    syntax: CallSyntax  # for calls that are written as text
    lacks: Form = Form(0)
    parts_roles: frozenset[str] = frozenset()  # the roles whose content the template reads only as a list of parts
    reasoning_field: str | None = None  # the message field that it reads reasoning from; "content" means a part
    tools_in_system_message: bool = False
    call_lead: str | None = None  # what it writes between the start of a reply and the name of the first call

    def render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        continues: bool,
        now: datetime,
        variables: dict[str, Any],
    ) -> str:
        lacks = self.lacks
        messages = _fit_results(_fit_instructions(messages, lacks), lacks)
        messages = self._write_as_text([_fit_arguments(message, lacks) for message in messages])
        if Form.SAME_ROLE_TWICE in lacks:
            messages = _merge(messages, [_is_same_turn(*pair) for pair in itertools.pairwise(messages)])
        if tools and Form.TOOLS in lacks:
            messages = self._add_tools(messages, [tool["function"] for tool in tools])
        messages, texts = self._move_text_off_calls(messages, continues)
        messages = list(_add_missing_turns(messages, lacks, continues))
        finished = len(messages) - 1 if continues else len(messages)
        messages[:finished] = map(self._finish, messages[:finished])
        messages = list(map(self._as_parts, messages))
        text = self.template.render(messages, self._offered(tools), continues, now, variables)
        return self._put_back(text, texts) if texts else text

    def _write_as_text(self, messages: list[Message]) -> list[Message]:
        if Form.RESULTS in self.lacks:
            joins = [first["role"] == second["role"] == "tool" for first, second in itertools.pairwise(messages)]
            written = [_result_as_text(message) if message["role"] == "tool" else message for message in messages]
            messages = _merge(written, joins, "\n")
        if Form.CALLS in self.lacks:
            messages = list(map(dict, messages))
            for message in messages:
                calls = [self.syntax.write(**call["function"]) for call in message.pop("tool_calls", [])]
                message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        return messages

    def _add_tools(self, messages: list[Message], functions: list[Any]) -> list[Message]:
        first, *rest = messages
        if self.tools_in_system_message:
            if first["role"] != "system":
                first, rest = {"role": "system", "content": ""}, messages
            return [first | {"tools": to_json(functions)}, *rest]
        example = self.syntax.write("the function's name", {_MARK: 0})
        example = example.replace(to_json({_MARK: 0}), "{its arguments}").replace(f"{_MARK}=0", "its arguments")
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

    def _move_text_off_calls(self, messages: list[Message], continues: bool) -> tuple[list[Message], list[str]]:
        """Takes out the text that the template would drop beside a call.

        A model writes such text and its call in one turn. So where the start of that turn is known, the call's name is
        marked, and the text is returned for `_put_back`. Otherwise the text becomes a message of its own.
        """
        end = 0
        if Form.TEXT_WITH_CALL in self.lacks:
            end = len(messages) - 1 if continues else len(messages)
        elif Form.TEXT_WITH_EARLIER_CALL in self.lacks:
            end = max((at for at, message in enumerate(messages) if _is_plain_reply(message)), default=0)
        result: list[Message] = []
        texts: list[str] = []
        for message in messages[:end]:
            if not calls_of(message) or not message["content"].strip():
                result.append(message)
            elif self.call_lead is None:
                result += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
            else:
                first, *rest = calls_of(message)
                marked = _with_function(first, name=f"{_MARK}{len(texts)}q{first['function']['name']}")
                result.append(message | {"content": "", "tool_calls": [marked, *rest]})
                texts.append(message["content"])
        return result + messages[end:], texts

    def _put_back(self, rendered: str, texts: list[str]) -> str:
        lead = self.call_lead or ""
        gap = "\n" if lead.startswith("{") else ""  # bare JSON has no marker to set it off
        mark = rf"{_MARK}(\d+)q"
        rendered = re.sub(re.escape(lead) + mark, lambda match: texts[int(match[1])] + gap + lead, rendered)
        return re.sub(mark, "", rendered)  # a template may repeat the name in the call's result

    def _finish(self, message: Message) -> Message:
        if Form.EMPTY_CONTENT in self.lacks and not message["content"] and not calls_of(message):
            message = message | {"content": " "}
        reasoning, field = message.get("reasoning_content"), self.reasoning_field
        if not reasoning or not field:
            return message
        if field == "content":
            parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
            return message | {"content": parts}
        if field == "thinking" and calls_of(message) and message["content"]:
            # gpt-oss has a single field for all text that precedes a tool call.
            return message | {"thinking": f"{reasoning}\n\n{message['content']}", "content": ""}
        return message | {field: reasoning}

    def _as_parts(self, message: Message) -> Message:
        if message["role"] in self.parts_roles and isinstance(message["content"], str):
            return message | {"content": [{"type": "text", "text": message["content"]}]}
        return message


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


def _fit_results(messages: list[Message], lacks: Form) -> list[Message]:
    answers = pair_results(messages)
    if Form.RESULT_WITHOUT_CALL in lacks:
        messages = [
            _result_as_text(message) if message["role"] == "tool" and at not in answers else message
            for at, message in enumerate(messages)
        ]
    if lacks & (Form.NAME_OUTSIDE_ID | Form.FOREIGN_ID | Form.NO_ID):
        messages = _fit_ids(messages, lacks)
    messages = list(messages)
    for at, index in answers.items():
        messages[at] = _answering(calls_of(messages[index.message])[index.number], messages[at], lacks)
    if _is_in_order(messages, answers) and not lacks & _forms_of_calls(messages, answers):
        return messages
    return list(_group_results(messages, answers, lacks))


def _result_as_text(result: Message) -> Message:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def _fit_ids(messages: list[Message], lacks: Form) -> list[Message]:
    """Replaces the ids that the template can't use. A new id depends only on earlier messages, so caching holds."""
    numbers = itertools.count()

    def fit(call: dict[str, Any], taken: set[str]) -> dict[str, Any]:
        given, number = call.get("id"), next(numbers)
        is_usable = isinstance(given, str) and given and given not in taken
        taken.add(given := str(given))
        if Form.NAME_OUTSIDE_ID in lacks:  # Kimi's spelling
            named = f"functions.{call['function']['name']}:"
            return call if is_usable and given.startswith(named) else call | {"id": f"{named}{number}"}
        if is_usable and (Form.FOREIGN_ID not in lacks or len(given) == _ID_LENGTH):
            return call
        return call | {"id": hashlib.sha256(b"%d" % number).hexdigest()[:_ID_LENGTH]}

    result = []
    for message in messages:
        taken = set[str]()
        calls = [fit(call, taken) for call in calls_of(message)]
        result.append(message | {"tool_calls": calls} if calls else message)
    return result


def _answering(call: dict[str, Any], result: Message, lacks: Form) -> Message:
    if lacks & (Form.NAME_OUTSIDE_ID | Form.FOREIGN_ID | Form.NO_ID):
        result = result | {"tool_call_id": call["id"]}
    return {"name": call["function"]["name"], **result} if Form.UNNAMED_RESULT in lacks else result


def _is_in_order(messages: list[Message], answers: dict[int, CallIndex]) -> bool:
    """Most templates show no ids, so a model takes the first result to be that of the first call, and so on."""
    order = list(answers.values())
    answered = set(order)
    skips_a_call = any(number and (message, number - 1) not in answered for message, number in order)
    follows_a_stray = any(messages[at - 1]["role"] == "tool" and at - 1 not in answers for at in answers)
    return order == sorted(order) and not skips_a_call and not follows_a_stray


def _forms_of_calls(messages: list[Message], answers: dict[int, CallIndex]) -> Form:
    found = Form(0)
    latest = latest_caller = calls = 0
    for at, message in enumerate(messages):
        if message["role"] != "tool":
            latest = at
        if count := len(calls_of(message)):
            latest_caller, calls = at, calls + count
        if count > 1:
            found |= Form.PARALLEL_CALLS
        if at in answers and answers[at].message != latest:
            found |= Form.RESULT_AFTER_TEXT if answers[at].message == latest_caller else Form.RESULT_AFTER_OTHER_CALL
    return found | Form.UNANSWERED_CALL if len(set(answers.values())) < calls else found


def _group_results(messages: list[Message], answers: dict[int, CallIndex], lacks: Form) -> Iterator[Message]:
    """Yields the messages with each result right after its call, and a stand-in for a result whose place matters."""
    results: dict[CallIndex, list[Message]] = defaultdict(list)
    for at, index in answers.items():
        results[index].append(messages[at])
    others = [at for at in range(len(messages)) if at not in answers]
    for at in others:
        message, calls = messages[at], calls_of(messages[at])
        own = [results[CallIndex(at, number)] for number in range(len(calls))]
        needed = max((number for number, each in enumerate(own) if each), default=0)
        if Form.UNANSWERED_CALL in lacks and at != others[-1]:
            needed = len(calls)
        for call, each in zip(calls[:needed], own):
            if not each:
                stand_in = {"role": "tool", "tool_call_id": call.get("id", ""), "content": _NO_RESULT}
                each.append(_answering(call, stand_in, lacks))
        if calls and Form.PARALLEL_CALLS in lacks:
            for call, each in zip(calls, own):
                yield from (message | {"tool_calls": [call]}, *each)
                message = {"role": "assistant", "content": ""}
        else:
            yield from (message, *itertools.chain(*own))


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
    opening = Form(0) if continues or any(message["role"] == "user" for message in messages) else Form.NO_USER
    if leading < len(messages) and messages[leading]["role"] != "user":
        opening |= Form.CALL_FIRST if calls_of(messages[leading]) else Form.REPLY_FIRST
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
