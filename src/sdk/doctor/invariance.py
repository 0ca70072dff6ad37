"""Checks that answers are bit-identical alone, under load, under preemption, and with a draft model."""

import asyncio
import threading
from typing import Any

from ...kernels.storage import BLOCK_TOKENS
from ...sizes import round_up
from ..engine import AsyncEngine
from .outcome import Outcome
from .probes import Probe, ProbeMaker
from .subject import Subject
from .tasks import Answer, ProbeRunner

_POLL_SECONDS = 0.0005
_PREEMPTION_ATTEMPTS = 20  # a tiny model may finish before the request that should preempt it arrives
_POOLING_STEP_TOKENS = 16  # a text must take several steps, or there is no moment at which to preempt it
_URGENT = -100


def _why_not_invariant(subject: Subject) -> str | None:
    if subject.plan.backend in ("reference", "transformers"):
        return f"The {subject.plan.backend} back end uses torch's matmul, which is not batch-invariant."
    if not subject.engines.config.deterministic:
        return "deterministic=False allows a matmul that is not batch-invariant."
    return None


def _compare(expected: list[Answer], found: list[Answer], circumstances: str) -> Outcome:
    differing = [(one, other) for one, other in zip(expected, found, strict=True) if one != other]
    if not differing:
        return Outcome("passed", f"{len(found)} answers are bit-identical alone and {circumstances}.")
    detail = f"{len(differing)} of {len(found)} answers differ between running alone and {circumstances}."
    if any(one.tokens != other.tokens for one, other in differing):
        return Outcome("failed", f"{detail} The generated tokens differ.")
    largest = max(
        abs(first - second)
        for one, other in differing
        for name in one.numbers
        for first, second in zip(one.numbers[name], other.numbers[name])
    )
    return Outcome("failed", f"{detail} The largest difference is {largest:.2g}.")


async def _start_together(
    engine: AsyncEngine, task: ProbeRunner, probes: list[Probe]
) -> "asyncio.Future[list[Answer]]":
    """No step runs until all are queued. A fast model would otherwise finish each before the next arrives."""
    queued = threading.Event()
    holding = asyncio.create_task(engine.session.between_steps(queued.wait))
    answers = asyncio.gather(*(task.answer(engine, probe) for probe in probes))
    try:
        while engine.stats().waiting < len(probes) and not answers.done():
            await asyncio.sleep(_POLL_SECONDS)
        await engine.session.aside(lambda: None, size=0)  # this runs after the last of them has been prepared
    finally:
        queued.set()
    await holding
    return answers


async def under_load(subject: Subject) -> Outcome:
    if reason := _why_not_invariant(subject):
        return Outcome("skipped", reason)
    if min(subject.plan.max_running, subject.plan.max_step_tokens) == 1:
        return Outcome("skipped", "max_running or max_step_tokens is 1, so requests never share a step.")
    alone = await subject.alone()
    engine = await subject.engines.running()
    batch = await ProbeMaker(engine, subject.interpreted).crowd()
    others, spacing = len(batch), len(batch) // len(subject.probes) + 1
    places = [1 + spacing * index for index in range(len(subject.probes))]
    for place, probe in zip(places, subject.probes):
        batch.insert(place, probe)
    before = engine.stats()
    answers = await (await _start_together(engine, subject.task, batch))
    after = engine.stats()
    work = f"{after.computed_tokens - before.computed_tokens:,} tokens in {after.steps - before.steps:,} steps"
    return _compare(alone, [answers[place] for place in places], f"among {others} other requests ({work})")


async def _preempted(engine: AsyncEngine, subject: Subject) -> list[Answer]:
    """Once the probes are under way, an urgent request arrives that needs the whole KV cache."""
    task = subject.task
    prompt = await ProbeMaker(engine, subject.interpreted).text(engine.plan.max_context - 1, seed=-1)
    before = task.progress(engine.stats())
    answers = await _start_together(engine, task, subject.probes)
    while task.progress(engine.stats()) == before and not answers.done():
        await asyncio.sleep(_POLL_SECONDS)
    found, _ = await asyncio.gather(answers, task.answer(engine, Probe(prompt, 1, priority=_URGENT)))
    return found


async def _under_one_policy(subject: Subject, policy: str) -> Outcome:
    config = subject.engines.config
    needed = sum(round_up(len(probe.prompt) + probe.output + 1, BLOCK_TOKENS) for probe in subject.probes)
    tokens = max(BLOCK_TOKENS, min(needed + len(subject.probes) * BLOCK_TOKENS, subject.plan.max_context))
    changes: dict[str, Any] = {"kv_cache_tokens": tokens, "preemption": policy}
    if config.max_context:
        changes["max_context"] = min(config.max_context, tokens)
    if not subject.generates:
        changes["max_step_tokens"] = _POOLING_STEP_TOKENS
    # A lower max_context may choose other RoPE factors, or cut a text shorter. The baseline is then this engine's own.
    alone = None if config.max_context else await subject.alone()
    engine = await subject.engines.running(**changes)
    alone = alone or await subject.one_by_one(engine)
    for _ in range(1 if subject.interpreted else _PREEMPTION_ATTEMPTS):
        found, stats = await _preempted(engine, subject), engine.stats()
        if stats.preemptions or found != alone:
            counts = f"{stats.preemptions} preempted, {stats.swap_outs} swapped"
            counts += f", {stats.recomputed_tokens:,} tokens recomputed"
            return _compare(alone, found, f"in a KV cache of {tokens:,} tokens ({counts})")
    return Outcome("skipped", f"No request was preempted in a KV cache of {tokens:,} tokens, so this was not tested.")


async def under_preemption(subject: Subject) -> Outcome:
    if reason := _why_not_invariant(subject):
        return Outcome("skipped", reason)
    if subject.is_encoder:
        return Outcome("skipped", "An encoder reads a text in one step, so it is never preempted.")
    policy = subject.engines.config.preemption
    tests_both = policy == "auto" and subject.plan.swap_bytes and not subject.interpreted
    outcomes = [await _under_one_policy(subject, each) for each in (("swap", "recompute") if tests_both else (policy,))]
    worst = min((outcome.status for outcome in outcomes), key=("failed", "skipped", "passed").index)
    return Outcome(worst, "\n".join(dict.fromkeys(outcome.detail for outcome in outcomes)))


async def draft_model(subject: Subject) -> Outcome:
    if subject.engines.config.speculation == "off":
        return Outcome("skipped", 'speculation="off" leaves the draft model unused.')
    # "auto" may decide that drafts don't pay.
    engine = await subject.engines.running(speculation="mtp" if subject.has_draft_head else "ngram")
    drafted, stats = await subject.one_by_one(engine), engine.stats()
    if await engine.session.draft_model_has_failed():
        return Outcome("failed", "The draft model failed, and the engine went on without it. The log has the cause.")
    if not stats.drafted_tokens:
        return Outcome("skipped", "No token was drafted, so this was not tested.")
    counts = f"{stats.accepted_tokens} of {stats.drafted_tokens} drafted tokens were accepted"
    if reason := _why_not_invariant(subject):
        return Outcome("skipped", f"{reason} The draft model runs: {counts}.")
    plain = await subject.one_by_one(await subject.engines.running(speculation="off"))
    return _compare(plain, drafted, f"with the draft model ({counts})")
