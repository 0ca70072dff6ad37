"""The batch-invariant matrix product, for plain, quantized, gated and expert weights."""

import triton
import triton.language as tl

from ..ops import SWIGLU_SLOPE

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
_SLOPE = tl.constexpr(SWIGLU_SLOPE)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # the interpreter can't multiply bfloat16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def soft_cap(x: tl.tensor, cap: float) -> tl.tensor:
    return cap - 2 * cap / (tl.exp(tl.minimum(x * (2 / cap), 80.0, propagate_nan=tl.PropagateNan.ALL)) + 1)


@triton.jit
def activate(y: tl.tensor, cap: float, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        y = y / (1 + tl.exp(tl.minimum(-y, 80.0)))
    elif ACTIVATION == "gelu_tanh":
        y = y / (1 + tl.exp(tl.minimum(-y * (1.59576912 + 0.0713548163 * y * y), 80.0)))
    elif ACTIVATION == "sigmoid":
        y = 1 / (1 + tl.exp(tl.minimum(-y, 80.0, propagate_nan=tl.PropagateNan.ALL)))
    elif ACTIVATION == "soft_cap":
        y = soft_cap(y, cap)
    elif ACTIVATION == "relu2":
        y = tl.where(y < 0, 0, y * y)
    elif ACTIVATION == "clamped_swiglu":
        y = tl.where(y > cap, cap, y)
        y = y / (1 + tl.exp(tl.minimum(-_SLOPE * y, 80.0)))
    return y


@triton.jit
def gated_value(value: tl.tensor, cap: float, ACTIVATION: tl.constexpr) -> tl.tensor:
    """What an activated gate is multiplied by."""
    if ACTIVATION == "clamped_swiglu":
        value = tl.where(value > cap, cap, tl.where(value < -cap, -cap, value)) + 1
    return value


@triton.jit
def weight_tile(
    values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, rows: tl.tensor, first: int,
    DEPTH: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[TILE_N, TILE_K] weights of a `Stack`, dequantized, and zero past its depth."""
    PER_BYTE: tl.constexpr = 2 if BITS == 4 else 1
    columns = first // PER_BYTE + tl.arange(0, TILE_K // PER_BYTE)
    at = values + rows[:, None] * (DEPTH // PER_BYTE) + columns[None, :]
    tile = tl.load(at) if DEPTH % TILE_K == 0 else tl.load(at, mask=columns[None, :] < DEPTH // PER_BYTE, other=0)
    if BITS == 4:
        tile = tl.interleave(tile & 15, tile >> 4)
    if BITS > 0:
        GROUPS: tl.constexpr = (TILE_K + GROUP - 1) // GROUP
        groups = first // GROUP + tl.arange(0, GROUPS)
        places, inside = rows[:, None] * (DEPTH // GROUP) + groups[None, :], groups[None, :] < DEPTH // GROUP
        scale = tl.load(scales + places, mask=inside, other=0).to(tl.float32)
        zero = tl.load(zeros + places, mask=inside, other=0).to(tl.float32)
        grouped = tl.reshape(tile, (TILE_N, GROUPS, TILE_K // GROUPS)).to(tl.float32)
        tile = tl.reshape((grouped - zero[:, :, None]) * scale[:, :, None], (TILE_N, TILE_K))
    return tile


@triton.jit
def matmul(
    out: tl.tensor, x: tl.tensor, values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, order: tl.tensor,
    bias: tl.tensor, counts: tl.tensor, members: tl.tensor, cap: float,
    OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, MEMBERS: tl.constexpr, SHARING: tl.constexpr, HEADS: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    """out[rows, OUTPUTS] = activation(x[rows, COLUMNS] . weights + bias), over a grid of (rows, outputs, experts).

    One accumulator walks the whole depth in order, so tile sizes don't change the sum. Weights are the left
    operand, so that a tile of few rows still uses the same tensor-core instruction as a tile of many. Expert e
    writes the `counts[e]` rows that `members[e]` lists, and each SHARING of those read one row of x. Without
    `members`, the last axis is the HEADS that a row has side by side.
    """
    expert = tl.program_id(2).to(tl.int64)
    count = tl.load(counts if members is None else counts + expert)
    if tl.program_id(0) * TILE_M < count:
        rows = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)
        live = rows < count
        if members is not None:
            rows = tl.load(members + expert * MEMBERS + rows, mask=live, other=0)
        elif HEADS > 1:
            rows = rows * HEADS + expert
        rows = rows.to(tl.int64)
        outputs = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
        stored = expert * (OUTPUTS * (2 if GATED else 1)) + tl.minimum(outputs, OUTPUTS - 1)
        total = tl.zeros((TILE_N, TILE_M), tl.float32)
        value = tl.zeros((TILE_N, TILE_M), tl.float32)
        for first in range(0, DEPTH, TILE_K):
            columns = first + tl.arange(0, TILE_K)
            wanted = columns < COLUMNS
            if order is not None:
                columns = tl.load(order + expert * DEPTH + columns, mask=columns < DEPTH, other=-1)
                wanted = columns >= 0
            at = x + (rows // SHARING)[None, :] * COLUMNS + columns[:, None]
            inputs = tl.load(at, mask=live[None, :] & wanted[:, None], other=0)
            tile = weight_tile(values, scales, zeros, stored, first, DEPTH, BITS, GROUP, TILE_N, TILE_K)
            total = dot(tile.to(inputs.dtype), inputs, total)
            if GATED:
                tile = weight_tile(values, scales, zeros, stored + OUTPUTS, first, DEPTH, BITS, GROUP, TILE_N, TILE_K)
                value = dot(tile.to(inputs.dtype), inputs, value)
        if bias is not None:
            total += tl.load(bias + stored)[:, None]
            if GATED:
                value += tl.load(bias + stored + OUTPUTS)[:, None]
        total = activate(total, cap, ACTIVATION)
        if GATED:
            total *= gated_value(value, cap, ACTIVATION)
        inside = live[None, :] & (outputs < OUTPUTS)[:, None]
        tl.store(out + rows[None, :] * OUTPUTS + outputs[:, None], total.to(out.dtype.element_ty), mask=inside)


@triton.jit
def finish_product(
    out: tl.tensor, product: tl.tensor, bias: tl.tensor, counts: tl.tensor,
    OUTPUTS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The bias, activation and gate, for a product that the vendor's library made."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    outputs = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inside = (rows < tl.load(counts)) & (outputs < OUTPUTS)
    result = tl.zeros((ROWS, TILE), tl.float32)
    for half in tl.static_range(2 if GATED else 1):
        y = tl.load(product + rows * (OUTPUTS * (2 if GATED else 1)) + half * OUTPUTS + outputs, mask=inside, other=0)
        y = y.to(tl.float32)
        if bias is not None:
            y += tl.load(bias + half * OUTPUTS + outputs, mask=outputs < OUTPUTS, other=0)
        result = activate(y, 1.0, ACTIVATION) if half == 0 else result * y
    tl.store(out + rows * OUTPUTS + outputs, result.to(out.dtype.element_ty), mask=inside)
