"""The chat writer turns messages into a prompt's text, and says in what state that text leaves the reply."""

from datetime import datetime
from functools import cache, partial
from typing import Any, NamedTuple

from ...errors import InvalidRequest
from ...models.tokenizers.chat import ChatTemplate
from ...models.tokenizers.tokenizer import Tokenizer
from ...params import SamplingParams
from ..jobs.replies.formats import FORMATS, Reasoning, format_of
from .intake import check_length, map_strings
from .messages import Message, normalize
from .probing import probe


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
        self._support = cache(partial(probe, self._template, self.format.calls[0]))

    def take(self, prompt: list[Any], tools: list[dict[str, Any]], params: SamplingParams) -> Chat:
        """Normalizes and shields a chat.

        Markers in assistant messages stay special tokens, so that the template can find earlier reasoning. If the
        reasoning is in its own field, a marker in the content is text, and the template must not cut the content there.
        """
        shield = self._tokenizer.shield
        plain = normalize(prompt, self._template.source(bool(tools)))
        messages = map_strings(plain, shield)
        for message, original in zip(messages, plain):
            if message["role"] == "assistant":
                if params.continue_final_message and message is messages[-1]:
                    message["content"] = shield(
                        original["content"], self._tokenizer.added_in(self.format.markers(True))
                    )
                elif not message.get("reasoning_content"):
                    message["content"] = shield(original["content"], self._reasoning_markers)
        self._template.check_variables(params.template_kwargs or {})
        variables = map_strings(params.template_kwargs or {}, shield, keep_objects=True)
        fit_tool = self._support(bool(tools)).tools.fit
        return Chat(messages, list(map(fit_tool, map_strings(tools, shield))), variables)

    def write(self, chat: Chat, continues: bool, now: datetime) -> RenderedChat:
        support = self._support(bool(chat.tools))
        last = chat.messages[-1]
        thought = self._unfinished_reasoning(last) if continues and len(chat.messages) > 1 else None
        messages = chat.messages if thought is None else chat.messages[:-1]
        continues &= thought is None
        try:
            text = support.first_attempt.render(messages, chat.tools, continues, now, chat.variables)
        except InvalidRequest:
            text = support.second_attempt.render(messages, chat.tools, continues, now, chat.variables)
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
