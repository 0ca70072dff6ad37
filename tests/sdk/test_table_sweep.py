"""Random tables, written by pandas, polars and pyarrow in every format, must come through a batch job whole.

Set HEADRACE_TABLES to the number of tables for each writer, for a longer sweep.
"""

import csv
import datetime
import io
import json
import os
import random
import re

import polars
import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest

from headrace import Engine
from headrace.sdk.session import Session

TABLES = int(os.environ.get("HEADRACE_TABLES", "6"))
FRAGMENTS = [
    "good", "Café", "日本", "😎", " ", ",", ";", "\t", "|", '"', '""', "'", "\n", "\r\n", "\n\n", "\\", "\\n", "{id}",
    "```", "#", "NA", "null", "007", "=1+1", "-", "@", "\u2028", "\x85", "\x0c", "\x00", "a\rb", "<|im_end|>",
]  # fmt: skip
NAMES = [
    "note", "Note", "ID", "text", "index", "error", "usage", "response", "body", "custom_id", "messages", "prompt",
    "temperature", "choices", "max_tokens", "stop", "options", "adapter", "a.b", "a b", "a,b", 'a"b', "=a", "é",
]  # fmt: skip
ANSWER_FIELDS = {"text", "index", "error", "usage"}


def text(rng):
    return "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 4)))


FLAT = [
    text,
    lambda rng: rng.choice([0, -5, 31, 2**53 + 1]),
    lambda rng: rng.choice([0.5, -1e-7, 1.7e308]),
    lambda rng: rng.random() < 0.5,
    lambda rng: datetime.date(2026, 1, rng.randint(1, 28)),
]
NESTED = [lambda rng: [text(rng), text(rng)], lambda rng: {rng.choice("AB"): text(rng)}]


def random_table(rng, is_flat):
    count = rng.randint(1, 7)

    def column(make):
        return [None if rng.random() < 0.2 else make(rng) for _ in range(count)]

    columns = {"review": pyarrow.array(column(text), pyarrow.string())}
    if rng.random() < 0.7:
        columns["id"] = rng.choice([[f"00{n}" for n in range(count)], [2**60 + n for n in range(count)]])
    names = [name for name in NAMES if name != "ID" or "id" in columns]
    for name in rng.sample(names, rng.choice([0, 1, 4])):
        columns[name] = column(rng.choice(FLAT if is_flat else FLAT + NESTED))
    return pyarrow.table(dict(rng.sample(list(columns.items()), len(columns))))


def as_pandas(table):
    return table.to_pandas(integer_object_nulls=True)


def write_folder(table, path):
    path.mkdir()
    (path / "README.md").write_text("# A card\n")
    for number in range(0, len(table), 3):
        pyarrow.parquet.write_table(table[number : number + 3], path / f"part-{number}.parquet")


WRITERS = {
    "pandas.csv": lambda table, path: as_pandas(table).to_csv(path, index=False),
    "pandas-index.csv": lambda table, path: as_pandas(table).to_csv(path, encoding="utf-8-sig", lineterminator="\r\n"),
    "pandas-quoted.csv": lambda table, path: as_pandas(table).to_csv(path, index=False, quoting=csv.QUOTE_ALL),
    "pandas.tsv": lambda table, path: as_pandas(table).to_csv(path, index=False, sep="\t"),
    "pandas.jsonl": lambda table, path: as_pandas(table).to_json(path, orient="records", lines=True, date_format="iso"),
    "pandas.parquet": lambda table, path: as_pandas(table).to_parquet(path),
    "polars.csv": lambda table, path: polars.from_arrow(table).write_csv(path),
    "polars-semicolons.csv": lambda table, path: polars.from_arrow(table).write_csv(path, separator=";"),
    "polars.jsonl": lambda table, path: polars.from_arrow(table).write_ndjson(path),
    "polars.parquet": lambda table, path: polars.from_arrow(table).write_parquet(path),
    "pyarrow.csv": pyarrow.csv.write_csv,
    "pyarrow.parquet": lambda table, path: pyarrow.parquet.write_table(table, path, row_group_size=2),
    "pyarrow-folder": write_folder,
}


