"""FP8, MXFP4, NVFP4, bitsandbytes and mixed checkpoints, each against the library that writes it."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

import headrace
from tests.checkpoints import BACKENDS, error_against, save_random, variant
from tests.models.families import save_family
from tests.models.quantized import save_quantized
from tests.models.test_hybrids import PROMPT, scored

OPTIONS = pytest.mark.parametrize("options", [*BACKENDS.values(), {"tensor_parallel": 2}], ids=[*BACKENDS, "sharded"])


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_random("llama", tmp_path_factory.mktemp("wide"), hidden_size=128, intermediate_size=384)


def save_packed(model, folder, pack, **fields):
    """`pack(name, weight)` gives a layer's tensors by their endings and its floats, or None to leave it."""
    floats = {}

    def pack_all(weights):
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            if packed := pack(name, weights[name]):
                del weights[name]
                weights.update({name + ending: tensor for ending, tensor in packed[0].items()})
                floats[name] = packed[1].float()

    packed = variant(model, folder / "packed", pack_all, **fields)
    return packed, variant(model, folder / "floats", lambda weights: weights.update(floats))


async def check(packed, floats, options):
    assert error_against(floats, await scored(packed, PROMPT[:20], dtype="float32", **options)) < 1e-3
    made = headrace.plan(packed, dtype="float32")
    assert made.weights_bytes < 1.15 * (packed / "model.safetensors").stat().st_size
    (packed / "model.safetensors").unlink()
    assert headrace.plan(packed, dtype="float32").weights_bytes == pytest.approx(made.weights_bytes, rel=0.02)


def by_modelopt(name, weight):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    if "self_attn" in name:
        packed, scale = FP8QTensor.quantize(weight)
        return {"": packed._quantized_data, "_scale": scale}, packed.dequantize(scale=scale)
    packed, scales, whole = NVFP4QTensor.quantize(weight, 16)
    floats = packed.dequantize(scale=scales, double_scale=whole, block_sizes={-1: 16})
    return {"": packed._quantized_data, "_scale": scales, "_scale_2": whole}, floats


@OPTIONS
async def test_modelopts_mixed_precision(wide, tmp_path, options):
    names = [name.removesuffix(".weight") for name in load_file(wide / "model.safetensors") if "_proj" in name]
    layers = {name: {"quant_algo": "FP8" if "self_attn" in name else "W4A16_NVFP4"} for name in names}
    scheme = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    await check(*save_packed(wide, tmp_path, by_modelopt, quantization_config=scheme), options)


