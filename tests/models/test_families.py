"""Gemma 4, gpt-oss, DeepSeek, Nemotron-H, Granite, LFM2 and their kin, against transformers."""

import copy
import json
import re

import pytest
import torch
from safetensors.torch import load_file

import headrace
from headrace import AsyncEngine, InvalidRequest
from tests.checkpoints import BACKENDS, error_against, logprobs, oracle, picked, random_prompts, variant
from tests.models.families import MODELS, save_family
from tests.models.quantized import round_trip_of, save_quantized
from tests.models.test_architectures import worst_error
from tests.models.test_hybrids import PROMPT, scored
from tests.support import bits, start_together

# Between them, these have every kind of layer.
UNLIKE = [*list(MODELS)[:2], "gpt_oss", "deepseek_v3", "nemotron_h", "granite4", "lfm2_moe", "olmo3"]
SPARSE = ["qwen4_moe", "deepseek_v32", "deepseek_v4", "glm5_next"]
UNLIKE += [*SPARSE, "kimi_linear"]
NEVER_QUANTIZED = (
    r"\.gate\.|router|conv1d|conv\.conv|kv_b_proj|_bias|expert_gate|in_proj_[ab]\.|inject|\.(f_[ab]|b)_proj|A_log|hc_.*fn"
    r"|weights_proj|kpool|compressor"
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    made = {}
    return lambda name: made.get(name) or made.setdefault(name, save_family(name, tmp_path_factory.mktemp("family")))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MODELS)
async def test_it_matches_transformers_under_preemption(saved, name, backend):
    assert headrace.plan(saved(name), **BACKENDS[backend]).backend == backend
    assert await worst_error(saved(name), backend, max_step_tokens=32) < 1e-3


@pytest.mark.parametrize("name", MODELS)
async def test_it_matches_over_a_long_prompt(saved, name):
    assert error_against(saved(name), await scored(saved(name), max_step_tokens=128)) < 1e-3


@pytest.mark.parametrize("name", [*UNLIKE, "nemotron_h with latent experts", "lfm2"])
async def test_sharded_it_matches_too(saved, name):
    assert error_against(saved(name), await scored(saved(name), PROMPT[:40], tensor_parallel=2)) < 1e-3


@pytest.mark.parametrize("name", UNLIKE)
async def test_load_changes_no_bit(saved, name):
    prompts, results = random_prompts(6, 10, 170), []
    for options in ({"max_running": 1, "threads": 1}, {"kv_cache_tokens": 256, "max_step_tokens": 48}):
        async with AsyncEngine(saved(name), device="cpu", dtype="bfloat16", **options) as engine:
            start_together(engine, len(prompts))
            results.append(await engine.generate_many(prompts, max_tokens=60, ignore_eos=True, logprobs=True, seed=1))
    assert bits(results[0]) == bits(results[1]) and any(each.preemptions for each in results[1])


@pytest.mark.parametrize("name", [*SPARSE, "kimi_linear"])
async def test_a_swap_or_a_prefix_hit_changes_no_bit(saved, name):
    prompts = [PROMPT[:cut] + own for cut, own in zip((140, 131, 70, 128), random_prompts(4, 5, 30))]
    sampling = {"max_tokens": 70, "ignore_eos": True, "logprobs": True, "temperature": 0}
    async with AsyncEngine(saved(name), device="cpu", prefix_cache=False, max_running=1) as engine:
        alone = await engine.generate_many(prompts, **sampling)
    async with AsyncEngine(saved(name), device="cpu") as engine:
        hits = [await engine.generate(prompt, **sampling) for prompt in prompts * 2]
    assert bits(hits) == bits(alone * 2) and all(each.usage.cached_tokens for each in hits[4:])
    async with AsyncEngine(saved(name), device="cpu", kv_cache_tokens=256, preemption="swap") as engine:
        start_together(engine, 6)
        crowded = await engine.generate_many(others := random_prompts(6, 10, 170), **sampling)
        assert engine.stats().swap_outs
        assert bits(crowded) == bits([await engine.generate(prompt, **sampling) for prompt in others])


@pytest.mark.parametrize("name", [*SPARSE, "kimi_linear", "minimax_m2"])
async def test_its_weights_are_updated_from_transformers_state(saved, name):
    trained = copy.deepcopy(oracle(saved(name)))
    with torch.no_grad():
        for number, parameter in enumerate(trained.parameters()):
            parameter += 0.02 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(number))
        expected = picked(trained(torch.tensor([PROMPT[:50]]), use_cache=False).logits[0].log_softmax(-1), PROMPT[:50])
    async with AsyncEngine(saved(name), device="cpu", dtype="float32") as engine:
        await engine.update_weights(trained.state_dict())
        result = await engine.generate(PROMPT[:50], max_tokens=1, prompt_logprobs=True)
    assert (torch.tensor(result.prompt_logprobs[1:]) - expected).abs().max() < 1e-3


@pytest.mark.parametrize("name", [*SPARSE, "kimi_linear"])
async def test_an_adapter_matches_peft(saved, name, tmp_path):
    import peft

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        settings = peft.LoraConfig(
            r=4, target_modules=r".*attn\.(q_proj|q_b_proj|o_proj|o_b_proj)", init_lora_weights=False
        )
        tuned = peft.get_peft_model(copy.deepcopy(oracle(saved(name))), settings)
        expected = picked(tuned(torch.tensor([PROMPT[:50]]), use_cache=False).logits[0].log_softmax(-1), PROMPT[:50])
    tuned.save_pretrained(tmp_path)
    async with AsyncEngine(saved(name), device="cpu", dtype="float32") as engine:
        await engine.load_adapter("tuned", tmp_path)
        result = await engine.generate(PROMPT[:50], max_tokens=1, prompt_logprobs=True, adapter="tuned")
    assert (torch.tensor(result.prompt_logprobs[1:]) - expected).abs().max() < 1e-3


