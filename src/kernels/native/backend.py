"""Turns a recording into a list of C++ calls, and replays a whole step in one call without the GIL."""

import ctypes
from array import array
from collections.abc import Callable
from functools import partial

import numpy
import torch
from torch import Tensor

from ...params import MAX_TOP_LOGPROBS
from ...sizes import round_up
from .. import ops
from ..backend import Backend, BackendSpec, HostWeights, LoadOptions, Packed
from ..memory import TensorSpec, total_bytes, view_of, zeros
from ..resources import Resources
from ..step import Draws, Limits, Sampled, Span, input_rows
from ..storage import Pages, State
from ..weights import MAX_ADAPTERS, MAX_RANKS, Matrix, Update, Vector
from . import library
from .arguments import fields_of
from .fetching import Fetching, Warming
from .panels import Panels
from .records import Record, Value
from .teams import TEAMS
from .updates import describe_update, pack_update

_STEP_PARTS = (
    "counts", "tokens", "positions", "token_spans", "images", "logit_rows", "spans", "adapter_tiles", "table_starts",
    "tables",
)  # fmt: skip
_STRETCH = 128  # the entries that attention sums at a time


class NativeSpec(BackendSpec):
    @property
    def cache_bits(self) -> int:
        return 8 if self.numerics.int8_cache else 8 * self.numerics.dtype.itemsize

    def buffer_dtype(self, buffer: ops.Buffer) -> torch.dtype:
        return torch.int32 if buffer.indices else torch.float32

    def matrix_bytes(self, matrix: Matrix) -> int:
        return Panels(matrix, self.numerics.dtype).bytes

    def page_bytes(self, pages: Pages) -> int:
        return round_up(pages.kv_heads * pages.slots * self._entry_bytes(pages), 64)

    def _entry_bytes(self, pages: Pages) -> int:
        elements = round_up(pages.key_size, 16) + round_up(pages.stored_value_size, 16)
        return elements * self.cache_bits // 8 + (0 if self.cache_bits == 32 else 2 * 4)

    def pad_block(self, size: int) -> int:
        # Blocks a multiple of 4 KiB apart would all compete for the same sets in the CPU's caches.
        return size if size % 4096 else size + 128

    def workspace(self, limits: Limits) -> dict[str, TensorSpec]:
        """Describes the step's inputs, and the scratch area that the kernels take turns to use."""
        inputs = max((Panels(m, self.numerics.dtype).input_bytes() for m in self.recording.parts(Matrix)), default=8)
        recorded = self.recording.every_op
        for_each_thread = max(
            [8 * round_up(self.recording.logit_count, 32)]
            + [2 * 8 * op.budget for op in recorded if isinstance(op, ops.Select)]
            + [_STRETCH * self._entry_bytes(op.pages) for op in recorded if isinstance(op, ops.SparseAttention)]
        )
        size = max(inputs * (limits.tokens + 1), self.numerics.threads * for_each_thread)
        return {
            "step": TensorSpec((self.step_layout(limits).size,), torch.int32),
            "scratch": TensorSpec((size,), torch.uint8),
        }

    def expert_scratch(self, limits: Limits) -> dict[str, TensorSpec]:
        """Describes the scratch fields of the C++ `Experts` struct."""
        sizes = self.recording.expert_sizes()
        if not sizes:
            return {}
        return {
            "hidden": TensorSpec((limits.tokens, sizes.hidden), torch.float32),
            "result": TensorSpec((limits.tokens, sizes.width), torch.float32),
            "member_shares": TensorSpec((limits.tokens,), torch.float32),
            "members": TensorSpec((limits.tokens,), torch.int32),
        }

    def adapter_scratch(self, limits: Limits) -> TensorSpec:
        """Describes the output of LoRA's down projection. It is always mapped, but only adapters touch its pages."""
        return TensorSpec((limits.tokens, MAX_RANKS), torch.float32)

    def scratch_bytes(self, limits: Limits) -> int:
        own = self.workspace(limits) | self.expert_scratch(limits)
        return super().scratch_bytes(limits) + total_bytes(own.values())

    def adapter_scratch_bytes(self, limits: Limits) -> int:
        return total_bytes([self.adapter_scratch(limits)])

    def pack_update(self, matrix: Matrix, update: Update) -> tuple[Tensor, ...]:
        return pack_update(matrix, update, self.numerics.dtype)

    def _build(self, options: LoadOptions, resources: Resources) -> Backend:
        return NativeBackend(self, options, resources)


