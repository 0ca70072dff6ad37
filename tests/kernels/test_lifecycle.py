"""A back end gives its memory back when it closes or fails to load, whatever still refers to it."""

import gc
import weakref

import pytest
import torch

from headrace.kernels import backend as backend_module
from headrace.kernels import ops, rowmajor, slabs
from headrace.kernels.backend import LoadOptions, Numerics
from headrace.kernels.native import backend as native
from headrace.kernels.reference.backend import ReferenceSpec
from headrace.kernels.step import Limits
from headrace.kernels.weights import Matrix
from tests.kernels import harness
from tests.kernels.harness import LIMITS, Case, open_backend, record, run, sequences

SPECS = {"portable": native.NativeSpec, "reference": ReferenceSpec}


@pytest.fixture
def alive(monkeypatch):
    """Gives a function that lists, for each tensor that a back end has allocated, whether its memory is still held."""
    storages, zeros = [], slabs.zeros

    def watched(*arguments):
        tensor = zeros(*arguments)
        storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def alive():
        gc.collect()
        return [storage() is not None for storage in storages]

    for module in (backend_module, rowmajor, slabs, native):
        monkeypatch.setattr(module, "zeros", watched)
    return alive


@pytest.mark.parametrize("kernels", [*SPECS, "triton"])
def test_a_closed_back_end_holds_no_memory_though_it_is_still_referred_to(kernels, alive):
    backend = open_backend(kernels, Case(experts=4))
    assert alive() and all(alive())
    backend.close()
    assert not any(alive())
    backend.close()


@pytest.mark.parametrize("kernels", SPECS)
def test_a_failed_load_holds_no_memory_while_its_error_is_kept_and_the_spec_loads_again(kernels, alive):
    spec = SPECS[kernels](record(Case(), LIMITS.context), Numerics(torch.device("cpu"), torch.float32))
    seen = []

    def cancel(size):
        seen.append(any(alive()))
        if len(seen) == 2:
            raise MemoryError

    with pytest.raises(MemoryError) as failure:
        spec.load(LoadOptions(LIMITS, progress=cancel))
    assert all(seen) and failure.value.__traceback__ and not any(alive())
    spec.load(LoadOptions(LIMITS)).close()


@pytest.mark.parametrize("kernels", ["portable", "triton"])
def test_the_experts_scratch_fits_a_later_layer_that_is_larger(kernels, monkeypatch):
    def record_two_mixtures(case, context):
        recording = record(case, context)
        at, small = next((at, op) for at, op in enumerate(recording.ops) if isinstance(op, ops.Experts))
        dense = [op.weight for op in record(Case(), context).ops if isinstance(op, ops.Linear)]
        up, down = ([Matrix(**vars(matrix)) for _ in small.up] for matrix in dense[-3:-1])
        for matrix in up:
            matrix.bias = None
        recording.ops.insert(at + 1, ops.Experts(small.out, small.x, small.chosen, small.shares, up, down, "silu"))
        assert up[0].outputs > small.up[0].outputs
        return recording

    monkeypatch.setattr(harness, "record", record_two_mixtures)
    limits = Limits(tokens=16, logit_rows=1, context=16, blocks=4)
    found, expected = (
        run(open_backend(each, Case(experts=2), limits=limits), sequences([16]), [[16]])[0, 15]
        for each in (kernels, "reference")
    )
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
