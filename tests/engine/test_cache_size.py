"""The cache that grows on demand, under an allocator that may refuse."""

import asyncio
import random
from types import SimpleNamespace

import pytest
import torch

from headrace import AsyncEngine, InsufficientMemory
from headrace.engine.runtime import cache_size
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
