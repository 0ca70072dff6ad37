"""Qwen3.5, Qwen3.6 and Qwen3-Next, against transformers."""

import json
import re

import pytest
import torch
import transformers

from headrace import AsyncEngine, InvalidConfig, ModelError
from tests.checkpoints import BACKENDS, error_against, logprobs, picked, random_prompts, save_tokenizer, variant
from tests.models.hybrids import FIELDS, save_hybrid
from tests.models.quantized import round_trip_of, save_quantized
from tests.support import bits

SCORED = {"max_tokens": 6, "ignore_eos": True, "logprobs": True, "prompt_logprobs": True, "seed": 0}
(PROMPT,) = random_prompts(1, 330, 330)


@pytest.fixture(scope="module", params=FIELDS)
def model(request, tmp_path_factory):
    return save_hybrid(request.param, tmp_path_factory.mktemp("hybrid"))


async def scored(folder, prompt=PROMPT, **options):
    async with AsyncEngine(folder, **{"device": "cpu", **options}) as engine:
        return await engine.generate(prompt, **SCORED)


@pytest.mark.parametrize("backend", BACKENDS)
async def test_it_matches_transformers_in_float32(model, backend):
    assert error_against(model, await scored(model, **BACKENDS[backend], max_step_tokens=128)) < 1e-3


def test_the_checkpoint_remembers_its_first_tokens_through_its_states_alone(tmp_path):
    """Otherwise a state that was dropped between spans would go unnoticed."""
    folder = save_hybrid("qwen3_5_text", tmp_path, layer_types=["linear_attention"] * 3)
    whole, changed = (logprobs(folder, start + PROMPT[20:])[-1] for start in (PROMPT[:20], PROMPT[20:40]))
    assert (whole - changed).abs().max() > 0.01


async def test_a_model_with_no_attention_at_all_runs(tmp_path):
    folder = save_hybrid("qwen3_5_text", tmp_path, layer_types=["linear_attention"] * 3)
    assert error_against(folder, await scored(folder)) < 1e-3


async def test_sharded_it_matches_too(model):
    assert error_against(model, await scored(model, tensor_parallel=2)) < 1e-3


async def test_ranks_with_unequal_heads_share_the_first_ones_tables(tmp_path):
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3, "linear_num_key_heads": 2}
    folder = save_hybrid("qwen3_5_text", tmp_path, **heads)
    assert error_against(folder, await scored(folder, tensor_parallel=2)) < 1e-3
    with pytest.raises(InvalidConfig, match="2 linear key heads"):
        await scored(folder, tensor_parallel=3)


async def test_sixteen_bits_err_no_more_than_transformers_does(model):
    exact = picked(logprobs(model, PROMPT), PROMPT)
    ours = torch.tensor((await scored(model, dtype="bfloat16")).prompt_logprobs[1:])
    theirs = picked(logprobs(model, PROMPT, torch.bfloat16), PROMPT)
    assert 0 < (ours - exact).abs().median() < (theirs - exact).abs().median()


@pytest.mark.parametrize("backend", BACKENDS)
async def test_weights_quantized_at_load_give_what_they_stand_for(model, tmp_path, backend):
    def round_trip(weights):
        for name, weight in weights.items():
            if weight.ndim == 2 and not re.search(r"(gate|in_proj_(a|b|ba))\.weight", name):
                weights[name] = round_trip_of(weight, 4 if "_proj" in name else 8)[:, : weight.shape[1]]

    result = await scored(model, PROMPT[:24], **BACKENDS[backend], dtype="float32", quantization="int4")
    assert error_against(variant(model, tmp_path, round_trip), result) < 1e-3 < error_against(model, result)


@pytest.mark.parametrize("ranks", [1, 2])
async def test_a_quantized_checkpoint_gives_what_its_weights_stand_for(model, tmp_path, ranks):
    packed, floats = save_quantized(model, tmp_path, "gptq", bits=4, group=32)
    assert error_against(floats, await scored(packed, dtype="float32", tensor_parallel=ranks)) < 1e-3


@pytest.mark.parametrize("wrapper", ["qwen3_5", "qwen3_5_moe"])
async def test_the_text_model_loads_from_a_published_wrapper(wrapper, tmp_path):
    text = save_hybrid(f"{wrapper}_text", tmp_path)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=json.loads((text / "config.json").read_text()), vision_config=vision
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    inner = transformers.AutoModelForCausalLM.from_pretrained(text)
    whole.model.language_model.load_state_dict(inner.model.state_dict())
    whole.lm_head.load_state_dict(inner.lm_head.state_dict())
    whole.save_pretrained(tmp_path / "saved")
    save_tokenizer(tmp_path / "saved")

    def add_prediction_head(weights):
        assert any("visual" in name for name in weights) and "model.language_model.norm.weight" in weights
        weights["mtp.layers.0.input_layernorm.weight"] = torch.ones(64)

    published = variant(tmp_path / "saved", tmp_path / "published", add_prediction_head)
    assert bits([await scored(published)]) == bits([await scored(text)])


async def test_experts_may_be_stacked_in_two_tensors_beside_a_prediction_head(tmp_path):
    apart = save_hybrid("qwen3_5_moe_text", tmp_path)

    def stack(weights):
        for name in [name for name in weights if re.search(r"experts\.\d", name)]:
            del weights[name]
        held = transformers.AutoModelForCausalLM.from_pretrained(apart).state_dict()
        weights.update({name: tensor for name, tensor in held.items() if ".experts." in name})
        assert weights["model.layers.0.mlp.experts.gate_up_proj"].shape == (6, 64, 64)
        weights["mtp.layers.0.input_layernorm.weight"] = torch.ones(64)

    assert bits([await scored(variant(apart, tmp_path / "stacked", stack))]) == bits([await scored(apart)])


@pytest.mark.parametrize(
    "field", [{"linear_num_key_heads": 3}, {"linear_conv_kernel_dim": 17}, {"layer_types": ["mamba"] * 3}]
)
async def test_a_config_that_cannot_run_is_refused_by_its_field(hybrid, tmp_path, field):
    with pytest.raises(ModelError, match=next(iter(field))):
        await scored(variant(hybrid, tmp_path, **field))
