"""The kernel interface. A model records these operations once, and a back end replays them every step.

An operation is plain data: buffers by shape, weights by how to read them. So a recording can be measured
before any weight exists. Row counts come from the step.

One rule binds the native and Triton kernels: the order in which an output element is summed depends only
on its token and position, never on the batch, the chunk or the number of threads.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeAlias, TypeVar

from .storage import Pages, State, Storage
from .weights import MAX_HEAD_RANKS, MAX_RANKS, Matrix, Vector

Activation: TypeAlias = Literal["none", "silu", "gelu_tanh", "sigmoid", "soft_cap", "relu2", "clamped_swiglu", "gelu"]
Lookup: TypeAlias = Literal["token", "position", "part"]
Pooling: TypeAlias = Literal["first", "mean", "max", "last"]
SWIGLU_SLOPE = 1.702
MAX_HEAD = 576  # elements in a query, key or value
MAX_SCAN_KEY = 256
MAX_TAPS = 8  # of a convolution


@dataclass(eq=False)
class Buffer:
    """[rows, width] activations, with a row for each token, or for each token that needs logits.

    A wide buffer is float32 whatever the engine's dtype, and one of indices is int32.
    """

    width: int
    fp32: bool = False
    per_logit_row: bool = False
    indices: bool = False


@dataclass(eq=False)
class Embed:
    """out = table[token] * scale. By anything else, out += its entry, or the table's last if there is no such one.

    A token's part is 1 from its span's `second_part` on, and 0 before.
    """

    out: Buffer
    table: Matrix
    scale: float = 1.0
    by: Lookup = "token"


@dataclass(eq=False)
class Norm:
    """x = (x + delta * delta_scale) * rescale, if there is a delta; then out = normalize(x) * weight + bias.

    Root-mean-square, or a layer norm when `centered`. With no weight, out = x. One that `gathers` takes only the
    tokens that need logits, and leaves x as it was.
    """

    out: Buffer
    x: Buffer
    delta: Buffer | None
    weight: Vector | None
    eps: float
    bias: Vector | None = None
    centered: bool = False
    delta_scale: float = 1.0
    rescale: Vector | None = None  # one number

    @property
    def gathers(self) -> bool:
        return self.out.per_logit_row and not self.x.per_logit_row


@dataclass(eq=False)
class Pool:
    """Each logit row of out sums up the rows of its span in x. A mean adds them first to last."""

    out: Buffer
    x: Buffer
    mode: Pooling


@dataclass(eq=False)
class Linear:
    """out = activation(x @ weight.T + bias), times the value half if the weight is gated.

    Each element is summed along the columns, first to last. "soft_cap" is cap * tanh(y / cap).
    "clamped_swiglu" is g * sigmoid(SWIGLU_SLOPE * g) * (v + 1), with g at most cap, and v within cap of zero.
    """

    out: Buffer
    x: Buffer
    weight: Matrix
    activation: Activation = "none"
    cap: float = 0.0


@dataclass(eq=False)
class HeadLinear:
    """A row of x is a run of columns for each head, and each run has a weight of its own."""

    out: Buffer
    x: Buffer
    weights: list[Matrix]


@dataclass(eq=False)
class Copy:
    """Consecutive runs of `size` columns of x, from `source` on, go to columns `start`, `start + step`... of out."""

    out: Buffer
    x: Buffer
    size: int
    source: int = 0
    start: int = 0
    runs: int = 1
    step: int = 0


@dataclass(eq=False)
class RopeTable:
    """out = scale * [cos(position * frequencies), sin(position * frequencies)]."""

    out: Buffer
    frequencies: Vector
    scale: float


@dataclass(eq=False)
class Gate:
    """out = x * activation(gate), or with `add`, out += that. A gate of width 1 serves the whole row.

    With a `norm`, each `group` columns of x are first root-mean-square normalized, and multiplied by it. It is
    as long as a group, or as the row.
    """

    out: Buffer
    x: Buffer
    gate: Buffer | None
    activation: Activation = "none"
    norm: Vector | None = None
    group: int = 0
    eps: float = 0.0
    add: bool = False


@dataclass(eq=False)
class WriteCache:
    """Normalizes and rotates queries (in place) and keys, and writes keys and values to the cache.

    A row of qkv is `heads` queries, then the keys, then the values unless they are latent. It is only queries in
    a layer that shares another's pages. Rotation pairs element i of a head with element i + angles.width / 2.
    Queries grow by 1 + growth * log(1 + position // period). An int8 cache has one scale for each token and head.
    """

    qkv: Buffer
    pages: Pages
    heads: int
    angles: Buffer | None = None
    query_norm: Vector | None = None
    key_norm: Vector | None = None
    eps: float = 0.0
    normalizes_values: bool = False
    growth: float = 0.0
    period: int = 1

    @property
    def written_heads(self) -> int:
        return 0 if self.qkv.width == self.heads * self.pages.key_size else self.pages.kv_heads


@dataclass(eq=False)
class Attention:
    """Attention of each token over its request's pages, its own step's tokens included.

    A row of qkv begins with the queries. A score is cap * tanh(q . k * scale / cap), less slope * distance.
    Softmax runs online over fixed ranges of absolute positions. A head's sink is one more score, with no value.

    It is causal unless it `bidirectional`, to the end of its span. Then a `reach` is how far it sees each way, and
    `biases` is [heads, 2 n]: a score gains the entry n + key - query. n is whole pages, and at least the context.
    """

    out: Buffer
    qkv: Buffer
    pages: Pages
    heads: int
    scale: float
    cap: float = 0.0
    slopes: Vector | None = None
    sinks: Vector | None = None
    bidirectional: bool = False
    reach: int = 0
    biases: Vector | None = None

    @property
    def biases_a_head(self) -> int:
        return self.biases.size // self.heads if self.biases else 0


@dataclass(eq=False)
class Convolve:
    """out[t] = activation(bias + the sum over j of weight[j] * x[t - taps + 1 + j]), by channel, oldest first.

    weight is [taps, channels]. The state is the inputs before the span: [taps - 1, channels].
    """

    out: Buffer
    x: Buffer
    state: State
    weight: Vector
    activation: Activation
    bias: Vector | None = None

    @property
    def taps(self) -> int:
        return self.state.shape[0] + 1


@dataclass(eq=False)
class Scan:
    """The gated delta rule or Mamba-2, a token at a time, so that a state's bits don't depend on where spans end.

    A row of qkv is `key_heads` queries, as many keys, and a value for each head of the state S, which is
    [heads, key_size, value_size]. Consecutive heads share a query and a key. A row of gates is b and then a for
    each head. Both buffers are wide, and are overwritten.

        step = softplus(a + biases)
        S *= exp(-rates * step)

    The delta rule scales q and k to length 1, and then:

        S += outer(k, sigmoid(b) * (v - k . S))
        out = q . S / sqrt(key_size)

    Mamba-2 has `skips`, and no use for b:

        S += outer(k, step * v)
        out = q . S + skips * v
    """

    out: Buffer
    qkv: Buffer
    gates: Buffer
    state: State
    key_heads: int
    rates: Vector
    biases: Vector
    skips: Vector | None = None


UNIT_LENGTH_EPS = 1e-6  # added to a query's or key's squared length


@dataclass(eq=False)
class Route:
    """chosen = each token's best experts, best first, and shares = their weights: softmax(scores), or their sigmoids.

    An expert ranks by its weight plus its bias, and ties go to the lower one. Experts form `groups`, of which only
    the best `top_groups` are open. A group ranks by the sum of its `group_leaders` best experts. `normalize` divides
    the shares by their sum plus eps. Last, they are multiplied by their experts' `scales`.
    """

    chosen: Buffer
    shares: Buffer
    scores: Buffer
    normalize: bool
    sigmoid: bool = False
    bias: Vector | None = None
    scales: Vector | None = None
    eps: float = 0.0
    groups: int = 1
    top_groups: int = 1
    group_leaders: int = 1


@dataclass(eq=False)
class Experts:
    """out = the sum, over each token's chosen experts e, of its share * down[e](up[e](x)). No token is dropped."""

    out: Buffer
    x: Buffer
    chosen: Buffer
    shares: Buffer
    up: list[Matrix]
    down: list[Matrix]
    activation: Activation
    cap: float = 0.0

    @property
    def top_k(self) -> int:
        return self.chosen.width


@dataclass(eq=False)
class SumShards:
    """x = the sum of every rank's x, in rank order. It ends a segment of the recording."""

    x: Buffer


Kernel: TypeAlias = (
    Embed | Norm | Pool | Linear | HeadLinear | Copy | RopeTable | Gate
    | WriteCache | Attention | Convolve | Scan | Route | Experts
)  # fmt: skip
_Part = TypeVar("_Part", Buffer, Matrix, Vector)


@dataclass
class Recording:
    """A model's forward pass, which ends in logits, in `pooled` vectors, or in both. Only the first rank has them."""

    logits: Buffer | None = None
    ops: list[Kernel | SumShards] = field(default_factory=list)
    pooled: Buffer | None = None

    @property
    def logit_count(self) -> int:
        """In a row."""
        return self.logits.width if self.logits else 0

    @property
    def bidirectional(self) -> bool:
        """If so, a text must be one span, and has no prefix to share."""
        return any(isinstance(op, Attention) and op.bidirectional for op in self.ops)

    def storage(self) -> list[Storage]:
        """All that the operations keep between steps, once each."""
        named = (value for op in self.ops for value in vars(op).values() if isinstance(value, Pages | State))
        return list(dict.fromkeys(named))

    def last_to_keep(self) -> Kernel | None:
        """After this operation, a row that yields no logits affects nothing. None, if every row counts to the end."""
        if self.bidirectional or any(isinstance(op, Pool) for op in self.ops):
            return None
        for op in reversed(self.ops):
            if isinstance(op, Convolve | Scan) or (isinstance(op, WriteCache) and op.written_heads):
                return op
        return None

    def buffers_across(self, cut: Kernel) -> list[Buffer]:
        """Those with a row for each token, that are used both up to this operation and after it."""
        at = self.ops.index(cut) + 1
        before, after = (Recording(None, ops).parts(Buffer) for ops in (self.ops[:at], self.ops[at:]))
        return [buffer for buffer in after if buffer in before and not buffer.per_logit_row]

    def parts(self, kind: type[_Part]) -> list[_Part]:
        """Every buffer, matrix or vector that the operations use, once each."""
        return list(self.copies(kind))

    def stacks(self) -> list[list[Matrix]]:
        """The matrices as the operations take them, in a list or by themselves, in the order of their first use."""
        values = (value for op in self.ops for value in vars(op).values() if isinstance(value, list | Matrix))
        lists = (value if isinstance(value, list) else [value] for value in values)
        return list({matrices[0]: matrices for matrices in lists}.values())

    def adaptable(self) -> dict[Matrix, int]:
        """The matrices that an adapter may add to, each with the most ranks that it takes."""
        plain = (op.weight for op in self.ops if isinstance(op, Linear) and not op.out.per_logit_row)
        by_head = (weight for op in self.ops if isinstance(op, HeadLinear) for weight in op.weights)
        return dict.fromkeys(plain, MAX_RANKS) | dict.fromkeys(by_head, MAX_HEAD_RANKS)

    def copies(self, kind: type[_Part]) -> dict[_Part, int]:
        """In a recording that only plans, one matrix stands for all the experts or heads of its layer."""
        return {part: count for part, count in self._everything.items() if isinstance(part, kind)}

    @cached_property
    def _everything(self) -> dict[object, int]:
        found: dict[object, int] = {self.logits: 1, self.pooled: 1}
        for op in self.ops:
            for value in vars(op).values():
                for part, count in Counter(value).items() if isinstance(value, list) else [(value, 1)]:
                    found[part] = count
                    if isinstance(part, Matrix):
                        found[part.bias] = count
        return found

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
