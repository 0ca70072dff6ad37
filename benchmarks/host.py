"""What the engine's Python costs for each token, with a back end that does no arithmetic."""

import argparse
import asyncio
import itertools
import random
import statistics
import time
from collections.abc import Callable

from benchmarks.peers import SMALL
from headrace import AsyncEngine
from headrace.kernels.backend import Backend
from headrace.kernels.step import Draws, Sampled, Span, StepLayout
from headrace.kernels.triton.attention_work import Heads, WorkList

RUNNING, PROMPT_TOKENS, OUTPUT_TOKENS = 256, 100, 500


class Idle:
    """Writes a step's inputs as the Triton back end does, and leaves its "device" busy for `seconds`."""

    def __init__(self, backend: Backend, words: list[int], seconds: float) -> None:
        self._seconds = seconds
        parts = (StepLayout(backend.limits, backend.layout), WorkList(Heads(8, 2, 128, 0), backend.limits))
        self._inputs = [(part, memoryview(bytearray(4 * part.size)).cast("i")) for part in parts]
        rng = random.Random(0)
        self._tokens = itertools.cycle([rng.choices(words, k=RUNNING) for _ in range(101)])
        self._busy_until = 0.0

    def forward(self, spans: list[Span]) -> None:
        for part, buffer in self._inputs:
            part.fill(buffer, spans)

    def sample(self, draws: Draws) -> Callable[[], Sampled]:
        self._busy_until = done = max(self._busy_until, time.perf_counter()) + self._seconds
        tokens = next(self._tokens)

        def wait() -> Sampled:
            time.sleep(max(0, done - time.perf_counter()))
            return Sampled(tokens[: len(draws)], [0.0] * len(draws), [], [])

        return wait


async def microseconds(model: str, streamed: bool, temperature: float, step_seconds: float = 0) -> tuple[float, float]:
    """Of processor time for a token: on the engine's threads, and on the caller's."""
    options = {"max_running": RUNNING, "max_step_tokens": 2048, "max_context": 1024, "speculation": "off"}
    async with AsyncEngine(model, device="cpu", kv_cache_tokens=RUNNING * 1024, **options) as engine:
        loaded = await engine.session.loaded()
        runner, decode = loaded.loop.runner, loaded.preparer.encoder.tokenizer.decode
        idle = Idle(runner.backend, [token for token in range(300, 20_000) if decode([token]).isascii()], step_seconds)
        runner.backend.forward, runner.backend.sample, runner.runs_ahead = idle.forward, idle.sample, True
        sampling = {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "temperature": temperature}
        prompts = [[300 + index] * PROMPT_TOKENS for index in range(RUNNING)]

        async def read(prompt: list[int]) -> None:
            async for _ in engine.stream(prompt, **sampling):
                pass

        whole, own = time.process_time(), time.thread_time()
        await asyncio.gather(*(read(each) if streamed else engine.generate(each, **sampling) for each in prompts))
        whole, own = time.process_time() - whole, time.thread_time() - own
    return 1e6 * (whole - own) / (RUNNING * OUTPUT_TOKENS), 1e6 * own / (RUNNING * OUTPUT_TOKENS)


def report(model: str, repeats: int = 3) -> None:
    # Between the steps of a real device the processor's caches go cold, and every token wakes its reader.
    for step_seconds, streamed, temperature in itertools.product((0, 0.008), (False, True), (0, 1)):
        runs = [asyncio.run(microseconds(model, streamed, temperature, step_seconds)) for _ in range(repeats)]
        engine, caller = map(statistics.median, zip(*runs))
        label = f"{'Streamed' if streamed else 'Whole'}, {'sampled' if temperature else 'greedy'}"
        label += f", {1000 * step_seconds:g} ms a step"
        print(f"{label}: {engine:.1f} µs a token in the engine, and {caller:.1f} µs in the caller's loop", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--repeats", type=int, default=3)
    report(**vars(parser.parse_args()))
