"""What a batch job costs for each short row, and its peak memory, with a back end that does no arithmetic.

Each job runs in a process of its own. The peer is `map` over the same prompts, which reads and writes no file.
"""

import argparse
import asyncio
import json
import multiprocessing
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
import pyarrow
import pyarrow.csv
import pyarrow.parquet

import headrace
from benchmarks.host import idle_engine
from benchmarks.peers import SMALL

OPTIONS = {"template": "Label this review: {text}", "max_tokens": 1, "seed": 1}
WARM_UP_ROWS, SHARDS = 2000, 4


class Cost(NamedTuple):
    microseconds: float  # of CPU time for a row, over all threads
    growth: float  # MiB by which the resident memory's peak exceeds its value at the start


def rows(count: int) -> Iterator[dict[str, object]]:
    return ({"id": number, "text": f"Order {number} came late, but it works."} for number in range(count))


def write_input(path: Path, count: int) -> None:
    if path.suffix == ".jsonl":
        with path.open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows(count))
    else:
        write = pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table
        write(pyarrow.Table.from_pylist(list(rows(count))), path)


async def measure(work: Callable[[], Awaitable[object]], count: int) -> Cost:
    process, is_over = psutil.Process(), threading.Event()
    peak = before = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not is_over.wait(0.02):
            peak = max(peak, process.memory_info().rss)

    watcher, started = threading.Thread(target=watch), time.process_time()
    watcher.start()
    try:
        await work()
    finally:
        is_over.set()
        watcher.join()
    return Cost(1e6 * (time.process_time() - started) / count, (peak - before) / 2**20)


async def run_case(model: str, case: str, folder: Path, count: int) -> Cost:
    async with idle_engine(model) as (engine, idle):
        idle.seconds = 0.008  # so that rows gather into steps, as they do before a real device

        async def work(size: int) -> None:
            if case == "map":
                async for result in engine.map(rows(size), **OPTIONS):
                    assert not result.error
                return
            if case == "merge":
                summary = headrace.merge(str(folder / f"{size}-shard-*"), folder / f"{size}-merged.jsonl")
            else:
                files = (folder / f"{size}.{case}", folder / f"{size}-out.{case}")
                summary = await engine.run_batch(*files, keep_columns=True, **OPTIONS)
            assert (summary.rows, summary.errors) == (size, 0)

        await work(WARM_UP_ROWS)
        return await measure(lambda: work(count), count)


def run_in_process(model: str, case: str, folder: Path, count: int) -> Cost:
    return asyncio.run(run_case(model, case, folder, count))


def split_into_shards(folder: Path, count: int) -> None:
    """Divides the output of the JSON Lines job, which saves running its rows again."""
    job = json.loads((folder / f"{count}-out.jsonl.job").read_text())
    survey = {"kept_columns": ["text"], "has_options": True, "has_chats": False, "openai_url": None}
    for number in range(SHARDS):
        own = job | {"task": {"shard": [number, SHARDS]}, "survey": survey, "template_reads_date": False}
        (folder / f"{count}-shard-{number}.job").write_text(json.dumps(own))
        with (folder / f"{count}-out.jsonl").open() as lines, (folder / f"{count}-shard-{number}").open("w") as shard:
            shard.writelines(line for line in lines if json.loads(line)["index"] % SHARDS == number)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--cases", nargs="+", default=["map", "jsonl", "merge", "csv", "parquet"])
    arguments = parser.parse_args()
    print("| Case | Rows | µs for a row | Growth of memory, MiB |\n|---|--:|--:|--:|")
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for case in arguments.cases:
                for size in (WARM_UP_ROWS, count):
                    if case == "merge":
                        split_into_shards(folder, size)
                    elif case != "map":
                        write_input(folder / f"{size}.{case}", size)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    cost = pool.submit(run_in_process, arguments.model, case, folder, count).result()
                print(f"| {case} | {count:,} | {cost.microseconds:.0f} | {cost.growth:.0f} |", flush=True)


if __name__ == "__main__":
    main()
