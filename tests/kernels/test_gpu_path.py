"""What can be known of the GPU path without a GPU. The kernels themselves run in the other tests."""

import itertools
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch

from headrace.kernels.triton import backend as triton_backend
from tests.kernels.compile_triton import SETUPS, SHARED_BYTES
from tests.kernels.harness import open_backend, run, sequences

# The largest model on every architecture, and each other model on one. The script does them all.
LARGEST = "llama-3.1-70b"
JOBS = [
    *((LARGEST, arch) for arch in SHARED_BYTES),
    *zip((name for name in SETUPS if name != LARGEST), itertools.cycle([90, 86, 80, 89])),
]


@pytest.mark.parametrize(("model", "arch"), JOBS)
def test_kernels_compile_for_tensor_cores_without_spills(model, arch):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_triton", model, str(arch)]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("fails", [False, True])
def test_a_step_replays_its_buckets_graph_or_runs_without_if_capture_fails(monkeypatch, caplog, fails):
    replayed, captured = [], itertools.count()

    def capture(run, pool):
        if (bucket := next(captured)) == 3 and fails:
            raise RuntimeError("operation not permitted when stream is capturing")
        return lambda: (replayed.append(triton_backend.buckets(400)[bucket]), run())

    requests = sequences([17])
    with closing(open_backend("triton")) as backend:
        expected = run(backend, requests, [(17,)])
        monkeypatch.setattr(triton_backend, "capture", capture)
        backend.capture_graphs(None)
        assert torch.equal(run(backend, requests, [(17,)])[0, 16], expected[0, 16])
    assert (replayed, "without CUDA graphs" in caplog.text) == ([] if fails else [24], fails)
