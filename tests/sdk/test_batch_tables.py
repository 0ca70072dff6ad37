"""Batch jobs over Parquet and gzip, with templates, with vectors, and over input that grows."""

import datetime
import decimal
import errno
import gzip
import json
import signal
from typing import Literal
from unittest import mock

import numpy
import pyarrow
import pyarrow.parquet
import pydantic
import pytest

from headrace import Engine, InvalidConfig, InvalidRequest
from headrace.sdk.cli import main
from tests.support import run_python

OPTIONS = {"max_tokens": 6, "seed": 1, "template": "Say {text}"}


def table(count, first=0):
    numbers = range(first, first + count)
    return pyarrow.table(
        {
            "key": pyarrow.array(numbers, pyarrow.uint16()),
            "text": [f"{{row}} {n}" for n in numbers],
            "when": pyarrow.array([n * 10**9 + 1 for n in numbers], pyarrow.timestamp("ns", "UTC")),
            "price": pyarrow.array([decimal.Decimal(n) / 4 for n in numbers], pyarrow.decimal128(9, 2)),
            "day": [datetime.date(2026, 1, 1 + n % 28) for n in numbers],
            "tags": [[b"\xff", None]] * count,
            "kind": pyarrow.array(["a"] * count).dictionary_encode(),
        }
    )


def read(path):
    return pyarrow.parquet.read_table(path)


def lines(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda row: row["index"])


@pytest.fixture(scope="module")
def blocking(tiny):
    with Engine(tiny, device="cpu") as engine:
        yield engine


@pytest.fixture
def job(tmp_path):
    pyarrow.parquet.write_table(table(40), tmp_path / "in.parquet", row_group_size=16)
    return tmp_path / "in.parquet", tmp_path / "out.parquet"


def expected(engine, count):
    return [
        each.text for each in engine.generate_many([f"Say {{row}} {n}" for n in range(count)], max_tokens=6, seed=1)
    ]


async def test_columns_keep_their_types_and_rows_their_order(engine, blocking, job):
    summary = await engine.run_batch(*job, id_column="key", keep_columns=True, **OPTIONS)
    output, original = read(job[1]), read(job[0])
    assert output["text"].to_pylist() == expected(blocking, 40) and summary.rows == 40
    assert output["id"].equals(original["key"]) and output["input_text"].equals(original["text"])
    assert all(output[name].equals(original[name]) for name in ("when", "price", "day", "tags", "kind"))
    assert sorted(path.name for path in job[1].parent.glob("out*")) == ["out.parquet", "out.parquet.job"]


def test_every_input_gives_the_same_rows_in_either_output(blocking, tmp_path):
    rows = table(5).select(["key", "text"])
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows.to_pylist())).encode()))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(rows.to_pandas().to_csv(index=False).encode("utf-16")))
    for year, part in ((2025, rows[:2]), (2026, rows[2:])):
        (tmp_path / f"folder/year={year}").mkdir(parents=True)
        pyarrow.parquet.write_table(part, tmp_path / f"folder/year={year}/part.parquet")
    (tmp_path / "folder/_SUCCESS").touch()
    for name in ("a.jsonl.gz", "a.csv.gz", "folder"):
        for output in (tmp_path / f"{name}-out.jsonl", tmp_path / f"{name}-out.parquet"):
            blocking.run_batch(tmp_path / name, output, keep_columns=True, **OPTIONS)
            written = lines(output) if output.suffix == ".jsonl" else read(output).to_pylist()
            assert [(int(row["key"]), row["text"]) for row in written] == list(enumerate(expected(blocking, 5)))
    assert [row["year"] for row in written] == [2025, 2025, 2026, 2026, 2026]


def test_typed_columns_become_json(blocking, job):
    blocking.run_batch(job[0], output := job[1].with_suffix(".jsonl"), keep_columns=["price", "day"], **OPTIONS)
    assert {name: lines(output)[1][name] for name in ("price", "day")} == {"price": "0.25", "day": "2026-01-02"}


class Verdict(pydantic.BaseModel):
    label: Literal["yes", "no"]
    sure: bool
    marks: list[Literal[1, 2]] = pydantic.Field(max_length=2)


def test_parsed_output_is_a_struct_and_the_summary_says_what_to_change(blocking, job):
    summary = blocking.run_batch(*job, schema=Verdict, **OPTIONS | {"max_tokens": 120})
    output = read(job[1])
    assert [field.name for field in output.schema.field("parsed").type] == ["label", "sure", "marks"]
    assert output["parsed"].to_pylist() == [json.loads(text) for text in output["text"].to_pylist()]
    assert (summary.cut_off, summary.unparsed, summary.advice) == (0, 0, [])
    summary = blocking.run_batch(job[0], short := job[1].with_name("short.parquet"), schema=Verdict, **OPTIONS)
    assert (summary.cut_off, summary.unparsed) == (40, 40) and "max_tokens" in summary.advice[0]
    assert read(short).schema == output.schema and read(short)["parsed"].null_count == 40


