import asyncio
import itertools

import pytest

from headrace import AsyncEngine, EngineClosed, InvalidRequest, Request, SamplingParams
from tests.support import LONG, emptied, slowed


@pytest.mark.parametrize("ordered", [False, True])
async def test_it_reads_only_a_window_ahead_of_a_slow_consumer(engine, ordered):
    read, indices = itertools.count(), []
    prompts = (Request([5], SamplingParams(max_tokens=1 + 40 * (next(read) % 9 == 0))) for _ in itertools.count())
    async for result in engine.map(prompts, ordered=ordered, window=8, ignore_eos=True):
        indices.append(result.index)
        await asyncio.sleep(0.001)
        if len(indices) == 60:
            break
    assert next(read) <= 60 + 8
    assert len(set(indices)) == 60 and (indices == sorted(indices)) == ordered
    await emptied(engine)


async def test_a_producer_may_depend_on_the_results(engine):
    answers = asyncio.Queue()

    async def prompts():
        yield [5]
        for _ in range(9):
            yield await answers.get()

    count = 0
    async for result in engine.map(prompts(), max_tokens=2, ignore_eos=True):
        answers.put_nowait(result.token_ids)
        count += 1
    assert count == 10


@pytest.mark.parametrize("is_async", [False, True])
async def test_work_taken_in_is_delivered_before_the_producers_error(engine, is_async):
    def plain():
        yield from [[5]] * 7
        raise KeyError("the source broke")

    async def waiting():
        for prompt in plain():
            yield prompt

    indices = []
    with pytest.raises(KeyError, match="broke"):
        async for result in engine.map(waiting() if is_async else plain(), max_tokens=9):
            indices.append(result.index)
    assert sorted(indices) == list(range(7))


async def test_leaving_stops_the_producer_and_its_requests(engine):
    stopped = asyncio.Event()

    async def prompts():
        try:
            yield Request([5], SamplingParams(max_tokens=1))
            yield [6]
            await asyncio.Event().wait()
        finally:
            stopped.set()

    with slowed(engine):
        async for _ in engine.map(prompts(), **LONG):
            break
        await asyncio.wait_for(stopped.wait(), 30)
        await emptied(engine)
    assert engine.stats().finished == 1


async def test_a_failed_item_is_returned_logged_once_or_raised(engine, caplog):
    prompts = ["a", Request(None, id="x", metadata=[1]), "b", [999], Request("c", "not params")]
    results = await engine.generate_many(prompts, max_tokens=2)
    assert [isinstance(result.error, InvalidRequest) for result in results] == [False, True, False, True, True]
    assert (results[1].id, results[1].metadata, results[1].finish_reason) == ("x", [1], "error")
    assert len(caplog.records) == 1
    with pytest.raises(InvalidRequest):
        await engine.generate_many(prompts, on_error="raise")


@pytest.mark.parametrize("prompts", ["text", [1, 2], [{"role": "user", "content": "x"}], Request("x"), 7])
async def test_one_prompt_is_refused_with_a_hint(engine, prompts):
    with pytest.raises(InvalidRequest, match="generate"):
        engine.map(prompts)


async def test_bulk_defaults_and_seeds(engine):
    results = await engine.generate_many(["x", "x", Request("x", SamplingParams(seed=5))], seed=1, logit_bias={2: 100})
    assert len({result.params.seed for result in results}) == 3 and results[2].params.seed == 5
    assert results[0].params.max_tokens == 4096
    assert (await engine.generate("x", logit_bias={2: 100})).params.max_tokens is None


async def test_closing_the_engine_raises_from_a_map_whose_producer_is_waiting(tiny):
    async def never():
        await asyncio.Event().wait()
        yield "x"

    async with AsyncEngine(tiny) as engine:
        task = asyncio.create_task(engine.generate_many(never()))
        await asyncio.sleep(0.01)
    with pytest.raises(EngineClosed):
        await task
