"""Every variant of the native kernels gives the same bits. AMX runs on any host, with its instructions emulated."""

import os
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import torch

from headrace import Engine
from headrace.kernels.native import library
from tests.kernels.harness import open_backend, run
from tests.kernels.test_forward import CASES, MIXED, REQUESTS

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "src/kernels/native/csrc"


def logits(variant, name, dtype):
    with closing(open_backend(variant, CASES[name], dtype)) as backend:
        return torch.stack(list(run(backend, REQUESTS, MIXED, rows=3).values())).view(torch.int32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", CASES)
def test_the_variants_agree_to_the_bit(name, dtype):
    first, *others = [library.start_variant(each) for each in library.usable_variants()]
    if not others:
        pytest.skip("this CPU runs only one variant")
    expected = logits(first, name, dtype)
    assert [other for other in others if not torch.equal(logits(other, name, dtype), expected)] == []


def test_emulated_matrix_tiles_agree_to_the_bit(tmp_path, monkeypatch):
    expected = {name: logits("portable", name, torch.float16) for name in CASES}
    flags = [
        "-std=c++17",
        "-O1",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fvisibility=hidden",
        "-pthread",
        "-shared",
        "-fPIC",
    ]
    flags += ["-mavx2", "-mfma", "-mf16c"] if "avx2" in library.usable_variants() else []
    flags += [f'-DHEADRACE_AMX="{HERE / "emulated_amx.h"}"', f"-I{SOURCES}", "-o", tmp_path / "libamx.so"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, SOURCES / "library.cpp"], check=True)
    emulated = library.open_library(tmp_path / "libamx.so")
    monkeypatch.setattr(library, "load", lambda variant: emulated)
    on_vectors = set()
    for name in CASES:
        before = emulated.emulated_tile_products()
        assert torch.equal(logits("amx", name, torch.float16), expected[name]), name
        on_vectors |= {name} if emulated.emulated_tile_products() == before else set()
    assert on_vectors == {"fp8", "fp8 of wide range", "nf4"}


@pytest.mark.parametrize("is_permitted", [False, True])
def test_amx_runs_only_if_asked_for_and_permitted(tiny, monkeypatch, is_permitted):
    fastest, load, requests = library.start_variant(None), library.load, []
    variants = [*library.usable_variants(), "amx"]
    monkeypatch.setattr(library, "usable_variants", lambda: variants)
    monkeypatch.setattr(library, "load", lambda variant: load(fastest if variant == "amx" else variant))
    monkeypatch.setattr(load("portable"), "headrace_has_amx", lambda request: requests.append(request) or is_permitted)
    with Engine(tiny, device="cpu") as engine:
        assert engine.plan.cpu_variant == fastest and not any(requests)
    with Engine(tiny, device="cpu", cpu_variant="amx") as engine:
        assert engine.plan.cpu_variant == ("amx" if is_permitted else fastest) and not engine.plan.notes
        assert any(requests) and engine.generate("The", max_tokens=1).token_ids
