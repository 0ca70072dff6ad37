"""SmolVLM and Idefics3 enlarge an image, cut it into square tiles, and add a last tile that shows all of it."""

from typing import TYPE_CHECKING, Any, ClassVar

import numpy
import torch
from numpy.typing import NDArray

from ...sizes import round_up
from . import siglip
from .builder import VisionBuilder
from .family import LANCZOS, PLAIN_COLORS, ImageLayout, Integers, Spell, VisionFamily

if TYPE_CHECKING:
    from PIL.Image import Image

_AROUND = "<fake_token_around_image>"
_LONGEST_EDGE = 4096  # transformers' limit, whatever the processor's settings


class SmolVlm(VisionFamily):
    model_defaults: ClassVar[dict[str, Any]] = {"image_token_id": 128257, "scale_factor": 2}
    encoder_defaults = siglip.DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    processor_defaults = PLAIN_COLORS | {
        "resample": LANCZOS,
        "size": {"longest_edge": 1456},
        "max_image_size": {"longest_edge": 364},
    }
    aliases = siglip.ALIASES
    taps = 1

    def configure(self) -> None:
        self.merge = self.model.count("scale_factor")
        self._side = self.encoder.count("image_size") // self.patch_size
        self._tile = self.processor.section("max_image_size").count("longest_edge")
        self._longest = self.processor.section("size").count("longest_edge")
        self._splits = bool(self.processor.get("do_image_splitting", True))
        if self._tile < self.token_size or self._tile // self.patch_size % self.merge:
            raise self.processor.error("max_image_size", f"its patches must make squares of {self.merge} a side")
        self.most_tokens = (self._tile // self.token_size) ** 2
        self.expect_resizing(image_seq_len=self.most_tokens)

    def _sizes(self, height: int, width: int) -> list[tuple[int, int]]:
        """Returns the two sizes that an image is resized to in turn. The second is a whole number of tiles."""

        def with_longest(height: int, width: int, longest: int) -> tuple[int, int]:
            ratio = width / height
            return (int(longest / ratio), longest) if width >= height else (longest, int(longest * ratio))

        rows, columns = with_longest(height, width, self._longest)
        rows, columns = (rows + rows % 2, columns) if width >= height else (rows, columns + columns % 2)
        first = max(rows, 1), max(columns, 1)
        if max(first) > _LONGEST_EDGE:
            rows, columns = with_longest(*first, _LONGEST_EDGE)
            first = max(rows, 1), max(columns, 1)
        rows, columns = with_longest(*first, round_up(max(first), self._tile)) if self._splits else (1, 1)
        return [first, (round_up(max(rows, 1), self._tile), round_up(max(columns, 1), self._tile))]

    def layout(self, height: int, width: int, spell: Spell) -> ImageLayout:
        rows, columns = (size // self._tile for size in self._sizes(height, width)[-1])
        token, side = spell(self.image_token), self._tile // self.token_size
        text, tiles = f"{_AROUND}<global-img>{token}{_AROUND}", 1
        if rows * columns > 1:
            lines = (
                "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{token}" for column in range(columns))
                for row in range(rows)
            )
            text, tiles = "\n".join([*lines, "", text]), rows * columns + 1
        return ImageLayout(text, [self.most_tokens] * tiles, [(side, side)] * tiles)

    def tiles(self, image: "Image") -> "list[Image]":
        for size in self._sizes(image.height, image.width):
            image = self.resized(image, *size)
        tile = self._tile
        if image.size == (tile, tile):
            return [image]
        corners = [(left, top) for top in range(0, image.height, tile) for left in range(0, image.width, tile)]
        crops = [image.crop((left, top, left + tile, top + tile)) for left, top in corners]
        return [*crops, self.resized(image, tile, tile)]

    def position_taps(self, rows: Integers, columns: Integers) -> list[NDArray[Any]]:
        # The model sorts fractions of the tile into buckets in float32, whose rounding decides some of the patches.
        count = self._tile // self.patch_size
        fractions = torch.arange(count, dtype=torch.float32) * (1 / torch.tensor(count, dtype=torch.float32))
        edges = torch.arange(1 / self._side, 1, 1 / self._side, dtype=torch.float32)
        buckets = torch.bucketize(fractions, edges, right=True).numpy()
        return [buckets[rows] * self._side + buckets[columns], numpy.ones_like(rows)]

    def record(self, model: VisionBuilder) -> None:
        siglip.record(model, "vision_model", self._side)
        x = model.concatenated()
        model.emit(x, model.weight("connector.modality_projection.proj", model.text_width, x.width))
