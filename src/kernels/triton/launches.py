"""Turns a recording into kernel launches over static buffers, for a step of up to some number of tokens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...params import MAX_TOP_LOGPROBS
from ...sizes import ceil_div, round_up
from .. import ops
from ..memory import zeros
from ..rowmajor import RowMajorBackend, Stack
from ..step import Limits, StepLayout
from ..weights import Vector
from . import attention, experts, matmul, rowwise, sampling
from .tiles import Target, attention_tiles, matmul_tiles, power_of_two, rows_at_once, sampling_tiles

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


class Shapes:
    """The buffers that these kernels need beside the recording's."""

    def __init__(self, backend: RowMajorBackend, limits: Limits) -> None:
        recording, dtype, rows = backend.recording, backend.numerics.dtype, limits.logit_rows
        cache = recording.cache
        self.group = next((op.heads for op in recording.ops if isinstance(op, ops.Attention)), 1) // cache.kv_heads or 1
        self.attention = attention_tiles(cache.head_size, self.group, dtype.itemsize)
        self.tile_tokens, self.slot_rows = self.attention["TILE_M"] // self.group, power_of_two(self.group)
        self.layout, self.top_start = StepLayout(limits), round_up(rows, 4)
        # The work list is a count of items and one of merges, then the merges, then the items.
        self.items_start = 4 + attention.MERGE_WORDS * rows
        items = rows + limits.tokens // self.tile_tokens + attention.MAX_SLOTS
        slots = (attention.MAX_SLOTS, cache.kv_heads, self.slot_rows)
        self.buffers: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
            "step": ((self.layout.size,), torch.int32),
            "work": ((self.items_start + attention.ITEM_WORDS * items,), torch.int32),
            "partials": ((*slots, self.attention["TILE_D"]), torch.float32),
            "sums": ((*slots, 2), torch.float32),
            "sampled": ((2, self.top_start * (1 + MAX_TOP_LOGPROBS)), torch.int32),
            "weights": ((rows, recording.logits.width), torch.float32),
        }
        if not backend.numerics.deterministic:
            widest = max(
                op.weight.rows for op in recording.ops if isinstance(op, ops.Linear) and not op.out.per_logit_row
            )
            self.buffers["product"] = ((limits.tokens * widest,), dtype)
        if mix := next((op for op in recording.ops if isinstance(op, ops.Experts)), None):
            assignments = limits.tokens * mix.top_k
            self.buffers |= {
                "chosen": ((assignments,), torch.int32),
                "shares": ((assignments,), torch.float32),
                "members": ((len(mix.up), limits.tokens), torch.int32),
                "member_counts": ((len(mix.up),), torch.int32),
                "hidden": ((assignments, mix.up[0].outputs), dtype),
                "results": ((assignments, mix.out.width), torch.float32),
            }

    def bytes(self) -> int:
        return sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in self.buffers.values())


