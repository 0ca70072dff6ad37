import asyncio
import errno
import math
import os

import pytest
import torch

from headrace import AsyncEngine, EngineClosed, RequestFailed
from tests.checkpoints import random_prompts, variant
from tests.support import LONG, before_forward, bits, emptied

OPTIONS = {"max_tokens": 60, "ignore_eos": True, "seed": 1, "logprobs": True}
PROMPTS = random_prompts(12, 20, 40)


async def test_nan_fails_its_own_request_and_reaches_no_other(tiny, tmp_path):
    poisoned = variant(tiny, tmp_path, lambda weights: weights["model.embed_tokens.weight"][320].fill_(math.nan))
    options = OPTIONS | {"logit_bias": {320: -math.inf}}
    bad = [*PROMPTS[0], 320, *PROMPTS[1]]
    for dtype in ("float32", "bfloat16"):
        async with AsyncEngine(poisoned, kv_cache_tokens=128, dtype=dtype, max_step_tokens=32) as engine:
            expected = await engine.generate_many(PROMPTS, **options)
            mixed = await engine.generate_many([*PROMPTS[:1], bad, *PROMPTS[2:], bad], **options)
            assert [type(each.error) for each in mixed if each.error] == [RequestFailed] * 2
            assert "NaN" in str(mixed[1].error)
            assert bits(mixed[:1] + mixed[2:-1]) == bits(expected[:1] + expected[2:])


async def test_a_step_that_runs_out_of_memory_shrinks_and_retries(engine):
    expected, sizes = await engine.generate_many(PROMPTS, **OPTIONS, cache_salt="other"), []

    def at_most_20_tokens(spans):
        sizes.append(sum(len(span.tokens) for span in spans))
        if sizes[-1] > 20:
            raise torch.OutOfMemoryError("CUDA out of memory")

    with before_forward(engine, at_most_20_tokens):
        assert bits(await engine.generate_many(PROMPTS, **OPTIONS)) == bits(expected)
    assert max(sizes) > 20


async def test_a_failure_is_narrowed_to_the_request_that_causes_it(engine):
    expected = await engine.generate_many(PROMPTS, **OPTIONS, cache_salt="other")

    def choke(spans):
        if any(span.start == 0 and span.tokens[:5] == PROMPTS[3][:5] for span in spans):
            raise KeyError("this one")

    with before_forward(engine, choke):
        results = await engine.generate_many(PROMPTS, **OPTIONS)
    culprit = results.pop(3).error
    assert isinstance(culprit, RequestFailed) and isinstance(culprit.__cause__, KeyError)
    assert bits(results) == bits(expected[:3] + expected[4:])
    await emptied(engine)


async def test_a_passing_failure_costs_nothing(engine):
    expected, faults = await engine.generate(PROMPTS[0], **OPTIONS, cache_salt="other"), [RuntimeError("once")]

    def once(spans):
        if faults and spans[0].start > 50:
            raise faults.pop()

    with before_forward(engine, once):
        assert bits([await engine.generate(PROMPTS[0], **OPTIONS)]) == bits([expected])
    assert not faults


async def test_when_the_engine_cannot_go_on_every_caller_hears_why(tiny):
    def broken(spans):
        raise RuntimeError("the device fell off the bus")

    async with AsyncEngine(tiny, max_running=2, max_queued=2) as engine:
        with before_forward(engine, broken):
            calls = [engine.generate_many(PROMPTS), *(engine.generate(prompt, **LONG) for prompt in PROMPTS)]
            errors = await asyncio.gather(*calls, return_exceptions=True)
        assert engine.state == "failed"
        errors += await asyncio.gather(engine.generate("later"), return_exceptions=True)
    assert all(isinstance(error, EngineClosed) and "fell off the bus" in str(error.__cause__) for error in errors)


@pytest.mark.parametrize("call", ["pwrite", "preadv"])
async def test_a_full_disk_or_a_failed_read_falls_back_to_recompute(engine, tiny, tmp_path, monkeypatch, call):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = await engine.generate_many(PROMPTS, **OPTIONS)
    async with AsyncEngine(
        tiny, kv_cache_tokens=256, swap_dir=tmp_path / "new", preemption="swap", prefix_cache=False
    ) as small:
        monkeypatch.setattr(os, call, fail)
        assert bits(await small.generate_many(PROMPTS, **OPTIONS)) == bits(expected)
        assert small.stats().recomputed_tokens > 0
        assert list((tmp_path / "new").iterdir()) == []  # the file has no name
