"""Shards of a batch job, and merging them. The oracle is one unbroken run."""

import datetime
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from headrace import Engine, InvalidConfig, InvalidRequest, merge
from headrace.kernels.native.library import usable_variants
from headrace.sdk.batch import parquet_store
from headrace.sdk.cli import main
from headrace.testing import scripted_engine
from tests.sdk.batch_files import OUTPUTS, echo_with_seed, read_rows, write_lines

ROWS = [{"id": f"k{n}", "prompt": "bad" if n == 4 else f"row {n}", "text": [n] if n % 2 else None} for n in range(11)]
OPTIONS = {"seed": 3, "keep_columns": True}


@pytest.fixture
async def scripted():
    async with scripted_engine(echo_with_seed) as engine:
        yield engine


@pytest.fixture
def source(tmp_path):
    return write_lines(tmp_path / "in.jsonl", ROWS)


async def run_shards(engine, source, name="out.jsonl", count=3, **options):
    paths = [source.with_name(f"{number}-{name}") for number in range(count)]
    for number, path in enumerate(paths):
        await engine.run_batch(source, path, shard=(number, count), **OPTIONS | options)
    return paths


def edit_job(output, **entries):
    path = Path(f"{output}.job")
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


@pytest.mark.parametrize(("count", "n"), [(3, None), (2, 3), (13, None)])
@pytest.mark.parametrize(
    ("parts", "name"), [*((each, each) for each in OUTPUTS), ("out.jsonl", "out.csv"), ("out.jsonl", "out.parquet")]
)
async def test_merged_shards_equal_one_unbroken_run(scripted, source, tmp_path, parts, name, count, n):
    whole = await scripted.run_batch(source, unbroken := tmp_path / f"whole-{name}", n=n, **OPTIONS)
    summary = merge((await run_shards(scripted, source, parts, count, n=n))[::-1], merged := tmp_path / name)
    assert read_rows(merged) == read_rows(unbroken) and len(scripted.requests) == 2 * whole.rows == 22 * (n or 1)
    assert (summary.rows, summary.errors) == (whole.rows, whole.errors) and whole.errors == (n or 1)
    if name == "out.jsonl":
        assert [json.loads(line)["id"] for line in merged.read_text().splitlines()] == [
            row["id"] for row in read_rows(merged)
        ]
    if name == "out.parquet":
        assert pyarrow.parquet.read_schema(merged) == pyarrow.parquet.read_schema(unbroken)
    write_lines(source, [row | {"prompt": row["prompt"].replace("bad", "good")} for row in ROWS])
    again = await scripted.run_batch(source, merged, n=n, retry_errors=True, **OPTIONS)
    assert (again.resumed, again.errors) == (10 * (n or 1), 0)


async def test_parquet_shards_keep_their_types_when_merged_in_many_pieces(scripted, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_store, "_JOINED_ROWS", 12)
    monkeypatch.setattr(parquet_store, "ROWS_AT_ONCE", 4)
    columns = {"prompt": [f"row {n}" for n in range(23)], "day": [datetime.date(2026, 1, 1 + n) for n in range(23)]}
    table = pyarrow.table(columns | {"kind": pyarrow.array(map(str, range(23))).dictionary_encode()})
    pyarrow.parquet.write_table(
        table.append_column("view", pyarrow.array(["v"] * 23, "string_view")),
        source := tmp_path / "in.parquet",
        row_group_size=5,
    )
    merge(await run_shards(scripted, source, "out.parquet", n=2), tmp_path / "out.parquet")
    merged = pyarrow.parquet.read_table(tmp_path / "out.parquet").select(table.column_names)
    assert merged.schema.types == table.schema.types
    assert merged.to_pylist() == [row for row in table.to_pylist() for _ in range(2)]


