"""This module reads layers stored as FP8, MXFP4, NVFP4, or bitsandbytes' NF4 and FP4."""

import json
import math
import re
from dataclasses import replace

import torch

from ...errors import ModelError
from ...kernels.encoding import SPAN, Rows, levels
from ...sizes import ceil_div
from .scheme import FP8, MXFP4, NF4, NVFP4, WHOLE_ROW
from .stored import ALL, FLOATS, Projection, Stored, Tensors, nibbles
from .tensors import StoredTensor

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_BYTES = (torch.uint8,)
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


def fp8(tensors: Tensors, layer: Projection, block: tuple[int, int] | None) -> Stored:
    """Opens an FP8 layer, whose scales may be per tensor, per row or per block."""
    weight, name = tensors.weight(layer, FP8_DTYPES), f"{layer.weight_name}_scale"
    if (whole_table := re.sub(r"\.shard_\d+\.", ".", name)) != name and whole_table in tensors:
        name, block = whole_table, None  # the shards of Qwen4's n-gram table share one scale
    stored_name = f"{name}_inv" if f"{name}_inv" in tensors else name
    scales = tensors.of_layer(layer, stored_name, dtypes=(*FLOATS, torch.float8_e8m0fnu)).read().float()
    if layer.transposed and len(scales) > 1:
        scales = scales.T
    if scales.shape[1] == 1 and len(shape := tensors.all.get(name, tensors.all[layer.weight_name]).shape) == 4:
        scales = scales.view(shape[0], shape[2])  # ModelOpt keeps size-1 axes for a block's rows and columns
    height, width = block or (layer.rows if scales.numel() == 1 else 1, layer.columns)
    blocks = (ceil_div(layer.rows, height), ceil_div(layer.columns, width))
    if not block and (min(scales.shape) > 1 or scales.numel() != math.prod(blocks)):
        # The config gives no block size, so infer it: each side is a power of two, and the last block may be short.
        blocks = (len(scales), scales.shape[1])
        height, width = (1 << (ceil_div(*sizes) - 1).bit_length() for sizes in zip((layer.rows, layer.columns), blocks))
    if scales.numel() != math.prod(blocks):
        raise ModelError(
            f"{name} of {tensors.model} has {scales.numel():,} scales, and blocks of {height} by {width} "
            f"imply {math.prod(blocks):,}. Check that both come from the same model."
        )
    scales = scales.reshape(blocks)

    def read(rows: slice, columns: slice) -> Rows:
        return Rows(weight(rows, columns).view(torch.uint8), scales[torch.arange(rows.start, rows.stop) // height])

    encoding = replace(FP8, group=width if blocks[1] > 1 else WHOLE_ROW)
    is_e4m3 = tensors.dtype(layer.weight_name) == torch.float8_e4m3fn
    return Stored(read, encoding if is_e4m3 else replace(encoding, codebook="e5m2"))


def _codes(packed: StoredTensor, rows: slice, columns: slice, high_first: bool = False) -> torch.Tensor:
    codes = nibbles(packed.read(rows, slice(columns.start // 2, ceil_div(columns.stop, 2))), high_first)
    return codes[:, columns.start % 2 :][:, : columns.stop - columns.start]


def stacked_mxfp4(tensors: Tensors, layer: Projection) -> Stored:
    """Opens one of gpt-oss's stacked MXFP4 experts, which are never stored transposed."""
    groups = (layer.rows, layer.columns // MXFP4.group)
    blocks = tensors.of_layer(layer, f"{layer.name}_blocks", *groups, MXFP4.group // 2, dtypes=_BYTES)
    packed = blocks.reshaped(layer.rows, layer.columns // 2)
    scales = tensors.of_layer(layer, f"{layer.name}_scales", *groups, dtypes=_BYTES)
    return Stored(lambda rows, columns: Rows(_codes(packed, rows, columns), scales.read(rows)), MXFP4)


def fp4(tensors: Tensors, layer: Projection) -> Stored:
    """Opens an NVFP4 or MXFP4 layer. ModelOpt multiplies by its global scale, and compressed-tensors divides."""
    name = layer.weight_name
    packed_name = f"{name}_packed" if f"{name}_packed" in tensors else name
    packed = tensors.take(packed_name, layer.rows, layer.columns // 2, dtypes=(torch.uint8, torch.int8))
    packed = replace(packed, dtype=torch.uint8)
    encoding = MXFP4 if tensors.dtype(f"{name}_scale") in _EXPONENTS else NVFP4
    groups = (layer.rows, layer.columns // encoding.group)
    scales = tensors.take(f"{name}_scale", *groups, dtypes=(*_EXPONENTS, torch.float8_e4m3fn))
    factor = None
    if f"{name}_global_scale" in tensors:
        factor = 1 / tensors.take(f"{name}_global_scale").read().float().view(1, 1)
    elif encoding.has_factors:
        factor = tensors.take(f"{name}_scale_2").read().float().view(1, 1)

    def read(rows: slice, columns: slice) -> Rows:
        factors = None if factor is None else factor.expand(rows.stop - rows.start, ceil_div(layer.columns, SPAN))
        return Rows(_codes(packed, rows, columns), scales.read(rows).view(torch.uint8), factors=factors)

    return Stored(read, encoding)


def bitsandbytes(tensors: Tensors, layer: Projection, state_name: str) -> Stored:
    """Opens a 4-bit bitsandbytes layer. Its blocks may cross rows, and their scales may themselves be quantized."""
    name = layer.weight_name
    state = json.loads(tensors.take(state_name, dtypes=_BYTES).read().numpy().tobytes())
    encoding = replace(NF4, codebook=state["quant_type"], group=math.gcd(state["blocksize"], layer.columns))
    table, stored = tensors.take(f"{name}.quant_map", 16).read()[0], tensors.take(name, dtypes=(*_BYTES, *FLOATS))
    if (
        state["shape"] != [layer.rows, layer.columns]
        or layer.columns % 2
        or not table.allclose(levels(encoding.codebook))
    ):
        raise ModelError(f"{name} in {stored.path} has another shape or table than its config and format imply.")
    packed = replace(stored, dtype=torch.uint8).reshaped(layer.rows, layer.columns // 2)
    maxima = tensors.take(f"{name}.absmax", dtypes=(torch.uint8, torch.float32))
    nested = [tensors.take(f"{name}.nested_{part}") for part in ("quant_map", "absmax") if "nested_offset" in state]

    def read(rows: slice, columns: slice) -> Rows:
        starts = torch.arange(rows.start * layer.columns, rows.stop * layer.columns, encoding.group)
        blocks = starts // state["blocksize"]
        scales = maxima.read(ALL, slice(int(blocks[0]), int(blocks[-1]) + 1))[0, blocks - blocks[0]]
        if nested:
            nested_table, nested_maxima = (each.read()[0] for each in nested)
            scales = (
                nested_table[scales.long()] * nested_maxima[blocks // state["nested_blocksize"]]
                + state["nested_offset"]
            )
        return Rows(_codes(packed, rows, columns, high_first=True), scales.view(rows.stop - rows.start, -1))

    return Stored(read, encoding)
