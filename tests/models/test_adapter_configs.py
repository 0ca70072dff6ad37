"""Every setting and tensor that PEFT saves gives PEFT's own answers, or is refused by name."""

import dataclasses
import re

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace import AsyncEngine, Engine, ModelError
from headrace.models.files import ModelFiles
from headrace.models.lora import Lora
from tests.checkpoints import save_random
from tests.models.adapters import edited, error_against_peft, save_adapter
from tests.models.test_adapters import PROMPT, SAMPLING

# Each of these is saved by PEFT, and must give its answers.
APPLIED = {
    "r": {"r": 3},
    "lora_alpha": {"lora_alpha": 5},
    "lora_dropout": {"lora_dropout": 0.5},
    "target_modules": {"target_modules": r".*\.1\..*_proj"},
    "exclude_modules": {"exclude_modules": ["q_proj"]},
    "layers_to_transform": {"target_modules": ["v_proj"], "layers_to_transform": [1]},
    "layers_pattern": {"target_modules": ["v_proj"], "layers_to_transform": [0], "layers_pattern": "layers"},
    "use_rslora": {"use_rslora": True},
    "rank_pattern": {"rank_pattern": {"v_proj": 2}},
    "alpha_pattern": {"alpha_pattern": {"^model.layers.0.mlp.up_proj": 1}},
    "task_type": {"task_type": "CAUSAL_LM"},
    "ensure_weight_tying": {"ensure_weight_tying": True},
    "velora_config": {"velora_config": {}},
    "monteclora_config": {"monteclora_config": {}},
    **{name: {"init_lora_weights": name} for name in ("gaussian", "orthogonal", "mica", "nora")},
}
# PEFT reads these only to find the base, to prepare for training, or along with a setting that is refused.
INERT = (
    "base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode", "runtime_config",
    "fan_in_fan_out", "megatron_core", "megatron_config", "qalora_group_size", "loftq_config", "eva_config",
    "corda_config", "astra_config", "lora_ga_config",
)  # fmt: skip


@pytest.fixture(scope="module")
def shared(tiny):
    with Engine(tiny, device="cpu", threads=1) as engine:
        yield engine


@pytest.fixture
def plain(tiny, tmp_path):
    return save_adapter(tiny, tmp_path / "plain")


def refusal(folder):
    try:
        Lora.open(ModelFiles(str(folder)))
    except ModelError as error:
        return str(error)
    return ""


@pytest.mark.filterwarnings("ignore:.*ensure_weight_tying")
@pytest.mark.parametrize("name", APPLIED)
def test_a_setting_that_is_accepted_gives_pefts_answers(shared, tiny, tmp_path, name):
    adapter = save_adapter(tiny, tmp_path, **APPLIED[name])
    shared.load_adapter(name, adapter)
    assert error_against_peft(tiny, adapter, shared.generate(PROMPT, adapter=name, **SAMPLING)) < 1e-3


def test_every_other_setting_is_inert_or_refused_by_name(plain):
    saved, wrong = (plain / "adapter_config.json").read_text(), []
    for name in {field.name for field in dataclasses.fields(peft.LoraConfig)} - APPLIED.keys() | {"novelty"}:
        error = refusal(edited(plain, **{name: "on"}))
        wrong += [] if (error == "" if name in INERT else f"{name}=on" in error) else [name]
        (plain / "adapter_config.json").write_text(saved)
    assert wrong == []


def test_what_trainers_note_in_the_config_changes_nothing(plain):
    digest = Lora.open(ModelFiles(str(plain))).digest()
    notes = {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True, "unsloth_version": "2026.3"}
    notes |= {"lora_dtype": "bfloat16", "lorap_emb_lr": 1e-6, "_commit_hash": "a", "model_type": "llama"}
    assert Lora.open(ModelFiles(str(edited(plain, **notes)))).digest() == digest


def test_an_initialization_that_changes_the_base_is_refused(plain):
    kind = next(field.type for field in dataclasses.fields(peft.LoraConfig) if field.name == "init_lora_weights")
    names = {*re.findall(r"""["'](\w+)["']""", str(kind)), "lora_ga", "pissa_niter_4"}
    accepted = {name for name in names if not refusal(edited(plain, init_lora_weights=name))}
    assert "pissa" in names and accepted == (names & APPLIED.keys()) | {"eva"}


def with_tensors(adapter, tensors):
    path = adapter / "adapter_model.safetensors"
    save_file(load_file(path) | {f"base_model.model.{name}": each.clone() for name, each in tensors.items()}, path)
    return adapter


@pytest.mark.parametrize(("tied", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
async def test_copies_of_the_embeddings_are_accepted_only_if_they_are_unchanged(tmp_path, tied, dtype):
    base = save_random("llama", tmp_path / "base", tie_word_embeddings=tied)
    weights, adapter = load_file(base / "model.safetensors"), save_adapter(base, tmp_path / "adapter")
    table, digest = weights["model.embed_tokens.weight"].to(dtype), Lora.open(ModelFiles(str(adapter))).digest()
    copies = {"model.embed_tokens.weight": table, "lm_head.weight": weights.get("lm_head.weight", table)}
    async with AsyncEngine(base, adapters={"bare": adapter}, device="cpu", threads=1) as engine:
        await engine.load_adapter("copied", with_tensors(adapter, copies))
        bare, copied = [await engine.generate(PROMPT, adapter=name, **SAMPLING) for name in ("bare", "copied")]
        assert bare.logprobs == copied.logprobs and Lora.open(ModelFiles(str(adapter))).digest() == digest
        for name, tensor in copies.items():
            for changed in (torch.cat([tensor[:-1], 1.1 * tensor[-1:]]), torch.cat([tensor, tensor[:1]])):
                with pytest.raises(ModelError, match=f"{name}, which differs"):
                    await engine.load_adapter("changed", with_tensors(adapter, copies | {name: changed}))
    with pytest.raises(ModelError, match="which differs"):
        await AsyncEngine(adapter).start()


def test_a_layer_of_another_stack_never_replaces_the_models_own(plain):
    def halves(stack):
        layer = f"{stack}.layers.0.self_attn.q_proj"
        return {f"{layer}.lora_A.weight": torch.ones(4, 64), f"{layer}.lora_B.weight": torch.ones(64, 4)}

    digest = Lora.open(ModelFiles(str(plain))).digest()
    assert Lora.open(ModelFiles(str(with_tensors(plain, halves("mtp"))))).digest() == digest
    assert "talker.layers.0" in refusal(with_tensors(plain, halves("talker")))
