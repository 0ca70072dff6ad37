"""Measures what an agent service relies on: the disk cache, tenants, several engines, and the scripted engine."""

import argparse
import asyncio
import itertools
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.interleaved import REPEATS, seconds, spread
from benchmarks.peers import SMALL
from headrace import AsyncEngine, Engine, Request, SamplingParams
from headrace.sdk.bench.workloads import mix

VOCABULARY = 49_152
OPTIONS = {"device": "cpu", "speculation": "off", "progress": False}
_seeds = itertools.count()
_SCRIPTED = """
import asyncio, time
started = time.perf_counter()
from headrace.testing import scripted_engine

async def main():
    async with scripted_engine(["Hello."]) as engine:
        await engine.generate([{"role": "user", "content": "Hi"}])
    print(time.perf_counter() - started)

asyncio.run(main())
"""


def random_prompt(tokens: int) -> list[int]:
    return random.Random(next(_seeds)).choices(range(100, VOCABULARY), k=tokens)


def chat_mix(engine: Engine, requests: int, seed: int) -> None:
    turns = (turn for (turn,) in mix("chat", VOCABULARY, requests, seed))
    chats = [Request(turn.tokens, SamplingParams(max_tokens=turn.output)) for turn in turns]
    engine.generate_many(chats, ignore_eos=True, temperature=0, cache_salt=str(next(_seeds)))


def restart() -> None:
    rounds = []
    for _ in range(REPEATS):
        prefix, times = random_prompt(4000), []
        with tempfile.TemporaryDirectory() as folder:
            for _ in ("computed", "read"):
                with Engine(SMALL, disk_cache=folder, **OPTIONS) as engine:
                    times.append(seconds(partial(engine.generate, prefix + random_prompt(20), max_tokens=1)))
        rounds.append(times)
    computed, read = map(statistics.median, zip(*rounds))
    print(f"First token after a 4,000-token prefix: {computed:.2f} s, and {read:.3f} s after a restart")
    print(f"  times sooner: {spread([first / second for first, second in rounds])}", flush=True)


def writing() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Engine(SMALL, disk_cache=folder, **OPTIONS) as writer,
        Engine(SMALL, **OPTIONS) as plain,
    ):
        rounds = [[seconds(partial(chat_mix, each, 16, seed)) for each in (plain, writer)] for seed in range(10)]
    print(f"Throughput kept while writing: {spread([first / second for first, second in rounds[1:]])}", flush=True)


def two_engines() -> None:
    with Engine(SMALL, **OPTIONS) as first, Engine(SMALL, **OPTIONS) as second, ThreadPoolExecutor(2) as threads:
        for requests in (1, 16):
            ratios = []
            for seed in range(6):
                run = partial(chat_mix, requests=requests, seed=seed)
                in_turn = seconds(partial(run, first)) + seconds(partial(run, second))
                ratios.append(in_turn / seconds(lambda run=run: list(threads.map(run, (first, second)))))
            print(f"Two engines at once over in turn, {requests} requests each: {spread(ratios[1:])}", flush=True)


async def _tenants() -> None:
    async with AsyncEngine(SMALL, **OPTIONS) as engine:

        async def ask(tenant: str) -> float:
            reply = await engine.generate(random_prompt(32), max_tokens=32, ignore_eos=True, tenant=tenant)
            return reply.timings.total

        flood = [asyncio.ensure_future(ask("flood")) for _ in range(10_000)]
        await flood[engine.plan.max_running]
        began, finished = time.perf_counter(), engine.stats().finished
        other = statistics.median([await ask("other") for _ in range(REPEATS)])
        rate = (engine.stats().finished - finished) / (time.perf_counter() - began)
        for each in flood:
            each.cancel()
        print(f"Behind 10,000 requests, another tenant's takes {other:.1f} s.")
        print(
            f"  One of those takes {engine.plan.max_running / rate:.1f} s once it runs, and all {10_000 / rate:.0f} s."
        )


def tenants() -> None:
    asyncio.run(_tenants())


def scripted() -> None:
    times = [float(subprocess.check_output([sys.executable, "-c", _SCRIPTED])) for _ in range(REPEATS + 1)]
    print(f"Seconds from importing the scripted engine to its first reply: {spread(times[1:])}")


def main() -> None:
    parts = {each.__name__: each for each in (restart, writing, two_engines, tenants, scripted)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
