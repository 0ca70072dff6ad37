"""The least time that a workload could take here: each step's arithmetic or its reads, whichever is slower."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ...engine.scheduling import sequence
from ...engine.scheduling.blocks import BlockPool
from ...engine.scheduling.cache import Cache, state_slots
from ...engine.scheduling.scheduler import Scheduler
from ...kernels import ops
from ...kernels.backend import Backend
from ...kernels.memory import zeros
from ...kernels.native import library
from ...kernels.step import Span
from ...kernels.storage import BLOCK_TOKENS, CacheLayout
from ...kernels.weights import Matrix
from ...sizes import MiB

PROBE_FLOATS = 256 * MiB  # far more than any cache holds
GPU_MATRIX_SIDE = 8192


class Machine(NamedTuple):
    bytes_per_second: float
    operations_per_second: float


def _best_rate(amount: float, run: Callable[[], object]) -> float:
    def seconds() -> float:
        started = time.perf_counter()
        run()
        return time.perf_counter() - started

    return amount / min(seconds() for _ in range(8))


def measure_machine(backend: Backend) -> Machine:
    """For the native kernels, the arithmetic is that of their tile on data in the first-level cache."""
    numerics = backend.numerics
    memory = zeros((PROBE_FLOATS,), torch.float32, numerics.device).fill_(1)
    if native := numerics.cpu_variant and library.load(numerics.cpu_variant):
        first = next(op.weight for op in backend.recording.ops if isinstance(op, ops.Linear))
        packed = first.encoding if numerics.dtype != torch.float32 else None
        bits = packed.bits if packed else 8 * numerics.dtype.itemsize
        bandwidth = _best_rate(
            memory.nbytes, lambda: native.headrace_read(memory.data_ptr(), memory.nbytes, numerics.threads)
        )
        operations = native.headrace_multiply(bits, numerics.threads)
        return Machine(bandwidth, _best_rate(operations, lambda: native.headrace_multiply(bits, numerics.threads)))
    side, repeats = (512, 1) if numerics.device.type == "cpu" else (GPU_MATRIX_SIDE, 8)
    square = torch.ones((side, side), dtype=numerics.dtype, device=numerics.device)
    bandwidth = _best_rate(repeats * memory.nbytes, lambda: [memory.sum() for _ in range(repeats)][-1].item())
    return Machine(
        bandwidth,
        _best_rate(repeats * 2 * side**3, lambda: [(square @ square)[0, 0].float() for _ in range(repeats)][-1].item()),
    )


class _Attention(NamedTuple):
    per_pair: int  # operations for a pair of positions
    window: int
    every_token_counts: bool

    def operations(self, span: Span) -> float:
        rows = len(span.tokens) if self.every_token_counts else span.logit_rows
        return self.per_pair * rows * min(self.window, span.end - rows / 2)


@dataclass
class _Costs:
    weight_bytes: float = 0  # read in a step
    per_token: float = 0  # operations
    per_row: float = 0  # of logits
    attention: list[_Attention] = field(default_factory=list)


def _used_by_a_token(op: ops.Linear | ops.HeadLinear | ops.Experts) -> list[Matrix]:
    if isinstance(op, ops.Experts):
        return op.up[: op.top_k] + op.down[: op.top_k]
    return [op.weight] if isinstance(op, ops.Linear) else op.weights


def _costs(backend: Backend) -> _Costs:
    costs, last_to_keep = _Costs(), backend.recording.last_to_keep()
    every_token_counts = True
    for op in backend.recording.ops:
        if isinstance(op, ops.Attention):
            each = 2 * op.heads * (op.pages.key_size + op.pages.value_size)
            costs.attention.append(_Attention(each, op.pages.window or sys.maxsize, every_token_counts))
        elif isinstance(op, ops.Scan):
            costs.per_token += (5 if op.skips else 7) * op.state.floats
        elif isinstance(op, ops.Linear | ops.HeadLinear | ops.Experts):
            for matrix in _used_by_a_token(op):
                costs.weight_bytes += backend.matrix_bytes(matrix)
                if op.out.per_logit_row or not every_token_counts:
                    costs.per_row += 2 * matrix.rows * matrix.columns
                else:
                    costs.per_token += 2 * matrix.rows * matrix.columns
        if op is last_to_keep:
            every_token_counts = False
    costs.weight_bytes = costs.weight_bytes or backend.weights_bytes()
    return costs


def _blocks_moved(layout: CacheLayout, spans: list[Span]) -> int:
    """Whole pages are read, once however many share them. A state is read and written."""
    groups = [group for group in layout.groups for _ in range(group.tables)]
    pages = {
        block
        for span in spans
        for group, table in zip(groups, span.tables)
        for block in table[: span.start // BLOCK_TOKENS - group.first_page(span.start)]
    }
    return len(pages) + 2 * layout.state_blocks * len(spans)


def bound_seconds(
    backend: Backend, machine: Machine, max_running: int, conversations: Sequence[Sequence[tuple[list[int], int]]]
) -> float:
    """The steps are those that the scheduler makes when the cache has room for everything."""
    costs = _costs(backend)
    attention = Counter(costs.attention)
    layout = backend.layout
    limits = backend.limits
    cache = Cache(layout, BlockPool(2**30), 0, limits.tokens, state_slots(runs_ahead=False), reuses=True)
    scheduler = Scheduler(cache, max_running, limits.tokens, limits.logit_rows)
    later_turns = {}

    def begin(history: list[int], turns: Sequence[tuple[list[int], int]]) -> None:
        for tokens, output in turns[:1]:
            request = sequence.Sequence(history + tokens, len(history) + len(tokens) + output)
            later_turns[request] = turns[1:]
            scheduler.add(request)

    for turns in conversations:
        begin([], turns)
    seconds = 0.0
    while step := scheduler.schedule():
        spans = step.work.spans
        operations = step.tokens * costs.per_token + step.rows * costs.per_row
        operations += sum(count * layer.operations(span) for layer, count in attention.items() for span in spans)
        moved = costs.weight_bytes + _blocks_moved(layout, spans) * layout.block_bytes
        seconds += max(operations / machine.operations_per_second, moved / machine.bytes_per_second)
        for share in step.batch:
            request = share.sequence
            scheduler.commit(share, [0] if request.scheduled == len(request.tokens) else [])
            if len(request.tokens) == request.limit:
                scheduler.end(request)
                begin(request.tokens, later_turns.pop(request))
        scheduler.settle(step)
    return seconds
