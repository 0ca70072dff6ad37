"""How checkpoints store a linear layer: floats, FP8, AWQ, GPTQ and compressed-tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...errors import ModelError
from ...kernels.weights import Rows
from ...sizes import ceil_div
from ..config import ModelConfig
from .tensors import StoredTensor

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight consecutive outputs lies
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_ALL = slice(None)


@dataclass(frozen=True)
class Projection:
    """A [rows, columns] linear layer, by the name that its tensors start with."""

    name: str
    rows: int
    columns: int
    bias: bool = False
    transposed: bool = False  # stored [columns, rows], as GPT-2 does
    unit_rows: bool = False  # each row is scaled to length 1, as Baichuan2's head is
    stack: int = 0  # it is one of so many experts in a 3-D tensor, which has exactly this name
    index: int = 0  # in that stack


@dataclass
class Stored:
    """`read(rows, columns)` gives floats, or integers with the scales and zeros of all of each row's groups."""

    read: Callable[[slice, slice], Rows]
    bits: int = 0
    group: int = 0
    group_of_column: Tensor | None = None  # if the groups are not runs of columns
    wide_scales: bool = False  # finer than float16


def _unpack(tensor: StoredTensor, axis: int, bits: int, packed: slice, other: slice, awq: bool = False) -> Tensor:
    """[other, packed] as uint8, from int32 words that hold several values along `axis`, lowest bits first."""
    per_word = 32 // bits
    words = slice(packed.start // per_word, ceil_div(packed.stop, per_word))
    stored = tensor.read(other, words) if axis else tensor.read(words, other).T
    values = stored.contiguous().flatten().view(torch.uint8).view(len(stored), -1)
    if bits == 4:
        values = torch.stack([values & 15, values >> 4], dim=-1).flatten(1)
    if awq:
        values = values.unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1)
    skip = packed.start % per_word
    return values[:, skip : skip + packed.stop - packed.start]


def _block_size(scheme: ModelConfig, field: str) -> tuple[int, int] | None:
    match scheme.get(field):
        case None:
            return None
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise scheme.error(field, "it must be two positive whole numbers")


