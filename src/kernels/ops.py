"""The kernel interface. A model records these ops once, and a back end replays them every step.

An op is plain data: a buffer is only a shape, and a weight is only a way to read it. So a recording can be measured
before any weight is loaded. Row counts come from the step.

The native and Triton kernels are batch-invariant: the order in which an output element is summed depends only on its
token and position, never on the batch, the chunk or the number of threads.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from .step import MAX_DRAFTS
from .storage import Pages, State
from .weights import Matrix, Vector

Activation: TypeAlias = Literal[
    "none", "silu", "gelu_tanh", "sigmoid", "soft_cap", "relu2", "clamped_swiglu", "gelu", "clamped_silu"
]
Lookup: TypeAlias = Literal["token", "position", "part", "index"]
ScanRule: TypeAlias = Literal["delta", "channel_delta", "mamba2"]
Scoring: TypeAlias = Literal["softmax", "sigmoid", "sqrtsoftplus"]
Pooling: TypeAlias = Literal["first", "mean", "max", "last"]
SWIGLU_SLOPE = 1.702
MAX_HEAD = 576  # elements in a query, key or value
MAX_SCAN_KEY = 256
MAX_TAPS = 16  # the longest convolution kernel
MAX_NGRAM = 8
MAX_STREAMS = 8
MAX_INDEX_HEADS, MAX_INDEX_KEY, MAX_INDEX_BUDGET = 64, 256, 4096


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
    `second_part` on, and 0 before. Looked up by index, a row of out is the entries that a row of `indices` lists.
    """

    out: Buffer
    table: Matrix
    scale: float = 1.0
    by: Lookup = "token"
    indices: Buffer | None = None


@dataclass(eq=False)
class HashNgrams:
    """Each column of out is a table index for the n-gram that ends at the token.

        out = offset + (the XOR over i < length of multipliers[i] * token[t - i]) % size

    `constants` is int64: the multipliers, and then a length, a size and an offset for each column. A token before the
    start, or before the latest earlier `separator`, counts as the separator. The state is the last tokens plus one.
    """

    out: Buffer
    state: State
    constants: Vector
    separator: int

    @property
    def longest(self) -> int:
        return self.state.shape[0] + 1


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
    "clamped_silu" is silu(g) * v, with the same limits.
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
class Rotate:
    """Applies RoPE in place to each head of `size` elements of x, pairing neighbours from element `first` on."""

    x: Buffer
    angles: Buffer
    size: int
    first: int = 0
    inverse: bool = False


@dataclass(eq=False)
class Mix:
    """Mixes residual streams, which are runs of `size` columns. With `add`, the result is added to out.

        out[j] = scale * the sum over i, first to last, of weights[column + i * (the streams in out) + j] * x[i]

    Without `weights`, each weight is 1.
    """

    out: Buffer
    x: Buffer
    size: int
    weights: Buffer | None = None
    column: int = 0
    scale: float = 1.0
    add: bool = False


@dataclass(eq=False)
class StreamWeights:
    """Turns a float32 row of x, in place, into the weights of manifold-constrained hyper-connections (mHC).

    The row has up to three parts, each of which is multiplied by its entry of `scales` before `biases` is added:

        `streams` weights that make a block's input     sigmoid(y) + eps
        as many that spread its output                  2 sigmoid(y)
        a [streams, streams] matrix that mixes them     softmax by row + eps, then Sinkhorn's normalization

    That divides by column sums and by row sums in turn, `iterations` times by columns. Each sum has eps added.
    """

    x: Buffer
    scales: Vector
    biases: Vector
    streams: int
    iterations: int
    eps: float


@dataclass(eq=False)
class Similarity:
    """For each column of out, g = x . y / sqrt(size) over one run of x and y. out = sigmoid(sign(g) * sqrt(|g|)).

    Under the root, |g| is at least SIMILARITY_FLOOR.
    """

    out: Buffer
    x: Buffer
    y: Buffer


SIMILARITY_FLOOR = 1e-6


