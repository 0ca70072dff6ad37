"""The batch-invariant matmul, for float, quantized, gated and expert weights.

K is cut into SPLIT_K ranges, a number that depends only on the weight. One accumulator walks each range in order, so
tile sizes don't change its sum. The ranges are then added first to last: by the same program, or by `matmul_epilogue`
if each had its own. Weights are the left operand, so that small and large batches use the same tensor-core instruction.
"""

import triton
import triton.language as tl

from .common import activate, at_offset, await_previous_kernel, dot, gated_value
from .dequantize import QUARTER, SLAB, Quantized, read_quarter, read_slab


@triton.jit
def _read_inputs(
    x_rows: tl.tensor, order: tl.tensor, valid: tl.tensor, first: tl.tensor,
    X_WIDTH: tl.constexpr, K: tl.constexpr, TILE_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns [TILE_K, rows]. `x_rows` points at the start of each row."""
    columns = first + tl.arange(0, TILE_K)
    mask = valid[None, :]
    if order is not None:
        columns = tl.load(order + columns)
        mask &= (columns >= 0)[:, None]
    elif X_WIDTH // TILE_K * TILE_K != K:
        mask &= (columns < X_WIDTH)[:, None]
    return tl.load(x_rows[None, :] + columns[:, None], mask=mask, other=0)


@triton.jit
def _read_floats(
    values: tl.tensor, rows: tl.tensor, first: tl.tensor, K: tl.constexpr, TILE_K: tl.constexpr
) -> tl.tensor:
    columns = first + tl.arange(0, TILE_K)[None, :]
    at = values + rows.to(tl.int64)[:, None] * K + columns
    return tl.load(at) if K % TILE_K == 0 else tl.load(at, mask=columns < K, other=0)


@triton.jit
def _epilogue(
    total: tl.tensor, up: tl.tensor, bias: tl.tensor, outputs: tl.tensor, cap: float,
    N: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if bias is not None:
        # Triton would fold a plain addition into the dot's initial accumulator, but only when one tile covers all of K.
        total = tl.fma(tl.load(bias + outputs), 1.0, total)
        if GATED:
            up = tl.fma(tl.load(bias + outputs + N), 1.0, up)
    total = activate(total, cap, ACTIVATION)
    if GATED:
        total *= gated_value(up, cap, ACTIVATION)
    return total


@triton.jit
def matmul(
    out: tl.tensor, x: tl.tensor, values: tl.tensor, two_bits: tl.tensor, one_bit: tl.tensor, scales: tl.tensor,
    shifts: tl.tensor, factors: tl.tensor, offset_factors: tl.tensor, levels: tl.tensor, matrix_offsets: tl.tensor,
    order: tl.tensor, bias: tl.tensor, counts: tl.tensor, expert_rows: tl.tensor, cap: float,
    N: tl.constexpr, X_WIDTH: tl.constexpr, K: tl.constexpr, MATRIX_STRIDE: tl.constexpr, BITS: tl.constexpr,
    GROUP: tl.constexpr, CODEBOOK: tl.constexpr, SCALES: tl.constexpr, ZERO: tl.constexpr, GATED: tl.constexpr,
    ACTIVATION: tl.constexpr, EXPERT_STRIDE: tl.constexpr, TOP_K: tl.constexpr, HEADS: tl.constexpr,
    SPLIT_K: tl.constexpr, PARALLEL_K: tl.constexpr, ASSEMBLY: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr,
    TILE_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """out[rows, N] = activation(x[rows, X_WIDTH] @ weight.T + bias). The grid is (row tiles, N tiles, matrices).

    A weight is [N, K], or if GATED the gate's N rows and then the up projection's. K includes padding, and `order` may
    give the column of x for each of the K. The matrices of a stack lie MATRIX_STRIDE apart, or at `matrix_offsets`.

    Expert e writes the `counts[e]` rows that `expert_rows[e]` lists, and row r reads row r // TOP_K of x. Without
    `expert_rows` there is one count, and one matrix for each of the HEADS that lie side by side in a row.

    With PARALLEL_K, the grid's last axis is the ranges of K, and out gets their raw sums: [rows, SPLIT_K, weight rows].
    """
    await_previous_kernel(PDL)
    WEIGHT_ROWS: tl.constexpr = N * (2 if GATED else 1)
    index = tl.zeros((), tl.int64) if PARALLEL_K else tl.program_id(2).to(tl.int64)
    count = tl.load(counts if expert_rows is None else counts + index)
    if tl.program_id(0) * TILE_M < count:
        rows = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)
        valid = rows < count
        if expert_rows is not None:
            rows = tl.load(expert_rows + index * EXPERT_STRIDE + rows, mask=valid, other=0)
        elif HEADS > 1:
            rows = rows * HEADS + index
        rows = rows.to(tl.int64)
        x_rows = x + rows // TOP_K * X_WIDTH
        if order is not None:
            order += index * K
        offset = index * MATRIX_STRIDE if matrix_offsets is None else tl.load(matrix_offsets + index)
        columns = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
        mask = valid[None, :] & (columns < N)[:, None]
        # Only reads are clamped, since the compiler could not make vectors of the stores otherwise.
        outputs = columns if N % TILE_N == 0 else tl.minimum(columns, N - 1)

        total, up = tl.zeros((TILE_N, TILE_M), tl.float32), tl.zeros((TILE_N, TILE_M), tl.float32)
        if BITS == 0:
            for first in range(0, K, TILE_K):
                inputs = _read_inputs(x_rows, order, valid, first, X_WIDTH, K, TILE_K)
                total = dot(_read_floats(at_offset(values, offset), outputs, first, K, TILE_K), inputs, total)
                if GATED:
                    up = dot(_read_floats(at_offset(values, offset), outputs + N, first, K, TILE_K), inputs, up)
        else:
            SLABS: tl.constexpr = K // SLAB // SPLIT_K
            DTYPE: tl.constexpr = x.dtype.element_ty
            matrix = Quantized(
                codes=values, two_bits=two_bits, one_bit=one_bit, scales=scales, shifts=shifts, factors=factors,
                offset_factors=offset_factors, levels=levels, offset=offset,
            )  # fmt: skip
            for turn in range(1 if PARALLEL_K else SPLIT_K):
                k_range = tl.program_id(2) if PARALLEL_K else turn
                range_total, range_up = tl.zeros_like(total), tl.zeros_like(up)
                for slab in range(k_range * SLABS, (k_range + 1) * SLABS):
                    packed = read_slab(matrix, outputs, slab, WEIGHT_ROWS, BITS)
                    if GATED:
                        packed_up = read_slab(matrix, outputs + N, slab, WEIGHT_ROWS, BITS)
                    for j in tl.static_range(4):
                        inputs = _read_inputs(x_rows, order, valid, slab * SLAB + j * QUARTER, X_WIDTH, K, QUARTER)
                        weights = read_quarter(
                            matrix, outputs, slab, packed, J=j, DTYPE=DTYPE, ROWS=WEIGHT_ROWS, BITS=BITS,
                            GROUP=GROUP, CODEBOOK=CODEBOOK, SCALES=SCALES, ZERO=ZERO, ASSEMBLY=ASSEMBLY,
                        )  # fmt: skip
                        range_total = dot(weights, inputs, range_total)
                        if GATED:
                            weights = read_quarter(
                                matrix, outputs + N, slab, packed_up, J=j, DTYPE=DTYPE, ROWS=WEIGHT_ROWS, BITS=BITS,
                                GROUP=GROUP, CODEBOOK=CODEBOOK, SCALES=SCALES, ZERO=ZERO, ASSEMBLY=ASSEMBLY,
                            )  # fmt: skip
                            range_up = dot(weights, inputs, range_up)
                if PARALLEL_K or SPLIT_K == 1:
                    total, up = range_total, range_up
                else:
                    total, up = total + range_total, up + range_up

        if PARALLEL_K:
            at = out + (rows[None, :] * SPLIT_K + tl.program_id(2)) * WEIGHT_ROWS + columns[:, None]
            tl.store(at, total, mask=mask)
            if GATED:
                tl.store(at + N, up, mask=mask)
        else:
            total = _epilogue(total, up, bias, index * WEIGHT_ROWS + outputs[:, None], cap, N, GATED, ACTIVATION)
            tl.store(out + rows[None, :] * N + columns[:, None], total.to(out.dtype.element_ty), mask=mask)


@triton.jit
def matmul_epilogue(
    out: tl.tensor, sums: tl.tensor, bias: tl.tensor, count: tl.tensor, cap: float,
    N: tl.constexpr, SPLIT_K: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr,
    TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Adds sums[rows, SPLIT_K, weight rows] first to last, and applies the bias, activation and gate to give out.

    The sums come from `matmul` or from the vendor's matmul. The grid is (row tiles, N tiles).
    """
    await_previous_kernel(PDL)
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    outputs = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    mask = (rows < tl.load(count)) & (outputs < N)
    total, up = tl.zeros((ROWS, TILE), tl.float32), tl.zeros((ROWS, TILE), tl.float32)
    for k_range in tl.static_range(SPLIT_K):
        at = sums + (rows * SPLIT_K + k_range) * (N * (2 if GATED else 1)) + outputs
        total += tl.load(at, mask=mask, other=0)
        if GATED:
            up += tl.load(at + N, mask=mask, other=0)
    total = _epilogue(total, up, bias, tl.minimum(outputs, N - 1), cap, N, GATED, ACTIVATION)
    tl.store(out + rows * N + outputs, total.to(out.dtype.element_ty), mask=mask)
