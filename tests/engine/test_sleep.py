import asyncio
import gc
import os
import shutil
import weakref
from unittest import mock

import pytest
import torch

from headrace import AsyncEngine, Engine, EngineClosed, InsufficientMemory, ModelError
from headrace.kernels.native.backend import NativeBackend, NativeSpec
from tests.checkpoints import BACKENDS, random_prompts, save_random, variant
from tests.support import bits, loaded, slowed, step_loop, until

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


async def test_the_kv_caches_reported_size_follows_its_use_and_starts_again_after_sleep(tiny):
    async with AsyncEngine(tiny, device="cpu", dtype="float32", kv_cache_tokens=4096) as engine:
        token_bytes = 2 * 2 * 2 * 16 * 4  # layers, keys and values, KV heads, head size, float32
        for length in (1000, 200):
            assert engine.stats().kv_bytes_held == 0
            await engine.generate(*random_prompts(1, length, length), max_tokens=1)
            assert engine.stats().kv_bytes_held == pytest.approx(length * token_bytes, rel=0.1)
            await engine.sleep()
            await engine.wake()
            assert step_loop(engine).scheduler.cache.pool.free == 4096 // 16


def watch_memory(value, seen):
    """Yields a weak reference to the storage of each tensor that a back end holds."""
    if isinstance(value, torch.Tensor):
        yield weakref.ref(value.untyped_storage())
    elif id(value) not in seen and (isinstance(value, torch.nn.Module) or not callable(value)):
        seen.add(id(value))
        parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for name, part in enumerate(value) if isinstance(value, list | tuple) else parts.items():
            if name not in ("spec", "recording", "_outline"):  # these outlive it
                yield from watch_memory(part, seen)


@pytest.mark.parametrize(
    ("model_type", "setup"), [*(("llama", each) for each in BACKENDS), ("starcoder2", None), ("bloom", None)]
)
async def test_sleep_frees_the_memory_without_a_garbage_collection_and_closing_needs_no_wake(
    tmp_path, model_type, setup
):
    async with AsyncEngine(save_random(model_type, tmp_path), **BACKENDS.get(setup, {"device": "cpu"})) as engine:
        await engine.generate([5], max_tokens=1)
        storages = [each for each in watch_memory(step_loop(engine).runner.backend, set()) if each().nbytes() > 2**14]
        if setup == "triton":
            gc.collect()  # its interpreter leaves cycles that refer to each launch's arguments
        gc.disable()
        try:
            with mock.patch("gc.collect") as collect:
                await engine.sleep()
            assert storages and not any(each() is not None for each in storages) and not collect.called
        finally:
            gc.enable()
    assert engine.state == "closed" and not engine.session._service.error


async def test_weights_that_waited_in_host_memory_leave_it_on_waking(copied):
    async with AsyncEngine(copied, device="cpu") as engine:
        runner = step_loop(engine).runner
        (copied / "model.safetensors").unlink()
        await engine.sleep()
        assert runner._host_weights
        await engine.wake()
        assert not runner._host_weights


async def test_a_file_that_was_only_touched_or_copied_does_not_keep_the_weights_in_memory(tiny, copied):
    async with AsyncEngine(copied, device="cpu") as engine:
        shutil.copyfile(tiny / "model.safetensors", copied / "model.safetensors")
        await engine.sleep()
        assert not step_loop(engine).runner._host_weights


async def test_an_engine_that_cannot_sleep_stays_awake_with_its_draft_model(tiny, copied, caplog):
    async with AsyncEngine(copied, device="cpu", draft_model=tiny, speculation="ngram") as engine:
        expected = await answers(engine)
        (copied / "model.safetensors").unlink()
        refusing = mock.patch.object(NativeBackend, "weights_on_host", side_effect=MemoryError)
        with refusing, pytest.raises(InsufficientMemory, match="still awake"):
            await engine.sleep()
        assert await answers(engine) == expected and "draft model failed" not in caplog.text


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
