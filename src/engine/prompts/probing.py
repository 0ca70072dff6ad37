"""This module learns what a chat template drops and what it refuses, by rendering short conversations with it."""

import re
from datetime import datetime
from typing import Any, NamedTuple

from ...errors import InvalidRequest
from ...models.tokenizers.chat import ChatTemplate
from ..images.marks import mark, placed_mark
from ..jobs.replies.calls import to_json
from ..jobs.replies.formats import Reasoning, ReplyFormat
from .fitting import Fitter
from .forms import Form
from .intake import map_strings
from .messages import Message, calls_of, has_literal
from .tool_results import pair_results
from .tool_schemas import ToolFitter

_PROBE = "zprobez"
_TEXTS = re.compile(r"ztext\w+z")


class TemplateSupport(NamedTuple):
    """A refusal is seen when it happens, and may depend on much else. So it is avoided only on a second attempt."""

    first_attempt: Fitter  # avoids what the template drops
    second_attempt: Fitter  # also avoids what it refuses
    tools: ToolFitter
    opened_reasoning: Reasoning | None  # the reasoning that the template opens for the model, if thinking is on
    reasoning_gap: str  # the whitespace that it writes after the opening marker


def _say(role: str, number: int = 0) -> Message:
    return {"role": role, "content": f"ztext{role}{number}z"}


def _name(number: int) -> str:
    return f"zname{number}z"


def _call(*numbers: int, content: str = "", arguments: Any = None, id: str = "abcdefgh{}") -> Message:
    calls = []
    for number in numbers:
        function = {"name": _name(number), "arguments": arguments or {"a": f"ztextargument{number}z"}}
        calls.append({"type": "function", "function": function} | ({"id": id.format(number)} if id else {}))
    return {"role": "assistant", "content": content, "tool_calls": calls}


def _result(number: int, id: str = "abcdefgh{}") -> Message:
    return _say("tool", number) | ({"tool_call_id": id.format(number)} if id else {})


def _tool(name: str, description: str = "F.") -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


_SYSTEM, _ASK, _REPLY, _AGAIN = _say("system"), _say("user"), _say("assistant"), _say("user", 1)
_ROUND = [_ASK, _call(0), _result(0)]
_TALKING = [_ASK, _call(0, content="ztextfirstz"), _result(0), _call(1, content="ztextsecondz"), _result(1)]
_LATE = [_ASK, _call(0), _AGAIN, _call(1), _result(0)]
_BY_ROLE = {
    "user": [_ASK],
    "assistant": [_ASK, _REPLY, _AGAIN],
    "system": [_SYSTEM, _ASK],
    "developer": [_say("developer"), _ASK],
    "tool": _ROUND,
}
_LONG_ID = "call_abcdefghijklmnopqrstuvw{}"


