"""Weights in host memory. Through the interpreter the two memories are one, but the places and copies are real."""

import contextlib
from unittest import mock

import pytest
import torch

from headrace.kernels.driver import DriverError
from headrace.kernels.encoding import Encoding
from headrace.kernels.placement import place
from tests.kernels.harness import Case, open_backend, run, sequences

offload = pytest.importorskip("headrace.kernels.triton.offload")
pytestmark = pytest.mark.usefixtures("dot_as_on_a_gpu")
TOKENS = sequences([150, 9])
SCHEDULE = [[140, 5], [147, 8], [148, 9]]  # a step that copies ahead, and two that need not
CASES = {"dense": Case(), "packed experts": Case(experts=6, encoding=Encoding(4, 32))}


def offloaded(case, experts_away=None):
    """With all that can move on the host, or only some of the experts."""

    def fewer_experts(spec, excess):
        placement = place(spec.recording, spec.matrix_bytes, excess)
        placement.offloaded = {
            first: experts_away if count > 1 else count for first, count in placement.offloaded.items()
        }
        return placement

    method = "headrace.kernels.triton.backend.TritonSpec.placement"
    with mock.patch(method, fewer_experts) if experts_away else contextlib.nullcontext():
        return open_backend("triton", case, excess=10**9)


def same(found, expected):
    return found.keys() == expected.keys() and all(torch.equal(found[place], expected[place]) for place in expected)


@pytest.mark.parametrize("pinned", [True, False])
@pytest.mark.parametrize(("name", "away"), [("dense", None), ("packed experts", 3), ("packed experts", None)])
def test_triton_gives_the_same_bits_with_weights_on_the_host(name, away, pinned, monkeypatch, caplog):
    expected = run(open_backend("triton", CASES[name]), TOKENS, SCHEDULE)
    if not pinned:
        monkeypatch.setattr(offload, "pinned", mock.Mock(side_effect=DriverError("cuMemHostRegister returned 801")))
    backend = offloaded(CASES[name], away)
    assert len(backend.offload.splits) >= 3
    assert ("could not be pinned" in caplog.text) != pinned
    assert same(run(backend, TOKENS, SCHEDULE), expected)


def test_triton_brings_the_most_used_experts_onto_the_device(monkeypatch):
    case, tokens, schedule = CASES["packed experts"], [[7] * 5], [[end] for end in range(1, 6)]
    expected = run(open_backend("triton", case), tokens, schedule)
    backend = offloaded(case, 3)
    (stack, uses), *_ = backend.offload.uses.items()
    split = backend.offload.splits[stack]
    assert same(run(backend, tokens, schedule), expected)
    assert uses.sum() == 2 * 5
    busiest = int(uses.argmax())
    if busiest in split.order[: len(split.near)]:
        away = split.order[-1]
        for each in backend.offload._mixtures[0]:
            each.exchange(busiest, away)
    monkeypatch.setattr(offload, "REBALANCING_STEPS", 6)
    uses[busiest] += 100
    assert same(run(backend, tokens, schedule), expected)
    assert busiest in split.order[: len(split.near)]
