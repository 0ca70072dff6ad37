"""Which finished requests a KV cache of the default size keeps."""

import pytest

from headrace import AsyncEngine
from headrace.engine.devices import capacity, runner
from tests.checkpoints import random_prompts

LIMIT = 512
CHATS = random_prompts(20, 160, 160)


@pytest.fixture(params=["tiny", "windowed", "hybrid"])
async def engine(request, monkeypatch):
    monkeypatch.setattr(capacity, "_IDLE_TOKENS", LIMIT)
    monkeypatch.setattr(capacity, "_IDLE_SNAPSHOTS", 4)
    async with AsyncEngine(request.getfixturevalue(request.param), device="cpu", threads=1) as started:
        assert started.plan.kv_cache_tokens > 8 * 20 * 160
        yield started


async def hits(engine):
    replies = [await engine.generate([*chat, 7], max_tokens=1) for chat in CHATS]
    return sum(reply.usage.cached_tokens >= 144 for reply in replies)


async def run_job(engine, seed):
    await engine.generate_many(random_prompts(40, 160, 160, seed), max_tokens=1, window=2)
    return engine.stats().kv_bytes_held


async def test_conversations_stay_cached_beside_a_job_whose_memory_stays_flat(engine):
    for chat in CHATS:
        await engine.generate(chat, max_tokens=1)
    first = await run_job(engine, seed=1)
    assert await run_job(engine, seed=2) < 1.1 * first
    assert await hits(engine) == len(CHATS)


async def test_prefixes_that_bulk_calls_come_back_to_are_kept(engine):
    rounds = [await engine.generate_many(CHATS, max_tokens=1, window=1) for _ in range(3)]
    cached = [sum(reply.usage.cached_tokens >= 128 for reply in replies) for replies in rounds]
    assert cached[1] < 10 and cached[2] == len(CHATS)


async def test_cached_conversations_take_no_more_memory_while_it_is_short(engine, monkeypatch):
    monkeypatch.setattr(runner, "free_device_memory", lambda device: engine.plan.kv_cache_bytes // 8)
    for chat in CHATS[:10]:
        await engine.generate(chat, max_tokens=1)
    held = engine.stats().kv_bytes_held
    for chat in CHATS[10:]:
        await engine.generate(chat, max_tokens=1)
    assert engine.stats().kv_bytes_held == held
