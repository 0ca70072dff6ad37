import asyncio
import os
import shutil
from unittest import mock

import pytest

from headrace import AsyncEngine, Engine, EngineClosed, InsufficientMemory, ModelError
from headrace.kernels.native.backend import NativeSpec
from tests.checkpoints import BACKENDS, random_prompts, save_random, variant
from tests.support import bits, loaded, slowed, until

SAMPLING = {"max_tokens": 12, "ignore_eos": True, "logprobs": True, "seed": 1}
SETUPS = BACKENDS | {
    "sharded": {"device": "cpu", "tensor_parallel": 2},
    "quantized": {"device": "cpu", "quantization": "int4"},
}


async def answers(engine):
    return bits(await asyncio.gather(*(engine.generate(prompt, **SAMPLING) for prompt in random_prompts(2, 10, 30))))


@pytest.fixture
def copied(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.usefixtures("dot_as_on_a_gpu")
@pytest.mark.parametrize("setup", SETUPS)
async def test_requests_wait_through_sleep_and_answer_the_same(tiny, setup):
    async with AsyncEngine(tiny, **SETUPS[setup]) as engine:
        expected, generated = await answers(engine), engine.stats().generated_tokens
        with slowed(engine, 0.03):
            running = asyncio.create_task(answers(engine))
            await until(lambda: engine.stats().generated_tokens > generated)
            await engine.sleep()
        later = asyncio.create_task(answers(engine))
        await until(lambda: engine.stats().waiting == 4)
        assert (engine.stats().kv_bytes_held, engine.stats().running) == (0, 0)
        await engine.wake()
        if setup == "reference":  # whose bits depend on the batch
            assert [each[0] for each in await running] == [each[0] for each in await later] == [e[0] for e in expected]
        else:
            assert await running == await later == expected
        assert engine.stats().kv_bytes_held > 0


async def test_a_model_with_states_sleeps_too(hybrid):
    async with AsyncEngine(hybrid, device="cpu") as engine:
        expected = await answers(engine)
        for call in (engine.sleep, engine.sleep, engine.wake, engine.wake):
            await call()
        assert await answers(engine) == expected


@pytest.mark.parametrize(
    ("model_type", "backend"), [("llama", "native"), ("llama", "reference"), ("starcoder2", None), ("bloom", None)]
)
async def test_weights_are_read_again_or_kept_if_their_files_are_gone(tmp_path, model_type, backend):
    model = save_random(model_type, tmp_path)
    async with AsyncEngine(model, device="cpu", backend=backend) as engine:
        expected = bits([await engine.generate("The", **SAMPLING)])
        for change in (lambda: None, (model / "model.safetensors").unlink):
            change()
            await engine.sleep()
            await engine.wake()
            assert bits([await engine.generate("The", **SAMPLING)]) == expected


async def test_files_that_change_during_sleep_are_never_read(copied, tmp_path):
    weights = copied / "model.safetensors"
    other = variant(copied, tmp_path / "other", lambda tensors: tensors["model.norm.weight"].mul_(2))
    async with AsyncEngine(copied, device="cpu") as engine:
        expected = await answers(engine)
        await engine.sleep()
        os.replace(weights, tmp_path / "original")
        shutil.copy(other / weights.name, weights)
        with pytest.raises(ModelError, match="changed while it slept"):
            await engine.wake()
        os.replace(tmp_path / "original", weights)
        await engine.wake()
        assert await answers(engine) == expected


async def test_an_engine_that_cannot_wake_stays_asleep(engine):
    expected = await answers(engine)
    await engine.sleep()
    waiting = asyncio.create_task(answers(engine))
    refusing = mock.patch.object(NativeSpec, "load", side_effect=MemoryError)
    with refusing, pytest.raises(InsufficientMemory, match="still asleep"):
        await engine.wake()
    assert loaded(engine).weights.asleep
    await engine.wake()
    assert await waiting == expected


async def test_draining_wakes_the_engine_and_closing_does_not_wait_for_it(tiny):
    for end in ("drain", "aclose"):
        async with AsyncEngine(tiny, device="cpu") as engine:
            await engine.sleep()
            cancelled, waiting = (asyncio.create_task(engine.generate("The", **SAMPLING)) for _ in range(2))
            await until(lambda: engine.stats().waiting == 2)
            cancelled.cancel()
            await until(lambda: engine.stats().waiting == 1)
            await getattr(engine, end)()
            (outcome,) = await asyncio.gather(waiting, return_exceptions=True)
            assert len(outcome.token_ids) == 12 if end == "drain" else isinstance(outcome, EngineClosed)


def test_the_blocking_engine_sleeps_and_wakes(tiny):
    with Engine(tiny, device="cpu") as engine:
        expected = bits([engine.generate("The", **SAMPLING)])
        engine.sleep()
        assert engine.stats().kv_bytes_held == 0
        engine.wake()
        assert bits([engine.generate("The", **SAMPLING)]) == expected
