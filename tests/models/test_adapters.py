"""LoRA adapters, against PEFT."""

import asyncio

import pytest

import headrace
from headrace import AsyncEngine, Engine, InsufficientMemory, InvalidConfig, InvalidRequest, ModelError, Request
from headrace import SamplingParams as Params
from tests.checkpoints import BACKENDS, error_against, random_prompts, save_random
from tests.models.adapters import edited, error_against_peft, save_adapter
from tests.models.families import save_family
from tests.models.quantized import save_quantized
from tests.support import bits, paused, start_together, until

SAMPLING = {"max_tokens": 4, "ignore_eos": True, "logprobs": True, "prompt_logprobs": True, "seed": 1}
(PROMPT,) = random_prompts(1, 37, 37)
UNEVEN = {
    "use_rslora": True,
    "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"],
    "rank_pattern": {"v_proj": 19, "layers.1.mlp.down_proj": 1},
    "alpha_pattern": {"q_proj": 3},
}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {"even": save_adapter(tiny, folder / "even"), "uneven": save_adapter(tiny, folder / "uneven", 1, **UNEVEN)}


@pytest.mark.parametrize("setup", [*BACKENDS.values(), {"device": "cpu", "tensor_parallel": 2}], ids=[*BACKENDS, "two"])
async def test_requests_with_other_adapters_share_a_step_and_match_peft(tiny, adapters, setup):
    async with AsyncEngine(tiny, dtype="float32", adapters={"even": adapters["even"]}, **setup) as engine:
        await engine.load_adapter("uneven", adapters["uneven"])
        start_together(engine, 3)
        plain, *adapted = await asyncio.gather(
            *(engine.generate(PROMPT, adapter=name, **SAMPLING) for name in (None, *adapters))
        )
        assert engine.stats().steps < 8
    assert error_against(tiny, plain) < 1e-3
    for folder, result in zip(adapters.values(), adapted):
        assert error_against_peft(tiny, folder, result) < 1e-3 < 0.1 < error_against(tiny, result)


LAYERS = {
    "gpt2": ["c_attn", "c_proj", "c_fc"],
    "phi3": "all-linear",
    "hybrid": "all-linear",
    "deepseek_v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"],
    "gemma4 with shared caches and inputs by layer": "all-linear",
    "nemotron_h": ["q_proj", "o_proj", "in_proj"],
    "lfm2": "all-linear",
}


@pytest.mark.parametrize(("family", "ranks"), [*((each, 1) for each in LAYERS), ("hybrid", 2), ("deepseek_v3", 2)])
async def test_layers_that_we_join_split_or_absorb_take_adapters_too(family, ranks, hybrid, tmp_path):
    if family in ("gpt2", "phi3"):
        base = save_random(family, tmp_path / "base")
    else:
        base = hybrid if family == "hybrid" else save_family(family, tmp_path / "base")
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=LAYERS[family], fan_in_fan_out=family == "gpt2")
    async with AsyncEngine(adapter, device="cpu", dtype="float32", tensor_parallel=ranks) as engine:
        result = await engine.generate(PROMPT, **SAMPLING)
    assert error_against_peft(base, adapter, result) < 1e-3 < error_against(base, result)


@pytest.mark.parametrize("backend", ["native", "triton"])
async def test_it_adds_to_quantized_weights(tiny, adapters, tmp_path, backend):
    packed, floats = save_quantized(tiny, tmp_path, "gptq", 4, 32, act_order=True)
    async with AsyncEngine(packed, dtype="float32", adapters=adapters, **BACKENDS[backend]) as engine:
        result = await engine.generate(PROMPT, adapter="even", **SAMPLING | {"max_tokens": 1})
    assert error_against_peft(floats, adapters["even"], result) < 1e-3


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantization": "int4"}])
async def test_load_changes_no_bit_and_prefixes_are_not_shared(tiny, adapters, options):
    prompts = random_prompts(3, 30, 70)
    requests = [Request(prompt, Params(adapter=name)) for prompt in prompts for name in (None, *adapters)]
    sampling, results = {"max_tokens": 90, "ignore_eos": True, "logprobs": True, "seed": 1}, []
    for load in ({"max_running": 1, "threads": 1}, {"kv_cache_tokens": 320, "max_step_tokens": 48}):
        async with AsyncEngine(tiny, device="cpu", adapters=adapters, **options, **load) as engine:
            start_together(engine, len(requests))
            results.append(await engine.generate_many(requests, **sampling))
    assert bits(results[0]) == bits(results[1]) and any(each.preemptions for each in results[1])
    assert not any(each.usage.cached_tokens for each in results[0])
    async with AsyncEngine(tiny, device="cpu", **options) as plain:
        assert bits(await plain.generate_many(requests[:1], **sampling)) == bits(results[0][:1])


