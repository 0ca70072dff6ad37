"""Kernels that treat each token by itself. A program takes ROWS of them, and skips those past the step's count."""

import triton
import triton.language as tl

from ..step import SpanHeader
from .codes import QUARTER, SLAB, read_quarter, read_slab
from .common import BLOCK, activate, follow, moved, own_rows
from .fields import offsets_of

_SPAN = offsets_of(SpanHeader)


@triton.jit
def embed(
    out: tl.tensor, values: tl.tensor, high: tl.tensor, scales: tl.tensor, shifts: tl.tensor, factors: tl.tensor,
    offset_factors: tl.tensor, levels: tl.tensor, ids: tl.tensor, last_sampled: tl.tensor,
    token_spans: tl.tensor, spans: tl.tensor, counts: tl.tensor, scale: float,
    WIDTH: tl.constexpr, ENTRIES: tl.constexpr, DEPTH: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    CODEBOOK: tl.constexpr, SCALES: tl.constexpr, ZERO: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (tokens, slabs). With `spans`, the ids are positions, and choose the entry of their part."""
    rows, live = own_rows(counts, ROWS)
    wanted = tl.load(ids + rows, mask=live, other=0)
    if spans is not None:
        header = spans + _SPAN.WORDS * tl.load(token_spans + rows, mask=live, other=0)
        wanted = tl.where(wanted < tl.load(header + _SPAN.second_part), 0, min(1, ENTRIES - 1))
    wanted = tl.maximum(tl.where(wanted < 0, tl.load(last_sampled - 1 - wanted, mask=wanted < 0, other=0), wanted), 0)
    wanted, slab, place = wanted.to(tl.int64), tl.program_id(1).to(tl.int64), 0
    if BITS > 0:
        words, highs = read_slab(values, high, place, wanted, slab, ENTRIES, BITS)
    for j in tl.static_range(4):
        columns = slab * SLAB + j * QUARTER + tl.arange(0, QUARTER)[None, :]
        at, inside = out + rows[:, None] * WIDTH + columns, live[:, None] & (columns < WIDTH)
        if BITS > 0:
            tile = read_quarter(
                values, scales, shifts, factors, offset_factors, levels, place, wanted, slab, words, highs,
                j, tl.float32, ENTRIES, BITS, GROUP, CODEBOOK, SCALES, ZERO, False,
            )  # fmt: skip
        else:
            tile = tl.load(values + wanted[:, None] * DEPTH + columns, mask=inside, other=0)
        tile = tile.to(tl.float32) * scale
        if ADD:
            tile += tl.load(at, mask=inside, other=0)
            tl.debug_barrier()
        tl.store(at, tile.to(out.dtype.element_ty), mask=inside)


@triton.jit
def norm(
    out: tl.tensor, x: tl.tensor, delta: tl.tensor, weight: tl.tensor, bias: tl.tensor, rescale: tl.tensor,
    sources: tl.tensor, counts: tl.tensor, eps: float, delta_scale: float,
    WIDTH: tl.constexpr, CENTERED: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, FOLLOWS: tl.constexpr,
) -> None:  # fmt: skip
    """A whole row is one tile, and so one fixed tree of sums. With `sources`, out takes only those rows."""
    follow(FOLLOWS)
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


@triton.jit
def pool(
    out: tl.tensor, x: tl.tensor, sources: tl.tensor, token_spans: tl.tensor, spans: tl.tensor, counts: tl.tensor,
    WIDTH: tl.constexpr, MODE: tl.constexpr, TOKENS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (logit rows, columns). Each of TOKENS lanes sums its rows in order, and then the lanes are summed."""
    row = tl.program_id(0)
    if row < tl.load(counts):
        header = spans + _SPAN.WORDS * tl.load(token_spans + tl.load(sources + row))
        first, count = tl.load(header + _SPAN.first_row).to(tl.int64), tl.load(header + _SPAN.rows)
        columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
        if MODE == "first" or MODE == "last":
            at = x + (first if MODE == "first" else first + count - 1) * WIDTH + columns
            result = tl.load(at, mask=columns < WIDTH).to(tl.float32)
        else:
            NOTHING: tl.constexpr = 0.0 if MODE == "mean" else float("-inf")
            lanes = tl.full((TOKENS, TILE), NOTHING, tl.float32)
            for start in range(0, count, TOKENS):
                tokens = start + tl.arange(0, TOKENS)[:, None]
                inside = (tokens < count) & (columns < WIDTH)[None, :]
                tile = tl.load(x + (first + tokens) * WIDTH + columns[None, :], mask=inside, other=NOTHING)
                lanes = lanes + tile if MODE == "mean" else tl.maximum(lanes, tile.to(tl.float32))
            result = tl.sum(lanes, 0) / count if MODE == "mean" else tl.max(lanes, 0)
        tl.store(out + row * WIDTH + columns, result.to(out.dtype.element_ty), mask=columns < WIDTH)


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
    SIZE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    if scales is not None:
        # The sum keeps a NaN that the maximum would drop.
        scale = tl.max(tl.abs(tile), 1) * (1 / 127) + tl.sum(tile * 0, 1)
        tl.store(moved(scales, blocks) + slots, scale, mask=live)
        # Rounded exactly, so that the compiler has no choice in it.
        tile = tl.floor(tl.div_rn(tile, tl.broadcast_to(tl.maximum(scale, 1e-30)[:, None], tile.shape)) + 0.5)
    elements = tl.arange(0, TILE)[None, :]
    at = (moved(entries, blocks) + slots * SIZE)[:, None] + elements
    tl.store(at, tile.to(entries.dtype.element_ty), mask=live[:, None] & (elements < SIZE))


@triton.jit
def write_cache(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor,
    angles: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, positions: tl.tensor, token_spans: tl.tensor,
    table_starts: tl.tensor, tables: tl.tensor, counts: tl.tensor, eps: float, growth: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, LATENT: tl.constexpr,
    QKV_WIDTH: tl.constexpr, PAIRS: tl.constexpr, NORMALIZES_VALUES: tl.constexpr, PERIOD: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, FOLLOWS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (tokens, query and key heads). A key's program also writes its value."""
    follow(FOLLOWS)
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
        blocks = tl.load(table + position // BLOCK, mask=live, other=0)
        slots = (head - HEADS) * BLOCK + position % BLOCK
        _store_entries(keys, key_scales, tile, blocks, slots, live, KEY_SIZE, TILE)
        if not LATENT:
            source = row + (HEADS + KV_HEADS) * KEY_SIZE + (head - HEADS) * VALUE_SIZE + elements
            value = tl.load(source, mask=live[:, None] & (elements < VALUE_SIZE), other=0).to(tl.float32)
            if NORMALIZES_VALUES:
                value *= tl.rsqrt(tl.sum(value * value, 1) / VALUE_SIZE + eps)[:, None]
            _store_entries(values, value_scales, value, blocks, slots, live, VALUE_SIZE, TILE)


@triton.jit
def find_blocks(
    places: tl.tensor, blocks: tl.tensor, block_places: tl.tensor, counts: tl.tensor, TILE: tl.constexpr
) -> None:
    """Turns a step's tables of blocks into tables of where they lie, so that slabs may be anywhere."""
    count = tl.load(counts)
    for first in range(tl.program_id(0) * TILE, count, tl.num_programs(0) * TILE):
        entries = first + tl.arange(0, TILE)
        own = tl.load(blocks + entries, mask=entries < count, other=0)
        tl.store(places + entries, tl.load(block_places + own), mask=entries < count)


@triton.jit
def copy_blocks(
    cache: tl.tensor, pairs: tl.tensor, block_places: tl.tensor, WORDS: tl.constexpr, TILE: tl.constexpr
) -> None:
    source = moved(cache, tl.load(block_places + tl.load(pairs + 2 * tl.program_id(0))))
    destination = moved(cache, tl.load(block_places + tl.load(pairs + 2 * tl.program_id(0) + 1)))
    words = tl.program_id(1) * TILE + tl.arange(0, TILE)
    tl.store(destination + words, tl.load(source + words, mask=words < WORDS), mask=words < WORDS)
