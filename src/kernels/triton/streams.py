"""Kernels for models with several residual streams. Each takes ROWS tokens along the grid's first axis."""

import triton
import triton.language as tl

from ..ops import SIMILARITY_FLOOR
from .common import activate, program_rows

_FLOOR = tl.constexpr(SIMILARITY_FLOOR)


@triton.jit
def mix(
    out: tl.tensor, x: tl.tensor, weights: tl.tensor, count: tl.tensor, scale: float,
    SIZE: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, WEIGHTS_WIDTH: tl.constexpr, COLUMN: tl.constexpr,
    ADD: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Sums x[tokens, INPUTS, SIZE] into out[tokens, OUTPUTS, SIZE], first to last. The second axis tiles a row."""
    rows, valid = program_rows(count, ROWS)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    at, mask = out + rows[:, None] * (OUTPUTS * SIZE) + columns, valid[:, None] & (columns < OUTPUTS * SIZE)
    total = tl.zeros((ROWS, TILE), tl.float32)
    if ADD:
        total += tl.load(at, mask=mask, other=0)
        tl.debug_barrier()
    for stream in tl.static_range(INPUTS):
        tile = tl.load(x + (rows[:, None] * INPUTS + stream) * SIZE + columns % SIZE, mask=mask, other=0).to(tl.float32)
        if weights is not None:
            own = weights + rows[:, None] * WEIGHTS_WIDTH + COLUMN + stream * OUTPUTS + columns // SIZE
            tile *= tl.load(own, mask=mask, other=0)
        total += tile * scale
    tl.store(at, total.to(out.dtype.element_ty), mask=mask)


@triton.jit
def stream_weights(
    x: tl.tensor, scales: tl.tensor, biases: tl.tensor, count: tl.tensor, eps: float,
    WIDTH: tl.constexpr, STREAMS: tl.constexpr, ITERATIONS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Does `ops.StreamWeights` to x[tokens, WIDTH]. A token's matrix is one tile, so its sums have a fixed order."""
    rows, valid = program_rows(count, ROWS)
    columns = tl.arange(0, 2 * TILE)[None, :]
    present = columns < min(WIDTH, 2 * STREAMS)
    at, mask = x + rows[:, None] * WIDTH + columns, valid[:, None] & present
    y = tl.load(at, mask=mask, other=0) * tl.load(scales + columns // STREAMS, mask=present, other=0)
    opened = activate(y + tl.load(biases + columns, mask=present, other=0), 0.0, "sigmoid")
    tl.debug_barrier()
    tl.store(at, tl.where(columns < STREAMS, opened + eps, 2 * opened), mask=mask)
    if WIDTH > STREAMS:
        lines, elements = tl.arange(0, TILE)[None, :, None], tl.arange(0, TILE)[None, None, :]
        cells, inside = (2 + lines) * STREAMS + elements, (lines < STREAMS) & (elements < STREAMS)
        cells_at, cells_mask = x + rows[:, None, None] * WIDTH + cells, valid[:, None, None] & inside
        matrix = tl.load(cells_at, mask=cells_mask, other=0) * tl.load(scales + 2)
        matrix = tl.where(inside, matrix + tl.load(biases + cells, mask=inside, other=0), -1e30)
        matrix = tl.exp(matrix - tl.max(matrix, 2)[:, :, None])
        matrix = tl.where(inside, matrix / tl.sum(matrix, 2)[:, :, None] + eps, 0)
        matrix = tl.where(inside, matrix / (tl.sum(matrix, 1)[:, None, :] + eps), 0)
        for _ in range(ITERATIONS - 1):
            matrix = tl.where(inside, matrix / (tl.sum(matrix, 2)[:, :, None] + eps), 0)
            matrix = tl.where(inside, matrix / (tl.sum(matrix, 1)[:, None, :] + eps), 0)
        tl.debug_barrier()
        tl.store(cells_at, matrix, mask=cells_mask)


@triton.jit
def similarity(
    out: tl.tensor, x: tl.tensor, y: tl.tensor, count: tl.tensor,
    RUNS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes out[tokens, RUNS], as `ops.Similarity` describes. The second axis is the runs, each summed as one tile."""
    rows, valid = program_rows(count, ROWS)
    runs, elements = rows * RUNS + tl.program_id(1), tl.arange(0, TILE)[None, :]
    indices, mask = runs[:, None] * SIZE + elements, valid[:, None] & (elements < SIZE)
    products = tl.load(x + indices, mask=mask, other=0).to(tl.float32) * tl.load(y + indices, mask=mask, other=0)
    dots = tl.sum(products, 1) * SIZE**-0.5
    roots = tl.sqrt(tl.where(tl.abs(dots) < _FLOOR, _FLOOR, tl.abs(dots)))
    tl.store(
        out + runs, activate(tl.where(dots == 0, 0, tl.where(dots < 0, -roots, roots)), 0.0, "sigmoid"), mask=valid
    )