@pytest.mark.parametrize("name", UNLIKE)
async def test_sixteen_bits_err_no_more_than_transformers_does(saved, name):
    exact = picked(logprobs(saved(name), PROMPT), PROMPT)
    ours = torch.tensor((await scored(saved(name), dtype="bfloat16")).prompt_logprobs[1:])
    theirs = picked(logprobs(saved(name), PROMPT, torch.bfloat16), PROMPT)
    assert 0 < (ours - exact).abs().median() < (theirs - exact).abs().median()


@pytest.mark.parametrize("name", UNLIKE)
async def test_weights_quantized_at_load_give_what_they_stand_for(saved, name, tmp_path):
    def rounded(weight, bits):
        rows = weight.flatten(0, -2)
        return round_trip_of(rows, bits)[:, : rows.shape[1]].reshape(weight.shape)

    def round_trip(weights):
        for key, weight in weights.items():
            if weight.ndim == 1 or re.search(NEVER_QUANTIZED, key):
                continue
            if name == "gpt_oss" and ".experts." in key:
                weights[key] = rounded(weight.mT, 4).mT
            else:
                weights[key] = rounded(weight, 8 if re.search("embed|head", key) else 4)
            if re.search(r"(mixer|mamba)\.in_proj", key):
                weights[key][-8:] = weight[-8:]  # the steps

    result = await scored(saved(name), PROMPT[:24], dtype="float32", quantization="int4")
    assert error_against(variant(saved(name), tmp_path, round_trip), result) < 1e-3 < error_against(saved(name), result)


@pytest.mark.parametrize("name", ["deepseek_v3", "nemotron_h"])
async def test_a_quantized_checkpoint_gives_what_its_weights_stand_for(saved, name, tmp_path):
    packed, floats = save_quantized(saved(name), tmp_path, "gptq", bits=4, group=32)
    assert error_against(floats, await scored(packed, PROMPT[:40], dtype="float32")) < 1e-3


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("deepseek_v3", "model.layers.1.mlp.experts.11.gate_proj.weight"),
        ("nemotron_h", "backbone.layers.2.mixer.experts.0.up_proj.weight"),
        ("granite4", "model.layers.0.block_sparse_moe.input_linear.weight"),
        ("lfm2_moe", "model.layers.1.feed_forward.experts.0.w1.weight"),
    ],
)
async def test_tensors_may_be_as_published_or_as_transformers_holds_them(saved, name, published, tmp_path):
    def as_held(weights):
        assert published in weights
        weights.clear()
        weights.update({key: tensor.clone() for key, tensor in oracle(saved(name)).state_dict().items()})
        assert published not in weights

    assert bits([await scored(variant(saved(name), tmp_path, as_held))]) == bits([await scored(saved(name))])


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("deepseek_v3", {"model_type": "kimi_k2", "scoring_func": "sigmoid", "topk_method": "noaux_tc"}),
        ("nemotron_h", {"layers_block_type": ..., "hybrid_override_pattern": "M*E-", "time_step_limit": ...}),
        ("granite4", {"layer_types": ["mamba", "attention"], "time_step_limit": [0.0, float("inf")]}),
        ("lfm2", {"layer_types": ..., "full_attn_idxs": [1], "intermediate_size": ..., "block_ff_dim": 160}),
        (list(MODELS)[1], {"per_layer_config": ..., "global_head_dim": 48, "num_global_key_value_heads": 1}),
    ],
)
async def test_a_config_may_be_spelt_as_published(saved, name, fields, tmp_path):
    assert bits([await scored(variant(saved(name), tmp_path, **fields))]) == bits([await scored(saved(name))])


async def test_the_unused_keys_and_values_of_a_layer_that_shares_are_skipped(saved, tmp_path):
    model = saved(UNLIKE[0])
    first = load_file(model / "model.safetensors")["model.layers.0.self_attn.k_proj.weight"]
    padded = variant(model, tmp_path, lambda weights: weights.update({"model.layers.2.self_attn.k_proj.weight": first}))
    assert bits([await scored(padded)]) == bits([await scored(model)])


def test_a_latent_cache_holds_one_vector_for_a_token(saved):
    made = headrace.plan(saved("deepseek_v3"), **BACKENDS["reference"], dtype="float32", kv_cache_tokens=512)
    config = json.loads((saved("deepseek_v3") / "config.json").read_text())
    per_token = 4 * config["num_hidden_layers"] * (config["kv_lora_rank"] + config["qk_rope_head_dim"])
    assert made.kv_cache_bytes == pytest.approx(512 * per_token, rel=0.05)


def test_a_setting_that_our_kernels_lack_sends_the_model_to_transformers_and_says_so(saved, tmp_path):
    made = headrace.plan(variant(saved("gpt_oss"), tmp_path, swiglu_alpha=1.5))
    assert made.backend == "transformers" and any("swiglu_alpha=1.5" in note for note in made.notes)


@pytest.mark.parametrize(
    "part", [{"type": "image_url", "image_url": {"url": "data:,"}}, {"type": "image", "image": b"", "text": "x"}]
)
async def test_an_image_in_a_message_is_refused_as_one(saved, part):
    async with AsyncEngine(saved("muse_glimmer")) as engine:
        with pytest.raises(InvalidRequest, match="only the text of muse_glimmer models"):
            await engine.generate([{"role": "user", "content": [{"type": "text", "text": "Look:"}, part]}])
