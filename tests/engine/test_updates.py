"""`update_weights`, against an engine started afresh on the new weights."""

import asyncio
import json
from unittest import mock

import pytest
import torch

from headrace import AsyncEngine, Engine, EngineClosed, InvalidConfig, InvalidRequest, ModelError
from tests.checkpoints import BACKENDS, random_prompts, save_random, save_random_model, save_tokenizer, variant
from tests.models.adapters import base_model, save_adapter
from tests.models.families import save_family
from tests.models.quantized import save_quantized
from tests.small_configs import small_config
from tests.support import LONG, bits, paused, slowed, start_together, step_loop, until

SAMPLING = {"max_tokens": 3, "ignore_eos": True, "logprobs": True, "seed": 1}
(PROMPT,) = random_prompts(1, 37, 37)
SETUPS = BACKENDS | {
    "16 bits": {"device": "cpu", "dtype": "bfloat16"},
    "4 bits": {"device": "cpu", "quantization": "int4"},
    "8 bits on triton": BACKENDS["triton"] | {"quantization": "int8"},
    "sharded": {"device": "cpu", "tensor_parallel": 2},
}


def trained(base, folder, only=""):
    """Its tensors, with those whose names have `only` changed. They are saved in the folder too."""
    model = base_model(base)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(1)
        for name, parameter in model.named_parameters():
            if only in name:
                parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model.state_dict()


async def answer(engine):
    return bits([await engine.generate(PROMPT, **SAMPLING)])


async def fresh(folder, **options):
    async with AsyncEngine(folder, **options or {"device": "cpu"}) as engine:
        return await answer(engine)


@pytest.mark.usefixtures("dot_as_on_a_gpu")
@pytest.mark.parametrize("setup", SETUPS)
async def test_answers_equal_a_fresh_engines_also_after_sleep(tiny, tmp_path, setup):
    tensors = trained(tiny, tmp_path)
    expected = await fresh(tmp_path, **SETUPS[setup])
    async with AsyncEngine(tiny, **SETUPS[setup]) as engine:
        assert await answer(engine) != expected  # and the prompt is now cached
        await engine.update_weights(tensors.items())
        for tensor in tensors.values():
            tensor.zero_()  # the trainer goes on
        assert await answer(engine) == expected
        await engine.sleep()
        await engine.wake()
        assert await answer(engine) == expected


@pytest.mark.parametrize(
    "family", ["gpt2", "mixtral", "hybrid", "gpt_oss", "deepseek_v3", "nemotron_h", "muse_glimmer"]
)
async def test_it_takes_the_names_and_layouts_that_transformers_holds(family, hybrid, tmp_path):
    if family in ("gpt2", "mixtral"):
        base = save_random(family, tmp_path / "base")
    else:
        base = hybrid if family == "hybrid" else save_family(family, tmp_path / "base")
    tensors = trained(base, tmp_path / "new")
    async with AsyncEngine(base, device="cpu") as engine:
        await engine.update_weights(tensors.items())
        assert await answer(engine) == await fresh(tmp_path / "new")


async def test_some_tensors_may_be_given_and_while_it_sleeps(engine, tiny, tmp_path):
    tensors = trained(tiny, tmp_path, only="k_proj")
    await engine.sleep()
    for name in [name for name in tensors if "k_proj" in name]:
        await engine.update_weights([(name, tensors[name])])
    await engine.wake()
    assert await answer(engine) == await fresh(tmp_path) != await fresh(tiny)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_vl_moe"])
async def test_tensors_may_come_one_at_a_time_under_other_names_than_the_checkpoints(family, tmp_path):
    base = tmp_path / "base"
    save_random(family, base) if family == "mixtral" else save_random_model(small_config(family), base)
    tensors = trained(base, tmp_path / "new")
    async with AsyncEngine(base, device="cpu") as engine:
        before = await answer(engine)
        for pair in tensors.items():
            await engine.update_weights([pair])
        assert before != await answer(engine) == await fresh(tmp_path / "new")


async def test_a_head_that_was_trained_apart_from_its_tied_embeddings_may_become_equal_to_them(tiny, tmp_path):
    tensors = base_model(tiny).state_dict()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    expected = await fresh(variant(tiny, tmp_path / "equal", lambda weights: weights.update(tensors)))
    async with AsyncEngine(variant(tiny, tmp_path / "apart", tie_word_embeddings=True), device="cpu") as engine:
        await engine.update_weights(tensors)
        assert await answer(engine) == expected


async def test_begun_requests_finish_on_the_old_weights_and_the_rest_get_the_new(tiny, tmp_path):
    tensors, prompts = trained(tiny, tmp_path), random_prompts(5, 60, 60)
    sampling, expected = SAMPLING | {"max_tokens": 80}, {}
    for folder in (tiny, tmp_path):
        async with AsyncEngine(folder, device="cpu") as engine:
            expected[folder] = [bits([await engine.generate(prompt, **sampling)])[0] for prompt in prompts]
    async with AsyncEngine(tiny, device="cpu", kv_cache_tokens=256, max_running=3, preemption="recompute") as engine:
        start_together(engine, 3)
        with paused(engine) as held:
            begun = [asyncio.create_task(engine.generate(prompt, **sampling)) for prompt in prompts[:3]]
            await until(held.is_set)
            later = [await engine.submit(prompt, **sampling) for prompt in prompts[3:]]
            update = asyncio.create_task(engine.update_weights(tensors.items()))
            await until(lambda: step_loop(engine).inbox.qsize() > len(later))
        await update
        for stream in later:
            [token async for token in stream]
        old = await asyncio.gather(*begun)
        assert bits(old) == expected[tiny][:3] and any(each.preemptions for each in old)
        assert bits(stream.completion for stream in later) == expected[tmp_path][3:]


