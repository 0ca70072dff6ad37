"""How a batch job reads odd and ambiguous input: each row arrives as it was meant, or says what is wrong with it."""

import base64
import json
import os
from pathlib import Path

import numpy
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from openai.types import CreateEmbeddingResponse

from headrace import Engine, InvalidConfig, InvalidRequest
from headrace.sdk.batch.columns import header_names
from headrace.sdk.batch.older_input import OlderTextInput
from headrace.sdk.batch.rows import Input
from headrace.sdk.batch.source import Source
from headrace.sdk.batch.store import Store
from headrace.sdk.framing import Framing
from tests.models.encoders import save_pooled, texts
from tests.sdk.legacy_texts import WESTERN

MODELS = Path(__file__).parent / "stored_jobs/models"
CHAT = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def blocking(tiny):
    with Engine(tiny, device="cpu", threads=1, kv_cache_tokens=1024) as engine:
        yield engine


@pytest.fixture
def run(blocking, tmp_path):
    """Writes an input of this name, runs it, and returns the output's rows in input order."""

    def run(name, content=None, engine=blocking, output=None, **options):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        output = tmp_path / (output or f"{name}.out")
        engine.run_batch(
            tmp_path / name, output, **({"max_tokens": 4, "seed": 1} if engine is blocking else {}) | options
        )
        if output.suffix == ".parquet":
            return pyarrow.parquet.read_table(output).to_pylist()
        if output.suffix in (".csv", ".tsv"):
            separator = "," if output.suffix == ".csv" else "\t"
            return pandas.read_csv(output, sep=separator, dtype=str, keep_default_na=False).to_dict("records")
        return sorted(map(json.loads, output.read_bytes().splitlines()), key=lambda row: row["index"])

    return run


@pytest.fixture
def reviews(run):
    """Returns each row's review, or its error."""

    def reviews(name, content, **options):
        rows = run(name, content, column="review", keep_columns=True, **options)
        return [row["error"] or row.get("review") or row["Review"] for row in rows]

    return reviews


# fmt: off
FILES = {
    "fenced.csv": ("Here it is:\n```csv\nreview,id\na,1\nb,2\n```\nAnything else?\n", ["a", "b"]),
    "fenced.jsonl": ('```json\n{"review": "a"}\n```\n', ["a"]),
    "fence-in-a-cell.csv": ('review\n```\n"x\n```\ny"\n', ["```", "x\n```\ny"]),
    "titled-as-its-column.csv": ("Review\n\nid,Review\n1,a\n2,b\n", ["a", "b"]),
    "padded-title.csv": ("Review,\nid,Review\n1,a\n", ["a"]),
    "empty-rows.csv": ("id,review\n1,a\n,\n\n3,b\n,\n,\n", ["a", "line 3: has no review", "b"]),
    "one-column.csv": ('review\na\n""\n\nb\n', ["a", "line 3: has no review", "line 4: has no review", "b"]),
    "crlf-in-a-cell.csv": ('id,review\r\n1,"a\r\nb\nc"\r\n', ["a\r\nb\nc"]),
    "unquoted-comma.csv": ("id,review,note\n1,a,\n2,b, c,\n3,d,\n", ["a", "line 3: has 4 fields, and the header has 3", "d"]),  # noqa: E501
    "spare-delimiters.csv": ("id,review\n1,a,\n2,b,\n", ["a", "b"]),
    "concatenated.csv": ("id,review\n1,a\n\ufeffid,review\n2,b\n", ["a", "line 3: repeats the header", "b"]),
    "bad-byte-in-a-cell.csv": (b'review\n\xc3\xa9\n"a\xff\nb"\nc\n', ["é", "line 3: is not valid UTF-8", "c"]),
    "indented-code.tsv": ('id\treview\n1\t"if a:\n\tb"\n', ["if a:\n\tb"]),
    "repeated-key.jsonl": ('{"review": "a", "review": "b"}\n', ["line 1: not valid JSON (the key 'review' is repeated)"]),  # noqa: E501
    "other-columns.jsonl": ([{"review": None, "messages": CHAT}, {"review": 7}], ["line 1: has no review", 7]),
    "like-openai.jsonl": ([{"custom_id": "a", "body": {"messages": CHAT}, "review": "b"}], ["b"]),
}
# fmt: on


