"""A prompt's images as the scheduler sees them: where they lie, what tells them apart, and where a span may end."""

import bisect
import itertools
import struct
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, TypeAlias

import numpy
from numpy.typing import NDArray

from ...kernels.step import FIRST_AXIS, LAST_SEEN, TABLE_ROW, ImageTokens, text_words

Features: TypeAlias = NDArray[numpy.float32]  # the vision encoder's output, with a row for each token


class ImageSpan:
    """The tokens that one run of the vision encoder yields, `columns` to a row. Text may lie between them."""

    __slots__ = ("columns", "digest", "end", "positions", "start", "tile")

    def __init__(self, positions: NDArray[numpy.int32], columns: int, digest: bytes, tile: Any) -> None:
        self.positions = positions
        self.columns = columns
        self.digest = digest
        self.tile = tile  # says where its pixels come from
        self.start, self.end = int(positions[0]), int(positions[-1]) + 1


class PromptImages:
    def __init__(self, spans: list[ImageSpan], both_ways: bool, has_axes: bool, filler: int | None = None) -> None:
        """With `has_axes`, an image's tokens have rotary positions by row and column, and text goes on past those.

        `filler` is the id that the model looks up at an image's positions, if that is not the prompt's own.
        """
        self.spans = spans
        self.end = spans[-1].end
        self.rope_shift = 0  # for all text after the last image
        self.both_ways = both_ways
        self._filler = filler
        self._identities = numpy.zeros(self.end, numpy.int64)
        parts, done = [], 0
        for span in spans:
            numbers = numpy.arange(len(span.positions))
            words = text_words(done, span.end, self.rope_shift)
            own = span.positions - done
            words[TABLE_ROW, own] = numbers
            if both_ways:
                words[LAST_SEEN, own] = span.end - 1
            if has_axes:
                first = span.start + self.rope_shift
                words[FIRST_AXIS:, own] = first + numpy.stack([0 * numbers, *divmod(numbers, span.columns)])
                self.rope_shift += max(span.columns, len(numbers) // span.columns) - len(numbers)
            quarters = [quarter | -(2**63) for quarter in struct.unpack("4q", span.digest)]
            self._identities[span.positions] = numpy.resize(quarters, len(numbers))
            parts.append(words)
            done = span.end
        self._words = numpy.hstack(parts)

    def fill(self, tokens: list[int]) -> None:
        for span in self.spans if self._filler is not None else ():
            tokens[span.start : span.end] = [self._filler or 0] * (span.end - span.start)

    def identify(self, tokens: list[int], start: int) -> list[int]:
        """Replaces each image token among those from `start` on with a negative number made of its image's digest."""
        identities = self._identities[start : start + len(tokens)].tolist()
        return [own or token for token, own in itertools.zip_longest(tokens, identities)]

    def between(self, start: int, end: int) -> Iterator[ImageSpan]:
        """Yields the images that have a token from `start` up to `end`."""
        for index in range(bisect.bisect_right(self.spans, start, key=attrgetter("end")), len(self.spans)):
            if self.spans[index].start >= end:
                return
            yield self.spans[index]

    def first_logit(self, start: int, wanted: int) -> int:
        """Within an image that attends both ways, a position has seen the token that it would predict. So only the
        last gets logits."""
        within = next(self.between(start, start + 1), None) if self.both_ways else None
        return max(wanted, within.end - 1) if within else wanted

    def cut(self, start: int, end: int, first_logit: int, is_encoded: Callable[[ImageSpan], bool]) -> int:
        """Returns where a span should end: before an image that is not encoded yet, and never in one that attends both
        ways. That may be past `end`, or at `start`."""
        for span in self.between(start, end):
            if not is_encoded(span) or (self.both_ways and first_logit < span.end - 1):
                return max(start, span.start)
            if self.both_ways:
                end = max(end, span.end)
        return end

    def tokens(self, start: int, end: int, features: Callable[[ImageSpan], Features]) -> ImageTokens:
        words = numpy.hstack([self._words[:, start:end], text_words(self.end, max(end, self.end), self.rope_shift)])
        is_image = words[TABLE_ROW] >= 0
        words[TABLE_ROW, is_image] = range(is_image.sum())
        inputs = (
            features(span)[slice(*span.positions.searchsorted([start, end]))] for span in self.between(start, end)
        )
        return ImageTokens(words, tuple(inputs))
