"""Runs a step on the Triton kernels, as a CUDA graph for the smallest bucket of tokens that holds it."""

import bisect
import itertools
import logging
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from ...params import MAX_TOP_LOGPROBS
from ...sizes import KiB, MiB, ceil_div
from ..backend import Backend, KernelError, LoadOptions, Packed
from ..driver import DriverError
from ..findings import Finding
from ..memory import total_bytes
from ..ops import Attention, Embed, Experts
from ..placement import Placement, place
from ..resources import Resources
from ..rowmajor import RowMajorBackend, RowMajorSpec
from ..stacks import Stack
from ..step import Draws, Limits, Sampled, Span, input_rows, uses_adapters
from ..streams import Stream
from ..weights import Matrix, Update
from . import adapters
from .attention_work import Heads
from .common import INTERPRETED, UNIT_BYTES
from .graphs import as_graphs
from .launch import Call, compile_all, run_all
from .launches import Launcher
from .lora import RANK_TILE
from .offload import Offload
from .probes import Probes
from .sampling import Header
from .self_test import FEATURES, SelfTest
from .staging import Staging
from .tall_tiles import TallTileCheck
from .tiles import Target, is_plain_int4
from .tuning import Tuner
from .workspace import Workspace

logger = logging.getLogger("headrace")
_GRAPH_BYTES_PER_OP = 8 * KiB
SLAB_BYTES = 256 * MiB
_UPLOAD_WORDS = 8192  # the initial size of the buffers for sampling parameters and block copies


def buckets(most: int, has_stages: bool = False) -> list[int]:
    """A vision encoder has few buckets, since it is never timed by its small steps, and each adds to the start."""
    if has_stages:
        return [size for size in (256, 1024) if size < most] + [most]
    sizes = {size * 2**power for size in (16, 24) for power in range(13)} | {1, 4, 8}
    return [*sorted(size for size in sizes if size < most), most]


class TritonSpec(RowMajorSpec):
    def scratch_bytes(self, limits: Limits) -> int:
        return super().scratch_bytes(limits) + total_bytes(Workspace(self, limits).buffers.values())

    def graph_bytes(self, limits: Limits) -> int:
        if self.device.type != "cuda":
            return 0
        return (
            len(buckets(limits.tokens, bool(self.recording.stages)))
            * len(self.recording.every_op)
            * _GRAPH_BYTES_PER_OP
        )

    def placement(self, excess: int) -> Placement:
        return place(self.recording, self.matrix_bytes, excess)

    def slab_blocks(self) -> int:
        return ceil_div(SLAB_BYTES, self.layout.block_bytes)

    def adapter_scratch_bytes(self, limits: Limits) -> int:
        return total_bytes(adapters.scratch(self, limits)) + 2 * self.graph_bytes(limits)

    def pack_update(self, matrix: Matrix, update: Update) -> tuple[Tensor, ...]:
        missing = -len(update.down) % RANK_TILE
        return super().pack_update(matrix, Update(pad(update.up, (0, missing)), pad(update.down, (0, 0, 0, missing))))

    def _build(self, options: LoadOptions, resources: Resources) -> Backend:
        return TritonBackend(self, options, resources)