KILLED = """
    import os, sys
    from headrace import Engine
    from headrace.sdk.batch import parquet_store

    def append(store, row, append=parquet_store.ParquetStore.append):
        append(store, row)
        if store.rows == 17:
            os.kill(os.getpid(), 9)

    def write_groups(tables, file):
        file.write(b"PAR1"), file.flush(), os.kill(os.getpid(), 9)

    parquet_store.ParquetStore.append, parquet_store._write_groups = append, write_groups
    with Engine(sys.argv[1], device="cpu") as engine:
        engine.run_batch(*sys.argv[2:], max_tokens=6, seed=1, template="Say {text}")
"""


def test_after_kill_9_or_a_full_disk_each_row_comes_once(blocking, tiny, job):
    for _ in ("among the rows", "while the output is written"):
        assert run_python(KILLED, tiny, *job).returncode == -signal.SIGKILL and not job[1].exists()
    full = mock.patch("pyarrow.parquet.ParquetWriter.write_table", side_effect=OSError(errno.ENOSPC, "No space"))
    with full, pytest.raises(OSError, match="40 rows are saved"):
        blocking.run_batch(*job, **OPTIONS)
    assert not job[1].exists()
    assert blocking.run_batch(*job, **OPTIONS).resumed == 40
    assert read(job[1])["text"].to_pylist() == expected(blocking, 40)
    assert sorted(path.name for path in job[1].parent.glob("out*")) == ["out.parquet", "out.parquet.job"]


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_input_that_has_only_grown_goes_on(blocking, tmp_path, name, output):
    def run(rows):
        frame = rows.select(["key", "text"]).to_pandas()
        (frame.to_csv if name == "in.csv" else frame.to_parquet)(tmp_path / name, index=False)
        return blocking.run_batch(tmp_path / name, tmp_path / output, **OPTIONS)

    assert [(each.resumed, each.rows) for each in map(run, (table(3), table(7), table(7)))] == [(0, 3), (3, 7), (7, 7)]
    written = lines(tmp_path / output) if output == "out.jsonl" else read(tmp_path / output).to_pylist()
    assert [row["text"] for row in written] == expected(blocking, 7)
    for other in (table(6), table(9, first=1)):
        with pytest.raises(InvalidConfig, match="other content"):
            run(other)


def test_errors_are_retried_in_a_finished_parquet_job(blocking, job):
    assert blocking.run_batch(*job, timeout=1e-9, **OPTIONS).errors == 40
    assert blocking.run_batch(*job, **OPTIONS).errors == 40
    assert blocking.run_batch(*job, retry_errors=True, **OPTIONS).errors == 0
    assert read(job[1])["text"].to_pylist() == expected(blocking, 40)


def test_what_cannot_be_read_is_refused_before_any_work(blocking, job, tmp_path):
    (tmp_path / "late.jsonl").write_text('{"text": "a"}\n{"body": "b"}\n')
    (tmp_path / "torn.parquet").write_bytes(job[0].read_bytes()[:-20])
    (tmp_path / "torn.csv.gz").write_bytes(gzip.compress(b"text\n" + b"a\n" * 99)[:-12])
    for name, options, named in (
        ("in.parquet", {"template": "{body}"}, "no column 'body'"),
        ("in.parquet", {"id_column": "number"}, "no column 'number'"),
        ("late.jsonl", {}, "no field 'text' on line 2"),
        ("torn.parquet", {}, "can't be read as Parquet"),
        ("torn.csv.gz", {}, "torn.csv.gz"),
    ):
        with pytest.raises(InvalidRequest, match=named):
            blocking.run_batch(tmp_path / name, job[1], **OPTIONS | options)
    assert not list(tmp_path.glob("out*"))
    with pytest.raises(InvalidConfig, match="not this job's"):
        blocking.run_batch(tmp_path / "late.jsonl", job[0], column="text")


def test_an_empty_input_gives_an_empty_table(blocking, job):
    pyarrow.parquet.write_table(table(1)[:0], job[0])
    assert blocking.run_batch(*job, keep_columns=True, **OPTIONS).rows == 0
    assert len(read(job[1])) == 0 and "price" in read(job[1]).schema.names


@pytest.mark.hub
def test_the_command_writes_vectors(job, capsys):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    with Engine(model) as engine:
        vectors = engine.embed(read(job[0])["text"].to_pylist())
    for output in (job[1], job[1].with_suffix(".jsonl")):
        assert not main(["batch", model, str(job[0]), "-o", str(output), "--embed", "--column", "text"])
        written = read(output).to_pylist() if output == job[1] else lines(output)
        assert numpy.array_equal(numpy.array([row["embedding"] for row in written], numpy.float32), vectors)
