"""The two types that make a back end.

A `BackendSpec` holds no weights and touches no device, so the planner can size a model for any hardware. Its `load`
returns a `Backend`, which owns the weights, the KV cache and the buffers until it is closed.
"""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..sizes import round_up
from .findings import Finding
from .memory import TensorSpec, total_bytes, zeros
from .ops import Buffer
from .placement import Placement
from .recording import Recording
from .resources import Resources
from .slabs import Slabs
from .step import Draws, Limits, Sampled, Span, StepLayout
from .storage import CacheLayout, Pages, Storage, lay_out
from .weights import Matrix, Update, Vector

HostWeights: TypeAlias = dict[object, Any]  # weights in host memory, each in its back end's own format
Packed: TypeAlias = dict[Matrix, tuple[Tensor, ...]]  # a LoRA adapter in host memory, in its back end's own format


class KernelError(RuntimeError):
    """One of Triton's kernels could not be compiled, loaded or launched."""


@dataclass(frozen=True)
class Numerics:
    """The settings that, with the back end, determine the logits exactly. The last three only change the speed."""

    device: torch.device
    dtype: torch.dtype
    int8_cache: bool = False
    deterministic: bool = True
    cpu_variant: str | None = None
    threads: int = 1
    cores: int = 1  # that all the engines of the process share


@dataclass(frozen=True)
class LoadOptions:
    limits: Limits
    progress: Callable[[int], None] = lambda size: None  # is told each weight's size, and may raise to cancel the load
    host_weights: HostWeights = field(default_factory=dict)  # are used in place of the checkpoint's files
    excess_bytes: int = 0  # the device memory that offloading weights must free
    grows_on_demand: bool = False  # whether the caller calls `grow_cache`. If not, every block is allocated at once.
    sum_shards: Callable[[Tensor], None] = lambda rows: None  # sums over the tensor parallel ranks, in place


class BackendSpec(ABC):
    """Computes the sizes and layouts of one recording on one back end, and loads it. Any thread may use a spec."""

    has_paged_cache: ClassVar[bool] = True
    warning: str | None = None

    def __init__(self, recording: Recording, numerics: Numerics, layout: CacheLayout | None = None) -> None:
        """Tensor parallel ranks share rank 0's block tables, so the others are given its `layout`."""
        self.recording = recording
        self.numerics = numerics
        self.device = numerics.device
        self.storage = self.list_storage()
        self.layout = layout or lay_out(self.storage, self.page_bytes, self.pad_block)

    def load(self, options: LoadOptions) -> "Backend":
        """Allocates memory and reads the weights. A load that fails gives back all that it took."""
        resources = Resources(self.device)
        try:
            return self._build(options, resources)
        except BaseException as error:
            resources.close()
            cause: BaseException | None = error
            while cause:  # the frames' local variables would keep tensors alive for as long as the error
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__cause__
            raise

    @abstractmethod
    def _build(self, options: LoadOptions, resources: Resources) -> "Backend": ...

    @abstractmethod
    def matrix_bytes(self, matrix: Matrix) -> int: ...

    @abstractmethod
    def page_bytes(self, pages: Pages) -> int:
        """Returns the size of one layer's keys and values for BLOCK_TOKENS tokens."""

    @property
    def reuses_pages(self) -> bool:
        """Whether a step can continue from cached pages, which prefix caching, swap and speculation all need."""
        return self.has_paged_cache and not (self.recording.bidirectional or self.recording.stages)

    def list_storage(self) -> list[Storage]:
        return self.recording.storage()

    def pad_block(self, size: int) -> int:
        return size

    def slab_blocks(self) -> int:
        """Returns how many blocks the KV cache grows by, or 0 if the kernels need it in one allocation."""
        return 0

    def weights_bytes(self) -> int:
        matrices = sum(count * self.matrix_bytes(each) for each, count in self.recording.copies(Matrix).items())
        return matrices + sum(4 * count * each.size for each, count in self.recording.copies(Vector).items())

    def placement(self, excess: int) -> Placement:
        """Chooses the weights to offload in order to free `excess` bytes. Most back ends can't offload any."""
        return Placement()

    def step_layout(self, limits: Limits) -> StepLayout:
        return StepLayout(limits, self.layout, self.recording.has_token_words)

    def buffer_dtype(self, buffer: Buffer) -> torch.dtype:
        if buffer.indices:
            return torch.int32
        return torch.float32 if buffer.fp32 else self.numerics.dtype

    def buffer_specs(self, limits: Limits) -> dict[Buffer, TensorSpec]:
        specs = {}
        for buffer in self.recording.parts(Buffer):
            rows = buffer.rows or (limits.logit_rows if buffer.per_logit_row else limits.tokens)
            specs[buffer] = TensorSpec((rows, buffer.width), self.buffer_dtype(buffer))
        return specs

    def scratch_bytes(self, limits: Limits) -> int:
        return total_bytes(self.buffer_specs(limits).values())

    def graph_bytes(self, limits: Limits) -> int:
        return 0

    def adapter_bytes(self, ranks: dict[Matrix, int]) -> int:
        """Returns an upper bound on the size of an adapter with these LoRA ranks."""
        copies, item = self.recording.copies(Matrix), self.numerics.dtype.itemsize
        return sum(
            copies[matrix] * item * round_up(count, 16) * (round_up(matrix.rows, 64) + matrix.columns)
            for matrix, count in ranks.items()
        )

    def adapter_scratch_bytes(self, limits: Limits) -> int:
        """Returns the scratch memory that all adapters share, which is needed once the first is loaded."""
        return 0

    def pack_update(self, matrix: Matrix, update: Update) -> tuple[Tensor, ...]:
        """Converts one matrix's LoRA weights to the back end's format, in host memory."""
        return tuple(each.to(self.numerics.dtype).contiguous() for each in update)


