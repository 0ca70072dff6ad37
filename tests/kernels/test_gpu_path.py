"""What can be known of the GPU path without a GPU. The kernels themselves run in the other tests."""

import itertools
import json
import os
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from headrace.kernels.triton import backend as triton_backend
from headrace.kernels.triton import graphs, launches, tuning
from headrace.kernels.triton.attention_work import split_end
from headrace.kernels.triton.tiles import Target
from tests.kernels.compile_triton import SETUPS, SHARED_KIB
from tests.kernels.harness import LIMITS, Case, open_backend, place, run, sequences, step

# The smallest and largest step of each model, on one target. The script does every step on them all.
JOBS = list(zip(SETUPS, itertools.cycle(SHARED_KIB)))
on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for a GPU")


@pytest.mark.parametrize(("model", "arch"), JOBS)
def test_kernels_compile_for_tensor_cores_without_spills(model, arch):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_triton", model, arch, "quick"]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@without_a_gpu
@pytest.mark.parametrize("fails", [False, True])
def test_a_step_replays_its_buckets_graph_or_runs_without_if_capture_fails(monkeypatch, caplog, fails):
    replayed, captured = [], itertools.count()

    def capture(run):
        if (bucket := next(captured)) == 3 and fails:
            raise RuntimeError("operation not permitted when stream is capturing")
        return lambda: (replayed.append(triton_backend.buckets(400)[bucket]), run())

    requests = sequences([17])
    with closing(open_backend("triton")) as backend:
        expected = run(backend, requests, [(17,)])
        monkeypatch.setattr(triton_backend, "Graph", capture)
        backend.capture_graphs()
        assert backend.has_graphs != fails
        assert torch.equal(run(backend, requests, [(17,)])[0, 16], expected[0, 16])
    assert (replayed, "without CUDA graphs" in caplog.text) == ([] if fails else [24], fails)


def test_a_capture_always_ends_and_its_graph_is_given_back(monkeypatch):
    calls = []

    def driver(name, *arguments):
        calls.append(name)
        if name == "StreamEndCapture":
            arguments[1]._obj.value = 7

    monkeypatch.setattr(graphs.driver, "call", driver)
    monkeypatch.setattr(graphs, "current_stream", lambda: None)
    with pytest.raises(ZeroDivisionError):
        graphs.Graph(lambda: 1 / 0)
    assert calls == ["StreamBeginCapture", "StreamEndCapture", "GraphDestroy"]
    graphs.Graph(calls.clear)()
    assert calls == ["StreamEndCapture", "GraphInstantiateWithFlags", "GraphDestroy", "GraphLaunch", "GraphExecDestroy"]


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
        open_backend("triton").close()  # which asserts that it has graphs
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


def test_triton_keeps_its_bits_where_splits_have_grown(dot_as_on_a_gpu):
    """The kernel and the list of work each have the rule. Only the last tokens are computed, over random keys."""
    limits = replace(LIMITS, context=9000, blocks=600)
    with closing(open_backend("triton", Case(heads=2, kv_heads=1), limits=limits)) as backend:
        for slab in backend.slabs.parts:
            tuning.fill_at_random(slab.view(torch.float32))
        (request,) = place(backend, sequences([8800]))
        together = step(backend, [request.span(8690, 8710, rows=12)])
        alone = torch.cat([step(backend, [request.span(end - 1, end)]) for end in (8704, 8705, 8710)])
    assert torch.equal(together[[5, 6, 11]], alone)


@without_a_gpu
@pytest.mark.parametrize("differ", [False, True])
def test_tall_tiles_are_used_only_if_they_give_the_bits_of_short_ones(monkeypatch, differ, dot_as_on_a_gpu):
    proposed = launches.attention_tiles

    def other_keys(*shape):
        tiles = proposed(*shape)
        return tiles._replace(tall=tiles.tall | {"TILE_N": 32})

    monkeypatch.setattr(launches, "attention_tiles", other_keys if differ else proposed)
    with closing(open_backend("triton")) as backend:
        backend.check_tall_tiles()
        (tiles,) = backend.launcher.attention_tiles.values()
    assert (tiles.tall == tiles.short) == differ


def test_the_quickest_tile_with_the_right_bits_is_chosen_and_remembered(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    tiles, result, timed = [{"ms": 1, "sum": 2}, {"ms": 2, "sum": 1}, {"ms": 3, "sum": 1}], torch.zeros(1), []

    def product(tile):
        return lambda: (result.fill_(tile["sum"]), tile["ms"])[1], result

    monkeypatch.setattr(tuning, "milliseconds", lambda run: timed.append(run) or run())
    for card, timings in (("one", 2), ("one", 2), ("another", 4)):
        assert tuning.Tuner(Target(card)).choose("shape", tiles, product) == tiles[1]
        assert len(timed) == timings


@without_a_gpu
def test_an_unmeasured_card_tries_its_tiles_on_real_launches(monkeypatch, tmp_path, dot_as_on_a_gpu):
    requests = sequences([40])
    with closing(open_backend("triton")) as backend:
        expected = run(backend, requests, [(40,)])
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Target, "of", lambda device: Target("a new card"))
    monkeypatch.setattr(tuning, "milliseconds", lambda run: run.args[0][0].constants["TILE_M"])
    with closing(open_backend("triton")) as backend:
        assert torch.equal(run(backend, requests, [(40,)])[0, 39], expected[0, 39])
    assert {tile["TILE_M"] for tile in json.loads((tmp_path / "headrace-tiles.json").read_text()).values()} == {32}
