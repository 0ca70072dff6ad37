"""How one layer's attention in a decode step grows with the context, at real dimensions with a random KV cache.

Each figure is the time of a step that runs the layer's ops up to that one, less that of a step which stops before it.
"""

import json
import statistics
import tempfile
from array import array
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path

import torch

from benchmarks.interleaved import seconds
from headrace.engine.devices.hardware import usable_cores
from headrace.kernels import ops
from headrace.kernels.backend import Backend, LoadOptions, Numerics
from headrace.kernels.native.backend import NativeSpec
from headrace.kernels.native.library import start_variant
from headrace.kernels.recording import Recording
from headrace.kernels.step import Limits, Span
from headrace.kernels.storage import pages_for
from headrace.kernels.weights import Vector
from headrace.models.builder import Shard
from headrace.models.source import ModelSource
from tests.real_configs import CONFIGS

CONTEXTS, CHUNK, ROUNDS = (2048, 8192, 32768, 131072), 2048, 15
ONE_LAYER = {
    "num_hidden_layers": 1,
    "full_attention_interval": 1,
    "ple_layer_ids": [],
    "max_position_embeddings": 2**18,
}


def layer_ops(name: str) -> tuple[list[ops.WriteCache], ops.Select, ops.SparseAttention]:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(CONFIGS[name] | ONE_LAYER))
        recording = ModelSource(folder).record(torch.bfloat16, None, CONTEXTS[-1], Shard())
    for vector in recording.parts(Vector):
        vector.read = partial(torch.ones, vector.size)
    (select,) = (op for op in recording.ops if isinstance(op, ops.Select))
    (attention,) = (op for op in recording.ops if isinstance(op, ops.SparseAttention))
    return [op for op in recording.ops if isinstance(op, ops.WriteCache)], select, attention


def step_at(backend: Backend) -> Callable[[int], None]:
    """Fills the KV cache, and returns a function that decodes the last token of a context."""
    blocks, generator = count(), torch.Generator().manual_seed(0)
    tables = [array("i", islice(blocks, pages_for(CONTEXTS[-1]))) for _ in range(backend.layout.tables)]

    def run(start: int, end: int) -> None:
        backend.forward([Span(start, [0] * (end - start), [table[: pages_for(end)] for table in tables], 1)])
        backend.flush()

    for start in range(0, CONTEXTS[-1], CHUNK):
        for buffer in backend.buffers.values():
            if buffer.is_floating_point():
                buffer[:, -2048:].normal_(generator=generator)  # the keys and values come last
        run(start, start + CHUNK)
    return lambda context: run(context - 1, context)


def measure(name: str) -> None:
    writes, select, attention = layer_ops(name)
    numerics = Numerics(torch.device("cpu"), torch.bfloat16, cpu_variant=start_variant(None), threads=usable_cores())
    with ExitStack() as stack:
        steps = []
        for own in ([], [select], [select, attention], [replace(attention, chosen=None)]):
            spec = NativeSpec(Recording(None, [*writes, *own]), numerics)
            limits = Limits(CHUNK, 1, CONTEXTS[-1], spec.layout.tables * pages_for(CONTEXTS[-1]))
            steps.append(step_at(stack.enter_context(closing(spec.load(LoadOptions(limits))))))
        for context in CONTEXTS:
            rounds = [[1000 * seconds(partial(step, context)) for step in steps] for _ in range(ROUNDS)]
            writing, indexing, sparse, dense = map(statistics.median, zip(*rounds))
            print(
                f"{name} at {context:,} tokens: attention {sparse - indexing:.2f} ms, indexer {indexing - writing:.2f} "
                f"ms, and attention to every token {dense - writing:.2f} ms",
                flush=True,
            )


if __name__ == "__main__":
    for model in ("qwen4-moe", "deepseek-v3.2"):
        measure(model)