def test_shards_from_different_cpus_merge_and_need_no_seed(tiny, source, tmp_path, capsys):
    options = {"max_tokens": 6, "logprobs": True}
    variants = ["portable", next(each for each in usable_variants() if each != "amx")]
    for number, variant in enumerate(variants):
        flags = ["--shard", f"{number}/2", "--cpu-variant", variant, "--max-context", str(100 + number)]
        main(
            [
                "batch",
                str(tiny),
                str(source),
                "-o",
                f"{tmp_path}/shards/{number}",
                *flags,
                "--max-tokens=6",
                "--logprobs",
            ]
        )
    main(["merge", *map(str, (tmp_path / "shards").iterdir()), "-o", str(tmp_path / "out.jsonl")])
    with Engine(tiny, device="cpu", kv_cache_tokens=1024) as engine:
        engine.run_batch(source, tmp_path / "whole.jsonl", seed=0, **options)
    assert read_rows(tmp_path / "out.jsonl") == read_rows(tmp_path / "whole.jsonl")
    assert read_rows(tmp_path / "out.jsonl")[0]["logprobs"] and "11 rows in" in capsys.readouterr().err


@pytest.mark.parametrize("name", OUTPUTS)
async def test_an_unfinished_shard_is_named_and_resumes_by_itself(scripted, source, tmp_path, name):
    paths = await run_shards(scripted, source, name, limit=10)
    with pytest.raises(InvalidConfig, match=rf"unfinished: \S*1-{name} \(shard 1/3, 3 of 4 rows\)\. Run"):
        merge(paths, tmp_path / name)
    assert not list(tmp_path.glob("out*"))
    assert (await scripted.run_batch(source, paths[1], shard=(1, 3), **OPTIONS)).resumed == 3
    assert merge(str(tmp_path / f"*{name}"), tmp_path / name).rows == 11
    assert merge(str(tmp_path / f"*{name}"), tmp_path / name).rows == 11  # the glob now matches the output too


async def test_a_shard_that_was_killed_is_unfinished_and_left_as_it_is(scripted, source, tmp_path):
    paths = await run_shards(scripted, source)
    paths[2].write_bytes(torn := paths[2].read_bytes()[:-9])
    with pytest.raises(InvalidConfig, match=r"unfinished: \S*2-out"):
        merge(paths, tmp_path / "out.jsonl")
    assert paths[2].read_bytes() == torn
    tables = await run_shards(scripted, source, "out.csv")
    Path(f"{tables[0]}.job.rows").touch()  # a retry has begun
    with pytest.raises(InvalidConfig, match=r"unfinished: \S*0-out"):
        merge(tables, tmp_path / "out.csv")


async def test_a_missing_or_foreign_shard_is_named(scripted, source, tmp_path):
    first, second, third = await run_shards(scripted, source)
    other = write_lines(tmp_path / "other.jsonl", ROWS[::-1])
    for number, (options, cause) in enumerate(
        [
            ({"seed": 4}, "is from another job.*seed was 3 and is 4"),
            ({"max_tokens": 99}, "is from another job.*max_tokens was None"),
            ({"n": 2}, "is from another job.*n was None"),
            ({"chat": True}, "is from another job.*chat was False"),
            ({"shard": (1, 4)}, "is from another job.*count of shards was 3"),
            ({"input": other}, "is from another job.*other rows"),
            ({"shard": None}, "is not a shard"),
            ({"shard": (0, 3)}, "are both shard 0/3"),
        ]
    ):
        foreign = tmp_path / f"foreign{number}"
        await scripted.run_batch(**{"input": source, "output": foreign, "shard": (1, 3)} | OPTIONS | options)
        with pytest.raises(InvalidConfig, match=f"foreign{number} {cause}"):
            merge([first, foreign, third], tmp_path / "out.jsonl")
    for shards, output, cause in [
        ([first, third], "out.jsonl", "1 of the job's 3 shards are missing: 1/3"),
        ([first, tmp_path / "gone", third], "out.jsonl", "gone is missing"),
        ([first, second, third], third.name, "would overwrite"),
        ([first, second, third], source.name, "is not this job's"),
        ([first, second, third], "foreign6", "has other rows"),
        (await run_shards(scripted, source, "out.csv"), "out.parquet", "only into their own format"),
    ]:
        with pytest.raises(InvalidConfig, match=cause):
            merge(shards, tmp_path / output)
    assert not list(tmp_path.glob("out*")) and not list(tmp_path.glob(".*"))
    edit_job(second, fingerprints={"weights": "other"})
    with pytest.raises(InvalidConfig, match="other weights"):
        merge([first, second, third], tmp_path / "out.jsonl")


