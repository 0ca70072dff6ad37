"""Multiplies each size that a user controls by ten, and reports how the CPU time and Python's peak memory grow."""

import argparse
import json
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import pyarrow
import pyarrow.csv
import pyarrow.parquet

import headrace
from headrace import Engine
from tests.checkpoints import save_random
from tests.models.encoders import save_pooled

SUPERLINEAR = 20  # twice what linear growth gives, which leaves room for noise and caches
ASK = [{"role": "user", "content": "Go on."}]
Case = Callable[[int], object]


def words(count: int) -> list[str]:
    """They differ on every call, so that no cache of grammars or prefixes answers."""
    stem = uuid4().hex[:6]
    return [f"w{stem}{number}" for number in range(count)]


def turns(count: int) -> list[dict[str, Any]]:
    return [{"role": role, "content": word} for word in words(count) for role in ("assistant", "user")]


def calls(count: int) -> list[dict[str, Any]]:
    ids = words(count)
    made = [{"id": each, "type": "function", "function": {"name": "f", "arguments": "{}"}} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "content": "Done."} for each in reversed(ids)]
    return [*ASK, {"role": "assistant", "content": "", "tool_calls": made}, *results]


def fields(count: int) -> dict[str, Any]:
    names = words(count)
    return {"type": "object", "properties": {name: {"type": "integer"} for name in names}, "required": names}


def requests(engine: Engine) -> dict[str, tuple[int, Case]]:
    one, ask = partial(engine.generate, max_tokens=1), partial(engine.generate, ASK, max_tokens=4)
    post = partial(headrace.openai_client(engine, blocking=True).post, "/chat/completions", cast_to=object)
    return {
        "characters in a prompt": (50_000, lambda n: one("word " * (n // 5), truncate=True)),
        "messages": (300, lambda n: engine.tokenize(ASK + turns(n))),
        "messages to truncate": (300, lambda n: one(ASK + turns(n), truncate=True)),
        "parts in a message": (
            1000,
            lambda n: engine.tokenize([{"role": "user", "content": [{"type": "text", "text": w} for w in words(n)]}]),
        ),
        "parallel calls": (100, lambda n: engine.tokenize(calls(n))),
        "tools": (50, lambda n: engine.tokenize(ASK, tools=[{"name": w, "parameters": fields(2)} for w in words(n)])),
        "fields in a schema": (100, lambda n: ask(schema=fields(n))),
        "choices": (300, lambda n: ask(choices=words(n))),
        "stop strings": (20, lambda n: ask(stop=words(n))),
        "bad words": (100, lambda n: ask(bad_words=words(n))),
        "streamed tokens": (200, lambda n: list(engine.stream(ASK, max_tokens=n, ignore_eos=True, stop="never"))),
        "samples": (100, lambda n: engine.sample(ASK, n, max_tokens=1)),
        "labels": (100, lambda n: engine.classify(ASK, words(n))),
        "prompts in a list": (300, lambda n: engine.generate_many(words(n), max_tokens=1)),
        "messages over HTTP": (300, lambda n: post(body={"messages": turns(n), "max_tokens": 1, "truncate": True})),
    }


def tables(engine: Engine, folder: Path) -> dict[str, tuple[int, Case]]:
    def job(suffix: str, rows: int = 1, columns: int = 1, cell: int = 1) -> None:
        data = {"prompt": ["a"] * rows} | {f"c{number}": ["x" * cell] * rows for number in range(columns)}
        table, path = pyarrow.table(data), folder / f"{uuid4().hex}{suffix}"
        if suffix == ".jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
        else:
            (pyarrow.csv.write_csv if suffix == ".csv" else pyarrow.parquet.write_table)(table, path)
        engine.run_batch(path, f"{path}.out{suffix}", keep_columns=True, max_tokens=1)

    sizes = {"rows": ("rows", 200), "columns": ("columns", 300), "characters in a cell": ("cell", 300_000)}
    return {
        f"{title} of {suffix}": (size, lambda n, suffix=suffix, name=name: job(suffix, **{name: n}))
        for suffix in (".csv", ".jsonl", ".parquet")
        for title, (name, size) in sizes.items()
    }


def cost(case: Case, size: int) -> tuple[float, int]:
    started = time.process_time()
    case(size)
    seconds = time.process_time() - started
    tracemalloc.start()
    case(size)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name has this text")
    only, options = parser.parse_args().only, {"device": "cpu", "threads": 1, "progress": False}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = save_random("llama", folder / "chat", max_position_embeddings=2560)
        reranker = save_pooled("bert", folder / "reranker", reranks=True)
        with Engine(model, **options) as engine, Engine(reranker, **options) as ranker:
            cases = requests(engine) | tables(engine, folder)
            cases["documents and query"] = (100, lambda n: ranker.rerank("q " * 100 * n, words(n), truncate=True))
            print("| Size | From | CPU time at ten times | Peak memory at ten times |\n|---|--:|--:|--:|")
            for title, (size, case) in cases.items():
                if only in title:
                    case(size)  # which does the imports
                    ratios = [large / small for small, large in zip(cost(case, size), cost(case, 10 * size))]
                    cells = (f"{ratio:.1f}×{' (superlinear)' if ratio > SUPERLINEAR else ''}" for ratio in ratios)
                    print(f"| {title} | {size:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
