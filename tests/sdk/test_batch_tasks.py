"""What a batch job can do with its rows, and the options that choose which rows a run takes."""

import math
import shutil

import pytest
import torch
from PIL import Image

from headrace import Engine, InvalidConfig, InvalidRequest, TooManyErrors, merge
from headrace.sdk.batch.store import Store
from headrace.sdk.cli import main
from headrace.testing import scripted_engine
from tests.checkpoints import oracle
from tests.models.encoders import save_pooled
from tests.sdk.batch_files import OUTPUTS, echo, echo_with_seed, read_rows, texts, write_lines

PROMPTS = ["The dog runs", "A cat", "It rained all day"]
LONG = [{"prompt": "x" * (4 + 16 * (n % 3)) + str(n)} for n in range(9)]


@pytest.fixture(scope="module")
def blocking(tiny):
    with Engine(tiny, device="cpu", dtype="float32", threads=1, kv_cache_tokens=4096) as engine:
        yield engine


@pytest.fixture
async def scripted():
    async with scripted_engine(echo_with_seed) as engine:
        yield engine


def interrupt_after(monkeypatch, count):
    appended = []

    def append(store, row, append=Store.append):
        if len(appended) == count:
            raise OSError("stopped")
        appended.append(append(store, row))

    monkeypatch.setattr(Store, "append", append)


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_rows_samples_are_those_of_sample_and_resume_one_by_one(blocking, tmp_path, monkeypatch, name):
    table, options = [{"id": "a", "prompt": each} for each in PROMPTS], {"n": 3, "seed": 1, "max_tokens": 5}
    with monkeypatch.context() as patch, pytest.raises(OSError, match="stopped"):
        interrupt_after(patch, 4)
        blocking.run_batch(table, tmp_path / name, token_ids=True, **options)
    summary = blocking.run_batch(table, tmp_path / name, token_ids=True, **options)
    seeds = [each.params.seed for each in blocking.generate_many(PROMPTS, seed=1, max_tokens=0)]
    expected = [
        (index, "a", number, each.token_ids, each.prompt_token_ids)
        for index, prompt in enumerate(PROMPTS)
        for number, each in enumerate(blocking.sample(prompt, 3, seed=seeds[index], max_tokens=5))
    ]
    fields = ("index", "id", "sample", "token_ids", "prompt_token_ids")
    assert [tuple(map(row.get, fields)) for row in read_rows(tmp_path / name)] == expected
    assert (summary.resumed, summary.rows) == (4, 9) and len({str(each[3]) for each in expected}) == 9
    with pytest.raises(InvalidConfig, match="n was 3 and is 4; token_ids was True"):
        blocking.run_batch(table, tmp_path / name, **options | {"n": 4})


@pytest.mark.parametrize("options", [{"n": 8, "max_tokens": 1}, {"labels": list("abcdefgh")}])
def test_samples_and_labels_share_the_prompts_computation(blocking, tmp_path, options):
    blocking.clear_cache()
    before = blocking.stats().computed_tokens
    blocking.run_batch([{"prompt": [5, 6, 7] * 110}], tmp_path / "out", **options)
    assert 330 <= blocking.stats().computed_tokens - before < 330 + 8 * 16


@pytest.fixture(scope="module")
def logprob_of(tiny, blocking):
    model = oracle(tiny)

    def logprob_of(prompt, ending):
        first, ids = len(blocking.tokenize(prompt)), blocking.tokenize(prompt + ending)
        with torch.no_grad():
            logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        return sum(logprobs[at - 1, ids[at]].item() for at in range(first, len(ids)))

    return logprob_of


@pytest.mark.parametrize("name", OUTPUTS)
def test_labels_get_the_probabilities_that_transformers_gives(blocking, logprob_of, tmp_path, name):
    table, labels = [{"text": each, "label": "mine"} for each in [*PROMPTS, None]], [" x", " y", " z"]
    summary = blocking.run_batch(table, tmp_path / name, template="{text}:", labels=labels, keep_columns=True)
    *rows, failed = read_rows(tmp_path / name)
    for prompt, row in zip(PROMPTS, rows, strict=True):
        weights = {label: math.exp(logprob_of(f"{prompt}:", label)) for label in labels}
        assert row["probabilities"] == pytest.approx(
            {k: v / sum(weights.values()) for k, v in weights.items()}, abs=1e-4
        )
        assert (row["label"], row["text"], row["input_label"]) == (max(weights, key=weights.get), prompt, "mine")
    assert (failed["label"], failed["error"], summary.errors) == (None, "row 4: The field 'text' is empty", 1)


