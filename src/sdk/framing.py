"""Turns a row of data into a prompt: fills in a template's fields, and may wrap the text in a chat."""

import math
import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from ..engine.prompts.intake import as_python, check_length
from ..errors import InvalidRequest


@dataclass(frozen=True)
class Framing:
    """A template's field is only a column's name. Nothing is evaluated, and braces in the values are left alone."""

    template: str | None = None
    system: str | None = None
    chat: bool = False

    def __post_init__(self) -> None:
        for name, value in (("template", self.template), ("system", self.system)):
            if value is not None and not isinstance(value, str):
                raise InvalidRequest(f"{name} must be a string, not {type(value).__name__}.")
        if self.template is not None and not self.fields:
            raise InvalidRequest('The template has no field. Name a column in braces, as in "Summarize: {text}".')

    @cached_property
    def _pieces(self) -> list[tuple[str, str | None]]:
        """The template's literal texts, each with the name of the field that follows it."""
        advice = "A field is a column's name in braces, such as {text}. Write {{ and }} for a brace itself."
        try:
            parsed = list(string.Formatter().parse(self.template or ""))
        except ValueError as error:
            raise InvalidRequest(f"The template can't be read ({error}). {advice}") from None
        if any(name == "" or spec or conversion for _, name, spec, conversion in parsed):
            raise InvalidRequest(f"The template has braces that hold more than a name, or less. {advice}")
        return [(text, name) for text, name, _, _ in parsed]

    @cached_property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(name for _, name in self._pieces if name is not None))

    def fill(self, value_of: Callable[[str], Any]) -> str:
        texts = {name: _as_text(name, value_of(name)) for name in self.fields}
        pieces = [piece for text, name in self._pieces for piece in (text, "" if name is None else texts[name])]
        check_length(sum(map(len, pieces)))
        return "".join(pieces)

    def frame(self, prompt: Any) -> Any:
        """Applies `chat` and `system` to a prompt. A chat that has its own system message keeps that one."""
        if isinstance(prompt, str) and (self.chat or self.system is not None):
            prompt = [{"role": "user", "content": prompt}]
        if self.system is None:
            return prompt
        if not isinstance(prompt, list | tuple) or not prompt or not hasattr(prompt[0], "get"):
            raise InvalidRequest("With system, a prompt must be text or a list of messages.")
        has_own = prompt[0].get("role") in ("system", "developer")
        return prompt if has_own else [{"role": "system", "content": self.system}, *prompt]


def _as_text(name: str, value: Any) -> str:
    value = as_python(value)
    is_nan = isinstance(value, float) and math.isnan(value)
    if value is None or is_nan or type(value).__name__ in ("NAType", "NaTType"):
        raise InvalidRequest(f"The field {name!r} is empty")
    if isinstance(value, list | tuple | dict):
        return msgspec.json.format(msgspec.json.encode(value, enc_hook=_plainer), indent=0).decode()
    return str(value)


def _plainer(value: Any) -> Any:
    plain = as_python(value)
    return str(value) if plain is value else plain
