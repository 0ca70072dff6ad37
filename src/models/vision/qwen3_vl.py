"""Qwen3-VL and Qwen3.5 read an image at its own resolution, and give its tokens positions along three axes.

Qwen3-VL also adds features from the middle of its encoder to the decoder's first layers (DeepStack).
"""

import math
from typing import Any, ClassVar

import numpy
from numpy.typing import NDArray

from ...kernels import ops
from ...kernels.ops import Buffer
from ..builder import ImageInputs
from ..layers.mlp import mlp, mlp_weights
from ..layers.positions import rope_settings
from .builder import VisionBuilder
from .family import BICUBIC, CLIP_COLORS, ImageLayout, Integers, Spell, VisionFamily

_MOST_ASPECT = 200


class Qwen3Vl(VisionFamily):
    model_defaults: ClassVar[dict[str, Any]] = {
        "image_token_id": 151655,
        "vision_start_token_id": 151652,
        "vision_end_token_id": 151653,
    }
    encoder_defaults: ClassVar[dict[str, Any]] = {
        "depth": 27,
        "hidden_size": 1152,
        "hidden_act": "gelu_pytorch_tanh",
        "intermediate_size": 4304,
        "num_heads": 16,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24],
        "rms_norm_eps": 1e-6,
    }
    processor_defaults = CLIP_COLORS | {"resample": BICUBIC, "size": {"shortest_edge": 3136, "longest_edge": 1003520}}
    aliases: ClassVar[dict[str, str]] = {
        "depth": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "in_channels": "num_channels",
    }
    taps = 4
    rope_sections = (24, 20, 20)

    def deep_layers(self) -> list[int]:
        listed = self.encoder.get("deepstack_visual_indexes", [])
        if not isinstance(listed, list):
            raise self.encoder.error("deepstack_visual_indexes", "it must be a list")
        return listed

    def configure(self) -> None:
        self.merge, self.frames = self.encoder.count("spatial_merge_size"), self.encoder.count("temporal_patch_size")
        self.expect_resizing(patch_size=self.patch_size, merge_size=self.merge, temporal_patch_size=self.frames)
        self._side = math.isqrt(self.encoder.count("num_position_embeddings"))
        size = self.processor.section("size")
        self._least = self.processor.count("min_pixels", size.get("shortest_edge"))
        self._most = self.processor.count("max_pixels", size.get("longest_edge"))
        # Rounding a very narrow image to whole tokens can take it past either bound.
        least, most = (pixels / self.token_size**2 for pixels in (self._least, self._most))
        self.most_tokens = int(max(most, math.sqrt(_MOST_ASPECT * most), least + 15 * math.sqrt(least) + 1))
        self._marks = self.model.count("vision_start_token_id"), self.model.count("vision_end_token_id")
        settings = rope_settings(self.text)
        sections = settings.get("mrope_section", self.rope_sections)
        if not isinstance(sections, list | tuple) or list(map(type, sections)) != [int] * 3:
            raise settings.error("mrope_section", "it must be three whole numbers")
        self._deep = [layer for layer in range(self.encoder.count("depth")) if layer in self.deep_layers()]
        self.inputs = ImageInputs(features=1 + len(self._deep), rope_sections=tuple(sections))

    def frame(self, spell: Spell) -> tuple[str, str]:
        return spell(self._marks[0]), spell(self._marks[1])

    def layout(self, height: int, width: int, spell: Spell) -> ImageLayout:
        if max(height, width) > _MOST_ASPECT * min(height, width):
            raise ValueError(f"the model takes no image with one side more than {_MOST_ASPECT} times the other")
        unit = self.token_size
        rows, columns = round(height / unit), round(width / unit)
        if rows * columns * unit**2 > self._most:
            shrink = math.sqrt(height * width / self._most)
            rows, columns = (max(1, math.floor(size / shrink / unit)) for size in (height, width))
        elif rows * columns * unit**2 < self._least:
            growth = math.sqrt(self._least / (height * width))
            rows, columns = (math.ceil(size * growth / unit) for size in (height, width))
        return ImageLayout(spell(self.image_token), [rows * columns], [(rows, columns)])

    def position_taps(self, rows: Integers, columns: Integers) -> list[NDArray[Any]]:
        """Interpolates the square of position embeddings bilinearly, with its corners on the tile's."""

        def neighbours(indices: Integers) -> list[tuple[NDArray[Any], NDArray[Any]]]:
            exact = indices * (self._side - 1) / max(indices.max(), 1)
            before = numpy.floor(exact)
            return [(before, 1 - (exact - before)), (numpy.minimum(before + 1, self._side - 1), exact - before)]

        pairs = [(down, across) for down in neighbours(rows) for across in neighbours(columns)]
        indices = [row * self._side + column for (row, _), (column, _) in pairs]
        return indices + [down * across for (_, down), (_, across) in pairs]

    def record(self, model: VisionBuilder) -> None:
        model.layer_norms = model.norm_biases = True
        frequencies = model.frequencies(model.head_size // 4, usual_theta=10_000)
        model.rotate(frequencies, frequencies)
        model.embed_patches("visual.patch_embed.proj", bias=True)
        model.add_positions("visual.pos_embed.weight", model.config.count("num_position_embeddings"))
        for layer in range(model.layers):
            prefix = f"visual.blocks.{layer}"
            fused = model.weight(f"{prefix}.attn.qkv", 3 * model.width, model.width, bias=True)
            attended = model.attend(model.linear("qkv", model.norm(f"{prefix}.norm1"), fused))
            model.end_attention(attended, f"{prefix}.attn.proj", bias=True)
            weights = mlp_weights(model, f"{prefix}.mlp", model.mlp_size, bias=True, names=("linear_fc1", "linear_fc2"))
            mlp(model, model.norm(f"{prefix}.norm2"), weights, model.activation("hidden_act"))
            if layer in self._deep:
                merger = f"visual.deepstack_merger_list.{self.deep_layers().index(layer)}"
                x = model.concatenated(fp32=True)
                normed, bias = model.buffer("normed", x.width), model.matrices.vector(f"{merger}.norm.bias", x.width)
                weight = model.norm_weight(f"{merger}.norm", x.width)
                model.record(ops.Norm(normed, x, None, weight, model.eps, bias, centered=True))
                _merge(model, normed, merger, 1 + self._deep.index(layer))
                model.resume()
        model.post_norm("visual.merger.norm", fp32=True)
        _merge(model, model.concatenated(), "visual.merger", 0)


def _merge(model: VisionBuilder, x: Buffer, prefix: str, features: int) -> None:
    hidden = model.linear("hidden", x, model.weight(f"{prefix}.linear_fc1", x.width, x.width, bias=True), "gelu")
    model.emit(hidden, model.weight(f"{prefix}.linear_fc2", model.text_width, x.width, bias=True), features)


class Qwen35(Qwen3Vl):
    model_defaults: ClassVar[dict[str, Any]] = {
        "image_token_id": 248056,
        "vision_start_token_id": 248053,
        "vision_end_token_id": 248054,
    }
    rope_sections = (11, 11, 10)

    def deep_layers(self) -> list[int]:
        return []
