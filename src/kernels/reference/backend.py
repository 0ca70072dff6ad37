"""Implements every op in plain torch. The results agree with the other back ends' within rounding."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import numpy
import torch
from torch import Tensor
from torch.nn import functional
from typing_extensions import assert_never

from .. import ops
from ..backend import Backend, LoadOptions, Numerics, Packed
from ..findings import Finding
from ..recording import Recording
from ..resources import Resources
from ..rowmajor import RowMajorBackend, RowMajorSpec
from ..stacks import Stack
from ..step import FIRST_AXIS, LAST_SEEN, TABLE_ROW, Draws, Limits, Sampled, Span, image_words, input_rows
from ..storage import CacheLayout, Pages, State
from ..weights import Matrix, Vector, pad_columns
from . import sparse, streams
from .attention import PagedLayer, Scoring
from .eager import EagerStep, eager_scratch_bytes
from .recurrent import compress, convolve, delta_rule, hash_ngrams, mamba2
from .routing import route


class ReferenceSpec(RowMajorSpec):
    def __init__(
        self, recording: Recording, numerics: Numerics, layout: CacheLayout | None = None, fallback: str = ""
    ) -> None:
        """`fallback` is the warning to report if this back end stands in for one that can't run."""
        super().__init__(recording, numerics, layout)
        self.findings = [Finding("back end", "failed", fallback)] if fallback else []

    def scratch_bytes(self, limits: Limits) -> int:
        return eager_scratch_bytes(self, limits)

    def _build(self, options: LoadOptions, resources: Resources) -> Backend:
        return ReferenceBackend(self, options, resources)


