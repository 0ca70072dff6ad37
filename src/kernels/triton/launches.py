"""Turns a recording into kernel launches over static buffers, for a step of up to some number of tokens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...sizes import ceil_div
from .. import ops
from ..memory import zeros
from ..rowmajor import RowMajorBackend, Stack
from ..step import Counts
from ..storage import Pages, State
from ..weights import Vector
from . import attention, experts, matmul, recurrent, rowwise, sampling
from .tiles import Target, matmul_tiles, power_of_two, rows_at_once, sampling_tiles, scan_tiles
from .workspace import Heads, Workspace

Call = Callable[[], object]


@dataclass
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]

    def __call__(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.constants)


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> Launch:
    # With fusion off, the compiler never chooses where a multiply and an add are joined.
    return Launch(kernel, grid, arguments, constants | {"enable_fp_fusion": False})


class Launcher:
    def __init__(self, backend: RowMajorBackend, target: Target) -> None:
        self.backend = backend
        self.target = target
        self.workspace = Workspace(backend, backend.limits)
        self.own = {name: zeros(*layout, backend.device) for name, layout in self.workspace.buffers.items()}

    def _step(self, part: str) -> Tensor:
        return self.own["step"][getattr(self.workspace.step, part) :]

    def _count(self, name: str) -> Tensor:
        return self._step("counts")[Counts._fields.index(name) :]

    def _table_starts(self, table: int) -> Tensor:
        return self._step("table_starts")[table * self.workspace.step.table_stride :]

    def _tensor(self, part: ops.Buffer | Vector | None) -> Tensor | None:
        if isinstance(part, Vector):
            return self.backend.vectors[part]
        return None if part is None else self.backend.buffers[part]

    def _tensors(self, *parts: ops.Buffer | Vector | None) -> list[Tensor | None]:
        return [self._tensor(part) for part in parts]

    def _extent(self, op: ops.Kernel, tokens: int) -> tuple[int, Tensor]:
        """The most rows that an operation has in this bucket, and where the step's real count is."""
        if isinstance(op, ops.Norm | ops.Linear) and op.out.per_logit_row:
            return min(tokens, self.backend.limits.logit_rows), self._count("logit_rows")
        return tokens, self._count("tokens")

    def calls(self, kernels: list[ops.Kernel], tokens: int) -> list[Call]:
        return [call for op in kernels for call in self._calls(op, tokens)]

    def _calls(self, op: ops.Kernel, tokens: int) -> Iterator[Call]:
        tensor, at_once = self._tensor, rows_at_once()
        rows, count = self._extent(op, tokens)
        programs = ceil_div(rows, at_once)
        match op:
            case ops.Embed():
                stack, ids = self.backend.stacks[op.table], self._step("positions" if op.by_position else "tokens")
                yield _launch(
                    rowwise.embed, (programs, ceil_div(op.out.width, 1024)),
                    tensor(op.out), stack.values, stack.scales, stack.zeros, ids, self.own["sampled"], count,
                    float(op.scale), WIDTH=op.out.width, **_format(stack), ADD=op.by_position, ROWS=at_once, TILE=1024,
                )  # fmt: skip
            case ops.Norm():
                tile, sources = power_of_two(op.out.width), self._step("logit_rows") if op.out.per_logit_row else None
                yield _launch(
                    rowwise.norm, (programs,), *self._tensors(op.out, op.x, op.delta, op.weight, op.bias, op.rescale),
                    sources, count, float(op.eps), float(op.delta_scale),
                    WIDTH=op.out.width, CENTERED=op.centered, ROWS=at_once, TILE=tile, num_warps=_warps_for_row(tile),
                )  # fmt: skip
            case ops.Angles():
                yield _launch(
                    rowwise.angles, (programs,), tensor(op.out), tensor(op.frequencies), self._step("positions"), count,
                    float(op.scale), PAIRS=op.frequencies.size, ROWS=at_once, TILE=power_of_two(op.frequencies.size),
                )  # fmt: skip
            case ops.Linear():
                yield from self._linear(op, rows, count)
            case ops.HeadLinear():
                out, x = (self.backend.buffers[buffer] for buffer in (op.out, op.x))
                yield self._matmul(out, x, self.backend.stacks[op.weights[0]], count, rows, "none")
            case ops.Copy():
                yield _launch(
                    rowwise.copy, (programs, ceil_div(op.runs * op.size, 1024)), *self._tensors(op.out, op.x), count,
                    op.source, OUT_WIDTH=op.out.width, X_WIDTH=op.x.width, SIZE=op.size, START=op.start, RUNS=op.runs,
                    STEP=op.step, ROWS=at_once, TILE=1024,
                )  # fmt: skip
            case ops.Gate():
                size = op.group if op.norm else 1024
                yield _launch(
                    rowwise.gate, (programs, ceil_div(op.out.width, size)),
                    *self._tensors(op.out, op.x, op.gate, op.norm), count, float(op.eps),
                    WIDTH=op.out.width, GATE_WIDTH=op.gate.width if op.gate else 0,
                    NORM_SIZE=op.norm.size if op.norm else 0, SIZE=size, ACTIVATION=op.activation, ADD=op.add,
                    ROWS=at_once, TILE=power_of_two(size), num_warps=_warps_for_row(size) if op.norm else 4,
                )  # fmt: skip
            case ops.WriteCache():
                yield self._write_cache(op, tokens)
            case ops.Attention():
                yield from self._attention(op, tokens)
            case ops.Convolve():
                state, blocks = self._state(op.state)
                yield _launch(
                    recurrent.convolve, (programs, ceil_div(op.x.width, 512)),
                    *self._tensors(op.out, op.x, op.weight, op.bias), self._step("token_spans"), count, *state,
                    CHANNELS=op.x.width, TAPS=op.taps, ACTIVATION=op.activation, **blocks, ROWS=at_once, TILE=512,
                )  # fmt: skip
            case ops.Scan():
                yield from self._scan(op, tokens)
            case ops.Route():
                yield _launch(
                    experts.route, (programs,), *self._tensors(op.chosen, op.shares, op.scores, op.bias, op.scales),
                    count, float(op.eps), EXPERTS=op.scores.width, TOP_K=op.chosen.width, NORMALIZE=op.normalize,
                    SIGMOID=op.sigmoid, GROUPS=op.groups, TOP_GROUPS=op.top_groups, LEADERS=op.group_leaders,
                    ROWS=at_once, TILE=power_of_two(op.scores.width), num_warps=1,
                )  # fmt: skip
            case ops.Experts():
                yield from self._experts(op, tokens, count)

    def _pages(self, pages: Pages) -> tuple[tuple[Tensor | None, ...], dict[str, int]]:
        """The arguments and constants by which a kernel finds a layer's keys and values."""
        keys, values, scales = self.backend.views[pages]
        sides = (None, None) if scales is None else scales.unbind(1)
        sizes = {"KEY_SIZE": pages.key_size, "VALUE_SIZE": pages.value_size, "LATENT": pages.latent}
        return (keys, values, *sides), sizes | {"BLOCK_STRIDE": keys.stride(0)}

    def _tables(self, pages: Pages) -> tuple[Tensor, Tensor]:
        return self._table_starts(self.backend.places[pages].table), self._step("tables")

    def _state(self, state: State) -> tuple[tuple[Tensor | int, ...], dict[str, int]]:
        """The arguments and constants by which a kernel finds a layer's state."""
        table, offset = self.backend.places[state]
        cache = self.backend.cache.view(torch.float32)
        starts = (self._table_starts(table), self._table_starts(table + 1))
        blocks = {"BLOCK_FLOATS": self.backend.layout.block_floats, "BLOCK_STRIDE": cache.stride(0)}
        return (cache, self._step("spans"), *starts, self._step("tables"), offset), blocks

    def _write_cache(self, op: ops.WriteCache, tokens: int) -> Launch:
        at_once = rows_at_once(8)
        pages, sizes = self._pages(op.pages)
        return _launch(
            rowwise.write_cache, (ceil_div(tokens, at_once), op.heads + op.written_heads),
            self._tensor(op.qkv), *pages, *self._tensors(op.angles, op.query_norm, op.key_norm or op.query_norm),
            self._step("positions"), self._step("token_spans"), *self._tables(op.pages), self._count("tokens"),
            float(op.eps), float(op.growth), HEADS=op.heads, KV_HEADS=op.pages.kv_heads, **sizes,
            QKV_WIDTH=op.qkv.width, PAIRS=op.angles.width // 2 if op.angles else 0,
            NORMALIZES_VALUES=op.normalizes_values, PERIOD=op.period if op.growth else 0, ROWS=at_once,
            TILE=power_of_two(max(op.pages.key_size, op.pages.value_size)),
        )  # fmt: skip

    def _scan(self, op: ops.Scan, tokens: int) -> Iterator[Call]:
        heads, key_size, value_size = op.state.shape
        sizes = {"HEADS": heads, "KEY_HEADS": op.key_heads, "KEY_SIZE": key_size, "QKV_WIDTH": op.qkv.width}
        yield _launch(
            recurrent.prepare_scan, (ceil_div(tokens, rows_at_once()), 1 if op.skips else 2 * op.key_heads),
            *self._tensors(op.qkv, op.gates, op.rates, op.biases), self._count("tokens"), **sizes, DELTA=not op.skips,
            ROWS=rows_at_once(), TILE=power_of_two(key_size), TILE_HEADS=power_of_two(heads), num_warps=1,
        )  # fmt: skip
        state, blocks = self._state(op.state)
        tiles = scan_tiles(key_size, value_size)
        grid = (ceil_div(value_size, tiles["TILE_V"]), heads, min(tokens, self.backend.limits.logit_rows))
        yield _launch(
            recurrent.scan, grid, *self._tensors(op.out, op.qkv, op.gates, op.skips), self._count("spans"), *state,
            **sizes, VALUE_SIZE=value_size, **blocks, **tiles,
        )  # fmt: skip

    def _linear(self, op: ops.Linear, rows: int, count: Tensor) -> Iterator[Call]:
        out = self.backend.buffers[op.out]
        x = self.backend.buffers[op.x]
        stack = self.backend.stacks[op.weight]
        if self.backend.numerics.deterministic or op.weight.bits or op.out.per_logit_row:
            yield self._matmul(out, x, stack, count, rows, op.activation, op.cap)
            return
        product, at_once = self.own["product"][: rows * op.weight.rows].view(rows, -1), rows_at_once()
        yield partial(torch.mm, x[:rows], stack.values[0].T, out=product)
        yield _launch(
            matmul.finish_product, (ceil_div(rows, at_once), ceil_div(op.weight.outputs, 1024)),
            out, product, self._tensor(op.weight.bias), count,
            OUTPUTS=op.weight.outputs, GATED=op.weight.gated, ACTIVATION=op.activation, ROWS=at_once, TILE=1024,
        )  # fmt: skip

    def _matmul(
        self, out: Tensor, x: Tensor, stack: Stack, counts: Tensor, rows: int, activation: str, cap: float = 0.0,
        members: Tensor | None = None, sharing: int = 1, usual_rows: int = 0,
    ) -> Launch:  # fmt: skip
        like = stack.like
        tiles = matmul_tiles(
            self.target, usual_rows or rows, like.outputs, stack.depth, x.itemsize, like.gated, like.bits
        )
        grid = (ceil_div(rows, tiles["TILE_M"]), ceil_div(like.outputs, tiles["TILE_N"]), len(stack.values))
        return _launch(
            matmul.matmul, grid, out, x, stack.values, stack.scales, stack.zeros, stack.order, stack.bias,
            counts, members, float(cap),
            OUTPUTS=like.outputs, COLUMNS=like.columns, **_format(stack), GATED=like.gated, ACTIVATION=activation,
            MEMBERS=0 if members is None else members.shape[1], SHARING=sharing,
            HEADS=len(stack.values) if members is None else 1, **tiles,
        )  # fmt: skip

    def _attention(self, op: ops.Attention, tokens: int) -> Iterator[Call]:
        heads = Heads.of(op)
        layout = self.workspace.work_lists[heads]
        work, partial_results = self.own[layout.name], (self.own["partials"], self.own["sums"])
        spans = min(tokens, self.backend.limits.logit_rows)
        # Programs stride over the work list. The spare ones are for splits, and leave at once if there are none.
        programs = 1 if matmul.INTERPRETED else spans + tokens // layout.tile_tokens + 256 // heads.kv_heads
        pages, sizes = self._pages(op.pages)
        yield _launch(
            attention.attention, (programs, heads.kv_heads),
            self._tensor(op.out), self._tensor(op.qkv), *pages, *self._tensors(op.slopes, op.sinks),
            *self._tables(op.pages), work[layout.item_count :], work[layout.items :], *partial_results,
            float(op.scale), float(op.cap), KV_HEADS=heads.kv_heads, PARTS=heads.kv_heads // op.pages.kv_heads,
            **sizes, GROUP=heads.group, QKV_WIDTH=op.qkv.width, WINDOW=op.pages.window, CAPPED=bool(op.cap),
            SLOT_ROWS=layout.slot_rows, **layout.tiles,
            TILE_FRONT=power_of_two(op.pages.key_size - heads.size), **self.target.registers(255),
        )  # fmt: skip
        yield _launch(
            attention.merge_splits, (min(programs, spans, 32), heads.kv_heads),
            self._tensor(op.out), work[layout.merge_count :], work[layout.merges :], *partial_results,
            self._tensor(op.sinks), KV_HEADS=heads.kv_heads, GROUP=heads.group, SIZE=op.pages.value_size,
            SLOT_ROWS=layout.slot_rows, TILE_D=layout.tiles["TILE_D"],
        )  # fmt: skip

    def _experts(self, op: ops.Experts, tokens: int, count: Tensor) -> Iterator[Call]:
        own, stacks = self.own, self.backend.stacks
        members, sizes = own["members"], own["member_counts"]
        total = len(op.up)
        at_once = rows_at_once()
        programs = ceil_div(tokens, at_once)
        yield _launch(
            experts.list_members, (total,), members, sizes, self._tensor(op.chosen), count,
            TOP_K=op.top_k, MEMBERS=members.shape[1], TILE=1024,
        )  # fmt: skip
        multiply = partial(
            self._matmul, counts=sizes, rows=tokens, members=members, usual_rows=ceil_div(tokens * op.top_k, total)
        )
        x = self.backend.buffers[op.x]
        yield multiply(own["hidden"], x, stacks[op.up[0]], activation=op.activation, cap=op.cap, sharing=op.top_k)
        yield multiply(own["results"], own["hidden"], stacks[op.down[0]], activation="none")
        yield _launch(
            experts.combine, (programs, ceil_div(op.out.width, 1024)),
            self._tensor(op.out), own["results"], self._tensor(op.shares), count,
            WIDTH=op.out.width, TOP_K=op.top_k, ROWS=at_once, TILE=1024,
        )  # fmt: skip

    def copy_blocks(self, pairs: Tensor, count: int) -> Launch:
        cache, tile = self.backend.cache.view(torch.int32), 2048 * rows_at_once()
        return _launch(
            rowwise.copy_blocks, (count, ceil_div(cache.shape[1], tile)), cache, pairs, WORDS=cache.shape[1], TILE=tile
        )

    def sample(self, packed: Tensor, rows: int) -> Launch:
        """Row 0 of "sampled" gets the tokens and then the top tokens, and row 1 their log-probabilities."""
        tokens, logprobs = self.own["sampled"][0], self.own["sampled"][1].view(torch.float32)
        logits, top = self.backend.recording.logits, self.workspace.top_start
        return _launch(
            sampling.sample, (rows,), tokens, logprobs, tokens[top:], logprobs[top:],
            self._tensor(logits), self.own["weights"], packed,
            COUNT=logits.width, **sampling_tiles(self.target, logits.width),
        )  # fmt: skip


def _warps_for_row(width: int) -> int:
    return min(16, max(1, power_of_two(width) // 512))


def _format(stack: Stack) -> dict[str, int]:
    return {"DEPTH": stack.depth, "BITS": stack.like.bits, "GROUP": stack.like.group}
