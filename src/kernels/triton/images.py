"""The kernels that move an image's rows in and out of tables, and prepare its patches.

Each has a grid of (tiles of ROWS tokens, tiles of TILE columns), and skips the tokens past `count`.
"""

import triton
import triton.language as tl

from .common import program_rows


@triton.jit
def _tile(
    count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's rows and columns, which of the rows the step has, and the mask of the tile."""
    rows, valid = program_rows(count, ROWS)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    return rows[:, None], columns, valid[:, None], valid[:, None] & (columns < WIDTH)


@triton.jit
def embed_bag(
    out: tl.tensor, x: tl.tensor, table: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, X_WIDTH: tl.constexpr,
    COLUMN: tl.constexpr, TERMS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Adds TERMS weighted rows of table[entries, WIDTH] to out[tokens, WIDTH], first to last."""
    rows, columns, valid, mask = _tile(count, WIDTH, ROWS, TILE)
    bag = x + rows * X_WIDTH + COLUMN
    tile = tl.load(out + rows * WIDTH + columns, mask=mask, other=0)
    for term in tl.static_range(TERMS):
        entry = tl.load(bag + term, mask=valid, other=0).to(tl.int64)
        weight = tl.load(bag + TERMS + term, mask=valid, other=0)
        tile += tl.load(table + entry * WIDTH + columns, mask=mask, other=0) * weight
    tl.debug_barrier()  # several threads may hold one element, and all must have read it
    tl.store(out + rows * WIDTH + columns, tile, mask=mask)


@triton.jit
def read_rows(
    out: tl.tensor, table: tl.tensor, table_rows: tl.tensor, count: tl.tensor, column: int, scale: float,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, TERMS: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Sums TERMS runs of the table into out[tokens, WIDTH], first to last, as `ops.ReadRows` describes."""
    rows, columns, valid, mask = _tile(count, WIDTH, ROWS, TILE)
    at = tl.load(table_rows + rows, mask=valid, other=-1).to(tl.int64)
    mask &= at >= 0
    runs = table + at * STRIDE + column + columns
    tile = tl.load(runs, mask=mask, other=0).to(tl.float32)
    for term in tl.static_range(1, TERMS):
        tile += tl.load(runs + term * WIDTH, mask=mask, other=0)
    tile *= scale
    if ADD:
        tile += tl.load(out + rows * WIDTH + columns, mask=mask, other=0)
        tl.debug_barrier()
    tl.store(out + rows * WIDTH + columns, tile.to(out.dtype.element_ty), mask=mask)


@triton.jit
def write_rows(
    table: tl.tensor, x: tl.tensor, table_rows: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, X_WIDTH: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Copies the first WIDTH columns of x[tokens, X_WIDTH] to each token's row of the table."""
    rows, columns, valid, mask = _tile(count, WIDTH, ROWS, TILE)
    at = tl.load(table_rows + rows, mask=valid, other=-1).to(tl.int64)
    tile = tl.load(x + rows * X_WIDTH + columns, mask=mask)
    tl.store(table + at * WIDTH + columns, tile.to(table.dtype.element_ty), mask=mask & (at >= 0))


@triton.jit
def affine(
    out: tl.tensor, x: tl.tensor, shift: tl.tensor, scale: tl.tensor, low: tl.tensor, high: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, X_WIDTH: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """out[tokens, WIDTH] = clamp((x + shift) * scale, low, high)."""
    rows, columns, _, mask = _tile(count, WIDTH, ROWS, TILE)
    tile = tl.load(x + rows * X_WIDTH + columns, mask=mask, other=0).to(tl.float32)
    if shift is not None:
        tile += tl.load(shift + columns, mask=columns < WIDTH, other=0)
    if scale is not None:
        tile *= tl.load(scale + columns, mask=columns < WIDTH, other=0)
    if low is not None:
        tile = tl.where(tile < tl.load(low), tl.load(low), tile)
    if high is not None:
        tile = tl.where(tile > tl.load(high), tl.load(high), tile)
    tl.store(out + rows * WIDTH + columns, tile.to(out.dtype.element_ty), mask=mask)
