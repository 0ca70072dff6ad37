"""This module names a vision encoder's tensors alike, whichever version of transformers saved them."""

import re
from typing import TypeVar

_Tensor = TypeVar("_Tensor")
_MODULE = re.compile(
    r"(?:^|\.)(vision_tower|vision_model|visual|connector|multi_modal_projector|embed_vision)\.(?:vision_model\.)?(.+)"
)


def vision_name(name: str) -> str | None:
    """Returns the name from the encoder's or projector's own module on, or None for any other part of a model."""
    match = _MODULE.search(name)
    return match and f"{match[1]}.{match[2]}".replace("mm_input_projection_weight", "mm_input_projection.weight")


def vision_tensors(tensors: dict[str, _Tensor]) -> dict[str, _Tensor]:
    return {own: tensor for name, tensor in tensors.items() if (own := vision_name(name))}
