"""Reads packed weights, as stacks.py lays them out. A matrix's parts are all `place` away from the pointers."""

import triton
import triton.language as tl

from .. import stacks
from ..encoding import SPAN
from .common import moved

SLAB, QUARTER = tl.constexpr(stacks.SLAB), tl.constexpr(stacks.QUARTER)
_SPAN = tl.constexpr(SPAN)
PART_NAMES = ("values", "high", "scales", "shifts", "factors", "offset_factors")


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _number(codes: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Small floats are made from the bits of larger ones, so that no card needs their types."""
    if KIND == "e2m1":
        number = _half((codes & 7) << 9 | (codes & 8) << 12) * 16384.0
    elif KIND == "e4m3":
        number = _half((codes.to(tl.int32) & 127) << 7 | (codes.to(tl.int32) & 128) << 8) * 256.0
    elif KIND == "e5m2":
        number = _half(codes << 8)
    elif KIND == "e8m0":
        number = (codes.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        number = codes.to(tl.float32)
    return number


@triton.jit
def _entries_before(index: tl.tensor, EACH: tl.constexpr) -> tl.tensor:
    """In 64 bits, since a large vocabulary's matrix has over 2**31 entries. Offsets within a slab stay in 32."""
    return tl.cast(index, tl.int64) * EACH


@triton.jit
def _of_groups(
    stored: tl.tensor, rows: tl.tensor, first: tl.tensor, ROWS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """The entry of each row's group, for the QUARTER columns from `first`."""
    at = stored + _entries_before(first // GROUP, ROWS) + rows
    entries = tl.load(at)[:, None]
    if GROUP < QUARTER:
        entries = tl.where(tl.arange(0, QUARTER)[None, :] < GROUP, entries, tl.load(at + ROWS)[:, None])
    return entries


@triton.jit
def _scaled(
    stored: tl.tensor, factors: tl.tensor, place: tl.tensor, rows: tl.tensor, first: tl.tensor,
    ROWS: tl.constexpr, GROUP: tl.constexpr, SCALES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    numbers = _number(_of_groups(moved(stored, place), rows, first, ROWS, GROUP), SCALES)
    if factors is not None:
        numbers *= _of_groups(moved(factors, place), rows, first, ROWS, _SPAN)
    return numbers


@triton.jit
def plain_nibbles(
    words: tl.tensor, zero: tl.tensor, scale: tl.tensor, J: tl.constexpr, DTYPE: tl.constexpr, ASSEMBLY: tl.constexpr
) -> tl.tensor:
    """(nibble - zero) * scale in 16 bits. Under the exponent BASE, an integer reads as itself plus a constant."""
    BASE: tl.constexpr = 0x4300 if tl.bfloat16 == DTYPE else 0x6400
    offset = (zero.to(tl.int16) | BASE).to(tl.int16).to(DTYPE, bitcast=True)
    if ASSEMBLY:  # the same, two at a time
        weights = tl.inline_asm_elementwise(
            _assembly(4 * J, BASE), "=r,r,r,r", [words, offset, scale.to(DTYPE)], offset.dtype, is_pure=True, pack=2
        )
    else:
        weights = ((words >> 4 * J & 15 | BASE).to(tl.int16).to(DTYPE, bitcast=True) - offset) * scale.to(DTYPE)
    return weights


@triton.constexpr_function
def _assembly(shift: int, base: int) -> str:
    pair = "bf16x2" if base == 0x4300 else "f16x2"
    return (
        f"{{ .reg .b32 t; shr.b32 t, $1, {shift}; lop3.b32 t, t, 0x000f000f, {base * 0x10001:#x}, 0xea; "
        f"sub.rn.{pair} t, t, $2; mul.rn.{pair} $0, t, $3; }}"
    )


@triton.jit
def read_slab(
    values: tl.tensor,
    high: tl.tensor,
    place: tl.tensor,
    rows: tl.tensor,
    slab: tl.tensor,
    ROWS: tl.constexpr,
    BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The words that the four quarters of a slab share, and their high bits."""
    first, at = _entries_before(slab, ROWS * QUARTER), rows[:, None] * QUARTER + tl.arange(0, QUARTER)[None, :]
    words = tl.load(moved(values, place) + first + at) if BITS < 8 else at
    return words, tl.load(moved(high, place) + first + at) if BITS == 6 else words


@triton.jit
def read_quarter(
    values: tl.tensor, scales: tl.tensor, shifts: tl.tensor, factors: tl.tensor, offset_factors: tl.tensor,
    table: tl.tensor, place: tl.tensor, rows: tl.tensor, slab: tl.tensor, words: tl.tensor, high: tl.tensor,
    J: tl.constexpr, DTYPE: tl.constexpr, ROWS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    CODEBOOK: tl.constexpr, SCALES: tl.constexpr, ZERO: tl.constexpr, ASSEMBLY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, QUARTER] weights. With no ZERO, the shifts are zero points."""
    first = slab * SLAB + J * QUARTER
    scale = _scaled(scales, factors, place, rows, first, ROWS, GROUP, SCALES)
    zero = _of_groups(moved(shifts, place), rows, first, ROWS, GROUP) if ZERO is None else ZERO
    if ZERO is None and BITS == 4 and tl.float32 != DTYPE:
        weights = plain_nibbles(words, zero, scale, J, DTYPE, ASSEMBLY)
    else:
        if BITS == 8:
            at = rows[:, None] * SLAB + (tl.arange(0, QUARTER) + J * QUARTER)[None, :]
            codes = tl.load(moved(values, place) + _entries_before(slab, ROWS * SLAB) + at).to(tl.int32)
        else:
            codes = words.to(tl.int32) >> 4 * J & 15
        if BITS == 6:
            codes |= (high.to(tl.int32) >> 2 * J & 3) << 4
        levels = _number(codes, CODEBOOK) if table is None else tl.load(table + codes)
        weights = (levels - zero) * scale
        if ZERO is not None and shifts is not None:
            weights -= _scaled(shifts, offset_factors, place, rows, first, ROWS, GROUP, SCALES)
    return weights.to(DTYPE)