@pytest.mark.parametrize("name", FILES)
def test_each_row_is_read_as_it_was_meant_or_says_why_not(reviews, name):
    assert reviews(name, FILES[name][0]) == FILES[name][1]


def test_lines_that_are_skipped_are_counted(blocking, tmp_path, caplog):
    (tmp_path / "a.csv").write_text("```\nprompt,id\na,1\n,\n```\nBye\n")
    summary = blocking.run_batch(tmp_path / "a.csv", tmp_path / "out", max_tokens=0)
    assert (summary.rows, summary.skipped) == (1, 3) and "2 lines below" in caplog.text


def test_stray_quotation_marks_in_tsv_fail_their_row_until_the_format_says_what_they_are(reviews):
    content = 'id\treview\n1\t"Big\n2\tit is 27"\n3\tok\n'
    doubted, last = reviews("a.tsv", content)
    assert doubted.startswith("line 2: has a quotation that ends on line 3") and last == "ok"
    assert reviews("b.tsv", content, format="tsv") == ['"Big', 'it is 27"', "ok"]
    assert reviews("a.tsv", content, format="csv", retry_errors=True) == ["Big\n2\tit is 27", "ok"]


@pytest.mark.parametrize("text", ['he said "hi" ok', 'a 5" nail', '"hi"', 'say "hi"', '5", or so', 'C:\\"a"', '5"'])
def test_a_quotation_mark_that_is_escaped_with_a_backslash_fails_its_row(reviews, text):
    escaped = json.dumps(text)  # as Spark writes it
    error, after = reviews("a.csv", f'review,note\n{escaped},"b, c"\nok,d\n')
    assert error.startswith("line 2: escapes a quotation mark with a backslash") and after == "ok"
    assert reviews("d.csv", f"review,note\n{escaped},\n")[0].startswith("line 2: ")
    cells = [text, escaped, "C:\\", '"C:\\"']
    assert reviews("b.csv", pandas.DataFrame({"review": cells, "note": "b, c"}).to_csv(index=False)) == cells
    assert reviews("c.tsv", f"id\treview\n1\t{escaped}\n", format="tsv") == [escaped]


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.parquet"])
def test_what_pandas_keeps_in_a_parquet_files_metadata_is_read(run, tmp_path, output):
    months = pandas.PeriodIndex(["2020-01", "1969-12", "2020-03"], freq="M")
    frame = pandas.DataFrame({"prompt": "a", "month": months, "quarter": months.asfreq("Q")})
    frame.index = pandas.RangeIndex(10, 4, -2, name="id")
    (tmp_path / "parts").mkdir()
    frame[:2].to_parquet(tmp_path / "parts/0.parquet", row_group_size=1)
    frame[2:].to_parquet(tmp_path / "parts/1.parquet")
    rows = run("parts", output=output, keep_columns=True)
    assert [(int(row["id"]), row["month"], row["quarter"]) for row in rows] == [
        (10, "2020-01", "2020Q1"), (8, "1969-12", "1969Q4"), (6, "2020-03", "2020Q1"),
    ]  # fmt: skip


def test_a_range_index_is_counted_across_batches_and_not_given_to_other_rows(run, tmp_path):
    table = pyarrow.table(pandas.DataFrame({"prompt": ""}, index=pandas.RangeIndex(5, 1105, name="id")))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    pyarrow.parquet.write_table(table.slice(7, 1), tmp_path / "b.parquet")
    assert [row["id"] for row in run("a.parquet")] == list(range(5, 1105))
    assert [row["id"] for row in run("b.parquet")] == [None]


