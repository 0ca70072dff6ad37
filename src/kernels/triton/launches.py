"""Turns a recording's ops into kernel launches over static buffers, for a bucket: a step of up to `tokens` tokens."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import assert_never

from ...sizes import ceil_div
from .. import ops
from ..rowmajor import RowMajorBackend
from ..stacks import SLAB
from ..step import FIRST_AXIS, LAST_SEEN, TABLE_ROW
from . import attention, experts, images, recurrent, rowwise, sampling, sparse_launches, streams
from .adapters import Adapters
from .attention_work import Heads
from .common import INTERPRETED
from .launch import Call, Launch
from .matmul_launches import Matmul, MatmulLauncher
from .offload import Offload
from .step_tensors import StepTensors
from .tiles import (
    AttentionTiles,
    Target,
    attention_tiles,
    power_of_two,
    rows_per_program,
    sampling_runs,
    scan_tiles,
    warps_for_row,
)

_MAX_ROWS_WITHOUT_VENDOR = 128  # A small step gains more from a CUDA graph, which can't hold the vendor's matmul.
_MAX_PROGRAMS = 65535  # along a grid's second or third axis


class Launcher(StepTensors):
    def __init__(self, backend: RowMajorBackend, target: Target, offload: Offload) -> None:
        super().__init__(backend, target)
        self._offload = offload
        self.matmuls = MatmulLauncher(target, self.scratch["split-K sums"])
        self.attention_tiles: dict[Heads, AttentionTiles] = {}
        has_biases = any(isinstance(op, ops.Attention) and op.biases for op in backend.recording.every_op)
        for heads in self.workspace.work_lists:
            itemsize, int8_cache = backend.numerics.dtype.itemsize, backend.numerics.int8_cache
            self.use_tiles(heads, attention_tiles(target, heads.size, heads.group, itemsize, int8_cache, has_biases))

    def use_tiles(self, heads: Heads, tiles: AttentionTiles) -> None:
        self.attention_tiles[heads] = tiles
        self.workspace.work_lists[heads].tall_tokens = tiles.tall["TILE_M"] // heads.group

    def make_adapters(self) -> Adapters:
        return Adapters(self.backend, self.target, self.step("adapter_tiles"), self.count("adapter_tiles"))

    def calls(self, kernels: list[ops.Kernel], tokens: int, adapters: Adapters | None = None) -> list[Call]:
        return [call for op in kernels for call in self._dispatch(op, tokens, adapters)]

    def _dispatch(self, op: ops.Kernel, tokens: int, adapters: Adapters | None) -> list[Call]:
        match op:
            case ops.Embed():
                return [self._embed(op, tokens)]
            case ops.HashNgrams():
                return [self._hash_ngrams(op, tokens)]
            case ops.EmbedBag() | ops.ReadRows() | ops.WriteRows() | ops.Affine():
                return [self._image_op(op, tokens)]
            case ops.Norm():
                return [self._norm(op, tokens)]
            case ops.Pool():
                return [self._pool(op, tokens)]
            case ops.Linear() | ops.HeadLinear() if adapters and adapters.covers(op):
                return self._linear_with_lora(op, tokens, adapters)
            case ops.Linear():
                return self._linear(op, tokens)
            case ops.HeadLinear():
                return self._multiply(self._matmul(op, tokens), tokens)
            case ops.Copy():
                return [self._copy(op, tokens)]
            case ops.RopeTable():
                return [self._rope_table(op, tokens)]
            case ops.Rotate():
                return [self._rotate(op, tokens)]
            case ops.Mix() | ops.StreamWeights() | ops.Similarity():
                return [self._stream_op(op, tokens)]
            case ops.Gate():
                return [self._gate(op, tokens)]
            case ops.WriteCache():
                return [self._write_cache(op, tokens)]
            case ops.Attention():
                return self._attention(op, tokens)
            case ops.Compress():
                return [sparse_launches.compress(self, op, tokens)]
            case ops.Select():
                return sparse_launches.select(self, op, tokens)
            case ops.SparseAttention():
                return [sparse_launches.attend(self, op, tokens)]
            case ops.Convolve():
                return [self._convolve(op, tokens)]
            case ops.Scan():
                return self._scan(op, tokens)
            case ops.Route():
                return [self._route(op, tokens)]
            case ops.Experts():
                return self._experts(op, tokens)
            case _:
                assert_never(op)

    def _embed(self, op: ops.Embed, tokens: int) -> Call:
        stack, by_part = self.backend.stacks[op.table], op.by == "part"
        if stack in self._offload.splits and not self._offload.is_pinned:
            return partial(self._embed_on_host, op)
        lookups, width = op.out.width // op.table.columns, op.table.columns
        return self.over_tokens(
            rowwise.embed, tokens * lookups, ceil_div(width, SLAB), **self.tensors(out=op.out),
            **self.matmuls.weight_arguments(stack), ids=self._embedding_ids(op), LOOKUPS=lookups,
            last_sampled=self.scratch["sampled"], token_spans=self.step("token_spans") if by_part else None,
            spans=self.step("spans") if by_part else None, scale=float(op.scale),
            WIDTH=width, ENTRIES=op.table.rows, ADD=op.by in ("position", "part"), num_warps=1,
        )  # fmt: skip

    def _embedding_ids(self, op: ops.Embed) -> Tensor:
        if op.indices:
            return self.backend.buffers[op.indices].flatten()
        return self.step("tokens" if op.by == "token" else "positions")

    def _embed_on_host(self, op: ops.Embed) -> None:
        """The GPU can't read an offloaded table that is not pinned, so the host looks the tokens up."""
        out = self.backend.buffers[op.out][: int(self.count("tokens")[0])].view(-1, op.table.columns)
        ids = self._embedding_ids(op)[: len(out)]
        ids = torch.where(ids < 0, self.scratch["sampled"][0][(-1 - ids).clamp_min(0)], ids).clamp_min(0)
        rows = self.backend.stacks[op.table].rows(0, ids.cpu())[:, : op.table.columns].to(out.device).float() * op.scale
        out.copy_(rows)

    def _hash_ngrams(self, op: ops.HashNgrams, tokens: int) -> Launch:
        return self.over_tokens(
            recurrent.hash_ngrams, tokens, **self.tensors(out=op.out), **self.state_arguments(op.state),
            constants=self.backend.vectors[op.constants].view(torch.int64), ids=self.step("tokens"),
            last_sampled=self.scratch["sampled"], token_spans=self.step("token_spans"), WIDTH=op.out.width,
            LONGEST=op.longest, SEPARATOR=op.separator, TILE=power_of_two(op.out.width), num_warps=1,
        )  # fmt: skip

    def _image_op(self, op: ops.EmbedBag | ops.ReadRows | ops.WriteRows | ops.Affine, tokens: int) -> Launch:
        width = op.table.width if isinstance(op, ops.WriteRows) else op.out.width
        parts = {name: part for name, part in vars(op).items() if not isinstance(part, int | float)}

        def launch(kernel: Any, **arguments: Any) -> Launch:
            tensors = self.tensors(**parts)
            return self.over_tokens(
                kernel, tokens, ceil_div(width, 1024), **tensors, **arguments, WIDTH=width, TILE=1024
            )

        match op:
            case ops.EmbedBag():
                return launch(images.embed_bag, X_WIDTH=op.x.width, COLUMN=op.column, TERMS=op.count)
            case ops.ReadRows():
                return launch(
                    images.read_rows, table_rows=self.image_words(TABLE_ROW), column=op.column, scale=float(op.scale),
                    STRIDE=op.stride, TERMS=op.terms, ADD=op.add,
                )  # fmt: skip
            case ops.WriteRows():
                return launch(images.write_rows, table_rows=self.image_words(TABLE_ROW), X_WIDTH=op.x.width)
            case ops.Affine():
                return launch(images.affine, X_WIDTH=op.x.width)
            case _:
                assert_never(op)

    def _norm(self, op: ops.Norm, tokens: int) -> Launch:
        rows, count = self.rows(op.out, tokens)
        return self.launch(
            rowwise.norm, (ceil_div(rows, rows_per_program()),),
            **self.tensors(out=op.out, x=op.x, delta=op.delta, weight=op.weight, bias=op.bias, rescale=op.rescale),
            sources=self.step("logit_rows") if op.gathers else None, count=count, eps=float(op.eps),
            delta_scale=float(op.delta_scale), WIDTH=op.out.width, CENTERED=op.centered, ROWS=rows_per_program(),
            TILE=power_of_two(op.out.width), num_warps=warps_for_row(op.out.width),
        )  # fmt: skip

    def _pool(self, op: ops.Pool, tokens: int) -> Launch:
        rows, count = self.rows(op.out, tokens)
        return self.launch(
            rowwise.pool, (rows, ceil_div(op.out.width, 128)), **self.tensors(out=op.out, x=op.x),
            sources=self.step("logit_rows"), token_spans=self.step("token_spans"), spans=self.step("spans"),
            count=count, WIDTH=op.out.width, MODE=op.mode, TOKENS=16, TILE=128,
        )  # fmt: skip

    def _matmul(self, op: ops.Linear | ops.HeadLinear, tokens: int) -> Matmul:
        (rows, count), stacks = self.rows(op.out, tokens), self.backend.stacks
        out, x = self.backend.buffers[op.out], self.backend.buffers[op.x]
        if isinstance(op, ops.HeadLinear):
            return Matmul(out, x, stacks[op.weights[0]], count, rows)
        return Matmul(out, x, stacks[op.weight], count, rows, activation=op.activation, cap=op.cap)

    def _multiply(self, matmul: Matmul, tokens: int) -> list[Call]:
        copies, matmul.matrix_offsets = self._offload.prepare(matmul.stack, tokens, matmul.counts)
        return [*copies, *self.matmuls.launches(matmul)]

    def _linear(self, op: ops.Linear, tokens: int) -> list[Call]:
        matmul = self._matmul(op, tokens)
        stack, rows = matmul.stack, matmul.rows
        needs_our_kernel = op.weight.encoding or op.out.per_logit_row or stack in self._offload.splits
        if self.backend.numerics.deterministic or needs_our_kernel or rows <= _MAX_ROWS_WITHOUT_VENDOR:
            return self._multiply(matmul, tokens)
        sums = self.scratch["vendor sums"][: rows * op.weight.rows].view(rows, -1)
        multiply = partial(torch.mm, matmul.x[:rows], stack.rows(0, slice(None)).T, out=sums)
        return [multiply, self.matmuls.epilogue(matmul, sums)]

    def _linear_with_lora(self, op: ops.Linear | ops.HeadLinear, tokens: int, adapters: Adapters) -> list[Call]:
        matmul = self._matmul(op, tokens)
        copies, matmul.matrix_offsets = self._offload.prepare(matmul.stack, matmul.rows, matmul.counts)
        base = self.matmuls.without_epilogue(matmul, adapters.sums)
        return [*copies, *base, *adapters.launches(matmul), self.matmuls.epilogue(matmul, adapters.sums)]

    def _copy(self, op: ops.Copy, tokens: int) -> Launch:
        return self.over_tokens(
            rowwise.copy, tokens, ceil_div(op.runs * op.size, 1024), **self.tensors(out=op.out, x=op.x),
            source=op.source, OUT_WIDTH=op.out.width, X_WIDTH=op.x.width, SIZE=op.size, START=op.start, RUNS=op.runs,
            STEP=op.step, TILE=1024,
        )  # fmt: skip

    def _rope_table(self, op: ops.RopeTable, tokens: int) -> Launch:
        pairs = op.frequencies.size
        return self.over_tokens(
            rowwise.rope_table, tokens, **self.tensors(out=op.out, frequencies=op.frequencies, axes=op.axes),
            positions=self.image_words(FIRST_AXIS) if op.axes else self.step("positions"), scale=float(op.scale),
            PAIRS=pairs, AXIS_STRIDE=self.workspace.step.image_stride, TILE=power_of_two(pairs),
        )  # fmt: skip

    def _rotate(self, op: ops.Rotate, tokens: int) -> Launch:
        pairs = op.angles.width // 2
        return self.over_tokens(
            rowwise.rotate, tokens, op.x.width // op.size, **self.tensors(x=op.x, angles=op.angles),
            sign=-1.0 if op.inverse else 1.0, WIDTH=op.x.width, SIZE=op.size, FIRST=op.first, PAIRS=pairs,
            TILE=power_of_two(pairs), num_warps=1,
        )  # fmt: skip

    def _stream_op(self, op: ops.Mix | ops.StreamWeights | ops.Similarity, tokens: int) -> Launch:
        match op:
            case ops.Mix():
                return self.over_tokens(
                    streams.mix, tokens, ceil_div(op.out.width, 1024), scale=float(op.scale),
                    **self.tensors(out=op.out, x=op.x, weights=op.weights), SIZE=op.size, INPUTS=op.x.width // op.size,
                    OUTPUTS=op.out.width // op.size, WEIGHTS_WIDTH=op.weights.width if op.weights else 0,
                    COLUMN=op.column, ADD=op.add, TILE=1024,
                )  # fmt: skip
            case ops.StreamWeights():
                return self.over_tokens(
                    streams.stream_weights, tokens, **self.tensors(x=op.x, scales=op.scales, biases=op.biases),
                    eps=float(op.eps), WIDTH=op.x.width, STREAMS=op.streams, ITERATIONS=op.iterations,
                    TILE=power_of_two(op.streams, 2), num_warps=1,
                )  # fmt: skip
            case ops.Similarity():
                size = op.x.width // op.out.width
                return self.over_tokens(
                    streams.similarity, tokens, op.out.width, **self.tensors(out=op.out, x=op.x, y=op.y),
                    RUNS=op.out.width, SIZE=size, TILE=power_of_two(size), num_warps=warps_for_row(size),
                )  # fmt: skip
            case _:
                assert_never(op)

    def _gate(self, op: ops.Gate, tokens: int) -> Launch:
        size = op.group if op.norm else 1024
        return self.over_tokens(
            rowwise.gate, tokens, ceil_div(op.out.width, size),
            **self.tensors(out=op.out, x=op.x, gates=op.gate, weight=op.norm), eps=float(op.eps), WIDTH=op.out.width,
            GATE_WIDTH=op.gate.width if op.gate else 0, NORM_SIZE=op.norm.size if op.norm else 0, SIZE=size, ADD=op.add,
            ACTIVATION=op.activation, TILE=power_of_two(size), num_warps=warps_for_row(size) if op.norm else 4,
        )  # fmt: skip

    def _write_cache(self, op: ops.WriteCache, tokens: int) -> Launch:
        # With an int8 KV cache, every token must run the same instructions, wherever it is in the step.
        rows = rows_per_program(1 if self.backend.numerics.int8_cache else 8)
        query_norm, key_norm = op.query_norm or op.key_norm, op.key_norm or op.query_norm
        return self.launch(
            rowwise.write_cache, (ceil_div(tokens, rows), op.heads + op.written_heads),
            **self.tensors(qkv=op.qkv, rope=op.angles, query_norm=query_norm, key_norm=key_norm),
            **self.cache_arguments(op.pages), positions=self.step("positions"), token_spans=self.step("token_spans"),
            count=self.count("tokens"), eps=float(op.eps), growth=float(op.growth), HEADS=op.heads,
            KV_HEADS=op.pages.kv_heads, QKV_WIDTH=op.qkv.width, PAIRS=op.angles.width // 2 if op.angles else 0,
            NORMALIZES_VALUES=op.normalizes_values, PERIOD=op.period if op.growth else 0, ROWS=rows,
            STRIDE=op.pages.stride, SLOTS=op.pages.slots,
            TILE=power_of_two(max(op.pages.key_size, op.pages.value_size)),
        )  # fmt: skip

    def _attention(self, op: ops.Attention, tokens: int) -> list[Call]:
        heads = Heads.of(op)
        layout, tiles = self.workspace.work_lists[heads], self.attention_tiles[heads]
        work, spans = self.scratch[layout.name], min(tokens, self.backend.limits.logit_rows)
        shared: dict[str, Any] = dict(
            self.tensors(out=op.out, sinks=op.sinks), accumulators=self.scratch["partials"],
            statistics=self.scratch["sums"], KV_HEADS=heads.kv_heads, GROUP=heads.group, SLOT_ROWS=layout.slot_rows,
        )  # fmt: skip

        def grid(programs: int) -> tuple[int, int]:
            """Programs stride over the work list, so any number of them gives the same result."""
            return heads.kv_heads, 1 if INTERPRETED else min(programs, _MAX_PROGRAMS)

        def attend(programs: int, count: int, items: int, tall: bool) -> Launch:
            return self.launch(
                attention.attention, grid(programs), **shared, **self.cache_arguments(op.pages),
                **self.tensors(qkv=op.qkv, slopes=op.slopes, biases=op.biases), count=work[count:], items=work[items:],
                scale=float(op.scale), cap=float(op.cap), BIDIRECTIONAL=op.bidirectional, BIASES=op.biases_a_head,
                REPLICAS=heads.kv_heads // op.pages.kv_heads, QKV_WIDTH=op.qkv.width, WINDOW=heads.window,
                CAPPED=bool(op.cap), TALL=tall and tiles.tall != tiles.short, **(tiles.tall if tall else tiles.short),
                TILE_FRONT=power_of_two(op.pages.key_size - heads.size),
                last_seen=self.image_words(LAST_SEEN) if op.whole_images else None,
            )  # fmt: skip

        short_programs = spans + ceil_div(3 * self.target.multiprocessors, heads.kv_heads)
        decode = attend(short_programs, layout.short_count, layout.short, tall=False)
        merge = self.launch(
            attention.merge_splits, grid(min(spans, 32)), **shared, count=work[layout.merge_count :],
            merges=work[layout.merges :], VALUE_SIZE=op.pages.value_size, TILE_D=tiles.short["TILE_D"],
            num_warps=8 if heads.size > 256 else 4,
        )  # fmt: skip
        if tokens <= layout.short_tokens:
            return [decode, merge]
        prefill = attend(ceil_div(tokens, layout.tall_tokens) + 8, layout.tall_count, layout.tall, tall=True)
        return [prefill, decode, merge]

    def _convolve(self, op: ops.Convolve, tokens: int) -> Launch:
        return self.over_tokens(
            recurrent.convolve, tokens, ceil_div(op.x.width, 512), **self.state_arguments(op.state),
            **self.tensors(out=op.out, x=op.x, weight=op.weight, bias=op.bias), token_spans=self.step("token_spans"),
            CHANNELS=op.x.width, TAPS=op.taps, ACTIVATION=op.activation, TILE=512,
        )  # fmt: skip

    def _scan(self, op: ops.Scan, tokens: int) -> list[Call]:
        heads, key_size, value_size = op.state.shape
        shared: dict[str, Any] = self.tensors(qkv=op.qkv, gates=op.gates)
        shared.update(HEADS=heads, KEY_HEADS=op.key_heads, KEY_SIZE=key_size, QKV_WIDTH=op.qkv.width)
        shared.update(GATES_WIDTH=op.gates.width, RULE=op.rule)
        prepare = self.over_tokens(
            recurrent.prepare_scan, tokens, 1 if op.rule == "mamba2" else 2 * op.key_heads, **shared,
            **self.tensors(rates=op.rates, biases=op.biases), floor=float(op.floor), FLOORED=bool(op.floor),
            TILE=power_of_two(key_size), TILE_HEADS=power_of_two(heads), num_warps=1,
        )  # fmt: skip
        tiles = scan_tiles(key_size, value_size)
        grid = (ceil_div(value_size, tiles["TILE_V"]), heads, min(tokens, self.backend.limits.logit_rows))
        scan = self.launch(
            recurrent.scan, grid, **shared, **self.tensors(out=op.out, skips=op.skips),
            **self.state_arguments(op.state), span_count=self.count("spans"), VALUE_SIZE=value_size, **tiles,
        )  # fmt: skip
        return [prepare, scan]

    def _route(self, op: ops.Route, tokens: int) -> Launch:
        return self.over_tokens(
            experts.route, tokens, **self.tensors(topk_ids=op.chosen, topk_weights=op.shares, logits=op.scores),
            **self.tensors(bias=op.bias, scales=op.scales, assigned=op.assigned), eps=float(op.eps),
            EXPERTS=op.scores.width,
            TOP_K=op.chosen.width, NORMALIZE=op.normalize, SCORING=op.scoring, GROUPS=op.groups,
            TOP_GROUPS=op.top_groups, LEADERS=op.group_leaders, TILE=power_of_two(op.scores.width), num_warps=1,
        )  # fmt: skip

    def _experts(self, op: ops.Experts, tokens: int) -> list[Call]:
        up_stack, down_stack = self.backend.stacks[op.up[0]], self.backend.stacks[op.down[0]]
        expert_rows, counts = self.scratch["expert rows"], self.scratch["expert counts"]
        x, hidden, results = self.backend.buffers[op.x], self.scratch["hidden"], self.scratch["results"]
        group = self.launch(
            experts.group_by_expert, (len(op.up),), expert_rows=expert_rows, expert_counts=counts,
            uses=self._offload.uses.get(up_stack), **self.tensors(topk_ids=op.chosen), count=self.count("tokens"),
            TOP_K=op.top_k, EXPERT_STRIDE=expert_rows.shape[1], TILE=1024,
        )  # fmt: skip
        average = ceil_div(tokens * op.top_k, len(op.up))
        grouped = partial(Matmul, counts=counts, rows=tokens, expert_rows=expert_rows, rows_per_expert=average)
        up = grouped(out=hidden, x=x, stack=up_stack, activation=op.activation, cap=op.cap, top_k=op.top_k)
        down = grouped(out=results, x=hidden, stack=down_stack)
        combine = self.over_tokens(
            experts.combine, tokens, ceil_div(op.out.width, 1024), **self.tensors(out=op.out, topk_weights=op.shares),
            results=results, WIDTH=op.out.width, TOP_K=op.top_k, TILE=1024,
        )  # fmt: skip
        return [group, *self._multiply(up, tokens), *self._multiply(down, tokens), combine]

    def find_blocks(self) -> Launch:
        """This launch must come first in every step."""
        return self.launch(
            rowwise.find_blocks, (1 if INTERPRETED else 32,), tables=self.scratch["tables"], ids=self.step("tables"),
            block_offsets=self.scratch["block offsets"], count=self.count("table_entries"), TILE=1024,
        )  # fmt: skip

    def copy_blocks(self, pairs: Tensor, count: int) -> Launch:
        cache, tile = self.backend.cache.view(torch.int32), 2048 * rows_per_program()
        return self.launch(
            rowwise.copy_blocks, (count, ceil_div(cache.shape[1], tile)), cache=cache, pairs=pairs,
            block_offsets=self.scratch["block offsets"], WORDS=cache.shape[1], TILE=tile,
        )  # fmt: skip

    def sample(self, packed: Tensor, rows: int) -> list[Call]:
        """Row 0 of "sampled" gets the sampled tokens and then the top tokens, and row 1 gets their logprobs."""
        scratch, vocabulary, top = self.scratch, self.backend.recording.logit_count, self.workspace.top_start
        tokens, logprobs = scratch["sampled"][0], scratch["sampled"][1].view(torch.float32)
        sizes = sampling_runs(vocabulary)
        shared: dict[str, Any] = dict(sizes, logits=self.backend.logits, scratch=scratch["weights"], packed=packed)
        shared.update(runs=scratch["runs"], tiles=scratch["tiles"])
        tiles = ceil_div(vocabulary, sizes["RUN"] * sizes["TILE_RUNS"])
        warps = 16 if sizes["RUNS"] > 4096 else 8  # With fewer warps, each thread has more registers.
        sample = self.launch(
            sampling.sample, (rows,), **shared, sampled=tokens, logprobs=logprobs, top_tokens=tokens[top:],
            top_logprobs=logprobs[top:], best_runs=scratch["best runs"], num_warps=warps, num_stages=1,
            TILE=min(power_of_two(vocabulary), 2048 * rows_per_program()),
            **self.target.registers(min(255, 2048 // warps)),
        )  # fmt: skip
        return [self.launch(sampling.summarize_logits, (tiles, rows), **shared), sample]