@pytest.mark.usefixtures("dot_as_on_a_gpu")
async def test_on_triton_a_request_has_the_bits_that_it_has_alone(tiny, adapters):
    async with AsyncEngine(tiny, adapters=adapters, prefix_cache=False, **BACKENDS["triton"]) as engine:
        calls = [{"adapter": name, **SAMPLING, "max_tokens": 2} for name in ("uneven", None, "even")]
        alone = [await engine.generate(PROMPT[:19], **call) for call in calls]
        start_together(engine, 3)
        assert bits(await asyncio.gather(*(engine.generate(PROMPT[:19], **call) for call in calls))) == bits(alone)


async def test_a_name_used_again_shares_nothing_with_what_it_meant_before(engine, tiny, adapters):
    await engine.load_adapter("a", adapters["even"])
    await engine.generate(PROMPT, adapter="a", max_tokens=1)
    assert (await engine.generate(PROMPT, adapter="a", max_tokens=1)).usage.cached_tokens
    await engine.unload_adapter("a")
    await engine.load_adapter("a", adapters["uneven"])
    assert not (await engine.generate(PROMPT, adapter="a", max_tokens=1)).usage.cached_tokens
    await engine.sleep()
    await engine.wake()
    assert error_against_peft(tiny, adapters["uneven"], await engine.generate(PROMPT, adapter="a", **SAMPLING)) < 1e-3


async def test_unloading_waits_for_the_requests_that_use_it(engine, adapters):
    await engine.load_adapter("a", adapters["even"])
    expected = await engine.generate(PROMPT, adapter="a", **SAMPLING)
    with paused(engine) as held:
        running = asyncio.create_task(engine.generate(PROMPT, adapter="a", **SAMPLING))
        await until(held.is_set)
        unloading = asyncio.create_task(engine.unload_adapter("a"))
        await asyncio.sleep(0.05)
        assert not unloading.done()
        with pytest.raises(InvalidRequest, match="'a'"):
            await engine.generate(PROMPT, adapter="a")
    await unloading
    assert bits([await running]) == bits([expected])


async def test_a_request_names_an_adapter_and_never_a_path(engine, adapters):
    with pytest.raises(InvalidRequest, match="No adapter named"):
        await engine.generate(PROMPT, adapter=str(adapters["even"]))
    await engine.load_adapter("a", adapters["even"])
    with pytest.raises(InvalidConfig, match="is loaded"):
        await engine.load_adapter("a", adapters["uneven"])


async def test_openais_client_names_an_adapter_as_its_model(engine, adapters):
    await engine.load_adapter("tuned", adapters["even"])
    client, options = headrace.openai_client(engine), {"max_tokens": 12, "temperature": 0}
    assert "tuned" in [model.id async for model in client.models.list()]
    reply = await client.completions.create(model="tuned", prompt="The", **options)
    adapted, plain = await engine.generate("The", adapter="tuned", **options), await engine.generate("The", **options)
    assert reply.choices[0].text == adapted.text != plain.text


def test_adapters_count_in_the_plan(tiny, adapters):
    plain, adapted = headrace.plan(tiny, device="cpu"), headrace.plan(tiny, device="cpu", adapters=adapters)
    assert adapted.total_bytes - plain.total_bytes == adapted.adapter_bytes > 0
    with Engine(tiny, device="cpu") as engine:
        for name, folder in adapters.items():
            engine.load_adapter(name, folder)
        assert engine.plan.adapter_bytes == adapted.adapter_bytes


async def test_one_loaded_later_takes_its_room_from_the_cache_or_is_refused(tiny, tmp_path):
    large = save_adapter(tiny, tmp_path, r=64)
    limit = headrace.plan(tiny, device="cpu", kv_cache_tokens=16384, max_context=512).total_bytes
    async with AsyncEngine(tiny, device="cpu", memory_limit=limit, max_context=512) as engine:
        before = engine.plan.kv_cache_tokens
        with pytest.raises(InsufficientMemory, match="Unload one"):
            for number in range(200):
                await engine.load_adapter(f"a{number}", large)
        assert engine.plan.total_bytes <= limit and 512 <= engine.plan.kv_cache_tokens < before
        assert error_against_peft(tiny, large, await engine.generate(PROMPT, adapter="a0", **SAMPLING)) < 1e-3


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
    ],
)
async def test_what_we_do_not_implement_is_named(engine, tiny, tmp_path, settings, named):
    with pytest.raises(ModelError, match=named):
        await engine.load_adapter("a", save_adapter(tiny, tmp_path, **settings))
    assert (await engine.generate(PROMPT, max_tokens=1)).token_ids


@pytest.mark.parametrize("sizes", [{"intermediate_size": 96}, {"num_hidden_layers": 3}])
async def test_an_adapter_for_another_base_is_refused(engine, tmp_path, sizes):
    adapter = save_adapter(save_random("llama", tmp_path / "base", **sizes), tmp_path / "adapter")
    with pytest.raises(ModelError, match="is for the base their/model"):
        await engine.load_adapter("a", edited(adapter, base_model_name_or_path="their/model"))


async def test_a_model_that_runs_through_transformers_refuses_adapters(adapters, tmp_path):
    async with AsyncEngine(save_random("gpt_neox", tmp_path), device="cpu") as engine:
        with pytest.raises(ModelError, match="transformers"):
            await engine.load_adapter("a", adapters["even"])
