"""The kernel interface. A model records these operations once, and a back end replays them every step.

An operation is plain data: buffers by shape, weights by how to read them. So a recording can be measured
before any weight exists. Row counts come from the step.

One rule binds the native and Triton kernels: the order in which an output element is summed depends only
on its token and position, never on the batch, the chunk or the number of threads.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, TypeVar

from .weights import Matrix, Vector

Activation: TypeAlias = Literal["none", "silu", "gelu_tanh", "soft_cap"]
ACTIVATIONS: tuple[Activation, ...] = ("none", "silu", "gelu_tanh", "soft_cap")


@dataclass(eq=False)
class Buffer:
    """[rows, width] activations, with a row for each token, or for each token that needs logits.

    A wide buffer is float32 whatever the engine's dtype.
    """

    width: int
    wide: bool = False
    per_logit_row: bool = False


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_size: int


@dataclass(eq=False)
class Embed:
    """out = table[token] * scale, or with `by_position`, out += table[position]."""

    out: Buffer
    table: Matrix
    scale: float = 1.0
    by_position: bool = False


@dataclass(eq=False)
class Norm:
    """x += delta, if there is one; then out = normalize(x) * weight + bias.

    Root-mean-square, or a layer norm when `centered`. An `out` with logit rows takes only those tokens, and
    leaves x as it was.
    """

    out: Buffer
    x: Buffer
    delta: Buffer | None
    weight: Vector
    eps: float
    bias: Vector | None = None
    centered: bool = False


@dataclass(eq=False)
class Linear:
    """out = activation(x @ weight.T + bias), times the value half if the weight is gated.

    Each element is summed along the columns, first to last. "soft_cap" is cap * tanh(y / cap).
    """

    out: Buffer
    x: Buffer
    weight: Matrix
    activation: Activation = "none"
    cap: float = 0.0


@dataclass(eq=False)
class Angles:
    """out = scale * [cos(position * frequencies), sin(position * frequencies)]."""

    out: Buffer
    frequencies: Vector
    scale: float


@dataclass(eq=False)
class WriteCache:
    """Normalizes and rotates queries (in place) and keys, and writes keys and values to the cache.

    qkv is [tokens, (heads + 2 * kv_heads) * head_size]. Rotation pairs element i of a head with element
    i + angles.width / 2. An int8 cache has one scale for each token and head.
    """

    qkv: Buffer
    layer: int
    heads: int
    angles: Buffer | None = None
    query_norm: Vector | None = None
    key_norm: Vector | None = None
    eps: float = 0.0


@dataclass(eq=False)
class Attention:
    """Causal attention of each token over its request's cache, its own step's tokens included.

    A score is cap * tanh(q . k * scale / cap), less slope * distance. A token sees the last `window`
    positions, itself among them. Softmax runs online over fixed spans of absolute positions.
    """

    out: Buffer
    qkv: Buffer
    layer: int
    heads: int
    scale: float
    window: int = 0
    cap: float = 0.0
    slopes: Vector | None = None


@dataclass(eq=False)
class Experts:
    """out = the sum, over each token's top_k experts, of softmax(router)[e] * down[e](up[e](x)).

    Ties go to the lower expert, and no token is dropped. `normalize` rescales the chosen weights to sum to 1.
    """

    out: Buffer
    x: Buffer
    router: Buffer
    up: list[Matrix]
    down: list[Matrix]
    top_k: int
    normalize: bool
    activation: Activation


@dataclass(eq=False)
class SumShards:
    """x = the sum of every rank's x, in rank order. It ends a segment of the recording."""

    x: Buffer


Kernel: TypeAlias = Embed | Norm | Linear | Angles | WriteCache | Attention | Experts
_Part = TypeVar("_Part", Buffer, Matrix, Vector)


@dataclass
class Recording:
    """A model's forward pass. Ranks other than the first compute no logits."""

    cache: CacheShape
    logits: Buffer
    ops: list[Kernel | SumShards] = field(default_factory=list)

    def parts(self, kind: type[_Part]) -> list[_Part]:
        """Every buffer, matrix or vector that the operations use, once each."""
        return list(dict.fromkeys(part for part in self._everything() if isinstance(part, kind)))

    def _everything(self) -> Iterator[object]:
        yield self.logits
        for op in self.ops:
            for value in vars(op).values():
                for part in value if isinstance(value, list) else [value]:
                    yield part
                    if isinstance(part, Matrix):
                        yield part.bias

    def segments(self) -> list[tuple[list[Kernel], Buffer | None]]:
        """Runs of kernels, each with the buffer to sum over the ranks after it."""
        segments: list[tuple[list[Kernel], Buffer | None]] = []
        kernels: list[Kernel] = []
        for op in self.ops:
            if isinstance(op, SumShards):
                segments.append((kernels, op.x))
                kernels = []
            else:
                kernels.append(op)
        return [*segments, (kernels, None)]