def _examples(roles: list[str]) -> dict[Form, list[list[Message]]]:
    """Returns conversations that have each form. `roles` are those of instructions that the template names."""
    late = [[_ASK, _REPLY, _say(role, 1), _AGAIN] for role in roles] + [[_ASK, _say(role, 1)] for role in roles]
    return {
        Form.SYSTEM: [[_SYSTEM, _ASK]],
        Form.DEVELOPER: [[_say(role), _ASK] for role in roles if role != "system"],
        Form.SECOND_SYSTEM: [[_SYSTEM, _say(role, 1), _ASK] for role in roles],
        Form.LATE_SYSTEM: [[_SYSTEM, *messages] for messages in late],
        Form.ONLY_SYSTEM_LATE: late,
        Form.SYSTEM_WITHOUT_FINAL_USER: [[_SYSTEM, _ASK, _REPLY]],
        Form.NO_USER: [[_SYSTEM]],
        Form.REPLY_FIRST: [[_REPLY, _ASK]],
        Form.CALL_FIRST: [[_call(0), _result(0), _REPLY, _ASK]],
        Form.CALL_AFTER_SYSTEM: [[_SYSTEM, _call(0), _result(0), _REPLY, _ASK]],
        Form.SAME_ROLE_TWICE: [[_ASK, _AGAIN], [_ASK, _REPLY, _say("assistant", 1), _AGAIN]],
        Form.USER_AFTER_RESULT: [[*_ROUND, _AGAIN]],
        Form.EMPTY_CONTENT: [
            [_ASK, _REPLY | {"content": ""}, _AGAIN],
            [_ASK | {"content": ""}, _call(0), _result(0) | {"content": ""}],
        ],
        Form.FOREIGN_ID: [[_ASK, _call(0, id=id), _result(0, id)] for id in (_LONG_ID, "{}")],
        Form.PARALLEL_CALLS: [[_ASK, _call(0, 1), _result(0), _result(1)]],
        Form.NO_ID: [[_ASK, _call(0, 1, id=""), _result(0, ""), _result(1, "")]],
        Form.UNANSWERED_CALL: [[_ASK, _call(0), _AGAIN]],
        Form.UNANSWERED_EARLIER_CALL: [[_ASK, _call(0), _AGAIN, _call(1), _result(1)]],
        Form.RESULT_WITHOUT_CALL: [[_ASK, _REPLY, _result(0, _LONG_ID)], [*_ROUND, _result(1)]],
        Form.RESULT_AFTER_TEXT: [[_ASK, _call(0), text, _result(0)] for text in (_AGAIN, _REPLY)],
        Form.RESULT_AFTER_OTHER_CALL: [[_ASK, _call(0), _call(1), _result(0), _result(1)]],
        Form.RESULT_IN_ANOTHERS_PLACE: [_LATE],
        Form.TEXT_WITH_CALL: [_TALKING],
        Form.TEXT_WITH_EARLIER_CALL: [[*_TALKING, _REPLY, _AGAIN]],
        Form.TEXT_ARGUMENTS: [[_ASK, _call(0, arguments='{"a": "ztextcutz'), _result(0)]],
        Form.OTHER_ARGUMENTS: [[_ASK, _call(0, arguments=["ztextlistedz"]), _result(0)]],
    }


def probe(template: ChatTemplate, format: ReplyFormat, placeholder: str, with_tools: bool) -> TemplateSupport:
    return _Prober(Fitter(template, format, placeholder), with_tools).run()


