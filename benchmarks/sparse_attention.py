"""How one layer's attention in a decode step grows with the context, at real dimensions with a random KV cache.

Each figure is the time of a step that writes the KV cache and runs one op, less that of a step that only writes. Other
memory is read before each step, as a model's weights would be.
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

import numpy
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

CONTEXTS, CHUNK, ROUNDS = (2048, 8192, 32768, 131072), 2048, 9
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
    """Fills the KV cache with copies of one chunk, and returns a function that decodes the last token of a context."""
    blocks, generator, pages = count(), torch.Generator().manual_seed(0), pages_for(CONTEXTS[-1])
    tables = [array("i", islice(blocks, pages)) for _ in range(backend.layout.tables)]

    def run(start: int, end: int) -> None:
        backend.forward([Span(start, [0] * (end - start), [table[: pages_for(end)] for table in tables], 1)])
        backend.flush()

    for buffer in backend.buffers.values():
        if buffer.is_floating_point():
            buffer[:, -2048:].normal_(generator=generator)  # the keys and values come last
            buffer[0].normal_(generator=generator)
    run(0, CHUNK)
    chunks = backend.cache.view(len(tables), -1, pages_for(CHUNK), backend.layout.block_bytes)
    chunks[:, 1:] = chunks[:, :1]
    return lambda context: run(context - 1, context)


def measure(name: str) -> None:
    writes, select, attention = layer_ops(name)
    numerics = Numerics(torch.device("cpu"), torch.bfloat16, cpu_variant=start_variant(None), threads=usable_cores())
    other_memory = numpy.ones(2**25)

    def milliseconds(step: Callable[[int], None], context: int) -> float:
        other_memory.sum()
        return 1000 * seconds(partial(step, context))

    with ExitStack() as stack:
        backends = []
        for own in ([], [select], [attention], [replace(attention, chosen=None)]):
            spec = NativeSpec(Recording(None, [*writes, *own]), numerics)
            limits = Limits(CHUNK, 1, CONTEXTS[-1], spec.layout.tables * pages_for(CONTEXTS[-1]))
            backends.append(stack.enter_context(closing(spec.load(LoadOptions(limits)))))
        steps = list(map(step_at, backends))
        for context in CONTEXTS:
            steps[1](context)
            backends[2].buffers[select.chosen][0] = backends[1].buffers[select.chosen][0]
            rounds = [[milliseconds(step, context) for step in steps] for _ in range(ROUNDS)]
            writing, *others = map(statistics.median, zip(*rounds))
            indexing, sparse, dense = (each - writing for each in others)
            print(
                f"{name} at {context:,}: attention {sparse:.1f} ms, indexer {indexing:.1f}, dense {dense:.1f}",
                flush=True,
            )


if __name__ == "__main__":
    for model in ("qwen4-moe", "deepseek-v3.2"):
        measure(model)
