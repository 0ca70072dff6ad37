from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

import headrace
from headrace import AsyncEngine, ModelError
from headrace.models.architectures import FAMILIES
from headrace.models.layers.positions import alibi_slopes
from tests import checkpoints
from tests.checkpoints import BACKENDS, error_against, random_prompts, save_random, variant
from tests.small_configs import small_config
from tests.support import before_forward, start_together, until

ORIGINAL = {"original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"rope_type": "yarn", "factor": 32.0, **ORIGINAL}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.1] * 6, "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 9.0]}
GEMMA = {"head_dim": 32, "sliding_window": 12, "query_pre_attn_scalar": 20}
MODELS = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3 scaling": ("llama", {"rope_parameters": {**LLAMA3, "rope_theta": 500.0}}),
    "linear scaling": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e5}}),
    "yarn scaling": ("llama", {"rope_parameters": {**YARN, "rope_theta": 100.0}}),
    "mistral": ("mistral", {"sliding_window": 12, "head_dim": 24}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma": ("gemma", {"head_dim": 32}),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": (
        "gemma3_text",
        {**GEMMA, "sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi3": ("phi3", {"sliding_window": 12, "partial_rotary_factor": 0.75, "rope_parameters": LONGROPE, **ORIGINAL}),
    "gpt2": ("gpt2", {"num_key_value_heads": ..., "intermediate_size": ..., "scale_attn_by_inverse_layer_idx": True}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 12}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "mlp_only_layers": [0]},
    ),
}


async def worst_error(model, backend="native", oracle=None, **options):
    """Under preemption, past any window. Triton's interpreter is slow, and is preempted in other tests."""
    count, max_tokens = (2, 2) if backend == "triton" else (4, 45)
    async with AsyncEngine(model, **BACKENDS[backend], dtype="float32", kv_cache_tokens=128, **options) as engine:
        scoring = {"logprobs": True, "prompt_logprobs": True, "ignore_eos": True, "seed": 0, "on_error": "raise"}
        start_together(engine, count)
        results = await engine.generate_many(random_prompts(count, 18, 30), max_tokens=max_tokens, **scoring)
        assert engine.stats().preemptions > 0 or backend == "triton"
    return max(error_against(oracle or model, result) for result in results)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MODELS)
async def test_a_family_matches_transformers(tmp_path, name, backend):
    model_type, fields = MODELS[name]
    assert await worst_error(save_random(model_type, tmp_path, **fields), backend) < 1e-3


@pytest.mark.parametrize(
    "scaling", [LLAMA3, {"type": "linear", "factor": 2.0}, {"type": "yarn", "factor": 32.0, **ORIGINAL}]
)
async def test_the_old_spelling_of_rotary_scaling_is_read(tiny, tmp_path, scaling):
    assert (
        await worst_error(variant(tiny, tmp_path, rope_parameters=..., rope_theta=300.0, rope_scaling=scaling)) < 1e-3
    )


async def test_long_rotary_factors_follow_the_context_asked_for_and_never_memory(tmp_path):
    model = save_random("phi3", tmp_path, **MODELS["phi3"][1] | {"original_max_position_embeddings": 64})
    results = []
    for options in ({}, {"kv_cache_tokens": 48}, {"max_context": 48}):
        async with AsyncEngine(model, **options) as engine:
            results.append(await engine.generate(list(range(5, 45)), max_tokens=0, prompt_logprobs=True))
    assert "max_context=64" in headrace.plan(model).notes[0] and not headrace.plan(model, max_context=48).notes
    assert results[0].prompt_logprobs == results[1].prompt_logprobs != results[2].prompt_logprobs
    assert error_against(model, results[2]) < 1e-3


# These are fixed in transformers' code, and so are not among its configs' fields. Matching its logits tests them.
UNSTORED = {
    "deepseek_v4": {"num_hash_layers": 3},
    **{name: {"indexer_rope_interleave": True} for name in ("glm5_next_text", "glm_moe_dsa")},
    **{name: {"partial_rotary_factor": 1.0} for name in ("qwen4_text", "qwen4_moe_text", "qwen4_exp_text")},
}