async def test_modelopt_may_keep_its_settings_in_a_file_of_their_own(wide, tmp_path):
    packed, floats = save_packed(wide, tmp_path, lambda name, weight: "mlp" in name and by_modelopt(name, weight))
    settings = {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "model.layers.*.self_attn*"]}
    (packed / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    await check(packed, floats, {})


@OPTIONS
@pytest.mark.parametrize("four_bits", ["NVFP4A16", "MXFP4A16"])
async def test_compressed_tensors_with_several_groups_and_layers_left_out(wide, tmp_path, options, four_bits):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    groups = {
        "float-quantized": preset_name_to_scheme("FP8_DYNAMIC", ["re:.*[qk]_proj"]),
        f"{four_bits[:5].lower()}-pack-quantized": preset_name_to_scheme(four_bits, ["Linear"]),
    }

    def pack(name, weight):
        if "1.mlp" in name:
            return None
        format, scheme = list(groups.items())[0 if re.search("[qk]_proj", name) else 1]
        grouped = weight.unflatten(1, (-1, scheme.weights.group_size or weight.shape[1]))
        state = {"weight": weight}
        if format.startswith("nvfp4"):
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        whole = state.get("weight_global_scale")
        state["weight_scale"] = calculate_qparams(grouped.amin(-1), grouped.amax(-1), scheme.weights, whole)[0]
        compressor = BaseCompressor.get_value_from_registry(format)
        stored = compressor.compress(state, scheme)
        wide_scales = stored if not format.startswith("nvfp4") else stored | {"weight_scale": state["weight_scale"]}
        floats = decompressed(compressor, wide_scales, scheme, format)
        return {key.removeprefix("weight"): tensor for key, tensor in stored.items()}, floats

    def decompressed(compressor, stored, scheme, format):
        """The library rounds NVFP4 to bfloat16 as it unpacks, so that one is scaled here."""
        if not format.startswith("nvfp4"):
            return compressor.decompress(stored, scheme)["weight"]
        plain = stored | {"weight_scale": torch.ones_like(stored["weight_scale"]), "weight_global_scale": torch.ones(1)}
        scales = (stored["weight_scale"].float() / stored["weight_global_scale"]).repeat_interleave(16, dim=1)
        return compressor.decompress(plain, scheme)["weight"].float() * scales

    scheme = {"quant_method": "compressed-tensors", "format": "mixed-precision", "ignore": ["lm_head", "re:.*1.mlp.*"]}
    scheme["config_groups"] = {name: each.model_dump(mode="json") for name, each in groups.items()}
    await check(*save_packed(wide, tmp_path, pack, quantization_config=scheme), options)


@OPTIONS
@pytest.mark.parametrize(("kind", "nested"), [("nf4", True), ("fp4", False)])
async def test_bitsandbytes(wide, tmp_path, options, kind, nested):
    from bitsandbytes import functional

    def pack(name, weight):
        if "0.mlp" in name:
            return None
        packed, state = functional.quantize_4bit(weight, blocksize=64, compress_statistics=nested, quant_type=kind)
        parts = {f".{key}": tensor.clone() for key, tensor in state.as_dict(packed=True).items()}
        return {"": packed, **parts}, functional.dequantize_4bit(packed, state)

    scheme = {"quant_method": "bitsandbytes", "load_in_4bit": True, "llm_int8_skip_modules": ["model.layers.0.mlp"]}
    await check(*save_packed(wide, tmp_path, pack, quantization_config=scheme), options)


@OPTIONS
async def test_gpt_oss_as_published_in_mxfp4(tmp_path, options):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, floats, generator = save_family("gpt_oss", tmp_path / "made"), {}, torch.Generator().manual_seed(0)

    def pack(weights):
        for name in [name for name in weights if re.search(r"experts\.\w+_proj$", name)]:
            experts, columns, rows = weights.pop(name).shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
            weights.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
            floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    packed = variant(model, tmp_path / "packed", pack, quantization_config={"quant_method": "mxfp4"})
    expected = variant(model, tmp_path / "floats", lambda weights: weights.update(floats))
    assert error_against(expected, await scored(packed, PROMPT[:20], dtype="float32", **options)) < 1e-3


async def test_gptqs_dynamic_gives_layers_their_own_width_or_none(wide, tmp_path):
    four, four_floats = save_quantized(wide, tmp_path / "4", "gptq", bits=4, group=32)
    eight, eight_floats = save_quantized(wide, tmp_path / "8", "gptq", bits=8, group=64)

    def mixed(sources):
        def mix(weights):
            for pattern, source in zip(("v_proj", "1.mlp"), sources):
                for name in [name for name in weights if pattern in name]:
                    del weights[name]
                weights.update({k: v for k, v in load_file(source / "model.safetensors").items() if pattern in k})

        return mix

    scheme = json.loads((four / "config.json").read_text())["quantization_config"]
    scheme["dynamic"] = {r"+:.*\.v_proj": {"bits": 8, "group_size": 64}, r"-:.*\.1\.mlp\..*": {}}
    packed = variant(four, tmp_path / "packed", mixed([eight, wide]), quantization_config=scheme)
    await check(packed, variant(four_floats, tmp_path / "floats", mixed([eight_floats, wide])), {})


async def test_fp8_stays_as_small_as_it_is_stored(wide, tmp_path):
    def pack(name, weight):
        scales = weight.unflatten(0, (-1, 64)).unflatten(2, (-1, 128)).abs().amax((1, 3)) / 448
        spread = scales.repeat_interleave(64, 0).repeat_interleave(128, 1)
        codes = (weight / spread).to(torch.float8_e4m3fn)
        return {"": codes, "_scale_inv": scales}, codes.float() * spread

    scheme = {"quant_method": "fp8", "weight_block_size": [64, 128]}
    await check(*save_packed(wide, tmp_path, pack, quantization_config=scheme), {})