def read_csv(path, delimiter=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        # Some versions of the csv module refuse a NUL, and write a lone \r that they can't read back.
        content = file.read().replace("\0", "\ue000").replace("\rb", "\ue001b")
    records = csv.reader(io.StringIO(content, newline=""), delimiter=delimiter)
    header, *rows = ([cell.translate({0xE000: 0, 0xE001: "\r"}) for cell in record] or [""] for record in records)
    return [dict(zip(header, row, strict=True)) for row in rows]


def stored_rows(path, table):
    """Returns the cells that a written file has, as the standard library reads them."""
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    if path.suffix not in (".csv", ".tsv"):
        return table.to_pylist()
    rows = read_csv(path, "\t" if path.suffix == ".tsv" else ";" if "semicolons" in path.name else ",")
    return [{name or "Unnamed: 0": cell for name, cell in row.items()} for row in rows]


def output_rows(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    if path.suffix == ".jsonl":
        return sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda row: row["index"])

    def unescaped(cell):
        assert not re.match(r"[=+@\t\r]|-(?![0-9])", cell), "a spreadsheet would run this cell"
        return cell[1:] if re.match(r"'+([\t\r]|\s*[=+\-@])", cell) else cell

    return [{unescaped(name): unescaped(cell) for name, cell in row.items()} for row in read_csv(path)]


def in_output(value, output):
    """Returns a cell's value as an output of this format holds it."""
    if isinstance(value, datetime.date) and output.suffix != ".parquet":
        return value.isoformat()
    if output.suffix == ".csv" and not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    return value


def without_nulls(value):
    return {key: each for key, each in value.items() if each is not None} if isinstance(value, dict) else value


@pytest.fixture(scope="module")
def blocking(tiny):
    with Engine(tiny, device="cpu", threads=1, kv_cache_tokens=1024) as engine:
        yield engine


@pytest.fixture
def submitted(monkeypatch):
    """The tickets that the engine was given, by index."""
    tickets, submit = {}, Session.submit
    monkeypatch.setattr(Session, "submit", lambda self, it: (tickets.update({it.task.index: it}), submit(self, it)))
    return tickets


def check_prompts(engine, tickets, prompts):
    assert sorted(tickets) == [index for index, prompt in enumerate(prompts) if prompt], "the rows that were run"
    for index, ticket in tickets.items():
        ids, params = ticket.result.prompt_token_ids, ticket.task.params
        assert engine.detokenize(ids) == prompts[index], "a prompt"
        assert engine.tokenize("<|im_end|>")[-1] not in ids, "a cell became a control token"
        assert params.model_fields_set <= {"max_tokens", "priority", "seed"} and params.max_tokens == 0, "an option"


@pytest.mark.parametrize("seed", range(TABLES))
@pytest.mark.parametrize("writer", WRITERS)
def test_every_row_and_cell_of_a_file_arrives(blocking, submitted, tmp_path, writer, seed):
    rng = random.Random(f"{writer} {seed}")
    source, output = tmp_path / writer, tmp_path / f"out.{('jsonl', 'parquet', 'csv')[seed % 3]}"
    table = random_table(rng, is_flat=source.suffix in (".csv", ".tsv"))
    WRITERS[writer](table, source)
    frame, options = rng.choice([("{}", {"column": "review"}), ("Say {}.", {"template": "Say {review}."})])
    summary = blocking.run_batch(source, output, keep_columns=True, max_tokens=0, **options)

    stored, written = stored_rows(source, table), output_rows(output)
    reviews = table["review"].to_pylist()
    # Only delimiters at a file's end can't be told from a spreadsheet's padding. The summary counts those lines.
    assert len(written) + summary.skipped == len(reviews), "the count of rows"
    assert not any(cell for row in stored[len(written) :] for cell in row.values()), "a row with content is missing"
    check_prompts(blocking, submitted, [review and frame.format(review) for review in reviews])
    for index, (row, cells, review) in enumerate(zip(written, stored, reviews)):
        assert int(row["index"]) == index and bool(row["error"]) == (review is None), "an error"
        assert review or re.search(r"has no review|'review' is empty", row["error"]), "the cause"
        for name, value in cells.items():
            kept = row[f"input_{name}" if name in ANSWER_FIELDS else name]
            assert without_nulls(kept) == without_nulls(in_output(value, output)), "a kept cell"


FRAMES = {"pandas": as_pandas, "polars": polars.from_arrow, "pyarrow": lambda table: table}


@pytest.mark.parametrize("kind", FRAMES)
def test_every_row_of_a_frame_arrives(blocking, submitted, kind):
    for seed in range(TABLES):
        table = random_table(random.Random(seed), is_flat=False)
        id_column = "id" if "id" in table.column_names else None
        results = blocking.generate_many(FRAMES[kind](table), template="<{review}>", id_column=id_column, max_tokens=0)
        check_prompts(blocking, submitted, [each and f"<{each}>" for each in table["review"].to_pylist()])
        assert [each.id for each in results] == [row.get("id") for row in table.to_pylist()]
        submitted.clear()