@pytest.mark.parametrize("model_type", sorted(FAMILIES.keys() - {"baichuan", "kimi_k2"}))
def test_defaults_are_transformers_own(model_type):
    theirs = transformers.AutoConfig.for_model(model_type)
    if "use_sliding_window" in vars(theirs):  # without it, transformers forgets the window
        theirs = transformers.AutoConfig.for_model(model_type, use_sliding_window=True)
    family, fields = FAMILIES[model_type], theirs.to_dict()
    rotary = fields.get("rope_parameters") or {}
    fields = rotary.get("full_attention", rotary) | UNSTORED.get(model_type, {}) | fields
    fields |= {usual: fields[own] for own, usual in family.aliases.items() if own in fields}
    derived = {"hidden_act", "hidden_activation", "intermediate_size", "num_hidden_layers", "first_k_dense_replace"}
    for name, value in family.defaults.items():
        if name == "rope_parameters":
            assert value.items() <= rotary.items()
        elif name != "per_layer_config" and (name in fields or name not in derived):
            assert value == fields[name], name


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", ["7b", "13b"])
async def test_baichuan2_matches_an_equivalent_llama(tmp_path, monkeypatch, size, backend):
    """The oracle has the head already normalized. For ALiBi it has no rotation, and Bloom's biases in its mask."""
    heads = 6
    llama = save_random(
        "llama", tmp_path / "llama", hidden_size=96, num_attention_heads=heads, num_key_value_heads=heads
    )

    def pack(weights):
        for layer in range(2):
            at = f"model.layers.{layer}.self_attn"
            weights[f"{at}.W_pack.weight"] = torch.cat([weights.pop(f"{at}.{name}_proj.weight") for name in "qkv"])

    def normalize(weights):
        weights["lm_head.weight"] = torch.nn.functional.normalize(weights["lm_head.weight"])

    positions = {"max_position_embeddings": ..., "model_max_length": 512} if size == "13b" else {}
    baichuan = variant(llama, tmp_path / "baichuan", pack, model_type="baichuan", rope_parameters=..., **positions)
    if size == "13b":
        code = transformers.models.llama.modeling_llama
        attend = code.eager_attention_forward

        def biased(module, query, key, value, mask, **options):
            bias = build_alibi_tensor(torch.ones(1, key.shape[2]), heads, torch.float32)
            return attend(module, query, key, value, mask + bias[None], **options)

        monkeypatch.setattr(code, "eager_attention_forward", biased)
        monkeypatch.setattr(code, "apply_rotary_pos_emb", lambda query, key, *_: (query, key))
    assert await worst_error(baichuan, backend, oracle=variant(llama, tmp_path / "oracle", normalize)) < 1e-3


def test_alibi_slopes_for_forty_heads_are_blooms():
    torch.testing.assert_close(alibi_slopes(40), build_alibi_tensor(torch.ones(1, 2), 40, torch.float32)[:, 0, 1])


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("gpt_neox", {"num_key_value_heads": ...}),
        ("olmo2", {"hidden_act": "relu"}),
        ("llama", {"hidden_act": "relu"}),
        ("cohere", {}),
        ("starcoder2", {"sliding_window": 12}),
        ("opt", {"num_key_value_heads": ..., "word_embed_proj_dim": 64}),
    ],
)
async def test_other_decoders_run_through_transformers(tmp_path, model_type, fields):
    model = save_random(model_type, tmp_path, **fields)
    assert headrace.plan(model).backend == "transformers"
    assert await worst_error(model, "reference") < 1e-3


async def test_a_window_that_the_model_ignores_is_found_out_by_the_check(tmp_path):
    model = save_random("starcoder2", tmp_path / "plain")
    stray = save_random("stablelm", tmp_path / "stray", sliding_window=12)
    for folder in (model, stray):
        assert "batched" in headrace.plan(folder).notes[0]
        assert await worst_error(folder, "reference") < 1e-3


