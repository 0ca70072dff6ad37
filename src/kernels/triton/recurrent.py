"""Kernels for layers with a recurrent state, which a span reads through one block table and writes through another.

The tables hold each block's offset from `cache`. A request's blocks form one array of floats, BLOCK_FLOATS per block,
and a layer's state begins at index `state_start` of it.
"""

import triton
import triton.language as tl

from ..ops import UNIT_LENGTH_EPS
from ..step import SpanHeader
from .common import activate, at_offset, program_rows, softplus, token_ids
from .fields import offsets_of

_SPAN = offsets_of(SpanHeader)
_EPS = tl.constexpr(UNIT_LENGTH_EPS)


@triton.jit
def _state_at(
    cache: tl.tensor, table: tl.tensor, indices: tl.tensor, mask: tl.tensor, BLOCK_FLOATS: tl.constexpr
) -> tl.tensor:
    return at_offset(cache, tl.load(table + indices // BLOCK_FLOATS, mask=mask, other=0)) + indices % BLOCK_FLOATS


@triton.jit
def _slot_after(header: tl.tensor, token: tl.tensor, STATE_BLOCKS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns whether the state after this token of a span is written, and where its slot starts in the table."""
    slot = token + 1 - tl.load(header + _SPAN.state_rows)
    return (slot >= 0) & (slot < tl.load(header + _SPAN.states)), slot * STATE_BLOCKS


@triton.jit
def convolve(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, token_spans: tl.tensor, count: tl.tensor,
    cache: tl.tensor, spans: tl.tensor, read_starts: tl.tensor, write_starts: tl.tensor, tables: tl.tensor,
    state_start: int, CHANNELS: tl.constexpr, TAPS: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_FLOATS: tl.constexpr,
    STATE_BLOCKS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The causal depthwise convolution of x[tokens, CHANNELS] by weight[TAPS, CHANNELS], summed oldest tap first.

    The grid is (token tiles, channel tiles). The state is the last inputs: [TAPS - 1, CHANNELS].
    """
    rows, valid = program_rows(count, ROWS)
    channels = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    mask = valid[:, None] & (channels < CHANNELS)
    span = tl.load(token_spans + rows, mask=valid, other=0)[:, None]
    header = spans + span * _SPAN.WORDS
    in_span = rows.to(tl.int32)[:, None] - tl.load(header + _SPAN.first_row)
    continues = tl.load(header + _SPAN.first_position) > 0
    is_kept, slot = _slot_after(header, in_span, STATE_BLOCKS)
    writes = mask & is_kept
    read, write = tables + tl.load(read_starts + span), tables + tl.load(write_starts + span) + slot
    total = tl.zeros((ROWS, TILE), tl.float32)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        in_state = mask & continues & (back > in_span)
        stored = _state_at(cache, read, state_start + (in_span + tap) * CHANNELS + channels, in_state, BLOCK_FLOATS)
        recent = tl.load(x + (rows[:, None] - back) * CHANNELS + channels, mask=mask & (back <= in_span), other=0)
        inputs = tl.where(in_state, tl.load(stored, mask=in_state, other=0), recent.to(tl.float32))
        total += inputs * tl.load(weight + tap * CHANNELS + channels, mask=channels < CHANNELS, other=0)
        if tap > 0:
            indices = state_start + (tap - 1) * CHANNELS + channels
            tl.store(_state_at(cache, write, indices, writes, BLOCK_FLOATS), inputs, mask=writes)
    if bias is not None:
        total += tl.load(bias + channels, mask=channels < CHANNELS, other=0)
    result = activate(total, 0.0, ACTIVATION).to(out.dtype.element_ty)
    tl.store(out + rows[:, None] * CHANNELS + channels, result, mask=mask)


@triton.jit
def prepare_scan(
    qkv: tl.tensor, gates: tl.tensor, rates: tl.tensor, biases: tl.tensor, count: tl.tensor, floor: float,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, QKV_WIDTH: tl.constexpr,
    GATES_WIDTH: tl.constexpr, RULE: tl.constexpr, FLOORED: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Does the part of `ops.Scan` that needs no state, in place. The grid is (token tiles, query and key heads).

    For a delta rule, it normalizes each query and key, summing a head as one tile. The programs of head 0 also turn
    the gates into each head's update strength and decay. Decays by channel are left to the program of their head.
    """
    rows, valid = program_rows(count, ROWS)
    head = tl.program_id(1)
    if RULE != "mamba2":
        elements = tl.arange(0, TILE)[None, :]
        at, mask = qkv + rows[:, None] * QKV_WIDTH + head * KEY_SIZE + elements, valid[:, None] & (elements < KEY_SIZE)
        tile = tl.load(at, mask=mask, other=0)
        scale = tl.rsqrt(tl.sum(tile * tile, 1) + _EPS) * tl.where(head < KEY_HEADS, KEY_SIZE**-0.5, 1.0)
        tl.debug_barrier()
        tl.store(at, tile * scale[:, None], mask=mask)
    row = gates + rows[:, None] * GATES_WIDTH
    if RULE == "channel_delta":  # noqa: SIM102
        if head < HEADS:
            channels = head * KEY_SIZE + elements
            a = tl.load(row + HEADS + channels, mask=mask, other=0) + tl.load(
                biases + channels, mask=elements < KEY_SIZE
            )
            rate = tl.load(rates + head)
            decays = tl.exp(floor * activate(rate * a, 0.0, "sigmoid") if FLOORED else -rate * softplus(a))
            tl.debug_barrier()
            tl.store(row + HEADS + channels, decays, mask=mask)
    if head == 0:
        heads = tl.arange(0, TILE_HEADS)[None, :]
        present = valid[:, None] & (heads < HEADS)
        strength = activate(tl.load(row + heads, mask=present, other=0), 0.0, "sigmoid")
        if RULE != "channel_delta":
            biased = tl.load(row + HEADS + heads, mask=present, other=0) + tl.load(biases + heads, mask=heads < HEADS)
            step = softplus(biased)
            decay = tl.exp(-tl.load(rates + heads, mask=heads < HEADS, other=0) * step)
            tl.debug_barrier()
            tl.store(row + HEADS + heads, decay, mask=present)
            if RULE == "mamba2":
                strength = step
        else:
            tl.debug_barrier()
        tl.store(row + heads, strength, mask=present)


@triton.jit
def scan(
    out: tl.tensor, qkv: tl.tensor, gates: tl.tensor, skips: tl.tensor, span_count: tl.tensor, cache: tl.tensor,
    spans: tl.tensor, read_starts: tl.tensor, write_starts: tl.tensor, tables: tl.tensor, state_start: int,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    QKV_WIDTH: tl.constexpr, GATES_WIDTH: tl.constexpr, RULE: tl.constexpr, BLOCK_FLOATS: tl.constexpr,
    STATE_BLOCKS: tl.constexpr, TILE_V: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    """Runs a rule of `ops.Scan`, and writes out[tokens, HEADS, VALUE_SIZE].

    The grid is (value tiles, HEADS, spans), and the state is stored as [HEADS, VALUE_SIZE, KEY_SIZE]. A program keeps
    TILE_V rows of it in registers through all of a span's tokens, and sums each row as one tile. Every token runs the
    same instructions, so its result doesn't depend on where the span starts.
    """
    head, span = tl.program_id(1), tl.program_id(2)
    if span < tl.load(span_count):
        header = spans + span * _SPAN.WORDS
        first_row = tl.load(header + _SPAN.first_row)
        values, keys = tl.program_id(0) * TILE_V + tl.arange(0, TILE_V), tl.arange(0, TILE_K)
        indices = state_start + (head * VALUE_SIZE + values[:, None]) * KEY_SIZE + keys[None, :]
        mask = (values[:, None] < VALUE_SIZE) & (keys[None, :] < KEY_SIZE)
        in_state = mask & (tl.broadcast_to(tl.load(header + _SPAN.first_position), (TILE_V, TILE_K)) > 0)
        read = _state_at(cache, tables + tl.load(read_starts + span), indices, in_state, BLOCK_FLOATS)
        state = tl.load(read, mask=in_state, other=0)
        query_at = head // (HEADS // KEY_HEADS) * KEY_SIZE + keys
        value_at = 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + values
        for token in range(tl.load(header + _SPAN.rows)):
            row = (first_row + token).to(tl.int64)
            inputs, head_gates = qkv + row * QKV_WIDTH, gates + row * GATES_WIDTH + head
            query = tl.load(inputs + query_at, mask=keys < KEY_SIZE, other=0)[None, :]
            key = tl.load(inputs + KEY_HEADS * KEY_SIZE + query_at, mask=keys < KEY_SIZE, other=0)[None, :]
            value = tl.load(inputs + value_at, mask=values < VALUE_SIZE, other=0)
            if RULE == "channel_delta":
                decays = gates + row * GATES_WIDTH + HEADS + head * KEY_SIZE + keys
                state *= tl.load(decays, mask=keys < KEY_SIZE, other=0)[None, :]
            else:
                state *= tl.load(head_gates + HEADS)
            change = value - tl.sum(state * key, 1) if skips is None else value
            state += (change * tl.load(head_gates))[:, None] * key
            result = tl.sum(state * query, 1)
            if skips is not None:
                result += tl.load(skips + head) * value
            to = out + (row * HEADS + head) * VALUE_SIZE + values
            tl.store(to, result.to(out.dtype.element_ty), mask=values < VALUE_SIZE)
            is_kept, slot = _slot_after(header, token, STATE_BLOCKS)
            if is_kept:
                table = tables + tl.load(write_starts + span) + slot
                tl.store(_state_at(cache, table, indices, mask, BLOCK_FLOATS), state, mask=mask)


@triton.jit
def hash_ngrams(
    out: tl.tensor, constants: tl.tensor, ids: tl.tensor, last_sampled: tl.tensor, token_spans: tl.tensor,
    count: tl.tensor, cache: tl.tensor, spans: tl.tensor, read_starts: tl.tensor, write_starts: tl.tensor,
    tables: tl.tensor, state_start: int, WIDTH: tl.constexpr, LONGEST: tl.constexpr, SEPARATOR: tl.constexpr,
    BLOCK_FLOATS: tl.constexpr, STATE_BLOCKS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes out[tokens, WIDTH], as `ops.HashNgrams` describes."""
    rows, valid = program_rows(count, ROWS)
    span = tl.load(token_spans + rows, mask=valid, other=0)
    header = spans + span * _SPAN.WORDS
    in_span = rows.to(tl.int32) - tl.load(header + _SPAN.first_row)
    continues = tl.load(header + _SPAN.first_position) > 0
    is_kept, slot = _slot_after(header, in_span, STATE_BLOCKS)
    writes = valid & is_kept
    read, write = tables + tl.load(read_starts + span), tables + tl.load(write_starts + span) + slot
    columns = tl.arange(0, TILE)[None, :]
    table = constants + LONGEST + 3 * columns
    lengths = tl.load(table, mask=columns < WIDTH, other=0)
    hashes, is_separated = tl.zeros((ROWS, TILE), tl.int64), rows < 0
    for back in tl.static_range(LONGEST):
        in_state = valid & continues & (back > in_span)
        stored = _state_at(cache, read, state_start + LONGEST - 1 + in_span - back, in_state, BLOCK_FLOATS)
        recent = token_ids(tl.load(ids + rows - back, mask=valid & (back <= in_span), other=0), last_sampled)
        token = tl.where(back > in_span, tl.load(stored, mask=in_state, other=0).to(tl.int32) - 1, recent)
        if back < LONGEST - 1:
            index = tl.full((ROWS,), LONGEST - 2 - back, tl.int32) + state_start
            tl.store(_state_at(cache, write, index, writes, BLOCK_FLOATS), (token + 1).to(tl.float32), mask=writes)
        if back > 0:
            is_separated |= (token < 0) | (token == SEPARATOR)
        term = tl.where(is_separated, SEPARATOR, token).to(tl.int64) * tl.load(constants + back)
        hashes ^= tl.where(back < lengths, term[:, None], 0)
    sizes, offsets = (
        tl.load(table + 1, mask=columns < WIDTH, other=1),
        tl.load(table + 2, mask=columns < WIDTH, other=0),
    )
    mask = valid[:, None] & (columns < WIDTH)
    tl.store(out + rows[:, None] * WIDTH + columns, (offsets + hashes % sizes).to(tl.int32), mask=mask)


@triton.jit
def compress(
    out: tl.tensor, x: tl.tensor, scores: tl.tensor, biases: tl.tensor, span_count: tl.tensor, cache: tl.tensor,
    spans: tl.tensor, read_starts: tl.tensor, write_starts: tl.tensor, tables: tl.tensor, state_start: int,
    SIZE: tl.constexpr, STRIDE: tl.constexpr, GROUPS: tl.constexpr, BLOCK_FLOATS: tl.constexpr,
    STATE_BLOCKS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Takes TILE channels of `ops.Compress` through a span, a token at a time. The grid is (channel tiles, spans).

    Row 0 of a tile is this group's running softmax. Where GROUPS overlap, row 1 is the next group's.
    """
    span = tl.program_id(1)
    if span < tl.load(span_count):
        header = spans + span * _SPAN.WORDS
        first_row, first_position = tl.load(header + _SPAN.first_row), tl.load(header + _SPAN.first_position)
        groups, channels = tl.arange(0, GROUPS)[:, None], tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
        mask, indices = (groups < GROUPS) & (channels < SIZE), state_start + groups * (3 * SIZE) + channels
        columns = (GROUPS - 1 - groups) * SIZE + channels
        read, write = tables + tl.load(read_starts + span), tables + tl.load(write_starts + span)
        kept = mask & (tl.broadcast_to(first_position, (GROUPS, TILE)) > 0)
        peak = tl.load(_state_at(cache, read, indices, kept, BLOCK_FLOATS), mask=kept, other=-1e30)
        total = tl.load(_state_at(cache, read, indices + SIZE, kept, BLOCK_FLOATS), mask=kept, other=0)
        pooled = tl.load(_state_at(cache, read, indices + 2 * SIZE, kept, BLOCK_FLOATS), mask=kept, other=0)
        for token in range(tl.load(header + _SPAN.rows)):
            row, slot = (first_row + token).to(tl.int64), (first_position + token) % STRIDE
            if slot == 0:
                peak, total, pooled = _next_group(peak, -1e30), _next_group(total, 0.0), _next_group(pooled, 0.0)
            score = tl.zeros((GROUPS, TILE), tl.float32)
            if scores is not None:
                score += tl.load(scores + row * (GROUPS * SIZE) + columns, mask=mask, other=0)
            if biases is not None:
                score += tl.load(biases + slot * (GROUPS * SIZE) + columns, mask=mask, other=0)
            highest = tl.maximum(peak, score)
            decay, weight = tl.exp(peak - highest), tl.exp(score - highest)
            value = tl.load(x + row * (GROUPS * SIZE) + columns, mask=mask, other=0)
            peak, total, pooled = highest, total * decay + weight, pooled * decay + weight * value
            to = out + row * SIZE + channels + 0 * groups
            tl.store(to, (pooled / total).to(out.dtype.element_ty), mask=mask & (groups == 0))
            is_kept, kept_at = _slot_after(header, token, STATE_BLOCKS)
            if is_kept:
                tl.store(_state_at(cache, write + kept_at, indices, mask, BLOCK_FLOATS), peak, mask=mask)
                tl.store(_state_at(cache, write + kept_at, indices + SIZE, mask, BLOCK_FLOATS), total, mask=mask)
                tl.store(_state_at(cache, write + kept_at, indices + 2 * SIZE, mask, BLOCK_FLOATS), pooled, mask=mask)


@triton.jit
def _next_group(tile: tl.tensor, empty: float) -> tl.tensor:
    """Moves a tile's second row, if it has one, to its first, and empties the last."""
    groups = tl.arange(0, tile.shape[0])[:, None]
    second = tl.sum(tl.where(groups == 1, tile, 0), 0)[None, :]
    return tl.where(groups == tile.shape[0] - 1, empty, second)
