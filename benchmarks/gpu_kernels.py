"""Times two kernels alone on a GPU, through a started engine that has no requests."""

import time
from array import array

import torch

from headrace.kernels import ops
from headrace.kernels.step import DRAW, Draw, Draws, Span
from headrace.kernels.storage import BLOCK_TOKENS
from headrace.kernels.triton.backend import TritonBackend, buckets
from headrace.kernels.triton.graphs import as_graphs
from headrace.kernels.triton.launch import Call, run_all
from headrace.sdk.bench.roofline import measure_machine


def _seconds(backend: TritonBackend, calls: list[Call], repeats: int) -> float:
    """As a graph, so that the time is the device's and not Python's."""
    calls = as_graphs(calls * repeats, backend.capture_stream) if backend.capture_stream else calls * repeats
    run_all(calls)
    backend.reset()  # waits for the device
    started = time.perf_counter()
    run_all(calls)
    backend.reset()
    return (time.perf_counter() - started) / repeats


def attention_share(backend: TritonBackend, context: int = 2048, repeats: int = 20) -> float:
    """The share of the measured memory bandwidth at which decoding attention reads a cache with one table."""
    blocks = context // BLOCK_TOKENS
    count = min(64, backend.limits.logit_rows, backend.slabs.size // blocks)
    backend.grow_cache(count * blocks)
    tables = [array("i", range(index * blocks, (index + 1) * blocks)) for index in range(count)]
    backend.forward([Span(context - 1, [0], [table], 1) for table in tables])
    attention = [op for op in backend.recording.ops if isinstance(op, ops.Attention)]
    calls = backend.launcher.calls(attention, min(size for size in buckets(backend.limits.tokens) if size >= count))
    rate = count * blocks * backend.layout.block_bytes / _seconds(backend, calls, repeats)
    return rate / measure_machine(backend).bytes_per_second


def sampling_microseconds(backend: TritonBackend, repeats: int = 50) -> float:
    """For one row, with top-k and top-p."""
    logits = backend.logits
    logits[0] = 3 * torch.randn(logits.shape[1], generator=torch.Generator().manual_seed(0))
    draws = Draws()
    draws.rows += DRAW.pack(*Draw(temperature=0.7, top_k=20, top_p=0.8, uniform=0.5))
    return 1e6 * _seconds(backend, backend.sampling_calls(draws), repeats)
