"""Writes quantized checkpoints in each published layout, with the floats that they stand for."""

import re

import numpy as np
import torch

from headrace.models.checkpoints.quantize import quantize
from tests.checkpoints import variant


def pack(values, bits, order=None):
    """Along the last axis into int32 words, lowest bits first. Place i of a word takes value order[i]."""
    per_word = 32 // bits
    words = values.numpy().astype(np.uint32).reshape(len(values), -1, per_word)[..., order or range(per_word)]
    return torch.from_numpy(
        (words << (bits * np.arange(per_word, dtype=np.uint32))).sum(-1, dtype=np.uint32).view(np.int32)
    )


def _tensors(method, bits, values, scales, zeros, groups, options):
    if method == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {"qweight": pack(values.T, 4, order), "qzeros": pack(zeros.T, 4, order), "scales": scales.T}
    if method == "gptq":
        stored = zeros if options.get("checkpoint_format") == "gptq_v2" else zeros - 1
        layout = {"qweight": pack(values, bits).T, "qzeros": pack(stored.T, bits), "scales": scales.T}
        return layout | {"g_idx": groups.int(), "bias": torch.zeros(len(values))}
    middle = 2 ** (bits - 1)
    if options["format"] == "int-quantized":
        return {"weight": (values - middle).to(torch.int8), "weight_scale": scales}
    tensors = {"weight_packed": pack(values, bits), "weight_scale": scales, "weight_shape": torch.tensor(values.shape)}
    tensors |= {} if options["symmetric"] else {"weight_zero_point": pack(zeros.T, bits).T}
    return tensors | ({"weight_g_idx": groups.int()} if options["act_order"] else {})


def save_quantized(original, folder, method, bits, group, act_order=False, symmetric=False, **options):
    floats = {}

    def pack_all(weights):
        for name in [name for name in weights if re.search(r"_proj(_qkv|_z|_qkvz)?\.weight", name)]:
            weight, generator = weights.pop(name), torch.Generator().manual_seed(0)
            groups = torch.arange(weight.shape[1]) // (group if group > 0 else weight.shape[1])
            groups = groups[torch.randperm(len(groups), generator=generator)] if act_order else groups
            shape = (len(weight), int(groups.max()) + 1)
            scales = (weight.std() * (4 + torch.rand(shape, generator=generator)) / 2**bits).half()
            zeros = 2 ** (bits - 1) + (not symmetric) * torch.randint(-2, 3, shape, generator=generator)
            if not symmetric:
                zeros[::9, 0] = 0  # which GPTQ's first format stores by borrowing from its neighbour
            values = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1).long()
            floats[name] = (values - zeros[:, groups]) * scales[:, groups].float()
            settings = {**options, "symmetric": symmetric, "act_order": act_order}
            for part, tensor in _tensors(method, bits, values, scales, zeros, groups, settings).items():
                weights[name.removesuffix("weight") + part] = tensor

    scheme = {"quant_method": method, **options, "bits": bits, "group_size": group, "desc_act": act_order}
    if method == "compressed-tensors":
        layers = {"num_bits": bits, "type": "int", "symmetric": symmetric, "group_size": group if group > 0 else None}
        scheme = {
            "quant_method": method,
            **options,
            "config_groups": {"group_0": {"weights": layers}},
            "ignore": ["lm_head"],
        }
    packed = variant(original, folder / "packed", pack_all, quantization_config=scheme)
    return packed, variant(original, folder / "floats", lambda weights: weights.update(floats))


def round_trip_of(weights, bits):
    """What our own quantizing makes of them, worked out apart from the kernels' decoding."""
    values, scales, zeros = quantize(weights, bits)[:3]
    return ((values.view(*scales.shape, -1).float() - zeros[..., None]) * scales[..., None].float()).flatten(1)
