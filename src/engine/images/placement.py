"""Gives each image its tokens in a rendered prompt."""

import hashlib
import itertools
import re
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy

from ...errors import InvalidRequest, ModelError
from ...models.tokenizers.tokenizer import Tokenizer
from ..scheduling.images import ImageSpan, PromptImages
from .marks import MARK
from .parts import GivenImage

if TYPE_CHECKING:
    from ...models.vision.family import ImageLayout, VisionFamily
    from .decoding import Inspector


class Tile(NamedTuple):
    image: GivenImage
    number: int


class Shown(NamedTuple):
    """An image that a prompt shows."""

    image: GivenImage
    digest: bytes
    layout: "ImageLayout"


class ImagePlacer:
    def __init__(self, family: "VisionFamily", tokenizer: Tokenizer, most_tokens: int) -> None:
        """Raises a ModelError unless the tokenizer keeps users' text from becoming an image's tokens."""
        self._family = family
        self._tokenizer = tokenizer
        self._most_tokens = most_tokens
        self.placeholder = self._spell(family.placeholder)
        for token in (family.placeholder, family.image_token):
            text = self._spell(token)
            if tokenizer.shield(text) == text or tokenizer.encode(text) != [token]:
                raise ModelError(f"The image token {token} of config.json is not a special token of the tokenizer.")

    def _spell(self, token: int) -> str:
        return self._tokenizer.fast.id_to_token(token) or ""

    @cached_property
    def _inspector(self) -> "Inspector":
        from .decoding import Inspector  # so that text alone never imports Pillow

        return Inspector()

    def measure(self, images: list[GivenImage], salt: str | None) -> Iterator[Shown]:
        for number, image in enumerate(images, start=1):
            try:
                digest, height, width = self._inspector.inspect(image, salt)
                layout = self._layout(height, width)
            except InvalidRequest as error:
                raise InvalidRequest(f"Image {number} of the prompt can't be used. {error}") from error.__cause__
            yield Shown(image, digest, layout)

    def _layout(self, height: int, width: int) -> "ImageLayout":
        try:
            layout = self._family.layout(height, width, self._spell)
        except ValueError as error:
            raise InvalidRequest(f"It is {width:,} by {height:,}, and {error}.") from None
        if (tokens := max(rows * columns for rows, columns in layout.grids)) > self._most_tokens:
            raise InvalidRequest(
                f"It is {width:,} by {height:,}, which makes {tokens:,} tokens, and the memory plan has room to encode "
                f"{self._most_tokens:,}. Scale it down, or give the engine more memory or a longer context."
            )
        return layout

    def write(self, rendered: str, images: list[Shown]) -> tuple[str, list[Shown]]:
        """Replaces the marks with their images' text, and returns the images in the order in which they appear."""
        before, after = self._family.frame(self._spell)
        shown = []

        def replace(match: re.Match[str]) -> str:
            shown.append(image := images[int(match[1])])
            return image.layout.text if match[2] == "p" else before + image.layout.text + after

        return MARK.sub(replace, rendered), shown

    def expand(self, ids: list[int], shown: list[Shown]) -> tuple[list[int], PromptImages]:
        """Turns each image token into the run that it stands for."""
        family, runs = self._family, [run for image in shown for run in image.layout.runs]
        tokens = numpy.array(ids)
        repeats, is_run = numpy.ones_like(tokens), tokens == family.image_token
        if is_run.sum() != len(runs):
            raise InvalidRequest("The chat template writes image tokens where the messages have no image.")
        repeats[is_run] = runs
        tokens = tokens.repeat(repeats)
        positions = iter(numpy.flatnonzero(tokens == family.image_token))
        spans = []
        for image in shown:
            for number, (rows, columns) in enumerate(image.layout.grids):
                own = numpy.fromiter(itertools.islice(positions, rows * columns), numpy.int32)
                digest = hashlib.sha256(image.digest + b"%d" % number).digest()
                spans.append(ImageSpan(own, columns, digest, Tile(image.image, number)))
        inputs = family.inputs
        return tokens.tolist(), PromptImages(spans, inputs.both_ways, bool(inputs.rope_sections), family.filler)


def added_tokens(shown: list[Shown]) -> int:
    """Returns how many tokens `expand` will add."""
    return sum(run - 1 for image in shown for run in image.layout.runs)
