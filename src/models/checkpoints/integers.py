"""This module reads layers that AWQ, GPTQ or compressed-tensors quantized to integers."""

from dataclasses import replace

import torch
from torch import Tensor

from ...errors import ModelError
from ...kernels.encoding import Rows
from ...sizes import ceil_div
from .scheme import Layout
from .stored import ALL, Projection, Stored, Tensors, nibbles
from .tensors import StoredTensor

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of eight consecutive outputs


def _unpack(tensor: StoredTensor, axis: int, bits: int, packed: slice, other: slice, awq: bool = False) -> Tensor:
    """Returns uint8 [other, packed] from int32 words that pack several values along `axis`, lowest bits first."""
    per_word = 32 // bits
    words = slice(packed.start // per_word, ceil_div(packed.stop, per_word))
    stored = tensor.read(other, words) if axis else tensor.read(words, other).T
    values = stored.contiguous().flatten().view(torch.uint8).view(len(stored), -1)
    if bits == 4:
        values = nibbles(values)
    if awq:
        values = values.unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1)
    skip = packed.start % per_word
    return values[:, skip : skip + packed.stop - packed.start]


def _group_of_column(tensors: Tensors, name: str, columns: int, group: int) -> Tensor | None:
    if name not in tensors:
        return None
    stored = tensors.take(name, columns, dtypes=(torch.int32, torch.int64))
    index = stored.read()[0].long()
    if (index == -1).all() or torch.equal(index, torch.arange(columns) // group):
        return None
    if index.min() < 0 or index.max() >= ceil_div(columns, group):
        raise ModelError(f"{name} in {stored.path} names a group that does not exist.")
    return index


def _words(tensors: Tensors, bits: int, name: str, axis: int, *shape: int) -> StoredTensor:
    packed = [ceil_div(size * bits, 32) if at == axis else size for at, size in enumerate(shape)]
    return tensors.take(name, *packed, dtypes=(torch.int32,))


def awq_or_gptq(tensors: Tensors, layer: Projection, layout: Layout, awq: bool) -> Stored:
    """Opens an AWQ or GPTQ layer. Both store [columns, rows]. AWQ packs along the rows, and GPTQ along the columns."""
    encoding = layout.encoding
    bits, groups = encoding.bits, ceil_div(layer.columns, encoding.group)
    index = _group_of_column(tensors, f"{layer.name}.g_idx", layer.columns, encoding.group)
    weight = _words(tensors, bits, f"{layer.name}.qweight", 1 if awq else 0, layer.columns, layer.rows)
    zeros = _words(tensors, bits, f"{layer.name}.qzeros", 1, groups, layer.rows)
    scales = tensors.take(f"{layer.name}.scales", groups, layer.rows)
    if layout.zeros_minus_one:
        zeros = _with_ones_added(zeros, bits)

    def read(rows: slice, columns: slice) -> Rows:
        values = _unpack(weight, 1, bits, rows, columns, awq).T if awq else _unpack(weight, 0, bits, columns, rows)
        return Rows(values, scales.read(ALL, rows).T, _unpack(zeros, 1, bits, rows, ALL, awq).T)

    return Stored(read, encoding, index, scales.dtype == torch.float32)


def compressed(tensors: Tensors, layer: Projection, layout: Layout) -> Stored:
    """Opens a compressed-tensors layer: plain int8, or signed values offset by half their range and packed by
    column."""
    encoding = layout.encoding
    bits, groups = encoding.bits, ceil_div(layer.columns, encoding.group)
    middle, name = 2 ** (bits - 1), f"{layer.name}.weight"
    index = _group_of_column(tensors, f"{name}_g_idx", layer.columns, encoding.group)
    if f"{name}_packed" in tensors:
        weight = _words(tensors, bits, f"{name}_packed", 1, layer.rows, layer.columns)
    else:
        weight = tensors.take(name, layer.rows, layer.columns, dtypes=(torch.int8,))
    one_scale = tensors.take(f"{name}_scale").shape in ((), (1,))
    shape = () if one_scale else (layer.rows, groups)
    scales, zeros = tensors.take(f"{name}_scale", *shape), None
    if tensors.dtype(f"{name}_zero_point") == torch.int32:
        zeros = _words(tensors, bits, f"{name}_zero_point", 0, layer.rows, groups)
    elif layout.asymmetric or f"{name}_zero_point" in tensors:
        zeros = tensors.take(f"{name}_zero_point", *shape, dtypes=(torch.int8,))

    def unsigned(tensor: StoredTensor, axis: int, rows: slice, columns: slice) -> Tensor:
        if tensor.dtype == torch.int8:
            return tensor.read(rows, columns).short().add(middle).to(torch.uint8)
        return _unpack(tensor, 1, bits, columns, rows) if axis else _unpack(tensor, 0, bits, rows, columns).T

    def read(rows: slice, columns: slice) -> Rows:
        size, scale_rows = (rows.stop - rows.start, groups), ALL if one_scale else rows
        points = unsigned(zeros, 0, scale_rows, ALL) if zeros else torch.tensor(middle, dtype=torch.uint8)
        return Rows(unsigned(weight, 1, rows, columns), scales.read(scale_rows).expand(size), points.expand(size))

    return Stored(read, encoding, index, scales.dtype == torch.float32)


def _with_ones_added(zeros: StoredTensor, bits: int) -> StoredTensor:
    """Corrects GPTQ v1's zero points, which are stored minus one. It subtracts from whole words, so a 0 borrows."""
    ones = sum(1 << shift for shift in range(0, 32, bits))
    return replace(zeros, load=lambda: zeros.read() + ones)
