"""Times the Triton path on random checkpoints with real dimensions. It needs no network."""

import argparse
import importlib.util
import sys
import time
from array import array
from pathlib import Path

import torch

from benchmarks import contenders, random_model
from benchmarks.peers import WORK
from headrace import Engine, InsufficientMemory, plan
from headrace.kernels import ops
from headrace.kernels.step import Span
from headrace.kernels.storage import BLOCK_TOKENS
from headrace.kernels.triton.backend import buckets
from headrace.sdk.bench.roofline import measure_machine
from headrace.sdk.bench.workloads import mix
from tests.checkpoints import TRITON
from tests.real_configs import CONFIGS
from tests.support import step_loop


def decode_attention(model: Path, context: int = 2048, repeats: int = 20) -> float:
    """The share of the measured memory bandwidth at which attention reads the cache."""
    with Engine(model, **TRITON) as engine:
        backend, blocks = step_loop(engine).runner.backend, context // BLOCK_TOKENS
        count = min(64, engine.plan.max_running, engine.plan.kv_cache_tokens // context)
        tables = [array("i", range(index * blocks, (index + 1) * blocks)) for index in range(count)]
        backend.forward([Span(context - 1, [0], [table], 1) for table in tables])
        attention = [op for op in backend.recording.ops if isinstance(op, ops.Attention)]
        calls = backend.launcher.calls(attention, min(size for size in buckets(backend.limits.tokens) if size >= count))
        backend.reset()  # waits for the device
        started = time.perf_counter()
        for call in calls * repeats:
            call()
        backend.reset()
        rate = repeats * count * blocks * backend.layout.block_bytes / (time.perf_counter() - started)
        del calls, call
        return rate / measure_machine(backend).bytes_per_second


def compare(name: str, model: Path) -> None:
    vocabulary = CONFIGS[name]["vocab_size"]
    engines = {
        "headrace": contenders.headrace(model, **TRITON),
        "deterministic=False": contenders.headrace(model, **TRITON, deterministic=False),
        "transformers": contenders.driven(sys.executable, "transformers", model=model, dtype="auto", device="cuda"),
    }
    if importlib.util.find_spec("vllm"):
        engines["vLLM"] = contenders.driven(sys.executable, "vllm", model=model)
    work, seconds = mix("gpu", vocabulary), {}
    for engine, opened in engines.items():
        with opened as timer:
            timer("chat", contenders.warm_up(vocabulary))
            if engine == "headrace":
                alone = timer("stream", mix("stream", vocabulary, seed=1))
                print(f"  One stream: {256 / alone.seconds:,.0f} tokens/s, {alone.share:.0%} of the bound")
            seconds[engine] = timer("gpu", work).seconds
        rate, lead = sum(turns[0].output for turns in work) / seconds[engine], seconds[engine] / seconds["headrace"]
        print(f"  GPU mix, {engine}: {rate:,.0f} tokens/s. headrace is {lead:.2f} times as fast.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(CONFIGS), default=["qwen3-0.6b", "llama-3.1-8b"])
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU.")
    for name in arguments.models:
        print(f"{name} on {torch.cuda.get_device_name()}")
        model = random_model.make(name, WORK / f"{name}-gpu")
        try:
            plan(model, **TRITON)
        except InsufficientMemory as error:
            print(f"  Skipped: {error}")
            continue
        print(f"  Decode attention: {decode_attention(model):.0%} of the memory bandwidth")
        compare(name, model)


if __name__ == "__main__":
    main()
