"""Runs a step on the Triton kernels, as a CUDA graph for the smallest bucket of tokens that holds it."""

import bisect
import contextlib
import itertools
import logging
from array import array
from collections.abc import Callable, Iterator
from functools import partial

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from ...errors import describe
from ...params import MAX_TOP_LOGPROBS
from ...sizes import KiB, MiB, ceil_div
from ..backend import Packed
from ..ops import Attention, Embed, Experts
from ..placement import Placement, place
from ..rowmajor import RowMajorBackend
from ..stacks import Stack
from ..step import Draws, Limits, Sampled, Span, uses_adapters
from ..storage import BLOCK_TOKENS, pages_for
from ..weights import Matrix, Update
from . import adapters
from .attention_work import Heads
from .common import INTERPRETED, UNIT_BYTES
from .graphs import Graph
from .launch import Call, run_all
from .launches import Launcher
from .low_rank import RANK_TILE
from .offload import Offload
from .sampling import Header
from .staging import Staging
from .tiles import AttentionTiles, Target
from .tuning import Tuner, fill_at_random, same_bits
from .workspace import Workspace

logger = logging.getLogger("headrace")
_GRAPH_BYTES_AN_OP = 8 * KiB
SLAB_BYTES = 256 * MiB
_UPLOAD_WORDS = 8192  # for draws and copies, to begin with


def buckets(most: int) -> list[int]:
    sizes = {size * 2**power for size in (16, 24) for power in range(13)} | {1, 4, 8}
    return [*sorted(size for size in sizes if size < most), most]


