"""Recognizes the images in a message's content, without importing Pillow."""

import sys
from collections.abc import Mapping
from typing import Any

HOW_TO_PASS = (
    'Give an image as a part of a message\'s content: {"type": "image", "image": x}, where x is a PIL image, bytes or '
    'a pathlib.Path, or {"type": "image_url", "image_url": {"url": "data:image/png;base64,..."}}.'
)
_PART_TYPES = ("image", "image_url", "input_image")


def is_pil_image(value: object) -> bool:
    module = sys.modules.get("PIL.Image")  # a program that has no images never imports it
    return isinstance(value, getattr(module, "Image", ()))


def is_image_part(part: Mapping[Any, Any]) -> bool:
    kind = part.get("type")
    return isinstance(kind, str) and kind in _PART_TYPES


def with_images(images: list[Any], content: Any) -> Any:
    """Returns a content that shows these images first."""
    if not images:
        return content
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return [*({"type": "image", "image": image} for image in images), *parts]
