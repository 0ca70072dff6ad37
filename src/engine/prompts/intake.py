"""Checks a prompt's kind and size, and copies it, so that the caller may go on changing its own."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from ...errors import ContextTooLong, InvalidRequest
from ...params import Request

MAX_CHARACTERS = 2**24
MAX_TOKEN_IDS = 2**22
MAX_VALUES = 2**18  # in the messages, counting every field
MAX_DEPTH = 64
_KINDS = "a string, a list of messages or a list of token ids"


def as_request(prompt: Any) -> Request:
    return prompt if isinstance(prompt, Request) else Request(prompt)


def is_one_prompt(prompts: Any) -> bool:
    if isinstance(prompts, str | bytes | Request | Mapping):
        return True
    first = prompts[0] if isinstance(prompts, list | tuple) and prompts else None
    return type(first) is int or (isinstance(first, Mapping) and "role" in first)


def snapshot(prompt: Any) -> tuple[str | list[Any], int]:
    """The copy, and about how many characters or tokens it has."""
    if isinstance(prompt, str):
        return prompt, check_length(len(prompt))
    if getattr(prompt, "ndim", None) == 1 and hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
        hint = " Put a single message in a list." if isinstance(prompt, Mapping) else ""
        raise InvalidRequest(f"A prompt is {_KINDS}, not {type(prompt).__name__}.{hint}")
    if not prompt:
        raise InvalidRequest(f"The prompt is an empty list. Give {_KINDS}.")
    if isinstance(prompt[0], str | list | tuple | Request):
        raise InvalidRequest(f"This is a list of prompts. Pass it to generate_many() or map(), or give {_KINDS}.")
    if isinstance(prompt[0], numbers.Number):
        if len(prompt) > MAX_TOKEN_IDS:
            raise ContextTooLong(f"The prompt has {len(prompt):,} token ids, and the limit is {MAX_TOKEN_IDS:,}.")
        return list(prompt), len(prompt)
    characters = 0

    def count(text: str) -> str:
        nonlocal characters
        characters = check_length(characters + len(text))
        return text

    return map_strings(list(prompt), count), characters


def check_length(characters: int) -> int:
    if characters > MAX_CHARACTERS:
        raise ContextTooLong(f"The prompt has {characters:,} characters or more, and the limit is {MAX_CHARACTERS:,}.")
    return characters


def map_strings(root: Any, change: Callable[[str], str]) -> Any:
    """A copy of JSON-like data, with `change` applied to each string."""
    budget = MAX_VALUES

    def visit(value: Any, depth: int) -> Any:
        nonlocal budget
        budget -= 1
        if budget < 0 or depth > MAX_DEPTH:
            raise InvalidRequest(f"Messages and tools may hold {MAX_VALUES:,} values, nested {MAX_DEPTH} deep.")
        if isinstance(value, str):
            return change(value)
        if isinstance(value, Mapping):
            return {change(key) if isinstance(key, str) else key: visit(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [visit(item, depth + 1) for item in value]
        return visit(value.model_dump(exclude_none=True), depth + 1) if isinstance(value, BaseModel) else value

    return visit(root, 0)
