"""The models with an indexer or several streams, with the tensor names and quantization of their published files."""

import re

import pytest
import torch

from tests.checkpoints import error_against, variant
from tests.models.families import save_family
from tests.models.test_hybrids import PROMPT, scored

BLOCK = 32
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}
FP4_LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def in_blocks(weight, rows, largest):
    """Returns a power of two for each block of `rows` by BLOCK, and the same for each weight."""
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, BLOCK), ceil_mode=True)[0]
    scales = (peaks / largest).log2().ceil().exp2()
    return scales, scales.repeat_interleave(rows, 0).repeat_interleave(BLOCK, 1)[: len(weight), : weight.shape[1]]


def to_fp8(weight):
    scales, each = in_blocks(weight, BLOCK, 448)
    packed = (weight / each).to(torch.float8_e4m3fn)
    return packed, scales, packed.float() * each


def to_fp4(weight):
    scales, each = in_blocks(weight, 1, 6)
    codes = ((weight / each)[..., None] - FP4_LEVELS).abs().argmin(-1)
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).view(torch.int8), scales, FP4_LEVELS[codes] * each


async def check(model, folder, publish, **fields):
    """`publish(weights)` changes the tensors to their published form, and returns the floats that they stand for."""
    floats = {}
    published = variant(model, folder / "published", lambda weights: floats.update(publish(weights)), **fields)
    result = await scored(published, PROMPT[:70], dtype="float32")
    same = variant(model, folder / "floats", lambda weights: weights.update(floats))
    assert error_against(same, result) < 1e-3 < error_against(model, result)


async def test_deepseek_v4_has_no_prefix_with_fp8_layers_and_fp4_experts(tmp_path):
    def publish(weights):
        floats = {}
        for name in list(weights):
            short = name.removeprefix("model.").replace("lm_head", "head").replace("embed_tokens", "embed")
            weights[short] = weight = weights.pop(name)
            if re.search(r"(\.wq_[ab]|attn\.wkv|\.wo_[ab]|\.w[123])\.weight", name):
                weights[short], scales, floats[name] = (to_fp4 if ".experts." in name else to_fp8)(weight)
                weights[short.replace(".weight", ".scale")] = scales.to(torch.float8_e8m0fnu)
        assert {"layers.1.ffn.experts.0.w1.scale", "layers.1.attn.wo_a.scale", "embed.weight"} <= weights.keys()
        return floats

    scheme = FP8 | {"scale_fmt": "ue8m0"}
    await check(save_family("deepseek_v4", tmp_path), tmp_path, publish, quantization_config=scheme, expert_dtype="fp4")


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa", "minimax_m2", "qwen4_moe", "glm5_next"])
async def test_fp8_in_blocks(name, tmp_path):
    def publish(weights):
        floats = {}
        for key in [key for key in weights if re.search(r"(_proj(_with_mqa)?|\.wq_b|\.wk|\.w[123])\.weight$", key)]:
            if weights[key].ndim == 2 and "visual" not in key:
                weights[key], weights[f"{key}_scale_inv"], floats[key] = to_fp8(weights[key])
        return floats

    await check(save_family(name, tmp_path), tmp_path, publish, quantization_config=FP8)


async def test_the_shards_of_an_fp8_ngram_table_share_one_scale(tmp_path):
    def publish(weights):
        shards = [name for name in weights if ".shard_" in name]
        scale = max(weights[name].abs().max() for name in shards) / 448
        weights.update({name: (weights[name] / scale).to(torch.float8_e4m3fn) for name in shards})
        weights[re.sub(r"shard_\d+\.weight", "weight_scale", shards[0])] = scale.reshape(1)
        return {name: weights[name].float() * scale for name in shards}

    await check(save_family("qwen4_moe", tmp_path), tmp_path, publish, quantization_config=FP8)
