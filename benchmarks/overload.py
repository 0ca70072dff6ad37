"""What overload and the engine's own Python cost."""

import asyncio
import time
from itertools import pairwise
from typing import Any

from benchmarks.peers import SMALL
from headrace import AsyncEngine
from headrace.sdk.bench.workloads import mix
from headrace.sizes import round_up
from tests.support import step_loop

VOCABULARY = 49152
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


async def demand(label: str, fed_as_fits: bool = False, **options: Any) -> float:
    """Output tokens a second, on the chat mix with a cache of a tenth of its tokens."""
    turns = [each[0] for each in mix("chat", VOCABULARY)]
    cache = room = sum(len(turn.tokens) + turn.output for turn in turns) // 160 * 16
    async with AsyncEngine(SMALL, kv_cache_tokens=cache, speculation="off", **options) as engine:
        started, tasks = time.perf_counter(), {}
        for turn in turns:
            size = round_up(len(turn.tokens) + turn.output, 16)
            while fed_as_fits and size > room:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                room += sum(map(tasks.pop, done))
            request = engine.generate(turn.tokens, max_tokens=turn.output, ignore_eos=True, temperature=0)
            tasks[asyncio.create_task(request)], room = size, room - size
        await asyncio.gather(*tasks)
        stats = engine.stats()
        rate = stats.generated_tokens / (time.perf_counter() - started)
    print(
        f"{label}: {rate:,.0f} tokens/s, {stats.failed} failed, {stats.preemptions} preemptions, "
        f"{stats.recomputed_tokens / stats.computed_tokens:.1%} recomputed"
    )
    return rate


async def step_cost(waiting: int) -> None:
    """64 requests run, and sample with top-p from the whole vocabulary."""
    async with AsyncEngine(SMALL, speculation="off") as engine:
        backend, inside = step_loop(engine).runner.backend, []
        flush = backend.flush

        def timed() -> None:
            started = time.perf_counter()
            flush()
            inside.append((started, time.perf_counter()))

        backend.flush = timed
        streams = [await engine.submit([1000 + n] * 8, top_p=0.9, temperature=1, **ENDLESS) for n in range(64)]
        queue = engine.map(([n % VOCABULARY, 7] for n in range(waiting)), window=waiting, priority=100)
        feeding = asyncio.create_task(anext(queue))
        while engine.stats().waiting < waiting or step_loop(engine).scheduler.waiting < waiting:
            await asyncio.sleep(0.2)

        async def read(stream: Any) -> None:
            async for _ in stream:
                pass

        readers = [asyncio.create_task(read(stream)) for stream in streams]
        await asyncio.sleep(1)
        inside.clear()
        while len(inside) < 100:
            await asyncio.sleep(0.5)
        steps = inside[:100]
        for task in (feeding, *readers):
            task.cancel()
    outside = sum(later[0] - earlier[1] for earlier, later in pairwise(steps)) / 99
    step = (steps[-1][0] - steps[0][0]) / 99
    print(f"{waiting:,} waiting: a step takes {1000 * step:.0f} ms, of which {outside / step:.1%} is Python")


async def main() -> None:
    paced = await demand("Fed as fast as fits", fed_as_fits=True)
    for preemption in ("auto", "recompute"):
        rate = await demand(f"Ten times the cache, {preemption=}", preemption=preemption)
        print(f"  {rate / paced:.0%} of the paced engine")
    for waiting in (100, 100_000):
        await step_cost(waiting)


if __name__ == "__main__":
    asyncio.run(main())
