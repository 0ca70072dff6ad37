"""Checks a prompt's kind and size, and copies it, so that the caller may go on changing its own."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import msgspec
from pydantic import BaseModel

from ...content import HOW_TO_PASS, is_image_part, is_pil_image
from ...errors import ContextTooLong, InvalidRequest
from ...params import FREE_FORM_OPTIONS, Request, SamplingParams, merge
from ..images.parts import LEAST_SIZE, MAX_IMAGES, GivenImage, take_image
from ..requests.tasks import GenerateTask

MAX_CHARACTERS = 2**24
MAX_TOKEN_IDS = 2**22
MAX_VALUES = 2**18  # in the messages, counting every field
MAX_DEPTH = 64
# LangChain recognizes an overflow by the first of these two phrases in a response, and by the second in a stream.
TOO_LONG = "The prompt is too long, and exceeds the context window"
_KINDS = "a string, a list of messages or a list of token ids"


def as_request(prompt: Any) -> Request:
    return prompt if isinstance(prompt, Request) else Request(prompt)


def generate_task(prompt: Any, *options: SamplingParams | Mapping[str, Any] | None) -> GenerateTask:
    request = as_request(prompt)
    params = snapshot_options(merge(request.params, *options))
    copy, size = snapshot(request.prompt)
    return GenerateTask(prompt=copy, size=size, params=params, id=request.id, metadata=request.metadata)


def is_one_prompt(prompts: Any) -> bool:
    if isinstance(prompts, str | bytes | Request | Mapping):
        return True
    first = prompts[0] if isinstance(prompts, list | tuple) and prompts else None
    return type(first) is int or (isinstance(first, Mapping) and "role" in first)


def is_table(prompts: Any) -> bool:
    """A data frame iterates over its columns or their names, which are not what anybody means."""
    return hasattr(prompts, "columns") and len(getattr(prompts, "shape", ())) == 2


def snapshot(prompt: Any) -> tuple[str | list[Any], int]:
    """Returns a copy of the prompt, and about how many characters or tokens it has, with its images' bytes."""
    if getattr(prompt, "ndim", 1) <= 1:
        prompt = as_python(prompt)
    if isinstance(prompt, str):
        return prompt, check_length(len(prompt))
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
        hint = " Put a single message in a list." if isinstance(prompt, Mapping) else ""
        hint = f" {HOW_TO_PASS}" if is_pil_image(prompt) else hint
        raise InvalidRequest(f"A prompt is {_KINDS}, not {type(prompt).__name__}.{hint}")
    if not prompt:
        raise InvalidRequest(f"The prompt is an empty list. Give {_KINDS}.")
    if isinstance(prompt[0], str | list | tuple | Request):
        raise InvalidRequest(f"This is a list of prompts. Pass it to generate_many() or map(), or give {_KINDS}.")
    if isinstance(prompt[0], numbers.Number):
        if len(prompt) > MAX_TOKEN_IDS:
            raise ContextTooLong(f"{TOO_LONG}: it has {len(prompt):,} token ids, and the limit is {MAX_TOKEN_IDS:,}.")
        return list(prompt), len(prompt)
    characters = 0

    def count(text: str) -> str:
        nonlocal characters
        characters = check_length(characters + len(text))
        return text

    image_sizes: list[int] = []

    def take(part: Mapping[Any, Any]) -> dict[str, Any]:
        if len(image_sizes) == MAX_IMAGES:
            raise InvalidRequest(f"A prompt may have at most {MAX_IMAGES:,} images.")
        if isinstance(image := part.get("image"), GivenImage):  # the call's other requests share it
            image_sizes.append(LEAST_SIZE)
        else:
            image_sizes.append((image := take_image(part)).size)
        return {"type": "image", "image": image}

    return map_strings(list(prompt), count, on_image=take), characters + sum(image_sizes)


def check_length(characters: int) -> int:
    if characters > MAX_CHARACTERS:
        raise ContextTooLong(
            f"{TOO_LONG}: it has {characters:,} characters or more, and the limit is {MAX_CHARACTERS:,}."
        )
    return characters


def snapshot_options(params: SamplingParams) -> SamplingParams:
    """Returns the options with copies of the dictionaries and lists in them."""
    copies = {
        name: map_strings(value, str, keep_objects=True)
        for name in FREE_FORM_OPTIONS
        if isinstance(value := getattr(params, name), Mapping | tuple)
    }
    if "tools" in copies:
        copies["tools"] = tuple(copies["tools"])
    return params.model_copy(update=copies) if copies else params


def as_python(value: Any) -> Any:
    """Returns the list or scalar that a value of numpy, torch, pandas or Arrow stands for."""
    for method in ("as_py", "to_pylist", "tolist"):
        if hasattr(value, method) and not isinstance(value, type):
            return getattr(value, method)()
    return value


def map_strings(
    root: Any,
    change: Callable[[str], str],
    keep_objects: bool = False,
    on_image: Callable[[Mapping[Any, Any]], Any] | None = None,
) -> Any:
    """Returns a copy as JSON-like data, with `change` applied to each string.

    Any other object becomes its fields or its text, since a template would print it, unless `keep_objects`. If `root`
    is a list of messages, `on_image` gives what each image in a message's content becomes.
    """
    budget = MAX_VALUES

    def visit(value: Any, depth: int, is_content: bool = False) -> Any:
        nonlocal budget
        budget -= 1
        if budget < 0 or depth > MAX_DEPTH:
            raise InvalidRequest(f"Messages and tools may hold {MAX_VALUES:,} values, nested {MAX_DEPTH} deep.")
        if isinstance(value, str):
            return change(str.__str__(value))  # a subclass may print as something else
        if value is None or type(value) in (bool, int, float):
            return value
        if isinstance(value, Mapping):
            if on_image and is_content and is_image_part(value):
                return on_image(value)
            is_message = "role" in value and not is_content
            return {name(key): visit(item, depth + 1, is_message and key == "content") for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [visit(item, depth + 1, is_content) for item in value]
        if isinstance(value, BaseModel) and not (keep_objects and callable(value)):
            return visit(value.model_dump(exclude_none=True), depth + 1, is_content)
        if on_image and (is_pil_image(value) or (is_content and isinstance(value, bytes | bytearray | PurePath))):
            raise InvalidRequest(f"A message has a bare {type(value).__name__}, which is not text. {HOW_TO_PASS}")
        return value if keep_objects else visit(_plainer(value), depth + 1, is_content)

    def name(key: Any) -> Any:
        if isinstance(key, str):
            return change(str.__str__(key))
        return key if keep_objects or type(key) in (bool, int, float) else change(str(key))

    return visit(root, 0)


def _plainer(value: Any) -> Any:
    if (converted := as_python(value)) is not value:
        return converted
    try:
        plain = msgspec.to_builtins(value, enc_hook=str)
    except (TypeError, RecursionError):
        return str(value)
    return str(value) if plain is value else plain
