"""Every setting of a quantization config, and every tensor, is used, known to be harmless, or refused by name.

The settings come from the writers' own classes, so one that a new release adds fails here until it has a verdict.
Set PUBLISHED_CONFIGS to a folder of models' folders to plan those too. They need no weights.
"""

import copy
import inspect
import json
import os
import random
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from compressed_tensors.quantization.utils import calculate_qparams
from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
from safetensors.torch import load_file

import headrace
from headrace import ModelError
from headrace.models.builder import Shard
from headrace.models.source import ModelSource
from tests.checkpoints import error_against, save_random, variant
from tests.models.quantized import save_quantized
from tests.models.test_hybrids import PROMPT, scored
from tests.models.test_small_floats import save_packed


def refusal(folder):
    try:
        ModelSource(str(folder)).record(torch.float32, None, 64, Shard())
    except ModelError as error:
        return str(error)
    return ""


@pytest.fixture
def refusal_of(tiny, tmp_path):
    """Tries a quantization config without weights."""

    def attempt(settings):
        config = json.loads((tiny / "config.json").read_text()) | {"quantization_config": settings}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return refusal(tmp_path)

    return attempt


def from_modelopt(algorithm, **fields):
    quantization = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"], **fields}
    return convert_hf_quant_config_format({"producer": {"name": "modelopt"}, "quantization": quantization})


def from_compressed(preset):
    config = QuantizationConfig(config_groups={"group": preset_name_to_scheme(preset, ["Linear"])}, format="dense")
    return config.model_dump(mode="json")


def parameters(writer):
    return set(inspect.signature(writer).parameters) - {"kwargs"}


def set_at(settings, path, name, value):
    changed = place = copy.deepcopy(settings)
    for key in path:
        place = place[key]
    place[name] = value
    return changed


GPTQ = transformers.GPTQConfig(bits=4).to_dict()
GROUP, WEIGHTS = ("config_groups", "group"), ("config_groups", "group", "weights")
MIXED = from_modelopt("MIXED_PRECISION", quantized_layers={"lm_head": {"quant_algo": "NVFP4", "group_size": 16}})
# Each has a config as the tool writes it, the path to one of its objects, that object's fields, and those to refuse.
WRITERS = {
    "gptq": (GPTQ, (), parameters(transformers.GPTQConfig), ""),
    "awq": (transformers.AwqConfig().to_dict(), (), parameters(transformers.AwqConfig), ""),
    "gptq's dynamic": (GPTQ | {"dynamic": {"+:.*": {}}}, ("dynamic", "+:.*"), {"bits", "sym", "adapter"}, "adapter"),
    "bitsandbytes": (
        transformers.BitsAndBytesConfig(load_in_4bit=True).to_dict(),
        (),
        parameters(transformers.BitsAndBytesConfig),
        "load_in_8bit",
    ),
    "fp8": (
        transformers.FineGrainedFP8Config().to_dict(),
        (),
        parameters(transformers.FineGrainedFP8Config),
        "expert_dtype",
    ),
    "fbgemm": (transformers.FbgemmFp8Config().to_dict(), (), parameters(transformers.FbgemmFp8Config), ""),
    "mxfp4": (transformers.Mxfp4Config().to_dict(), (), parameters(transformers.Mxfp4Config), ""),
    "modelopt": (from_modelopt("NVFP4"), (), {"has_zero_point", "pre_quant_scale"}, "has_zero_point pre_quant_scale"),
    "modelopt's layers": (MIXED, ("quantized_layers", "lm_head"), {"pre_quant_scale"}, "pre_quant_scale"),
    "compressed": (
        from_compressed("W4A16"),
        (),
        {*QuantizationConfig.model_fields, "transform_config"} - {"config_groups", "quant_method"},
        "format moe_sparsity_config transform_config",
    ),
    "compressed group": (from_compressed("W4A16"), GROUP, set(QuantizationScheme.model_fields) - {"weights"}, "format"),
    "compressed weights": (
        from_compressed("W4A16"),
        WEIGHTS,
        set(QuantizationArgs.model_fields),
        "type block_structure sub_block_structure",
    ),
}
VALUES = {"bits": 4, "num_bits": 8, "group_size": 32, "weight_block_size": [8, 8], "format": "gptq_v2"}
VALUES |= dict.fromkeys(["modules_to_not_convert", "modules_to_convert", "llm_int8_skip_modules"], ("lm_head",))
VALUES |= dict.fromkeys(["ignore", "targets"], ("lm_head",))


@pytest.mark.parametrize("writer", WRITERS)
def test_each_field_that_a_writer_has_is_accepted_or_refused_by_name(refusal_of, writer):
    settings, path, fields, refused = WRITERS[writer]
    assert refusal_of(json.loads(json.dumps(settings))) == ""
    found = {name: refusal_of(set_at(settings, path, name, VALUES.get(name, "on"))) for name in {*fields, "novelty"}}
    assert {name for name, error in found.items() if error} == {*refused.split(), "novelty"}
    assert all(f"{name}=" in error for name, error in found.items() if error)
    assert refusal_of(set_at(settings, path, "novelty", False)) == ""