class NativeBackend(Backend):
    def __init__(self, spec: NativeSpec, options: LoadOptions, resources: Resources) -> None:
        super().__init__(spec, options, resources)
        limits = options.limits
        found = library.load(self.numerics.cpu_variant or "portable")
        assert found is not None
        self._library = found
        self._memories: dict[Matrix, Tensor] = {}
        self._matrices: dict[Matrix, Record] = {}
        self._pack_weights(options)
        self._expert_scratch: dict[str, object] = {
            name: zeros(*each, self.device) for name, each in spec.expert_scratch(limits).items()
        }
        self._records: list[Record] = []  # keeps the segments' arguments alive
        fetching = Fetching(self.recording.ops, spec.matrix_bytes)
        self._segments = [(self._compile(kernels, fetching), summed) for kernels, summed in self.recording.segments()]
        self._head = [self._compile(each, Fetching(each, spec.matrix_bytes)) for each in self.recording.head or ()]

        rows, top = limits.logit_rows, limits.logit_rows * MAX_TOP_LOGPROBS
        self._tokens, self._top_tokens = (array("i", bytes(4 * size)) for size in (rows, top))
        self._logprobs, self._top_logprobs = (array("f", bytes(4 * size)) for size in (rows, top))
        self._step_layout = layout = spec.step_layout(limits)
        workspace = {name: zeros(*each, self.device) for name, each in spec.workspace(limits).items()}
        self._step_view = view_of(workspace["step"])
        self._inputs = self.buffers[self.recording.inputs].numpy() if self.recording.inputs else None
        self._adapters: dict[int, object] = {}  # keeps alive what the table points to
        self._adapter_table = array("Q", [0] * (1 + MAX_ADAPTERS))
        TEAMS.add(found, self.numerics.threads)
        resources.on_close(partial(TEAMS.remove, found, self.numerics.threads))
        self._step = Record(
            self._library,
            "Step",
            **{part: workspace["step"][getattr(layout, part) :] for part in _STEP_PARTS},
            table_stride=layout.table_stride,
            image_stride=layout.image_stride,
            last_sampled=self._tokens,
            cache=self.cache,
            block_bytes=self.layout.block_bytes,
            block_floats=self.layout.block_floats,
            state_blocks=self.layout.state_blocks,
            cache_bits=spec.cache_bits,
            scratch=workspace["scratch"],
            team=None,  # each replay is given one
            adapters=self._adapter_table,
            narrowed=zeros(*spec.adapter_scratch(limits), self.device),
        )
        # Deferred calls, as (kernel, arguments) addresses, and the arguments that nothing else keeps alive.
        self._pending = array("Q")
        self._pending_records: list[Record] = []

    def _pack_weights(self, options: LoadOptions) -> None:
        kept = options.host_weights
        layouts = [Panels(matrix, self.numerics.dtype) for matrix in self.recording.parts(Matrix)]
        sizes = [0 if panels.matrix in kept else panels.bytes for panels in layouts]
        fresh = zeros((sum(sizes),), torch.uint8, self.device).split_with_sizes(sizes)
        for number, (panels, memory) in enumerate(zip(layouts, fresh)):
            matrix = panels.matrix
            bias = self.vectors[matrix.bias] if matrix.bias else None
            self._memories[matrix] = kept.get(matrix, memory)
            self._matrices[matrix] = panels.describe(self._library, self._memories[matrix], bias, number)
            if matrix not in kept:
                panels.pack(self._library, self._matrices[matrix])
            options.progress(panels.bytes)

    def weights_on_host(self) -> HostWeights:
        return super().weights_on_host() | {matrix: memory for matrix, memory in self._memories.items()}

    def set_adapter(self, slot: int, packed: Packed) -> None:
        updates = {matrix: describe_update(self._library, *tensors) for matrix, tensors in packed.items()}
        addresses = array("Q", [updates[matrix].address if matrix in updates else 0 for matrix in self._matrices])
        self._adapters[slot] = updates, addresses
        self._adapter_table[slot] = addresses.buffer_info()[0]

    def rewrite(self, matrices: list[Matrix]) -> None:
        super().rewrite(matrices)
        for matrix in matrices:
            self._memories[matrix].zero_()
            Panels(matrix, self.numerics.dtype).pack(self._library, self._matrices[matrix])

    def _call(self, arguments: Record) -> tuple[int, int]:
        kernel = ctypes.c_void_p.from_buffer(getattr(self._library, f"headrace_{arguments.kind}"))
        return kernel.value or 0, arguments.address

    def _compile(self, kernels: list[ops.Kernel], fetching: Fetching) -> "array[int]":
        calls, last_cache_write = array("Q"), self.recording.last_cache_write()
        for op in kernels:
            fields = fields_of(op, fetching, self._expert_scratch)
            values = {name: self._resolve(field) for name, field in fields.items()}
            self._records.append(Record(self._library, type(op).__name__, **values))
            calls.extend(self._call(self._records[-1]))
            if op is last_cache_write:
                self._records.append(self._row_dropper(self.recording.buffers_across(op)))
                calls.extend(self._call(self._records[-1]))
        return calls

    def _row_dropper(self, live: list[ops.Buffer]) -> Record:
        addresses = array("Q", [self.buffers[buffer].data_ptr() for buffer in live])
        widths = array("q", [buffer.width for buffer in live])
        return Record(self._library, "DropRows", buffers=addresses, widths=widths, count=len(live))

    def _resolve(self, field: object) -> Value:
        match field:
            case ops.Buffer():
                return self.buffers[field]
            case Vector():
                return self.vectors[field]
            case Matrix():
                return self._matrices[field]
            case list():
                return array("Q", [self._matrices[matrix].address for matrix in field])
            case Pages():
                return Record(self._library, "Pages", **self.places[field]._asdict(), **vars(field), slots=field.slots)
            case Warming():
                return Record(self._library, "Warming", **field._asdict() | {"pages": self._resolve(field.pages)})
            case State():
                return Record(self._library, "State", **self.places[field]._asdict())
        assert field is None or isinstance(field, int | float | Tensor)
        return field

    def _defer(self, kind: str, **values: Value) -> None:
        self._pending_records.append(Record(self._library, kind, **values))
        self._pending.extend(self._call(self._pending_records[-1]))

    def flush(self) -> None:
        if self._pending:
            address, words = self._pending.buffer_info()
            library, threads = self._library, self.numerics.threads
            team = TEAMS.take(library, threads, self.numerics.cores)
            try:
                library.headrace_replay(self._step.address, team, address, words // 2)
            finally:
                TEAMS.give_back(library, threads, team)
            self.reset()

    def reset(self) -> None:
        del self._pending[:], self._pending_records[:]

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        sources, destinations = (array("i", blocks) for blocks in zip(*pairs))
        self._defer("CopyBlocks", sources=sources, destinations=destinations, count=len(pairs))

    def _begin(self, spans: list[Span]) -> None:
        self._step_layout.fill(self._step_view, spans)
        if self._inputs is not None and (rows := input_rows(spans)):
            numpy.concatenate(rows, out=self._inputs[: sum(map(len, rows))])

    def forward_stage(self, span: Span, stage: int) -> None:
        self._begin([span])
        self._pending += self._segments[stage][0]
        self.flush()

    def forward_head(self, spans: list[Span], part: int) -> None:
        self.flush()  # the step's inputs are about to be overwritten
        self._begin(spans)
        self._pending += self._head[part]

    def forward(self, spans: list[Span]) -> None:
        self._begin(spans)
        for calls, summed in self._segments:
            self._pending += calls
            if summed:
                self.flush()
                self._sum_shards(self.buffers[summed][: sum(len(span.tokens) for span in spans)])

    def sample(self, draws: Draws) -> Callable[[], Sampled]:
        rows = len(draws)
        self._defer(
            "Sample",
            logits=self.logits,
            vocabulary=self.recording.logit_count,
            draws=array("i", draws.rows),
            adjustments=array("i", draws.adjustments),
            masks=array("i", draws.masks),
            tokens=self._tokens,
            logprobs=self._logprobs,
            top_tokens=self._top_tokens,
            top_logprobs=self._top_logprobs,
        )
        self.flush()
        top = rows * MAX_TOP_LOGPROBS if draws.wants_top else 0
        result = Sampled(
            self._tokens[:rows].tolist(),
            self._logprobs[:rows].tolist(),
            self._top_tokens[:top].tolist(),
            self._top_logprobs[:top].tolist(),
        )
        return lambda: result
