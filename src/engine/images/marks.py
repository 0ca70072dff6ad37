"""While a conversation is fitted to its chat template, each image is a mark in its message's text.

A mark holds a secret, so no text can spell one. It is "placed" once the template has written its own frame around it.
"""

import re
import secrets
from typing import Any

_SECRET = "q" + secrets.token_hex(12)
_UNPLACED = re.compile(rf"{_SECRET}(\d+)u")
MARK = re.compile(rf"{_SECRET}(\d+)([up])")


def mark(number: int) -> str:
    return f"{_SECRET}{number}u"


def placed_mark(number: int) -> str:
    return f"{_SECRET}{number}p"


def numbers_in(content: Any) -> list[int]:
    return [int(number) for number, _ in MARK.findall(content)] if isinstance(content, str) else []


def as_parts(content: str) -> list[dict[str, str]]:
    """Returns a content as the parts that a chat template reads."""
    first, *others = _UNPLACED.split(content)[::2]
    parts = [{"type": "text", "text": first}]
    for text in others:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    return [part for part in parts if part.get("text") != ""]


def place(rendered: str, placeholder: str, numbers: list[int]) -> str | None:
    """Replaces the template's placeholders with these images' marks, or returns None if their counts differ."""
    first, *others = rendered.split(placeholder)
    if len(others) != len(numbers):
        return None
    return first + "".join(placed_mark(number) + text for number, text in zip(numbers, others))