LLAMA4 = {"head_dim": 16, "num_local_experts": 2, "intermediate_size_mlp": 32, "no_rope_layers": [1, 0]}
LAST_RESORT = {
    "mamba": ("mamba", {}),
    "bloom": ("bloom", {"num_key_value_heads": ...}),
    "llama4 with chunks": ("llama4_text", LLAMA4 | {"attention_chunk_size": 16}),
    "llama4 with late scaling": ("llama4_text", LLAMA4 | {"layer_types": ["full_attention"] * 2, "floor_scale": 20}),
}


@pytest.mark.parametrize("name", LAST_RESORT)
async def test_what_cannot_be_batched_runs_on_transformers_own_cache(tmp_path, name):
    model_type, fields = LAST_RESORT[name]
    model = save_random(model_type, tmp_path, **fields)
    made = headrace.plan(model)
    assert made.backend == "transformers" and "a request at a time, since" in made.notes[0] and not made.swap_bytes
    async with AsyncEngine(model, device="cpu", max_step_tokens=16, max_running=3) as engine:
        faults = [RuntimeError("once")]

        def fail_once(spans):
            if faults and spans[0].start > 40:
                raise faults.pop()

        scoring = {"logprobs": True, "prompt_logprobs": True, "ignore_eos": True, "seed": 0, "max_tokens": 30}
        with before_forward(engine, fail_once):
            early = [await engine.submit(prompt, **scoring, priority=1) for prompt in random_prompts(3, 20, 40)]
            await until(lambda: engine.stats().generated_tokens > 9)
            urgent = await engine.generate([7] * 30, **scoring, priority=-9)
            await until(lambda: all(stream.completion for stream in early))
    assert engine.stats().preemptions and not faults
    assert max(error_against(model, each) for each in (urgent, *(stream.completion for stream in early))) < 1e-3


@pytest.mark.parametrize("model_type", ["starcoder2", "mamba"])
async def test_a_model_run_through_transformers_is_unaffected_when_its_file_is_overwritten(tmp_path, model_type):
    weights = save_random(model_type, tmp_path) / "model.safetensors"
    options = {"max_tokens": 4, "ignore_eos": True, "temperature": 0, "logprobs": True}
    async with AsyncEngine(weights.parent, device="cpu", prefix_cache=False) as engine:
        assert engine.plan.backend == "transformers"
        before = await engine.generate([5, 6, 7], **options)
        with weights.open("r+b") as file:
            file.write(bytes(weights.stat().st_size))
        after = await engine.generate([5, 6, 7], **options)
    assert (after.token_ids, after.logprobs) == (before.token_ids, before.logprobs)


async def test_a_model_that_is_no_decoder_and_no_encoder_of_ours_is_refused_by_name(tmp_path):
    with pytest.raises(ModelError, match="electra"):
        await AsyncEngine(save_random("electra", tmp_path)).start()


@pytest.mark.parametrize("fields", [{"num_key_value_heads": 3}, {"hidden_size": "wide"}, {"model_type": "novel"}])
def test_a_field_that_nothing_can_run_is_named(tiny, tmp_path, fields):
    with pytest.raises(ModelError, match=next(iter(fields))):
        headrace.plan(variant(tiny, tmp_path, **fields))


@pytest.mark.parametrize("fields", [{"hidden_act": "relu"}, {"rope_interleaved": True}, {"partial_rotary_factor": 0.5}])
def test_a_field_that_our_kernels_lack_is_named_as_the_reason_for_transformers(tiny, tmp_path, fields):
    made = headrace.plan(variant(tiny, tmp_path, **fields))
    assert made.backend == "transformers" and any(f"{next(iter(fields))}=" in note for note in made.notes)


@pytest.mark.parametrize("fields", [{"quantization_config": {"quant_method": "fp8"}}, {"model_type": "baichuan"}])
def test_the_field_is_still_named_if_transformers_cannot_step_in(tiny, tmp_path, fields):
    with pytest.raises(ModelError, match="hidden_act=relu"):
        headrace.plan(variant(tiny, tmp_path, hidden_act="relu", **fields))


