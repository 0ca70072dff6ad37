"""The engines of a process share its threads and one account of memory."""

import asyncio
import threading
from unittest import mock

import psutil
import pytest

from headrace import AsyncEngine
from headrace.engine.devices import hardware
from headrace.kernels.native import library
from headrace.sizes import MiB
from tests.checkpoints import random_prompts
from tests.support import bits, until

FREE = 400 * MiB
LARGE = {"device": "cpu", "max_running": 4096}  # so that the KV cache could use all that it is given


def promised(engine):
    return engine.plan.total_bytes + engine.plan.swap_bytes


@pytest.mark.parametrize("at_once", [False, True])
async def test_default_plans_together_fit_in_what_is_free(tiny, monkeypatch, at_once):
    engines = [AsyncEngine(tiny, **LARGE) for _ in range(3)]

    def free():
        return FREE - sum(
            each.plan.total_bytes - each.plan.kv_cache_bytes for each in engines if each.state == "running"
        )

    monkeypatch.setattr(hardware, "free_host_memory", free)
    try:
        for group in [engines] if at_once else [[each] for each in engines]:
            await asyncio.gather(*(each.start() for each in group))
        await until(lambda: sum(map(promised, engines)) <= FREE)
        assert [(await each.generate("The", max_tokens=2)).usage.completion_tokens for each in engines] == [2] * 3
    finally:
        await asyncio.gather(*(each.aclose() for each in engines))


async def test_a_default_cache_lends_to_a_later_engine_and_gets_it_back(tiny, monkeypatch):
    monkeypatch.setattr(hardware, "free_host_memory", lambda: FREE)
    async with AsyncEngine(tiny, **LARGE) as first:
        alone, context = first.plan.kv_cache_bytes, first.plan.max_context
        async with AsyncEngine(tiny, memory_limit=FREE // 2, **LARGE):
            await until(lambda: first.plan.kv_cache_bytes < alone)
            assert first.plan.max_context == context and (await first.generate("The", max_tokens=2)).token_ids
        await until(lambda: first.plan.kv_cache_bytes == alone)


@pytest.mark.parametrize(("threads", "most_at_once"), [(2, 1), (1, 2)])
async def test_busy_engines_never_run_more_threads_than_there_are_cores(
    tiny, hybrid, threads, most_at_once, monkeypatch
):
    monkeypatch.setattr(hardware, "usable_cores", lambda: 2)
    native, prompts = library.load(library.start_variant(None)), random_prompts(30, 50, 200)
    replay, running, seen, company = native.headrace_replay, [], set(), threading.Event()

    def watched(*arguments):
        running.append(1)
        seen.add(len(running))
        company.set() if len(running) > 1 else company.wait(0.002)
        replay(*arguments)
        running.pop()

    def work(engine):
        return engine.generate_many(prompts, max_tokens=20, ignore_eos=True, logprobs=True, seed=1)

    async with AsyncEngine(tiny, device="cpu", threads=threads) as one:
        expected = bits(await work(one))
        before = psutil.Process().num_threads()
        async with AsyncEngine(hybrid, device="cpu", threads=threads) as other:
            with mock.patch.object(native, "headrace_replay", watched):
                results = await asyncio.gather(work(one), work(other))
        await until(lambda: psutil.Process().num_threads() <= before)
        assert bits(results[0]) == bits(await work(one)) == expected and max(seen) == most_at_once