def test_how_a_checkpoint_was_made_is_harmless_and_another_packing_is_not(refusal_of):
    notes = {"pack_impl": "cpu", "offload_to_disk": True, "v2": True, "static_kv_dtype": "fp8", "_name_or_path": "a"}
    notes |= {"transformers_version": "5.0", "calibration_samples": 128, "packing_format": "auto_round:auto_gptq"}
    assert refusal_of(GPTQ | notes) == ""
    assert "packing_format=" in refusal_of(GPTQ | {"packing_format": "auto_round:gptqmodel"})


@pytest.mark.parametrize("preset", PRESET_SCHEMES)
def test_compressed_tensors_presets_are_accepted_at_four_and_eight_bits(refusal_of, preset):
    weights = preset_name_to_scheme(preset, ["Linear"]).weights
    assert bool(refusal_of(from_compressed(preset))) == bool(weights and weights.num_bits not in (4, 8))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"adapter": {"name": "lora", "path": "eora", "rank": 8}}, "adapter"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        ({"quant_method": "gptq", "format": "gptq_p"}, "gptq_p"),
        ({"quant_method": "awq", "format": "gemv_fast"}, "gemv_fast"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "awq", "w_bit": 3}, "bits=3"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (from_modelopt("NVFP4", group_size=32), "group_size"),
        (set_at(from_compressed("FP8"), WEIGHTS, "symmetric", False), "symmetric"),
    ],
)
def test_a_setting_that_changes_what_the_weights_mean_is_refused(refusal_of, settings, named):
    assert named in refusal_of(settings)


def test_published_configs_are_planned():
    folders = sorted(Path(os.environ.get("PUBLISHED_CONFIGS") or pytest.skip("PUBLISHED_CONFIGS is not set")).iterdir())
    assert folders and {each.name: error for each in folders if (error := refusal(each))} == {}


async def check(packed, floats):
    assert error_against(floats, await scored(packed, PROMPT[:20], dtype="float32", threads=1)) < 1e-3


INTEGERS = [{"num_bits": 4, "group_size": 32}, {"num_bits": 8, "group_size": 16}, {"num_bits": 4, "group_size": 16}]
FLOATS = [
    {"type": "float", "strategy": "channel"},
    {"type": "float", "strategy": "block", "block_structure": [8, 8]},
    {"type": "float", "strategy": "block", "block_structure": [16, 32]},
]
TARGETS = ["re:.*proj", "re:.*mlp.*", "re:model.layers.1", "model.layers.0.mlp.up_proj", "model.layers.0.mlp", "q_proj"]


@pytest.mark.parametrize("seed", range(6))
async def test_each_layer_has_the_scheme_that_compressed_tensors_gives_it(tiny, tmp_path, seed):
    rng = random.Random(seed)
    targets = [*rng.sample(TARGETS, 3), "Linear", *["Embedding"] * (seed % 3 == 0)]
    rng.shuffle(targets)
    schemes = FLOATS if seed % 3 == 2 else INTEGERS
    groups = {f"g{n}": {"targets": [each], "weights": schemes[n % 3]} for n, each in enumerate(targets)}
    settings = {"config_groups": groups, "ignore": ["lm_head", *rng.sample(["model.layers.1", *TARGETS[3:]], 2)]}
    model, floats = transformers.AutoModelForCausalLM.from_pretrained(tiny), {}
    apply_quantization_config(model, QuantizationConfig(**settings), show_progress=False)

    def pack(weights):
        for name, module in model.named_modules():
            if scheme := getattr(module, "quantization_scheme", None):
                weight, own = weights.pop(f"{name}.weight"), scheme.weights
                height, width = own.block_structure or (1, own.group_size or weight.shape[1])
                blocks = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
                scales = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), own)[0]
                kind = "pack-quantized" if own.type == "int" else "float-quantized"
                compressor = BaseCompressor.get_value_from_registry(kind)
                stored = compressor.compress({"weight": weight, "weight_scale": scales}, scheme)
                weights.update({f"{name}.{key}": tensor for key, tensor in stored.items()})
                floats[f"{name}.weight"] = compressor.decompress(stored, scheme)["weight"]

    packed = variant(
        tiny, tmp_path / "packed", pack, quantization_config=settings | {"quant_method": "compressed-tensors"}
    )
    assert len(floats) > 10
    await check(packed, variant(tiny, tmp_path / "floats", lambda weights: weights.update(floats)))


def test_a_plan_without_weights_does_not_take_an_ignored_parent_for_its_children(tiny, tmp_path):
    def size(*ignored):
        variant(tiny, tmp_path, quantization_config=from_compressed("W8A16") | {"ignore": ignored})
        (tmp_path / "model.safetensors").unlink()
        return headrace.plan(tmp_path).weights_bytes

    assert size() == size("model.layers.0.mlp") < size("re:model.layers.0.mlp")