@pytest.mark.parametrize("model_type", ["mamba", "olmo_hybrid", "starcoder2"])
async def test_transformers_leaves_the_global_random_generator_to_the_application(tmp_path, model_type, monkeypatch):
    """The application draws a number in the middle of loading, which restoring a saved state would undo."""
    model = checkpoints.save_random_model(small_config(model_type), tmp_path)
    load, drawn = transformers.PreTrainedModel.tie_weights, []
    expected = torch.Generator().set_state(torch.get_rng_state())

    def tie_weights(*arguments, **options):
        with ThreadPoolExecutor(1) as application:
            drawn.append(application.submit(torch.rand, 1).result())
        return load(*arguments, **options)

    monkeypatch.setattr(transformers.PreTrainedModel, "tie_weights", tie_weights)
    async with AsyncEngine(model, device="cpu") as engine:
        await engine.sleep()
        await engine.wake()
        await engine.generate([5, 6], max_tokens=2)
    assert drawn and drawn == [torch.rand(1, generator=expected) for _ in drawn]
    assert torch.equal(torch.get_rng_state(), expected.get_state())


async def test_remote_code_runs_only_when_trusted(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    places = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    model, ran = variant(tiny, tmp_path / "model", model_type="own", auto_map=places), tmp_path / "ran"
    (model / "own.py").write_text(
        f"import transformers\nopen({str(ran)!r}, 'w').close()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    with pytest.raises(ModelError, match="trust_remote_code=True"):
        await AsyncEngine(model).start()
    assert not ran.exists()
    assert await worst_error(model, "reference", oracle=tiny, trust_remote_code=True) < 1e-3


TEXT = (
    "The mill stood where the river narrowed. A channel, cut from the bank a mile upstream, carried water to the "
    "wheel at a steady height, whatever the season. In 1847 the owners replaced the wheel with a turbine, and"
)


@pytest.mark.hub
@pytest.mark.parametrize("model", [checkpoints.SMOL, "openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"])
async def test_real_weights_match_transformers_in_float32(model):
    async with AsyncEngine(model, dtype="float32") as engine:
        result = await engine.generate(TEXT, max_tokens=24, temperature=0, logprobs=True, prompt_logprobs=True)
    assert result.prompt_token_ids == transformers.AutoTokenizer.from_pretrained(model)(TEXT).input_ids
    assert error_against(model, result) < 1e-3
    table = checkpoints.logprobs(model, result.prompt_token_ids + result.token_ids)
    assert result.token_ids == table.argmax(-1)[len(result.prompt_token_ids) - 1 : -1].tolist()


@pytest.mark.hub
async def test_the_default_dtype_is_no_further_from_float32_than_transformers_bfloat16(smol):
    result = await smol.generate(TEXT, max_tokens=0, prompt_logprobs=True)
    ids = result.prompt_token_ids
    exact, theirs = (
        checkpoints.picked(checkpoints.logprobs(checkpoints.SMOL, ids, kind), ids)
        for kind in (torch.float32, torch.bfloat16)
    )
    assert error_against(checkpoints.SMOL, result) <= (theirs - exact).abs().max()


@pytest.mark.hub
async def test_the_real_model_runs_on_triton_with_preemption():
    async with AsyncEngine(
        checkpoints.SMOL, **checkpoints.TRITON, dtype="float32", kv_cache_tokens=32, max_running=1
    ) as engine:
        ids = await engine.tokenize(TEXT)
        first = await engine.submit(ids[:15], max_tokens=4, temperature=0)
        await anext(first)
        results = [await engine.generate(ids[20:30], max_tokens=1, temperature=0, priority=-1)]
        async for _ in first:
            pass
        assert first.completion.preemptions == 1
    for result in [*results, first.completion]:
        table = checkpoints.logprobs(checkpoints.SMOL, result.prompt_token_ids + result.token_ids)
        assert result.token_ids == table.argmax(-1)[len(result.prompt_token_ids) - 1 : -1].tolist()
