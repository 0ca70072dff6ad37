"""The chat writer turns messages into a prompt's text, and says in what state that text leaves the reply."""

from datetime import datetime
from functools import cache, partial
from typing import Any, NamedTuple

from ...errors import InvalidRequest
from ...models.tokenizers.chat import ChatTemplate
from ...models.tokenizers.tokenizer import Tokenizer
from ...params import SamplingParams
from ..images.parts import GivenImage
from ..jobs.replies.formats import FORMATS, Reasoning, format_of
from .inline_reasoning import Parts, split_reasoning
from .intake import check_length, map_strings
from .messages import Message, calls_of, normalize
from .probing import probe


class Chat(NamedTuple):
    """A chat's strings have been through `Tokenizer.shield`, so user text can't become special tokens."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]
    images: list[GivenImage]


class RenderedChat(NamedTuple):
    text: str
    reasoning: Reasoning | None  # the reasoning block that the text leaves open
    may_reason: bool
    begun: str  # the reply's content so far, or its reasoning if that is open


class ChatWriter:
    def __init__(self, tokenizer: Tokenizer, reply_format: str | None, placeholder: str = "") -> None:
        """`placeholder` is what the template writes for an image, if the model takes images."""
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer)
        sources = self._template.source(False) + self._template.source(True)
        self.format = FORMATS[reply_format or format_of(sources)]
        self._reasoning_markers = {marker for reasoning in self.format.reasonings for marker in reasoning}
        opening = self.format.reasonings[0].opening
        self.knows_reasoning = opening in sources or bool(tokenizer.added_in(opening))
        self._support = cache(partial(probe, self._template, self.format, placeholder))

    def take(self, prompt: list[Any], tools: list[dict[str, Any]], params: SamplingParams) -> Chat:
        """Normalizes and shields a chat."""
        shield = self._tokenizer.shield
        plain, images = normalize(prompt, self._template.source(bool(tools)))
        messages = map_strings(plain, shield)
        for message, original in zip(messages, plain):
            if message["role"] == "assistant":
                continues = params.continue_final_message and message is messages[-1]
                message["content"] = self._shield_reply(self._split(original, continues, bool(tools)), continues)
        self._template.check_variables(params.template_kwargs or {})
        variables = map_strings(params.template_kwargs or {}, shield, keep_objects=True)
        fit_tool = self._support(bool(tools)).tools.fit
        return Chat(messages, list(map(fit_tool, map_strings(tools, shield))), variables, images)

    def _split(self, message: Message, continues: bool, with_tools: bool) -> Parts:
        if message["role"] != "assistant" or message.get("reasoning_content"):
            return Parts(answer=message["content"])
        opened, goes_on = self._support(with_tools).opened_reasoning, continues or bool(calls_of(message))
        return split_reasoning(message["content"], self.format.reasonings, opened, goes_on)

    def _shield_reply(self, parts: Parts, continues: bool) -> str:
        """The markers around inline reasoning stay as they are, for the template to find. Any others become text.

        A reply that is continued may have begun a call, so it keeps those markers too.
        """
        tokenizer = self._tokenizer
        keep = tokenizer.added_in(self.format.markers(True)) if continues else {}

        def as_text(text: str) -> str:
            return tokenizer.shield(tokenizer.disguise(text, self._reasoning_markers), keep)

        if self.format.next_message and not continues:  # gpt-oss's template refuses its markers in a content
            return as_text("".join(parts))
        return parts.opening + as_text(parts.thought) + parts.closing + as_text(parts.answer)

    def write(self, chat: Chat, continues: bool, now: datetime) -> RenderedChat:
        support = self._support(bool(chat.tools))
        last = chat.messages[-1]
        parts = self._split(last, True, bool(chat.tools)) if continues else Parts()
        thought = (
            _unfinished_reasoning(last, parts, support.reasoning_gap) if len(chat.messages) > 1 and continues else None
        )
        messages = chat.messages if thought is None else chat.messages[:-1]
        continues &= thought is None
        try:
            text = support.first_attempt.render(messages, chat.tools, continues, now, chat.variables)
        except InvalidRequest:
            text = support.second_attempt.render(messages, chat.tools, continues, now, chat.variables)
        check_length(len(text))
        if continues:
            begun = parts.answer if text.endswith(parts.answer) else parts.answer.rstrip()
            has_reasoned = bool(parts.closing or last.get("reasoning_content"))
            begun = begun.lstrip("\n") if has_reasoned else "".join(parts[:2]) + begun
            return RenderedChat(text, None, not (begun or has_reasoned), self._tokenizer.unshield(begun))
        ending = text[-64:].rstrip()
        opened = next((each for each in self.format.reasonings if ending.endswith(each.opening)), None)
        if thought is not None:
            own = opened or self.format.reasonings[0]
            text += thought.lstrip() if opened else own.opening + thought
            return RenderedChat(text, own, may_reason=True, begun=self._tokenizer.unshield(thought))
        closed = ending.endswith(tuple(each.closing for each in self.format.reasonings))
        return RenderedChat(text, opened, may_reason=not closed, begun="")


def _unfinished_reasoning(message: Message, parts: Parts, gap: str) -> str | None:
    """Returns the reasoning of a reply that stopped in the middle of it. Templates render only closed reasoning."""
    if message["role"] != "assistant" or calls_of(message):
        return None
    if parts.opening and not parts.closing:
        return parts.thought
    if message["content"] or not (thought := message.get("reasoning_content")):
        return None
    return str(thought if thought[0].isspace() else gap + thought)
