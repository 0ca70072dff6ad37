"""Tests the Triton path, then times it on random checkpoints with real dimensions. It needs no network."""

import argparse
import importlib.util
import os
import sys
import tempfile
from contextlib import closing

import torch

from benchmarks.supervisor import Part, Supervisor
from tests.real_configs import CONFIGS

MODELS = ("llama-3.1-8b", "llama-3.1-8b-awq", "qwen3-0.6b", "gpt-oss-20b-4-layers", "qwen3.5-0.8b")
TESTS = ["tests/kernels", "tests/engine/test_invariance.py", "tests/engine/test_cache_size.py"]
TESTS += ["tests/engine/test_sleep.py", "tests/models/test_quantization.py", "tests/models/test_hybrids.py"]
# The shares of the whole time by which each part must have ended.
PREPARED, TESTED, VLLM_TIMED = 0.3, 0.5, 0.7


def run(supervisor: Supervisor, results: str, arguments: argparse.Namespace) -> None:
    def start(title: str, part: str, *models: str) -> Part:
        rehearse = ["--rehearse"] if arguments.rehearse else []
        return supervisor.start(title, sys.executable, "-m", "benchmarks.gpu_parts", *rehearse, results, part, *models)

    # Nothing is timed until the tests have ended, but the rest gets ready meanwhile.
    tests, models = None, arguments.models
    if not arguments.no_tests:
        chosen = "triton and test_sixteen_bits and plain" if arguments.rehearse else "triton"
        options = ["-q", "-n", min(8, len(os.sched_getaffinity(0))), "-k", chosen, "-m", "not hub and not standin"]
        tests = supervisor.start("Testing", sys.executable, "-m", "pytest", *options, *TESTS)
    at_once = len(models) if torch.cuda.get_device_properties(0).total_memory > 70e9 else 1
    for first in range(0, len(models), at_once):
        # A model that is not prepared in time compiles its kernels when its turn comes to be timed.
        if supervisor.share_used < PREPARED:
            for part in [start(f"Preparing {name}", "prepare", name) for name in models[first : first + at_once]]:
                supervisor.finish(part, TESTED)
    vllm = start("Timing vLLM", "vllm", *models) if importlib.util.find_spec("vllm") else None
    for part, deadline in ((tests, TESTED), (vllm, VLLM_TIMED)):
        if part:
            supervisor.finish(part, deadline)
    for index, name in enumerate(models):
        left = 1 - supervisor.share_used
        # It may take twice its share of what is left.
        deadline = 1 - left + left * min(1, 2 / (len(models) - index + 1))
        supervisor.finish(start(f"Timing {name}", "headrace", name), deadline)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(CONFIGS), default=MODELS)
    parser.add_argument("--minutes", type=float, default=7.5, help="after which whatever still runs is stopped")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--rehearse", action="store_true", help="with tiny models, for the stand-in driver")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU.")
    with tempfile.TemporaryDirectory() as results, closing(Supervisor(60 * arguments.minutes)) as supervisor:
        run(supervisor, results, arguments)
    sys.exit("; ".join(supervisor.failures) or None)


if __name__ == "__main__":
    main()
