"""The memory-bound kernels: embedding, norms, RoPE, pooling, copies and KV cache writes.

A kernel with ROWS gives each program that many rows along the grid's first axis, and skips those past `count`.
"""

import triton
import triton.language as tl

from ..step import SpanHeader
from .common import BLOCK, activate, at_offset, await_previous_kernel, program_rows, token_ids
from .dequantize import QUARTER, SLAB, Quantized, read_quarter, read_slab
from .fields import offsets_of

_SPAN = offsets_of(SpanHeader)


@triton.jit
def embed(
    out: tl.tensor, values: tl.tensor, two_bits: tl.tensor, one_bit: tl.tensor, scales: tl.tensor, shifts: tl.tensor,
    factors: tl.tensor, offset_factors: tl.tensor, levels: tl.tensor, ids: tl.tensor, last_sampled: tl.tensor,
    token_spans: tl.tensor, spans: tl.tensor, count: tl.tensor, scale: float,
    WIDTH: tl.constexpr, ENTRIES: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    CODEBOOK: tl.constexpr, SCALES: tl.constexpr, ZERO: tl.constexpr, ADD: tl.constexpr, LOOKUPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Looks up out[tokens * LOOKUPS, WIDTH] in an [ENTRIES, K] table. The grid is (row tiles, slabs of columns).

    With `spans`, the table is of token types and the ids are positions: those in a pair's second text get entry 1.
    """
    rows = program_rows(count, ROWS)[0]
    valid = rows < tl.load(count) * LOOKUPS
    wanted = tl.load(ids + rows, mask=valid, other=0)
    if spans is not None:
        header = spans + _SPAN.WORDS * tl.load(token_spans + rows, mask=valid, other=0)
        wanted = tl.where(wanted < tl.load(header + _SPAN.second_part), 0, min(1, ENTRIES - 1))
    wanted, slab = token_ids(wanted, last_sampled).to(tl.int64), tl.program_id(1).to(tl.int64)
    if BITS > 0:
        table = Quantized(
            codes=values, two_bits=two_bits, one_bit=one_bit, scales=scales, shifts=shifts, factors=factors,
            offset_factors=offset_factors, levels=levels, offset=0,
        )  # fmt: skip
        packed = read_slab(table, wanted, slab, ENTRIES, BITS)
    for j in tl.static_range(4):
        columns = slab * SLAB + j * QUARTER + tl.arange(0, QUARTER)[None, :]
        at, mask = out + rows[:, None] * WIDTH + columns, valid[:, None] & (columns < WIDTH)
        if BITS > 0:
            tile = read_quarter(
                table, wanted, slab, packed, J=j, DTYPE=tl.float32, ROWS=ENTRIES, BITS=BITS, GROUP=GROUP,
                CODEBOOK=CODEBOOK, SCALES=SCALES, ZERO=ZERO, ASSEMBLY=False,
            )  # fmt: skip
        else:
            tile = tl.load(values + wanted[:, None] * K + columns, mask=mask, other=0)
        tile = tile.to(tl.float32) * scale
        if ADD:
            tile += tl.load(at, mask=mask, other=0)
            tl.debug_barrier()
        tl.store(at, tile.to(out.dtype.element_ty), mask=mask)


@triton.jit
def norm(
    out: tl.tensor, x: tl.tensor, delta: tl.tensor, weight: tl.tensor, bias: tl.tensor, rescale: tl.tensor,
    sources: tl.tensor, count: tl.tensor, eps: float, delta_scale: float,
    WIDTH: tl.constexpr, CENTERED: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Adds the residual `delta` to x[tokens, WIDTH] in place, and writes its RMSNorm or LayerNorm to out.

    A row is one tile, so its sums have a fixed order. With `sources`, out gathers those rows and x is not written.
    """
    await_previous_kernel(PDL)
    rows, valid = program_rows(count, ROWS)
    columns = tl.arange(0, TILE)[None, :]
    mask, read = valid[:, None] & (columns < WIDTH), rows
    if sources is not None:
        read = tl.load(sources + rows, mask=valid, other=0).to(tl.int64)
    indices = read[:, None] * WIDTH + columns
    tile = tl.load(x + indices, mask=mask, other=0).to(tl.float32)
    if delta is not None:
        tile += tl.load(delta + indices, mask=mask, other=0) * delta_scale
        if rescale is not None:
            tile *= tl.load(rescale)
        if sources is None:
            tl.debug_barrier()  # several threads may hold one element, and all must have read it
            tl.store(x + indices, tile, mask=mask)
    if CENTERED:
        tile = tl.where(mask, tile - tl.sum(tile, 1)[:, None] / WIDTH, 0)
    if weight is not None:
        tile = tile * tl.rsqrt(tl.sum(tile * tile, 1) / WIDTH + eps)[:, None]
        tile *= tl.load(weight + columns, mask=columns < WIDTH, other=0)
    if bias is not None:
        tile += tl.load(bias + columns, mask=columns < WIDTH, other=0)
    tl.store(out + rows[:, None] * WIDTH + columns, tile.to(out.dtype.element_ty), mask=mask)


@triton.jit
def pool(
    out: tl.tensor, x: tl.tensor, sources: tl.tensor, token_spans: tl.tensor, spans: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, MODE: tl.constexpr, TOKENS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Pools each span of x[tokens, WIDTH] into a row of out. The grid is (logit rows, column tiles).

    For a mean, each of TOKENS lanes sums every TOKENS-th row in order, and then the lanes are summed.
    """
    row = tl.program_id(0)
    if row < tl.load(count):
        header = spans + _SPAN.WORDS * tl.load(token_spans + tl.load(sources + row))
        first, length = tl.load(header + _SPAN.first_row).to(tl.int64), tl.load(header + _SPAN.rows)
        columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
        if MODE == "first" or MODE == "last":
            at = x + (first if MODE == "first" else first + length - 1) * WIDTH + columns
            result = tl.load(at, mask=columns < WIDTH).to(tl.float32)
        else:
            IDENTITY: tl.constexpr = 0.0 if MODE == "mean" else float("-inf")
            lanes = tl.full((TOKENS, TILE), IDENTITY, tl.float32)
            for start in range(0, length, TOKENS):
                tokens = start + tl.arange(0, TOKENS)[:, None]
                mask = (tokens < length) & (columns < WIDTH)[None, :]
                tile = tl.load(x + (first + tokens) * WIDTH + columns[None, :], mask=mask, other=IDENTITY)
                lanes = lanes + tile if MODE == "mean" else tl.maximum(lanes, tile.to(tl.float32))
            result = tl.sum(lanes, 0) / length if MODE == "mean" else tl.max(lanes, 0)
        tl.store(out + row * WIDTH + columns, result.to(out.dtype.element_ty), mask=columns < WIDTH)


@triton.jit(do_not_specialize=["source"])
def copy(
    out: tl.tensor, x: tl.tensor, count: tl.tensor, source: int,
    OUT_WIDTH: tl.constexpr, X_WIDTH: tl.constexpr, SIZE: tl.constexpr, START: tl.constexpr, RUNS: tl.constexpr,
    STEP: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Copies RUNS runs of SIZE columns as `ops.Copy` describes. The grid is (token tiles, column tiles)."""
    rows, valid = program_rows(count, ROWS)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    mask = valid[:, None] & (columns < RUNS * SIZE)
    tile = tl.load(x + rows[:, None] * X_WIDTH + source + columns, mask=mask)
    indices = rows[:, None] * OUT_WIDTH + START + columns // SIZE * STEP + columns % SIZE
    tl.store(out + indices, tile.to(out.dtype.element_ty), mask=mask)


@triton.jit
def rope_table(
    out: tl.tensor, frequencies: tl.tensor, axes: tl.tensor, positions: tl.tensor, count: tl.tensor, scale: float,
    PAIRS: tl.constexpr, AXIS_STRIDE: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the scaled cosines and sines for each token's position: out[tokens, cos or sin, PAIRS].

    With `axes`, positions is [axis, AXIS_STRIDE].
    """
    rows, valid = program_rows(count, ROWS)
    pairs = tl.arange(0, TILE)[None, :]
    entries = positions + rows[:, None]
    if axes is not None:
        entries = entries + tl.load(axes + pairs, mask=pairs < PAIRS, other=0).to(tl.int32) * AXIS_STRIDE
    position = tl.load(entries, mask=valid[:, None], other=0).to(tl.float32)
    angle = position * tl.load(frequencies + pairs, mask=pairs < PAIRS, other=0)
    at, mask = out + rows[:, None] * (2 * PAIRS) + pairs, valid[:, None] & (pairs < PAIRS)
    tl.store(at, tl.cos(angle) * scale, mask=mask)
    tl.store(at + PAIRS, tl.sin(angle) * scale, mask=mask)


@triton.jit
def rotate(
    x: tl.tensor, angles: tl.tensor, count: tl.tensor, sign: float,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, FIRST: tl.constexpr, PAIRS: tl.constexpr, ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Rotates neighbouring elements of x[tokens, WIDTH] in place. The grid is (token tiles, heads of SIZE)."""
    rows, valid = program_rows(count, ROWS)
    pairs = tl.arange(0, TILE)[None, :]
    at, mask = x + rows[:, None] * WIDTH + tl.program_id(1) * SIZE + FIRST + 2 * pairs, valid[:, None] & (pairs < PAIRS)
    even, odd = tl.load(at, mask=mask).to(tl.float32), tl.load(at + 1, mask=mask).to(tl.float32)
    cosines = angles + rows[:, None] * (2 * PAIRS) + pairs
    cos, sin = tl.load(cosines, mask=mask), tl.load(cosines + PAIRS, mask=mask) * sign
    tl.debug_barrier()
    tl.store(at, (even * cos - odd * sin).to(x.dtype.element_ty), mask=mask)
    tl.store(at + 1, (odd * cos + even * sin).to(x.dtype.element_ty), mask=mask)


@triton.jit
def gate(
    out: tl.tensor, x: tl.tensor, gates: tl.tensor, weight: tl.tensor, count: tl.tensor, eps: float,
    WIDTH: tl.constexpr, GATE_WIDTH: tl.constexpr, NORM_SIZE: tl.constexpr, SIZE: tl.constexpr,
    ACTIVATION: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """out[tokens, WIDTH] = x * activation(gates). The grid is (token tiles, groups of SIZE columns).

    With a `weight`, each group of x first goes through an RMSNorm, summed as one tile.
    """
    rows, valid = program_rows(count, ROWS)
    elements = tl.arange(0, TILE)[None, :]
    columns = tl.program_id(1) * SIZE + elements
    indices, mask = rows[:, None] * WIDTH + columns, valid[:, None] & (elements < SIZE) & (columns < WIDTH)
    tile = tl.load(x + indices, mask=mask, other=0).to(tl.float32)
    if weight is not None:
        tile *= tl.rsqrt(tl.sum(tile * tile, 1) / SIZE + eps)[:, None]
        tile *= tl.load(weight + columns % NORM_SIZE, mask=elements < SIZE, other=0)
    if gates is not None:
        gate_values = tl.load(gates + rows[:, None] * GATE_WIDTH + columns // (WIDTH // GATE_WIDTH), mask=mask, other=0)
        tile *= activate(gate_values.to(tl.float32), 0.0, ACTIVATION)
    if ADD:
        tile += tl.load(out + indices, mask=mask, other=0)
        tl.debug_barrier()
    tl.store(out + indices, tile.to(out.dtype.element_ty), mask=mask)


@triton.jit
def _store_entries(
    entries: tl.tensor, scales: tl.tensor, tile: tl.tensor, blocks: tl.tensor, slots: tl.tensor, valid: tl.tensor,
    SIZE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    if scales is not None:
        # The sum keeps a NaN that the maximum would drop.
        scale = tl.max(tl.abs(tile), 1) * (1 / 127) + tl.sum(tile * 0, 1)
        tl.store(at_offset(scales, blocks) + slots, scale, mask=valid)
        # IEEE division leaves the compiler no choice of approximation.
        tile = tl.floor(tl.div_rn(tile, tl.broadcast_to(tl.maximum(scale, 1e-30)[:, None], tile.shape)) + 0.5)
    elements = tl.arange(0, TILE)[None, :]
    at = (at_offset(entries, blocks) + slots * SIZE)[:, None] + elements
    tl.store(at, tile.to(entries.dtype.element_ty), mask=valid[:, None] & (elements < SIZE))


@triton.jit
def write_cache(
    qkv: tl.tensor, key_cache: tl.tensor, value_cache: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor,
    rope: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, positions: tl.tensor, token_spans: tl.tensor,
    table_starts: tl.tensor, tables: tl.tensor, count: tl.tensor, eps: float, growth: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, LATENT: tl.constexpr,
    QKV_WIDTH: tl.constexpr, PAIRS: tl.constexpr, NORMALIZES_VALUES: tl.constexpr, PERIOD: tl.constexpr,
    STRIDE: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Applies the QK norm and RoPE, to queries in place and to keys on their way into the KV cache.

    The grid is (token tiles, query heads and then key heads), and a key's program also writes its value. A cache block
    is [KV_HEADS, SLOTS, size]. A head is one tile, so its sums have a fixed order.
    """
    await_previous_kernel(PDL)
    rows, valid = program_rows(count, ROWS)
    head, elements = tl.program_id(1), tl.arange(0, TILE)[None, :]
    row = qkv + rows[:, None] * QKV_WIDTH
    start, mask = row + head * KEY_SIZE, valid[:, None] & (elements < KEY_SIZE)
    tile = tl.load(start + elements, mask=mask, other=0).to(tl.float32)
    low, rotated = elements < PAIRS, mask & (elements < 2 * PAIRS)
    partners = tl.where(low, elements + PAIRS, elements - PAIRS)
    partner = tl.load(start + partners, mask=rotated, other=0).to(tl.float32)
    if query_norm is not None:
        weight = query_norm if head < HEADS else key_norm
        inverse = tl.rsqrt(tl.sum(tile * tile, 1) / KEY_SIZE + eps)[:, None]
        tile = tile * inverse * tl.load(weight + elements, mask=elements < KEY_SIZE, other=0)
        partner = partner * inverse * tl.load(weight + partners, mask=elements < 2 * PAIRS, other=0)
    if rope is not None:
        at = rope + rows[:, None] * (2 * PAIRS) + tl.where(low, elements, partners)
        sin = tl.load(at + PAIRS, mask=rotated, other=0)
        tile = tile * tl.load(at, mask=rotated, other=1) + partner * tl.where(low, -sin, sin)
    tl.debug_barrier()
    position = tl.load(positions + rows, mask=valid, other=0)
    if head < HEADS:
        if PERIOD > 0:
            tile *= (1 + growth * tl.log(1 + (position // PERIOD).to(tl.float32)))[:, None]
        tl.store(start + elements, tile.to(qkv.dtype.element_ty), mask=mask)
    else:
        if STRIDE > 1:
            valid &= (position + 1) % STRIDE == 0
        table = tables + tl.load(table_starts + tl.load(token_spans + rows, mask=valid, other=0), mask=valid, other=0)
        blocks = tl.load(table + position // BLOCK, mask=valid, other=0)
        slots = (head - HEADS) * SLOTS + position % BLOCK // STRIDE
        _store_entries(key_cache, key_scales, tile, blocks, slots, valid, KEY_SIZE, TILE)
        if not LATENT:
            source = row + (HEADS + KV_HEADS) * KEY_SIZE + (head - HEADS) * VALUE_SIZE + elements
            value = tl.load(source, mask=valid[:, None] & (elements < VALUE_SIZE), other=0).to(tl.float32)
            if NORMALIZES_VALUES:
                value *= tl.rsqrt(tl.sum(value * value, 1) / VALUE_SIZE + eps)[:, None]
            _store_entries(value_cache, value_scales, value, blocks, slots, valid, VALUE_SIZE, TILE)


@triton.jit
def find_blocks(
    tables: tl.tensor, ids: tl.tensor, block_offsets: tl.tensor, count: tl.tensor, TILE: tl.constexpr
) -> None:
    """Turns the ids in a step's block tables into offsets, so that the KV cache's slabs may lie anywhere in memory."""
    end = tl.load(count)
    for first in range(tl.program_id(0) * TILE, end, tl.num_programs(0) * TILE):
        entries = first + tl.arange(0, TILE)
        blocks = tl.load(ids + entries, mask=entries < end, other=0)
        tl.store(tables + entries, tl.load(block_offsets + blocks), mask=entries < end)


@triton.jit
def copy_blocks(
    cache: tl.tensor, pairs: tl.tensor, block_offsets: tl.tensor, WORDS: tl.constexpr, TILE: tl.constexpr
) -> None:
    """`pairs` is [copies, source or destination block]. The grid is (copies, tiles of a block's WORDS)."""
    source = at_offset(cache, tl.load(block_offsets + tl.load(pairs + 2 * tl.program_id(0))))
    destination = at_offset(cache, tl.load(block_offsets + tl.load(pairs + 2 * tl.program_id(0) + 1)))
    words = tl.program_id(1) * TILE + tl.arange(0, TILE)
    tl.store(destination + words, tl.load(source + words, mask=words < WORDS), mask=words < WORDS)
