"""The least time that a workload could take here: each step's arithmetic or its reads, whichever is slower."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ...engine.scheduling import sequence
from ...engine.scheduling.blocks import BlockPool
from ...engine.scheduling.scheduler import Scheduler
from ...kernels import ops
from ...kernels.backend import Backend
from ...kernels.memory import zeros
from ...kernels.native import library
from ...kernels.step import BLOCK_TOKENS
from ...sizes import MiB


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
    memory = zeros((256 * MiB,), torch.float32, numerics.device).fill_(1)
    if native := numerics.cpu_variant and library.load(numerics.cpu_variant):
        first = next(op.weight for op in backend.recording.ops if isinstance(op, ops.Linear))
        bits = min(8 * numerics.dtype.itemsize, 8 if first.bits and numerics.dtype != torch.float32 else 32)
        bandwidth = _best_rate(
            memory.nbytes, lambda: native.headrace_read(memory.data_ptr(), memory.nbytes, numerics.threads)
        )
        operations = native.headrace_multiply(bits, numerics.threads)
        return Machine(bandwidth, _best_rate(operations, lambda: native.headrace_multiply(bits, numerics.threads)))
    side, repeats = (512, 1) if numerics.device.type == "cpu" else (8192, 8)
    square = torch.ones((side, side), dtype=numerics.dtype, device=numerics.device)
    bandwidth = _best_rate(repeats * memory.nbytes, lambda: [memory.sum() for _ in range(repeats)][-1].item())
    return Machine(
        bandwidth,
        _best_rate(repeats * 2 * side**3, lambda: [(square @ square)[0, 0].float() for _ in range(repeats)][-1].item()),
    )


def _costs(backend: Backend) -> tuple[float, float, float, float]:
    """Bytes of weights in a step; operations for a token, for a row of logits, and for a pair of positions."""
    weights = per_token = per_row = per_pair = 0.0
    for op in backend.recording.ops:
        if isinstance(op, ops.Attention):
            per_pair += 4 * op.out.width
        elif isinstance(op, ops.Linear | ops.Experts):
            for matrix in [op.weight] if isinstance(op, ops.Linear) else op.up[: op.top_k] + op.down[: op.top_k]:
                weights += backend.matrix_bytes(matrix)
                per_row += 2 * matrix.rows * matrix.columns * op.out.per_logit_row
                per_token += 2 * matrix.rows * matrix.columns * (not op.out.per_logit_row)
    return weights or backend.weights_bytes(), per_token, per_row, per_pair


def bound_seconds(
    backend: Backend, machine: Machine, max_running: int, conversations: Sequence[Sequence[tuple[list[int], int]]]
) -> float:
    """The steps are those that the scheduler makes when the cache has room for everything."""
    weights, per_token, per_row, per_pair = _costs(backend)
    token_bytes, limits = backend.block_bytes() / BLOCK_TOKENS, backend.limits
    scheduler = Scheduler(BlockPool(2**30), 0, max_running, limits.tokens, limits.logit_rows, prefix_cache=True)
    later_turns = {}

    def begin(history: list[int], turns: Sequence[tuple[list[int], int]]) -> None:
        for tokens, output in turns[:1]:
            request = sequence.Sequence(history + tokens, len(history) + len(tokens) + output)
            later_turns[request] = turns[1:]
            scheduler.add(request)

    for turns in conversations:
        begin([], turns)
    seconds = 0.0
    while plan := scheduler.plan():
        spans = plan.work.spans
        pairs = sum(len(span.tokens) * (span.start + len(span.tokens) / 2) for span in spans)
        cached = BLOCK_TOKENS * len({block for span in spans for block in span.blocks[: span.start // BLOCK_TOKENS]})
        operations = plan.tokens * per_token + plan.rows * per_row + pairs * per_pair
        seconds += max(
            operations / machine.operations_per_second, (weights + cached * token_bytes) / machine.bytes_per_second
        )
        for share in plan.shares:
            request = share.sequence
            scheduler.commit(share, [0] * (request.planned == len(request.tokens)))
            if len(request.tokens) == request.limit:
                scheduler.end(request)
                begin(request.tokens, later_turns.pop(request))
        scheduler.settle(plan)
    return seconds
