"""The packed formats of weights. Every kernel that reads one is told of it by an `Encoding`."""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

Codebook: TypeAlias = Literal["integers", "e2m1", "e4m3", "e5m2", "nf4", "fp4"]
ScaleType: TypeAlias = Literal["float16", "float32", "int8", "e4m3", "e8m0"]
SPAN = 256  # the columns that share a factor
_SCALE_DTYPES = {"float16": torch.float16, "float32": torch.float32, "int8": torch.int8}
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# bitsandbytes' two tables. The first has quantiles of the normal distribution.
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
_FP4 = tuple(level / 12 for level in (0, 0.0625, 8, 12, 4, 6, 2, 3))


class Rows(NamedTuple):
    """Rows of a matrix: floats, or a uint8 code for each weight and what its encoding adds.

    scales and shifts are [rows, depth / group], and the two kinds of factor are float32 [rows, depth / SPAN].
    """

    values: Tensor
    scales: Tensor | None = None
    shifts: Tensor | None = None  # uint8 zero points, or offsets of the scales' type
    factors: Tensor | None = None
    offset_factors: Tensor | None = None


@functools.cache
def levels(codebook: Codebook) -> Tensor:
    """What each code stands for."""
    codes = torch.arange(256, dtype=torch.uint8)
    match codebook:
        case "integers":
            return codes.float()
        case "e4m3" | "e5m2":
            return codes.view(torch.float8_e4m3fn if codebook == "e4m3" else torch.float8_e5m2).float()
        case "nf4":
            return torch.tensor(_NF4)
    magnitudes = torch.tensor(_E2M1 if codebook == "e2m1" else _FP4, dtype=torch.float32)
    return torch.cat([magnitudes, -magnitudes])


@dataclass(frozen=True)
class Encoding:
    """weight = (level - zero) * scale * factor - offset * offset_factor, with a scale for each `group` of columns.

    A code has 4, 6 or 8 bits, and a group is 16, 32, 64 or 128 columns. Without a `zero`, each group has its own.
    """

    bits: int
    group: int
    codebook: Codebook = "integers"
    scales: ScaleType = "float16"
    zero: int | None = None
    has_offsets: bool = False
    has_factors: bool = False

    @property
    def is_plain(self) -> bool:
        """Integers, with a float16 scale and a zero point for each group."""
        return self.zero is None

    @property
    def scale_dtype(self) -> torch.dtype:
        return _SCALE_DTYPES.get(self.scales, torch.uint8)

    @property
    def shift_dtype(self) -> torch.dtype | None:
        if self.is_plain:
            return torch.uint8
        return self.scale_dtype if self.has_offsets else None

    def decode(self, rows: Rows) -> Tensor:
        assert rows.scales is not None
        values = rows.values.float()
        if self.codebook != "integers":
            values = levels(self.codebook).to(values.device)[rows.values.long()]
        grouped = values.unflatten(1, (-1, self.group))
        zero = rows.shifts[..., None] if self.is_plain and rows.shifts is not None else self.zero
        weights: Tensor = (grouped - zero) * self._scaled(rows.scales, rows.factors)[..., None]
        if self.has_offsets and rows.shifts is not None:
            weights -= self._scaled(rows.shifts, rows.offset_factors)[..., None]
        return weights.flatten(1)

    def _scaled(self, stored: Tensor, factors: Tensor | None) -> Tensor:
        if self.scales == "e4m3":
            stored = stored.view(torch.float8_e4m3fn)
        values = (stored.int() << 23).view(torch.float32) if self.scales == "e8m0" else stored.float()
        if factors is None:
            return values
        return values * factors.repeat_interleave(SPAN // self.group, dim=1)[:, : values.shape[1]]
