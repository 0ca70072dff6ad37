"""Encodes the images that running requests need, a part of a step's budget at a time, and keeps their features.

Tiles are encoded one after another, in the order of their requests' ranks, and only as far ahead as the features'
room allows. The next tile of the first request in rank always fits, so the scheduler's progress guarantee holds.
Features that no request needs stay until their room is wanted, and serve any later request with the same image.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy

from ...errors import InvalidRequest
from ...models.vision.family import Patches, VisionFamily
from ..devices.vision import VisionRunner
from ..scheduling.images import Features, ImageSpan
from ..scheduling.sequence import Sequence
from .parts import GivenImage


class Failure(NamedTuple):
    sequence: Sequence
    error: Exception


class _Need(NamedTuple):
    sequence: Sequence
    span: ImageSpan


@dataclass
class _Encoding:
    key: bytes
    features: Features
    chunks: Iterator[float]


class ImageEncoder:
    """`run_aside` runs a task on a worker thread, and `wake` makes the step loop look at the encoder again."""

    def __init__(
        self,
        runner: VisionRunner,
        keeps_features: bool,
        run_aside: Callable[[Callable[[], None]], None],
        wake: Callable[[], None],
    ) -> None:
        self.features: dict[bytes, Features] = {}  # the least recently needed first
        self.encoded_tokens = 0
        self.is_waiting = False  # whether the last call could do nothing until an image is decoded
        self._runner = runner
        self._plan = runner.plan
        self._keeps_features = keeps_features
        self._run_aside = run_aside
        self._wake = wake
        self._decoded: dict[GivenImage, Future[list[Patches]]] = {}
        self._encoding: _Encoding | None = None

    def advance(self, running: list[Sequence], budget: int) -> int | Failure:
        """Works for about as long as the decoder would on `budget` tokens, and returns how many that came to."""
        spent, self.is_waiting = 0.0, False
        while spent < budget and (missing := self._missing(running)):
            key = self._encoding.key if self._encoding else next(iter(missing))
            sequence, span = missing[key]
            try:
                self._encoding = self._encoding or self._begin(key, sequence, span)
                if not self._encoding:
                    self.is_waiting = not spent
                    break
                spent += self._go_on(self._encoding, budget - spent)
            except Exception as error:
                self._encoding = None
                self._decoded.pop(span.tile.image, None)
                self._runner.backend.reset()
                return Failure(sequence, error)
        return int(spent)

    def forget(self) -> None:
        """Drops all that came from the present weights or back end."""
        self.features.clear()
        self.rest()

    def rest(self) -> None:
        """Call this when no request has images, so that nothing is held for one that has gone."""
        self.is_waiting = False
        self._missing([])

    def _missing(self, running: list[Sequence]) -> dict[bytes, _Need]:
        """Returns the tiles to encode next. It also makes room for them, and has their images decoded."""
        needs: dict[bytes, _Need] = {}
        room = self._plan.feature_tokens
        for sequence, span in _needs(running):
            if (key := sequence.feature_key(span)) not in needs:
                if len(span.positions) > room:
                    break
                room -= len(span.positions)
                needs[key] = _Need(sequence, span)
        for key in needs.keys() & self.features.keys():
            self.features[key] = self.features.pop(key)
        for key in [key for key in reversed(self.features) if key not in needs]:
            room -= len(self.features[key])
            if room < 0 or not self._keeps_features:
                del self.features[key]
        missing = {key: need for key, need in needs.items() if key not in self.features}
        if self._encoding and self._encoding.key not in missing:
            self._encoding = None
        self._decode_ahead(running)
        return missing

    def _decode_ahead(self, running: list[Sequence]) -> None:
        earlier, self._decoded = self._decoded, {}
        for sequence, span in _needs(running):
            image = span.tile.image
            if image not in self._decoded and sequence.feature_key(span) not in self.features:
                self._decoded[image] = earlier.pop(image) if image in earlier else self._decode(image)
                if len(self._decoded) == self._plan.decoded_images:
                    break
        for abandoned in earlier.values():
            abandoned.cancel()

    def _decode(self, image: GivenImage) -> "Future[list[Patches]]":
        future: Future[list[Patches]] = Future()
        future.add_done_callback(lambda _: self._wake())
        self._run_aside(partial(_cut, self._plan.family, image, future))
        return future

    def _begin(self, key: bytes, sequence: Sequence, span: ImageSpan) -> _Encoding | None:
        decoded = self._decoded[span.tile.image]
        if not decoded.done():
            return None
        features = numpy.empty((len(span.positions), self._plan.feature_width), numpy.float32)
        chunks = self._runner.encode(decoded.result()[span.tile.number], sequence.adapter, features)
        return _Encoding(key, features, chunks)

    def _go_on(self, encoding: _Encoding, budget: float) -> float:
        spent = 0.0
        for cost in encoding.chunks:
            if (spent := spent + cost) >= budget:
                return spent
        self.features[encoding.key] = encoding.features
        self.encoded_tokens += len(encoding.features)
        self._encoding = None
        return spent


def _needs(running: list[Sequence]) -> Iterator[tuple[Sequence, ImageSpan]]:
    for sequence in running:
        if sequence.images and sequence.awaits_images:
            for span in sequence.images.between(sequence.computed, sequence.images.end):
                yield sequence, span


def _cut(family: VisionFamily, image: GivenImage, future: "Future[list[Patches]]") -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        from .decoding import decode

        future.set_result(list(map(family.patches, family.tiles(decode(image)))))
    except InvalidRequest as error:
        future.set_exception(InvalidRequest(f"An image of the prompt can't be used. {error}"))
    except Exception as error:
        future.set_exception(error)
