"""Adds the images in a row's cell to its prompt."""

import contextlib
import copy
import json
from pathlib import Path
from typing import Any

from ...content import IMAGE_KEYS, is_data_url, is_pil_image, with_images
from ...errors import InvalidRequest

_LONGEST_PATH = 1024


def add_images(prompt: Any, cell: Any, column: str, folder: Path) -> list[Any]:
    """The images fill the messages' empty image parts, or else go at the start of the last user message."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):  # a list in CSV, unless it is a file's name
        with contextlib.suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    images = [_image(each, column, folder) for each in (cell if isinstance(cell, list) and cell else [cell])]
    messages = copy.deepcopy(prompt) if isinstance(prompt, list) else []
    if empty := _empty_parts(messages):
        if len(empty) != len(images):
            raise InvalidRequest(f"has {len(empty)} image parts to fill, and {len(images)} images in {column!r}")
        for part, image in zip(empty, images):
            part["image"] = image
        return messages
    asked = [at for at, each in enumerate(messages) if isinstance(each, dict) and each.get("role") == "user"]
    if not asked:
        raise InvalidRequest("has an image, so its prompt must be text, or messages of which one is the user's")
    question = messages[asked[-1]]
    messages[asked[-1]] = question | {"content": with_images(images, question.get("content") or "")}
    return messages


def _empty_parts(messages: list[Any]) -> list[dict[str, Any]]:
    """Training sets mark each image's place with such a part."""
    contents = (each.get("content") for each in messages if isinstance(each, dict))
    parts = (part for content in contents if isinstance(content, list) for part in content if isinstance(part, dict))
    return [part for part in parts if part.get("type") == "image" and not any(map(part.get, IMAGE_KEYS))]


def _image(value: Any, column: str, folder: Path) -> Any:
    if isinstance(value, Path) or is_pil_image(value):  # only the caller's own code can put these in a table
        return value
    if isinstance(value, dict):  # as the datasets library stores an image
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str):
        value = value.strip()
    if not value or not isinstance(value, bytes | str):
        raise InvalidRequest(f"has no image in {column!r}. Give its bytes, or its path under {folder}")
    if isinstance(value, bytes) or is_data_url(value):
        return value
    if len(value) > _LONGEST_PATH:
        raise InvalidRequest(f'has text in {column!r} that is too long for a path. Begin base64 with "data:;base64,"')
    if "://" in value:
        raise InvalidRequest(f"has a URL in {column!r}, and headrace fetches none. Save the image under {folder}")
    try:
        path = (folder / value.replace("\\", "/")).resolve()
    except (OSError, ValueError, RuntimeError):  # a null character, or a loop of links
        raise InvalidRequest(f"has {value[:200]!r} in {column!r}, which is no path") from None
    # A table may come from a stranger, and must not make the job read the user's other files.
    if not path.is_relative_to(folder.resolve()):
        raise InvalidRequest(
            f"names the image {value[:200]!r}, which is outside the input's folder {folder}. Name another "
            "with image_folder (--image-folder)"
        )
    return path
