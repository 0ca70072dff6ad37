"""The prompt's final hidden states, against transformers."""

import json

import numpy
import pytest
import torch

from headrace import AsyncEngine, InvalidRequest
from tests.checkpoints import BACKENDS, oracle, random_prompts, save_random
from tests.models.families import save_family
from tests.support import start_together

(PROMPT,) = random_prompts(1, 70, 70)


async def check(model, prompt=PROMPT, **options):
    with torch.no_grad():
        expected = oracle(model)(torch.tensor([prompt]), output_hidden_states=True, use_cache=False).hidden_states[-1]
    async with AsyncEngine(model, dtype="float32", max_step_tokens=32, **options) as engine:
        every = await engine.generate(prompt, max_tokens=0, hidden_states="all")
        last = await engine.generate(prompt, max_tokens=2, hidden_states="last")
    assert every.hidden_states.dtype == numpy.float32 and every.prompt_logprobs is None
    numpy.testing.assert_allclose(every.hidden_states, expected[0].numpy(), atol=1e-3)
    numpy.testing.assert_allclose(json.loads(json.dumps(last.to_dict()))["hidden_states"], expected[0, -1], atol=1e-3)


@pytest.mark.parametrize("setup", [*BACKENDS.values(), {"device": "cpu", "tensor_parallel": 2}], ids=[*BACKENDS, "two"])
async def test_they_match_transformers(tiny, setup):
    await check(tiny, PROMPT[:35], **setup)


@pytest.mark.parametrize("name", ["granite", "qwen4", "deepseek_v4", "lfm2"])
async def test_they_match_in_families_that_end_in_their_own_way(name, tmp_path):
    await check(save_family(name, tmp_path), device="cpu")


@pytest.mark.parametrize("model", ["tiny", "hybrid"])
async def test_load_and_prefix_hits_change_no_bit(request, model):
    prompts, options = random_prompts(8, 10, 170), {"max_tokens": 60, "ignore_eos": True}
    async with AsyncEngine(request.getfixturevalue(model), device="cpu", kv_cache_tokens=256) as engine:
        start_together(engine, len(prompts))
        crowded = await engine.generate_many(prompts, hidden_states="all", **options)
        assert any(each.preemptions for each in crowded)
        for prompt, result in zip(prompts, crowded):
            assert numpy.array_equal(
                (await engine.generate(prompt, hidden_states="all", max_tokens=1)).hidden_states, result.hidden_states
            )
            hit = await engine.generate(prompt, hidden_states="last", max_tokens=1)
            assert hit.usage.cached_tokens or len(prompt) < 70
            assert numpy.array_equal(hit.hidden_states, result.hidden_states[-1])


async def test_a_model_that_runs_through_transformers_refuses(tmp_path):
    async with AsyncEngine(save_random("phi", tmp_path), device="cpu") as engine:
        with pytest.raises(InvalidRequest, match="hidden_states needs"):
            await engine.generate(PROMPT, hidden_states="last")
        assert (await engine.generate(PROMPT, max_tokens=2, logits_processors=lambda ids, logits: logits)).token_ids
