"""Device functions that dequantize weights. stacks.py describes the layout, and `Encoding` the arithmetic."""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import stacks
from ..encoding import SPAN
from .common import at_offset

SLAB, QUARTER = tl.constexpr(stacks.SLAB), tl.constexpr(stacks.QUARTER)
_SPAN, _EIGHTH = tl.constexpr(SPAN), tl.constexpr(stacks.SLAB // 8)


class Quantized(NamedTuple):
    """Pointers to the parts of a stack, with None for any that its encoding lacks."""

    codes: tl.tensor
    two_bits: tl.tensor
    one_bit: tl.tensor
    scales: tl.tensor
    shifts: tl.tensor
    factors: tl.tensor
    offset_factors: tl.tensor
    levels: tl.tensor  # the lookup table of a codebook that has no formula
    offset: tl.tensor  # from each pointer but `levels` to the wanted matrix


class Packed(NamedTuple):
    """The bits that a slab's four quarters share. A field holds a dummy if the encoding has no such bits."""

    words: tl.tensor
    two_bits: tl.tensor
    one_bit: tl.tensor


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _decode(codes: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """FP4 and FP8 codes are shifted into wider floats, so that the GPU needs no support for their types."""
    if KIND == "e2m1":
        number = _half((codes & 7) << 9 | (codes & 8) << 12) * 16384.0
    elif KIND == "e4m3":
        number = _half((codes.to(tl.int32) & 127) << 7 | (codes.to(tl.int32) & 128) << 8) * 256.0
    elif KIND == "e5m2":
        number = _half(codes << 8)
    elif KIND == "e8m0":
        number = (codes.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif KIND == "uint4":
        number = (codes & 15).to(tl.float32)
    elif KIND == "high uint4":
        number = (codes >> 4).to(tl.float32)
    else:
        number = codes.to(tl.float32)
    return number


@triton.jit
def _entries_before(index: tl.tensor, EACH: tl.constexpr) -> tl.tensor:
    """The count is int64, since a large vocabulary's matrix has over 2**31 entries. Indices in a slab stay int32."""
    return tl.cast(index, tl.int64) * EACH


@triton.jit
def _read_groups(
    stored: tl.tensor, rows: tl.tensor, first: tl.tensor, ROWS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """Loads each row's per-group entry, such as its scale, for the QUARTER columns from `first`."""
    at = stored + _entries_before(first // GROUP, ROWS) + rows
    entries = tl.load(at)[:, None]
    if GROUP < QUARTER:
        entries = tl.where(tl.arange(0, QUARTER)[None, :] < GROUP, entries, tl.load(at + ROWS)[:, None])
    return entries


@triton.jit
def _read_scales(
    stored: tl.tensor, factors: tl.tensor, offset: tl.tensor, rows: tl.tensor, first: tl.tensor,
    ROWS: tl.constexpr, GROUP: tl.constexpr, SCALES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    numbers = _decode(_read_groups(at_offset(stored, offset), rows, first, ROWS, GROUP), SCALES)
    if factors is not None:
        numbers *= _read_groups(at_offset(factors, offset), rows, first, ROWS, _SPAN)
    return numbers


@triton.jit
def dequantize_int4(
    words: tl.tensor, zero: tl.tensor, scale: tl.tensor, J: tl.constexpr, DTYPE: tl.constexpr, ASSEMBLY: tl.constexpr
) -> tl.tensor:
    """Computes (nibble J - zero) * scale in a 16-bit DTYPE.

    A small integer ORed with the exponent bits BASE reads as a float: itself plus a constant, which cancels.
    """
    BASE: tl.constexpr = 0x4300 if tl.bfloat16 == DTYPE else 0x6400
    biased = (zero.to(tl.int16) | BASE).to(tl.int16).to(DTYPE, bitcast=True)
    if ASSEMBLY:  # the same arithmetic, on two weights at a time
        weights = tl.inline_asm_elementwise(
            _assembly(4 * J, BASE), "=r,r,r,r", [words, biased, scale.to(DTYPE)], biased.dtype, is_pure=True, pack=2
        )
    else:
        weights = ((words >> 4 * J & 15 | BASE).to(tl.int16).to(DTYPE, bitcast=True) - biased) * scale.to(DTYPE)
    return weights


@triton.constexpr_function
def _assembly(shift: int, base: int) -> str:
    pair = "bf16x2" if base == 0x4300 else "f16x2"
    return (
        f"{{ .reg .b32 t; shr.b32 t, $1, {shift}; lop3.b32 t, t, 0x000f000f, {base * 0x10001:#x}, 0xea; "
        f"sub.rn.{pair} t, t, $2; mul.rn.{pair} $0, t, $3; }}"
    )


@triton.jit
def read_slab(matrix: Quantized, rows: tl.tensor, slab: tl.tensor, ROWS: tl.constexpr, BITS: tl.constexpr) -> Packed:
    first, at = _entries_before(slab, ROWS * QUARTER), rows[:, None] * QUARTER + tl.arange(0, QUARTER)[None, :]
    words, two_bits, one_bit = at, at, at
    if BITS & 4:
        words = tl.load(at_offset(matrix.codes, matrix.offset) + first + at)
    if BITS & 2:
        two_bits = tl.load(at_offset(matrix.two_bits, matrix.offset) + first + at)
    if BITS & 1:
        halves = rows[:, None] * _EIGHTH + tl.arange(0, QUARTER)[None, :] % _EIGHTH
        one_bit = tl.load(at_offset(matrix.one_bit, matrix.offset) + first // 2 + halves)
    return Packed(words, two_bits, one_bit)


@triton.jit
def _join_planes(packed: Packed, J: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Returns the codes of quarter J."""
    if BITS & 4:
        codes = packed.words.to(tl.int32) >> 4 * J & 15
        if BITS & 2:
            codes |= (packed.two_bits.to(tl.int32) >> 2 * J & 3) << 4
    else:
        codes = packed.two_bits.to(tl.int32) >> 2 * J & 3
    if BITS & 1:
        codes |= (packed.one_bit.to(tl.int32) >> 2 * J + tl.arange(0, QUARTER)[None, :] // _EIGHTH & 1) << BITS - 1
    return codes


@triton.jit
def read_quarter(
    matrix: Quantized, rows: tl.tensor, slab: tl.tensor, packed: Packed,
    J: tl.constexpr, DTYPE: tl.constexpr, ROWS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    CODEBOOK: tl.constexpr, SCALES: tl.constexpr, ZERO: tl.constexpr, ASSEMBLY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns quarter J of a slab as [rows, QUARTER] weights. `packed` comes from `read_slab`.

    If ZERO is None, the shifts are zero points. Otherwise they are subtracted after scaling.
    """
    offset, first = matrix.offset, slab * SLAB + J * QUARTER
    scale = _read_scales(matrix.scales, matrix.factors, offset, rows, first, ROWS, GROUP, SCALES)
    zero = _read_groups(at_offset(matrix.shifts, offset), rows, first, ROWS, GROUP) if ZERO is None else ZERO
    if ZERO is None and BITS == 4 and tl.float32 != DTYPE:
        weights = dequantize_int4(packed.words, zero, scale, J, DTYPE, ASSEMBLY)
    else:
        if BITS == 8:
            at = rows[:, None] * SLAB + (tl.arange(0, QUARTER) + J * QUARTER)[None, :]
            codes = tl.load(at_offset(matrix.codes, offset) + _entries_before(slab, ROWS * SLAB) + at).to(tl.int32)
        else:
            codes = _join_planes(packed, J, BITS)
        levels = _decode(codes, CODEBOOK) if matrix.levels is None else tl.load(matrix.levels + codes)
        weights = (levels - zero) * scale
        if SCALES == "uint4":
            weights -= _read_scales(
                matrix.scales, matrix.offset_factors, offset, rows, first, ROWS, GROUP, "high uint4"
            )
        elif ZERO is not None and matrix.shifts is not None:
            weights -= _read_scales(matrix.shifts, matrix.offset_factors, offset, rows, first, ROWS, GROUP, SCALES)
    return weights.to(DTYPE)
