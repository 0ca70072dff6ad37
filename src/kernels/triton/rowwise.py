"""Kernels that treat each token by itself. A program takes ROWS of them, and skips those past the step's count."""

import triton
import triton.language as tl

from ..storage import BLOCK_TOKENS
from .matmul import activate, weight_tile

BLOCK = tl.constexpr(BLOCK_TOKENS)


@triton.jit
def own_rows(counts: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    return rows.to(tl.int64), rows < tl.load(counts)


@triton.jit
def embed(
    out: tl.tensor, values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, ids: tl.tensor, last_sampled: tl.tensor,
    counts: tl.tensor, scale: float,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    rows, live = own_rows(counts, ROWS)
    wanted = tl.load(ids + rows, mask=live, other=0)
    wanted = tl.maximum(tl.where(wanted < 0, tl.load(last_sampled - 1 - wanted, mask=wanted < 0, other=0), wanted), 0)
    first = tl.program_id(1) * TILE
    tile = weight_tile(values, scales, zeros, wanted.to(tl.int64), first, DEPTH, BITS, GROUP, ROWS, TILE)
    tile = tile.to(tl.float32) * scale
    columns = first + tl.arange(0, TILE)[None, :]
    at, inside = out + rows[:, None] * WIDTH + columns, live[:, None] & (columns < WIDTH)
    if ADD:
        tile += tl.load(at, mask=inside, other=0)
        tl.debug_barrier()
    tl.store(at, tile, mask=inside)


@triton.jit
def norm(
    out: tl.tensor, x: tl.tensor, delta: tl.tensor, weight: tl.tensor, bias: tl.tensor, rescale: tl.tensor,
    sources: tl.tensor, counts: tl.tensor, eps: float, delta_scale: float,
    WIDTH: tl.constexpr, CENTERED: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A whole row is one tile, and so one fixed tree of sums. With `sources`, out takes only those rows."""
    rows, live = own_rows(counts, ROWS)
    columns = tl.arange(0, TILE)[None, :]
    inside, read = live[:, None] & (columns < WIDTH), rows
    if sources is not None:
        read = tl.load(sources + rows, mask=live, other=0).to(tl.int64)
    places = read[:, None] * WIDTH + columns
    tile = tl.load(x + places, mask=inside, other=0).to(tl.float32)
    if delta is not None:
        tile += tl.load(delta + places, mask=inside, other=0) * delta_scale
        if rescale is not None:
            tile *= tl.load(rescale)
        if sources is None:
            tl.debug_barrier()  # several threads may hold one element, and all must have read it
            tl.store(x + places, tile, mask=inside)
    if CENTERED:
        tile = tl.where(inside, tile - tl.sum(tile, 1)[:, None] / WIDTH, 0)
    if weight is not None:
        tile = tile * tl.rsqrt(tl.sum(tile * tile, 1) / WIDTH + eps)[:, None]
        tile *= tl.load(weight + columns, mask=columns < WIDTH, other=0)
    if bias is not None:
        tile += tl.load(bias + columns, mask=columns < WIDTH, other=0)
    tl.store(out + rows[:, None] * WIDTH + columns, tile.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["source"])
def copy(
    out: tl.tensor, x: tl.tensor, counts: tl.tensor, source: int,
    OUT_WIDTH: tl.constexpr, X_WIDTH: tl.constexpr, SIZE: tl.constexpr, START: tl.constexpr, RUNS: tl.constexpr,
    STEP: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    rows, live = own_rows(counts, ROWS)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inside = live[:, None] & (columns < RUNS * SIZE)
    tile = tl.load(x + rows[:, None] * X_WIDTH + source + columns, mask=inside)
    places = rows[:, None] * OUT_WIDTH + START + columns // SIZE * STEP + columns % SIZE
    tl.store(out + places, tile.to(out.dtype.element_ty), mask=inside)


@triton.jit
def angles(
    out: tl.tensor, frequencies: tl.tensor, positions: tl.tensor, counts: tl.tensor, scale: float,
    PAIRS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    rows, live = own_rows(counts, ROWS)
    pairs = tl.arange(0, TILE)[None, :]
    position = tl.load(positions + rows, mask=live, other=0).to(tl.float32)
    angle = position[:, None] * tl.load(frequencies + pairs, mask=pairs < PAIRS, other=0)
    at, inside = out + rows[:, None] * (2 * PAIRS) + pairs, live[:, None] & (pairs < PAIRS)
    tl.store(at, tl.cos(angle) * scale, mask=inside)
    tl.store(at + PAIRS, tl.sin(angle) * scale, mask=inside)


@triton.jit
def gate(
    out: tl.tensor, x: tl.tensor, gates: tl.tensor, weight: tl.tensor, counts: tl.tensor, eps: float,
    WIDTH: tl.constexpr, GATE_WIDTH: tl.constexpr, NORM_SIZE: tl.constexpr, SIZE: tl.constexpr,
    ACTIVATION: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (tokens, runs of SIZE columns). With a `weight`, each run is normalized."""
    rows, live = own_rows(counts, ROWS)
    elements = tl.arange(0, TILE)[None, :]
    columns = tl.program_id(1) * SIZE + elements
    places, inside = rows[:, None] * WIDTH + columns, live[:, None] & (elements < SIZE) & (columns < WIDTH)
    tile = tl.load(x + places, mask=inside, other=0).to(tl.float32)
    if weight is not None:
        tile *= tl.rsqrt(tl.sum(tile * tile, 1) / SIZE + eps)[:, None]
        tile *= tl.load(weight + columns % NORM_SIZE, mask=elements < SIZE, other=0)
    if gates is not None:
        opening = tl.load(gates + rows[:, None] * GATE_WIDTH + columns % GATE_WIDTH, mask=inside, other=0)
        tile *= activate(opening.to(tl.float32), 0.0, ACTIVATION)
    if ADD:
        tile += tl.load(out + places, mask=inside, other=0)
        tl.debug_barrier()
    tl.store(out + places, tile.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _store_entries(
    entries: tl.tensor, scales: tl.tensor, tile: tl.tensor, blocks: tl.tensor, slots: tl.tensor, live: tl.tensor,
    SIZE: tl.constexpr, BLOCK_STRIDE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    if scales is not None:
        # The sum keeps a NaN that the maximum would drop.
        scale = tl.max(tl.abs(tile), 1) / 127 + tl.sum(tile * 0, 1)
        tl.store(scales + blocks * (BLOCK_STRIDE // 4) + slots, scale, mask=live)
        tile = tl.floor(tile / tl.maximum(scale, 1e-30)[:, None] + 0.5)
    elements = tl.arange(0, TILE)[None, :]
    at = entries + (blocks * BLOCK_STRIDE + slots * SIZE)[:, None] + elements
    tl.store(at, tile.to(entries.dtype.element_ty), mask=live[:, None] & (elements < SIZE))


@triton.jit
def write_cache(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor,
    angles: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, positions: tl.tensor, token_spans: tl.tensor,
    table_starts: tl.tensor, tables: tl.tensor, counts: tl.tensor, eps: float, growth: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, LATENT: tl.constexpr,
    QKV_WIDTH: tl.constexpr, PAIRS: tl.constexpr, NORMALIZES_VALUES: tl.constexpr, PERIOD: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (tokens, query and key heads). A key's program also writes its value."""
    rows, live = own_rows(counts, ROWS)
    head, elements = tl.program_id(1), tl.arange(0, TILE)[None, :]
    row = qkv + rows[:, None] * QKV_WIDTH
    start, inside = row + head * KEY_SIZE, live[:, None] & (elements < KEY_SIZE)
    tile = tl.load(start + elements, mask=inside, other=0).to(tl.float32)
    low, turned = elements < PAIRS, inside & (elements < 2 * PAIRS)
    partners = tl.where(low, elements + PAIRS, elements - PAIRS)
    partner = tl.load(start + partners, mask=turned, other=0).to(tl.float32)
    if query_norm is not None:
        weight = query_norm if head < HEADS else key_norm
        inverse = tl.rsqrt(tl.sum(tile * tile, 1) / KEY_SIZE + eps)[:, None]
        tile = tile * inverse * tl.load(weight + elements, mask=elements < KEY_SIZE, other=0)
        partner = partner * inverse * tl.load(weight + partners, mask=elements < 2 * PAIRS, other=0)
    if angles is not None:
        at = angles + rows[:, None] * (2 * PAIRS) + tl.where(low, elements, partners)
        sin = tl.load(at + PAIRS, mask=turned, other=0)
        tile = tile * tl.load(at, mask=turned, other=1) + partner * tl.where(low, -sin, sin)
    tl.debug_barrier()
    position = tl.load(positions + rows, mask=live, other=0)
    if head < HEADS:
        if PERIOD > 0:
            tile *= (1 + growth * tl.log(1 + (position // PERIOD).to(tl.float32)))[:, None]
        tl.store(start + elements, tile.to(qkv.dtype.element_ty), mask=inside)
    else:
        table = tables + tl.load(table_starts + tl.load(token_spans + rows, mask=live, other=0), mask=live, other=0)
        blocks = tl.load(table + position // BLOCK, mask=live, other=0).to(tl.int64)
        slots = (head - HEADS) * BLOCK + position % BLOCK
        _store_entries(keys, key_scales, tile, blocks, slots, live, KEY_SIZE, BLOCK_STRIDE, TILE)
        if not LATENT:
            source = row + (HEADS + KV_HEADS) * KEY_SIZE + (head - HEADS) * VALUE_SIZE + elements
            value = tl.load(source, mask=live[:, None] & (elements < VALUE_SIZE), other=0).to(tl.float32)
            if NORMALIZES_VALUES:
                value *= tl.rsqrt(tl.sum(value * value, 1) / VALUE_SIZE + eps)[:, None]
            _store_entries(values, value_scales, value, blocks, slots, live, VALUE_SIZE, BLOCK_STRIDE, TILE)


@triton.jit
def copy_blocks(cache: tl.tensor, pairs: tl.tensor, WORDS: tl.constexpr, TILE: tl.constexpr) -> None:
    source = tl.load(pairs + 2 * tl.program_id(0)).to(tl.int64)
    destination = tl.load(pairs + 2 * tl.program_id(0) + 1).to(tl.int64)
    words = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = words < WORDS
    tl.store(cache + destination * WORDS + words, tl.load(cache + source * WORDS + words, mask=inside), mask=inside)
