"""Adapters from a trainer's memory, replacing one, and the version that says which weights answered."""

import asyncio

import peft
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from headrace import AsyncEngine, Engine, InvalidConfig, ModelError
from tests.checkpoints import oracle, picked, random_prompts
from tests.models.adapters import base_model, random_adapter, save_adapter
from tests.models.test_adapters import SAMPLING, UNEVEN
from tests.support import bits, loaded, paused, until

(PROMPT,) = random_prompts(1, 37, 37)


@pytest.mark.parametrize("ranks", [1, 2])
async def test_it_is_copied_and_answers_as_its_files_would(tiny, tmp_path, ranks):
    model = random_adapter(tiny, **UNEVEN)
    async with AsyncEngine(tiny, device="cpu", tensor_parallel=ranks) as engine:
        await engine.load_adapter("files", save_adapter(tiny, tmp_path, **UNEVEN))
        await engine.load_adapter("memory", model)
        for parameter in model.parameters():
            parameter.data.zero_()
        await engine.sleep()
        await engine.wake()
        plain, files, memory = [
            await engine.generate(PROMPT, adapter=name, **SAMPLING) for name in (None, "files", "memory")
        ]
    assert bits([memory]) == bits([files]) != bits([plain])


def test_the_active_adapter_counts_with_its_present_scale_also_in_a_wrapped_model_of_transformers(tiny):
    model = base_model(tiny)
    for name in ("first", "second"):
        model.add_adapter(peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False), name)
    model.model.layers[0].mlp.up_proj.set_scale("second", 3.0)
    theirs = picked(model(torch.tensor([PROMPT])).logits[0].detach().log_softmax(-1), PROMPT)
    model.model.layers[0] = checkpoint_wrapper(torch.compile(model.model.layers[0]))
    with Engine(tiny, device="cpu", dtype="float32") as engine:
        engine.load_adapter("policy", torch.nn.DataParallel(model), replace=True)
        ours = engine.generate(PROMPT, adapter="policy", **SAMPLING).prompt_logprobs[1:]
    assert (torch.tensor(ours) - theirs).abs().max() < 1e-3


async def test_requests_that_have_begun_finish_on_the_old_one_whose_memory_is_then_freed(tiny, engine):
    await engine.load_adapter("policy", random_adapter(tiny))
    held_bytes, options = loaded(engine).weights.adapter_bytes, SAMPLING | {"adapter": "policy", "max_tokens": 40}
    old = await engine.generate(PROMPT, **options)
    new_model = random_adapter(tiny, seed=1)
    with pytest.raises(InvalidConfig, match="replace=True"):
        await engine.load_adapter("policy", new_model)
    with paused(engine) as held:
        begun = asyncio.create_task(engine.generate(PROMPT, **options))
        await until(held.is_set)
        replacing = asyncio.create_task(engine.load_adapter("policy", new_model, replace=True))
        await until(lambda: not loaded(engine).loop.inbox.empty())
    await replacing
    new, begun = await engine.generate(PROMPT, **options), await begun
    assert bits([begun]) == bits([old]) != bits([new])
    assert begun.weights_version == old.weights_version < new.weights_version
    await until(lambda: loaded(engine).weights.adapter_bytes == held_bytes)


@pytest.mark.parametrize(("settings", "named"), [({}, "NaN"), ({"use_dora": True}, "DoRA")])
async def test_a_replacement_that_fails_changes_nothing(tiny, engine, settings, named):
    await engine.load_adapter("policy", random_adapter(tiny))
    before, broken = await engine.generate(PROMPT, adapter="policy", **SAMPLING), random_adapter(tiny, 1, **settings)
    [each for name, each in broken.named_parameters() if "lora_B" in name][-1].data[0, 0] = torch.nan
    with pytest.raises(ModelError, match=named):
        await engine.load_adapter("policy", broken, replace=True)
    with pytest.raises(InvalidConfig, match="not a LlamaForCausalLM"):
        await engine.load_adapter("policy", oracle(tiny), replace=True)
    after = await engine.generate(PROMPT, adapter="policy", **SAMPLING)
    assert (bits([after]), after.weights_version) == (bits([before]), before.weights_version)


async def test_the_version_changes_with_the_weights_or_the_adapter_and_with_nothing_else(tiny, engine):
    async def versions():
        results = [await engine.generate(PROMPT, adapter=name, max_tokens=1) for name in (None, "a", "b")]
        return [each.weights_version for each in results]

    for name in "ab":
        await engine.load_adapter(name, random_adapter(tiny))
    first = await versions()
    await engine.sleep()
    await engine.wake()
    assert await versions() == first == [0, 1, 2]
    await engine.load_adapter("a", random_adapter(tiny), replace=True)
    assert await versions() == [0, 3, 2]
    await engine.update_weights(oracle(tiny).state_dict())
    assert min(updated := await versions()) > 3 and len(set(updated)) == 3
