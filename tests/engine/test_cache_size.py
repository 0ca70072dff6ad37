"""The cache that grows on demand, under an allocator that may refuse."""

import asyncio
import random
from array import array
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from headrace import AsyncEngine, InsufficientMemory
from headrace.engine.runtime import cache_size
from headrace.engine.scheduling.blocks import BlockPool, Content
from headrace.kernels import slabs
from tests.checkpoints import TRITON, random_prompts
from tests.support import bits, step_loop

backend = pytest.importorskip("headrace.kernels.triton.backend")
pytestmark = pytest.mark.usefixtures("dot_as_on_a_gpu")
OPTIONS = TRITON | {"kv_cache_tokens": 2048, "speculation": "off"}
SAMPLING = {"max_tokens": 6, "ignore_eos": True, "logprobs": True, "seed": 1}


@pytest.fixture
def allocator(monkeypatch):
    """Slabs are of two blocks. Set `refuses` to say which are not to be had."""
    allocator, zeros = SimpleNamespace(refuses=lambda: False, refusals=0), slabs.zeros

    def allocate(*arguments):
        if allocator.refuses():
            allocator.refusals += 1
            raise torch.OutOfMemoryError("CUDA out of memory")
        return zeros(*arguments)

    monkeypatch.setattr(slabs, "zeros", allocate)
    monkeypatch.setattr(backend.TritonSpec, "slab_blocks", lambda self: 2)
    return allocator


async def answers(engine, prompts):
    return bits(await asyncio.gather(*(engine.generate(prompt, **SAMPLING) for prompt in prompts)))


@pytest.mark.parametrize("kind", ["tiny", "hybrid"])
async def test_triton_gives_the_same_answers_when_slabs_are_refused_at_random(request, kind, allocator):
    model, prompts = request.getfixturevalue(kind), random_prompts(4, 20, 50)
    async with AsyncEngine(model, **OPTIONS) as engine:
        at_first, replays = engine.stats().kv_bytes_held, dict(step_loop(engine).runner.backend._replays)
        expected = await answers(engine, prompts)
        assert 0 < at_first < engine.stats().kv_bytes_held < engine.plan.kv_cache_bytes
        assert replays.items() <= step_loop(engine).runner.backend._replays.items()
    async with AsyncEngine(model, **OPTIONS) as engine:
        rng = random.Random(0)
        allocator.refuses = lambda: rng.random() < 0.6
        assert await answers(engine, prompts) == expected
    assert allocator.refusals


async def test_triton_fails_only_the_request_that_can_no_longer_fit(tiny, allocator, monkeypatch, caplog):
    monkeypatch.setattr(cache_size, "PATIENCE_SECONDS", 0.1)
    short, (long,) = random_prompts(3, 12, 20), random_prompts(1, 200, 200)
    async with AsyncEngine(tiny, **OPTIONS) as engine:
        allocator.refuses = lambda: True
        failing = asyncio.create_task(engine.generate(long, max_tokens=1))
        crowded = await answers(engine, short)
        with pytest.raises(InsufficientMemory, match=r"200 tokens needs .* can't grow, since something else"):
            await failing
        assert caplog.text.count("The cache can't grow") == 1
        allocator.refuses = lambda: False
        assert len((await engine.generate(long, max_tokens=1)).token_ids) == 1
        assert await answers(engine, short) == crowded


async def test_two_triton_engines_with_default_options_start_on_one_device(tiny, monkeypatch):
    monkeypatch.setattr(backend, "SLAB_BYTES", 2**20)
    async with AsyncEngine(tiny, **TRITON) as first, AsyncEngine(tiny, **TRITON) as second:
        assert await answers(first, ["The"]) == await answers(second, ["The"])
        for engine in (first, second):
            assert 0 < engine.stats().kv_bytes_held <= 2**20 < engine.plan.kv_cache_bytes


class Device:
    """A runner whose KV cache grows to exactly what is asked for, and a clock that moves only by sleeping."""

    def __init__(self, monkeypatch):
        self.pool, self.blocks_held, self.error, self.now = BlockPool(100), 10, None, 100.0
        self.pool.size = 10
        self.takes_blocks_on_touch, self.free_memory = False, lambda: 2**30
        cache = SimpleNamespace(pool=self.pool, blocks_alone=lambda first: 50, layout=SimpleNamespace(block_bytes=8))
        self.scheduler = mock.Mock(cache=cache, first_in_rank=lambda: None, blocks_soon_needed=lambda: 0)
        self.growth = cache_size.CacheGrowth(self, self.scheduler)
        monkeypatch.setattr(cache_size, "time", self)

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def grow(self, blocks):
        if self.error:
            raise self.error
        self.blocks_held = max(self.blocks_held, blocks)


def test_the_cache_grows_before_it_would_evict_or_preempt_and_after_a_step_that_was_short(monkeypatch):
    device = Device(monkeypatch)
    pool, cached = device.pool, device.pool.allocate(6)
    pool.publish(cached, Content(0, b"", array("i", [1]), b"key"))
    pool.release([cached])
    pool.allocate(3)
    device.growth.grow(was_short=False)
    assert pool.size == 10
    device.scheduler.blocks_soon_needed = lambda: 4
    device.growth.grow(was_short=False)
    assert pool.size == 3 + 6 + 4
    device.growth.grow(was_short=True)
    assert pool.size == 14


def test_each_shortage_is_waited_out_afresh_and_no_other_error_is_taken_for_one(monkeypatch):
    device, first = Device(monkeypatch), SimpleNamespace(tokens=[1])
    device.scheduler.first_in_rank, device.error = lambda: first, MemoryError()
    for _ in range(2):
        device.sleep(60)
        began = device.now
        sequence, error = device.growth.grow(was_short=False)
        assert sequence is first and isinstance(error, InsufficientMemory)
        assert device.now - began == pytest.approx(cache_size.PATIENCE_SECONDS, abs=0.1)
    device.error = RuntimeError("the device is lost")
    with pytest.raises(RuntimeError, match="lost"):
        device.growth.grow(was_short=False)
