"""Turns a recording into a list of C++ calls, and replays a whole step in one call without the GIL."""

import ctypes
import itertools
from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from ...params import MAX_TOP_LOGPROBS
from ...sizes import round_up
from .. import ops
from ..backend import Backend
from ..memory import view_of, zeros
from ..step import BLOCK_TOKENS, Draws, Limits, Sampled, Span, StepLayout
from ..weights import Matrix, Vector
from . import library
from .panels import Panels
from .records import Field, Record


class NativeBackend(Backend):
    name = "native"
    _team = 0

    def buffer_dtype(self, buffer: ops.Buffer) -> torch.dtype:
        return torch.float32

    def matrix_bytes(self, matrix: Matrix) -> int:
        return Panels(matrix, self.numerics.dtype).bytes

    def block_bytes(self) -> int:
        shape, bits = self.recording.cache, self._cache_bits()
        entry = round_up(shape.head_size, 16) * bits // 8 + (4 if bits < 32 else 0)
        size = shape.layers * shape.kv_heads * 2 * BLOCK_TOKENS * entry
        # Blocks a multiple of 4 KiB apart would all compete for the same sets of the CPU's caches.
        return size if size % 4096 else size + 128

    def scratch_bytes(self, limits: Limits) -> int:
        experts = 4 * limits.tokens * sum(self._expert_widths())
        return super().scratch_bytes(limits) + self._kernel_scratch(limits) + experts + 4 * StepLayout(limits).size

    def _cache_bits(self) -> int:
        return 8 if self.numerics.int8_cache else 8 * self.numerics.dtype.itemsize

    def _expert_widths(self) -> tuple[int, int, int]:
        experts = [op for op in self.recording.ops if isinstance(op, ops.Experts)]
        hidden = max((op.up[0].outputs for op in experts), default=0)
        return (hidden, experts[0].out.width, 1) if experts else (0, 0, 0)

    def _kernel_scratch(self, limits: Limits) -> int:
        inputs = max((Panels(m, self.numerics.dtype).input_bytes() for m in self.recording.parts(Matrix)), default=8)
        sampling = 8 * self.numerics.threads * round_up(self.recording.logits.width, 32)
        return max(inputs * (limits.tokens + 1), sampling)

    def load(self, limits: Limits, loaded: Callable[[int], None]) -> None:
        super().load(limits, loaded)
        found = library.load(self.numerics.cpu_variant or "portable")
        assert found is not None
        self._library = found
        self._pack_weights(loaded)
        self._expert_buffers = [zeros((limits.tokens, n), torch.float32, self.device) for n in self._expert_widths()]
        self._segments = [(self._compile(kernels), summed) for kernels, summed in self.recording.segments()]

        rows, top = limits.logit_rows, limits.logit_rows * MAX_TOP_LOGPROBS
        self._tokens, self._top_tokens = (array("i", bytes(4 * size)) for size in (rows, top))
        self._logprobs, self._top_logprobs = (array("f", bytes(4 * size)) for size in (rows, top))
        self._layout = layout = StepLayout(limits)
        step = zeros((layout.size,), torch.int32, self.device)
        self._step_view = view_of(step)
        starts = (layout.counts, layout.tokens, layout.positions, layout.token_tables, layout.logit_rows)
        shape = self.recording.cache
        self._team = self._library.headrace_open_team(self.numerics.threads)
        self._step = Record(
            *(step[start:] for start in (*starts, layout.spans, layout.tables)),
            self._tokens,
            *(self.cache, self.block_bytes(), self._cache_bits(), shape.kv_heads, shape.head_size),
            zeros((self._kernel_scratch(limits),), torch.uint8, self.device),
            self._team,
        )
        # Calls not yet made, as (kernel, arguments) addresses, and the arguments that only they keep alive.
        self._pending = array("Q")
        self._pending_records: list[Record] = []

    def _pack_weights(self, loaded: Callable[[int], None]) -> None:
        shapes = [Panels(matrix, self.numerics.dtype) for matrix in self.recording.parts(Matrix)]
        sizes = [shape.bytes for shape in shapes]
        memory = zeros((sum(sizes),), torch.uint8, self.device).split_with_sizes(sizes)
        self._matrices: dict[Matrix, Record] = {}
        self._records: list[Record] = []
        for shape, part in zip(shapes, memory):
            bias = shape.matrix.bias
            self._matrices[shape.matrix] = shape.pack(self._library, part, self.vectors[bias] if bias else None)
            loaded(shape.bytes)
        weights = [op.weight for op in self.recording.ops if isinstance(op, ops.Linear)]
        self._following = dict(itertools.pairwise(weights + weights[:1]))

    def close(self) -> None:
        if self._team:
            self._library.headrace_close_team(self._team)
        super().close()

    def _kernel(self, name: str) -> int:
        return ctypes.c_void_p.from_buffer(getattr(self._library, f"headrace_{name}")).value or 0

    def _compile(self, kernels: list[ops.Kernel]) -> "array[int]":
        calls = array("Q")
        for op in kernels:
            name, *fields = self._arguments(op)
            self._records.append(Record(*map(self._resolve, fields)))
            calls.extend((self._kernel(str(name)), self._records[-1].address))
        return calls

    def _resolve(self, field: object) -> Field:
        if isinstance(field, ops.Buffer):
            return self.buffers[field]
        if isinstance(field, Vector):
            return self.vectors[field]
        if isinstance(field, Matrix):
            return self._matrices[field]
        if isinstance(field, list):
            return Record(*map(self._resolve, field))
        assert field is None or isinstance(field, int | float | Tensor)
        return field

    def _arguments(self, op: ops.Kernel) -> tuple[object, ...]:
        """A kernel's name, then the fields of its struct."""
        match op:
            case ops.Embed():
                return "embed", op.out, op.table, float(op.scale), op.by_position
            case ops.Norm():
                sizes = (op.out.width, op.centered, op.out.per_logit_row)
                return "norm", op.out, op.x, op.delta, op.weight, op.bias, *sizes, float(op.eps)
            case ops.Linear():
                epilogue = (ops.ACTIVATIONS.index(op.activation), float(op.cap))
                return "linear", op.out, op.x, op.weight, self._following[op.weight], op.out.per_logit_row, *epilogue
            case ops.Angles():
                return "angles", op.out, op.frequencies, op.frequencies.size, float(op.scale)
            case ops.WriteCache():
                rotary = (op.angles, op.angles.width // 2 if op.angles else 0)
                return "write_cache", op.qkv, op.layer, op.heads, *rotary, op.query_norm, op.key_norm, float(op.eps)
            case ops.Attention():
                scores = (op.window, float(op.scale), float(op.cap), op.slopes)
                return "attention", op.out, op.qkv, op.layer, op.heads, *scores
            case ops.Experts():
                routing = (len(op.up), op.top_k, op.normalize, ops.ACTIVATIONS.index(op.activation))
                return "experts", op.out, op.x, op.router, op.up, op.down, *routing, *self._expert_buffers

    def _defer(self, name: str, *fields: Field) -> None:
        self._pending_records.append(Record(*fields))
        self._pending.extend((self._kernel(name), self._pending_records[-1].address))

    def flush(self) -> None:
        if self._pending:
            address, words = self._pending.buffer_info()
            self._library.headrace_replay(self._step.address, address, words // 2)
            self.reset()

    def reset(self) -> None:
        del self._pending[:], self._pending_records[:]

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        self._defer("copy_blocks", array("i", [len(pairs), *itertools.chain(*pairs)]))

    def forward(self, spans: list[Span]) -> None:
        self._layout.fill(self._step_view, spans)
        for calls, summed in self._segments:
            self._pending += calls
            if summed:
                self.flush()
                self.sum_shards(self.buffers[summed][: self._step_view[0]])

    def sample(self, draws: Draws) -> Callable[[], Sampled]:
        logits, rows = self.recording.logits, len(draws)
        inputs = (array("i", part) for part in (draws.rows, draws.adjustments, draws.masks))
        outputs = (self._tokens, self._logprobs, self._top_tokens, self._top_logprobs)
        self._defer("sample", self.buffers[logits], logits.width, *inputs, *outputs)
        self.flush()
        top = rows * MAX_TOP_LOGPROBS * draws.wants_top
        result = Sampled(
            self._tokens[:rows].tolist(),
            self._logprobs[:rows].tolist(),
            self._top_tokens[:top].tolist(),
            self._top_logprobs[:top].tolist(),
        )
        return lambda: result
