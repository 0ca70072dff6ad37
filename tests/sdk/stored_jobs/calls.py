"""The calls that began the jobs stored here. Never regenerate the files: they stand for what users have stored.

Each folder has a job's input, its first rows, its job file, and the whole output that its release gave.
"""

from decimal import Decimal
from functools import partial
from pathlib import Path

import pandas
from pydantic import BaseModel
from safetensors.torch import load_file


class Price(BaseModel):
    paid: bool
    amount: Decimal


def convert(amount: float, currency: str, rate: float) -> float:
    """Converts an amount to a currency."""
    return amount * rate


ENGINE = {"device": "cpu", "cpu_variant": "portable", "dtype": "float32"}
SHORT = {"max_tokens": 12, "seed": 5}
# The model, the input, and the options of run_batch.
CALLS = {
    "decimal_schema": ("llama", "in.jsonl", {"schema": Price, "max_tokens": 40, "seed": 5}),
    "partial_tool": ("llama", "in.jsonl", {"tools": [partial(convert, rate=1.1)], "chat": True, **SHORT}),
    "cp1252": ("llama", "in.csv", {"keep_columns": True, **SHORT}),
    "cp1252_taken_for_utf8": ("llama", "in.csv", {"keep_columns": True, **SHORT}),
    "misread_header": ("llama", "in.csv", {"keep_columns": True, **SHORT}),
    "fallback_model": ("olmo2", "in.jsonl", {"temperature": 0, **SHORT}),
}

# Of format 2: the input, the output, and the options of run_batch. The model is llama.
FORMAT_2_CALLS = {
    "template": (
        "in.csv",
        "out.jsonl",
        {"template": "Price of {item}?", "system": "Be brief.", "id_column": "sku", "keep_columns": True}
        | {"schema": Price, "max_tokens": 40, "seed": 5},
    ),
    "tools": ("in.jsonl", "out.jsonl", {"tools": [partial(convert, rate=1.1)], "chat": True, "top_k": 9, **SHORT}),
    "parquet": ("in.parquet", "out.parquet", {"keep_columns": True, "logprobs": True, "stop": ["zq"], **SHORT}),
    "adapter": ("in.jsonl", "out.jsonl", {"adapter": "one", **SHORT}),
    "updated_weights": ("in.jsonl", "out.jsonl", SHORT),
    "gguf": ("in.jsonl", "out.jsonl", SHORT),  # the model is llama.gguf
    # Format 3 reads these two inputs differently, and writes CSV under such a name.
    "odd_csv": ("in.csv", "out.csv", {"template": "Say {text}", "keep_columns": True, **SHORT}),
    "odd_jsonl": ("in.jsonl", "out.jsonl", {"column": "text", **SHORT}),
}

# Of formats 3 and 4, each with `grown`, an input that has one more row. `whole` is the output for that one.
FORMAT_3_CALLS = {
    "csv": ("in.csv", "out.jsonl", {"template": "Say {text}", "keep_columns": True, **SHORT}),
    "parquet": ("in.parquet", "out.parquet", {"column": "text", "keep_columns": True, **SHORT}),
}

# Of format 5, in the same form. A folder and a workbook have `grown` beside them too.
FORMAT_5_CALLS = {
    **FORMAT_3_CALLS,
    "workbook": (
        "in.xlsx",
        "out.csv",
        {"template": "{zip} {day} {note:-none}", "sheet": "Orders", "keep_columns": True, "shard": (0, 2), "n": 2}
        | {"date": "2026-01-02", **SHORT},
    ),
    "folder": (
        "in",
        "out.jsonl",
        {"template": "Is {user.name}", "keep_columns": True, "labels": [" a", " b"], "seed": 5},
    ),
}

FRAME_OPTIONS = {"template": "Say {text} {facts.a:-none}", "keep_columns": True, **SHORT}


def frame():
    """The input of format_5/frame."""
    columns = {"text": list("abcdé"), "facts": [{"a": 1}, {"a": [0.5]}, {}, None, {"b": 2}], "raw": [b"\xff"] * 5}
    days = pandas.to_datetime(["2026-01-02", None, "2026-01-04", "2026-01-05", "2026-01-06"])
    return pandas.DataFrame(columns | {"day": days, "score": [1.5, None, 2, 3, 4]}).rename_axis("id")


def prepare_engine(name, engine):
    """What was done to the engine before the job began."""
    if name == "adapter":
        engine.load_adapter("one", Path(__file__).parent / "models/adapter")
    if name == "updated_weights":
        stored = load_file(Path(__file__).parent / "models/llama/model.safetensors")
        engine.update_weights({"model.norm.weight": 2 * stored["model.norm.weight"]})
