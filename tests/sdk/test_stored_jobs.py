"""Jobs that a release left half done must finish as that release would have finished them."""

import json
import shutil
from pathlib import Path

import pytest

from headrace import Engine
from tests.sdk.stored_jobs.calls import CALLS, ENGINE

STORED = Path(__file__).parent / "stored_jobs"


def rows(path):
    found = sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda row: row["index"])
    for row in found:
        del row["usage"]["cached_tokens"]  # it depends on what ran before
    return found


@pytest.mark.parametrize("name", CALLS)
def test_a_half_done_job_of_format_1_finishes_with_the_same_rows(name, tmp_path):
    model, source, options = CALLS[name]
    job = shutil.copytree(STORED / name, tmp_path / name)
    begun = (job / "out.jsonl").read_bytes()
    with Engine(STORED / "models" / model, **ENGINE) as engine:
        summary = engine.run_batch(job / source, job / "out.jsonl", **options)
    assert 0 < summary.resumed == begun.count(b"\n") < summary.rows
    assert (job / "out.jsonl").read_bytes().startswith(begun)
    assert rows(job / "out.jsonl") == rows(job / "whole.jsonl")
