"""Jobs that a release left half done must still finish."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest

from headrace import Engine, InvalidConfig
from tests.sdk.stored_jobs.calls import CALLS, ENGINE, FORMAT_2_CALLS, prepare_engine

STORED = Path(__file__).parent / "stored_jobs"


def rows(path):
    if path.suffix == ".parquet":
        found = pyarrow.parquet.read_table(path).to_pylist()
    else:
        found = sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda row: row["index"])
    for row in found:
        del row["usage"]["cached_tokens"]  # it depends on what ran before
    return found


def resume(name, folder, **more):
    model, source, options = CALLS[name]
    with Engine(STORED / "models" / model, **ENGINE) as engine:
        return engine.run_batch(folder / source, folder / "out.jsonl", **options | more)


@pytest.fixture
def job(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / name)


@pytest.mark.parametrize("name", sorted(CALLS.keys() - {"misread_header"}))
def test_a_half_done_job_of_format_1_finishes(name, job):
    begun = (job / "out.jsonl").read_bytes()
    summary = resume(name, job)
    assert (summary.resumed, summary.rows) == (3, 6)
    assert (job / "out.jsonl").read_bytes().startswith(begun)
    assert [row["index"] for row in rows(job / "out.jsonl")] == list(range(6))
    assert summary.errors == sum(json.loads(line)["error"] is not None for line in begun.splitlines())


@pytest.mark.parametrize("name", ["cp1252", "fallback_model"])
def test_where_its_release_was_right_it_gives_the_same_rows(name, job):
    resume(name, job)
    assert rows(job / "out.jsonl") == rows(job / "whole.jsonl")


@pytest.mark.parametrize("name", ["cp1252_taken_for_utf8"])
def test_rows_that_its_release_could_not_decode_can_be_retried(name, job):
    assert resume(name, job, retry_errors=True).errors == 0
    assert rows(job / "out.jsonl")[1]["prompt"] == "Er sagte „Spaß“ dazu."


@pytest.mark.parametrize("name", ["decimal_schema"])
def test_it_is_still_told_from_another_job(name, job):
    with pytest.raises(InvalidConfig, match="schema was"):
        resume(name, job, schema={"type": "object"})


@pytest.mark.parametrize("name", ["misread_header"])
def test_a_job_whose_rows_were_misread_is_refused_and_left_as_it_is(name, job):
    with pytest.raises(InvalidConfig, match="took line 4 for the header"):
        resume(name, job)
    for file in ("out.jsonl", "out.jsonl.job"):
        assert (job / file).read_bytes() == (STORED / name / file).read_bytes()


def resume_format_2(name, tmp_path, prepared_as=None):
    source, output, options = FORMAT_2_CALLS[name]
    job = shutil.copytree(STORED / "format_2" / name, tmp_path / name)
    with Engine(STORED / "models/llama", **ENGINE) as engine:
        prepare_engine(prepared_as or name, engine)
        return job / output, engine.run_batch(job / source, job / output, **options)


@pytest.mark.parametrize("name", FORMAT_2_CALLS)
def test_a_half_done_job_of_format_2_gives_the_rows_that_its_release_gave(name, tmp_path):
    output, summary = resume_format_2(name, tmp_path)
    assert (summary.resumed, summary.rows, summary.errors) == (3, 6, 0)
    assert rows(output) == rows(output.with_stem("whole"))


@pytest.mark.parametrize(("name", "prepared_as"), [("updated_weights", "tools"), ("tools", "updated_weights")])
def test_a_job_of_format_2_is_refused_on_other_weights(name, prepared_as, tmp_path):
    with pytest.raises(InvalidConfig, match="other weights"):
        resume_format_2(name, tmp_path, prepared_as)
