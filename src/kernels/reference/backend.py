"""Every operation in plain torch. It agrees with the other back ends within rounding."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from ...sizes import MiB
from .. import ops
from ..backend import Packed
from ..rowmajor import RowMajorBackend
from ..stacks import Stack
from ..step import Draws, Limits, Sampled, Span
from ..storage import Pages, State
from ..weights import Matrix, Vector, pad_columns
from .attention import KEYS_AT_ONCE, PagedLayer, Scoring
from .recurrent import convolve, delta_rule, mamba2
from .routing import route
from .sampling import sample

_POOLS: dict[ops.Pooling, Callable[[Tensor], Tensor]] = {
    "first": lambda text: text[0],
    "mean": lambda text: text.mean(0),
    "max": lambda text: text.amax(0),
    "last": lambda text: text[-1],
}


class ReferenceBackend(RowMajorBackend):
    name = "reference"

    def scratch_bytes(self, limits: Limits) -> int:
        heads = max((op.heads for op in self.recording.ops if isinstance(op, ops.Attention)), default=64)
        scores = 16 * heads * limits.tokens * min(limits.context, KEYS_AT_ONCE)
        state = max((each.floats for each in self.storage if isinstance(each, State)), default=0)
        # Torch makes a temporary for nearly every result.
        return 4 * super().scratch_bytes(limits) + scores + 64 * state + 32 * MiB

    def load(self, limits: Limits, loaded: Callable[[int], None]) -> None:
        super().load(limits, loaded)
        self._last_sampled: list[int] = []
        self._adapters: dict[int, Packed] = {}

    def set_adapter(self, slot: int, packed: Packed) -> None:
        self._adapters[slot] = {matrix: tuple(each.to(self.device) for each in pair) for matrix, pair in packed.items()}

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        for source, destination in pairs:
            self.cache[destination] = self.cache[source]

    def forward(self, spans: list[Span]) -> None:
        self.begin(spans)
        for op in self.recording.ops:
            self._run(op)

    def sample(self, draws: Draws) -> Callable[[], Sampled]:
        result = sample(self.logits, draws)
        self._last_sampled = result.tokens
        return lambda: result

    def begin(self, spans: list[Span]) -> None:
        """Works out each token's id and position."""
        tokens = []
        positions = []
        logit_rows = []
        for span in spans:
            tokens += [token if token >= 0 else max(self._last_sampled[-1 - token], 0) for token in span.tokens]
            positions += list(range(span.start, span.end))
            logit_rows += list(range(len(tokens) - span.logit_rows, len(tokens)))
        self.spans = spans
        self.tokens, self.positions, self.logit_rows = (
            torch.tensor(values, device=self.device) for values in (tokens, positions, logit_rows)
        )

    def paged(self, pages: Pages) -> PagedLayer:
        return PagedLayer(pages, self.views[pages], self.places[pages].table, self.spans)

    def _rows(self, buffer: ops.Buffer) -> Tensor:
        return self.buffers[buffer][: len(self.logit_rows if buffer.per_logit_row else self.tokens)]

    def _vector(self, vector: Vector | None) -> Tensor | None:
        return self.vectors[vector] if vector else None

    def _run(self, op: ops.Kernel | ops.SumShards) -> None:
        match op:
            case ops.Embed():
                entries = self._entries(op.by).clamp_max(op.table.rows - 1)
                rows = self.stacks[op.table].rows(0, entries)[:, : op.out.width].float() * op.scale
                self._rows(op.out).copy_(rows if op.by == "token" else self._rows(op.out) + rows)
            case ops.Pool():
                texts = self._rows(op.x).float().split_with_sizes([len(span.tokens) for span in self.spans])
                pooled = [_POOLS[op.mode](text).expand(span.logit_rows, -1) for text, span in zip(texts, self.spans)]
                self._rows(op.out).copy_(torch.cat(pooled))
            case ops.Norm():
                self._norm(op)
            case ops.Linear():
                product = self._multiply(self._rows(op.x), self.stacks[op.weight], 0, op.weight)
                self._rows(op.out).copy_(_activate(product, op.weight.gated, op.activation, op.cap))
            case ops.HeadLinear():
                stack, runs = self.stacks[op.weights[0]], self._rows(op.x).chunk(len(op.weights), dim=1)
                products = [self._multiply(runs[head], stack, head, each) for head, each in enumerate(op.weights)]
                self._rows(op.out).copy_(torch.cat(products, dim=1))
            case ops.Copy():
                columns = op.start + op.step * torch.arange(op.runs)[:, None] + torch.arange(op.size)
                out, copied = self._rows(op.out), self._rows(op.x)[:, op.source : op.source + op.runs * op.size]
                out[:, columns.flatten()] = copied.to(out.dtype)
            case ops.RopeTable():
                angles = self.positions[:, None].float() * self.vectors[op.frequencies]
                self._rows(op.out).copy_(torch.cat([angles.cos(), angles.sin()], dim=1) * op.scale)
            case ops.Gate():
                self._gate(op)
            case ops.WriteCache():
                self._write_cache(op)
            case ops.Attention():
                queries = self._rows(op.qkv)[:, : op.heads * op.pages.key_size].unflatten(1, (op.heads, -1))
                by_head = map(self._vector, (op.slopes, op.sinks, op.biases))
                behind = op.reach + 1 if op.reach else op.pages.window
                ahead = (op.reach or self.limits.context) if op.bidirectional else 0
                attended = self.paged(op.pages).attend(queries, Scoring(op.scale, behind, ahead, op.cap, *by_head))
                self._rows(op.out).copy_(attended.flatten(1))
            case ops.Convolve():
                weight = self.vectors[op.weight].view(op.taps, -1)
                sums = self._scan(op.state, partial(convolve, weight), self._rows(op.x).float())
                if op.bias:
                    sums += self.vectors[op.bias]
                self._rows(op.out).copy_(_activate(sums, False, op.activation, 0))
            case ops.Scan():
                rule = partial(mamba2, self.vectors[op.skips]) if op.skips else partial(delta_rule)
                rule = partial(rule, op.key_heads, self.vectors[op.rates], self.vectors[op.biases])
                self._rows(op.out).copy_(self._scan(op.state, rule, self._rows(op.qkv), self._rows(op.gates)))
            case ops.Route():
                chosen, shares = route(op, self._rows(op.scores), self._vector(op.bias), self._vector(op.scales))
                self._rows(op.chosen).copy_(chosen)
                self._rows(op.shares).copy_(shares)
            case ops.Experts():
                self._experts(op)
            case ops.SumShards():
                self.sum_shards(self._rows(op.x))

    def _entries(self, by: ops.Lookup) -> Tensor:
        if by == "part":
            starts = [span.second_part for span in self.spans for _ in span.tokens]
            return (self.positions >= torch.tensor(starts, device=self.device)).long()
        return self.tokens if by == "token" else self.positions

    def _norm(self, op: ops.Norm) -> None:
        x = self._rows(op.x).float()
        if op.delta:
            x = x + self._rows(op.delta) * op.delta_scale
        if op.rescale:
            x = x * self.vectors[op.rescale]
        if op.gathers:
            x = x[self.logit_rows]
        elif op.delta:
            self._rows(op.x).copy_(x)
        if op.centered:
            x = x - x.mean(-1, keepdim=True)
        if op.weight:
            x = _root_mean_square(x, op.eps) * self.vectors[op.weight]
        self._rows(op.out).copy_(x + self.vectors[op.bias] if op.bias else x)

    def _multiply(self, x: Tensor, stack: Stack, index: int, matrix: Matrix) -> Tensor:
        updates = self._updates(x, matrix)
        if stack.order is not None:
            x = pad_columns(x, x.shape[1] + 1)[:, stack.order[index]]  # -1 picks the added zero
        x = pad_columns(x, stack.depth).to(self.numerics.dtype)
        chunks = matrix.chunks(matrix.rows) if matrix.encoding else [(0, matrix.rows)]
        parts = [x @ stack.rows(index, slice(*chunk)).to(x.dtype).T for chunk in chunks]
        product = torch.cat(parts, dim=1).float()
        for rows, update in updates:
            product[rows] += update
        return product + self.vectors[matrix.bias] if matrix.bias else product

    def _updates(self, x: Tensor, matrix: Matrix) -> list[tuple[slice, Tensor]]:
        updates = []
        for span, end in zip(self.spans, accumulate(len(span.tokens) for span in self.spans)):
            if span.adapter and matrix in self._adapters[span.adapter]:
                (up, down), rows = self._adapters[span.adapter][matrix], slice(end - len(span.tokens), end)
                updates.append((rows, x[rows].to(up.dtype) @ down.T @ up.T))
        return updates

    def _gate(self, op: ops.Gate) -> None:
        x = self._rows(op.x).float()
        if op.norm:
            x = _root_mean_square(x.unflatten(1, (-1, op.group)), op.eps).flatten(1)
            x = x * self.vectors[op.norm].repeat(op.x.width // op.norm.size)
        if op.gate:
            x = x * _activate(self._rows(op.gate).float(), False, op.activation, 0)
        self._rows(op.out).copy_(self._rows(op.out) + x if op.add else x)

    def _write_cache(self, op: ops.WriteCache) -> None:
        pages, qkv = op.pages, self._rows(op.qkv)
        heads = qkv[:, : (op.heads + op.written_heads) * pages.key_size].float().unflatten(1, (-1, pages.key_size))
        queries, keys = heads[:, : op.heads], heads[:, op.heads :]
        if op.query_norm:
            queries = _root_mean_square(queries, op.eps) * self.vectors[op.query_norm]
        if op.key_norm:
            keys = _root_mean_square(keys, op.eps) * self.vectors[op.key_norm]
        if op.angles:
            queries, keys = (_rotate(x, self._rows(op.angles)) for x in (queries, keys))
        queries = queries * (1 + op.growth * (self.positions // op.period).log1p())[:, None, None]
        qkv[:, : op.heads * pages.key_size] = queries.flatten(1)
        if op.written_heads:
            values = qkv[:, heads[0].numel() :].float().unflatten(1, (pages.kv_heads, pages.stored_value_size))
            self.paged(pages).store(keys, _root_mean_square(values, op.eps) if op.normalizes_values else values)

    def _scan(self, state: State, advance: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor) -> Tensor:
        """`advance(state, *rows)` gives the outputs of some tokens, and the state after them."""
        table, offset = self.places[state]
        floats = self.cache.view(torch.float32)
        indices = torch.arange(offset, offset + math.prod(state.shape), device=self.device).view(state.shape)
        entries, within = indices // self.layout.block_floats, indices % self.layout.block_floats
        outputs = []
        row = 0
        for span in self.spans:
            read, write = (torch.tensor(span.tables[at], device=self.device)[entries] for at in (table, table + 1))
            before = floats[read, within] if span.start else floats.new_zeros(state.shape)
            guessed, end = row + span.state_end - span.start, row + len(span.tokens)
            known_outputs, after = advance(before, *(each[row:guessed] for each in inputs))
            floats[write, within] = after
            outputs.append(known_outputs)
            if span.drafts:
                outputs.append(advance(after, *(each[guessed:end] for each in inputs))[0])
            row = end
        return torch.cat(outputs)

    def _experts(self, op: ops.Experts) -> None:
        x, chosen, shares = (self._rows(buffer) for buffer in (op.x, op.chosen, op.shares))
        result = torch.zeros_like(x, dtype=torch.float32)
        for expert in sorted(set(chosen.flatten().tolist())):
            rows, choice = (chosen == expert).nonzero(as_tuple=True)
            hidden = self._multiply(x[rows], self.stacks[op.up[0]], expert, op.up[expert])
            hidden = _activate(hidden, op.up[expert].gated, op.activation, op.cap)
            down = self._multiply(hidden, self.stacks[op.down[0]], expert, op.down[expert])
            result[rows] += down * shares[rows, choice, None]
        self._rows(op.out).copy_(result)


def _root_mean_square(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    low, high = x[..., :half], x[..., half : 2 * half]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, x[..., 2 * half :]], dim=-1)


def _activate(y: Tensor, gated: bool, activation: ops.Activation, cap: float) -> Tensor:
    if gated:
        gate, value = y.chunk(2, dim=-1)
        if activation == "clamped_swiglu":
            value = value.clamp(-cap, cap) + 1
        return _activate(gate, False, activation, cap) * value
    match activation:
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
        case "clamped_swiglu":
            return y.clamp_max(cap) * (ops.SWIGLU_SLOPE * y.clamp_max(cap)).sigmoid()
    return y
