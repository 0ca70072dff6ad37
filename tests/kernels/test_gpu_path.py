"""Checks the GPU path as far as is possible without a GPU. Other tests check the kernels' results."""

import itertools
import os
import subprocess
import sys
import threading
from collections import namedtuple
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton

from headrace.kernels.encoding import Encoding
from headrace.kernels.memory import map_pages
from headrace.kernels.stacks import Stack
from headrace.kernels.triton import fields, remembered
from headrace.kernels.triton.attention_work import split_end
from headrace.kernels.triton.launch import launch_on, run_all
from headrace.kernels.triton.matmul_launches import Matmul, MatmulLauncher
from headrace.kernels.triton.tiles import Target, plain_matmul_tile
from headrace.kernels.weights import Matrix
from tests.kernels.compile_triton import SETUPS, TARGETS
from tests.kernels.harness import LIMITS, Case, open_backend, place, sequences, step
from tests.support import with_triton

# These compile each model's smallest and largest bucket for one target. Run alone, the script covers them all.
JOBS = [(model, arch, "newest") for model, arch in zip(SETUPS, itertools.cycle(TARGETS))]
JOBS += [("llama-3.1-8b", arch, "oldest") for arch in TARGETS]
on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for a GPU")


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("model", "arch", "version"), JOBS)
def test_kernels_compile_as_intended(model, arch, version):
    command = [sys.executable, "-m", "tests.kernels.compile_triton", model, arch, "quick"]
    environment = with_triton(version, os.environ)
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


_LAYOUT = None


def test_a_kernel_is_cached_with_the_layouts_that_it_reads(monkeypatch):
    def kernel(words):
        return words + _LAYOUT.first

    def cache_key(names):
        monkeypatch.setitem(globals(), "_LAYOUT", fields.offsets_of(namedtuple("Item", names)))
        return triton.runtime.JITFunction(kernel).cache_key

    assert cache_key("first second") == cache_key("first second") != cache_key("second first")


def test_launches_share_a_specialization_only_if_they_share_compiled_code():
    @triton.runtime.JITFunction
    def kernel(x, start, scale, TILE: triton.language.constexpr):
        pass

    def specialization(**arguments):
        return launch_on(Target(), kernel, (1,), **arguments).specialization

    x = torch.zeros(8)
    base = {"x": x, "start": 32, "scale": 0.5, "TILE": 32, "num_warps": 4}
    assert specialization(**base) == specialization(num_warps=4, TILE=32, scale=2.0, start=64, x=x[4:])
    changes = [{"x": x[1:]}, {"x": x.half()}, {"x": None}, {"start": 1}, {"start": 33}, {"TILE": 64}, {"num_warps": 8}]
    assert len({specialization(**base | change) for change in [{}, *changes]}) == 1 + len(changes)


def test_findings_are_remembered_for_one_card_driver_and_version(monkeypatch, tmp_path):
    def read(card="one"):
        return remembered.Remembered("self-test", Target(card), torch.device("cpu"))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    read().add("graphs", "wrong")
    assert read().entries == {"graphs": "wrong"} and not read("another").entries
    for owner, name, value in (
        (remembered.driver, "version", lambda device: "newer"),
        (remembered, "_source_digest", lambda: "upgraded"),
        (triton, "__version__", "9.9"),
    ):
        with monkeypatch.context() as changed:
            changed.setattr(owner, name, value)
            assert not read().entries
    read().file.write_text('{"graphs": "wro')
    assert not read().entries


@without_a_gpu
@pytest.mark.parametrize("bits", [8, 4])
def test_triton_reads_weights_past_two_billion_entries(bits):
    """The test touches only the memory pages of the first outputs. Each weight is 1, or 2 in the last slab."""
    rows, columns = 2**23 if bits == 8 else 2**25, 384
    stack = Stack([Matrix(rows, columns, None, Encoding(bits, 128))], torch.float32, torch.device("cpu"))
    stack.memory = torch.frombuffer(map_pages(stack.layout.bytes, huge=False), dtype=torch.uint8)[None]
    views = stack.views(stack.memory[0])
    assert views["values"][:-1].numel() >= 2**31
    one = 1 if bits == 8 else 0x1111
    views["values"][:, :16], views["values"][-1, :16], views["scales"][:, :16] = one, 2 * one, 1
    out = torch.frombuffer(map_pages(4 * rows, huge=False), dtype=torch.float32)
    matmul = Matmul(out, torch.ones(1, columns), stack, torch.ones(1, dtype=torch.int32), rows=1)
    tile = plain_matmul_tile(Target(), stack, 4) | {"TILE_N": 16}
    (launch,) = MatmulLauncher(Target(), out).with_tile(matmul, tile)
    run_all([replace(launch, grid=(1, 1, 1))])
    assert out[:16].tolist() == [columns + 128] * 16


@on_a_gpu
def test_triton_captures_while_another_thread_draws_random_numbers():
    stop, errors = threading.Event(), []

    def draw():
        try:
            while not stop.is_set():
                torch.randn(8, device="cuda").sum().item()
        except RuntimeError as error:
            errors.append(error)

    host = threading.Thread(target=draw)
    host.start()
    try:
        open_backend("triton").close()  # which asserts that no feature was turned off
    finally:
        stop.set()
        host.join()
    assert not errors


def test_splits_grow_with_the_position():
    ends = [0]
    while ends[-1] < 2**17:
        ends.append(split_end(ends[-1]))
        assert split_end(ends[-1] - 1) == ends[-1]
    assert ends[:3] == [0, 256, 512] and ends[-1] - ends[-2] == 4096 and len(ends) < 100


def test_triton_is_batch_invariant_where_splits_have_grown(dot_as_on_a_gpu):
    """The kernel and the work list each compute the splits. Only the last tokens run, over random keys."""
    limits = replace(LIMITS, context=9000, blocks=600)
    with closing(open_backend("triton", Case(heads=2, kv_heads=1), limits=limits)) as backend:
        for slab in backend.slabs.parts:
            slab.view(torch.float32).normal_()
        (request,) = place(backend, sequences([8800]))
        together = step(backend, [request.span(8690, 8710, rows=12)])
        alone = torch.cat([step(backend, [request.span(end - 1, end)]) for end in (8704, 8705, 8710)])
    assert torch.equal(together[[5, 6, 11]], alone)
