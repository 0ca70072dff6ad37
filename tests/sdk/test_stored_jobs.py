"""Jobs that a release left half done must still finish."""

import ast
import codecs
import json
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest

from headrace import Engine, EngineConfig, InvalidConfig, InvalidRequest, SamplingParams
from headrace.effects import GENERATION
from headrace.engine.prompts import structured_output, tools
from headrace.models.gguf.files import GgufFiles
from headrace.sdk.batch import formats, older_input, text_input
from headrace.sdk.batch.formats import CURRENT_FORMAT
from headrace.validation import declarations, option
from tests.sdk.batch_files import read_rows
from tests.sdk.stored_jobs.calls import (
    CALLS,
    ENGINE,
    FORMAT_2_CALLS,
    FORMAT_3_CALLS,
    FORMAT_5_CALLS,
    FRAME_OPTIONS,
    frame,
    prepare_engine,
)

STORED = Path(__file__).parent / "stored_jobs"


def rows(path):
    if path.suffix == ".csv" and path.read_bytes().startswith(codecs.BOM_UTF8):
        found = read_rows(path)
    elif path.suffix == ".parquet":
        found = pyarrow.parquet.read_table(path).to_pylist()
    else:
        found = sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda row: row["index"])
    for row in found:
        row.get("usage", {}).pop("cached_tokens", None)  # it depends on what ran before
    return found


def released_rows(path):
    """Bits are promised within a release. Those releases' `portable` kernels rounded a multiply-add twice."""
    found = rows(path)
    for row in found:
        for name in filter(row.get, ("logprobs", "probabilities")):
            row[name] = pytest.approx(row[name], abs=1e-5)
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
    with Engine(STORED / ("models/llama.gguf" if name == "gguf" else "models/llama"), **ENGINE) as engine:
        prepare_engine(prepared_as or name, engine)
        return job / output, engine.run_batch(job / source, job / output, **options)


@pytest.mark.parametrize("name", FORMAT_2_CALLS)
def test_a_half_done_job_of_format_2_gives_the_rows_that_its_release_gave(name, tmp_path):
    output, summary = resume_format_2(name, tmp_path)
    assert (summary.resumed, summary.rows, summary.errors) == (3, 6, 0)
    assert rows(output) == released_rows(output.with_stem("whole"))


@pytest.mark.parametrize(("name", "prepared_as"), [("updated_weights", "tools"), ("tools", "updated_weights")])
def test_a_job_of_format_2_is_refused_on_other_weights(name, prepared_as, tmp_path):
    with pytest.raises(InvalidConfig, match="other weights"):
        resume_format_2(name, tmp_path, prepared_as)


def test_a_job_on_a_gguf_file_resumes_after_its_config_is_derived_differently(tmp_path, monkeypatch):
    read = GgufFiles.json
    later = {"config.json": {"derived_later": 1}}
    monkeypatch.setattr(GgufFiles, "json", lambda files, name: read(files, name) | later.get(name, {}))
    assert resume_format_2("gguf", tmp_path)[1].resumed == 3


@pytest.fixture(scope="module")
def llama():
    with Engine(STORED / "models/llama", **ENGINE) as engine:
        yield engine


def copy_job(folder, tmp_path):
    """Returns a copy of a stored job's input and output, and the options that began it."""
    if folder.startswith("format_"):
        source, output, options = (FORMAT_2_CALLS if "2/" in folder else FORMAT_5_CALLS)[folder.partition("/")[2]]
    else:
        (_, source, options), output = CALLS[folder], "out.jsonl"
    job = shutil.copytree(STORED / folder, tmp_path / "job")
    return job / source, job / output, options


@pytest.mark.parametrize(
    ("version", "name"),
    [*((each, name) for each in (3, 4) for name in FORMAT_3_CALLS), *((5, name) for name in FORMAT_5_CALLS)],
)
def test_a_half_done_job_finishes_after_its_input_has_grown(version, name, llama, tmp_path):
    source, output, options = copy_job(f"format_{version}/{name}", tmp_path)
    summary = llama.run_batch(source.with_stem("grown"), output, **options)
    assert (summary.resumed, summary.rows) == (3, 8 if name == "workbook" else 7)
    assert rows(output) == released_rows(output.with_stem("whole"))


def test_a_half_done_job_on_a_table_in_memory_finishes(llama, tmp_path):
    output = shutil.copytree(STORED / "format_5/frame", tmp_path / "job") / "out.jsonl"
    assert llama.run_batch(frame(), output, **FRAME_OPTIONS).resumed == 3
    assert rows(output) == released_rows(output.with_stem("whole"))


@pytest.mark.parametrize("folder", ["cp1252", "format_2/template", "format_3/csv", "format_4/csv"])
def test_an_earlier_job_takes_a_limit_and_more_tokens_but_no_option_that_would_change_its_rows(folder, llama, tmp_path):
    source, output, options = copy_job(folder, tmp_path)
    for added in ({"n": 2}, {"shard": (0, 2)}, {"token_ids": True}):
        with pytest.raises(InvalidConfig, match=f"{next(iter(added))} was None"):
            llama.run_batch(source, output, **options | added)
    assert 3 <= llama.run_batch(source, output, **options, limit=4).rows < 6
    assert llama.run_batch(source, output, **options).cut_off
    llama.run_batch(source, output, **options | {"max_tokens": 50}, retry_cut_off=True)
    assert {row["usage"]["completion_tokens"] for row in rows(output) if row["finish_reason"] == "length"} <= {50}
    assert llama.run_batch(source, output, **options | {"max_tokens": 50}).resumed == 6


