"""Runs a step on the Triton kernels, as a CUDA graph for the smallest bucket of tokens that holds it."""

import bisect
import contextlib
import itertools
import logging
import threading
from array import array
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...errors import describe
from ...params import MAX_TOP_LOGPROBS
from ...sizes import KiB
from ..rowmajor import RowMajorBackend
from ..step import Draws, Limits, Sampled, Span
from .launches import Call, Launcher
from .matmul import INTERPRETED
from .sampling import Header
from .staging import Staging
from .tiles import Target
from .workspace import Workspace

logger = logging.getLogger("headrace")
_GRAPH_BYTES_AN_OP = 8 * KiB
_UPLOAD_WORDS = 8192  # for draws and copies, to begin with
_interpreter_lock = threading.Lock()  # it keeps its state in globals


def buckets(most: int) -> list[int]:
    sizes = {size * 2**power for size in (16, 24) for power in range(13)} | {1, 4, 8}
    return [*sorted(size for size in sizes if size < most), most]


def _run(calls: list[Call]) -> None:
    with contextlib.ExitStack() as held:
        if INTERPRETED:
            held.enter_context(_interpreter_lock)
            held.enter_context(np.errstate(all="ignore"))  # masked lanes may overflow
        for call in calls:
            call()


def capture(run: Call, pool: object) -> Call:
    """Nothing allocates in here. Other threads may go on using the device."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
    try:
        run()
    finally:
        graph.capture_end()
    return graph.replay


class TritonBackend(RowMajorBackend):
    name = "triton"

    def scratch_bytes(self, limits: Limits) -> int:
        return super().scratch_bytes(limits) + Workspace(self, limits).bytes()

    def graph_bytes(self, limits: Limits) -> int:
        if self.device.type != "cuda":
            return 0
        return len(buckets(limits.tokens)) * len(self.recording.ops) * _GRAPH_BYTES_AN_OP

    def load(self, limits: Limits, loaded: Callable[[int], None]) -> None:
        super().load(limits, loaded)
        self.launcher = launcher = Launcher(self, Target.of(self.device))
        self._buckets = buckets(limits.tokens)
        self._segments = self.recording.segments()
        self._replays: dict[int, list[Call]] = {}
        workspace = launcher.workspace
        self._fills = {"step": workspace.step.fill} | {each.name: each.fill for each in workspace.work_lists.values()}
        # Two of each, since one step is written while the one before may still be read.
        self._inputs = {name: self._stagings(launcher.own[name].numel()) for name in self._fills}
        self._others = self._stagings(_UPLOAD_WORDS)
        self._results = Staging(self.device, launcher.own["sampled"].numel())
        self._uploaded = torch.empty(0, dtype=torch.int32, device=self.device)
        if not INTERPRETED:
            # The step is still empty, so this only compiles. A request must never wait for that.
            for tokens in self._buckets:
                for replay in self._replay(tokens):
                    replay()
                loaded(0)
            self.copy_blocks([(limits.blocks - 1, limits.blocks - 1)])
        if self.device.type == "cuda":
            self.capture_graphs(torch.cuda.graph_pool_handle())

    def _stagings(self, words: int) -> Iterator[Staging]:
        return itertools.cycle([Staging(self.device, words) for _ in range(2)])

    def _replay(self, tokens: int) -> list[Call]:
        if tokens not in self._replays:
            self._replays[tokens] = [
                partial(_run, self.launcher.calls(kernels, tokens)) for kernels, _ in self._segments
            ]
        return self._replays[tokens]

    def capture_graphs(self, pool: object) -> None:
        try:
            self._replays = {
                tokens: [
                    capture(run, pool) if kernels else run
                    for run, (kernels, _) in zip(self._replay(tokens), self._segments)
                ]
                for tokens in self._buckets
            }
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
        _run([self.launcher.copy_blocks(self._upload(array("i", itertools.chain(*pairs))), len(pairs))])

    def forward(self, spans: list[Span]) -> None:
        for name, fill in self._fills.items():
            staging = next(self._inputs[name])
            staging.upload(self.launcher.own[name], fill(staging.view(), spans))
        tokens = sum(len(span.tokens) for span in spans)
        bucket = self._buckets[bisect.bisect_left(self._buckets, tokens)]
        for replay, (_, summed) in zip(self._replay(bucket), self._segments):
            replay()
            if summed:
                self.sum_shards(self.buffers[summed][:tokens])

    def sample(self, draws: Draws) -> Callable[[], Sampled]:
        adjustments_at = len(Header._fields) + len(draws.rows) // 4
        header = array("i", Header(adjustments_at, masks=adjustments_at + len(draws.adjustments) // 4))
        _run([self.launcher.sample(self._upload(header, draws.rows, draws.adjustments, draws.masks), len(draws))])
        self._results.download(self.launcher.own["sampled"])
        return partial(self._fetch, len(draws), draws.wants_top)

    def _fetch(self, rows: int, wants_top: bool) -> Sampled:
        words, start = self._results.view(), self.launcher.workspace.top_start
        tokens, logprobs = words[: len(words) // 2], words[len(words) // 2 :].cast("B").cast("f")
        top = slice(start, start + rows * MAX_TOP_LOGPROBS if wants_top else start)
        return Sampled(tokens[:rows].tolist(), list(logprobs[:rows]), tokens[top].tolist(), list(logprobs[top]))

    def reset(self) -> None:
        if self.device.type != "cpu":
            torch.get_device_module(self.device).current_stream().synchronize()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # a device that has failed stays failed
            self.reset()
        super().close()