class TritonBackend(RowMajorBackend):
    name = "triton"
    has_graphs = False

    def scratch_bytes(self, limits: Limits) -> int:
        return super().scratch_bytes(limits) + Workspace(self, limits).bytes()

    def graph_bytes(self, limits: Limits) -> int:
        if self.device.type != "cuda":
            return 0
        return len(buckets(limits.tokens)) * len(self.recording.ops) * _GRAPH_BYTES_AN_OP

    def placement(self, excess: int) -> Placement:
        return place(self.recording, self.matrix_bytes, excess)

    def allocate(self, stack: Stack) -> list[Tensor]:
        away = self._placement.away.get(stack.like)
        if not away:
            return super().allocate(stack)
        is_table = any(isinstance(op, Embed) and op.table is stack.like for op in self.recording.ops)
        return self.offload.add(stack, away, is_table).memories()

    def memories(self, stack: Stack) -> list[Tensor]:
        split = self.offload.splits.get(stack)
        return split.memories() if split else super().memories(stack)

    def slab_blocks(self) -> int:
        return ceil_div(SLAB_BYTES, self.layout.block_bytes)

    def load(self, limits: Limits, loaded: Callable[[int], None]) -> None:
        self._placement = self.placement(self.excess_bytes)
        self.offload = Offload(self._placement.staging_bytes, self.device)
        super().load(limits, loaded)
        for op in self.recording.ops:
            if isinstance(op, Experts) and op.up[0] in self._placement.away:
                self.offload.add_mixture(self.stacks[op.up[0]], self.stacks[op.down[0]])
        if not self.offload.is_pinned:
            logger.warning("The offloaded weights could not be pinned, so every step copies them, which is slower.")
        target = Target.of(self.device)
        tuner = Tuner(target) if target.name and not target.is_measured else None
        self.launcher = launcher = Launcher(self, target, self.offload, tuner)
        self._buckets = buckets(limits.tokens)
        self._segments = self.recording.segments()
        self._replays: dict[tuple[int, bool], list[Call]] = {}  # by bucket, and whether adapters are used
        self._adapters: adapters.Adapters | None = None
        workspace = launcher.workspace
        self._fills = {"step": workspace.step.fill} | {each.name: each.fill for each in workspace.work_lists.values()}
        # Two of each, since one step is written while the one before may still be read.
        self._inputs = {name: self._stagings(launcher.own[name].numel()) for name in self._fills}
        self._others = self._stagings(_UPLOAD_WORDS)
        self._results = Staging(self.device, launcher.own["sampled"].numel())
        self._pooled = Staging(self.device, self.buffers[self.recording.pooled].numel() if self.recording.pooled else 1)
        self._uploaded = torch.empty(0, dtype=torch.int32, device=self.device)
        self.grow_cache(limits.blocks if not self.grows_on_demand else 1)
        if not INTERPRETED:
            self.check_tall_tiles()
            self.copy_blocks([(limits.blocks - 1, limits.blocks - 1)])
        self._make_ready(False, loaded)

    def _make_ready(self, adapted: bool, loaded: Callable[[int], None]) -> None:
        if not INTERPRETED:
            self._upload_step([])  # so that this only compiles. A request must never wait for that.
            for tokens in self._buckets:
                for replay in self._replay(tokens, adapted):
                    replay()
                loaded(0)
        if self.device.type == "cuda":
            self.capture_graphs(adapted)

    def adapter_scratch_bytes(self, limits: Limits) -> int:
        return adapters.scratch_bytes(self, limits) + 2 * self.graph_bytes(limits)

    def pack_update(self, matrix: Matrix, update: Update) -> tuple[Tensor, ...]:
        missing = -len(update.down) % RANK_TILE
        return super().pack_update(matrix, Update(pad(update.up, (0, missing)), pad(update.down, (0, 0, 0, missing))))

    def set_adapter(self, slot: int, packed: Packed) -> None:
        self.reset()
        if not self._adapters:
            self._adapters = self.launcher.make_adapters()
            self._make_ready(True, lambda size: None)
        self._adapters.set(slot, packed)

    def grow_cache(self, blocks: int) -> None:
        slabs = self.slabs
        while slabs.held < min(blocks, slabs.size):
            first, slab = slabs.held, slabs.grow()
            offsets = slab.data_ptr() - slabs.anchor.data_ptr() + slab.stride(0) * torch.arange(len(slab))
            self.launcher.own["block places"][first : slabs.held] = offsets // UNIT_BYTES

    def check_tall_tiles(self) -> None:
        """Tall tiles gave the bits of short ones where we measured them. Here they are used only if they do too."""
        launcher, count = self.launcher, min(self.limits.tokens, 64)
        pages = pages_for(min(self.limits.context, 640))
        tables = [array("i", [self.limits.blocks - 1] * pages)] * self.layout.page_tables
        span = Span(
            max(0, pages * BLOCK_TOKENS - count), [0] * min(count, pages * BLOCK_TOKENS), tables + [array("i")] * 2, 1
        )
        for heads, op in {Heads.of(op): op for op in self.recording.ops if isinstance(op, Attention)}.items():
            for tensor in filter(torch.is_tensor, (*self.views[op.pages], self.buffers[op.qkv][:count])):
                fill_at_random(tensor)
            proposed, results = launcher.attention_tiles[heads], []
            for tiles in (proposed, AttentionTiles(proposed.short, proposed.short)):
                launcher.use_tiles(heads, tiles)
                self._upload_step([span])
                run_all([launcher.find_blocks(), *launcher.calls([op], count)])
                results.append(self.buffers[op.out][:count].clone())
            if same_bits(*results):
                launcher.use_tiles(heads, proposed)
            else:
                logger.info("Attention uses short tiles for prompts too, since tall ones round differently here.")
        self._upload_step([])

    def _stagings(self, words: int) -> Iterator[Staging]:
        return itertools.cycle([Staging(self.device, words) for _ in range(2)])

    def _replay(self, tokens: int, adapted: bool) -> list[Call]:
        if (tokens, adapted) not in self._replays:
            used = self._adapters if adapted else None
            segments = [self.launcher.calls(kernels, tokens, used) for kernels, _ in self._segments]
            segments[0].insert(0, self.launcher.find_blocks())
            self._replays[tokens, adapted] = [partial(run_all, calls) for calls in segments]
        return self._replays[tokens, adapted]

    def capture_graphs(self, adapted: bool = False) -> None:
        try:
            self._replays |= {
                (tokens, adapted): [
                    Graph(run) if kernels and not self.offload.copies(tokens) else run
                    for run, (kernels, _) in zip(self._replay(tokens, adapted), self._segments)
                ]
                for tokens in self._buckets
            }
            self.has_graphs = True
        except Exception as error:
            logger.warning("Running without CUDA graphs, which is slower: capture failed (%s).", describe(error))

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
            staging.upload(self.launcher.own[name], fill(staging.view(), spans))

    def forward(self, spans: list[Span]) -> None:
        self.offload.before_step()
        self._upload_step(spans)
        tokens = sum(len(span.tokens) for span in spans)
        bucket = self._buckets[bisect.bisect_left(self._buckets, tokens)]
        for replay, (_, summed) in zip(
            self._replay(bucket, bool(self._adapters) and uses_adapters(spans)), self._segments
        ):
            replay()
            if summed:
                self.sum_shards(self.buffers[summed][:tokens])

    def sampling_calls(self, draws: Draws) -> list[Call]:
        adjustments_at = len(Header._fields) + len(draws.rows) // 4
        header = array("i", Header(adjustments_at, masks=adjustments_at + len(draws.adjustments) // 4))
        return self.launcher.sample(self._upload(header, draws.rows, draws.adjustments, draws.masks), len(draws))

    def sample(self, draws: Draws) -> Callable[[], Sampled]:
        run_all(self.sampling_calls(draws))
        self._results.download(self.launcher.own["sampled"])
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

    def reset(self) -> None:
        if self.device.type != "cpu":
            torch.get_device_module(self.device).current_stream().synchronize()
        if offload := vars(self).get("offload"):
            offload.finish()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # a device that has failed stays failed
            self.reset()
        super().close()