class TritonBackend(RowMajorBackend):
    findings: Sequence[Finding] = [Finding(each, "skipped", "not used in the interpreter") for each in FEATURES]

    def __init__(self, spec: TritonSpec, options: LoadOptions, resources: Resources) -> None:
        limits = options.limits
        self.capture_stream: Stream | None = None  # is set if steps run as CUDA graphs
        self._placement = spec.placement(options.excess_bytes)
        # The self-test comes first, so that a machine where Triton can't run is found before any weight is read.
        target, may_pin = (Target(), True) if INTERPRETED else self._test_features(spec, resources)
        copy_stream = resources.side_stream() if self._placement.staging_bytes else None
        self.offload = Offload(self._placement.staging_bytes, spec.device, copy_stream, may_pin)
        resources.on_close(self.offload.close)
        super().__init__(spec, options, resources)
        for op in self.recording.ops:
            if isinstance(op, Experts) and op.up[0] in self._placement.offloaded:
                self.offload.add_mixture(self.stacks[op.up[0]], self.stacks[op.down[0]])
        if may_pin and not self.offload.is_pinned:
            logger.warning("The offloaded weights could not be pinned, so every step copies them, which is slower.")
        self.launcher = launcher = Launcher(self, target, self.offload)
        self._buckets = buckets(limits.tokens, bool(self.recording.stages))
        self._segments = self.recording.segments()
        self._replays: dict[tuple[int, bool], list[list[Call]]] = {}  # by bucket, and whether adapters are used
        self._adapters: adapters.Adapters | None = None
        workspace = launcher.workspace
        self._fills = {"step": workspace.step.fill} | {each.name: each.fill for each in workspace.work_lists.values()}
        # Inputs are double-buffered, since the host writes one step while the device may still be reading the last.
        self._inputs = {name: self._stagings(launcher.scratch[name].numel()) for name in self._fills}
        self._others = self._stagings(_UPLOAD_WORDS)
        self._rows = self._stagings(1)
        self._results = Staging(self.device, launcher.scratch["sampled"].numel())
        self._pooled = Staging(self.device, self.buffers[self.recording.pooled].numel() if self.recording.pooled else 1)
        self._uploaded = torch.empty(0, dtype=torch.int32, device=self.device)
        self.grow_cache(1 if options.grows_on_demand else limits.blocks)
        if not INTERPRETED:
            checkpoint = partial(options.progress, 0)
            for op in {Heads.of(op): op for op in self.recording.every_op if isinstance(op, Attention)}.values():
                TallTileCheck(launcher, op, self._upload_step).choose(self._self_test, checkpoint)
            self.copy_blocks([(limits.blocks - 1, limits.blocks - 1)])
            self._warm_up(False, checkpoint)

    def _test_features(self, spec: TritonSpec, resources: Resources) -> tuple[Target, bool]:
        """Returns the features that the GPU may use, and whether kernels may read pinned host memory."""
        target, dtype = Target.of(spec.device), spec.numerics.dtype
        probes = Probes(target, spec.device)
        probes.require_triton()
        self._self_test = test = SelfTest(target, spec.device)
        if spec.device.type == "cuda":
            stream = resources.side_stream()
            if test.passes("graphs", partial(probes.graphs, stream)):
                self.capture_stream = stream
        if target.has_dependent_launch:
            follows = test.passes("dependent launch", partial(probes.dependent_launch, self.capture_stream))
            target = replace(target, has_dependent_launch=follows)
        if target.has_paired_arithmetic and any(
            is_plain_int4(each, dtype.itemsize) for each in spec.recording.parts(Matrix)
        ):
            pairs = test.passes("inline assembly", partial(probes.inline_assembly, dtype), str(dtype))
            target = replace(target, has_paired_arithmetic=pairs)
        offloads = bool(self._placement.offloaded) and spec.device.type == "cuda"
        return target, offloads and test.passes("pinned reads", probes.pinned_reads)

    def _warm_up(self, adapted: bool, checkpoint: Callable[[], None]) -> None:
        """Chooses tiles, and compiles, loads and captures every launch, so that no request waits for any of that."""
        for tokens in self._buckets:
            self._calls(tokens, adapted)  # this registers every matmul with the tuner
        filler = self.slabs.parts[0].view(torch.int32)
        Tuner(self.launcher.matmuls, self._self_test, self.offload, filler).choose_tiles(checkpoint)
        replays = {(tokens, adapted): self._calls(tokens, adapted) for tokens in self._buckets}
        segments = [calls for replay in replays.values() for calls in replay]
        sampling = self.launcher.sample(self._uploaded, 1) if self.recording.logits else []
        compile_all(itertools.chain(sampling, *segments), self.device, checkpoint)
        self._upload_step([])
        for calls in segments:
            run_all(calls)
            checkpoint()
        if stream := self.capture_stream:
            try:
                replays = {key: [as_graphs(calls, stream) for calls in replay] for key, replay in replays.items()}
            except (DriverError, KernelError) as error:
                self.capture_stream = None
                self._self_test.turn_off("graphs", str(error))
        self._replays |= replays
        self.findings = self._self_test.findings

    def _allocate(self, stack: Stack) -> None:
        if count := self._placement.offloaded.get(stack.like):
            is_table = any(isinstance(op, Embed) and op.table is stack.like for op in self.recording.ops)
            self.offload.add(stack, count, is_table)
        else:
            super()._allocate(stack)

    def _memories(self, stack: Stack) -> list[Tensor]:
        split = self.offload.splits.get(stack)
        return split.memories() if split else super()._memories(stack)

    def set_adapter(self, slot: int, packed: Packed) -> None:
        self.reset()
        if not self._adapters:
            self._adapters = self.launcher.make_adapters()
            try:
                if not INTERPRETED:
                    self._warm_up(True, lambda: None)
            except BaseException:
                self._adapters = None  # or the next adapter would run with tiles that were never checked
                raise
        self._adapters.set(slot, packed)

    def grow_cache(self, blocks: int) -> None:
        slabs = self.slabs
        while slabs.held < min(blocks, slabs.size):
            first, slab = slabs.held, slabs.grow()
            offsets = slab.data_ptr() - slabs.anchor.data_ptr() + slab.stride(0) * torch.arange(len(slab))
            self.launcher.scratch["block offsets"][first : slabs.held] = offsets // UNIT_BYTES

    def free_cache(self) -> None:
        super().free_cache()
        self.launcher.scratch["block offsets"].zero_()  # so that every block's address is the spare's
        self.grow_cache(1)

    def _stagings(self, words: int) -> Iterator[Staging]:
        return itertools.cycle([Staging(self.device, words) for _ in range(2)])

    def _calls(self, tokens: int, adapted: bool) -> list[list[Call]]:
        """Returns the calls of each segment of the recording, and then of each pass of its draft head."""
        used = self._adapters if adapted else None
        segments = [self.launcher.calls(kernels, tokens, used) for kernels, _ in self._segments]
        for calls in segments if self.recording.stages else segments[:1]:
            calls.insert(0, self.launcher.find_blocks())
        head = () if adapted else self.recording.head or ()  # its spans have no adapters
        return segments + [[self.launcher.find_blocks(), *self.launcher.calls(kernels, tokens)] for kernels in head]

    def _upload(self, *parts: "array[int] | bytearray") -> Tensor:
        data, staging = memoryview(b"".join(parts)).cast("i"), next(self._others)
        staging.view(len(data))[: len(data)] = data
        if len(data) > len(self._uploaded):
            self._uploaded = self._uploaded.new_empty(2 * len(data))
        staging.upload(self._uploaded, len(data))
        return self._uploaded

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        run_all([self.launcher.copy_blocks(self._upload(array("i", itertools.chain(*pairs))), len(pairs))])

    def _upload_step(self, spans: list[Span]) -> None:
        for name, fill in self._fills.items():
            staging = next(self._inputs[name])
            staging.upload(self.launcher.scratch[name], fill(staging.view(), spans))
        if self.recording.inputs and (rows := input_rows(spans)):
            staging, words = next(self._rows), sum(each.size for each in rows)
            numpy.concatenate(rows, axis=None, out=numpy.frombuffer(staging.view(words), numpy.float32, words))
            staging.upload(self.buffers[self.recording.inputs].view(torch.int32).flatten(), words)

    def _begin(self, spans: list[Span]) -> list[list[Call]]:
        """Uploads a step, and returns the calls of each segment for it."""
        self.offload.before_step()
        self._upload_step(spans)
        tokens = sum(len(span.tokens) for span in spans)
        key = self._buckets[bisect.bisect_left(self._buckets, tokens)], bool(self._adapters) and uses_adapters(spans)
        if key not in self._replays:  # only in the interpreter, which has no warm-up
            self._replays[key] = self._calls(*key)
        return self._replays[key]

    def forward_stage(self, span: Span, stage: int) -> None:
        run_all(self._begin([span])[stage])

    def forward_head(self, spans: list[Span], part: int) -> None:
        run_all(self._begin(spans)[len(self._segments) + part])

    def forward(self, spans: list[Span]) -> None:
        for calls, (_, summed) in zip(self._begin(spans), self._segments):
            run_all(calls)
            if summed:
                self._sum_shards(self.buffers[summed][: sum(len(span.tokens) for span in spans)])

    def sampling_calls(self, draws: Draws) -> list[Call]:
        adjustments_at = len(Header._fields) + len(draws.rows) // 4
        header = array("i", Header(adjustments_at, masks=adjustments_at + len(draws.adjustments) // 4))
        return self.launcher.sample(self._upload(header, draws.rows, draws.adjustments, draws.masks), len(draws))

    def sample(self, draws: Draws) -> Callable[[], Sampled]:
        run_all(self.sampling_calls(draws))
        self._results.download(self.launcher.scratch["sampled"])
        return partial(self._fetch, len(draws), draws.wants_top)

    def _fetch(self, rows: int, wants_top: bool) -> Sampled:
        words, start = self._results.view(), self.launcher.workspace.top_start
        tokens, logprobs = words[: len(words) // 2], words[len(words) // 2 :].cast("B").cast("f")
        top = slice(start, start + rows * MAX_TOP_LOGPROBS if wants_top else start)
        return Sampled(tokens[:rows].tolist(), list(logprobs[:rows]), tokens[top].tolist(), list(logprobs[top]))

    def pooled(self, rows: int) -> Callable[[], NDArray[numpy.float32]]:
        assert self.recording.pooled
        vectors = self.buffers[self.recording.pooled][:rows]
        self._pooled.download(vectors.view(torch.int32))
        return lambda: numpy.frombuffer(self._pooled.view(), numpy.float32, vectors.numel()).reshape(rows, -1).copy()
