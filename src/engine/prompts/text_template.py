"""Puts a text to embed, or a pair to score, through a chat template, as sentence-transformers does."""

from datetime import datetime
from itertools import takewhile
from typing import Any

from ...errors import InvalidRequest, ModelError
from ...models.pooling import Messages, Pooling
from ...models.tokenizers.chat import ChatTemplate
from ...models.tokenizers.tokenizer import Tokenizer
from .encoding import PromptEncoder

_PROBES = ("zfirstz", "zsecondz")


class _GivenTemplate(ChatTemplate):
    def __init__(self, tokenizer: Tokenizer, source: str | None) -> None:
        super().__init__(tokenizer)
        self._given = source

    def source(self, with_tools: bool) -> str:
        return self._given or super().source(with_tools)


class TextTemplate:
    """A pair's messages have the roles query and document, and a text's has the role user."""

    def __init__(self, encoder: PromptEncoder, pooling: Pooling, settings: Messages) -> None:
        self._encoder = encoder
        self._settings = settings
        self._template = _GivenTemplate(encoder.tokenizer, settings.template)
        self._roles = ("query", "document") if pooling.task == "rerank" else ("user",)
        probes = _PROBES[: len(self._roles)]
        try:
            rendered = self._render("", *probes)
        except InvalidRequest as error:
            raise ModelError(f"This model's texts go through its chat template. {error}") from error
        for role, probe in zip(self._roles, probes):
            if probe not in rendered:
                raise ModelError(
                    f"This model's texts go through its chat template, which leaves out a message whose role is "
                    f"{role}. Pass chat_template= the one that it was trained with."
                )
        # The tokens that follow the last text are those on which two different texts agree.
        one, other = (encoder.tokenizer.encode(self._render("", *[text] * len(probes))) for text in ("0", "1 2 3 4"))
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(reversed(one), reversed(other)))
        self._ending = [token for token, _ in shared][::-1]

    def encode(self, prompt: str, texts: list[str], longest: int) -> tuple[list[int], int]:
        """Returns at most `longest` tokens, and how many there were. The template's ending is always kept."""
        ids = self._encoder.beginning(self._render(prompt, *texts), longest)
        if len(ids) <= longest:
            return ids, len(ids)
        return ids[: max(0, longest - len(self._ending))] + self._ending, len(ids)

    def _render(self, prompt: str, *texts: str) -> str:
        messages = [self._message("system", prompt)] if prompt else []
        messages += map(self._message, self._roles, texts)
        variables = {"add_generation_prompt": False} | self._settings.variables
        return self._template.render(messages, None, False, datetime.now(), variables)

    def _message(self, role: str, text: str) -> dict[str, Any]:
        # A document that spells a control token must not be able to end its turn and write the model's answer.
        text = self._encoder.tokenizer.shield(text)
        return {"role": role, "content": [{"type": "text", "text": text}] if self._settings.as_parts else text}
