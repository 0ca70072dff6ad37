import pytest
import torch

import headrace
from headrace import AsyncEngine, ModelError
from headrace.models.checkpoints.quantize import ENCODINGS
from tests.checkpoints import BACKENDS, error_against, random_prompts, variant
from tests.models.quantized import pack, round_trip_of, save_quantized

PACKED = {"method": "compressed-tensors", "format": "pack-quantized"}
FORMATS = {
    "awq": {"method": "awq", "bits": 4, "group": 32, "version": "gemm"},
    "gptq": {"method": "gptq", "bits": 4, "group": 64},
    "gptq in act-order": {"method": "gptq", "bits": 4, "group": 32, "act_order": True},
    "gptq v2, 8 bits by channel": {"method": "gptq", "bits": 8, "group": -1, "checkpoint_format": "gptq_v2"},
    "compressed, symmetric": {**PACKED, "bits": 4, "group": 32, "symmetric": True},
    "compressed, small groups in act-order": {**PACKED, "bits": 4, "group": 16, "act_order": True},
    "compressed, 8 bits": {**PACKED, "bits": 8, "group": 32},
    "compressed, int8": {**PACKED, "format": "int-quantized", "bits": 8, "group": -1, "symmetric": True},
}


async def scored(model, **options):
    async with AsyncEngine(model, **options) as engine:
        return await engine.generate(
            random_prompts(1, 50, 50)[0], max_tokens=2, prompt_logprobs=True, logprobs=True, seed=0, ignore_eos=True
        )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", FORMATS)
async def test_a_quantized_checkpoint_gives_what_its_weights_stand_for(tiny, tmp_path, name, backend):
    packed, floats = save_quantized(tiny, tmp_path, **FORMATS[name])
    assert error_against(floats, await scored(packed, **BACKENDS[backend], dtype="float32")) < 1e-3
    assert (
        headrace.plan(packed, **BACKENDS[backend]).weights_bytes
        < 0.8 * headrace.plan(floats, **BACKENDS[backend]).weights_bytes
    )


@pytest.mark.parametrize("bits", [4, 8])
def test_our_compressed_layout_is_that_of_the_library(bits):
    from compressed_tensors.compressors import pack_to_int32

    values = torch.randint(2**bits, (16, 24), generator=torch.Generator().manual_seed(0))
    signed = (values - 2 ** (bits - 1)).to(torch.int8)
    assert torch.equal(pack_to_int32(signed, bits), pack(values, bits))
    assert torch.equal(pack_to_int32(signed, bits, packed_dim=0), pack(values.T, bits).T)


@pytest.mark.parametrize(
    ("scale_name", "block"),
    [("weight_scale", (999, 999)), ("weight_scale", (1, 999)), ("weight_scale_inv", (128, 128))],
)
async def test_fp8_loads_with_scales_by_tensor_row_or_block(tiny, tmp_path, scale_name, block):
    floats = {}

    def to_fp8(weights):
        for name in [name for name in weights if "_proj.weight" in name]:
            rows, columns = (torch.arange(size) // side for size, side in zip(weights[name].shape, block))
            scales = 0.01 * (1 + torch.arange(rows[-1] + 1)[:, None] % 3 + 0.5 * torch.arange(columns[-1] + 1))
            weights[name] = (weights[name] / scales[rows][:, columns]).to(torch.float8_e4m3fn)
            floats[name] = weights[name].float() * scales[rows][:, columns]
            weights[name.replace("weight", scale_name)] = scales.squeeze() if scales.numel() == 1 else scales

    packed = variant(tiny, tmp_path / "fp8", to_fp8, quantization_config={"quant_method": "fp8"})
    expected = variant(tiny, tmp_path / "floats", lambda weights: weights.update(floats))
    assert error_against(expected, await scored(packed, dtype="float32")) < 1e-3


async def test_fp8_blocks_follow_the_config_even_when_there_are_as_many_as_rows(tiny, tmp_path):
    name, floats = "model.layers.0.self_attn.o_proj.weight", {}

    def to_fp8(weights):
        scales = 0.01 * torch.arange(1.0, 65).view(8, 8)
        spread = scales.repeat_interleave(8, 0).repeat_interleave(8, 1)
        weights.update({name: (weights[name] / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales})
        floats[name] = weights[name].float() * spread

    packed = variant(
        tiny, tmp_path / "fp8", to_fp8, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]}
    )
    expected = variant(tiny, tmp_path / "floats", lambda weights: weights.update(floats))
    assert error_against(expected, await scored(packed, dtype="float32")) < 1e-3


@pytest.mark.parametrize("bits", [4, 8])
def test_quantizing_errs_as_little_as_even_steps_over_each_groups_range(bits):
    weights = torch.randn(64, 512, generator=torch.Generator().manual_seed(0)) + 0.5
    weights[0] = 0
    groups = weights.unflatten(1, (-1, ENCODINGS[bits].group))
    steps = (groups.amax(-1) - groups.amin(-1)) / (2**bits - 1)
    error = round_trip_of(weights, bits) - weights
    assert error.square().mean() < 1.05 * steps.square().mean() / 12  # the variance of rounding
    assert not error[0].any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("bits", [4, 8])
async def test_weights_made_at_load_give_what_they_stand_for(tiny, tmp_path, bits, backend):
    def round_trip(weights):
        for name, weight in weights.items():
            if weight.ndim == 2:
                weights[name] = round_trip_of(weight, bits if "_proj" in name else 8)[:, : weight.shape[1]]

    result = await scored(tiny, **BACKENDS[backend], dtype="float32", quantization=f"int{bits}")
    assert error_against(variant(tiny, tmp_path, round_trip), result) < 1e-3 < error_against(tiny, result)


@pytest.mark.parametrize(
    ("scheme", "named"),
    [
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "hqq"}, "hqq"),
        ({"bits": 4, "group_size": 64}, "quant_method"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_method": "gptq", "bits": 3}, "bits=3"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
    ],
)
def test_a_format_that_is_not_implemented_is_named(tiny, tmp_path, scheme, named):
    with pytest.raises(ModelError, match=named):
        headrace.plan(variant(tiny, tmp_path, quantization_config=scheme))
