"""Every operation in plain torch. It agrees with the other back ends within rounding."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ...sizes import MiB
from .. import ops
from ..rowmajor import RowMajorBackend, Stack
from ..step import BLOCK_TOKENS, Draws, Limits, Sampled, Span
from ..weights import Matrix, pad_columns
from .sampling import sample

_KEYS_AT_ONCE = 1024  # bounds attention's memory, however long the context


class ReferenceBackend(RowMajorBackend):
    name = "reference"

    def scratch_bytes(self, limits: Limits) -> int:
        heads = max((op.heads for op in self.recording.ops if isinstance(op, ops.Attention)), default=64)
        scores = 16 * heads * limits.tokens * min(limits.context, _KEYS_AT_ONCE)
        # Torch makes a temporary for nearly every result.
        return 4 * super().scratch_bytes(limits) + scores + 32 * MiB

    def load(self, limits: Limits, loaded: Callable[[int], None]) -> None:
        super().load(limits, loaded)
        self._last_sampled: list[int] = []

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        for source, destination in pairs:
            self.cache[destination] = self.cache[source]

    def forward(self, spans: list[Span]) -> None:
        self.begin(spans)
        for op in self.recording.ops:
            self._run(op)

    def sample(self, draws: Draws) -> Callable[[], Sampled]:
        result = sample(self.buffers[self.recording.logits], draws)
        self._last_sampled = result.tokens
        return lambda: result

    def begin(self, spans: list[Span]) -> None:
        """Works out each token's id, position and cache slot."""
        tokens, positions, blocks, logit_rows = [], [], [], []
        for span in spans:
            for position, token in enumerate(span.tokens, span.start):
                tokens.append(token if token >= 0 else max(self._last_sampled[-1 - token], 0))
                positions.append(position)
                blocks.append(span.blocks[position // BLOCK_TOKENS])
            logit_rows += list(range(len(tokens) - span.logit_rows, len(tokens)))
        self.spans = spans
        self.tokens, self.positions, self._blocks, self.logit_rows = (
            torch.tensor(values, device=self.device) for values in (tokens, positions, blocks, logit_rows)
        )

    def _rows(self, buffer: ops.Buffer) -> Tensor:
        return self.buffers[buffer][: len(self.logit_rows if buffer.per_logit_row else self.tokens)]

    def _run(self, op: ops.Kernel | ops.SumShards) -> None:
        match op:
            case ops.Embed(by_position=True):
                self._rows(op.out).add_(self.stacks[op.table].rows(0, self.positions)[:, : op.out.width])
            case ops.Embed():
                rows = self.stacks[op.table].rows(0, self.tokens)[:, : op.out.width]
                self._rows(op.out).copy_(rows.float() * op.scale)
            case ops.Norm():
                self._norm(op)
            case ops.Linear():
                product = self._multiply(self._rows(op.x), self.stacks[op.weight], 0, op.weight)
                self._rows(op.out).copy_(_activate(product, op.weight.gated, op.activation, op.cap))
            case ops.Angles():
                angles = self.positions[:, None].float() * self.vectors[op.frequencies]
                self._rows(op.out).copy_(torch.cat([angles.cos(), angles.sin()], dim=1) * op.scale)
            case ops.WriteCache():
                self._write_cache(op)
            case ops.Attention():
                queries = self._rows(op.qkv)[:, : op.out.width].unflatten(1, (op.heads, -1))
                slopes = self.vectors[op.slopes] if op.slopes else None
                attended = self.attend(queries, op.layer, op.scale, op.window, op.cap, slopes)
                self._rows(op.out).copy_(attended.flatten(1))
            case ops.Experts():
                self._experts(op)
            case ops.SumShards():
                self.sum_shards(self._rows(op.x))

    def _norm(self, op: ops.Norm) -> None:
        x = self._rows(op.x).float()
        if op.delta:
            x = x + self._rows(op.delta)
        if op.out.per_logit_row:
            x = x[self.logit_rows]
        elif op.delta:
            self._rows(op.x).copy_(x)
        if op.centered:
            x = x - x.mean(-1, keepdim=True)
        x = _root_mean_square_norm(x, self.vectors[op.weight], op.eps)
        self._rows(op.out).copy_(x + self.vectors[op.bias] if op.bias else x)

    def _multiply(self, x: Tensor, stack: Stack, index: int, matrix: Matrix) -> Tensor:
        if stack.order is not None:
            x = pad_columns(x, x.shape[1] + 1)[:, stack.order[index]]  # -1 picks the added zero
        x = pad_columns(x, stack.depth).to(self.numerics.dtype)
        chunks = matrix.chunks(matrix.rows) if matrix.bits else [(0, matrix.rows)]
        parts = [x @ stack.rows(index, slice(*chunk)).to(x.dtype).T for chunk in chunks]
        product = torch.cat(parts, dim=1).float()
        return product + self.vectors[matrix.bias] if matrix.bias else product

    def _write_cache(self, op: ops.WriteCache) -> None:
        shape = self.recording.cache
        qkv = self._rows(op.qkv).unflatten(1, (-1, shape.head_size))
        queries, keys, values = qkv.float().split_with_sizes([op.heads, shape.kv_heads, shape.kv_heads], dim=1)
        if op.query_norm and op.key_norm:
            queries = _root_mean_square_norm(queries, self.vectors[op.query_norm], op.eps)
            keys = _root_mean_square_norm(keys, self.vectors[op.key_norm], op.eps)
        if op.angles:
            queries, keys = (_rotate(x, self._rows(op.angles)) for x in (queries, keys))
        qkv[:, : op.heads] = queries
        self.store(op.layer, keys, values)

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Writes the step's [tokens, kv_heads, head_size] keys and values."""
        entries, slots = torch.stack([keys, values], dim=1).float(), self.positions % BLOCK_TOKENS
        if self.entry_scales is not None:
            scales = entries.abs().amax(-1) / 127
            self.entry_scales[:, layer][self._blocks, :, :, slots] = scales
            entries = (entries / scales.clamp_min(1e-30)[..., None]).round()
        self.entries[:, layer][self._blocks, :, :, slots] = entries.to(self.entries.dtype)

    def attend(
        self, queries: Tensor, layer: int, scale: float, window: int, cap: float, slopes: Tensor | None
    ) -> Tensor:
        """[tokens, heads, head_size] in and out."""
        results = []
        for span, rows in zip(self.spans, queries.split_with_sizes([len(s.tokens) for s in self.spans])):
            end = span.start + len(rows)
            grouped = rows.float().unflatten(1, (self.recording.cache.kv_heads, -1))
            peak = torch.full_like(grouped[..., :1], -1e30)
            total, result = torch.zeros_like(peak), torch.zeros_like(grouped)
            for first in range(0, end, _KEYS_AT_ONCE):
                last = min(first + _KEYS_AT_ONCE, end)
                keys, values = self._read_cache(layer, span, first, last)
                scores = torch.einsum("thgd,hkd->thgk", grouped, keys) * scale
                distance = torch.arange(span.start, end)[:, None] - torch.arange(first, last)
                distance = distance[:, None, None].to(self.device)
                if cap:
                    scores = cap * (scores / cap).tanh()
                if slopes is not None:
                    scores = scores - slopes.view(len(keys), -1, 1) * distance
                scores = scores.masked_fill((distance < 0) | (distance >= (window or end)), -torch.inf)
                new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
                weights, decay, peak = (scores - new_peak).exp(), (peak - new_peak).exp(), new_peak
                total = total * decay + weights.sum(-1, keepdim=True)
                result = result * decay + torch.einsum("thgk,hkd->thgd", weights, values)
            results.append((result / total).flatten(1, 2))
        return torch.cat(results)

    def _read_cache(self, layer: int, span: Span, first: int, last: int) -> tuple[Tensor, Tensor]:
        blocks = span.blocks[first // BLOCK_TOKENS : (last - 1) // BLOCK_TOKENS + 1].tolist()
        entries = self.entries[blocks, layer].float()
        if self.entry_scales is not None:
            entries = entries * self.entry_scales[blocks, layer][..., None]
        keys, values = entries.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, : last - first]
        return keys, values

    def _experts(self, op: ops.Experts) -> None:
        x = self._rows(op.x)
        ranked = self._rows(op.router).softmax(-1).sort(dim=-1, descending=True, stable=True)
        weights, chosen = ranked.values[:, : op.top_k], ranked.indices[:, : op.top_k]
        if op.normalize:
            weights = weights / weights.sum(-1, keepdim=True)
        result = torch.zeros_like(x, dtype=torch.float32)
        for expert in sorted(set(chosen.flatten().tolist())):
            rows, choice = (chosen == expert).nonzero(as_tuple=True)
            hidden = self._multiply(x[rows], self.stacks[op.up[0]], expert, op.up[expert])
            hidden = _activate(hidden, True, op.activation, 0)
            down = self._multiply(hidden, self.stacks[op.down[0]], expert, op.down[expert])
            result[rows] += down * weights[rows, choice, None]
        self._rows(op.out).copy_(result)


def _root_mean_square_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    low, high = x[..., :half], x[..., half : 2 * half]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, x[..., 2 * half :]], dim=-1)


def _activate(y: Tensor, gated: bool, activation: ops.Activation, cap: float) -> Tensor:
    if gated:
        gate, value = y.chunk(2, dim=-1)
        return _activate(gate, False, activation, cap) * value
    match activation:
        case "silu":
            return functional.silu(y)
        case "gelu_tanh":
            return functional.gelu(y, approximate="tanh")
        case "soft_cap":
            return cap * (y / cap).tanh()
    return y
