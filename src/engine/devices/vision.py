"""Sizes a vision encoder, and runs it on a back end of its own. With tensor parallelism, only rank 0 has one."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy

from ...kernels import ops
from ...kernels.backend import BackendSpec
from ...kernels.recording import Recording
from ...kernels.step import FIRST_AXIS, LAST_SEEN, TABLE_ROW, ImageTokens, Limits, Span, text_words
from ...kernels.storage import pages_for
from ...models.source import ModelSource
from ...models.vision.encoders import VisionRecording, record_vision
from ...models.vision.family import Patches, VisionFamily
from ..scheduling.images import Features
from .backends import Choice
from .runner import Runner, Tensors

_SPARE_FEATURES = 4096  # tokens, beside those of the largest tile
_LEAST_TILE_TOKENS = 1280  # the limit on a tile is never lowered below this to save memory
_LEAST_ROWS = 64


@dataclass(frozen=True)
class VisionPlan:
    family: VisionFamily
    choice: Choice
    spec: BackendSpec
    recorded: VisionRecording
    most_tokens: int  # in one tile
    limits: Limits

    @classmethod
    def within(cls, source: ModelSource, choice: Choice, context: int, rows: int, room: int) -> "VisionPlan":
        """Plans for the largest tile whose scratch memory fits in `room`. This raises if the encoder can't be run."""
        family = source.vision
        choice = replace(choice, numerics=replace(choice.numerics, int8_cache=False))
        tokens = min(family.most_tokens, context)
        while True:
            recorded = _record(family, source.tensors, choice, tokens)
            spec, patches = choice.spec_of(recorded.recording, choice.numerics), tokens * family.merge**2
            blocks = spec.layout.page_tables * pages_for(patches) + 1  # the runner's spare
            limits = Limits(min(max(rows, _LEAST_ROWS), patches), 1, patches, blocks)
            plan = cls(family, choice, spec, recorded, tokens, limits)
            if tokens <= _LEAST_TILE_TOKENS or plan.scratch_bytes <= room:
                return plan
            tokens = max(tokens * 3 // 4, _LEAST_TILE_TOKENS)

    @property
    def feature_tokens(self) -> int:
        return self.most_tokens + _SPARE_FEATURES

    @property
    def feature_width(self) -> int:
        return self.family.inputs.features * self.family.text.count("hidden_size")

    @property
    def decoded_images(self) -> int:
        """How many images are decoded ahead. A GPU encodes one faster than a thread decodes it."""
        return 2 if self.spec.device.type == "cpu" else 4

    @property
    def scratch_bytes(self) -> int:
        """The features are in host memory, so they count only on a CPU."""
        spec, limits = self.spec, self.limits
        features = 4 * self.feature_tokens * self.feature_width if spec.device.type == "cpu" else 0
        scratch = spec.scratch_bytes(limits) + spec.adapter_scratch_bytes(limits) + spec.graph_bytes(limits)
        return scratch + limits.blocks * spec.layout.block_bytes + features


def _record(family: VisionFamily, tensors: Tensors, choice: Choice, tokens: int) -> VisionRecording:
    # An encoder is a small part of a model, and loses much at 4 bits.
    return record_vision(family, tensors, choice.numerics.dtype, 8 if choice.quantization else 0, tokens)


class VisionRunner(Runner):
    def __init__(self, plan: VisionPlan, decoder: Recording) -> None:
        super().__init__(
            plan.spec, lambda tensors: _record(plan.family, tensors, plan.choice, plan.most_tokens).recording
        )
        self.plan = plan
        pages = pages_for(plan.limits.context)
        self._tables = [array("i", range(at * pages, (at + 1) * pages)) for at in range(plan.spec.layout.page_tables)]
        self._stages = [kernels for kernels, _ in plan.spec.recording.segments()]
        self._token_cost = _multiplications(decoder.ops, 0)

    def encode(self, patches: Patches, adapter: int, features: Features) -> Iterator[float]:
        """Fills `features`, running one chunk of one stage at a time, and yields each one's cost in decoder tokens."""
        count, most = len(patches.pixels), self.plan.limits.tokens
        width = self.plan.family.text.count("hidden_size")
        words = text_words(0, count)
        words[TABLE_ROW] = range(count)
        words[LAST_SEEN] = count - 1
        words[FIRST_AXIS : FIRST_AXIS + 2] = patches.coordinates
        slot = adapter if adapter in self._adapters else 0
        for stage, (kernels, index) in enumerate(zip(self._stages, self.plan.recorded.yields)):
            rows, cost = count if index is None else len(features), _multiplications(kernels, count) / self._token_cost
            for start in range(0, rows, most):
                chunk = slice(start, min(start + most, rows))
                size = chunk.stop - start
                inputs = () if stage else (numpy.hstack([patches.pixels[chunk], patches.taps[chunk]]),)
                span = Span(
                    start, [0] * size, self._tables, 0, adapter=slot, images=ImageTokens(words[:, chunk], inputs)
                )
                self.backend.forward_stage(span, stage)
                if index is not None:
                    features[chunk, index * width : (index + 1) * width] = self.backend.pooled(size)()
                yield size * cost


def _multiplications(recorded: list[ops.Kernel] | list[ops.Kernel | ops.SumShards], keys: int) -> int:
    """Returns the work for one row that attends to this many keys."""
    total = 0
    for op in recorded:
        if isinstance(op, ops.Linear) and not op.out.per_logit_row:
            total += op.weight.rows * op.weight.columns
        elif isinstance(op, ops.Experts):
            total += op.top_k * (op.up[0].rows * op.up[0].columns + op.down[0].rows * op.down[0].columns)
        elif isinstance(op, ops.Attention):
            total += 2 * keys * op.out.width
    return total
