"""A vision family says how an image becomes tiles, patches and prompt tokens, and records the encoder.

A tile is what the encoder reads at once: a whole resized image, or one crop of it. A square of `merge` by `merge`
patches becomes one token. The tokens follow from the image's size alone, so a request can wait in the queue undecoded.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import numpy
import torch
from numpy.typing import NDArray

from ...kernels.weights import Vector
from ..builder import ImageInputs
from ..config import ModelConfig
from .builder import VisionBuilder

if TYPE_CHECKING:
    from PIL.Image import Image

Grid: TypeAlias = tuple[int, int]  # the rows and columns of a tile's tokens
Spell: TypeAlias = Callable[[int], str]  # gives a token's text
Integers: TypeAlias = NDArray[numpy.int64]
CLIP_COLORS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
PLAIN_COLORS = {"image_mean": 0.5, "image_std": 0.5}
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # as Pillow and preprocessor_config.json number them


class ImageLayout(NamedTuple):
    """`text` replaces the placeholder that a chat template writes. Each image token in it stands for a run of them."""

    text: str
    runs: list[int]
    grids: list[Grid]


class Patches(NamedTuple):
    """A tile's patches. Those of one token are consecutive, and both they and the tokens go row by row."""

    pixels: NDArray[numpy.uint8]  # [patches, values]
    coordinates: Integers  # [row or column, patches]
    taps: NDArray[numpy.float32]  # for each patch, indices into the position embeddings, and then their weights


class VisionFamily(ABC):
    """A subclass's tables hold transformers' values for the fields that a checkpoint's files omit."""

    model_defaults: ClassVar[dict[str, Any]]
    encoder_defaults: ClassVar[dict[str, Any]]
    processor_defaults: ClassVar[dict[str, Any]]
    aliases: ClassVar[dict[str, str]] = {}  # from the encoder's own field names to the usual ones
    taps: ClassVar[int] = 0  # the position embeddings that each patch sums
    channels_last: ClassVar[bool] = False
    frames = 1  # copies of the image in a patch, for an encoder that also reads video
    merge: int
    most_tokens: int  # in one tile
    filler: int | None = None  # the id that the decoder looks up at an image's positions, if not the image token

    def __init__(self, model: ModelConfig, text: ModelConfig, processor: ModelConfig) -> None:
        self.model = ModelConfig(model.model, self.model_defaults | model.fields)
        own = self.encoder_defaults | model.section("vision_config").fields
        usual = {name: own[alias] for alias, name in self.aliases.items() if alias in own}
        self.encoder = ModelConfig(model.model, own | usual, "vision_config in config.json")
        self.stated = {name: value for name, value in processor.fields.items() if value is not None}
        self.processor = ModelConfig(model.model, self.processor_defaults | self.stated, processor.file)
        self.text = text
        self.patch_size = self.encoder.count("patch_size")
        self.image_token = self.model.count("image_token_id", self.model.get("image_token_index"))
        self.placeholder = self.image_token
        self.inputs = ImageInputs()
        self.encoder.expect("num_channels", 3)
        self.processor.expect("do_center_crop", False)
        self.processor.expect("resample", *range(6))
        self.colors = self._read_colors()
        self.configure()

    @abstractmethod
    def configure(self) -> None:
        """Reads the family's own settings."""

    @abstractmethod
    def layout(self, height: int, width: int, spell: Spell) -> ImageLayout: ...

    @abstractmethod
    def record(self, model: VisionBuilder) -> None: ...

    def frame(self, spell: Spell) -> tuple[str, str]:
        """Returns what the family's chat template writes before and after its placeholder."""
        return "", ""

    def tiles(self, image: "Image") -> "list[Image]":
        ((rows, columns),) = self.layout(image.height, image.width, str).grids
        return [self.resized(image, rows * self.token_size, columns * self.token_size)]

    def position_taps(self, rows: Integers, columns: Integers) -> list[NDArray[Any]]:
        return []

    @property
    def token_size(self) -> int:
        """The side of the square of pixels that one token covers."""
        return self.merge * self.patch_size

    @property
    def patch_values(self) -> int:
        return 3 * self.frames * self.patch_size**2

    def resized(self, image: "Image", height: int, width: int) -> "Image":
        return image.resize((width, height), self.processor.get("resample"))

    def patches(self, tile: "Image") -> Patches:
        rows, columns, merge = tile.height // self.token_size, tile.width // self.token_size, self.merge
        whole = numpy.asarray(tile)[: rows * self.token_size, : columns * self.token_size]  # as a convolution reads it
        squares = whole.reshape(rows, merge, self.patch_size, columns, merge, self.patch_size, 3)
        pixels = squares.transpose(0, 3, 1, 4, *((2, 5, 6) if self.channels_last else (6, 2, 5)))
        if self.frames > 1:
            pixels = pixels.repeat(self.frames, axis=4)
        row, column, down, across = numpy.indices((rows, columns, merge, merge)).reshape(4, -1)
        coordinates = numpy.stack([row * merge + down, column * merge + across])
        taps = numpy.array(self.position_taps(*coordinates), numpy.float32).reshape(-1, len(row)).T
        return Patches(pixels.reshape(len(row), -1), coordinates, taps)

    def _read_colors(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns, for each channel, what to add to a byte and then what to multiply it by."""
        processor = self.processor
        factor = processor.number("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1.0
        mean, deviation = torch.zeros(3), torch.ones(3)
        for name, values in (("image_mean", mean), ("image_std", deviation)):
            try:
                values[:] = torch.tensor(processor.get(name)) if processor.get("do_normalize", True) else values
            except (TypeError, ValueError, RuntimeError):
                raise processor.error(name, "it must be a number, or a list of three") from None
        return -mean / factor, factor / deviation

    def normalization(self) -> tuple[Vector, Vector]:
        """Returns `colors` for each value of a patch."""
        count = self.patch_values // 3

        def spread(values: torch.Tensor) -> Vector:
            return Vector(
                3 * count, lambda: values.repeat(count) if self.channels_last else values.repeat_interleave(count)
            )

        return spread(self.colors[0]), spread(self.colors[1])

    def expect_resizing(self, **sizes: int) -> None:
        """Checks that the processor resizes images, and that any of these sizes that it states are the encoder's."""
        self.processor.expect("do_resize", True)
        for name, size in sizes.items():
            if self.processor.get(name, size) != size:
                raise self.processor.error(name, f"config.json implies {size}")
