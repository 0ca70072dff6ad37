"""Describes the formats of quantized weights. Kernels know only an `Encoding`, never a file format."""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

Codebook: TypeAlias = Literal[
    "integers", "e2m1", "e4m3", "e5m2", "nf4", "fp4", "iq4", "iq3_s", "iq3_xxs", "iq2", "iq1"
]  # fmt: skip
# With "uint4", a byte has the group's scale in its low half and its offset in its high half.
ScaleType: TypeAlias = Literal["float16", "float32", "int8", "e4m3", "e8m0", "uint4"]
SPAN = 256  # how many columns share a factor, which is a second-level scale
_SCALE_DTYPES = {"float16": torch.float16, "float32": torch.float32, "int8": torch.int8}
# bitsandbytes' two tables. The first has quantiles of the normal distribution.
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip


def _signed(divisor: int, *magnitudes: float) -> tuple[float, ...]:
    """Returns a table in which a code's top bit is its sign."""
    padded = (*magnitudes, *[0] * (8 - len(magnitudes)))
    return tuple(sign * magnitude / divisor for sign in (1, -1) for magnitude in padded)


# These codebooks list the values of 4-bit codes. The IQ ones have every value in the grids of GGUF's IQ types.
TABLES: dict[Codebook, tuple[float, ...]] = {
    "e2m1": _signed(2, 0, 1, 2, 3, 4, 6, 8, 12),
    "nf4": _NF4,
    "fp4": _signed(12, 0, 0.0625, 8, 12, 4, 6, 2, 3),
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "iq3_s": _signed(1, 1, 3, 5, 7, 9, 11, 13, 15),
    "iq3_xxs": _signed(4, 4, 12, 20, 28, 36, 44, 52, 62),
    "iq2": _signed(8, 8, 25, 43),
    "iq1": _signed(8, 1, 7, 9),
}


class Rows(NamedTuple):
    """Some rows of a matrix: floats, or a uint8 code for each weight with the scales that its encoding needs.

    `scales` and `shifts` are [rows, K / group]. `factors` and `offset_factors` are [rows, K / SPAN]. Each has the
    type that the encoding gives for it.
    """

    values: Tensor
    scales: Tensor | None = None
    shifts: Tensor | None = None  # uint8 zero points, or offsets of the scales' type
    factors: Tensor | None = None
    offset_factors: Tensor | None = None


@functools.cache
def levels(codebook: Codebook) -> Tensor:
    """Returns the value that each code stands for."""
    if codebook in TABLES:
        return torch.tensor(TABLES[codebook], dtype=torch.float32)
    dtype = {"integers": torch.uint8, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}[codebook]
    return torch.arange(256, dtype=torch.uint8).view(dtype).float()


@dataclass(frozen=True)
class Encoding:
    """weight = (level - zero) * scale * factor - offset * offset_factor, with a scale for each `group` of columns.

    A code has 2 to 6 bits, or 8, and a group is 16, 32, 64 or 128 columns. If `zero` is None, each group has its own
    zero point. Integer offsets are below 128, and the integer scales of 3-bit codes are between -32 and 31.
    """

    bits: int
    group: int
    codebook: Codebook = "integers"
    scales: ScaleType = "float16"
    zero: int | None = None
    has_offsets: bool = False
    has_factors: bool = False
    is_symmetric: bool = False  # every zero point is the middle code, so a back end need not keep them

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
        return self.scale_dtype if self.has_offsets and self.scales != "uint4" else None

    @property
    def factor_dtype(self) -> torch.dtype:
        return torch.float16 if self.scales in ("int8", "uint4") else torch.float32

    def decode(self, rows: Rows) -> Tensor:
        assert rows.scales is not None
        values = rows.values.float()
        if self.codebook != "integers":
            values = levels(self.codebook).to(values.device)[rows.values.long()]
        grouped = values.unflatten(1, (-1, self.group))
        zero = rows.shifts[..., None] if self.is_plain and rows.shifts is not None else self.zero
        scales, offsets = (rows.scales & 15, rows.scales >> 4) if self.scales == "uint4" else (rows.scales, rows.shifts)
        weights: Tensor = (grouped - zero) * self._scaled(scales, rows.factors)[..., None]
        if self.has_offsets and offsets is not None:
            weights -= self._scaled(offsets, rows.offset_factors)[..., None]
        return weights.flatten(1)

    def _scaled(self, stored: Tensor, factors: Tensor | None) -> Tensor:
        if self.scales == "e4m3":
            stored = stored.view(torch.float8_e4m3fn)
        values = (stored.int() << 23).view(torch.float32) if self.scales == "e8m0" else stored.float()
        if factors is None:
            return values
        return values * factors.repeat_interleave(SPAN // self.group, dim=1)[:, : values.shape[1]]
