"""Times an engine on a workload, and compares the time with the machine's roofline."""

import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import anyio

from ...errors import InvalidRequest
from ..engine import AsyncEngine
from .workloads import MIXES, Conversation, Turn, mix, sharegpt


def percentiles(seconds: list[float]) -> dict[str, float]:
    """Returns p50, p90 and p99 in milliseconds."""
    ordered = sorted(seconds)
    return {
        f"p{percent}": 1000 * ordered[min(len(ordered) * percent // 100, len(ordered) - 1)]
        for percent in (50, 90, 99)
        if ordered
    }


async def measure(engine: AsyncEngine, conversations: list[Conversation], **options: Any) -> dict[str, Any]:
    first_token_times: list[float] = []
    gaps: list[float] = []
    errors: list[Exception] = []
    prompt_tokens = output_tokens = 0

    async def converse(turns: Conversation) -> None:
        nonlocal prompt_tokens, output_tokens
        history: list[int] = []
        for turn in turns:
            history += turn.tokens
            times = [time.perf_counter()]
            prompt_tokens += len(history)
            try:
                async for token in engine.stream(
                    history, **{"temperature": 0, **options}, max_tokens=turn.output, ignore_eos=True
                ):
                    times.append(time.perf_counter())
                    history.append(token.id)
            except Exception as error:
                return errors.append(error)
            output_tokens += len(times) - 1
            first_token_times.append(times[1] - times[0])
            gaps.extend(later - earlier for earlier, later in pairwise(times[1:]))

    started, preemptions = time.perf_counter(), engine.stats().preemptions
    async with anyio.create_task_group() as group:
        for turns in conversations:
            group.start_soon(converse, turns)
    seconds = time.perf_counter() - started
    if errors:
        raise errors[0]
    return {
        "requests": len(first_token_times),
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "seconds": seconds,
        "prompt_tokens_per_second": prompt_tokens / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "first_token_ms": percentiles(first_token_times),
        "between_tokens_ms": percentiles(gaps),
        "preemptions": engine.stats().preemptions - preemptions,
    }


def fit(conversations: list[Conversation], context: int) -> list[Conversation]:
    """Shortens any conversation that the model's context can't hold."""
    result = []
    for turns in conversations:
        share = min(1, context / sum(len(turn.tokens) + turn.output + 2 for turn in turns))
        result.append(
            [Turn(t.tokens[: max(1, int(len(t.tokens) * share))], max(1, int(t.output * share))) for t in turns]
        )
    return result


async def _from_file(engine: AsyncEngine, path: Path, count: int) -> list[Conversation]:
    conversations: list[Conversation] = []
    for question, answer in sharegpt(path):
        conversations.append([Turn(await engine.tokenize(question), len(await engine.tokenize(answer)))])
        if len(conversations) == count:
            break
    if not conversations:
        raise InvalidRequest(f'{path} has no entry whose "conversations" hold a question and an answer.')
    return conversations


async def bench(
    engine: AsyncEngine, name: str, requests: int | None, dataset: Path | None, **options: Any
) -> dict[str, Any]:
    from .roofline import bound_seconds, measure_machine

    vocabulary = (await engine.session.model_info()).vocabulary
    context = engine.plan.max_context
    chosen = (
        await _from_file(engine, dataset, requests or MIXES["chat"]) if dataset else mix(name, vocabulary, requests)
    )
    chosen = fit(chosen, context)
    warm_up = [[Turn(turns[0].tokens, 4)] for turns in mix("chat", vocabulary, 4, seed=1)]
    await measure(engine, fit(warm_up, context), **options)
    report = await measure(engine, chosen, **options)
    machine = await engine.session.measure_backend(measure_machine)
    least = await engine.session.measure_backend(
        lambda backend: bound_seconds(backend, machine, engine.plan.max_running, chosen)
    )
    return {
        "workload": str(dataset or name),
        **report,
        "memory_gb_per_second": machine.bytes_per_second / 1e9,
        "matmul_gops_per_second": machine.operations_per_second / 1e9,
        "share_of_limit": least / report["seconds"],
    }


def describe_report(report: dict[str, Any]) -> str:
    def spread(name: str) -> str:
        return ", ".join(f"{label} {value:,.1f} ms" for label, value in report[name].items()) or "none"

    return (
        "{workload}: {requests:,} requests, {prompt_tokens:,} tokens in and {output_tokens:,} out, in {seconds:.2f} s\n"
        "Throughput:     {output_tokens_per_second:,.0f} output tokens/s, "
        "{prompt_tokens_per_second:,.0f} prompt tokens/s\n"
        "First token:    {first}\n"
        "Between tokens: {between}\n"
        "Preemptions:    {preemptions:,}\n"
        "Limit:          {share_of_limit:.0%} of what {memory_gb_per_second:,.1f} GB/s and "
        "{matmul_gops_per_second:,.0f} GOP/s allow"
    ).format(**report, first=spread("first_token_ms"), between=spread("between_tokens_ms"))
