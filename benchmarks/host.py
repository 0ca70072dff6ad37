"""What the engine's Python costs for each token, end to end, with a back end that does no arithmetic."""

import argparse
import asyncio
import contextlib
import itertools
import random
import statistics
import time
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple
from uuid import uuid4

from benchmarks.peers import SMALL
from headrace import AsyncEngine
from headrace.kernels.backend import Backend
from headrace.kernels.step import Draws, Sampled, Span, StepLayout
from headrace.kernels.triton.attention_work import Heads, WorkList
from tests.support import step_loop

RUNNING, PROMPT_TOKENS, OUTPUT_TOKENS = 256, 100, 500


class Cost(NamedTuple):
    """Microseconds of CPU time for a token. The threads share the GIL, so the total is what bounds a fast device."""

    total: float
    event_loop: float


class Idle:
    """Writes a step's inputs as the Triton back end does, and leaves its "device" busy for `seconds`."""

    def __init__(self, backend: Backend, words: list[int]) -> None:
        self.seconds = 0.0
        parts = (StepLayout(backend.limits, backend.layout), WorkList(Heads(8, 2, 128, 0), backend.limits))
        self._inputs = [(part, memoryview(bytearray(4 * part.size)).cast("i")) for part in parts]
        rng = random.Random(0)
        self._tokens = itertools.cycle([rng.choices(words, k=RUNNING) for _ in range(101)])
        self._busy_until = 0.0

    def forward(self, spans: list[Span]) -> None:
        for part, buffer in self._inputs:
            part.fill(buffer, spans)

    def sample(self, draws: Draws) -> Callable[[], Sampled]:
        self._busy_until = done = max(self._busy_until, time.perf_counter()) + self.seconds
        tokens = next(self._tokens)

        def wait() -> Sampled:
            time.sleep(max(0, done - time.perf_counter()))
            return Sampled(tokens[: len(draws)], [0.0] * len(draws), [], [])

        return wait


@contextlib.asynccontextmanager
async def idle_engine(model: str) -> AsyncIterator[tuple[AsyncEngine, Idle]]:
    options = {"max_running": RUNNING, "max_step_tokens": 2048, "max_context": 1024, "speculation": "off"}
    async with AsyncEngine(model, device="cpu", kv_cache_tokens=RUNNING * 1024, **options) as engine:
        runner, decode = step_loop(engine).runner, (await engine.session.model_info()).tokenizer.decode
        idle = Idle(runner.backend, [token for token in range(300, 20_000) if decode([token]).isascii()])
        runner.backend.forward, runner.backend.sample, runner.runs_ahead = idle.forward, idle.sample, True
        yield engine, idle


async def measure(engine: AsyncEngine, streamed: bool, temperature: float) -> Cost:
    """Times one round, from the first call until the last token has reached its caller."""
    # A salt of its own keeps a round from finding the prompts of the round before in the prefix cache.
    options = {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "temperature": temperature, "cache_salt": uuid4().hex}

    async def read(prompt: list[int]) -> int:
        if not streamed:
            return len((await engine.generate(prompt, **options)).token_ids)
        count = 0
        async for _ in engine.stream(prompt, **options):
            count += 1
        return count

    whole, own = time.process_time(), time.thread_time()
    tokens = sum(await asyncio.gather(*(read([300 + index] * PROMPT_TOKENS) for index in range(RUNNING))))
    whole, own = time.process_time() - whole, time.thread_time() - own
    assert tokens == RUNNING * OUTPUT_TOKENS
    return Cost(total=1e6 * whole / tokens, event_loop=1e6 * own / tokens)


async def report(model: str, repeats: int = 5) -> None:
    async with idle_engine(model) as (engine, idle):
        # Between the steps of a real device the processor's caches go cold, and every token wakes its reader.
        for idle.seconds, streamed, temperature in itertools.product((0, 0.008), (False, True), (0, 1)):
            rounds = [await measure(engine, streamed, temperature) for _ in range(repeats)]
            cost = Cost(*map(statistics.median, zip(*rounds)))
            label = f"{'Streamed' if streamed else 'Whole'}, {'sampled' if temperature else 'greedy'}"
            label += f", {1000 * idle.seconds:g} ms a step"
            print(f"{label}: {cost.total:.1f} µs a token, {cost.event_loop:.1f} of them in the event loop", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--repeats", type=int, default=5)
    asyncio.run(report(**vars(parser.parse_args())))