def fp8_with(name, height=None, width=None, **others):
    def pack(_, weight):
        blocks = weight.unflatten(1, (-1, width or weight.shape[1])).unflatten(0, (-1, height or len(weight)))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        extra = {ending: torch.tensor(value) for ending, value in others.items()}
        return {"": codes.view(weight.shape), name: scales.squeeze(), **extra}, (codes.float() * scales).view_as(weight)

    return pack


@pytest.mark.parametrize(
    ("pack", "settings"),
    [
        (fp8_with("_scale_inv", 8, 8), {"quant_method": "fp8"}),  # some layers have as many blocks as rows
        (fp8_with("_scale", _zero_point=0.0), from_compressed("FP8")),
        (fp8_with("_scale"), {"quant_algo": "FP8", "producer": {"name": "modelopt", "version": "0.31.0"}}),
    ],
    ids=["blocks of no stated size", "zero points of zero", "no quant_method"],
)
async def test_fp8_is_read_as_its_tools_write_it(tiny, tmp_path, pack, settings):
    await check(*save_packed(tiny, tmp_path, pack, quantization_config=settings))


async def test_static_activation_scales_and_a_config_that_names_only_its_producer(tiny, tmp_path):
    packed, floats = save_packed(tiny, tmp_path, fp8_with("_scale"), quantization_config={"producer": {"name": "x"}})
    (packed / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    await check(with_tensor(packed, tmp_path / "static", "model.layers.0.mlp.up_proj.activation_scale"), floats)


async def test_a_file_beside_config_json_completes_it(tiny, tmp_path):
    packed, floats = save_quantized(tiny, tmp_path, "gptq", 4, 32, checkpoint_format="gptq_v2")
    settings = json.loads((packed / "config.json").read_text())["quantization_config"]
    (packed / "quantize_config.json").write_text(json.dumps(settings))
    await check(variant(packed, tmp_path / "terse", quantization_config={"quant_method": "gptq", "bits": 4}), floats)
    other = variant(packed, tmp_path / "other", quantization_config=settings | {"checkpoint_format": "gptq"})
    assert "quantize_config.json names another" in refusal(other)


@pytest.mark.parametrize("spelling", ["compression_config", "no num_bits", "bitsandbytes without quant_method"])
def test_older_and_terser_spellings_are_planned_alike(tiny, tmp_path, spelling):
    full = from_compressed("W8A16")
    terse = {"compression_config": full}
    if spelling == "no num_bits":
        terse = {"quantization_config": set_at(full, WEIGHTS, "num_bits", None)}
    elif spelling.startswith("bitsandbytes"):
        full, terse = WRITERS["bitsandbytes"][0], {"quantization_config": {"load_in_4bit": True}}
    folders = variant(tiny, tmp_path / "full", quantization_config=full), variant(tiny, tmp_path / "terse", **terse)
    for folder in folders:
        (folder / "model.safetensors").unlink()
    one, other = (headrace.plan(folder).weights_bytes for folder in folders)
    assert one == other < headrace.plan(tiny).weights_bytes


def test_an_asymmetric_layer_must_have_its_zero_points(tiny, tmp_path):
    packed, _ = save_quantized(tiny, tmp_path, "compressed-tensors", 4, 32, format="pack-quantized")
    name = "model.layers.1.mlp.up_proj.weight_zero_point"
    assert name in refusal(variant(packed, tmp_path / "without", lambda weights: weights.pop(name)))


def with_tensor(model, folder, name):
    return variant(model, folder, lambda weights: weights.update({name: torch.ones(4)}))


@pytest.mark.parametrize("ending", ["bias", "pre_quant_scale"])
def test_an_unread_tensor_of_any_module_that_runs_is_refused_by_name(tiny, tmp_path, ending):
    names = [name.removesuffix("weight") + ending for name in load_file(tiny / "model.safetensors")]
    assert [name for name in names if name not in refusal(with_tensor(tiny, tmp_path, name))] == []


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.mlp.up_proj.activation_scale",
        "model.layers.0.mlp.experts.down_proj_input_scale",
        "model.layers.0.self_attn.k_proj.k_bias",
        "model.layers.2.eh_proj.weight",
        "model.rotary_emb.inv_freq",
        "model.vision_tower.encoder.layers.0.mlp.fc1.weight",
        "mtp.layers.0.mlp.up_proj.weight",
        "v_head.summary.weight",
    ],
)
def test_a_tensor_that_cannot_change_the_output_is_ignored(tiny, tmp_path, name):
    assert refusal(with_tensor(tiny, tmp_path, name)) == ""


async def test_a_model_that_runs_through_transformers_refuses_an_unread_tensor_too(tmp_path):
    model = save_random("cohere", tmp_path / "model")
    await scored(with_tensor(model, tmp_path / "head", "v_head.weight"), PROMPT[:4])
    with pytest.raises(ModelError, match=r"up_proj\.bias"):
        await scored(with_tensor(model, tmp_path / "bias", "model.layers.0.mlp.up_proj.bias"), PROMPT[:4])
