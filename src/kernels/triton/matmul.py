"""The batch-invariant matrix product, for plain, packed, gated and expert weights.

The depth is cut into PARTS, which the weight's shape alone decides. One accumulator walks each part in order, so tile
sizes don't change its sum, and the parts are added first to last: by the same program, or by `finish_product` if each
had its own. Weights are the left operand, so that few rows use the same tensor-core instruction as many.
"""

import triton
import triton.language as tl

from .codes import QUARTER, SLAB, read_quarter, read_slab
from .common import activate, dot, follow, gated_value, moved


@triton.jit
def _inputs(
    x: tl.tensor, order: tl.tensor, live: tl.tensor, first: tl.tensor,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TILE_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[TILE_K, rows]. x points at each row."""
    columns = first + tl.arange(0, TILE_K)
    wanted = live[None, :]
    if order is not None:
        columns = tl.load(order + columns)
        wanted &= (columns >= 0)[:, None]
    elif COLUMNS // TILE_K * TILE_K != DEPTH:
        wanted &= (columns < COLUMNS)[:, None]
    return tl.load(x[None, :] + columns[:, None], mask=wanted, other=0)


@triton.jit
def _floats(
    values: tl.tensor, rows: tl.tensor, first: tl.tensor, DEPTH: tl.constexpr, TILE_K: tl.constexpr
) -> tl.tensor:
    columns = first + tl.arange(0, TILE_K)[None, :]
    at = values + rows.to(tl.int64)[:, None] * DEPTH + columns
    return tl.load(at) if DEPTH % TILE_K == 0 else tl.load(at, mask=columns < DEPTH, other=0)


@triton.jit
def _finish(
    total: tl.tensor, value: tl.tensor, bias: tl.tensor, outputs: tl.tensor, cap: float,
    OUTPUTS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if bias is not None:
        # Triton would turn a plain addition into the start of the dot's sum, but only for a tile as deep as the matrix.
        total = tl.fma(tl.load(bias + outputs), 1.0, total)
        if GATED:
            value = tl.fma(tl.load(bias + outputs + OUTPUTS), 1.0, value)
    total = activate(total, cap, ACTIVATION)
    if GATED:
        total *= gated_value(value, cap, ACTIVATION)
    return total


@triton.jit
def matmul(
    out: tl.tensor, x: tl.tensor, values: tl.tensor, high: tl.tensor, scales: tl.tensor, shifts: tl.tensor,
    factors: tl.tensor, offset_factors: tl.tensor, levels: tl.tensor, places: tl.tensor, order: tl.tensor,
    bias: tl.tensor, counts: tl.tensor, members: tl.tensor, cap: float,
    OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STRIDE: tl.constexpr, BITS: tl.constexpr,
    GROUP: tl.constexpr, CODEBOOK: tl.constexpr, SCALES: tl.constexpr, ZERO: tl.constexpr, GATED: tl.constexpr,
    ACTIVATION: tl.constexpr, MEMBERS: tl.constexpr, SHARING: tl.constexpr, HEADS: tl.constexpr, PARTS: tl.constexpr,
    APART: tl.constexpr, ASSEMBLY: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
    FOLLOWS: tl.constexpr,
) -> None:  # fmt: skip
    """out[rows, OUTPUTS] = activation(x[rows, COLUMNS] . weights + bias). The grid is (rows, outputs, matrices).

    Matrices lie STRIDE apart, or at `places`. Expert e writes the `counts[e]` rows that `members[e]` lists, and each
    SHARING of those read one row of x. Without `members`, the matrices are for the HEADS that a row has side by side.
    When APART, the last axis is the parts instead, and out gets their bare sums: [rows, PARTS, the weight's rows].
    """
    follow(FOLLOWS)
    ROWS: tl.constexpr = OUTPUTS * (2 if GATED else 1)
    index = tl.zeros((), tl.int64) if APART else tl.program_id(2).to(tl.int64)
    count = tl.load(counts if members is None else counts + index)
    if tl.program_id(0) * TILE_M < count:
        rows = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)
        live = rows < count
        if members is not None:
            rows = tl.load(members + index * MEMBERS + rows, mask=live, other=0)
        elif HEADS > 1:
            rows = rows * HEADS + index
        rows = rows.to(tl.int64)
        own_x = x + rows // SHARING * COLUMNS
        if order is not None:
            order += index * DEPTH
        place = index * STRIDE if places is None else tl.load(places + index)
        outputs = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
        inside = live[None, :] & (outputs < OUTPUTS)[:, None]
        if OUTPUTS % TILE_N != 0:
            outputs = tl.minimum(outputs, OUTPUTS - 1)

        total, value = tl.zeros((TILE_N, TILE_M), tl.float32), tl.zeros((TILE_N, TILE_M), tl.float32)
        if BITS == 0:
            for first in range(0, DEPTH, TILE_K):
                inputs = _inputs(own_x, order, live, first, COLUMNS, DEPTH, TILE_K)
                total = dot(_floats(moved(values, place), outputs, first, DEPTH, TILE_K), inputs, total)
                if GATED:
                    value = dot(_floats(moved(values, place), outputs + OUTPUTS, first, DEPTH, TILE_K), inputs, value)
        else:
            SLABS: tl.constexpr = DEPTH // SLAB // PARTS
            DTYPE: tl.constexpr = x.dtype.element_ty
            for turn in range(1 if APART else PARTS):
                part = tl.program_id(2) if APART else turn
                own_total, own_value = tl.zeros_like(total), tl.zeros_like(value)
                for slab in range(part * SLABS, (part + 1) * SLABS):
                    words, highs = read_slab(values, high, place, outputs, slab, ROWS, BITS)
                    if GATED:
                        value_words, value_highs = read_slab(values, high, place, outputs + OUTPUTS, slab, ROWS, BITS)
                    for j in tl.static_range(4):
                        inputs = _inputs(own_x, order, live, slab * SLAB + j * QUARTER, COLUMNS, DEPTH, QUARTER)
                        weights = read_quarter(
                            values, scales, shifts, factors, offset_factors, levels, place, outputs, slab, words, highs,
                            j, DTYPE, ROWS, BITS, GROUP, CODEBOOK, SCALES, ZERO, ASSEMBLY,
                        )  # fmt: skip
                        own_total = dot(weights, inputs, own_total)
                        if GATED:
                            weights = read_quarter(
                                values, scales, shifts, factors, offset_factors, levels, place, outputs + OUTPUTS, slab,
                                value_words, value_highs, j, DTYPE, ROWS, BITS, GROUP, CODEBOOK, SCALES, ZERO, ASSEMBLY,
                            )  # fmt: skip
                            own_value = dot(weights, inputs, own_value)
                if APART or PARTS == 1:
                    total, value = own_total, own_value
                else:
                    total, value = total + own_total, value + own_value

        if APART:
            at = out + (rows[None, :] * PARTS + tl.program_id(2)) * ROWS + outputs[:, None]
            tl.store(at, total, mask=inside)
            if GATED:
                tl.store(at + OUTPUTS, value, mask=inside)
        else:
            total = _finish(total, value, bias, index * ROWS + outputs[:, None], cap, OUTPUTS, GATED, ACTIVATION)
            tl.store(out + rows[None, :] * OUTPUTS + outputs[:, None], total.to(out.dtype.element_ty), mask=inside)


@triton.jit
def finish_product(
    out: tl.tensor, product: tl.tensor, bias: tl.tensor, counts: tl.tensor, cap: float,
    OUTPUTS: tl.constexpr, PARTS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr,
    TILE: tl.constexpr, FOLLOWS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds the parts of a product, ours or the vendor's, and applies the bias, activation and gate."""
    follow(FOLLOWS)
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    outputs = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inside = (rows < tl.load(counts)) & (outputs < OUTPUTS)
    total, value = tl.zeros((ROWS, TILE), tl.float32), tl.zeros((ROWS, TILE), tl.float32)
    for part in tl.static_range(PARTS):
        at = product + (rows * PARTS + part) * (OUTPUTS * (2 if GATED else 1)) + outputs
        total += tl.load(at, mask=inside, other=0)
        if GATED:
            value += tl.load(at + OUTPUTS, mask=inside, other=0)
    total = _finish(total, value, bias, tl.minimum(outputs, OUTPUTS - 1), cap, OUTPUTS, GATED, ACTIVATION)
    tl.store(out + rows * OUTPUTS + outputs, total.to(out.dtype.element_ty), mask=inside)