class _Prober:
    """Each finding goes into the fitter at once, so that it doesn't make the later probes fail too."""

    def __init__(self, fitter: Fitter, with_tools: bool) -> None:
        self._fitter = fitter
        self._source = fitter.template.source(with_tools)
        self._tools = [_tool("f", "ztexttoolz")] if with_tools else []

    def run(self) -> TemplateSupport:
        self._find_parts_roles()
        self._find_tool_support()
        self._find_call_lead()
        if self._fitter.placeholder:
            self._find_image_roles()
        names_shown = self._render(_ROUND).count(_name(0))
        shows_tools = "ztexttoolz" in self._render([_ASK])
        if names_shown < 2 and self._render(_ROUND).count(_result(0)["tool_call_id"]) < 2:
            self._lack(Form.RESULT_IN_ANOTHERS_PLACE)
        refused = Form(0)
        roles = ["system", "developer"] if has_literal(self._source, "developer") else ["system"]
        for form, examples in _examples(roles).items():
            for messages in examples:
                if not (text := self._render(messages)):
                    refused |= form
                elif not _is_whole(messages, text, names_shown) or (shows_tools and "ztexttoolz" not in text):
                    self._lack(form)
        if not _is_whole(_TALKING, self._render(_TALKING), names_shown):  # the lead differs from call to call
            self._fitter = self._fitter._replace(call_lead=None)
        fitter = self._fitter._replace(turn_end=self._find_turn_end())
        tools = ToolFitter(lambda tool: self._render([_ASK], [tool]), bool(self._tools))
        return TemplateSupport(fitter, fitter._replace(lacks=fitter.lacks | refused), tools, *self._find_reasoning())

    def _render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        variables: dict[str, Any] | None = None,
        **changes: Any,
    ) -> str:
        """Returns an empty text if the template refuses the messages."""
        messages, tools = map_strings([messages, tools or self._tools], str)  # a template may change what it is given
        try:
            return self._fitter._replace(**changes).render(
                messages, tools or [], False, datetime.now(), variables or {}
            )
        except InvalidRequest:
            return ""

    def _find_turn_end(self) -> str:
        """Returns an empty text if the template opens no turn even after the user's, since then nothing would help."""
        closed = self._render([_ASK, _REPLY], variables={"add_generation_prompt": False})
        end = closed.partition(_REPLY["content"])[2].strip()
        return "" if self._render([_ASK]).rstrip().endswith(end) else end

    def _find_reasoning(self) -> tuple[Reasoning | None, str]:
        reasonings = self._fitter.format.reasonings
        ending = self._render([_ASK], variables={"enable_thinking": True, "thinking": True}).rstrip()
        reasoned = self._render([_ASK, _call(0) | {"reasoning_content": _PROBE}, _result(0)])
        gap = re.search(rf"{re.escape(reasonings[0].opening)}(\s*){_PROBE}", reasoned)
        return next((each for each in reasonings if ending.endswith(each.opening)), None), gap[1] if gap else ""

    def _lack(self, form: Form) -> None:
        self._fitter = self._fitter._replace(lacks=self._fitter.lacks | form)

    def _find_parts_roles(self) -> None:
        for role, messages in _BY_ROLE.items():
            text, roles = _say(role)["content"], self._fitter.parts_roles | {role}
            if text not in self._render(messages) and text in self._render(messages, parts_roles=roles):
                self._fitter = self._fitter._replace(parts_roles=roles)

    def _find_image_roles(self) -> None:
        for role, messages in _BY_ROLE.items():
            text, roles = _say(role)["content"], self._fitter.image_roles | {role}
            content = text + mark(0) + _PROBE
            shown = [each | {"content": content} if each["content"] == text else each for each in messages]
            rendered = self._render(shown, image_roles=roles)
            before, placed, after = rendered.partition(placed_mark(0))
            if placed and text in before and _PROBE in after:
                self._fitter = self._fitter._replace(image_roles=roles)

    def _find_tool_support(self) -> None:
        result = _result(0) | {"name": _name(0)}
        calls = "ztextargument0z" in self._render([_ASK, _call(0), result])
        # A template that merely prints any role's name has no real support for tool results.
        knows_tools = calls or "tools" in self._source or has_literal(self._source, "tool")
        before_result = [_ASK, _call(0) if calls else _REPLY]
        reasoned = [_ASK, _call(0) | {"reasoning_content": _PROBE}, result]
        fields = ["reasoning_content", "reasoning", "thinking"]
        if has_literal(self._source, "thinking"):  # other templates would print a list of parts raw
            fields.append("content")
        field = next((name for name in fields if _PROBE in self._render(reasoned, reasoning_field=name)), None)
        talking = [_ASK, reasoned[1] | _REPLY, result]
        supported = {
            Form.TEXT_WITH_REASONED_CALL: not calls
            or _REPLY["content"] in self._render(talking, reasoning_field=field),
            Form.TOOLS: bool(self._tools) and _PROBE in self._render([_ASK], [_tool(_PROBE)]),
            Form.TERSE_TOOLS: _PROBE in self._render([_ASK], [{"type": "function", "function": {"name": _PROBE}}]),
            Form.CALLS: calls,
            Form.RESULTS: knows_tools and result["content"] in self._render([*before_result, result]),
            Form.UNNAMED_RESULT: result["content"] in self._render([*before_result, _result(0)]),
        }
        self._fitter = self._fitter._replace(
            reasoning_field=field,
            tools_in_system_message=_PROBE in self._render([_SYSTEM | {"tools": _PROBE}, _ASK]),
        )
        for form, is_supported in supported.items():
            if not is_supported:
                self._lack(form)
        if (unanswered := self._render([_ASK, _call(0)])) and _name(0) not in unanswered:
            self._lack(Form.NAME_OUTSIDE_ID)

    def _find_call_lead(self) -> None:
        before_text, text, _ = self._render([_ASK, _REPLY]).partition(_REPLY["content"])
        before_name, name, _ = self._render([_ASK, _call(0)]).partition(_name(0))
        if text and name and before_name.startswith(before_text):
            self._fitter = self._fitter._replace(call_lead=before_name.removeprefix(before_text))


def _is_whole(messages: list[Message], rendered: str, names_shown: int) -> bool:
    """Returns whether every text is there, and no result is shown under another call's name.

    `names_shown` is the number of times that the template names a function for one call and its result.
    """
    answered = [calls_of(messages[message])[number] for message, number in pair_results(messages).values()]
    return all(text in rendered for text in _TEXTS.findall(to_json(messages))) and all(
        rendered.count(call["function"]["name"]) == names_shown for call in answered
    )
