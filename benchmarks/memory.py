"""Measured memory against the plan and the limit. Each measurement has a process of its own. Linux only."""

import json
import random
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.peers import HYBRID, MODELS, SMALL, Peers, call
from headrace import Engine
from headrace.sizes import format_size


def resident(field: str = "VmRSS") -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def full_cache(model: str, options: str) -> None:
    import headrace.engine.runtime.loading  # noqa: F401  (the limit counts what the process gains beyond its imports)

    before = resident()
    with Engine(model, **json.loads(options)) as engine:
        plan, loading, words = engine.plan, resident("VmHWM") - before, random.Random(0)
        count = max(plan.max_running, plan.kv_cache_tokens // 32)
        prompts = [words.choices(range(100, 9000), k=plan.kv_cache_tokens * 11 // 10 // count) for _ in range(count)]
        engine.generate_many(prompts, max_tokens=6, ignore_eos=True, temperature=1, top_p=0.9)
        peak = resident("VmHWM") - before
        engine.generate("A number:", regex="[0-9]+", max_tokens=4)
        with_grammar = resident("VmHWM") - before
    print(
        f"{Path(model).name} {options}: {format_size(plan.weights_bytes)} of weights took {format_size(loading)} to "
        f"load. The plan is {plan.total_bytes / plan.memory_limit:.1%} of the limit. A full cache peaks at "
        f"{peak / plan.total_bytes:.1%} of the plan, and at {with_grammar / plan.total_bytes:.1%} with a grammar."
    )


def long_map(model: str) -> None:
    with Engine(model, kv_cache_tokens=4096) as engine:
        prompts = (f"Prompt number {n}" for n in range(100_000))
        for count, _ in enumerate(engine.map(prompts, max_tokens=2, ordered=True), 1):
            if count in (10_000, 100_000):
                print(f"map, after {count:,} prompts: {resident() / 2**20:.1f} MiB")


def parquet_job(model: str, source: str) -> None:
    with Engine(model, kv_cache_tokens=4096) as engine:
        options = {"template": "{key}", "id_column": "key", "keep_columns": True, "max_tokens": 1}
        summary = engine.run_batch(source, f"{source}-answers.parquet", **options)
    print(f"Parquet, {summary.rows:,} rows in {summary.seconds:.0f} s: a peak of {resident('VmHWM') / 2**20:.1f} MiB")


def tables(model: Path) -> None:
    import pyarrow.parquet

    for count in (100_000, 1_000_000):
        rows = {"key": range(count), "text": [f"Review number {n}, and a few more words." for n in range(count)]}
        pyarrow.parquet.write_table(pyarrow.table(rows), source := model / f"{count}.parquet")
        print(call(sys.executable, "-m", __spec__.name, "parquet_job", model, source), end="", flush=True)


def main() -> None:
    from tests.checkpoints import save_random

    for model, options in (
        (SMALL, {"memory_limit": "512MiB"}),
        (SMALL, {"memory_limit": "320MiB", "quantization": "int4", "kv_dtype": "int8"}),
        (Peers().model(MODELS[1]), {"memory_limit": "1088MiB", "quantization": "int4"}),
        (Peers().model(HYBRID), {"memory_limit": "1000MiB", "quantization": "int4"}),
    ):
        print(call(sys.executable, "-m", __spec__.name, "full_cache", model, json.dumps(options)), end="")
    with tempfile.TemporaryDirectory() as folder:
        print(call(sys.executable, "-m", __spec__.name, "long_map", save_random("llama", Path(folder))), end="")
        tables(Path(folder))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (full_cache, long_map, parquet_job)}
    parts[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] else main()
