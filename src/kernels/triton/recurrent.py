"""Kernels for layers with a recurrent state, which a span reads through one block table and writes through another.

The tables hold each block's offset from `cache`. A request's blocks form one array of floats, BLOCK_FLOATS per block,
and a layer's state begins at index `state_start` of it.
"""

import triton
import triton.language as tl

from ..ops import UNIT_LENGTH_EPS
from ..step import SpanHeader
from .common import activate, at_offset, program_rows
from .fields import offsets_of

_SPAN = offsets_of(SpanHeader)
_EPS = tl.constexpr(UNIT_LENGTH_EPS)


@triton.jit
def _state_at(
    cache: tl.tensor, table: tl.tensor, indices: tl.tensor, mask: tl.tensor, BLOCK_FLOATS: tl.constexpr
) -> tl.tensor:
    return at_offset(cache, tl.load(table + indices // BLOCK_FLOATS, mask=mask, other=0)) + indices % BLOCK_FLOATS


@triton.jit
def convolve(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, token_spans: tl.tensor, count: tl.tensor,
    cache: tl.tensor, spans: tl.tensor, read_starts: tl.tensor, write_starts: tl.tensor, tables: tl.tensor,
    state_start: int, CHANNELS: tl.constexpr, TAPS: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_FLOATS: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr,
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
    writes = mask & (in_span + 1 == tl.load(header + _SPAN.state_rows))
    read, write = tables + tl.load(read_starts + span), tables + tl.load(write_starts + span)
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
    qkv: tl.tensor, gates: tl.tensor, rates: tl.tensor, biases: tl.tensor, count: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, QKV_WIDTH: tl.constexpr,
    DELTA: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, TILE_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Does the part of `ops.Scan` that needs no state, in place. The grid is (token tiles, query and key heads).

    For the DELTA rule, it normalizes each query and key, summing a head as one tile. The programs of head 0 also turn
    gates[tokens, 2, HEADS] into each head's update strength and decay.
    """
    rows, valid = program_rows(count, ROWS)
    head = tl.program_id(1)
    if DELTA:
        elements = tl.arange(0, TILE)[None, :]
        at, mask = qkv + rows[:, None] * QKV_WIDTH + head * KEY_SIZE + elements, valid[:, None] & (elements < KEY_SIZE)
        tile = tl.load(at, mask=mask, other=0)
        scale = tl.rsqrt(tl.sum(tile * tile, 1) + _EPS) * tl.where(head < KEY_HEADS, KEY_SIZE**-0.5, 1.0)
        tl.debug_barrier()
        tl.store(at, tile * scale[:, None], mask=mask)
    if head == 0:
        heads = tl.arange(0, TILE_HEADS)[None, :]
        strengths, present = gates + rows[:, None] * (2 * HEADS) + heads, valid[:, None] & (heads < HEADS)
        strength = activate(tl.load(strengths, mask=present, other=0), 0.0, "sigmoid")
        a = tl.load(strengths + HEADS, mask=present, other=0) + tl.load(biases + heads, mask=heads < HEADS, other=0)
        softplus = tl.where(a > 20, a, tl.log(1 + tl.exp(a)))
        decay = tl.exp(-tl.load(rates + heads, mask=heads < HEADS, other=0) * softplus)
        tl.debug_barrier()
        tl.store(strengths, strength if DELTA else softplus, mask=present)
        tl.store(strengths + HEADS, decay, mask=present)


@triton.jit
def scan(
    out: tl.tensor, qkv: tl.tensor, gates: tl.tensor, skips: tl.tensor, span_count: tl.tensor, cache: tl.tensor,
    spans: tl.tensor, read_starts: tl.tensor, write_starts: tl.tensor, tables: tl.tensor, state_start: int,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    QKV_WIDTH: tl.constexpr, BLOCK_FLOATS: tl.constexpr, TILE_V: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    """Runs the gated delta rule, or Mamba-2 if there are `skips`, and writes out[tokens, HEADS, VALUE_SIZE].

    The grid is (value tiles, HEADS, spans), and the state is stored as [HEADS, VALUE_SIZE, KEY_SIZE]. A program keeps
    TILE_V rows of it in registers through all of a span's tokens, and sums each row as one tile. Every token runs the
    same instructions, so its result doesn't depend on where the span starts.
    """
    head, span = tl.program_id(1), tl.program_id(2)
    if span < tl.load(span_count):
        header = spans + span * _SPAN.WORDS
        first_row, state_rows = tl.load(header + _SPAN.first_row), tl.load(header + _SPAN.state_rows)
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
            inputs, head_gates = qkv + row * QKV_WIDTH, gates + row * (2 * HEADS) + head
            query = tl.load(inputs + query_at, mask=keys < KEY_SIZE, other=0)[None, :]
            key = tl.load(inputs + KEY_HEADS * KEY_SIZE + query_at, mask=keys < KEY_SIZE, other=0)[None, :]
            value = tl.load(inputs + value_at, mask=values < VALUE_SIZE, other=0)
            state *= tl.load(head_gates + HEADS)
            change = value - tl.sum(state * key, 1) if skips is None else value
            state += (change * tl.load(head_gates))[:, None] * key
            result = tl.sum(state * query, 1)
            if skips is not None:
                result += tl.load(skips + head) * value
            to = out + (row * HEADS + head) * VALUE_SIZE + values
            tl.store(to, result.to(out.dtype.element_ty), mask=values < VALUE_SIZE)
            if token + 1 == state_rows:
                table = tables + tl.load(write_starts + span)
                tl.store(_state_at(cache, table, indices, mask, BLOCK_FLOATS), state, mask=mask)
