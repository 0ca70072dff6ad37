import asyncio
import csv
import errno
import io
import json
import random
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
from openai.types.chat import ChatCompletion

from headrace import AsyncEngine, Engine, InvalidConfig, InvalidRequest
from headrace.sdk.batch import store
from headrace.sdk.batch.formats import text_reader
from headrace.sdk.batch.formats.table_reader import TableReader
from headrace.sdk.cli import main
from tests.checkpoints import variant
from tests.support import until

OPTIONS = {"max_tokens": 8, "seed": 1}
PROMPTS = ["café, noir", 'say "hi"; twice', "one\u2028line"]


def rows(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda row: row["index"])


def texts(path):
    return [row["text"] for row in rows(path)]


@pytest.fixture
def job(tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"id": n, "prompt": f"row {n}"}) + "\n" for n in range(40)))
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def table(delimiter, header="prompt"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([["id", header], *enumerate(PROMPTS)])
    return text.getvalue()


JSONL = "".join(json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in PROMPTS)
FILES = {
    "a.jsonl": JSONL,
    "blank-lines.ndjson": "\n" + JSONL.replace("\n", "\n \n"),
    "no-suffix": JSONL,
    "a.txt": "\n".join(PROMPTS) + "\n",
    "a.csv": table(","),
    "semicolons.csv": table(";", " Prompt ") + ";\n",
    "titled.csv": "Questions for March, final\n\n" + table(",", "PROMPT"),
    "spaced.csv": 'id, prompt\n0, "café, noir"\n1, say "hi"; twice\n2,one\u2028line\n',
    "a.tsv": table("\t"),
    "one-column.csv": "prompt\n" + "\n".join(PROMPTS) + "\n",
}


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")]
)
async def test_files_as_people_save_them_read_like_clean_ones(engine, tmp_path, encoding, newline):
    expected = [result.text for result in await engine.generate_many(PROMPTS, **OPTIONS)]
    for name, content in FILES.items():
        (tmp_path / name).write_text(content if newline == "\n" else content[:-1], encoding=encoding, newline=newline)
        await engine.run_batch(tmp_path / name, tmp_path / f"{name}.out", **OPTIONS)
        assert texts(tmp_path / f"{name}.out") == expected, name


def test_csv_records_are_those_of_the_csv_module(tmp_path):
    rng = random.Random(0)
    records = [["".join(rng.choices('ab,"\r\n é', k=rng.randint(0, 6))) for _ in range(3)] for _ in range(500)] + [
        ["x" * 200_000] * 2
    ]
    with (tmp_path / "a.csv").open("w", newline="", encoding="cp1252") as file:
        csv.writer(file).writerows(records)
    file = TableReader(tmp_path / "a.csv", "cp1252", "csv")
    assert [record.fields for record in file.records(",")] == records


