"""Tests the Triton path, then times it on random checkpoints with real dimensions. It needs no network."""

import argparse
import asyncio
import importlib.util
import multiprocessing
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from benchmarks import contenders, gpu_kernels, random_model
from benchmarks.peers import WORK
from headrace import AsyncEngine, InsufficientMemory, MemoryPlan, plan
from headrace.sdk.bench.workloads import Conversation, Turn, mix
from tests.checkpoints import TRITON
from tests.real_configs import CONFIGS

DENSE, AWQ, SMALL = "llama-3.1-8b", "llama-3.1-8b-awq", "qwen3-0.6b"
BESIDE_VLLM = (DENSE, AWQ, SMALL)
MODELS = (*BESIDE_VLLM, "gpt-oss-20b-4-layers", "qwen3.5-0.8b")
AIMS = {"GPU mix": 1.1, "prefill of 2,048": 0.9, "prefill of 32,000": 0.75}  # times vLLM's speed
OPTIONS: dict[str, Any] = {**TRITON, "max_context": 32_768, "kv_cache_tokens": 100_000, "offload": "off"}
TESTS = ["tests/kernels", "tests/engine/test_invariance.py", "tests/engine/test_elastic.py"]
TESTS += ["tests/engine/test_sleep.py", "tests/models/test_quantization.py", "tests/models/test_hybrids.py"]
Rates = dict[str, float]


def folder(name: str) -> Path:
    return WORK / f"{name}-gpu"


def workloads(name: str) -> dict[str, list[Conversation]]:
    vocabulary = CONFIGS[name]["vocab_size"]
    long_prompt = [token for (turn,) in mix("prefill", vocabulary, 16, seed=3) for token in turn.tokens][:32_000]
    return {
        "one stream": mix("stream", vocabulary, seed=1),
        "GPU mix": mix("gpu", vocabulary),
        "prefill of 2,048": mix("prefill", vocabulary, 8, seed=2),
        "prefill of 32,000": [[Turn(long_prompt, 1)]],
    }


def rate(work: list[Conversation], seconds: float) -> float:
    return sum(turn.output if turn.output > 1 else len(turn.tokens) for (turn,) in work) / seconds


def prepare(name: str) -> MemoryPlan | None:
    """Writes the checkpoint, and starts an engine once so that Triton has its kernels compiled."""
    random_model.make(name, folder(name))
    try:
        made = plan(folder(name), **OPTIONS)
        engine = AsyncEngine(folder(name), progress=False, **OPTIONS)
        asyncio.run(engine.start())
        asyncio.run(engine.aclose())
    except InsufficientMemory as error:
        print(f"{name} is skipped: {error}")
        return None
    return made


def start_vllm(plans: dict[str, MemoryPlan], running: ExitStack) -> dict[str, contenders.Timer]:
    """All at once, since each takes minutes to start, and as many as the card holds. Their caches equal ours."""
    timers, room = {}, torch.cuda.mem_get_info()[0]
    for name in (name for name in BESIDE_VLLM if name in plans and importlib.util.find_spec("vllm")):
        room -= plans[name].weights_bytes + plans[name].kv_cache_bytes + 4 * 2**30
        if room > 0:
            sizes = {"context": OPTIONS["max_context"], "cache_bytes": plans[name].kv_cache_bytes}
            timers[name] = running.enter_context(contenders.driven(sys.executable, "vllm", model=folder(name), **sizes))
    return timers


def time_vllm(timers: dict[str, contenders.Timer]) -> dict[str, Rates]:
    for name, timer in timers.items():
        timer("chat", contenders.warm_up(CONFIGS[name]["vocab_size"]))
    return {
        name: {label: rate(work, timer(label, work).seconds) for label, work in workloads(name).items()}
        for name, timer in timers.items()
    }


def time_headrace(name: str, vllm: Rates, earlier: dict[str, Rates]) -> Rates:
    rates = {}
    with contenders.started(folder(name), **OPTIONS) as (backend, timer):
        timer("chat", contenders.warm_up(CONFIGS[name]["vocab_size"]))
        for label, work in workloads(name).items():
            timing = timer(label, work)
            rates[label] = rate(work, timing.seconds)
            line = f"  {label}: {rates[label]:,.0f} tokens/s"
            if vllm:
                line += f", {rates[label] / vllm[label]:.2f} times vLLM's {vllm[label]:,.0f}"
            if label in AIMS and name in BESIDE_VLLM:
                line += f" (aim: {AIMS[label]} times vLLM)"
            elif label == "one stream" and name == DENSE:
                line += f", {timing.share:.0%} of memory bandwidth (aim: 85%)"
            elif label == "one stream" and name == AWQ and DENSE in earlier:
                line += f", {rates[label] / earlier[DENSE][label]:.2f} times 16 bits (aim: 2)"
            print(line, flush=True)
        if name in (DENSE, SMALL):
            print(f"  decoding attention: {gpu_kernels.attention_share(backend):.0%} of memory bandwidth")
            print(f"  sampling one row: {gpu_kernels.sampling_microseconds(backend):.0f} µs (aim: under 60)")
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(CONFIGS), default=MODELS)
    parser.add_argument("--minutes", type=float, default=7.5, help="after which no further model is begun")
    parser.add_argument("--no-tests", action="store_true")
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU.")
    command = [sys.executable, "-m", "pytest", "-q", "-n", "8", "-k", "triton", "-m", "not hub", *TESTS]
    with ExitStack() as running:
        # Nothing is timed until the tests have passed, but the rest gets ready meanwhile.
        tests = None if arguments.no_tests else running.enter_context(subprocess.Popen(command))
        at_once = len(MODELS) if torch.cuda.mem_get_info()[0] > 60e9 else 1
        with multiprocessing.get_context("spawn").Pool(at_once) as pool:
            plans = {name: made for name, made in zip(arguments.models, pool.map(prepare, arguments.models)) if made}
        timers = start_vllm(plans, running)
        if tests and tests.wait():
            sys.exit("The tests failed, so nothing was timed.")
        vllm = time_vllm(timers)
    rates: dict[str, Rates] = {}
    for name in plans:
        print(f"{name} on {torch.cuda.get_device_name()}")
        if time.monotonic() > deadline:
            print("  No time is left. Name it in --models, or raise --minutes.")
        else:
            rates[name] = time_headrace(name, vllm.get(name, {}), rates)


if __name__ == "__main__":
    main()