def test_a_chats_labels_are_those_of_classify_in_shards_too(blocking, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", [{"prompt": each, "max_tokens": 9} for each in PROMPTS])
    for number in range(2):
        blocking.run_batch(source, tmp_path / str(number), labels=["1", "10", "no"], chat=True, shard=(number, 2))
    merge([tmp_path / "0", tmp_path / "1"], tmp_path / "out.parquet")
    expected = [blocking.classify([{"role": "user", "content": each}], ["1", "10", "no"]) for each in PROMPTS]
    assert [row["probabilities"] for row in read_rows(tmp_path / "out.parquet")] == expected


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_column_is_scored_as_transformers_scores_it(blocking, logprob_of, tmp_path, name):
    (tmp_path / "in.csv").write_text("q,answer\nThe dog, runs far\nA cat,<|im_end|>\nIt,\n")
    blocking.run_batch(tmp_path / "in.csv", tmp_path / name, column="q", score_column="answer", token_ids=True)
    plain, spelled, empty = read_rows(tmp_path / name)
    assert plain["logprob"] == pytest.approx(logprob_of("The dog", " runs far"), abs=1e-3)
    assert blocking.detokenize(plain["token_ids"]) == " runs far" and plain["tokens"] == len(plain["token_ids"])
    assert spelled["tokens"] > 1 and (empty["logprob"], empty["error"]) == (None, "line 4: The field 'answer' is empty")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n": 0}, "n must be"),
        ({"n": 2, "labels": ["a", "b"]}, "labels and n can't"),
        ({"embed": True, "score_column": "a"}, "embed and score_column can't"),
        ({"labels": "ab"}, "list of labels"),
        ({"labels": ["a", "b"], "regex": "a"}, "regex constrains"),
        ({"labels": ["a", "b"], "token_ids": True}, "writes no tokens"),
        ({"labels": ["a", "b"], "retry_cut_off": True}, "a job that generates"),
        ({"labels": ["a,b"]}, "two or more"),
        ({"limit": -1}, "limit must be"),
        ({"max_errors": 0.5}, "max_errors must be"),
        ({"date": "May"}, "date must be"),
        ({"sheet": "a"}, "sheet is for workbooks"),
        ({"n": 2}, "no place for n"),
    ],
)
def test_options_that_dont_go_together_are_refused_before_any_work(blocking, tmp_path, options, cause):
    source = write_lines(tmp_path / "in.jsonl", [{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}}])
    with pytest.raises(InvalidRequest, match=cause):
        blocking.run_batch(source, tmp_path / "out.jsonl", **options)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("name", OUTPUTS)
async def test_a_full_run_goes_on_from_a_limited_one(scripted, tmp_path, name):
    summary = await scripted.run_batch(LONG, output := tmp_path / name, limit=4, n=2)
    first = read_rows(output)
    assert (len(first), summary.rows, summary.remaining) == (8, 8, 10) and "without limit" in summary.advice[0]
    assert (await scripted.run_batch(LONG, output, limit=1, n=2)).rows == 8 and read_rows(output) == first
    summary = await scripted.run_batch(LONG, output, n=2)
    assert (summary.resumed, summary.remaining, len(scripted.requests)) == (8, 0, 18) and read_rows(output)[:8] == first
    assert [each.split()[0] for each in texts(output)] == [row["prompt"] for row in LONG for _ in range(2)]


@pytest.mark.parametrize("name", OUTPUTS[1:])
async def test_a_limited_run_keeps_the_later_rows_of_an_interrupted_one(scripted, tmp_path, monkeypatch, name):
    with monkeypatch.context() as patch, pytest.raises(OSError, match="stopped"):
        interrupt_after(patch, 8)
        await scripted.run_batch(LONG, output := tmp_path / name)
    saved = tmp_path / f"{name}.job.rows"
    saved.write_text("".join(line for line in saved.open() if not line.startswith(('{"index": 0', '{"index": 2'))))
    left = len(saved.read_text().splitlines())
    await scripted.run_batch(LONG, output, limit=2)
    assert len(read_rows(output)) == 2
    assert (await scripted.run_batch(LONG, output)).resumed > left >= 6 and len(read_rows(output)) == 9


@pytest.mark.parametrize("name", OUTPUTS)
async def test_a_job_stops_once_too_many_rows_have_failed(scripted, tmp_path, name):
    table = [{"prompt": "good" if n < 3 else "bad"} for n in range(2000)]
    with pytest.raises(
        TooManyErrors, match=r"^6 rows have failed, and max_errors is 5\. The last error: row \d+: refused"
    ):
        await scripted.run_batch(table, output := tmp_path / name, max_errors=5)
    assert (asked := len(scripted.requests)) < 600
    with pytest.raises(TooManyErrors):  # so that a scheduler's restarts don't work through the job six rows at a time
        await scripted.run_batch(table, output, max_errors=5)
    assert len(scripted.requests) == asked
    assert (await scripted.run_batch(table[:8], tmp_path / "allowed", max_errors=5)).errors == 5
    corrected = [{"prompt": "good"}] * 2000
    assert (await scripted.run_batch(corrected, output, max_errors=0, retry_errors=True, limit=600)).errors == 0