def test_quotes_that_never_close_are_scanned_once(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text('a",b,"c\n' * 2000)
    split = mock.Mock(wraps=text_reader._split)
    monkeypatch.setattr(text_reader, "_split", split)
    assert sum(1 for record in TableReader(tmp_path / "a.csv", "utf-8", "csv").records(",") if record.problem) == 2000
    assert split.call_count < 3 * 2000


async def prompts_read(engine, path, **options):
    summary = await engine.run_batch(path, path.with_suffix(".jsonl"), max_tokens=1, keep_columns=True, **options)
    return [row["error"] or row["prompt"] for row in rows(path.with_suffix(".jsonl"))], summary


async def test_a_code_page_is_read_right_or_refused_whole(engine, tmp_path):
    german, russian = ["Er sagte „Spaß“ dazu.", "Café"], ["Какая сегодня погода в городе?"]
    (tmp_path / "a.csv").write_text("\n".join(["prompt", *german]), encoding="cp1252")
    assert (await prompts_read(engine, tmp_path / "a.csv"))[0] == german
    (tmp_path / "b.csv").write_text("\n".join(["prompt", *russian]), encoding="cp1251")
    with pytest.raises(InvalidRequest, match="encoding="):
        await prompts_read(engine, tmp_path / "b.csv")
    assert (await prompts_read(engine, tmp_path / "b.csv", encoding="cp1251"))[0] == russian
    (tmp_path / "c.csv").write_bytes("prompt\ncafé\n".encode() + b"a\xffb\nend")
    assert (await prompts_read(engine, tmp_path / "c.csv"))[0] == ["café", "line 3: is not valid UTF-8", "end"]


async def test_the_header_is_the_first_row_that_fits_and_lines_above_it_are_reported(engine, tmp_path, caplog):
    prompts = ["First", "Define: cue, prompt, hint", "Rank: tea, milk, rum"]
    (tmp_path / "a.csv").write_text("\n".join(["My questions", "", "prompt", *prompts]))
    read, summary = await prompts_read(engine, tmp_path / "a.csv")
    assert (read, summary.skipped) == (prompts, 1) and "above the header on line 3" in caplog.text


async def test_the_summary_counts_answers_that_were_cut_off_or_did_not_parse(engine, job):
    for _ in range(2):  # the second run reads them from the output
        summary = await engine.run_batch(*job, regex="a{99}", max_tokens=2)
        assert (summary.errors, summary.cut_off, summary.unparsed) == (0, 40, 40)


async def test_an_output_named_for_another_format_is_refused(engine, job, tmp_path):
    with pytest.raises(InvalidConfig, match="JSON Lines"):
        await engine.run_batch(job[0], tmp_path / "out.xlsx")
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


async def test_a_call_that_is_cancelled_while_it_opens_gives_up_its_lock(engine, job, monkeypatch):
    lock, entered = store.Store.lock, threading.Event()
    monkeypatch.setattr(store.Store, "lock", lambda self: (entered.set(), time.sleep(0.2), lock(self)))
    first = asyncio.create_task(engine.run_batch(*job, **OPTIONS))
    await until(entered.is_set)
    first.cancel()
    await asyncio.wait([first])
    assert (await engine.run_batch(*job, **OPTIONS)).rows == 40


async def test_a_bad_row_becomes_an_error_row_with_its_line_number(engine, tmp_path):
    lines = [
        b'{"prompt": "a", "max_tokens": 2, "ignore_eos": true}',
        b"{oops",
        b"",
        b"[1]",
        b'{"id": "k"}',
        b'{"prompt": "a", "top_p": 9}',
    ]
    lines += [
        b'{"prompt": "\xff"}',
        b"[" * 100_000,
        b'{"prompt": [999]}',
        b'{"messages": [{"role": "user", "content": "a"}], "id": "\\ud800"}',
    ]
    (tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
    summary = await engine.run_batch(tmp_path / "in.jsonl", tmp_path / "out", **OPTIONS)
    found = rows(tmp_path / "out")
    assert [row["error"] and row["error"].split(":")[0] for row in found] == [
        None,
        *(f"line {n}" for n in (2, 4, 5, 6, 7, 8, 9)),
        None,
    ]
    assert (summary.rows, summary.errors, found[0]["usage"]["completion_tokens"], found[3]["id"]) == (9, 7, 2, "k")

    (tmp_path / "in.csv").write_text('id,question,text\n1,"never closed,x\n2,"fine",y\n3,too,many,fields\n')
    await engine.run_batch(tmp_path / "in.csv", tmp_path / "out2", column="question", keep_columns=True, **OPTIONS)
    found = rows(tmp_path / "out2")
    assert [row["error"] and row["error"][:6] for row in found] == ["line 2", None, "line 4"]
    assert (found[1]["id"], found[1]["question"], found[1]["input_text"]) == ("2", "fine", "y")
    with pytest.raises(InvalidRequest, match=r"no column 'prompt'.*question"):
        await engine.run_batch(tmp_path / "in.csv", tmp_path / "out3")


async def test_an_openai_batch_file_is_answered_in_openais_format(engine, tmp_path):
    body = {"model": "any", "messages": [{"role": "user", "content": "a"}], "max_completion_tokens": 3, "seed": 4}
    lines = [
        {"custom_id": name, "method": "POST", "url": url, "body": body}
        for name, url in (("a", "/v1/chat/completions"), ("b", "/v1/embeddings"))
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    await engine.run_batch(tmp_path / "in.jsonl", tmp_path / "out")
    good, bad = rows(tmp_path / "out")
    expected = await engine.generate(body["messages"], max_tokens=3, seed=4)
    assert ChatCompletion.model_validate(good["response"]["body"]).choices[0].message.content == expected.text
    assert (good["custom_id"], good["error"], bad["custom_id"], bad["response"]) == ("a", None, "b", None)
    assert bad["error"]["message"].startswith("line 2")


async def test_it_resumes_from_any_byte_with_the_same_text(engine, job):
    await engine.run_batch(*job, max_tokens=8)
    whole, expected = job[1].read_bytes(), texts(job[1])
    line = whole.index(b"\n")
    for cut in (3, line, line + 1, line + 5, *random.Random(0).sample(range(len(whole)), 6), len(whole)):
        job[1].write_bytes(whole[:cut])
        before = engine.stats().finished
        summary = await engine.run_batch(*job, max_tokens=8)
        assert texts(job[1]) == expected
        assert summary.resumed == whole[: cut + 1].count(b"\n") == 40 - (engine.stats().finished - before)


async def test_a_full_disk_loses_nothing(engine, job, monkeypatch):
    def write(file, data):
        if file.tell() > 3000:
            file.write(data[:20])
            raise OSError(errno.ENOSPC, "No space left on device")
        file.write(data)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="rows are saved"):
        patch.setattr(store, "_write", write)
        await engine.run_batch(*job, **OPTIONS)
    assert 0 < (await engine.run_batch(*job, **OPTIONS)).resumed < 40
    assert texts(job[1]) == [
        result.text for result in await engine.generate_many((f"row {n}" for n in range(40)), **OPTIONS)
    ]


def test_the_same_command_finishes_a_job_that_was_killed(tiny, job, tmp_path):
    command = [
        "batch",
        str(tiny),
        str(job[0]),
        "--max-tokens",
        "400",
        "--ignore-eos",
        "--max-running",
        "1",
        "--device",
        "cpu",
        "-o",
    ]
    with subprocess.Popen([sys.executable, "-m", "headrace", *command, job[1], "--cpu-variant", "portable"]) as first:
        while not (job[1].exists() and job[1].stat().st_size) and first.poll() is None:
            time.sleep(0.002)
        first.kill()
    written = job[1].read_bytes()
    assert 0 < written.count(b"\n") < 40
    main([*command, str(job[1])])
    seed = json.loads(Path(f"{job[1]}.job").read_text())["seed"]
    with Engine(tiny, device="cpu", cpu_variant="portable") as engine:
        engine.run_batch(job[0], tmp_path / "unbroken", max_tokens=400, ignore_eos=True, seed=seed)
    assert job[1].read_bytes().startswith(written) and texts(job[1]) == texts(tmp_path / "unbroken")


async def test_resuming_reuses_the_date_and_the_context_limit(tiny, job):
    options = {"chat_template": "{{ strftime_now('%Y') * (strftime_now('%Y') == '1999') }}{{ messages[0].content }}"}
    async with AsyncEngine(tiny, max_context=20, **options) as engine:
        await engine.run_batch(*job, chat=True, ignore_eos=True)
    state, first = Path(f"{job[1]}.job"), rows(job[1])
    state.write_text(json.dumps(json.loads(state.read_text()) | {"date": "1999-12-31T23:59:59"}))
    job[1].write_text(json.dumps(first[0]) + "\n")
    async with AsyncEngine(tiny, **options) as engine:
        await engine.run_batch(*job, chat=True, ignore_eos=True)
    usage = rows(job[1])[1]["usage"]
    assert (usage["prompt_tokens"], usage["prompt_tokens"] + usage["completion_tokens"]) == (
        first[1]["usage"]["prompt_tokens"] + 4,
        20,
    )


async def test_it_refuses_to_mix_jobs(engine, tiny, job, tmp_path):
    await engine.run_batch(*job, **OPTIONS)
    before = job[1].read_bytes()
    other = variant(tiny, tmp_path / "other", lambda weights: weights["model.norm.weight"].mul_(2))
    for model, settings, options, message in [
        (tiny, {}, {"max_tokens": 9}, "max_tokens was 8 and is 9"),
        (tiny, {}, {"seed": 2}, "seed was 1"),
        (tiny, {}, {"chat": True}, "chat was False"),
        (tiny, {"max_context": 64}, {}, "max_context was 8,192"),
        (tiny, {"quantization": "int8"}, {}, "quantization was None"),
        (other, {}, {}, "other weights"),
    ]:
        async with AsyncEngine(model, device="cpu", **settings) as second:
            with pytest.raises(InvalidConfig, match=message):
                await second.run_batch(*job, **OPTIONS | options)
    job[0].write_text(job[0].read_text().replace("row 7", "row 8"))
    with pytest.raises(InvalidConfig, match="input file"):
        await engine.run_batch(*job, **OPTIONS)
    assert job[1].read_bytes() == before


async def test_it_refuses_a_second_run_and_files_that_are_not_its_own(engine, job, tmp_path):
    await engine.sleep()
    first = asyncio.create_task(engine.run_batch(*job, **OPTIONS))
    await until(lambda: engine.stats().waiting)
    with pytest.raises(InvalidConfig, match="already writing"):
        await engine.run_batch(*job, **OPTIONS)
    await engine.wake()
    assert (await first).rows == 40
    for output in (job[1], tmp_path / "notes.txt"):
        output.write_text("my notes")
        with pytest.raises(InvalidConfig, match="is not this job's"):
            await engine.run_batch(job[0], output, **OPTIONS)
        assert output.read_text() == "my notes"
    assert not (tmp_path / "notes.txt.job").exists()
    with pytest.raises(InvalidConfig, match="overwrite the input"):
        await engine.run_batch(job[0], job[0])


async def test_only_retry_errors_runs_failed_rows_again(engine, job):
    assert (await engine.run_batch(*job, **OPTIONS, timeout=1e-9)).errors == 40
    assert (await engine.run_batch(*job, **OPTIONS)).errors == 40
    assert (await engine.run_batch(*job, **OPTIONS, retry_errors=True)).errors == 0
    assert [(row["index"], row["error"]) for row in rows(job[1])] == [(n, None) for n in range(40)]


@pytest.mark.hub
def test_a_job_stored_in_format_1_still_resumes(tmp_path):
    """Never regenerate these files: they stand for what users have stored."""
    stored = shutil.copytree(Path(__file__).parent / "job_format_1", tmp_path / "job")
    expected = rows(stored / "out.jsonl")
    (stored / "out.jsonl").write_text(json.dumps(expected[0]) + "\n")
    model = json.loads((stored / "out.jsonl.job").read_text())["model"]
    main(
        [
            "batch",
            model,
            str(stored / "in.csv"),
            "-o",
            str(stored / "out.jsonl"),
            "--chat",
            "--max-tokens",
            "8",
            "--dtype",
            "float32",
            "--device",
            "cpu",
        ]
    )
    assert texts(stored / "out.jsonl") == [row["text"] for row in expected]
