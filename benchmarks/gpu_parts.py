"""The parts of the GPU benchmark. Each runs in a process of its own, and leaves its figures in a folder."""

import argparse
import asyncio
import json
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from benchmarks import contenders, gpu_kernels, random_model
from benchmarks.peers import WORK
from headrace import AsyncEngine, InsufficientMemory, plan
from headrace.sdk.bench import roofline
from headrace.sdk.bench.workloads import Conversation, Turn, mix
from tests.checkpoints import TRITON
from tests.real_configs import CONFIGS

DENSE, AWQ, SMALL = "llama-3.1-8b", "llama-3.1-8b-awq", "qwen3-0.6b"
BESIDE_VLLM = (DENSE, AWQ, SMALL)
AIMS = {"GPU mix": 1.1, "prefill of 2,048": 0.9, "prefill of 32,000": 0.75}  # times vLLM's speed
Rates = dict[str, float]


def rate(work: list[Conversation], seconds: float) -> float:
    return sum(turn.output if turn.output > 1 else len(turn.tokens) for (turn,) in work) / seconds


class Parts:
    def __init__(self, results: Path) -> None:
        self._results = results
        self.checkpoints = WORK
        self.changes: dict[str, int] = {}  # to a model's dimensions
        self.options: dict[str, Any] = {**TRITON, "max_context": 32_768, "kv_cache_tokens": 100_000, "offload": "off"}
        self.attention_context = 2048

    def _folder(self, name: str) -> Path:
        """Its checkpoint is written the first time."""
        return random_model.make(name, self.checkpoints / f"{name}-gpu", **self.changes)

    def _vocabulary(self, name: str) -> int:
        return int((CONFIGS[name] | self.changes)["vocab_size"])

    def _save(self, subject: str, name: str, figures: dict[str, Any]) -> None:
        (self._results / f"{subject} {name}").write_text(json.dumps(figures))

    def _saved(self, subject: str, name: str) -> dict[str, Any]:
        file = self._results / f"{subject} {name}"
        return json.loads(file.read_text()) if file.exists() else {}

    def workloads(self, name: str) -> dict[str, list[Conversation]]:
        vocabulary = self._vocabulary(name)
        long_prompt = [token for (turn,) in mix("prefill", vocabulary, 16, seed=3) for token in turn.tokens][:32_000]
        return {
            "one stream": mix("stream", vocabulary, seed=1),
            "GPU mix": mix("gpu", vocabulary),
            "prefill of 2,048": mix("prefill", vocabulary, 8, seed=2),
            "prefill of 32,000": [[Turn(long_prompt, 1)]],
        }

    def prepare(self, name: str) -> None:
        """Starts an engine once, so that Triton has its kernels compiled."""
        folder = self._folder(name)
        made = plan(folder, **self.options)
        self._save("plan", name, {"weights": made.weights_bytes, "cache": made.kv_cache_bytes})
        engine = AsyncEngine(folder, progress=False, **self.options)
        asyncio.run(engine.start())
        asyncio.run(engine.aclose())

    def vllm(self, *names: str) -> None:
        """Starts as many at once as the card holds, since each takes minutes. It times them once its input closes."""
        timers, room, failed = {}, torch.cuda.mem_get_info()[0], False
        with ExitStack() as running:
            for name in (name for name in BESIDE_VLLM if name in names and self._saved("plan", name)):
                sizes = self._saved("plan", name)
                if (needed := 1.25 * (sizes["weights"] + sizes["cache"])) < room:
                    room -= needed
                    settings = {"context": self.options["max_context"], "cache_bytes": sizes["cache"]}
                    driver = contenders.driven(sys.executable, "vllm", model=self._folder(name), **settings)
                    timers[name] = running.enter_context(driver)
            sys.stdin.read()
            for step in (self._warm_up, self._time_vllm):  # none is timed while another still starts
                for name, timer in list(timers.items()):
                    try:
                        step(name, timer)
                    except (RuntimeError, OSError):
                        traceback.print_exc()
                        del timers[name]
                        failed = True
        sys.exit(failed)

    def _warm_up(self, name: str, timer: contenders.Timer) -> None:
        timer("chat", contenders.warm_up(self._vocabulary(name)))

    def _time_vllm(self, name: str, timer: contenders.Timer) -> None:
        workloads = self.workloads(name).items()
        self._save("vllm", name, {label: rate(work, timer(label, work).seconds) for label, work in workloads})

    def headrace(self, name: str) -> None:
        print(f"{name} on {torch.cuda.get_device_name()}", flush=True)
        rates, vllm, dense = {}, self._saved("vllm", name), self._saved("headrace", DENSE)
        with contenders.started(self._folder(name), **self.options) as (backend, timer):
            print("  self-test:", ", ".join(f"{each.name} {each.status}" for each in backend.findings), flush=True)
            self._warm_up(name, timer)
            for label, work in self.workloads(name).items():
                timing = timer(label, work)
                rates[label] = rate(work, timing.seconds)
                self._save("headrace", name, rates)
                line = f"  {label}: {rates[label]:,.0f} tokens/s"
                if vllm:
                    line += f", {rates[label] / vllm[label]:.2f} times vLLM's {vllm[label]:,.0f}"
                if label in AIMS and name in BESIDE_VLLM:
                    line += f" (aim: {AIMS[label]} times vLLM)"
                elif label == "one stream" and name == DENSE:
                    line += f", {timing.share:.0%} of memory bandwidth (aim: 85%)"
                elif label == "one stream" and name == AWQ and label in dense:
                    line += f", {rates[label] / dense[label]:.2f} times 16 bits (aim: 2)"
                print(line, flush=True)
            if name in (DENSE, SMALL):
                share = gpu_kernels.attention_share(backend, self.attention_context)
                print(f"  decoding attention: {share:.0%} of memory bandwidth", flush=True)
                print(f"  sampling one row: {gpu_kernels.sampling_microseconds(backend):.0f} µs (aim: under 60)")


class Rehearsal(Parts):
    """With models and workloads so small that the stand-in driver can run them. Its figures mean nothing."""

    def __init__(self, results: Path) -> None:
        super().__init__(results)
        self.checkpoints = results
        self.changes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
        self.changes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "num_local_experts": 4}
        self.changes |= {"full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
        self.options |= {"max_context": 256, "kv_cache_tokens": 512, "max_step_tokens": 32, "max_running": 4}
        self.attention_context = 32
        roofline.PROBE_FLOATS, roofline.GPU_MATRIX_SIDE = 1024, 16

    def workloads(self, name: str) -> dict[str, list[Conversation]]:
        return {
            label: [[Turn(turn.tokens[:40], min(turn.output, 3))] for (turn,) in work[:3]]
            for label, work in super().workloads(name).items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("results", type=Path)
    parser.add_argument("part", choices=["prepare", "vllm", "headrace"])
    parser.add_argument("models", nargs="+")
    arguments = parser.parse_args()
    parts = (Rehearsal if arguments.rehearse else Parts)(arguments.results)
    try:
        getattr(parts, arguments.part)(*arguments.models)
    except InsufficientMemory as error:
        print(f"{arguments.models[0]} is skipped: {error}")


if __name__ == "__main__":
    main()
