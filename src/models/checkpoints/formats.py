"""This module detects each layer's format from its tensors, or from the config when planning without weights."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ...errors import ModelError
from ...kernels.encoding import Rows
from ..config import ModelConfig
from ..portable_tensors import row_sums
from . import integers, small_floats
from .ggml import GgmlTensor
from .quantization_config import read_scheme
from .stored import ALL, Projection, Stored, Tensors
from .tensors import StoredTensor


class Formats:
    def __init__(
        self, config: ModelConfig, tensors: dict[str, StoredTensor], stored_names: Mapping[str, str] | None = None
    ) -> None:
        """`stored_names` has the files' names for layers that were renamed, since a quantization config uses those."""
        self.tensors = Tensors(config.model, tensors)
        self.scheme = read_scheme(config)
        self._stored_names = stored_names or {}

    def open(self, layer: Projection, usually_quantized: bool) -> Stored:
        tensors, scheme, name = self.tensors, self.scheme, layer.weight_name
        if not tensors.all:
            return Stored(_not_fetched, scheme.expected(layer.name, usually_quantized))
        if isinstance(tensors.all.get(name), GgmlTensor):
            stored = tensors.of_layer(layer, name, layer.rows, layer.columns)
            assert isinstance(stored, GgmlTensor)
            return stored.layer()
        dtype, packed = tensors.dtype(name), tensors.dtype(f"{name}_packed")
        stored_name = self._stored_names.get(layer.name, layer.name)
        if dtype in small_floats.FP8_DTYPES:
            layout = scheme.stored(stored_name)
            return small_floats.fp8(tensors, layer, layout.block if layout else None)
        if f"{layer.name}_blocks" in tensors:
            return small_floats.stacked_mxfp4(tensors, layer)
        for kind in ("nf4", "fp4"):
            if (state := f"{name}.quant_state.bitsandbytes__{kind}") in tensors:
                return small_floats.bitsandbytes(tensors, layer, state)
        if torch.uint8 in (dtype, packed) and scheme.method in ("modelopt", "compressed-tensors"):
            return small_floats.fp4(tensors, layer)
        if dtype in (torch.uint8, torch.int8) and scheme.method == "fp8":  # DeepSeek V4's experts
            return small_floats.fp4(tensors, layer)
        has_words = f"{layer.name}.qweight" in tensors
        if has_words or packed or dtype == torch.int8:
            layout = scheme.stored(stored_name)
            if not (layout and layout.encoding.is_plain):
                raise ModelError(
                    f"{layer.name} of {tensors.model} is stored as integers, which its quantization_config does not "
                    "explain. Use a checkpoint in one of the formats in docs/models.md."
                )
            if has_words:
                return integers.awq_or_gptq(tensors, layer, layout, awq=scheme.method == "awq")
            return integers.compressed(tensors, layer, layout)
        return _floats(tensors.weight(layer), layer.unit_rows)

    def bias(self, layer: Projection) -> Callable[[], Tensor]:
        if not self.tensors.all:
            return lambda: _not_fetched(ALL, ALL).values
        return self.tensors.of_layer(
            layer, f"{layer.name}_bias" if layer.stack else f"{layer.name}.bias", layer.rows
        ).read


def _floats(weight: Callable[[slice, slice], Tensor], unit_rows: bool) -> Stored:
    def read(rows: slice, columns: slice) -> Rows:
        values = weight(rows, columns)
        if not unit_rows:
            return Rows(values)
        # In doubles, a square root's last bit does not reach the result, whichever library torch takes it from.
        return Rows(values.float() / row_sums(values.double().square()).sqrt().clamp_min(1e-12).float())

    return Stored(read)


def _not_fetched(rows: slice, columns: slice) -> Rows:
    raise ModelError("The weights have not been downloaded.")