@dataclass(eq=False)
class Gate:
    """out = x * activation(gate), or with `add`, out += that. Each column of a narrower gate serves a run of x.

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
    In pages with a stride, only the last token of each group writes.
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
class Compress:
    """Pools each group of `stride` positions, by channel. A token's row of out pools its group up to itself.

    The weights are softmax(scores + biases[position % stride]) over the group, and without either it is a mean. If x is
    twice as wide as out, groups overlap: one pools the first halves of the group before it, and its own second halves.
    The state is the running softmax's maximum, denominator and numerator, for this group and then for the next.
    """

    out: Buffer
    x: Buffer
    state: State
    stride: int
    scores: Buffer | None = None
    biases: Vector | None = None

    @property
    def overlaps(self) -> bool:
        return self.x.width > self.out.width


@dataclass(eq=False)
class Select:
    """An indexer: each token chooses the `budget` entries of the pages that score highest. Ties go to the earlier.

        score = the sum over heads of weights * relu(query . entry)

    A row of `chosen` gets their count, and then their numbers in order. If the op `expands`, it lists the positions in
    each chosen group instead, and then all those after the last group that could be chosen, up to the token's own. With
    `stops_at_last_seen`, only groups that end by the step's `last_seen` can be, since a draft head has no later ones.
    """

    chosen: Buffer
    queries: Buffer
    weights: Buffer | None
    pages: Pages
    budget: int
    expands: bool = False
    stops_at_last_seen: bool = False

    @property
    def heads(self) -> int:
        return self.queries.width // self.pages.key_size

    @staticmethod
    def width(budget: int, expansion: int) -> int:
        """Returns the width of `chosen`, where each entry stands for `expansion` numbers."""
        return 1 + (budget + 1) * expansion + MAX_DRAFTS


@dataclass(eq=False)
class SparseAttention:
    """Each token attends to the entries of the pages that `Select` has `chosen`, or else to all that are complete.

    It also attends to its sliding window in `recent`, which comes last. Softmax runs online over fixed ranges of that
    list. The other fields are those of `Attention`.
    """

    out: Buffer
    qkv: Buffer
    pages: Pages
    heads: int
    scale: float
    chosen: Buffer | None = None
    recent: Pages | None = None
    sinks: Vector | None = None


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
    """Runs a recurrent `rule` a token at a time, so that the state is bit-identical under any chunking.

    A row of qkv is `key_heads` queries, as many keys, and a value for each head of the state S, which is
    [heads, key_size, value_size]. Consecutive heads share a query and a key. A row of gates is b and then a for
    each head. Both buffers are float32, and are overwritten.

        step = softplus(a + biases)
        S *= exp(-rates * step)

    The delta rule scales q and k to length 1, and then:

        S += outer(k, sigmoid(b) * (v - k . S))
        out = q . S / sqrt(key_size)

    "channel_delta" (Kimi's KDA) is the same, with an a and a bias for each of a head's key elements, which decay their
    own rows of S. With a negative `floor`, the decay is exp(floor * sigmoid(rates * (a + biases))) instead.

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
    rule: ScanRule = "delta"
    skips: Vector | None = None
    floor: float = 0.0


UNIT_LENGTH_EPS = 1e-6  # added to a query's or key's squared length


@dataclass(eq=False)
class Route:
    """Routes each token to its top-k experts: `chosen` gets them, best first, and `shares` their routing weights.

    The weights are `scoring` of the scores. Experts are ordered by weight plus bias, and ties go to the lower index.
    They form `groups`, of which only the best `top_groups` are eligible. A group is scored by the sum of its
    `group_leaders` best experts. `normalize` divides the shares by their sum plus eps. Last, the shares are multiplied
    by their experts' `scales`.

    `assigned` counts how often a fixed table lists each expert for the token. It then orders the experts alone, and
    multiplies their weights.
    """

    chosen: Buffer
    shares: Buffer
    scores: Buffer
    normalize: bool
    scoring: Scoring = "softmax"
    bias: Vector | None = None
    scales: Vector | None = None
    eps: float = 0.0
    groups: int = 1
    top_groups: int = 1
    group_leaders: int = 1
    assigned: Buffer | None = None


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
    Embed | HashNgrams | EmbedBag | ReadRows | WriteRows | Affine | Norm | Pool | Linear | HeadLinear | Copy | RopeTable
    | Rotate | Mix | StreamWeights | Similarity | Gate | WriteCache | Attention | Compress | Select | SparseAttention
    | Convolve | Scan | Route | Experts
)  # fmt: skip
