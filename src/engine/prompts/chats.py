"""The chat writer renders messages with the model's chat template, and adds as text what the template would drop."""

from collections.abc import Mapping
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

from ...errors import InvalidRequest
from ...models.tokenizers.chat import ChatTemplate
from ...models.tokenizers.tokenizer import Tokenizer
from ...params import SamplingParams
from ..jobs.replies.calls import to_json
from ..jobs.replies.formats import FORMATS, Reasoning, format_of
from .intake import check_length, map_strings
from .messages import normalize

Message = dict[str, Any]
_GUIDE = "You can call these functions:\n{tools}\n\nTo call one, write:\n{example}"
_PROBE = "zprobez"


class TemplateSupport(NamedTuple):
    """These flags say what a chat template renders. They are found by rendering probe messages."""

    tools: bool
    terse_tools: bool  # it accepts tools without a description or parameters
    tools_in_system_message: bool
    calls: bool
    results: bool
    reasoning_field: str | None  # the message field that it reads reasoning from; "content" means a content part


class Chat(NamedTuple):
    """A chat's strings have been through `Tokenizer.shield`, so user text can't become special tokens."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]


class RenderedChat(NamedTuple):
    text: str
    reasoning: Reasoning | None  # the reasoning block that the text leaves open
    may_reason: bool
    begun: str  # the reply's content so far, or its reasoning if that is open


class ChatWriter:
    def __init__(self, tokenizer: Tokenizer, reply_format: str | None) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer)
        sources = self._template.source(False) + self._template.source(True)
        self.format = FORMATS[reply_format or format_of(sources)]
        self._reasoning_markers = {marker for reasoning in self.format.reasonings for marker in reasoning}
        opening = self.format.reasonings[0].opening
        self.knows_reasoning = opening in sources or bool(tokenizer.added_in(opening))
        self._support = cache(self._probe)

    def take(self, prompt: list[Any], tools: list[dict[str, Any]], params: SamplingParams) -> Chat:
        """Normalizes and shields a chat.

        Markers in assistant messages stay special tokens, so that the template can find earlier reasoning.
        """
        shield = self._tokenizer.shield
        plain = normalize(prompt, self._template.source(bool(tools)))
        messages = map_strings(plain, shield)
        for message, original in zip(messages, plain):
            if message["role"] == "assistant":
                is_begun = params.continue_final_message and message is messages[-1]
                own = self._tokenizer.added_in(self.format.markers(True)) if is_begun else self._reasoning_markers
                message["content"] = shield(original["content"], keep=own)
        variables = map_strings(params.template_kwargs or {}, shield, keep_objects=True)
        return Chat(messages, map_strings(tools, shield), variables)

    def write(self, chat: Chat, continues: bool, now: datetime) -> RenderedChat:
        support = self._support(bool(chat.tools))
        last = chat.messages[-1]
        thought = self._unfinished_reasoning(last) if continues and len(chat.messages) > 1 else None
        messages = self._add_unsupported(chat.messages if thought is None else chat.messages[:-1], chat.tools, support)
        continues &= thought is None
        finished = len(messages) - 1 if continues else len(messages)
        messages[:finished] = [_place_reasoning(message, support.reasoning_field) for message in messages[:finished]]
        text = self._template.render(messages, _offered(chat.tools, support), continues, now, chat.variables)
        check_length(len(text))
        if continues:
            begun = last["content"] if text.endswith(last["content"]) else last["content"].rstrip()
            for reasoning in self.format.reasonings:
                begun = begun.split(reasoning.closing)[-1].lstrip() if reasoning.closing in begun else begun
            return RenderedChat(text, None, not begun, self._tokenizer.unshield(begun))
        ending = text[-64:].rstrip()
        opened = next((each for each in self.format.reasonings if ending.endswith(each.opening)), None)
        if thought is not None:
            own = opened or self.format.reasonings[0]
            text += thought.lstrip() if opened else own.opening + thought
            return RenderedChat(text, own, may_reason=True, begun=self._tokenizer.unshield(thought))
        closed = ending.endswith(tuple(each.closing for each in self.format.reasonings))
        return RenderedChat(text, opened, may_reason=not closed, begun="")

    def _unfinished_reasoning(self, message: Message) -> str | None:
        """Returns the reasoning of a reply that stopped in the middle of it. Templates render only closed reasoning."""
        content: str = message["content"].lstrip()
        if message["role"] != "assistant" or message.get("tool_calls"):
            return None
        for opening, closing in self.format.reasonings:
            if content.startswith(opening) and closing not in content:
                return content.removeprefix(opening)
        return None if content else message.get("reasoning_content")

    def _add_unsupported(
        self, messages: list[Message], tools: list[dict[str, Any]], support: TemplateSupport
    ) -> list[Message]:
        """Rewrites as plain text the tools, tool calls and tool results that the template doesn't render."""
        syntax = self.format.calls[0]
        result: list[Message] = []
        for message, previous in zip(messages, [{}, *messages]):
            message = dict(message)
            if message["role"] == "tool" and not support.results:
                content = f"<tool_response>\n{message['content']}\n</tool_response>"
                if previous.get("role") == "tool":
                    content = f"{result.pop()['content']}\n{content}"
                message = {"role": "user", "content": content}
            if not support.calls:
                calls = [syntax.write(**call["function"]) for call in message.pop("tool_calls", [])]
                message["content"] = "\n".join(filter(None, [message["content"], *calls]))
            result.append(message)
        if tools and not support.tools:
            self._add_tools(result, [tool["function"] for tool in tools], support)
        return result

    def _add_tools(self, messages: list[Message], functions: list[Any], support: TemplateSupport) -> None:
        first = messages[0]
        if support.tools_in_system_message:
            if first["role"] != "system":
                messages.insert(0, {"role": "system", "content": ""})
            messages[0]["tools"] = to_json(functions)
            return
        example = self.format.calls[0].write("the function's name", {_PROBE: 0})
        example = example.replace(to_json({_PROBE: 0}), "{its arguments}").replace(f"{_PROBE}=0", "its arguments")
        guide = _GUIDE.format(tools="\n".join(map(to_json, functions)), example=example)
        # The guide joins the first message, because some templates refuse system messages.
        parts = (first["content"], guide) if first["role"] == "system" else (guide, first["content"])
        first["content"] = "\n\n".join(parts)

    def _probe(self, with_tools: bool) -> TemplateSupport:
        def function(name: str) -> dict[str, Any]:
            parameters = {
                "type": "object",
                "properties": {"a": {"type": "string", "description": "A."}},
                "required": ["a"],
            }
            return {"type": "function", "function": {"name": name, "description": "F.", "parameters": parameters}}

        def shows(*messages: Mapping[str, Any], tool: dict[str, Any] | None = None) -> bool:
            tools = [tool or function("f")] if with_tools else None
            try:
                return _PROBE in self._template.render(map_strings(messages, str), tools, False, datetime.now(), {})
            except InvalidRequest:
                return False

        def call(argument: str) -> Message:
            made = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"a": argument}}}
            return {"role": "assistant", "content": "", "tool_calls": [made]}

        def answer(content: str) -> Message:
            return {"role": "tool", "tool_call_id": "abcdefghi", "name": "f", "content": content}

        ask = {"role": "user", "content": "Q"}
        source = self._template.source(with_tools)
        calls = shows(ask, call(_PROBE), answer("R"))
        # A template that merely prints any role's name has no real support for tool results.
        knows_tools = calls or any(word in source for word in ("tools", "'tool'", '"tool"'))
        fields = ["reasoning_content", "reasoning", "thinking"]
        if "'thinking'" in source or '"thinking"' in source:  # other templates would print a list of parts raw
            fields.append("content")
        reasoned = call("x") | {"reasoning_content": _PROBE}
        return TemplateSupport(
            tools=shows(ask, tool=function(_PROBE)),
            terse_tools=shows(ask, tool={"type": "function", "function": {"name": _PROBE}}),
            tools_in_system_message=shows({"role": "system", "content": "S", "tools": _PROBE}, ask),
            calls=calls,
            results=knows_tools
            and shows(ask, call("x") if calls else {"role": "assistant", "content": "A"}, answer(_PROBE)),
            reasoning_field=next(
                (name for name in fields if shows(ask, _place_reasoning(reasoned, name), answer("R"))), None
            ),
        )


def _offered(tools: list[dict[str, Any]], support: TemplateSupport) -> list[dict[str, Any]] | None:
    if not (tools and support.tools):
        return None
    blanks = {} if support.terse_tools else {"description": "", "parameters": {"type": "object", "properties": {}}}
    return [tool | {"function": blanks | tool["function"]} for tool in tools]


def _place_reasoning(message: Message, field: str | None) -> Message:
    reasoning = message.get("reasoning_content")
    if not reasoning or not field:
        return message
    if field == "content":
        parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
        return message | {"content": parts}
    if field == "thinking" and message.get("tool_calls") and message["content"]:
        # gpt-oss has a single field for all text that precedes a tool call.
        return message | {"thinking": f"{reasoning}\n\n{message['content']}", "content": ""}
    return message | {field: reasoning}
