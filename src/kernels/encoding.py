"""Describes the formats of quantized weights. Kernels know only an `Encoding`, never a file format."""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from typing_extensions import assert_never

Codebook: TypeAlias = Literal["integers", "e2m1", "e4m3", "e5m2", "nf4", "fp4"]
ScaleType: TypeAlias = Literal["float16", "float32", "int8", "e4m3", "e8m0"]
SPAN = 256  # how many columns share a factor, which is a second-level scale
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
    """Some rows of a matrix: floats, or a uint8 code for each weight with the scales that its encoding needs.

    `scales` and `shifts` are [rows, K / group]. `factors` and `offset_factors` are float32 [rows, K / SPAN].
    """

    values: Tensor
    scales: Tensor | None = None
    shifts: Tensor | None = None  # uint8 zero points, or offsets of the scales' type
    factors: Tensor | None = None
    offset_factors: Tensor | None = None


@functools.cache
def levels(codebook: Codebook) -> Tensor:
    """Returns the value that each code stands for."""
    codes = torch.arange(256, dtype=torch.uint8)
    match codebook:
        case "integers":
            return codes.float()
        case "e4m3" | "e5m2":
            return codes.view(torch.float8_e4m3fn if codebook == "e4m3" else torch.float8_e5m2).float()
        case "nf4":
            return torch.tensor(_NF4)
        case "e2m1" | "fp4":
            magnitudes = torch.tensor(_E2M1 if codebook == "e2m1" else _FP4, dtype=torch.float32)
            return torch.cat([magnitudes, -magnitudes])
        case _:
            assert_never(codebook)


@dataclass(frozen=True)
class Encoding:
    """weight = (level - zero) * scale * factor - offset * offset_factor, with a scale for each `group` of columns.

    A code has 4, 6 or 8 bits, and a group is 16, 32, 64 or 128 columns. If `zero` is None, each group has its
    own zero point.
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
        """Whether the codes are integers with a float16 scale and a zero point for each group."""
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
