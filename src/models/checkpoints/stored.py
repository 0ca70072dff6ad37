"""Describes a linear layer as a checkpoint stores it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import ModelError
from ...kernels.encoding import Encoding, Rows
from .tensors import StoredTensor

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
ALL = slice(None)


@dataclass(frozen=True)
class Projection:
    """A [rows, columns] linear layer, by the name that its tensors start with."""

    name: str
    rows: int
    columns: int
    bias: bool = False
    transposed: bool = False  # stored [columns, rows], as GPT-2 does
    unit_rows: bool = False  # each row is scaled to length 1, as Baichuan2's head is
    is_bare: bool = False  # its weight is a plain parameter, which has exactly this name
    stack: int = 0  # how many experts share the 3-D tensor that has exactly this name
    index: int = 0  # this expert's index in that tensor

    @property
    def weight_name(self) -> str:
        return self.name if self.stack or self.is_bare else f"{self.name}.weight"


@dataclass
class Stored:
    """`read(rows, columns)` gives floats, or codes with the scales, shifts and factors of all of each row.

    Its encoding may have groups of any size.
    """

    read: Callable[[slice, slice], Rows]
    encoding: Encoding | None = None
    group_of_column: Tensor | None = None  # if the groups are not runs of columns
    wide_scales: bool = False  # finer than the encoding's
    factors_vary: bool = False  # along a row


class Tensors:
    """A checkpoint's tensors, and which of them have been asked for."""

    def __init__(self, model: str, tensors: dict[str, StoredTensor]) -> None:
        self.model = model
        self.all = tensors
        self.used: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.all

    def dtype(self, name: str) -> torch.dtype | None:
        return self.all[name].dtype if name in self.all else None

    def take(self, name: str, *shape: int, dtypes: tuple[torch.dtype, ...] = FLOATS) -> StoredTensor:
        found = self.all.get(name)
        if found is None:
            raise ModelError(
                f"The weights of {self.model} lack {name}. Check that config.json and all the weight files come "
                "from the same model."
            )
        if found.dtype not in dtypes:
            raise ModelError(
                f"{name} in {found.path} is {found.dtype}, which config.json's quantization_config does not explain. "
                "Use a checkpoint in one of the formats in docs/models.md."
            )
        if shape and found.shape != shape:
            raise ModelError(
                f"{name} in {found.path} has shape {list(found.shape)}, and config.json implies {list(shape)}. "
                "Check that both come from the same model."
            )
        self.used.add(name)
        return found

    def of_layer(
        self, layer: Projection, name: str, *shape: int, dtypes: tuple[torch.dtype, ...] = FLOATS
    ) -> StoredTensor:
        """Returns one of a layer's tensors, or an expert's slice of the stacked tensor."""
        if not layer.stack:
            return self.take(name, *shape, dtypes=dtypes)
        return self.take(name, *((layer.stack, *shape) if shape else ()), dtypes=dtypes).entry(layer.index)

    def weight(self, layer: Projection, dtypes: tuple[torch.dtype, ...] = FLOATS) -> Callable[[slice, slice], Tensor]:
        if not layer.transposed:
            return self.of_layer(layer, layer.weight_name, layer.rows, layer.columns, dtypes=dtypes).read
        stored = self.of_layer(layer, layer.weight_name, layer.columns, layer.rows, dtypes=dtypes)
        return lambda rows, columns: stored.read(columns, rows).T


def nibbles(packed: Tensor, high_first: bool = False) -> Tensor:
    """Splits each byte along the last axis into two 4-bit values."""
    pair = [packed >> 4, packed & 15] if high_first else [packed & 15, packed >> 4]
    return torch.stack(pair, dim=-1).flatten(-2)
