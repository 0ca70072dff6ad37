"""Decides which weights stay in host memory when a GPU has no room for them all."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..sizes import format_size
from . import ops
from .recording import Recording
from .weights import Matrix

_BUS_BYTES_PER_SECOND = 25e9  # PCIe 4.0 with 16 lanes


@dataclass
class Placement:
    """`offloaded` maps a stack's first matrix to the number of the stack's matrices that are in host memory."""

    offloaded: dict[Matrix, int] = field(default_factory=dict)
    bytes_by_kind: dict[str, int] = field(default_factory=dict)
    staging_bytes: int = 0  # device memory for the two layers that are being copied in
    bytes_per_token: float = 0  # the bus traffic for one request, if all experts are equally likely

    @property
    def host_bytes(self) -> int:
        return sum(self.bytes_by_kind.values())

    @property
    def freed_bytes(self) -> int:
        return self.host_bytes - self.staging_bytes

    def describe(self) -> str:
        parts = " and ".join(f"{format_size(size)} of {kind}" for kind, size in self.bytes_by_kind.items())
        speed = "That costs almost no speed."
        if self.bytes_per_token:
            speed = (
                f"About {format_size(int(self.bytes_per_token))} cross the bus for a token, so expect at most "
                f"{_BUS_BYTES_PER_SECOND / self.bytes_per_token:,.1f} tokens a second for one request on PCIe 4.0, and "
                "more in all for many at once."
            )
        return f"The weights don't all fit on the device, so {parts} stay in host memory. {speed}"


def place(recording: Recording, size_of: Callable[[Matrix], int], excess: int) -> Placement:
    """Frees at least `excess` bytes if it can, starting with the weights that a token reads least of."""
    placement = Placement()
    if excess <= 0:
        return placement
    for kind, stacks, share_used in _candidates(recording, size_of):
        for first, count in stacks:
            offloaded = placement.offloaded[first] = placement.offloaded.get(first, 0) + count
            size = size_of(first)
            placement.bytes_by_kind[kind] = placement.bytes_by_kind.get(kind, 0) + count * size
            placement.bytes_per_token += share_used * count * size
            if share_used:
                placement.staging_bytes = max(placement.staging_bytes, 2 * offloaded * size)
        if placement.freed_bytes >= excess:
            break
    return placement


def _candidates(
    recording: Recording, size_of: Callable[[Matrix], int]
) -> Iterator[tuple[str, list[tuple[Matrix, int]], float]]:
    """Yields the weights to offload together, and the share of them that a token reads. Tied embeddings stay."""
    tables = {op.table: None for op in recording.ops if isinstance(op, ops.Embed) and op.by in ("token", "index")}
    dense = {op.weight: 1 for op in recording.ops if isinstance(op, ops.Linear)}
    for table in sorted(tables, key=size_of, reverse=True):
        if table not in dense:
            yield "embeddings", [(table, 1)], 0
    mixtures = [op for op in recording.ops if isinstance(op, ops.Experts)]
    one_of_each = [(side[0], 1) for op in mixtures for side in (op.up, op.down)]
    for _ in mixtures[0].up if mixtures else ():
        yield "experts", one_of_each, mixtures[0].top_k / len(mixtures[0].up)
    layers = {op.weight: None for op in recording.ops if isinstance(op, ops.Linear) and not op.out.per_logit_row}
    for weight in sorted(layers, key=size_of, reverse=True):
        yield "dense layers", [(weight, 1)], 1