class Backend(ABC):
    """A loaded model. A step calls `copy_blocks`, `forward`, `sample`, and then the function that `sample` returned.

    These calls are ordered like the work on a device's stream, and may return before that work is done.
    """

    findings: Sequence[Finding] = ()  # what the self-test found while this back end loaded

    def __init__(self, spec: BackendSpec, options: LoadOptions, resources: Resources) -> None:
        self.resources = resources
        resources.on_close(self._drop_references)
        self.spec = spec
        self.recording = spec.recording
        self.numerics = spec.numerics
        self.device = spec.device
        self.layout = spec.layout
        self.limits = limits = options.limits
        self._sum_shards = options.sum_shards
        # Without a paged cache, blocks only count the memory that is in use elsewhere.
        block_bytes = spec.layout.block_bytes if spec.has_paged_cache else 0
        self.slabs = Slabs(limits.blocks, block_bytes, self.device, spec.slab_blocks())
        self.cache = self.slabs.anchor  # [blocks, block_bytes], or the slab that the others are addressed from
        self.places = dict(zip(spec.storage, spec.layout.places))  # only rank 0 has a draft head's, which come last
        self.buffers = {buffer: zeros(*each, self.device) for buffer, each in spec.buffer_specs(limits).items()}
        self.vectors: dict[Vector, Tensor] = {}
        for vector in self.recording.parts(Vector):
            values = options.host_weights[vector] if vector in options.host_weights else vector.read()
            self.vectors[vector] = values.to(self.device, torch.float32).contiguous()

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        """Copies (source, destination) blocks. No destination is also a source."""
        for source, destination in pairs:
            self.cache[destination] = self.cache[source]

    @abstractmethod
    def forward(self, spans: list[Span]) -> None: ...

    def forward_stage(self, span: Span, stage: int) -> None:
        """Runs one of a vision encoder's stages."""
        raise NotImplementedError

    def forward_head(self, spans: list[Span], part: int) -> None:
        """Runs one pass of the recording's draft head."""
        raise NotImplementedError

    @abstractmethod
    def sample(self, draws: Draws) -> Callable[[], Sampled]:
        """Samples from the last forward pass's logits. Returns a function that waits for the result."""

    def pooled(self, rows: int) -> Callable[[], NDArray[numpy.float32]]:
        """Returns a function that waits for a copy of the last forward pass's pooled vectors."""
        assert self.recording.pooled
        self.flush()
        vectors = self.buffers[self.recording.pooled][:rows].cpu().numpy().copy()
        return lambda: vectors

    def copy_rows(self, buffer: Buffer, rows: list[int]) -> NDArray[numpy.float32]:
        """Waits for the last forward pass, and returns these rows of a buffer."""
        self.flush()
        tensor = self.buffers[buffer]
        if tensor.is_cpu and tensor.dtype == torch.float32:  # torch would start its own threads for the copy
            return tensor.numpy()[rows]
        return tensor[rows].float().cpu().numpy()

    @property
    def logits(self) -> Tensor:
        assert self.recording.logits
        return self.buffers[self.recording.logits]

    def flush(self) -> None:  # noqa: B027
        """Starts any work that was deferred so that a whole step could run in one call."""

    def reset(self) -> None:
        """Drops or waits for whatever is left of the last step, which may have failed."""
        self.resources.wait_for_device()

    def grow_cache(self, blocks: int) -> None:  # noqa: B027
        """Grows the KV cache to `blocks`, up to its planned size. A failure keeps the slabs added so far."""

    def free_cache(self) -> None:
        """Gives back the KV cache's memory, whose content is lost. It grows again as it did after loading."""
        self.reset()
        self.slabs.free()

    def set_adapter(self, slot: int, packed: Packed) -> None:
        """Loads an adapter into the slot that spans refer to it by. An empty `packed` clears the slot."""
        raise NotImplementedError

    def rewrite(self, matrices: list[Matrix]) -> None:
        """Reads these matrices and every vector again, in place."""
        self.reset()
        for vector, tensor in self.vectors.items():
            tensor.copy_(vector.read())

    def weights_on_host(self) -> HostWeights:
        return {vector: tensor.cpu() for vector, tensor in self.vectors.items()}

    def close(self) -> None:
        self.resources.close()

    def _drop_references(self) -> None:
        # The traceback of a failed step can keep this object alive for as long as a caller keeps the error.
        self.__dict__ = {"resources": self.resources}
