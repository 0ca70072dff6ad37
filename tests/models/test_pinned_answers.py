"""Answers are the same on every CPU. The digests change only when the arithmetic does, which CHANGELOG.md must say."""

import json
import os

import pytest

from headrace.kernels.native.library import usable_variants
from tests.models.pinned import CASES, DIGESTS, digest
from tests.support import run_python

EXPECTED = json.loads(DIGESTS.read_text())


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("pinned")


@pytest.mark.parametrize("case", CASES)
def test_every_variant_gives_the_committed_digest(case, root):
    found = {
        variant: digest(case, root, cpu_variant=variant, threads=threads)
        for threads, variant in enumerate(reversed(usable_variants()), 1)
    }
    assert found == dict.fromkeys(found, EXPECTED[case])


def test_the_digests_hold_when_torch_and_libm_use_no_vector_instructions(tmp_path, monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.cpu.hwcaps=-AVX512F,-AVX2,-FMA,-FMA4")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(DIGESTS.parents[2]), os.environ.get("PYTHONPATH", "")]))
    result = run_python("import runpy; runpy.run_module('tests.models.pinned', run_name='__main__')", tmp_path)
    assert result.returncode == 0, result.stderr[-3000:]
    assert json.loads(result.stdout) == EXPECTED
