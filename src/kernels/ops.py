"""The kernel interface. A model records these ops once, and a back end replays them every step.

An op is plain data: a buffer is only a shape, and a weight is only a way to read it. So a recording can be measured
before any weight is loaded. Row counts come from the step.

The native and Triton kernels are batch-invariant: the order in which an output element is summed depends only on its
token and position, never on the batch, the chunk or the number of threads.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from .storage import Pages, State, Storage
from .weights import MAX_HEAD_RANKS, MAX_RANKS, Matrix, Vector

Activation: TypeAlias = Literal["none", "silu", "gelu_tanh", "sigmoid", "soft_cap", "relu2", "clamped_swiglu", "gelu"]
Lookup: TypeAlias = Literal["token", "position", "part"]
Pooling: TypeAlias = Literal["first", "mean", "max", "last"]
SWIGLU_SLOPE = 1.702
MAX_HEAD = 576  # elements in a query, key or value
MAX_SCAN_KEY = 256
MAX_TAPS = 8  # the longest convolution kernel


@dataclass(eq=False)
class Buffer:
    """[rows, width] activations, with a row for each token, or for each token that needs logits.

    An `fp32` buffer is float32 whatever the engine's dtype, and an `indices` buffer is int32. A buffer with a fixed
    number of `rows` is a table, which keeps its values between steps. `ReadRows` and `WriteRows` reach it.
    """

    width: int
    fp32: bool = False
    per_logit_row: bool = False
    indices: bool = False
    rows: int = 0


@dataclass(eq=False)
class Embed:
    """out = table[token] * scale. Looked up `by` position or part, the scaled entry is added to out instead.

    An index past the table's end reads its last entry. A token's part (BERT's token type) is 1 from its span's
    `second_part` on, and 0 before.
    """

    out: Buffer
    table: Matrix
    scale: float = 1.0
    by: Lookup = "token"


@dataclass(eq=False)
class EmbedBag:
    """out += a weighted sum of `count` rows of a table, added first to last.

    From `column` on, a row of x has their indices and then their weights. Both buffers are float32.
    """

    out: Buffer
    x: Buffer
    table: Vector
    column: int
    count: int


@dataclass(eq=False)
class ReadRows:
    """out = scale * the sum of `terms` consecutive runs of out.width elements of a table, or with `add`, out += that.

    The runs begin at element stride * (the token's table row) + column. A token with no table row is left as it is.
    """

    out: Buffer
    table: Buffer
    stride: int
    column: int = 0
    terms: int = 1
    scale: float = 1.0
    add: bool = False


@dataclass(eq=False)
class WriteRows:
    """Each token's row of the table = the first columns of x. A token with no table row writes nothing."""

    table: Buffer
    x: Buffer


@dataclass(eq=False)
class Affine:
    """out = (the first columns of x + shift) * scale, clamped to the scalars `low` and `high`. Clamping keeps a NaN."""

    out: Buffer
    x: Buffer
    shift: Vector | None = None
    scale: Vector | None = None
    low: Vector | None = None
    high: Vector | None = None


@dataclass(eq=False)
class Norm:
    """x = (x + delta * delta_scale) * rescale, if there is a delta; then out = normalize(x) * weight + bias.

    The norm is RMSNorm, or LayerNorm when `centered`. With no weight, out = x. A norm that `gathers` computes only
    the tokens that need logits, and leaves x unchanged.
    """

    out: Buffer
    x: Buffer
    delta: Buffer | None
    weight: Vector | None
    eps: float
    bias: Vector | None = None
    centered: bool = False
    delta_scale: float = 1.0
    rescale: Vector | None = None  # a scalar

    @property
    def gathers(self) -> bool:
        return self.out.per_logit_row and not self.x.per_logit_row


@dataclass(eq=False)
class Pool:
    """Each logit row of out pools the rows of its span in x. A mean adds them from first to last."""

    out: Buffer
    x: Buffer
    mode: Pooling


@dataclass(eq=False)
class Linear:
    """out = activation(x @ weight.T + bias), times the value half if the weight is gated.

    Each element is summed along K, from first to last. "soft_cap" is cap * tanh(y / cap).
    "clamped_swiglu" is g * sigmoid(SWIGLU_SLOPE * g) * (v + 1), with g at most cap, and v within cap of zero.
    """

    out: Buffer
    x: Buffer
    weight: Matrix
    activation: Activation = "none"
    cap: float = 0.0


@dataclass(eq=False)
class HeadLinear:
    """A matmul for each head: a row of x is split evenly among the heads, and each has its own weight."""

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
    """out = scale * [cos(position * frequencies), sin(position * frequencies)].

    With `axes`, each frequency takes the token's position along the axis that is given for it (multimodal RoPE).
    """

    out: Buffer
    frequencies: Vector
    scale: float
    axes: Vector | None = None


@dataclass(eq=False)
class Gate:
    """out = x * activation(gate), or with `add`, out += that. A gate of width 1 serves the whole row.

    With a `norm`, each `group` columns of x are first RMS-normalized and multiplied by that weight, which
    is as long as one group or as the whole row.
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
    """Applies QK norm and RoPE to queries (in place) and keys, and writes keys and values to the KV cache.

    A row of qkv is `heads` queries, then the keys, then the values unless they are latent. In a layer that shares
    another's pages, it holds only queries. RoPE pairs element i of a head with element i + angles.width / 2. Queries
    are scaled by 1 + growth * log(1 + position // period). An int8 KV cache has one scale for each token and head.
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
    """Each token attends to its request's pages, which include the tokens of the current step.

    A row of qkv begins with the queries. A score is cap * tanh(q . k * scale / cap), minus slope * distance (ALiBi).
    Softmax runs online over fixed ranges of absolute positions. A head's sink is one more score, with no value.

    Attention is causal unless `bidirectional`, which sees to the end of the span. Then `reach` limits how far a token
    sees each way, and `biases` is a [heads, 2 n] table of relative position biases: a score gains the entry n + key -
    query. n is a whole number of pages, and at least the context length.

    With `whole_images`, a token sees as far as the step's `last_seen` says, which for an image's token is the image's
    end. A sliding window still limits how far back it sees.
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
    whole_images: bool = False

    @property
    def biases_a_head(self) -> int:
        return self.biases.size // self.heads if self.biases else 0


@dataclass(eq=False)
class Convolve:
    """out[t] = activation(bias + the sum over j of weight[j] * x[t - taps + 1 + j]), by channel, oldest first.

    weight is [taps, channels]. The state holds the inputs just before the span: [taps - 1, channels].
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
    """Runs the gated delta rule or Mamba-2 a token at a time, so that the state is bit-identical under any chunking.

    A row of qkv is `key_heads` queries, as many keys, and a value for each head of the state S, which is
    [heads, key_size, value_size]. Consecutive heads share a query and a key. A row of gates is b and then a for
    each head. Both buffers are float32, and are overwritten.

        step = softplus(a + biases)
        S *= exp(-rates * step)

    The delta rule scales q and k to length 1, and then:

        S += outer(k, sigmoid(b) * (v - k . S))
        out = q . S / sqrt(key_size)

    Mamba-2 has `skips`, and ignores b:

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
    """Routes each token to its top-k experts: `chosen` gets them, best first, and `shares` their routing weights.

    The weights are softmax(scores), or sigmoid(scores). Experts are ordered by weight plus bias, and ties go to the
    lower index. They form `groups`, of which only the best `top_groups` are eligible. A group is scored by the sum of
    its `group_leaders` best experts. `normalize` divides the shares by their sum plus eps. Last, the shares are
    multiplied by their experts' `scales`.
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
    """x = the sum of x over the tensor parallel ranks, in rank order. This op ends a segment of the recording."""

    x: Buffer


Kernel: TypeAlias = (
    Embed | EmbedBag | ReadRows | WriteRows | Affine | Norm | Pool | Linear | HeadLinear | Copy | RopeTable | Gate
    | WriteCache | Attention | Convolve | Scan | Route | Experts
)  # fmt: skip
_Part = TypeVar("_Part", Buffer, Matrix, Vector)


class ExpertSizes(NamedTuple):
    """The largest sizes among a model's mixture-of-experts layers, which all share one scratch area."""

    experts: int
    top_k: int
    hidden: int
    width: int


@dataclass
class Recording:
    """A model's forward pass, which ends in `logits`, `pooled` vectors, or both. Only rank 0 has these outputs.

    A recording that works on images has `inputs`, into which each step copies the rows that its spans bring. A vision
    encoder's ops are divided into `stages`, of which a step runs one.
    """

    logits: Buffer | None = None
    ops: list[Kernel | SumShards] = field(default_factory=list)
    pooled: Buffer | None = None
    inputs: Buffer | None = None
    stages: list[int] = field(default_factory=list)  # the index of each stage's first op

    @property
    def logit_count(self) -> int:
        """The number of logits in a row, or 0 if the model has none."""
        return self.logits.width if self.logits else 0

    @property
    def bidirectional(self) -> bool:
        """Whether any attention is bidirectional. If so, a text must be one span, and can't share a prefix."""
        return any(isinstance(op, Attention) and op.bidirectional for op in self.ops)

    def storage(self) -> list[Storage]:
        """Lists the pages and states that the ops keep between steps, once each."""
        named = (value for op in self.ops for value in vars(op).values() if isinstance(value, Pages | State))
        return list(dict.fromkeys(named))

    def expert_sizes(self) -> ExpertSizes | None:
        layers = [(len(op.up), op.top_k, op.up[0].outputs, op.out.width) for op in self.ops if isinstance(op, Experts)]
        return ExpertSizes(*map(max, zip(*layers))) if layers else None

    def last_cache_write(self) -> Kernel | None:
        """Returns the last op that writes the KV cache or a state. After it, only rows that need logits matter.

        The result is None if every row matters to the end.
        """
        if self.bidirectional or self.stages or any(isinstance(op, Pool) for op in self.ops):
            return None
        for op in reversed(self.ops):
            if isinstance(op, Convolve | Scan) or (isinstance(op, WriteCache) and op.written_heads):
                return op
        return None

    def buffers_across(self, cut: Kernel) -> list[Buffer]:
        """Lists the per-token buffers that are used both up to `cut` and after it."""
        at = self.ops.index(cut) + 1
        before, after = (Recording(None, ops).parts(Buffer) for ops in (self.ops[:at], self.ops[at:]))
        return [each for each in after if each in before and not each.per_logit_row and each is not self.inputs]

    def parts(self, kind: type[_Part]) -> list[_Part]:
        """Lists every buffer, matrix or vector that the ops use, once each."""
        return list(self.copies(kind))

    def stacks(self) -> list[list[Matrix]]:
        """Groups the matrices as the ops take them, in a list or alone, in the order of their first use."""
        values = (value for op in self.ops for value in vars(op).values() if isinstance(value, list | Matrix))
        lists = (value if isinstance(value, list) else [value] for value in values)
        return list({matrices[0]: matrices for matrices in lists}.values())

    def adaptable(self) -> dict[Matrix, int]:
        """Maps each matrix that an adapter may update to the highest LoRA rank that it takes."""
        plain = (op.weight for op in self.ops if isinstance(op, Linear) and not op.out.per_logit_row)
        by_head = (weight for op in self.ops if isinstance(op, HeadLinear) for weight in op.weights)
        return dict.fromkeys(plain, MAX_RANKS) | dict.fromkeys(by_head, MAX_HEAD_RANKS)

    def copies(self, kind: type[_Part]) -> dict[_Part, int]:
        """Counts each part. In a recording made only for planning, one matrix stands for a layer's experts or heads."""
        return {part: count for part, count in self._part_counts.items() if isinstance(part, kind)}

    @cached_property
    def _part_counts(self) -> dict[object, int]:
        found: dict[object, int] = {self.logits: 1, self.pooled: 1}
        for op in self.ops:
            for value in vars(op).values():
                for part, count in Counter(value).items() if isinstance(value, list) else [(value, 1)]:
                    found[part] = count
                    if isinstance(part, Matrix):
                        found[part.bias] = count
        return found

    def segments(self) -> list[tuple[list[Kernel], Buffer | None]]:
        """Splits the ops at each stage or `SumShards`, pairing each run of kernels with any buffer to sum after it."""
        segments: list[tuple[list[Kernel], Buffer | None]] = []
        kernels: list[Kernel] = []
        for index, op in enumerate(self.ops):
            if index in self.stages[1:]:
                segments.append((kernels, None))
                kernels = []
            if isinstance(op, SumShards):
                segments.append((kernels, op.x))
                kernels = []
            else:
                kernels.append(op)
        return [*segments, (kernels, None)]