async def test_an_output_belongs_to_one_shard(scripted, source):
    first, *_ = await run_shards(scripted, source)
    for shard in ((1, 3), None):
        with pytest.raises(InvalidConfig, match=r"shard was \[0, 3\]"):
            await scripted.run_batch(source, first, shard=shard, **OPTIONS)
    for shard in ((3, 3), (-1, 3), "0/3", (0, 0), (0.0, 2)):
        with pytest.raises(InvalidRequest, match="shard must be"):
            await scripted.run_batch(source, first, shard=shard)


async def test_a_row_may_be_corrected_and_rows_added_once_every_shard_has_seen_it(scripted, source, tmp_path):
    paths = await run_shards(scripted, source)
    write_lines(source, [*ROWS[:4], {"prompt": "good"}, *ROWS[5:], {"prompt": "new"}])
    await scripted.run_batch(source, paths[1], shard=(1, 3), retry_errors=True, **OPTIONS)
    with pytest.raises(InvalidConfig, match="run every shard again"):
        merge(paths, tmp_path / "out.jsonl")
    merge(await run_shards(scripted, source), tmp_path / "out.jsonl")
    assert len(scripted.requests) == 13
    await scripted.run_batch(source, tmp_path / "whole.jsonl", **OPTIONS)
    assert read_rows(tmp_path / "out.jsonl") == read_rows(tmp_path / "whole.jsonl")


async def test_a_shard_with_less_context_is_refused_if_a_row_reached_it(scripted, source, tmp_path):
    paths = await run_shards(scripted, source)
    async with scripted_engine(echo_with_seed, max_context=12) as small:
        assert (await small.run_batch(source, tmp_path / "small", shard=(0, 3), **OPTIONS)).cut_off
    with pytest.raises(InvalidConfig, match="small ran with a max_context of 12"):
        merge([tmp_path / "small", *paths[1:]], tmp_path / "out.jsonl")


def test_shards_must_share_a_date_only_if_their_prompts_show_it(tiny, source, tmp_path, caplog):
    def merged(name, dates, **options):
        for number, date in enumerate(dates):
            engine.run_batch(
                source, tmp_path / f"{name}{number}", shard=(number, 2), date=date, max_tokens=0, **options
            )
        merge([tmp_path / f"{name}0", tmp_path / f"{name}1"], tmp_path / name)
        return read_rows(tmp_path / name)

    template = "{{ strftime_now('%Y-%m-%d') }} {{ messages[0].content }}"
    with Engine(tiny, device="cpu", kv_cache_tokens=1024, chat_template=template) as engine:
        assert len(merged("plain", ["1999-12-31", None])) == 11 and "--date" not in caplog.text
        with pytest.raises(InvalidConfig, match="date was '1999-12-31"):
            merged("chat", ["1999-12-31", None], chat=True)
        assert "--date" in caplog.text
        rows = merged("dated", ["1999-12-31", datetime.date(1999, 12, 31)], chat=True, token_ids=True)
        assert [engine.detokenize(row["prompt_token_ids"]) for row in rows[:2]] == [
            "1999-12-31 row 0",
            "1999-12-31 row 1",
        ]


async def test_an_openai_batch_file_is_sharded_too(scripted, tmp_path):
    lines = [
        {"custom_id": str(n), "url": "/v1/completions", "body": {"prompt": row["prompt"]}} for n, row in enumerate(ROWS)
    ]
    source, options = write_lines(tmp_path / "in.jsonl", lines), {"keep_columns": False, "date": "2026-01-01"}
    await scripted.run_batch(source, tmp_path / "whole.jsonl", **OPTIONS | options)
    paths = await run_shards(scripted, source, **options)
    assert merge(paths, tmp_path / "out.jsonl").errors == 1
    assert read_rows(tmp_path / "out.jsonl") == read_rows(tmp_path / "whole.jsonl")
    with pytest.raises(InvalidConfig, match="OpenAI's format"):
        merge(paths, tmp_path / "out.csv")