@pytest.mark.parametrize("name", FORMAT_5_CALLS)
def test_a_new_job_writes_the_file_that_the_release_of_format_5_wrote(name, llama, tmp_path):
    source, output, options = copy_job(f"format_5/{name}", tmp_path)
    llama.run_batch(source, tmp_path / output.name, **options)
    written, stored = (tmp_path / f"{output.name}.job").read_text(), Path(f"{output}.job").read_text()
    for entry in ("model", "date"):
        written = written.replace(json.loads(written)[entry], json.loads(stored)[entry])
    assert written == stored


@pytest.mark.parametrize("folder", ["decimal_schema", "partial_tool", "format_2/template", "format_2/tools"])
def test_a_job_resumes_after_schemas_and_tools_are_rewritten_differently(folder, llama, tmp_path, monkeypatch):
    rewritten = []

    def with_new_rewrite(describe):
        def rewrite(given):
            rewritten.append(given)
            typed = describe(given)
            return typed._replace(shown=typed.shown | {"description": "New"})

        return rewrite

    monkeypatch.setattr(structured_output, "from_type", with_new_rewrite(structured_output.from_type))
    monkeypatch.setattr(tools, "from_adapter", with_new_rewrite(tools.from_adapter))
    source, output, options = copy_job(folder, tmp_path)
    summary = llama.run_batch(source, output, **options)
    assert (summary.resumed, summary.rows) == (3, 6) and rewritten


class LaterParams(SamplingParams):
    """The options of a later release, which has changed a default and added an option."""

    top_k: int | None = option(1, GENERATION, "")
    typical_p: float = option(0.9, GENERATION, "")


@pytest.mark.parametrize("folder", ["cp1252", "format_2/template", "format_2/parquet"])
def test_a_job_keeps_its_defaults_and_knows_a_new_option_only_when_it_is_set(folder, llama, tmp_path):
    source, output, options = copy_job(folder, tmp_path)
    sampling = {name: value for name, value in options.items() if name in SamplingParams.model_fields}
    reading = {name: value for name, value in options.items() if name not in sampling}
    with pytest.raises(InvalidConfig, match=r"this one: typical_p was None and is 0\.5\. "):
        llama.run_batch(source, output, LaterParams(**sampling, typical_p=0.5), **reading)
    assert llama.run_batch(source, output, LaterParams(**sampling), **reading).resumed == 3
    assert rows(output) == released_rows(output.with_stem("whole"))


@pytest.mark.parametrize("folder", ["cp1252", "format_2/template"])
def test_a_grown_job_resumes_after_csv_is_read_differently(folder, llama, tmp_path, monkeypatch):
    def entries(self, entries=text_input.TextInput.entries):
        return (each._replace(content=[text.upper() for text in each.content]) for each in entries(self))

    monkeypatch.setattr(text_input.TextInput, "entries", entries)
    monkeypatch.setattr(older_input, "detect_encoding", lambda reader: "iso8859-1")
    source, output, options = copy_job(folder, tmp_path)
    source.write_bytes(source.read_bytes() + b"7,more\n")
    summary = llama.run_batch(source, output, **options)
    assert (summary.resumed, summary.rows) == (3, 7) and "MORE" in rows(output)[6].values()


def test_a_malformed_schema_or_tool_is_refused_before_the_job_begins(llama, tmp_path):
    for options, message in (({"schema": "{"}, "schema must be"), ({"tools": [3]}, "A tool is")):
        with pytest.raises(InvalidRequest, match=message):
            llama.run_batch(STORED / "format_2/tools/in.jsonl", tmp_path / "out.jsonl", **options)
    assert not list(tmp_path.iterdir())


def test_the_current_format_records_every_option_that_is_declared_part_of_a_job():
    options = declarations(EngineConfig) | declarations(SamplingParams)
    declared = {(each.effects.job_entry, name) for name, each in options.items() if each.effects.job_entry}
    assert declared == {(entry, name) for entry, names in CURRENT_FORMAT.recorded_options.items() for name in names}
    unrecorded = {name for name, each in options.items() if each.effects.changes_answer and not each.effects.job_entry}
    assert unrecorded == {name for name, each in options.items() if each.effects.is_python_only}  # jobs refuse those


def test_the_current_format_has_the_live_defaults():
    """A changed default needs a new format, or a job begun with it could not resume after the next change."""
    defaults = CURRENT_FORMAT.option_defaults
    assert {name: getattr(SamplingParams(), name) for name in defaults} == defaults


def test_the_formats_import_no_live_code_but_the_types_of_their_arguments():
    trees = [ast.parse(path.read_text()) for path in Path(formats.__file__).parent.glob("*.py")]
    imports = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.level > 1]
    names = {alias.name for node in imports for alias in node.names}
    assert names == {"Input", "InvalidRequest", "JobFile", "ModelIdentity", "RowTask"}


@pytest.mark.parametrize("changed", [{"deterministic": False}, {"reply_format": "hermes"}, {"trust_remote_code": True}])
def test_format_3_records_the_engine_options_that_format_2_left_out(changed, tmp_path):
    with Engine(STORED / "models/llama", **ENGINE, **changed) as engine:
        source, output, options = copy_job("format_3/csv", tmp_path / "3")
        with pytest.raises(InvalidConfig, match=f"{next(iter(changed))} was"):
            engine.run_batch(source, output, **options)
        source, output, options = copy_job("format_2/parquet", tmp_path / "2")
        assert engine.run_batch(source, output, **options).resumed == 3
