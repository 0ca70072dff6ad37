"""Loading and unloading adapters in a running engine: their memory, and the calls that use them."""

import asyncio
import shutil
import sys
from functools import partial
from unittest import mock

import openai
import pytest
import torch
from safetensors.torch import load_file

import headrace
from headrace import AsyncEngine, InsufficientMemory, InvalidConfig, InvalidRequest, Request, SamplingParams
from headrace.engine.weights import store
from headrace.kernels.native.backend import NativeBackend
from tests.checkpoints import TRITON, random_prompts
from tests.models.adapters import save_adapter
from tests.support import bits, paused, slowed, step_loop, until

SAMPLING = {"max_tokens": 2, "ignore_eos": True, "logprobs": True, "seed": 1}
PROMPTS = random_prompts(20, 3, 9)


@pytest.fixture(scope="module")
def large(tiny, tmp_path_factory):
    return save_adapter(tiny, tmp_path_factory.mktemp("large"), r=64)


def tight(model, tokens=4096, **options):
    """Options under which an adapter must take its memory from the KV cache."""
    options = {"device": "cpu", "max_context": 512, "max_step_tokens": 64, "max_running": tokens // 512} | options
    return options | {"memory_limit": headrace.plan(model, kv_cache_tokens=tokens, **options).total_bytes}


@pytest.mark.parametrize("call", ["generate_many", "map"])
async def test_a_list_that_has_begun_keeps_its_adapter_though_the_name_is_given_to_another(tiny, large, tmp_path, call):
    requests = [Request(prompt, SamplingParams(adapter="a")) for prompt in PROMPTS]
    other = save_adapter(tiny, tmp_path, seed=1)
    async with AsyncEngine(tiny, device="cpu", adapters={"a": large}, max_running=1) as engine:
        expected, results = await engine.generate_many(requests, **SAMPLING), []
        if call == "map":
            async for result in engine.map(requests, ordered=True, window=2, **SAMPLING):
                if not results:
                    await asyncio.wait_for(engine.unload_adapter("a"), 20)
                    await engine.load_adapter("a", other)
                results.append(result)
            await engine.unload_adapter("a")
            await until(lambda: not step_loop(engine).runner._adapters)
        else:
            with slowed(engine):
                rollouts = asyncio.create_task(engine.generate_many(requests, window=1, **SAMPLING))
                await until(lambda: engine.stats().finished > len(requests))
                await engine.unload_adapter("a")
            results = await rollouts
            await until(lambda: not step_loop(engine).runner._adapters)
        assert bits(results) == bits(expected) and not step_loop(engine).runner._adapters


async def test_a_cancelled_call_lets_go_of_its_adapter_and_an_iterator_never_holds_it(engine, large):
    await engine.load_adapter("a", large)
    call = asyncio.create_task(engine.generate_many(PROMPTS, adapter="a", max_tokens=8000, ignore_eos=True))
    await until(lambda: engine.stats().generated_tokens)
    call.cancel()
    results = engine.map(iter(PROMPTS), adapter="a", window=1, **SAMPLING)
    assert not (await anext(results)).error
    await asyncio.wait_for(engine.unload_adapter("a"), 20)
    assert isinstance((await anext(results)).error, InvalidRequest) and not step_loop(engine).runner._adapters


async def test_making_room_frees_the_kv_cache_and_reads_no_weight(tiny, large):
    prompts, sampling = random_prompts(9, 490, 490), SAMPLING | {"max_tokens": 20}
    async with AsyncEngine(tiny, **tight(tiny)) as engine:
        expected, planned = await engine.generate_many(prompts, **sampling), engine.plan.kv_cache_tokens
        backend, generated = step_loop(engine).runner.backend, engine.stats().generated_tokens
        with slowed(engine, 0.02):
            running = asyncio.create_task(engine.generate_many(prompts[:1], **sampling))
            await until(lambda: engine.stats().generated_tokens > generated)
            await engine.load_adapter("a", large)
        assert bits(await running) == bits(expected[:1]) and running.result()[0].preemptions
        assert step_loop(engine).runner.backend is backend and engine.plan.kv_cache_tokens < planned
        assert not backend.cache[len(backend.cache) // 2 :].any() or sys.platform != "linux"
        assert bits(await engine.generate_many(prompts, **sampling)) == bits(expected)
        assert engine.stats().kv_bytes_held <= engine.plan.kv_cache_bytes


@pytest.mark.usefixtures("dot_as_on_a_gpu")
async def test_making_room_on_triton_drops_the_slabs(tiny, large):
    async with AsyncEngine(tiny, **tight(tiny, **TRITON)) as engine:
        expected, before = await engine.generate([5], **SAMPLING), engine.stats().kv_bytes_held
        backend = step_loop(engine).runner.backend
        await engine.load_adapter("a", large)
        held = sum(slab.nbytes for slab in backend.slabs.parts[:-1])
        assert held == engine.stats().kv_bytes_held <= engine.plan.kv_cache_bytes < before
        assert bits([await engine.generate([5], **SAMPLING)]) == bits([expected])


async def test_sharded_ranks_make_room_and_take_an_update_after_their_files_are_gone(tiny, large, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    layer = {name: tensor for name, tensor in load_file(model / "model.safetensors").items() if "layers.0" in name}
    async with AsyncEngine(model, **tight(model, tensor_parallel=2)) as engine:
        prompts, runner = random_prompts(9, 490, 490), step_loop(engine).runner
        expected, backend = await engine.generate_many(prompts, **SAMPLING), runner.backend
        shutil.rmtree(model)
        await engine.load_adapter("a", large)
        assert engine.stats().kv_bytes_held == 0 and runner.backend is backend
        await engine.update_weights({name: 2 * tensor for name, tensor in layer.items()})
        assert bits(await engine.generate_many(prompts[:1], **SAMPLING)) != bits(expected[:1])
        await engine.sleep()
        await engine.update_weights(layer)
        await engine.wake()
        assert bits(await engine.generate_many(prompts, **SAMPLING)) == bits(expected)


async def test_an_adapter_that_is_unloaded_or_fails_to_load_gives_its_memory_back(tiny, large):
    async with AsyncEngine(tiny, **tight(tiny, tokens=16384)) as engine:
        await engine.load_adapter("a", large)
        with_one = engine.plan
        refusing = mock.patch.object(NativeBackend, "set_adapter", side_effect=torch.OutOfMemoryError)
        with refusing, pytest.raises(InsufficientMemory, match="ran out"):
            await engine.load_adapter("b", large)
        assert engine.plan == with_one
        await engine.load_adapter("b", large)
        assert engine.plan.kv_cache_tokens < with_one.kv_cache_tokens
        await engine.unload_adapter("b")
        assert engine.plan == with_one and not step_loop(engine).runner.backend._adapters[2][0]


async def test_a_kv_cache_of_a_given_size_gives_up_nothing(tiny, large):
    async with AsyncEngine(tiny, kv_cache_tokens=4096, **tight(tiny)) as engine:
        with pytest.raises(InsufficientMemory, match="can't give up"):
            await engine.load_adapter("a", large)
        assert engine.plan.kv_cache_tokens == 4096


async def test_there_is_a_limit_on_their_number(engine, large, monkeypatch):
    monkeypatch.setattr(store, "MAX_ADAPTERS", 1)
    await engine.load_adapter("a", large)
    with pytest.raises(InvalidConfig, match="At most 1"):
        await engine.load_adapter("b", large)


async def test_the_name_of_an_unloaded_adapter_does_not_get_the_base_model_over_http(engine, large):
    create = partial(headrace.openai_client(engine).responses.create, input="The", max_output_tokens=16)
    await engine.load_adapter("a", large)
    await engine.unload_adapter("a")
    assert (await create(model="any")).output
    with pytest.raises(openai.NotFoundError):
        await create(model="a")


async def test_a_load_that_is_cancelled_during_a_step_loads_nothing(engine, large):
    with paused(engine) as held:
        running = asyncio.create_task(engine.generate("The", max_tokens=2))
        await until(held.is_set)
        loading = asyncio.create_task(engine.load_adapter("a", large))
        await until(lambda: not step_loop(engine).inbox.empty())
        loading.cancel()
        await asyncio.wait([loading])
    await running
    await engine.load_adapter("a", large)
    assert engine.session.adapter_names == ["a"]
