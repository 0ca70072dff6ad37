"""Gemma 3 squeezes an image into one square tile, and its decoder attends both ways among an image's tokens."""

import math
from typing import Any, ClassVar

import numpy
from numpy.typing import NDArray

from ..builder import ImageInputs
from ..checkpoints.matrices import whole
from ..checkpoints.stored import Projection
from . import siglip
from .builder import VisionBuilder
from .family import BILINEAR, PLAIN_COLORS, ImageLayout, Integers, Spell, VisionFamily


class Gemma3(VisionFamily):
    model_defaults: ClassVar[dict[str, Any]] = {
        "mm_tokens_per_image": 256,
        "boi_token_index": 255999,
        "eoi_token_index": 256000,
        "image_token_index": 262144,
    }
    encoder_defaults = siglip.DEFAULTS
    processor_defaults = PLAIN_COLORS | {"resample": BILINEAR, "size": {"height": 224, "width": 224}}
    aliases = siglip.ALIASES
    taps = 1

    def configure(self) -> None:
        size, self.most_tokens = self.encoder.count("image_size"), self.model.count("mm_tokens_per_image")
        self._side, self._tokens_across = size // self.patch_size, math.isqrt(self.most_tokens)
        self.merge = self._side // self._tokens_across
        if self._tokens_across**2 != self.most_tokens or self._tokens_across * self.token_size != size:
            raise self.model.error("mm_tokens_per_image", "it must divide the image into squares of whole patches")
        self.expect_resizing(image_seq_length=self.most_tokens)
        self.processor.expect("size", {"height": size, "width": size}, size)
        self.processor.expect("do_pan_and_scan", False)
        self.placeholder = self.model.count("boi_token_index")
        self._closing = self.model.count("eoi_token_index")
        self.inputs = ImageInputs(both_ways=True)

    def layout(self, height: int, width: int, spell: Spell) -> ImageLayout:
        text = "".join(map(spell, (self.placeholder, self.image_token, self._closing)))
        return ImageLayout(f"\n\n{text}\n\n", [self.most_tokens], [(self._tokens_across, self._tokens_across)])

    def position_taps(self, rows: Integers, columns: Integers) -> list[NDArray[Any]]:
        return [rows * self._side + columns, numpy.ones_like(rows)]

    def record(self, model: VisionBuilder) -> None:
        siglip.record(model, "vision_tower", self._side)
        model.norm_offset = 1.0
        x = model.normalized("normed", model.averaged(), "multi_modal_projector.mm_soft_emb_norm")
        layer = Projection("multi_modal_projector.mm_input_projection", model.text_width, model.width, transposed=True)
        model.emit(x, model.matrices.join([whole(layer)]))