@pytest.mark.parametrize("name", OUTPUTS)
async def test_only_cut_off_rows_are_run_again_with_more_tokens(tmp_path, monkeypatch, name):
    async with scripted_engine(echo) as engine:
        output = tmp_path / name
        assert (summary := await engine.run_batch(LONG, output, max_tokens=6)).cut_off == 6
        assert "retry_cut_off" in summary.advice[0]
        with pytest.raises(InvalidConfig, match="add retry_cut_off"):
            await engine.run_batch(LONG, output, max_tokens=16)
        with pytest.raises(InvalidConfig, match="larger max_tokens than the job's 6"):
            await engine.run_batch(LONG, output, max_tokens=5, retry_cut_off=True)
        with monkeypatch.context() as patch, pytest.raises(OSError, match="stopped"):
            interrupt_after(patch, 4)
            await engine.run_batch(LONG, output, max_tokens=16, retry_cut_off=True)
        engine.requests.clear()
        summary = await engine.run_batch(LONG, output, max_tokens=16, retry_cut_off=True)
        assert (summary.resumed, summary.cut_off, len(engine.requests)) == (7, 3, 2)
        await engine.run_batch(LONG, unbroken := tmp_path / f"whole-{name}", max_tokens=16)
        assert read_rows(output) == read_rows(unbroken)
        assert (await engine.run_batch(LONG, output, retry_cut_off=True)).resumed == 6
        assert texts(output) == [row["prompt"] for row in LONG]


async def test_the_cut_off_rows_of_an_openai_batch_file_may_be_corrected_and_run_again(tmp_path):
    def lines(max_tokens):
        bodies = [{"prompt": "a", "max_tokens": 3}, {"prompt": "x" * 20, "max_tokens": max_tokens}]
        rows = [{"custom_id": "a", "url": "/v1/completions", "body": body} for body in bodies]
        return write_lines(tmp_path / "in.jsonl", rows)

    async with scripted_engine(echo) as engine:
        assert (await engine.run_batch(lines(3), tmp_path / "out")).cut_off == 1
        summary = await engine.run_batch(lines(30), tmp_path / "out", retry_cut_off=True)
    assert (summary.resumed, summary.cut_off) == (1, 0)


def test_a_dry_run_counts_images_and_texts_to_embed_as_the_job_does(seeing, tmp_path, capsys):
    Image.new("RGB", (40, 24)).save(tmp_path / "a.png")
    source = write_lines(tmp_path / "in.jsonl", [{"q": "The dog", "file": "a.png"}])
    for number, (model, flags) in enumerate(
        [
            (seeing("idefics3"), ["--image-column", "file", "--max-tokens", "1"]),
            (save_pooled("bert", tmp_path / "embedder"), ["--embed"]),
        ]
    ):
        command = ["batch", str(model), str(source), "--column", "q", *flags]
        main([*command, "--dry-run"])
        main([*command, "-o", str(tmp_path / str(number)), "--kv-cache-tokens", "2048"])
        (row,) = read_rows(tmp_path / str(number))
        assert f"Prompt tokens: {row['usage']['prompt_tokens']} in all" in capsys.readouterr().out and not row["error"]


def test_a_dry_run_shows_prompts_and_counts_without_weights(tiny, blocking, tmp_path, capsys):
    model = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    cells = ["a\x1b[2Jb", "", "c " * 9000, *"defg"]
    (tmp_path / "in.csv").write_text("id,text\n" + "".join(f"1,{cell}\n" for cell in cells))
    command = ["batch", str(model), str(tmp_path / "in.csv"), "-o", str(tmp_path / "out.csv"), "--dry-run"]
    main(
        [*command, "--template", "Say {text}", "--system", "Be brief.", "--max-tokens", "7", "--n", "2", "--limit", "6"]
    )
    chats = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Say {each}"}] for each in cells]
    ids, report = [blocking.tokenize(chats[index]) for index in (0, 3, 4, 5)], capsys.readouterr().out
    assert f"index 3 (line 5), {len(ids[1])} tokens ---\n{blocking.detokenize(ids[1])}" in report
    assert "a\\x1b[2Jb" in report and "index 5" not in report and "6 rows, of which 2 would fail" in report
    assert "line 3: The field 'text' is empty" in report and "line 4: The prompt is too long" in report
    assert f"Prompt tokens: {sum(map(len, ids))} in all" in report and "Generated tokens: at most 56." in report
    main([*command, "--column", "text", "--labels", "=", "= yes", "--shard", "3/9"])
    assert f"{len(blocking.tokenize('d= yes'))} tokens ---\nd= yes\n--- 1 rows" in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "model"]


async def test_options_for_python_are_refused_and_a_field_of_such_a_name_is_data(tmp_path):
    rows = [{"prompt": "a", "hidden_states": [1.5]}, {"prompt": "b", "options": {"hidden_states": "last"}}]
    source, output = write_lines(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    async with scripted_engine(echo) as engine:
        with pytest.raises(InvalidRequest, match="logits_processors can't be used in a batch job"):
            await engine.run_batch(source, output, logits_processors=[lambda ids, logits: logits])
        await engine.run_batch(source, output)
    first, second = texts(output)
    assert first == "a" and "hidden_states can't be used in a batch job" in second