async def test_wrong_tensors_change_nothing(engine, tiny, tmp_path):
    tensors, before = trained(tiny, tmp_path), await answer(engine)
    name = "model.layers.1.mlp.up_proj.weight"
    for wrong, error, named in (
        (tensors | {"model.layers.7.mlp.up_proj.weight": tensors[name]}, ModelError, "layers.7"),
        (tensors | {name: tensors[name][1:]}, ModelError, name),
        (tensors | {name: tensors[name] * torch.nan}, ModelError, "NaN"),
        (tensors | {name: tensors[name].long()}, ModelError, name),
        (tensors | {name: "weights"}, InvalidRequest, "pairs"),
        (tensors | {name: tensors[name].to(torch.float8_e4m3fn)}, ModelError, name),
        (tensors | {name: tensors[name].T}, ModelError, "shape"),
        (tensors | {f"module.{name}": tensors[name]}, InvalidRequest, "twice"),
        (tensors | {name: tensors[name].to("meta")}, InvalidRequest, "meta"),
        ({}, InvalidRequest, "no tensors"),
    ):
        with pytest.raises(error, match=named):
            await engine.update_weights(wrong.items())
        assert await answer(engine) == before


async def test_a_failure_halfway_leaves_the_old_weights(engine, tiny, tmp_path):
    tensors, before = trained(tiny, tmp_path), await answer(engine)
    runner = step_loop(engine).runner
    write = runner.write_weights

    def fail_once(new, changed):
        runner.write_weights = write
        write(new, {name for name in changed if "layers.0" in name})
        raise OSError("the disk went")

    with mock.patch.object(runner, "write_weights", fail_once), pytest.raises(ModelError, match="old weights are back"):
        await engine.update_weights(tensors.items())
    assert bits([await engine.generate(PROMPT, cache_salt="new", **SAMPLING)]) == before


async def test_sleep_lets_a_waiting_update_return_and_the_engine_fails_if_nobody_hears_that_it_failed(tiny, tmp_path):
    tensors = trained(tiny, tmp_path)
    async with AsyncEngine(tiny, device="cpu") as engine:
        loop = step_loop(engine)
        with slowed(engine):
            begun = asyncio.create_task(engine.generate(PROMPT, **LONG))
            await until(lambda: engine.stats().generated_tokens)
            update = asyncio.create_task(engine.update_weights(tensors))
            await until(lambda: loop._after_begun)
            await asyncio.sleep(0.05)
            await engine.sleep()
        await asyncio.wait_for(update, 20)
        with mock.patch.object(loop.runner, "write_weights", side_effect=[OSError("the disk went"), None]):
            begun.cancel()
            await until(lambda: not loop._after_begun)
            with pytest.raises(EngineClosed, match="the disk went"):
                await engine.wake()


def test_a_checkpoint_that_was_published_quantized_refuses(tiny, tmp_path):
    packed, floats = save_quantized(tiny, tmp_path, "gptq", 4, 32)
    with Engine(packed, device="cpu") as engine, pytest.raises(ModelError, match="published quantized"):
        engine.update_weights(base_model(floats).state_dict().items())


def test_an_update_or_an_adapter_makes_it_another_batch_job(tiny, tmp_path):
    job = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    job[0].write_text(json.dumps({"prompt": "The"}) + "\n")
    with Engine(tiny, device="cpu", adapters={"a": save_adapter(tiny, tmp_path / "a")}) as engine:
        engine.run_batch(*job, adapter="a", max_tokens=2)
        engine.unload_adapter("a")
        engine.load_adapter("a", save_adapter(tiny, tmp_path / "b", seed=1))
        with pytest.raises(InvalidConfig, match="adapter 'a' is not the same"):
            engine.run_batch(*job, adapter="a", max_tokens=2)
        engine.unload_adapter("a")
        engine.load_adapter("a", tmp_path / "a")
        assert engine.run_batch(*job, adapter="a", max_tokens=2).resumed == 1
        engine.update_weights(trained(tiny, tmp_path / "new").items())
        with pytest.raises(InvalidConfig, match="other weights"):
            engine.run_batch(*job, adapter="a", max_tokens=2)


@pytest.mark.usefixtures("dot_as_on_a_gpu")
@pytest.mark.parametrize("setup", ["native", "16 bits", "4 bits", "triton"])
async def test_a_sampled_reply_scores_the_same_bit_for_bit(hybrid, tiny, setup):
    model, length = (tiny, 5) if setup == "triton" else (hybrid, 80)
    async with AsyncEngine(model, prefix_cache=False, **SETUPS[setup]) as engine:
        replies = await engine.sample(PROMPT, 2, **SAMPLING | {"max_tokens": length, "temperature": 0.8})
        for reply in replies:
            read = await engine.generate(PROMPT + reply.token_ids, max_tokens=0, prompt_logprobs=True)
            assert read.prompt_logprobs[len(PROMPT) :] == reply.logprobs
        scores = await engine.score(PROMPT, [reply.token_ids for reply in replies])
        assert [score.logprob for score in scores] == [sum(reply.logprobs) for reply in replies]