class ReferenceBackend(RowMajorBackend):
    def __init__(self, spec: ReferenceSpec, options: LoadOptions, resources: Resources) -> None:
        super().__init__(spec, options, resources)
        self.findings = spec.findings
        self._step = EagerStep(self.device)
        self._adapters: dict[int, Packed] = {}
        self._image_words = torch.empty(0)
        self._segments = self.recording.segments()

    def set_adapter(self, slot: int, packed: Packed) -> None:
        self._adapters[slot] = {matrix: tuple(each.to(self.device) for each in pair) for matrix, pair in packed.items()}

    def forward(self, spans: list[Span]) -> None:
        self._run_all(spans, self.recording.ops)

    def forward_stage(self, span: Span, stage: int) -> None:
        self._run_all([span], self._segments[stage][0])

    def forward_head(self, spans: list[Span], part: int) -> None:
        assert self.recording.head
        self._run_all(spans, self.recording.head[part])

    def _run_all(self, spans: list[Span], recorded: Sequence[ops.Kernel | ops.SumShards]) -> None:
        self._step.begin(spans)
        if self.recording.has_token_words:
            self._image_words = torch.from_numpy(image_words(spans)).to(self.device, torch.long)
        if self.recording.inputs and (rows := input_rows(spans)):
            self.buffers[self.recording.inputs][: sum(map(len, rows))] = torch.from_numpy(numpy.concatenate(rows))
        for op in recorded:
            self._run(op)

    def sample(self, draws: Draws) -> Callable[[], Sampled]:
        return self._step.sample(self.logits, draws)

    def _paged(self, pages: Pages) -> PagedLayer:
        return PagedLayer(pages, self.views[pages], self.places[pages].table, self._step.spans)

    def _rows(self, buffer: ops.Buffer) -> Tensor:
        return self.buffers[buffer][: len(self._step.logit_rows if buffer.per_logit_row else self._step.tokens)]

    def _floats(self, buffer: ops.Buffer | None) -> Tensor | None:
        return self._rows(buffer).float() if buffer else None

    def _vector(self, vector: Vector | None) -> Tensor | None:
        return self.vectors[vector] if vector else None

    def _run(self, op: ops.Kernel | ops.SumShards) -> None:
        match op:
            case ops.Embed():
                entries = self._embedding_ids(op).clamp_max(op.table.rows - 1)
                rows = self.stacks[op.table].rows(0, entries)[:, : op.table.columns].float() * op.scale
                rows = rows.reshape(-1, op.out.width)
                self._rows(op.out).copy_(rows if op.by in ("token", "index") else self._rows(op.out) + rows)
            case ops.HashNgrams():
                constants = self.vectors[op.constants].cpu().view(torch.int64).tolist()
                self._rows(op.out).copy_(self._scan(op.state, partial(hash_ngrams, op, constants), self._step.tokens))
            case ops.EmbedBag():
                indices, weights = self._rows(op.x)[:, op.column : op.column + 2 * op.count].chunk(2, dim=1)
                entries = self.vectors[op.table].view(-1, op.out.width)[indices.long()]
                self._rows(op.out).add_((entries * weights[..., None]).sum(1))
            case ops.ReadRows():
                self._read_rows(op)
            case ops.WriteRows():
                table, at = self.buffers[op.table], self._image_words[TABLE_ROW]
                table[at[at >= 0]] = self._rows(op.x)[at >= 0, : op.table.width].to(table.dtype)
            case ops.Affine():
                x = self._rows(op.x)[:, : op.out.width].float()
                x = (x + (self.vectors[op.shift] if op.shift else 0)) * (self.vectors[op.scale] if op.scale else 1)
                self._rows(op.out).copy_(x.clamp(self._vector(op.low), self._vector(op.high)) if op.low else x)
            case ops.Pool():
                spans = self._step.spans
                texts = self._rows(op.x).float().split_with_sizes([len(span.tokens) for span in spans])
                pooled = [_pool(text, op.mode).expand(span.logit_rows, -1) for text, span in zip(texts, spans)]
                self._rows(op.out).copy_(torch.cat(pooled))
            case ops.Norm():
                self._norm(op)
            case ops.Linear():
                result = self._matmul(self._rows(op.x), self.stacks[op.weight], 0, op.weight)
                self._rows(op.out).copy_(_activate(result, op.weight.gated, op.activation, op.cap))
            case ops.HeadLinear():
                stack, runs = self.stacks[op.weights[0]], self._rows(op.x).chunk(len(op.weights), dim=1)
                results = [self._matmul(runs[head], stack, head, each) for head, each in enumerate(op.weights)]
                self._rows(op.out).copy_(torch.cat(results, dim=1))
            case ops.Copy():
                columns = op.start + op.step * torch.arange(op.runs)[:, None] + torch.arange(op.size)
                out, copied = self._rows(op.out), self._rows(op.x)[:, op.source : op.source + op.runs * op.size]
                out[:, columns.flatten()] = copied.to(out.dtype)
            case ops.RopeTable():
                positions = self._step.positions[:, None]
                if op.axes:
                    positions = self._image_words[FIRST_AXIS + self.vectors[op.axes].long()].T
                angles = positions.float() * self.vectors[op.frequencies]
                self._rows(op.out).copy_(torch.cat([angles.cos(), angles.sin()], dim=1) * op.scale)
            case ops.Rotate():
                cos, sin = self._rows(op.angles)[:, None].chunk(2, dim=-1)
                sin = -sin if op.inverse else sin
                pairs = self._rows(op.x).unflatten(1, (-1, op.size))[..., op.first : op.first + op.angles.width]
                even, odd = pairs[..., 0::2].float(), pairs[..., 1::2].float()
                pairs.copy_(torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2))
            case ops.Mix():
                mixed = streams.mix(op, self._rows(op.x).float(), self._floats(op.weights))
                self._rows(op.out).copy_(self._rows(op.out) + mixed if op.add else mixed)
            case ops.StreamWeights():
                x = self._rows(op.x)
                x.copy_(streams.stream_weights(op, x, self.vectors[op.scales], self.vectors[op.biases]))
            case ops.Similarity():
                x, y = self._rows(op.x).float(), self._rows(op.y).float()
                self._rows(op.out).copy_(streams.similarity(x, y, op.out.width))
            case ops.Gate():
                self._gate(op)
            case ops.WriteCache():
                self._write_cache(op)
            case ops.Attention():
                queries = self._rows(op.qkv)[:, : op.heads * op.pages.key_size].unflatten(1, (op.heads, -1))
                by_head = map(self._vector, (op.slopes, op.sinks, op.biases))
                behind = op.reach + 1 if op.reach else op.pages.window
                ahead = (op.reach or self.limits.context) if op.bidirectional else 0
                last_seen = self._image_words[LAST_SEEN] if op.whole_images else self._step.positions + ahead
                attended = self._paged(op.pages).attend(queries, last_seen, Scoring(op.scale, behind, op.cap, *by_head))
                self._rows(op.out).copy_(attended.flatten(1))
            case ops.Compress():
                x = self._rows(op.x).float()
                inputs = x, self._rows(op.scores).float() if op.scores else torch.zeros_like(x), self._step.positions
                self._rows(op.out).copy_(self._scan(op.state, partial(compress, op, self._vector(op.biases)), *inputs))
            case ops.Select():
                last_seen = self._image_words[LAST_SEEN] if op.stops_at_last_seen else self._step.positions
                scoring = self._rows(op.queries), self._floats(op.weights), last_seen.tolist()
                self._rows(op.chosen).copy_(sparse.select(op, self._paged(op.pages), *scoring))
            case ops.SparseAttention():
                queries = self._rows(op.qkv)[:, : op.heads * op.pages.key_size].unflatten(1, (op.heads, -1))
                layers = self._paged(op.pages), self._paged(op.recent) if op.recent else None
                listed = self._rows(op.chosen) if op.chosen else None
                attended = sparse.attend(*layers, queries.float() * op.scale, listed, self._vector(op.sinks))
                self._rows(op.out).copy_(attended.flatten(1))
            case ops.Convolve():
                weight = self.vectors[op.weight].view(op.taps, -1)
                sums = self._scan(op.state, partial(convolve, weight), self._rows(op.x).float())
                if op.bias:
                    sums += self.vectors[op.bias]
                self._rows(op.out).copy_(_activate(sums, False, op.activation, 0))
            case ops.Scan():
                rule = partial(mamba2, self.vectors[op.skips]) if op.skips else partial(delta_rule, op.floor)
                rule = partial(rule, op.key_heads, self.vectors[op.rates], self.vectors[op.biases])
                self._rows(op.out).copy_(self._scan(op.state, rule, self._rows(op.qkv), self._rows(op.gates)))
            case ops.Route():
                bias, scales = self._vector(op.bias), self._vector(op.scales)
                chosen, shares = route(op, self._rows(op.scores), bias, scales, self._floats(op.assigned))
                self._rows(op.chosen).copy_(chosen)
                self._rows(op.shares).copy_(shares)
            case ops.Experts():
                self._experts(op)
            case ops.SumShards():
                self._sum_shards(self._rows(op.x))
            case _:
                assert_never(op)

    def _embedding_ids(self, op: ops.Embed) -> Tensor:
        match op.by:
            case "index":
                assert op.indices
                return self._rows(op.indices).flatten().long()
            case "token":
                return self._step.tokens
            case "position":
                return self._step.positions
            case "part":
                starts = [span.second_part for span in self._step.spans for _ in span.tokens]
                return (self._step.positions >= torch.tensor(starts, device=self.device)).long()
            case _:
                assert_never(op.by)

    def _read_rows(self, op: ops.ReadRows) -> None:
        out, at = self._rows(op.out), self._image_words[TABLE_ROW]
        runs = self.buffers[op.table].flatten()[op.column :].unfold(0, op.terms * op.out.width, op.stride)
        rows = runs[at[at >= 0]].float().unflatten(1, (op.terms, -1)).sum(1) * op.scale
        out[at >= 0] = (out[at >= 0] + rows if op.add else rows).to(out.dtype)

    def _norm(self, op: ops.Norm) -> None:
        x = self._rows(op.x).float()
        if op.delta:
            x = x + self._rows(op.delta) * op.delta_scale
        if op.rescale:
            x = x * self.vectors[op.rescale]
        if op.gathers:
            x = x[self._step.logit_rows]
        elif op.delta:
            self._rows(op.x).copy_(x)
        if op.centered:
            x = x - x.mean(-1, keepdim=True)
        if op.weight:
            x = _rms_norm(x, op.eps) * self.vectors[op.weight]
        self._rows(op.out).copy_(x + self.vectors[op.bias] if op.bias else x)

    def _matmul(self, x: Tensor, stack: Stack, index: int, matrix: Matrix) -> Tensor:
        updates = self._lora_updates(x, matrix)
        if stack.order is not None:
            x = pad_columns(x, x.shape[1] + 1)[:, stack.order[index]]  # -1 picks the added zero
        x = pad_columns(x, stack.depth).to(self.numerics.dtype)
        chunks = matrix.chunks(matrix.rows) if matrix.encoding else [(0, matrix.rows)]
        parts = [x @ stack.rows(index, slice(*chunk)).to(x.dtype).T for chunk in chunks]
        result = torch.cat(parts, dim=1).float()
        for rows, update in updates:
            result[rows] += update
        return result + self.vectors[matrix.bias] if matrix.bias else result

    def _lora_updates(self, x: Tensor, matrix: Matrix) -> list[tuple[slice, Tensor]]:
        updates = []
        for span, end in zip(self._step.spans, accumulate(len(span.tokens) for span in self._step.spans)):
            if span.adapter and matrix in self._adapters[span.adapter]:
                (up, down), rows = self._adapters[span.adapter][matrix], slice(end - len(span.tokens), end)
                updates.append((rows, x[rows].to(up.dtype) @ down.T @ up.T))
        return updates

    def _gate(self, op: ops.Gate) -> None:
        x = self._rows(op.x).float()
        if op.norm:
            x = _rms_norm(x.unflatten(1, (-1, op.group)), op.eps).flatten(1)
            x = x * self.vectors[op.norm].repeat(op.x.width // op.norm.size)
        if op.gate:
            gates = _activate(self._rows(op.gate).float(), False, op.activation, 0)
            x = (x.unflatten(1, (op.gate.width, -1)) * gates[..., None]).flatten(1)
        self._rows(op.out).copy_(self._rows(op.out) + x if op.add else x)

    def _write_cache(self, op: ops.WriteCache) -> None:
        pages, qkv = op.pages, self._rows(op.qkv)
        heads = qkv[:, : (op.heads + op.written_heads) * pages.key_size].float().unflatten(1, (-1, pages.key_size))
        queries, keys = heads[:, : op.heads], heads[:, op.heads :]
        if op.query_norm:
            queries = _rms_norm(queries, op.eps) * self.vectors[op.query_norm]
        if op.key_norm:
            keys = _rms_norm(keys, op.eps) * self.vectors[op.key_norm]
        if op.angles:
            queries, keys = (_apply_rope(x, self._rows(op.angles)) for x in (queries, keys))
        queries = queries * (1 + op.growth * (self._step.positions // op.period).log1p())[:, None, None]
        qkv[:, : op.heads * pages.key_size] = queries.flatten(1)
        if op.written_heads:
            values = qkv[:, heads[0].numel() :].float().unflatten(1, (pages.kv_heads, pages.stored_value_size))
            self._paged(pages).store(keys, _rms_norm(values, op.eps) if op.normalizes_values else values)

    def _scan(self, state: State, advance: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor) -> Tensor:
        """`advance(state, *rows)` returns the outputs of some tokens, and the state after them."""
        table, offset = self.places[state]
        floats = self.cache.view(torch.float32)
        indices = torch.arange(offset, offset + math.prod(state.shape), device=self.device).view(state.shape)
        entries, within = indices // self.layout.block_floats, indices % self.layout.block_floats
        outputs = []
        row = 0
        for span in self._step.spans:
            read, write = (torch.tensor(span.tables[at], device=self.device) for at in (table, table + 1))
            current = floats[read[entries], within] if span.start else floats.new_zeros(state.shape)
            for slot, count in enumerate([span.state_end - span.start] + [1] * span.drafts):
                own_outputs, current = advance(current, *(each[row : row + count] for each in inputs))
                outputs.append(own_outputs)
                row += count
                if slot <= span.draft_states:
                    floats[write[entries + slot * self.layout.state_blocks], within] = current
        return torch.cat(outputs)

    def _experts(self, op: ops.Experts) -> None:
        x, chosen, shares = (self._rows(buffer) for buffer in (op.x, op.chosen, op.shares))
        result = torch.zeros_like(x, dtype=torch.float32)
        for expert in sorted(set(chosen.flatten().tolist())):
            rows, choice = (chosen == expert).nonzero(as_tuple=True)
            hidden = self._matmul(x[rows], self.stacks[op.up[0]], expert, op.up[expert])
            hidden = _activate(hidden, op.up[expert].gated, op.activation, op.cap)
            down = self._matmul(hidden, self.stacks[op.down[0]], expert, op.down[expert])
            result[rows] += down * shares[rows, choice, None]
        self._rows(op.out).copy_(result)


def _pool(text: Tensor, mode: ops.Pooling) -> Tensor:
    match mode:
        case "first":
            return text[0]
        case "mean":
            return text.mean(0)
        case "max":
            return text.amax(0)
        case "last":
            return text[-1]
        case _:
            assert_never(mode)


def _rms_norm(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _apply_rope(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    low, high = x[..., :half], x[..., half : 2 * half]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, x[..., 2 * half :]], dim=-1)


def _activate(y: Tensor, gated: bool, activation: ops.Activation, cap: float) -> Tensor:
    if gated:
        gate, value = y.chunk(2, dim=-1)
        if activation in ("clamped_swiglu", "clamped_silu"):
            value = value.clamp(-cap, cap) + (activation == "clamped_swiglu")
        return _activate(gate, False, activation, cap) * value
    match activation:
        case "none":
            return y
        case "silu":
            return functional.silu(y)
        case "gelu_tanh":
            return functional.gelu(y, approximate="tanh")
        case "gelu":
            return functional.gelu(y)
        case "sigmoid":
            return y.sigmoid()
        case "soft_cap":
            return cap * (y / cap).tanh()
        case "relu2":
            return y.relu().square()
        case "clamped_silu":
            return functional.silu(y.clamp_max(cap))
        case "clamped_swiglu":
            return y.clamp_max(cap) * (ops.SWIGLU_SLOPE * y.clamp_max(cap)).sigmoid()
        case _:
            assert_never(activation)