class Launcher:
    def __init__(self, backend: RowMajorBackend, target: Target) -> None:
        self.backend, self.target, self.shapes = backend, target, Shapes(backend, backend.limits)
        self.own = {name: zeros(*layout, backend.device) for name, layout in self.shapes.buffers.items()}

    def _step(self, part: str, skip: int = 0) -> Tensor:
        return self.own["step"][getattr(self.shapes.layout, part) + skip :]

    def _tensor(self, part: ops.Buffer | Vector | None) -> Tensor | None:
        if isinstance(part, Vector):
            return self.backend.vectors[part]
        return None if part is None else self.backend.buffers[part]

    def _extent(self, buffer: ops.Buffer, tokens: int) -> tuple[int, Tensor]:
        """The most rows that a buffer has in this bucket, and where the step's real count is."""
        if buffer.per_logit_row:
            return min(tokens, self.backend.limits.logit_rows), self._step("counts", 2)
        return tokens, self._step("counts")

    def calls(self, kernels: list[ops.Kernel], tokens: int) -> list[Call]:
        return [call for op in kernels for call in self._calls(op, tokens)]

    def _calls(self, op: ops.Kernel, tokens: int) -> Iterator[Call]:
        tensor, at_once = self._tensor, rows_at_once()
        rows, count = self._extent(op.qkv if isinstance(op, ops.WriteCache) else op.out, tokens)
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
                    rowwise.norm, (programs,), *map(tensor, (op.out, op.x, op.delta, op.weight, op.bias)), sources,
                    count, float(op.eps), WIDTH=op.out.width, CENTERED=op.centered, ROWS=at_once, TILE=tile,
                    num_warps=min(16, max(1, tile // 512)),
                )  # fmt: skip
            case ops.Angles():
                yield _launch(
                    rowwise.angles, (programs,), tensor(op.out), tensor(op.frequencies), self._step("positions"), count,
                    float(op.scale), PAIRS=op.frequencies.size, ROWS=at_once, TILE=power_of_two(op.frequencies.size),
                )  # fmt: skip
            case ops.Linear():
                yield from self._linear(op, rows, count)
            case ops.WriteCache():
                cache, at_once = self.backend.recording.cache, rows_at_once(8)
                yield _launch(
                    rowwise.write_cache, (ceil_div(rows, at_once), op.heads + 2 * cache.kv_heads),
                    tensor(op.qkv), *self._layer(op.layer), *map(tensor, (op.angles, op.query_norm, op.key_norm)),
                    *map(self._step, ("positions", "token_tables", "tables")), count, float(op.eps),
                    HEADS=op.heads, KV_HEADS=cache.kv_heads, SIZE=cache.head_size,
                    PAIRS=op.angles.width // 2 if op.angles else 0, BLOCK_STRIDE=self.backend.entries.stride(0),
                    ROWS=at_once, TILE=power_of_two(cache.head_size),
                )  # fmt: skip
            case ops.Attention():
                yield from self._attention(op, tokens)
            case ops.Experts():
                yield from self._experts(op, tokens, count)

    def _layer(self, layer: int) -> tuple[Tensor, Tensor | None]:
        scales = self.backend.entry_scales
        return self.backend.entries[:, layer], None if scales is None else scales[:, layer]

    def _linear(self, op: ops.Linear, rows: int, count: Tensor) -> Iterator[Call]:
        out, x, stack = self.backend.buffers[op.out], self.backend.buffers[op.x], self.backend.stacks[op.weight]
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
            matmul.matmul, grid, out, x, stack.values, stack.scales, stack.zeros, stack.order, self._tensor(like.bias),
            counts, members, float(cap),
            OUTPUTS=like.outputs, COLUMNS=like.columns, **_format(stack), GATED=like.gated, ACTIVATION=activation,
            MEMBERS=0 if members is None else members.shape[1], SHARING=sharing, **tiles,
        )  # fmt: skip

    def _attention(self, op: ops.Attention, tokens: int) -> Iterator[Call]:
        shapes, cache, work = self.shapes, self.backend.recording.cache, self.own["work"]
        spans, partial_results = min(tokens, self.backend.limits.logit_rows), (self.own["partials"], self.own["sums"])
        # Programs stride over the work list. The spare ones are for splits, and leave at once if there are none.
        programs = 1 if matmul.INTERPRETED else spans + tokens // shapes.tile_tokens + 256 // cache.kv_heads
        sizes = {
            "KV_HEADS": cache.kv_heads,
            "GROUP": shapes.group,
            "SIZE": cache.head_size,
            "SLOT_ROWS": shapes.slot_rows,
        }
        yield _launch(
            attention.attention, (programs, cache.kv_heads),
            self._tensor(op.out), self._tensor(op.qkv), *self._layer(op.layer), self._tensor(op.slopes),
            self._step("tables"), work, work[shapes.items_start :], *partial_results, float(op.scale), float(op.cap),
            **sizes, WINDOW=op.window, CAPPED=bool(op.cap), BLOCK_STRIDE=self.backend.entries.stride(0),
            **shapes.attention, **self.target.registers(255),
        )  # fmt: skip
        yield _launch(
            attention.merge_splits, (min(programs, spans, 32), cache.kv_heads),
            self._tensor(op.out), work[1:], work[4:], *partial_results, **sizes, TILE_D=shapes.attention["TILE_D"],
        )  # fmt: skip

    def _experts(self, op: ops.Experts, tokens: int, count: Tensor) -> Iterator[Call]:
        own, stacks, total, at_once = self.own, self.backend.stacks, len(op.up), rows_at_once()
        programs, members, sizes = ceil_div(tokens, at_once), own["members"], own["member_counts"]
        yield _launch(
            experts.route, (programs,), own["chosen"], own["shares"], self._tensor(op.router), count,
            EXPERTS=total, TOP_K=op.top_k, NORMALIZE=op.normalize, ROWS=at_once, TILE=power_of_two(total), num_warps=1,
        )  # fmt: skip
        yield _launch(
            experts.list_members, (total,), members, sizes, own["chosen"], count,
            TOP_K=op.top_k, MEMBERS=members.shape[1], TILE=1024,
        )  # fmt: skip
        multiply = partial(
            self._matmul, counts=sizes, rows=tokens, members=members, usual_rows=ceil_div(tokens * op.top_k, total)
        )
        yield multiply(
            own["hidden"], self.backend.buffers[op.x], stacks[op.up[0]], activation=op.activation, sharing=op.top_k
        )
        yield multiply(own["results"], own["hidden"], stacks[op.down[0]], activation="none")
        yield _launch(
            experts.combine, (programs, ceil_div(op.out.width, 1024)),
            self._tensor(op.out), own["results"], own["shares"], count,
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
        logits, top = self.backend.recording.logits, self.shapes.top_start
        return _launch(
            sampling.sample, (rows,), tokens, logprobs, tokens[top:], logprobs[top:],
            self._tensor(logits), self.own["weights"], packed,
            COUNT=logits.width, **sampling_tiles(self.target, logits.width),
        )  # fmt: skip


def _format(stack: Stack) -> dict[str, int]:
    return {"DEPTH": stack.depth, "BITS": stack.like.bits, "GROUP": stack.like.group}
