"""Recognizes and makes the images in a message's content, without importing Pillow."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic_core
from pydantic import BaseModel

HOW_TO_PASS = (
    'Give an image as a part of a message\'s content: {"type": "image", "image": x}, where x is a PIL image, bytes or '
    'a pathlib.Path, or {"type": "image_url", "image_url": {"url": "data:image/png;base64,..."}}.'
)
IMAGE_KEYS = ("image", "image_url", "url", "path")  # the last two are those of transformers' chat templates
_PART_TYPES = ("image", "image_url", "input_image")


def is_pil_image(value: object) -> bool:
    module = sys.modules.get("PIL.Image")  # a program that has no images never imports it
    return isinstance(value, getattr(module, "Image", ()))


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def is_image_part(part: Mapping[Any, Any]) -> bool:
    kind = part.get("type")
    return isinstance(kind, str) and kind in _PART_TYPES


def with_images(images: list[Any], content: Any) -> Any:
    """Returns a content that shows these images first."""
    if not images:
        return content
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return [*({"type": "image", "image": image} for image in images), *parts]


def content_of(result: object) -> str | list[dict[str, Any]]:
    """Returns a tool's result as text, or as parts if it has an image."""
    items = list(result) if isinstance(result, list | tuple) else [result]
    images = list(map(_image_of, items))
    if not any(image is not None for image in images):
        parts = _text_parts(result)
        return parts if len(parts) > 1 else str(parts[0]["text"])
    return [
        part
        for item, image in zip(items, images)
        for part in (_text_parts(_unwrapped(item)) if image is None else [{"type": "image", "image": image}])
    ]


def _fields(item: object) -> Mapping[Any, Any]:
    return vars(item) if isinstance(item, BaseModel) else item if isinstance(item, Mapping) else {}


def _image_of(item: object) -> object:
    """Returns the image that an item is, or has as a part. A part that only names an image stays text."""
    if is_pil_image(item) or (isinstance(item, bytes) and not _is_text(item)):
        return item
    match _fields(item):
        case {"type": "image", "data": str(data), "mimeType": _} | {"type": "image", "data": str(data), "mime_type": _}:
            return f"data:;base64,{data}"  # as MCP has it
        case part if is_image_part(part):
            image = part.get("image", part.get("image_url"))
            image = image.get("url") if isinstance(image, Mapping) else image
            if is_pil_image(image) or isinstance(image, bytes | Path) or str(image).startswith("data:"):
                return image
    return None


def _is_text(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _unwrapped(item: object) -> object:
    match _fields(item):
        case {"type": "text", "text": str(text)}:
            return text
    return item


def _text_parts(value: object) -> list[dict[str, Any]]:
    """A PIL image within the value is numbered in its JSON, and shown after it."""
    images: list[object] = []

    def spell(unknown: object) -> str:
        if not is_pil_image(unknown):
            return str(unknown)
        images.append(unknown)
        return f"(image {len(images)}, below)"

    text = value if isinstance(value, str) else pydantic_core.to_json(value, fallback=spell).decode()
    return [{"type": "text", "text": text}, *({"type": "image", "image": image} for image in images)]