def test_another_engines_option_fails_a_request_row_unless_it_is_known_to_be_data(run):
    fields = {"max_completion_tokens": 2, "max_new_tokens": 2, "maxTokens": 2, "n": 3, "do_sample": False}
    fields |= {"sampling_params": {"max_tokens": 2}, "system": "Be brief.", "messages": CHAT}
    rows = [{"prompt": "a", name: value} for name, value in fields.items()]
    for name, row in zip(fields, run("a.jsonl", rows), strict=True):
        assert name in row["error"]
    harmless = [{"prompt": "a", "n": 1, "system": "", "messages": [], "max_new_tokens": None, "topic": "b"}]
    for name, content, options in [
        ("b.jsonl", rows, {"column": "prompt"}),
        ("c.jsonl", rows, {"keep_columns": list(fields)}),
        ("d.jsonl", [{"prompt": "a", "n": 3}], {"keep_columns": True}),
        ("e.jsonl", [{"prompt": "a", "n": 3}], {"id_column": "n"}),
        ("f.jsonl", harmless, {}),
    ]:
        assert {row["error"] for row in run(name, content, **options)} == {None}


def test_a_job_of_an_older_format_reads_only_the_prompt_of_such_a_row(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "a", "messages": CHAT, "max_new_tokens": 2}))
    source = Source(tmp_path / "a.jsonl", None, None, None, Framing(None, None, False), False, None)
    (row,) = OlderTextInput(source).requests(bytearray(1), None)
    assert (row.prompt, row.problem) == ("a", None)