class Formats:
    """Finds each layer's tensors and checks their shapes. With no tensors, it goes by the config."""

    def __init__(self, config: ModelConfig, tensors: dict[str, StoredTensor]) -> None:
        self.model = config.model
        self.tensors = tensors
        self.used: set[str] = set()
        self.scheme = scheme = config.section("quantization_config")
        scheme.expect("quant_method", "awq", "gptq", "compressed-tensors", "fp8", "fbgemm_fp8")
        self.method: str | None = scheme.get("quant_method")
        self.bits = self.group = 0
        self._fp8_block = _block_size(scheme, "weight_block_size")
        if self.method == "awq":
            scheme.expect("version", "gemm", "GEMM")
            scheme.expect("bits", 4)
        elif self.method == "gptq":
            scheme.expect("checkpoint_format", "gptq", "gptq_v2")
            scheme.expect("pack_dtype", "int32")
            scheme.expect("dynamic", {})
        elif self.method == "compressed-tensors":
            scheme = self._compressed_scheme()
        if self.method in ("awq", "gptq", "compressed-tensors") and scheme.get("type") != "float":
            scheme.expect("bits", 4, 8)
            self.bits = scheme.count("bits", 4)
            self.group = 0 if scheme.get("group_size") == -1 else scheme.count("group_size", 128)

    def _compressed_scheme(self) -> ModelConfig:
        self.scheme.expect("format", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "dense")
        self.scheme.expect("transform_config", {})
        self.scheme.section("sparsity_config").expect("format", "dense")
        groups = self.scheme.section("config_groups")
        schemes: list[dict[str, Any]] = []
        for name in groups.fields:
            weights = groups.section(name).section("weights")
            sizes = {"bits": weights.get("num_bits"), "group_size": weights.get("group_size", -1)}
            self._fp8_block = self._fp8_block or _block_size(weights, "block_structure")
            schemes.append({"type": weights.get("type", "int"), **sizes})
        if any(scheme != schemes[0] for scheme in schemes):
            raise self.scheme.error("config_groups", "headrace implements one format for all layers")
        return ModelConfig(self.model, schemes[0] if schemes else {"type": "float"})

    def tensor(self, name: str, *shape: int, dtypes: tuple[torch.dtype, ...] = _FLOATS) -> StoredTensor:
        found = self.tensors.get(name)
        if found is None:
            raise ModelError(
                f"The weights of {self.model} lack {name}. Check that config.json and all the weight files come "
                "from the same model."
            )
        if shape and found.shape != shape:
            raise ModelError(
                f"{name} in {found.path} has shape {list(found.shape)}, and config.json implies {list(shape)}. "
                "Check that both come from the same model."
            )
        if found.dtype not in dtypes:
            raise ModelError(
                f"{name} in {found.path} is {found.dtype}, which config.json's quantization_config does not explain. "
                "Use a float, AWQ, GPTQ, compressed-tensors or FP8 checkpoint."
            )
        self.used.add(name)
        return found

    def open(self, layer: Projection, usually_quantized: bool) -> Stored:
        if not self.tensors:
            return Stored(_not_fetched, *((self.bits, self.group or layer.columns) if usually_quantized else ()))
        if self.bits and f"{layer.name}.qweight" in self.tensors:
            return self._awq_or_gptq(layer)
        weight = self.tensors.get(f"{layer.name}.weight")
        if self.bits and (f"{layer.name}.weight_packed" in self.tensors or (weight and weight.dtype == torch.int8)):
            return self._compressed(layer)
        if weight and weight.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            return self._fp8(layer, weight.dtype)
        return self._floats(layer)

    def bias(self, layer: Projection) -> Callable[[], Tensor]:
        if not self.tensors:
            return lambda: _not_fetched(_ALL, _ALL).values
        if layer.stack:
            return self.tensor(f"{layer.name}_bias", layer.stack, layer.rows).entry(layer.index).read
        return self.tensor(f"{layer.name}.bias", layer.rows).read

    def _floats(self, layer: Projection) -> Stored:
        shape = (layer.columns, layer.rows) if layer.transposed else (layer.rows, layer.columns)
        if layer.stack:
            weight = self.tensor(layer.name, layer.stack, *shape).entry(layer.index)
        else:
            weight = self.tensor(f"{layer.name}.weight", *shape)

        def read(rows: slice, columns: slice) -> Rows:
            values = weight.read(columns, rows).T if layer.transposed else weight.read(rows, columns)
            return Rows(torch.nn.functional.normalize(values.float()) if layer.unit_rows else values)

        return Stored(read)

    def _fp8(self, layer: Projection, dtype: torch.dtype) -> Stored:
        """Widened as it is read. There is a scale for the tensor, for each row, or for each block."""
        weight = self.tensor(f"{layer.name}.weight", layer.rows, layer.columns, dtypes=(dtype,))
        name = f"{layer.name}.weight_scale"
        scales = self.tensor(f"{name}_inv" if f"{name}_inv" in self.tensors else name).read().float()
        height, width = self._fp8_block or (layer.rows if scales.numel() == 1 else 1, layer.columns)
        blocks = (ceil_div(layer.rows, height), ceil_div(layer.columns, width))
        if not self._fp8_block and scales.numel() != math.prod(blocks):
            # The config does not say. A block's side is a power of two, and the last block may be short.
            blocks = (len(scales), scales.shape[1])
            height, width = (1 << (ceil_div(*sizes) - 1).bit_length() for sizes in zip(weight.shape, blocks))
        if scales.numel() != math.prod(blocks):
            raise ModelError(
                f"{name} of {self.model} has {scales.numel():,} scales, and blocks of {height} by {width} "
                f"imply {math.prod(blocks):,}. Check that both come from the same model."
            )
        scales = scales.reshape(blocks)

        def read(rows: slice, columns: slice) -> Rows:
            down, across = torch.arange(rows.start, rows.stop), torch.arange(columns.start, columns.stop)
            return Rows(weight.read(rows, columns).float() * scales[down // height][:, across // width])

        return Stored(read)

    def _grouping(self, layer: Projection, index_name: str) -> tuple[int, int, Tensor | None]:
        group = self.group or layer.columns
        groups = ceil_div(layer.columns, group)
        index = None
        if f"{layer.name}.{index_name}" in self.tensors:
            stored = self.tensor(f"{layer.name}.{index_name}", layer.columns, dtypes=(torch.int32, torch.int64))
            index = stored.read()[0].long()
            if (index == -1).all() or torch.equal(index, torch.arange(layer.columns) // group):
                index = None
            elif index.min() < 0 or index.max() >= groups:
                raise ModelError(f"{layer.name}.{index_name} in {stored.path} names a group that does not exist.")
        return group, groups, index

    def _words(self, name: str, axis: int, *shape: int) -> StoredTensor:
        packed = [ceil_div(size * self.bits, 32) if at == axis else size for at, size in enumerate(shape)]
        return self.tensor(name, *packed, dtypes=(torch.int32,))

    def _awq_or_gptq(self, layer: Projection) -> Stored:
        """Both are stored [columns, rows]. AWQ packs along the rows, and GPTQ along the columns."""
        awq, bits = self.method == "awq", self.bits
        group, groups, index = self._grouping(layer, "g_idx")
        weight = self._words(f"{layer.name}.qweight", 1 if awq else 0, layer.columns, layer.rows)
        zeros = self._words(f"{layer.name}.qzeros", 1, groups, layer.rows)
        scales = self.tensor(f"{layer.name}.scales", groups, layer.rows)
        if not awq and self.scheme.get("checkpoint_format", self.scheme.get("format")) != "gptq_v2":
            zeros = _with_ones_added(zeros, bits)

        def read(rows: slice, columns: slice) -> Rows:
            values = _unpack(weight, 1, bits, rows, columns, awq).T if awq else _unpack(weight, 0, bits, columns, rows)
            points = _unpack(zeros, 1, bits, rows, _ALL, awq).T
            return Rows(values, scales.read(_ALL, rows).T, points)

        return Stored(read, bits, group, index, scales.dtype == torch.float32)

    def _compressed(self, layer: Projection) -> Stored:
        """Signed values: int8 as they are, or raised by half their range and packed along the columns."""
        bits = self.bits
        middle = 2 ** (self.bits - 1)
        name = f"{layer.name}.weight"
        group, groups, index = self._grouping(layer, "weight_g_idx")
        if f"{name}_packed" in self.tensors:
            weight = self._words(f"{name}_packed", 1, layer.rows, layer.columns)
        else:
            weight = self.tensor(name, layer.rows, layer.columns, dtypes=(torch.int8,))
        one_scale = self.tensor(f"{name}_scale").shape in ((), (1,))
        shape = () if one_scale else (layer.rows, groups)
        scales, zeros = self.tensor(f"{name}_scale", *shape), self.tensors.get(f"{name}_zero_point")
        if zeros and zeros.dtype == torch.int32:
            self._words(f"{name}_zero_point", 0, layer.rows, groups)
        elif zeros:
            self.tensor(f"{name}_zero_point", *shape, dtypes=(torch.int8,))

        def unsigned(tensor: StoredTensor, axis: int, rows: slice, columns: slice) -> Tensor:
            if tensor.dtype == torch.int8:
                return tensor.read(rows, columns).short().add(middle).to(torch.uint8)
            return _unpack(tensor, 1, bits, columns, rows) if axis else _unpack(tensor, 0, bits, rows, columns).T

        def read(rows: slice, columns: slice) -> Rows:
            size, scale_rows = (rows.stop - rows.start, groups), _ALL if one_scale else rows
            points = unsigned(zeros, 0, scale_rows, _ALL) if zeros else torch.tensor(middle, dtype=torch.uint8)
            return Rows(unsigned(weight, 1, rows, columns), scales.read(scale_rows).expand(size), points.expand(size))

        return Stored(read, bits, group, index, scales.dtype == torch.float32)


def _with_ones_added(zeros: StoredTensor, bits: int) -> StoredTensor:
    """GPTQ's first format stores each zero point less one. That is subtracted from whole words, so a 0 borrows."""
    ones = sum(1 << shift for shift in range(0, 32, bits))
    return replace(zeros, load=lambda: zeros.read() + ones)


def _not_fetched(rows: slice, columns: slice) -> Rows:
    raise ModelError("The weights have not been downloaded.")
