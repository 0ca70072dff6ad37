"""What the engine costs its host: start-up, event-loop lag, idle CPU and leaks."""

import asyncio
import gc
import statistics
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import psutil
from pydantic import BaseModel, model_validator

from benchmarks.peers import SMALL, call
from headrace import AsyncEngine, ContextTooLong, openai_client, plan
from headrace.sdk.bench.timing import measure, percentiles
from headrace.sdk.bench.workloads import mix

VOCABULARY = 49152
PROCESS = psutil.Process()


class Slow(BaseModel):
    @model_validator(mode="after")
    def work(self) -> "Slow":
        deadline = time.perf_counter() + 0.5
        while time.perf_counter() < deadline:
            pass
        return self


def start_up() -> None:
    def fastest(before: str, timed: str) -> float:
        script = f"import time\n{before}\nstarted = time.perf_counter()\n{timed}\nprint(time.perf_counter() - started)"
        return min(float(call(sys.executable, "-c", script)) for _ in range(3))

    first_token = f"engine = headrace.Engine({SMALL!r})\nengine.start()\nengine.generate('Hello', max_tokens=1)"
    torch, ours = fastest("", "import torch"), fastest("import headrace", first_token)
    print(f"To the first token: {ours:.2f} s, {ours / torch:.1f} times `import torch`")


@asynccontextmanager
async def watching_lag(label: str) -> AsyncIterator[None]:
    lags: list[float] = []

    async def watch() -> None:
        while True:
            started = time.perf_counter()
            await asyncio.sleep(0.002)
            lags.append(time.perf_counter() - started - 0.002)

    task = asyncio.create_task(watch())
    await asyncio.sleep(0)
    yield
    await asyncio.sleep(0.01)
    task.cancel()
    print(f"Lag {label}: {percentiles(lags)['p99']:.1f} ms at p99, {1000 * max(lags):.1f} ms at worst")


async def responsiveness() -> None:
    engine = AsyncEngine(SMALL)
    async with watching_lag("while torch and the model load"):
        await engine.start()
    async with engine:
        work = mix("chat", VOCABULARY)
        async with watching_lag("on the chat mix"):
            await measure(engine, work)
        long = "Water runs down the race and turns the wheel. " * 500
        async with watching_lag("with long prompts"):
            await asyncio.gather(
                engine.generate(long, max_tokens=4),
                engine.generate([{"role": "user", "content": long[:12000]}], max_tokens=4),
                engine.generate(long * 20, max_tokens=4),
                return_exceptions=True,
            )
        chat = [{"role": "user", "content": "What does <|im_end|> mean?"}]
        async with watching_lag("with the first grammar, tools and control tokens, and a slow validator"):
            await engine.generate(chat, schema=Slow)
            await engine.generate(chat, tools=[{"name": "look_up"}], max_tokens=16)
        http = openai_client(engine).chat.completions.with_raw_response  # parsing is the client's own work
        request = {
            "model": SMALL,
            "messages": chat,
            "logprobs": True,
            "top_logprobs": 20,
            "extra_body": {"ignore_eos": True},
        }
        await http.create(**request, max_tokens=1)
        async with watching_lag("with a long response and its top log-probabilities"):
            await http.create(**request, max_tokens=1000)
        huge, started = "word " * 20_000_000, time.perf_counter()
        with suppress(ContextTooLong):
            await engine.generate(huge)
        print(f"A 100 MB prompt is refused in {1000 * (time.perf_counter() - started):.1f} ms")
        before = time.process_time()
        await asyncio.sleep(5)
        print(f"Idle: {(time.process_time() - before) / 5:.2%} of a core")


async def busy_host() -> None:
    async def work_half_the_time() -> None:
        while True:
            until = time.perf_counter() + 0.01
            while time.perf_counter() < until:
                pass
            await asyncio.sleep(0.01)

    async with AsyncEngine(SMALL, threads=max(1, plan(SMALL).threads - 1), speculation="off") as engine:
        for name, requests in (("chat", 16), ("stream", 1)):
            kept = []
            for pair in range(3):
                quiet = await measure(engine, mix(name, VOCABULARY, requests, seed=2 * pair))
                task = asyncio.create_task(work_half_the_time())
                busy = await measure(engine, mix(name, VOCABULARY, requests, seed=2 * pair + 1))
                task.cancel()
                kept.append(quiet["seconds"] / busy["seconds"])
            print(f"Beside a busy host, the {name} workload keeps {statistics.median(kept):.0%} of its speed")


async def leaks() -> None:
    async def cycles(count: int) -> tuple[int, int, int]:
        for _ in range(count):
            async with AsyncEngine(SMALL) as engine:
                await engine.generate("Hello", max_tokens=2)
        gc.collect()
        return PROCESS.memory_info().rss, PROCESS.num_threads(), PROCESS.num_fds()

    before = await cycles(3)
    memory, threads, files = (now - then for now, then in zip(await cycles(20), before))
    print(f"After 20 more opens and closes: {memory / 2**20:+.1f} MiB, {threads:+} threads, {files:+} files")


if __name__ == "__main__":
    start_up()
    for benchmark in (responsiveness, busy_host, leaks):
        asyncio.run(benchmark())