def test_a_parquet_row_with_a_prompt_and_messages_fails(run, tmp_path):
    table = pyarrow.table({"prompt": ["a", "a", None], "messages": [CHAT, None, CHAT]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    both, *others = (row["error"] for row in run("a.parquet"))
    assert "both prompt and messages" in both and others == [None, None]


@pytest.mark.parametrize(
    ("before", "after"), [("utf-8", "cp1252"), ("cp1252", "utf-8"), ("cp1252", "utf-8-sig"), ("utf-8", "utf-16")]
)
def test_a_corrected_input_may_be_saved_in_another_encoding(reviews, before, after):
    text, added = WESTERN["French"][3], " ".join(WESTERN["French"])
    assert reviews("a.csv", f"id;review\n1;{text}\n2;\n".encode(before), encoding=before)[0] == text
    corrected = f"id;review\n1;{text}\n2;{added}\n".encode(after)
    assert reviews("a.csv", corrected, retry_errors=True) == reviews("a.csv", corrected) == [text, added]


def test_another_encoding_may_not_change_a_row_that_has_an_answer(reviews):
    content = "review\nда\n".encode("cp1251")
    first = reviews("a.csv", content, encoding="cp1251")
    with pytest.raises(InvalidConfig, match=r"index 0, which has an answer\. Restore .* read as cp1251") as raised:
        reviews("a.csv", content, encoding="cp1252", retry_errors=True)
    assert "retry_errors" not in str(raised.value)
    assert reviews("a.csv", content + content[7:]) == first * 2


def test_the_advice_on_numerics_is_given_only_where_it_would_help(run, tmp_path):
    run("a.txt", "a")
    job = json.loads((tmp_path / "a.txt.out.job").read_text())
    job["numerics"]["device"] = "cuda"
    (tmp_path / "a.txt.out.job").write_text(json.dumps(job))
    for options, helps in (({}, True), ({"max_tokens": 5}, False)):
        with pytest.raises(InvalidConfig, match="device was 'cuda'") as raised:
            run("a.txt", **options)
        assert ("from the numerics" in str(raised.value)) == helps


def test_an_empty_csv_cell_is_a_null_in_a_template(run):
    rows = run("a.csv", "id,review\n1,good\n2,\n", template="Label: {review}")
    assert [row["error"] for row in rows] == [None, "line 3: The field 'review' is empty"]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1250", "Přesná dodávka, děkuji za ochotu"), ("cp1254", "Kargo çok hızlı geldi, teşekkür ederim")],
)
def test_another_code_page_is_not_taken_for_cp1252(reviews, encoding, text):
    content = f'id,review\n1,"{text}"\n'.encode(encoding)
    with pytest.raises(InvalidRequest, match="encoding="):
        reviews("a.csv", content)
    assert reviews("a.csv", content, encoding=encoding) == [text]


def test_a_utf8_row_among_cp1252_ones_is_not_garbled(reviews):
    text = "Très bon café et une crème délicieuse"
    *usual, odd = reviews("a.csv", b"review\n" + f"{text}\n".encode("cp1252") * 11 + text.encode())
    assert usual == [text] * 11 and odd.startswith("line 13: seems to be UTF-8")


def test_every_column_has_a_name_of_its_own(run):
    assert header_names(["a", "a", "a.1", "", " a"]) == ["a", "a.2", "a.1", "Unnamed: 3", "a.3"]
    (row,) = run("a.csv", ",id,ID,note,note,prompt,\n0,1,2,3,4,a,\n", keep_columns=True)
    assert [row.get(name) for name in ("Unnamed: 0", "id", "ID", "note", "note.1", "Unnamed: 6")] == [*"01234", None]


def test_a_kept_column_has_one_name_in_every_row(run):
    first, second = run("a.jsonl", [{"prompt": "a", "text": 1}, {"prompt": "a", "input_text": 2}], keep_columns=True)
    assert (first["input_text"], second["input_input_text"]) == (1, 2) and "input_text" not in second


def test_numbers_of_mixed_types_stay_exact_in_parquet(run):
    rows = [{"prompt": "a", "id": 2**53 + 1, "x": 1}, {"prompt": "a", "id": 0.5, "x": 1.7e308}]
    written = run("a.jsonl", rows, output="out.parquet", keep_columns=True)
    assert [(row["id"], row["x"]) for row in written] == [(str(2**53 + 1), 1), ("0.5", 1.7e308)]


def test_what_is_no_table_or_is_ambiguous_is_refused_by_name(run, tmp_path):
    table = pyarrow.table({"review": ["a", "b"]})
    table.to_pandas().to_json(tmp_path / "a.json")
    for name, content, cause in [
        ("a.xls", b"\xd0\xcf\x11\xe0", "an .xls workbook"),
        ("a.xlsx", b"PK\x03\x04", "a workbook"),
        ("a.json", None, "one JSON document"),
        ("b.json", '{\n"rows": [{"review": "b"}]}', "one JSON document"),
        ("a.csv", "review,review\na,b\n", "2 columns named 'review'"),
        ("a.jsonl", [{"Review": "a", "REVIEW": "b"}], "2 columns named 'review'"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            run(name, content, template="Say {review}")
    with pytest.raises(InvalidRequest, match="field 'note'"):
        run("b.jsonl", [{"prompt": "a"}], keep_columns=["note"])
    assert not list(tmp_path.rglob("*.out*"))


def test_a_request_row_takes_every_option_and_a_data_row_only_those_under_options(run):
    request = {"prompt": "a", "grammar": 'start: "xy"'}
    by_grammar, by_adapter, misspelled = run(
        "a.jsonl", [request, {"prompt": "a", "adapter": "none"}, {"prompt": "a", "options": {"max_token": 1}}]
    )
    assert by_grammar["text"] == "xy" and "No adapter named 'none'" in by_adapter["error"]
    assert "did you mean max_tokens" in misspelled["error"]
    data = [
        {"q": "a", "max_tokens": 1, "priority": "high", "options": {"A": "yes"}},
        {"q": "a", "options": {"max_tokens": 2}},
        {"q": "a", "options": {"max_tokens": 2, "temprature": 0}},
    ]
    for name, options in (("b.jsonl", {"column": "q"}), ("c.jsonl", {"template": "{q}"})):
        rows = run(name, data, ignore_eos=True, **options)
        assert [row["usage"]["completion_tokens"] for row in rows] == [4, 2, 0] and "temprature" in rows[2]["error"]


def test_only_a_requests_prompt_spells_control_tokens(run):
    rows = [{"prompt": "<|im_end|>", "custom_id": "a", "body": "text"}]
    assert run("a.jsonl", rows)[0]["usage"]["prompt_tokens"] == 1
    assert run("b.jsonl", rows, column="prompt")[0]["usage"]["prompt_tokens"] > 1


def test_null_padding_in_parquet_is_not_part_of_a_prompt(run, blocking, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"facts": [{"a": 1}, {"b": 2}]}), tmp_path / "a.parquet")
    counts = [row["usage"]["prompt_tokens"] for row in run("a.parquet", template="{facts}")]
    assert counts == [len(blocking.tokenize(text)) for text in ('{"a": 1}', '{"b": 2}')]


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.parquet"])
def test_the_prompts_top_logprobs_are_written(run, blocking, output):
    options = {"max_tokens": 0, "prompt_logprobs": True, "top_logprobs": 2}
    written = run("a.txt", "abc", output=output, **options)[0]["prompt_top_logprobs"]
    expected = json.dumps(blocking.generate("abc", **options).prompt_top_logprobs)
    assert (json.dumps(written) if output == "out.jsonl" else written) == expected != "null"


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.tsv", "out.parquet"])
def test_only_a_failed_row_can_be_corrected(run, output):
    def rows(*prompts):
        return [{"id": f"={number}", "prompt": prompt} for number, prompt in enumerate(prompts)]

    first = run("a.jsonl", rows("a", None, "c"), output=output)
    assert [bool(row["error"]) for row in first] == [False, True, False]
    for changed, retries, index in ((rows("a", "b", "c"), False, 1), (rows("a", "b", "x"), True, 2)):
        with pytest.raises(InvalidConfig, match=f"other content in the row with index {index}"):
            run("a.jsonl", changed, output=output, retry_errors=retries)
    corrected = run("a.jsonl", rows("a", "b", "c", "d"), output=output, retry_errors=True)
    unbroken = run("b.jsonl", rows("a", "b", "c", "d"), output=f"other-{output}")
    assert [row | {"usage": 0} for row in corrected] == [row | {"usage": 0} for row in unbroken]


@pytest.mark.parametrize("moment", [(Input, "requests"), (Store, "sync")], ids=["before its rows", "after them"])
@pytest.mark.parametrize("order", [[2, 1, 0], [0, 1]], ids=["reordered", "shortened"])
@pytest.mark.parametrize(("name", "output"), [("a.parquet", "out.parquet"), ("a.csv", "out.csv")])
def test_an_input_that_changes_while_the_job_runs_is_never_joined_to_its_answers(
    run, tmp_path, monkeypatch, moment, order, name, output
):
    def write(order):
        frame = pandas.DataFrame({"id": [1, 2, 3], "prompt": ["a", "bb", "ccc"]}).iloc[order]
        (frame.to_csv if name == "a.csv" else frame.to_parquet)(tmp_path / "next", index=False)
        os.replace(tmp_path / "next", tmp_path / name)

    write([0, 1, 2])
    method = getattr(*moment)
    with monkeypatch.context() as patch, pytest.raises(InvalidConfig, match="changed while the job ran"):
        patch.setattr(*moment, lambda *arguments: (write(order), method(*arguments))[1])
        run(name, output=output)
    assert not (tmp_path / output).exists()
    write([0, 1, 2])
    resumed, unbroken = run(name, output=output), run(name, output=f"other-{output}")
    assert [(row["id"], row["text"]) for row in resumed] == [(row["id"], row["text"]) for row in unbroken]


def test_a_csv_output_is_safe_in_a_spreadsheet_and_keeps_a_column_that_someone_added(run, tmp_path):
    cells = ["=1+1", " @a", "-a", "+1", "\tx", "'=a", "-1.5", "'tis"]
    rows = [{"prompt": "a", "=note": cell} for cell in cells]
    written = run("a.jsonl", rows, output="out.csv", keep_columns=True, choices=["=A1"])
    assert [row["'=note"] for row in written] == [*(f"'{cell}" for cell in cells[:6]), *cells[6:]]
    assert {row["text"] for row in written} == {"'=A1"} and sorted(tmp_path.glob("*.rows")) == []
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbfindex,id,text,")
    pandas.DataFrame(written).assign(checked="yes").to_csv(tmp_path / "out.csv", index=False)
    *kept, new = run("a.jsonl", [*rows, rows[0]], output="out.csv", keep_columns=True, choices=["=A1"])
    assert kept == [row | {"checked": "yes"} for row in written] and new["checked"] == ""
    pandas.DataFrame(written[::-1]).to_csv(tmp_path / "out.csv", index=False)
    with pytest.raises(InvalidConfig, match="not this job's"):
        run("a.jsonl", output="out.csv", keep_columns=True, choices=["=A1"])


def test_an_openai_rows_model_chooses_the_adapter(run):
    def rows(*models):
        body = {"prompt": "The", "temperature": 0, "max_tokens": 8}
        return [{"custom_id": "a", "url": "/v1/completions", "body": body | {"model": model}} for model in models]

    def text(row):
        return row["response"]["body"]["choices"][0]["text"]

    with Engine(MODELS / "llama", device="cpu", threads=1, adapters={"one": MODELS / "adapter"}) as engine:
        base, adapted = (engine.generate("The", temperature=0, max_tokens=8, adapter=it).text for it in (None, "one"))
        first, second, unknown = run("a.jsonl", rows(engine.model, "one", "two"), engine)
        assert (text(first), text(second)) == (base, adapted) and base != adapted
        assert (unknown["response"]["status_code"], unknown["error"]["code"]) == (404, "model_not_found")
        engine.load_adapter("two", MODELS / "adapter")
        retried = run("a.jsonl", engine=engine, retry_errors=True)[2]
        assert (text(retried), retried["response"]["body"]["model"]) == (adapted, "two")


def test_an_openai_batch_of_embeddings_is_answered_in_openais_format(run, tmp_path):
    many = texts(*range(1, 41))
    bodies = [{"input": many[3]}, {"input": many, "dimensions": 8}, {"input": many[5], "encoding_format": "base64"}]
    bodies += [{"input": "a", "dimensions": 9999}, {"input": ["a", "a " * 9999]}]
    rows = [{"custom_id": str(number), "url": "/v1/embeddings", "body": body} for number, body in enumerate(bodies)]
    rows.append({"custom_id": "5", "url": "/v1/chat/completions", "body": {"messages": CHAT}})
    with Engine(save_pooled("bert", tmp_path / "model"), device="cpu", threads=1) as engine:
        written = run("a.jsonl", rows, engine)
        whole, short = engine.embed(many), engine.embed(many, dimensions=8)
        (kept,) = run("b.jsonl", [{"prompt": "a", "response": "yes"}], engine, embed=True, keep_columns=True)
    one, several = (CreateEmbeddingResponse.model_validate(row["response"]["body"]) for row in written[:2])
    assert one.data[0].embedding == whole[3].tolist() and [each.embedding for each in several.data] == short.tolist()
    packed = base64.b64decode(written[2]["response"]["body"]["data"][0]["embedding"])
    assert numpy.array_equal(numpy.frombuffer(packed, numpy.float32), whole[5])
    for row, cause in zip(written[3:], ("dimensions must be", "tokens", "all generate or all embed"), strict=True):
        assert cause in row["error"]["message"] and row["custom_id"] == str(row["index"])
    assert kept["response"] == "yes"


def test_a_partition_keeps_its_leading_zeros(run, tmp_path):
    table = pyarrow.table({"prompt": ["a", "b", "c"], "zip": ["00501", "10001", None], "year": [0, 2026, 2026]})
    pyarrow.parquet.write_to_dataset(table, tmp_path / "parts", partition_cols=["zip", "year"])
    rows = run("parts", keep_columns=True)
    assert [{name: row[name] for name in table.column_names} for row in rows] == table.to_pylist()
