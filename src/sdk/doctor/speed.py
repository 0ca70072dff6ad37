"""Times the engine, as a share of what this machine's memory bandwidth and arithmetic allow."""

import time
from functools import partial

from ...params import SamplingParams
from ..bench.timing import fit, measure
from ..bench.workloads import Conversation, Turn, mix
from ..engine import AsyncEngine
from .outcome import Outcome
from .probes import ProbeMaker
from .subject import Subject
from .tasks import Pooling

_STREAM_TOKENS = 64
_TEXT_TOKENS = 128
_Timing = tuple[str, list[Conversation], float]  # what was measured, its requests, and the seconds that they took


async def _generating(engine: AsyncEngine) -> list[_Timing]:
    vocabulary = (await engine.session.model_info()).vocabulary
    requests = max(2, engine.plan.max_running // 8)
    workloads = {
        "A warm-up": [[Turn(turn.tokens, 4)] for (turn,) in mix("chat", vocabulary, 2, seed=1)],
        "One stream": [[Turn(turn.tokens, _STREAM_TOKENS)] for (turn,) in mix("stream", vocabulary, seed=2)],
        f"{requests} chat requests": mix("chat", vocabulary, requests, seed=3),
    }
    timings = []
    for name, workload in workloads.items():
        conversations = fit(workload, engine.plan.max_context)
        # Greedy replies to random prompts repeat themselves, which would flatter speculation.
        report = await measure(engine, conversations, temperature=1, seed=0)
        rate = f"{name}: {report['output_tokens_per_second']:,.1f} output tokens/s"
        timings.append((rate, conversations, report["seconds"]))
    return timings[1:]


async def _pooling(engine: AsyncEngine, task: Pooling) -> list[_Timing]:
    maker, count = ProbeMaker(engine, interpreted=False), engine.plan.max_running
    # Each begins with its own number, so that none is a cached prefix of another.
    text = await engine.detokenize(await maker.text(_TEXT_TOKENS, seed=0), skip_special_tokens=True)
    texts, params = [f"{index} {text}" for index in range(count)], SamplingParams(truncate=True)
    await task.pooler.run(engine.session, [text], params)
    before, started = engine.stats().computed_tokens, time.perf_counter()
    await task.pooler.run(engine.session, texts, params)
    seconds, tokens = time.perf_counter() - started, engine.stats().computed_tokens - before
    conversations = [[Turn([index] * max(1, tokens // count), 1)] for index in range(count)]
    return [(f"{count} texts: {tokens / seconds:,.0f} tokens/s", conversations, seconds)]


async def speed(subject: Subject) -> Outcome:
    """A slow machine is not a failure, so this check fails only if the engine does."""
    if subject.interpreted:
        return Outcome("skipped", "Speed means nothing in Triton's interpreter.")
    from ..bench.roofline import bound_seconds, measure_machine

    engine, task = await subject.engines.running(), subject.task
    timings = await (_pooling(engine, task) if isinstance(task, Pooling) else _generating(engine))
    machine, lines = await engine.session.measure_backend(measure_machine), []
    for rate, requests, seconds in timings:
        least = partial(bound_seconds, machine=machine, max_running=subject.plan.max_running, conversations=requests)
        lines.append(f"{rate}, {await engine.session.measure_backend(least) / seconds:.0%} of the bound")
    limits = f"{machine.bytes_per_second / 1e9:,.1f} GB/s and {machine.operations_per_second / 1e9:,.0f} GOP/s"
    return Outcome("passed", "\n".join([*lines, f"The bound comes from {limits}, measured here."]))
