"""Turns a row of data into a prompt: fills in a template's fields, and may wrap the text in a chat."""

import math
import re
import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from ..content import is_pil_image
from ..engine.prompts.intake import as_python, check_length
from ..errors import InvalidRequest
from .fields import ABSENT, Field, as_plain

if TYPE_CHECKING:
    from ..models.tokenizers.tokenizer import Tokenizer

_DEFAULT = re.compile(r"(-[^{}]*)?")  # what may follow a field's colon


@dataclass(frozen=True)
class Framing:
    """A template's field only names a value. Nothing is evaluated, and braces in the values are left alone."""

    template: str | None = None
    system: str | None = None
    chat: bool = False
    image_column: str | None = None

    def __post_init__(self) -> None:
        for name, value in (("template", self.template), ("system", self.system), ("image_column", self.image_column)):
            if value is not None and not isinstance(value, str):
                raise InvalidRequest(f"{name} must be a string, not {type(value).__name__}.")
        if self.template is not None and not (self.fields or self.image_column):
            raise InvalidRequest('The template has no field. Name a column in braces, as in "Summarize: {text}".')

    @cached_property
    def pieces(self) -> list[tuple[str, Field | None]]:
        """The template's literal texts, each with the field that follows it."""
        advice = (
            "A field is a column's name in braces, such as {text}, {user.name} or, with a default, {note:-none}. "
            "Write {{ and }} for a brace itself."
        )
        try:
            parsed = list(string.Formatter().parse(self.template or ""))
        except ValueError as error:
            raise InvalidRequest(f"The template can't be read ({error}). {advice}") from None
        if any(name == "" or conversion or not _DEFAULT.fullmatch(spec or "") for _, name, spec, conversion in parsed):
            raise InvalidRequest(f"The template has braces that hold more than a name, or less. {advice}")
        return [(text, Field(name, spec[1:] if spec else None) if name else None) for text, name, spec, _ in parsed]

    @cached_property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(field.name for _, field in self.pieces if field))

    @cached_property
    def required_fields(self) -> list[str]:
        """The fields that have no default."""
        return list(dict.fromkeys(field.name for _, field in self.pieces if field and field.default is None))

    @property
    def makes_chats(self) -> bool:
        return self.chat or self.system is not None or bool(self.image_column)

    def frame(self, prompt: Any) -> Any:
        """Applies `chat` and `system` to a prompt. A chat that has its own system message keeps that one."""
        if self.makes_chats and getattr(prompt, "ndim", 1) <= 1:
            prompt = as_python(prompt)
        if isinstance(prompt, str) and self.makes_chats:
            prompt = [{"role": "user", "content": prompt}]
        if self.system is None:
            return prompt
        if not isinstance(prompt, list | tuple) or not prompt or not hasattr(prompt[0], "get"):
            raise InvalidRequest("With system, a prompt must be text or a list of messages.")
        has_own = prompt[0].get("role") in ("system", "developer")
        return prompt if has_own else [{"role": "system", "content": self.system}, *prompt]


class Filler:
    """Makes prompts of cells. With a tokenizer, only the control tokens that the template itself spells are tokens."""

    def __init__(self, framing: Framing, tokenizer: "Tokenizer | None") -> None:
        self._framing = framing
        self._shield_always: Callable[[str], str] = tokenizer.shield if tokenizer else str
        if framing.makes_chats:
            tokenizer = None  # every message is shielded as it is rendered
        self._shield: Callable[[str], str] = tokenizer.shield if tokenizer else str
        tokens = sorted(tokenizer.added_in(framing.template or "") if tokenizer else (), key=len, reverse=True)
        pattern = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")
        # The template is cut after each of its tokens. All the text between two of them is shielded as a whole,
        # since a spelling may begin in one cell and end in the next.
        self._runs: list[tuple[list[tuple[str, Field | None]], str]] = []
        run: list[tuple[str, Field | None]] = []
        for literal, field in framing.pieces:
            *parts, last = pattern.split(literal)
            for text, token in zip(parts[::2], parts[1::2]):
                self._runs.append(([*run, (text, None)], token))
                run = []
            run.append((last, field))
        self._runs.append((run, ""))

    def fill(self, value_of: Callable[[str], Any]) -> Any:
        """Returns the prompt for a row, by the template."""
        texts: dict[Field | None, str] = {None: ""}  # after a text that no field follows
        for _, field in self._framing.pieces:
            if field and field not in texts:
                texts[field] = as_text(field, value_of(field.name))
        check_length(sum(len(text) + len(texts[field]) for text, field in self._framing.pieces))
        runs = (self._shield("".join(text + texts[field] for text, field in run)) + token for run, token in self._runs)
        return self._framing.frame("".join(runs))

    def from_cell(self, name: str, value: Any) -> Any:
        """Returns the prompt that one cell holds: a text, or a list of messages or token ids."""
        return self._framing.frame(
            value if isinstance(value, list | dict) else self._shield(as_text(Field(name), value))
        )

    def continuation(self, name: str, value: Any) -> str | list[Any]:
        """Returns what one cell gives to be scored: a text, or a list of token ids."""
        if isinstance(value, str | list) and not value:
            raise InvalidRequest(f"The field {name!r} is empty")
        return value if isinstance(value, list) else self._shield_always(as_text(Field(name), value))


def without_padding(value: Any) -> Any:
    """Arrow gives each struct the keys of all the others in its column, with nulls. This leaves those keys out."""
    value = as_plain(value)
    if isinstance(value, dict):
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    return [without_padding(item) for item in value] if isinstance(value, list) else value


def is_null(value: Any) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or value is ABSENT or is_nan or type(value).__name__ in ("NAType", "NaTType")


def as_text(field: Field, value: Any) -> str:
    name, value = field.name, as_plain(value)
    if field.default is not None and (is_null(value) or (isinstance(value, str) and not value)):
        return field.default
    if is_null(value):
        raise InvalidRequest(f"The field {name!r} is empty")
    if any(map(_is_image, value if isinstance(value, list) else [value])):
        raise InvalidRequest(
            f"The field {name!r} is an image, and a template makes only text. In a batch job, name it with "
            "image_column (--image-column). Elsewhere, pass messages that have image parts"
        )
    try:
        if isinstance(value, list | tuple | dict):
            return msgspec.json.format(msgspec.json.encode(value, enc_hook=_plainer), indent=0).decode()
        return value.decode() if isinstance(value, bytes) else str(value)
    except (UnicodeError, TypeError, RecursionError) as error:
        raise InvalidRequest(f"The field {name!r} can't be written as text ({str(error)[:200]})") from None


def _is_image(value: Any) -> bool:
    if isinstance(value, dict):  # as the datasets library stores one
        return value.keys() <= {"bytes", "path"} and isinstance(value.get("bytes"), bytes)
    return is_pil_image(value) or (isinstance(value, bytes) and value.startswith((b"\x89PNG", b"\xff\xd8", b"RIFF")))


def _plainer(value: Any) -> Any:
    plain = as_plain(value)
    return str(value) if plain is value else plain
