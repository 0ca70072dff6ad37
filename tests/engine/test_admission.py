import asyncio
import itertools
from functools import partial
from unittest import mock

import pytest

from headrace import AsyncEngine, EngineOverloaded, RequestTimeout
from tests.checkpoints import random_prompts
from tests.models.encoders import save_pooled, texts
from tests.support import LONG, emptied, loaded, paused, slowed, until


async def test_lower_priority_values_run_first_and_single_calls_go_before_bulk(tiny):
    order = []

    async def call(name, **options):
        await engine.generate([7], max_tokens=20, ignore_eos=True, **options)
        order.append(name)

    async def bulk():
        async for _ in engine.map([[8]], max_tokens=20, ignore_eos=True):
            order.append("bulk")

    async with AsyncEngine(tiny, max_running=1) as engine:
        with slowed(engine):
            await asyncio.gather(bulk(), call("late", priority=5), call("usual"), call("urgent", priority=-1))
    assert order == ["urgent", "usual", "late", "bulk"]


@pytest.mark.parametrize("victim", [{"prompt": [9] * 500}, {"prompt": [9], "priority": 3}])
async def test_a_flow_of_short_urgent_requests_starves_nobody(tiny, victim):
    async def flow():
        for prompt in itertools.cycle(random_prompts(50, 30, 60)):
            await engine.generate(prompt, max_tokens=30, ignore_eos=True)

    async with AsyncEngine(tiny, kv_cache_tokens=512, max_running=4) as engine:
        flows = [asyncio.create_task(flow()) for _ in range(12)]
        await until(lambda: engine.stats().finished > 12)
        result = await asyncio.wait_for(engine.generate(**victim, max_tokens=8, ignore_eos=True), 60)
        for task in flows:
            task.cancel()
    assert len(result.token_ids) == 8


async def test_a_timeout_includes_queueing(tiny):
    async with AsyncEngine(tiny, max_running=1, max_queued=1) as engine:
        with slowed(engine):
            running = await engine.submit([5], **LONG, timeout=1.5)
            await anext(running)
            queued = await asyncio.gather(
                *(engine.generate([6], timeout=0.05) for _ in range(3)), return_exceptions=True
            )
            assert all(isinstance(error, RequestTimeout) and "in the queue" in str(error) for error in queued)
            with pytest.raises(TimeoutError, match="after"):
                async for _ in running:
                    pass
        await emptied(engine)
        assert engine.stats().failed == 4


@pytest.mark.parametrize("when_full", ["reject", "wait"])
async def test_a_full_queue_rejects_or_waits(tiny, when_full):
    async with AsyncEngine(tiny, max_queued=2, when_full=when_full) as engine:
        with paused(engine) as held:
            streams = [await engine.submit([5], max_tokens=2)]
            await until(held.is_set)
            streams += [await engine.submit([5], max_tokens=2) for _ in range(2)]
            third = asyncio.create_task(engine.submit([5], max_tokens=2))
            bulk = asyncio.create_task(engine.generate_many([[5]] * 9, max_tokens=2))
            await asyncio.sleep(0.05)
            assert engine.stats().waiting == 2
            assert third.done() == (when_full == "reject")
        # Nobody reads the streams: a place frees on scheduling.
        (outcome,) = await asyncio.gather(third, return_exceptions=True)
        assert isinstance(outcome, EngineOverloaded) == (when_full == "reject")
        assert [result.error for result in await bulk] == [None] * 9


async def test_the_next_turn_reuses_every_token_of_the_last(engine):
    first = await engine.generate(random_prompts(1, 37, 37)[0], max_tokens=10, ignore_eos=True)
    history = first.prompt_token_ids + first.token_ids
    assert (await engine.generate([*history, 4, 5], max_tokens=1)).usage.cached_tokens == len(history) - 1
    assert (await engine.generate([*history[:21], 301, 5], max_tokens=1)).usage.cached_tokens == 21
    assert (await engine.generate(history, max_tokens=1, cache_salt="another tenant")).usage.cached_tokens == 0


@pytest.mark.parametrize("cancel_first", [False, True])
async def test_a_prefix_that_arrives_many_times_is_computed_once(tiny, cancel_first):
    (prefix,) = random_prompts(1, 1000, 1000)
    async with AsyncEngine(tiny, max_step_tokens=128) as engine:
        with paused(engine) as held:
            streams = [await engine.submit([*prefix, 10 + i, 4], max_tokens=1) for i in range(16)]
            await until(held.is_set)
            if cancel_first:
                del streams[0]
        for stream in streams:
            assert len([token async for token in stream]) == 1
        assert engine.stats().computed_tokens == 1000 + 2 * len(streams)


@pytest.mark.parametrize("call", ["rerank", "embed"])
async def test_a_short_list_of_texts_passes_a_long_one(tmp_path, call):
    async with AsyncEngine(save_pooled("bert", tmp_path, reranks=call == "rerank"), device="cpu") as engine:
        run = partial(engine.rerank, "a query") if call == "rerank" else engine.embed
        with slowed(engine, 0.02):
            long = asyncio.create_task(run(texts(30) * 600))
            await until(lambda: engine.stats().waiting > 300)
            before = engine.stats().finished
            await run(texts(5, 6))
            assert engine.stats().finished - before < 150
        await long


async def test_a_rerank_tokenizes_its_query_once(tmp_path):
    async with AsyncEngine(save_pooled("bert", tmp_path, reranks=True), device="cpu") as engine:
        encoder = loaded(engine).preparer.encoder
        with mock.patch.object(encoder, "beginning", wraps=encoder.beginning) as tokenize:
            await engine.rerank("a query", texts(5, 6, 7, 8))
    assert [call.args[0] for call in tokenize.call_args_list].count("a query") == 1


async def test_a_sleeping_engine_says_so_and_still_takes_requests(engine):
    await engine.sleep()
    assert engine.state == "sleeping"
    waiting = asyncio.create_task(engine.generate_many(iter(["a", "b"]), max_tokens=1))
    await until(lambda: engine.stats().waiting == 2 or waiting.done())
    await engine.wake()
    assert engine.state == "running" and [each.error for each in await waiting] == [None, None]


async def test_a_call_that_counts_as_one_request_is_rejected_like_one(tiny):
    async with AsyncEngine(tiny, device="cpu", max_queued=1, when_full="reject") as engine:
        assert len(await engine.sample("The", 5, max_tokens=1)) == 5
        await engine.sleep()
        async with await engine.submit("The"):
            for call in (engine.sample("The", 2), engine.classify("The", ["a", "b"]), engine.score("The", ["a"])):
                with pytest.raises(EngineOverloaded):
                    await asyncio.wait_for(call, 20)


async def test_draining_an_idle_engine_does_not_wake_it(engine):
    await engine.sleep()
    await engine.drain()
    assert engine.state == "draining" and loaded(engine).weights.asleep
