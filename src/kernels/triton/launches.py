"""Turns a recording into kernel launches over static buffers, for a step of up to some number of tokens."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ...sizes import ceil_div
from .. import ops
from ..memory import zeros
from ..rowmajor import RowMajorBackend
from ..stacks import SLAB
from ..step import Counts
from ..storage import Pages, State
from ..weights import Vector
from . import attention, experts, recurrent, rowwise, sampling
from .adapters import Adapters
from .attention_work import Heads
from .common import INTERPRETED
from .launch import Call, Launch, launch_on
from .offload import Offload
from .products import Product, Products
from .tiles import AttentionTiles, Target, attention_tiles, power_of_two, rows_at_once, sampling_runs, scan_tiles
from .workspace import Workspace

_MOST_ROWS_WITHOUT_VENDOR = 128
_MOST_PROGRAMS = 65535  # along a grid's second or third axis


class Launcher:
    def __init__(self, backend: RowMajorBackend, target: Target, offload: Offload) -> None:
        self._offload = offload
        self.backend = backend
        self.target = target
        self.workspace = Workspace(backend.spec, backend.limits)
        self.own = {name: zeros(*layout, backend.device) for name, layout in self.workspace.buffers.items()}
        self._launch = partial(launch_on, target)
        self.products = Products(target, self.own["part sums"])
        self.attention_tiles: dict[Heads, AttentionTiles] = {}
        for heads in self.workspace.work_lists:
            item, int8_cache = backend.numerics.dtype.itemsize, backend.numerics.int8_cache
            self.use_tiles(heads, attention_tiles(target, heads.size, heads.group, item, int8_cache))

    def use_tiles(self, heads: Heads, tiles: AttentionTiles) -> None:
        self.attention_tiles[heads] = tiles
        self.workspace.work_lists[heads].tall_tokens = tiles.tall["TILE_M"] // heads.group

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
        if isinstance(op, ops.Norm | ops.Pool | ops.Linear) and op.out.per_logit_row:
            return min(tokens, self.backend.limits.logit_rows), self._count("logit_rows")
        return tokens, self._count("tokens")

    def calls(self, kernels: list[ops.Kernel], tokens: int, adapters: Adapters | None = None) -> list[Call]:
        calls: list[Call] = []
        for op in kernels:
            if adapters and isinstance(op, ops.Linear | ops.HeadLinear) and adapters.covers(op):
                calls += self._adapted(self._product(op, tokens), adapters)
            else:
                calls += self._calls(op, tokens)
        return calls

    def make_adapters(self) -> Adapters:
        return Adapters(self.backend, self.target, self._step("adapter_tiles"), self._count("adapter_tiles"))

    def _product(self, op: ops.Linear | ops.HeadLinear, tokens: int) -> Product:
        (rows, count), stacks = self._extent(op, tokens), self.backend.stacks
        out, x = self.backend.buffers[op.out], self.backend.buffers[op.x]
        if isinstance(op, ops.HeadLinear):
            return Product(out, x, stacks[op.weights[0]], count, rows)
        return Product(out, x, stacks[op.weight], count, rows, op.activation, op.cap)

    def _adapted(self, product: Product, adapters: Adapters) -> list[Call]:
        before, product.places = self._offload.prepare(product.stack, product.rows, product.counts)
        sums = self.products.bare(product, adapters.sums)
        return [*before, *sums, *adapters.launches(product), self.products.finish(product, adapters.sums, parts=1)]

    def _calls(self, op: ops.Kernel, tokens: int) -> Iterator[Call]:
        tensor, at_once = self._tensor, rows_at_once()
        rows, count = self._extent(op, tokens)
        programs = ceil_div(rows, at_once)
        match op:
            case ops.Embed() if self.backend.stacks[op.table] in self._offload.splits and not self._offload.is_pinned:
                yield partial(self._embed_on_host, op)
            case ops.Embed():
                ids = self._step("tokens" if op.by == "token" else "positions")
                parts = (self._step("token_spans"), self._step("spans")) if op.by == "part" else (None, None)
                weights, constants = self.products.weights(self.backend.stacks[op.table])
                yield self._launch(
                    rowwise.embed, (programs, ceil_div(op.out.width, SLAB)), tensor(op.out), *weights, ids,
                    self.own["sampled"], *parts, count, float(op.scale), WIDTH=op.out.width, ENTRIES=op.table.rows,
                    **constants, ADD=op.by != "token", ROWS=at_once, num_warps=1,
                )  # fmt: skip
            case ops.Pool():
                yield self._launch(
                    rowwise.pool, (rows, ceil_div(op.out.width, 128)), *self._tensors(op.out, op.x),
                    *map(self._step, ("logit_rows", "token_spans", "spans")), count,
                    WIDTH=op.out.width, MODE=op.mode, TOKENS=16, TILE=128,
                )  # fmt: skip
            case ops.Norm():
                tile, sources = power_of_two(op.out.width), self._step("logit_rows") if op.gathers else None
                yield self._launch(
                    rowwise.norm, (programs,), *self._tensors(op.out, op.x, op.delta, op.weight, op.bias, op.rescale),
                    sources, count, float(op.eps), float(op.delta_scale),
                    WIDTH=op.out.width, CENTERED=op.centered, ROWS=at_once, TILE=tile, num_warps=_warps_for_row(tile),
                )  # fmt: skip
            case ops.RopeTable():
                yield self._launch(
                    rowwise.angles, (programs,), tensor(op.out), tensor(op.frequencies), self._step("positions"), count,
                    float(op.scale), PAIRS=op.frequencies.size, ROWS=at_once, TILE=power_of_two(op.frequencies.size),
                )  # fmt: skip
            case ops.Linear():
                yield from self._linear(op, tokens)
            case ops.HeadLinear():
                yield from self.products.launches(self._product(op, tokens))
            case ops.Copy():
                yield self._launch(
                    rowwise.copy, (programs, ceil_div(op.runs * op.size, 1024)), *self._tensors(op.out, op.x), count,
                    op.source, OUT_WIDTH=op.out.width, X_WIDTH=op.x.width, SIZE=op.size, START=op.start, RUNS=op.runs,
                    STEP=op.step, ROWS=at_once, TILE=1024,
                )  # fmt: skip
            case ops.Gate():
                size = op.group if op.norm else 1024
                yield self._launch(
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
                yield self._launch(
                    recurrent.convolve, (programs, ceil_div(op.x.width, 512)),
                    *self._tensors(op.out, op.x, op.weight, op.bias), self._step("token_spans"), count, *state,
                    CHANNELS=op.x.width, TAPS=op.taps, ACTIVATION=op.activation, **blocks, ROWS=at_once, TILE=512,
                )  # fmt: skip
            case ops.Scan():
                yield from self._scan(op, tokens)
            case ops.Route():
                yield self._launch(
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
        return (keys, values, *sides), sizes

    def _tables(self, pages: Pages) -> tuple[Tensor, Tensor]:
        return self._table_starts(self.backend.places[pages].table), self.own["tables"]

    def _state(self, state: State) -> tuple[tuple[Tensor | int, ...], dict[str, int]]:
        """The arguments and constants by which a kernel finds a layer's state."""
        table, offset = self.backend.places[state]
        cache = self.backend.cache.view(torch.float32)
        starts = (self._table_starts(table), self._table_starts(table + 1))
        blocks = {"BLOCK_FLOATS": self.backend.layout.block_floats}
        return (cache, self._step("spans"), *starts, self.own["tables"], offset), blocks

    def _write_cache(self, op: ops.WriteCache, tokens: int) -> Launch:
        # In an int8 cache every token takes the same instructions, wherever it is in the step.
        at_once = rows_at_once(1 if self.backend.numerics.int8_cache else 8)
        pages, sizes = self._pages(op.pages)
        return self._launch(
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
        yield self._launch(
            recurrent.prepare_scan, (ceil_div(tokens, rows_at_once()), 1 if op.skips else 2 * op.key_heads),
            *self._tensors(op.qkv, op.gates, op.rates, op.biases), self._count("tokens"), **sizes, DELTA=not op.skips,
            ROWS=rows_at_once(), TILE=power_of_two(key_size), TILE_HEADS=power_of_two(heads), num_warps=1,
        )  # fmt: skip
        state, blocks = self._state(op.state)
        tiles = scan_tiles(key_size, value_size)
        grid = (ceil_div(value_size, tiles["TILE_V"]), heads, min(tokens, self.backend.limits.logit_rows))
        yield self._launch(
            recurrent.scan, grid, *self._tensors(op.out, op.qkv, op.gates, op.skips), self._count("spans"), *state,
            **sizes, VALUE_SIZE=value_size, **blocks, **tiles,
        )  # fmt: skip

    def _embed_on_host(self, op: ops.Embed) -> None:
        """For a table that the device can't see."""
        ids = self._step("tokens")[: int(self._count("tokens")[0])]
        ids = torch.where(ids < 0, self.own["sampled"][0][(-1 - ids).clamp_min(0)], ids).clamp_min(0)
        out = self.backend.buffers[op.out][: len(ids)]
        rows = self.backend.stacks[op.table].rows(0, ids.cpu())[:, : op.out.width].to(out.device).float() * op.scale
        out.copy_(rows)

    def _multiply(self, product: Product, tokens: int) -> list[Call]:
        before, product.places = self._offload.prepare(product.stack, tokens, product.counts)
        return [*before, *self.products.launches(product)]

    def _linear(self, op: ops.Linear, tokens: int) -> Iterator[Call]:
        product = self._product(op, tokens)
        x, stack, rows = product.x, product.stack, product.rows
        needs_ours = op.weight.encoding or op.out.per_logit_row or stack in self._offload.splits
        # The vendor's can't be in a graph, which a small step needs more.
        if self.backend.numerics.deterministic or needs_ours or rows <= _MOST_ROWS_WITHOUT_VENDOR:
            yield from self._multiply(product, tokens)
        else:
            sums = self.own["product"][: rows * op.weight.rows].view(rows, -1)
            yield partial(torch.mm, x[:rows], stack.rows(0, slice(None)).T, out=sums)
            yield self.products.finish(product, sums, parts=1)

    def _attention(self, op: ops.Attention, tokens: int) -> Iterator[Call]:
        heads = Heads.of(op)
        layout, tiles = self.workspace.work_lists[heads], self.attention_tiles[heads]
        work, partial_results = self.own[layout.name], (self.own["partials"], self.own["sums"])
        spans = min(tokens, self.backend.limits.logit_rows)
        pages, sizes = self._pages(op.pages)

        def attend(programs: int, count: int, items: int, tall: bool) -> Launch:
            """Programs stride over the list, and leave at once if it has nothing for them."""
            return self._launch(
                attention.attention, (heads.kv_heads, 1 if INTERPRETED else min(programs, _MOST_PROGRAMS)),
                *self._tensors(op.out, op.qkv), *pages, *self._tensors(op.slopes, op.sinks, op.biases),
                *self._tables(op.pages), work[count:], work[items:], *partial_results, float(op.scale), float(op.cap),
                AHEAD=op.bidirectional, BIASES=op.biases_a_head,
                KV_HEADS=heads.kv_heads, PARTS=heads.kv_heads // op.pages.kv_heads, **sizes, GROUP=heads.group,
                QKV_WIDTH=op.qkv.width, WINDOW=heads.window, CAPPED=bool(op.cap), SLOT_ROWS=layout.slot_rows,
                TALL=tall and tiles.tall != tiles.short, **(tiles.tall if tall else tiles.short),
                TILE_FRONT=power_of_two(op.pages.key_size - heads.size),
            )  # fmt: skip

        if tokens > layout.short_tokens:
            yield attend(ceil_div(tokens, layout.tall_tokens) + 8, layout.tall_count, layout.tall, tall=True)
        yield attend(
            spans + ceil_div(3 * self.target.multiprocessors, heads.kv_heads),
            layout.short_count,
            layout.short,
            tall=False,
        )
        yield self._launch(
            attention.merge_splits, (heads.kv_heads, 1 if INTERPRETED else min(spans, 32)),
            self._tensor(op.out), work[layout.merge_count :], work[layout.merges :], *partial_results,
            self._tensor(op.sinks), KV_HEADS=heads.kv_heads, GROUP=heads.group, SIZE=op.pages.value_size,
            SLOT_ROWS=layout.slot_rows, TILE_D=tiles.short["TILE_D"], num_warps=8 if heads.size > 256 else 4,
        )  # fmt: skip

    def _experts(self, op: ops.Experts, tokens: int, count: Tensor) -> Iterator[Call]:
        own, stacks = self.own, self.backend.stacks
        members, sizes = own["members"], own["member_counts"]
        total = len(op.up)
        at_once = rows_at_once()
        programs = ceil_div(tokens, at_once)
        yield self._launch(
            experts.list_members, (total,), members, sizes, self._offload.uses.get(stacks[op.up[0]]),
            self._tensor(op.chosen), count,
            TOP_K=op.top_k, MEMBERS=members.shape[1], TILE=1024,
        )  # fmt: skip
        product = partial(
            Product, counts=sizes, rows=tokens, members=members, usual_rows=ceil_div(tokens * op.top_k, total)
        )
        x = self.backend.buffers[op.x]
        up = product(own["hidden"], x, stacks[op.up[0]], activation=op.activation, cap=op.cap, sharing=op.top_k)
        yield from self._multiply(up, tokens)
        yield from self._multiply(product(own["results"], own["hidden"], stacks[op.down[0]]), tokens)
        yield self._launch(
            experts.combine, (programs, ceil_div(op.out.width, 1024)),
            self._tensor(op.out), own["results"], self._tensor(op.shares), count,
            WIDTH=op.out.width, TOP_K=op.top_k, ROWS=at_once, TILE=1024,
        )  # fmt: skip

    def find_blocks(self) -> Launch:
        """It begins every step."""
        return self._launch(
            rowwise.find_blocks, (1 if INTERPRETED else 32,), self.own["tables"], self._step("tables"),
            self.own["block places"], self._count("table_entries"), TILE=1024,
        )  # fmt: skip

    def copy_blocks(self, pairs: Tensor, count: int) -> Launch:
        cache, tile = self.backend.cache.view(torch.int32), 2048 * rows_at_once()
        grid = (count, ceil_div(cache.shape[1], tile))
        return self._launch(
            rowwise.copy_blocks, grid, cache, pairs, self.own["block places"], WORDS=cache.shape[1], TILE=tile
        )

    def sample(self, packed: Tensor, rows: int) -> list[Call]:
        """Row 0 of "sampled" gets the tokens and then the top tokens, and row 1 their log-probabilities."""
        own, count, top = self.own, self.backend.recording.logit_count, self.workspace.top_start
        tokens, logprobs = own["sampled"][0], own["sampled"][1].view(torch.float32)
        runs, inputs = sampling_runs(count), (self.backend.logits, own["weights"], packed)
        tiles = ceil_div(count, runs["RUN"] * runs["TILE_RUNS"])
        warps = 16 if runs["RUNS"] > 4096 else 8  # fewer have more registers each
        return [
            self._launch(sampling.survey, (tiles, rows), own["runs"], own["tiles"], *inputs, **runs),
            self._launch(
                sampling.choose, (rows,), tokens, logprobs, tokens[top:], logprobs[top:], own["runs"], own["tiles"],
                own["best runs"], *inputs, **runs, TILE=min(power_of_two(count), 2048 * rows_at_once()),
                num_warps=warps, num_stages=1, **self.target.registers(min(255, 2048 // warps)),
            ),
        ]  # fmt: skip


def _warps_for_row(width: int) -> int:
    return min(16, max(1, power_of_two(width) // 512))
