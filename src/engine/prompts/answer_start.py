"""This module extends a chat's prompt past any reasoning, to where the model would begin its answer."""

from datetime import datetime
from functools import cached_property

from ...errors import InvalidRequest
from ...params import SamplingParams
from .chats import ChatWriter, RenderedChat

_REPLY = "zreplyz"


class AnswerStart:
    def __init__(self, chats: ChatWriter) -> None:
        self._chats = chats

    def after(self, rendered: RenderedChat) -> str:
        text, format = rendered.text, self._chats.format
        opening, closing = rendered.reasoning or format.reasonings[0]
        thought = text.rpartition(opening)[2]
        on_own_lines = thought.startswith("\n")  # a model writes both markers in the same style
        if rendered.reasoning:
            text += ("\n" if on_own_lines and not thought[1:].endswith("\n") else "") + closing + format.next_message
        if not text.endswith(closing):
            return text + format.content_header
        # The templates of DeepSeek R1 and QwQ never show a reply's reasoning. Their models leave a blank line after it.
        return text + (self._gap or ("\n\n" if on_own_lines and closing == "</think>" else ""))

    @cached_property
    def _gap(self) -> str:
        """The whitespace that the template writes between empty reasoning and the answer."""
        chats = self._chats
        probe = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": _REPLY}]
        try:
            text = chats.write(chats.take(probe, [], SamplingParams()), False, datetime.now()).text
        except InvalidRequest:  # the template takes only one turn
            return ""
        _, closed, gap = text.partition(_REPLY)[0].rpartition(chats.format.reasonings[0].closing)
        return gap if closed and gap.isspace() else ""
