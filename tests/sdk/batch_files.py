"""What the tests of batch jobs share: a script whose replies show what was asked, and readers of outputs."""

import csv
import json
import re

import pyarrow.parquet

from headrace import InvalidRequest

OUTPUTS = ["out.jsonl", "out.csv", "out.parquet"]


def echo(request):
    return request.prompt


def echo_with_seed(request):
    return InvalidRequest("refused") if "bad" in request.prompt else f"{request.prompt} {request.params.seed}"


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    """Returns an output's rows in input order, without their cached tokens, which depend on what ran before."""
    if path.suffix == ".parquet":
        rows = pyarrow.parquet.read_table(path).to_pylist()
    elif path.suffix == ".csv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [{name: _csv_value(name, cell) for name, cell in row.items()} for row in csv.DictReader(file)]
    else:
        lines = re.sub(r'"cached_tokens": \d+', '"cached_tokens": 0', path.read_text()).splitlines()
        rows = sorted(map(json.loads, lines), key=lambda row: (row["index"], row.get("sample")))
    for row in rows:
        row.get("usage", {}).pop("cached_tokens", None)
    return rows


def _csv_value(name, cell):
    is_json = re.fullmatch("index|sample|usage|probabilities|logprob|tokens|is_greedy|(prompt_)?token_ids", name)
    return json.loads(cell) if cell and is_json else cell or None


def texts(path):
    return [row["error"] or row["text"] for row in read_rows(path)]
