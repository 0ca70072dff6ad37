"""A roofline bound on a workload's time: each step takes its arithmetic or its reads, whichever is slower."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from typing_extensions import assert_never

from ...engine.scheduling import sequence
from ...engine.scheduling.blocks import BlockPool
from ...engine.scheduling.cache import Cache, state_slots
from ...engine.scheduling.scheduler import Scheduler
from ...kernels import ops
from ...kernels.backend import Backend, BackendSpec
from ...kernels.memory import zeros
from ...kernels.native import library
from ...kernels.step import Span
from ...kernels.storage import BLOCK_TOKENS, CacheLayout
from ...kernels.weights import Matrix
from ...sizes import MiB

PROBE_FLOATS = 256 * MiB  # far more than any CPU or GPU cache holds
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
    """Measures peak bandwidth and arithmetic. On native kernels, the latter is the matmul tile's on data in L1."""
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
    weight_bytes: float = 0  # bytes read in each step
    per_token: float = 0  # operations for each token
    per_row: float = 0  # operations for each row of logits
    attention: list[_Attention] = field(default_factory=list)


def _costs(spec: BackendSpec) -> _Costs:
    costs, last_cache_write = _Costs(), spec.recording.last_cache_write()
    every_token_counts = True

    def add_matmuls(out: ops.Buffer, matrices: list[Matrix]) -> None:
        costs.weight_bytes += sum(map(spec.matrix_bytes, matrices))
        operations = sum(2 * matrix.rows * matrix.columns for matrix in matrices)
        if out.per_logit_row or not every_token_counts:
            costs.per_row += operations
        else:
            costs.per_token += operations

    for op in spec.recording.ops:
        match op:
            case ops.Attention():
                each = 2 * op.heads * (op.pages.key_size + op.pages.value_size)
                costs.attention.append(_Attention(each, op.pages.window or sys.maxsize, every_token_counts))
            case ops.Select():
                each = 2 * op.queries.width // op.pages.stride
                costs.attention.append(_Attention(each, sys.maxsize, every_token_counts))
            case ops.SparseAttention():
                each = 2 * op.heads * (op.pages.key_size + op.pages.value_size)
                seen = op.chosen.width * op.pages.stride if op.chosen else sys.maxsize
                costs.attention.append(_Attention(each // op.pages.stride, seen, every_token_counts))
                costs.attention += [_Attention(each, op.recent.window, every_token_counts)] if op.recent else []
            case ops.Scan():
                costs.per_token += (5 if op.skips else 7) * op.state.floats
            case ops.Linear():
                add_matmuls(op.out, [op.weight])
            case ops.HeadLinear():
                add_matmuls(op.out, op.weights)
            case ops.Experts():
                add_matmuls(op.out, op.up[: op.top_k] + op.down[: op.top_k])
            case (
                ops.Embed() | ops.Norm() | ops.Pool() | ops.Copy() | ops.RopeTable() | ops.Gate()
                | ops.HashNgrams() | ops.Rotate() | ops.Mix() | ops.StreamWeights() | ops.Similarity() | ops.Compress()
                | ops.WriteCache() | ops.Convolve() | ops.Route() | ops.SumShards()
                | ops.EmbedBag() | ops.ReadRows() | ops.WriteRows() | ops.Affine()
            ):  # fmt: skip
                pass  # negligible beside the matmuls
            case _:
                assert_never(op)
        if op is last_cache_write:
            every_token_counts = False
    costs.weight_bytes = costs.weight_bytes or spec.weights_bytes()  # a model that runs through transformers has no ops
    return costs


def _blocks_moved(layout: CacheLayout, spans: list[Span]) -> int:
    """Counts full pages as read once, however many spans share them, and each state as read and written."""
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
    """Sums the bound over the steps that the scheduler makes when the KV cache has room for everything."""
    costs = _costs(backend.spec)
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
