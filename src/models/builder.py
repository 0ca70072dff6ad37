"""The builder records one tensor parallel rank's part of a model.

It handles the embeddings, the residual stream, its norms and the LM head. The functions in `layers` record the blocks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

from ..errors import InvalidConfig
from ..kernels import ops
from ..kernels.ops import Activation, Buffer
from ..kernels.recording import Recording
from ..kernels.weights import Matrix, Vector
from ..sizes import ceil_div
from .checkpoints.matrices import Matrices, Piece, Role, whole
from .checkpoints.stored import Projection
from .config import ModelConfig
from .pooling import Pooling

Block: TypeAlias = Callable[[Buffer, int, str], object]  # takes the input, the layer's index and its weight prefix
_Item = TypeVar("_Item")
_Made = TypeVar("_Made")
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    ranks: int = 1

    def of(self, total: int, unit: int = 1) -> range:
        """Returns this rank's slice of `total`, in multiples of `unit`. Ranks differ by at most one unit."""
        units = ceil_div(total, unit)
        start, stop = (ceil_div(units * rank, self.ranks) * unit for rank in (self.rank, self.rank + 1))
        return range(start, min(stop, total))

    def at_least_one(self, total: int, what: str) -> range:
        """Works like `of`, for parts that can't be divided further."""
        if total < self.ranks:
            raise InvalidConfig(f"tensor_parallel={self.ranks} is more than the model's {total} {what}.")
        return self.of(total)

    def heads(self, heads: int, kv_heads: int) -> tuple[range, range]:
        """Returns this rank's query heads and KV heads. With fewer KV heads than ranks, each is replicated."""
        self.at_least_one(heads, "attention heads")
        group = heads // kv_heads
        if kv_heads >= self.ranks:
            own = self.of(kv_heads)
            return range(own.start * group, own.stop * group), own
        kv_head = self.rank * kv_heads // self.ranks
        peers = Shard(kv_head, kv_heads).of(self.ranks)
        within = Shard(self.rank - peers.start, len(peers)).of(group)
        return range(kv_head * group + within.start, kv_head * group + within.stop), range(kv_head, kv_head + 1)


class ImageInputs(NamedTuple):
    """How a decoder takes a vision encoder's features."""

    features: int = 1  # the first replaces a token's embedding, and the others are added after the first layers
    both_ways: bool = False  # whether an image's tokens attend to one another in both directions
    rope_sections: tuple[int, ...] = ()  # how many RoPE frequencies follow time, rows and columns


class _Head(NamedTuple):
    norm: str | None
    cap: float
    unit_rows: bool
    scale: float


class Builder:
    """An architecture calls a builder to record its forward pass.

    A block, such as attention or an MLP, hands its output to `end_block`. The next norm adds it to the residual stream.
    """

    def __init__(
        self,
        config: ModelConfig,
        matrices: Matrices,
        shard: Shard,
        context: int,
        pooling: Pooling | None = None,
        generates: bool = True,
        images: ImageInputs | None = None,
    ) -> None:
        self.images = images
        self.config = config
        self.pooling = pooling
        self.matrices = matrices
        self.tensors = matrices.formats.tensors
        self.shard = shard
        self.context = context
        self.width = config.count("hidden_size")
        self.layers = config.count("num_hidden_layers")
        self.vocabulary = config.count("vocab_size")
        self.heads = config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_size = config.count("head_dim") if config.get("head_dim") else self.width // self.heads
        if self.heads % self.kv_heads:
            raise config.error("num_key_value_heads", f"it must divide the {self.heads} attention heads")
        self.eps = config.number("rms_norm_eps")
        self.norm_offset = 0.0  # added to every norm's stored weight
        self.layer_norms = self.norm_biases = False
        self.delta_scale = 1.0  # multiplies every block's output
        self.recording = Recording(Buffer(self.vocabulary, fp32=True, per_logit_row=True) if generates else None)
        self.record: Callable[[ops.Kernel | ops.SumShards], None] = self.recording.ops.append
        self._buffers: dict[tuple[str, int], Buffer] = {}
        self._residual = Buffer(self.width, fp32=True)
        self._delta: Buffer | None = None
        self._rescale: Vector | None = None
        # An architecture sets these if its checkpoint has a multi-token prediction head, or if it takes an assistant.
        self.record_mtp_head: Callable[[], None] | None = None
        self.record_assistant: Callable[[Builder], None] | None = None

    @property
    def mlp_size(self) -> int:
        return self.config.count("intermediate_size")

    def each(self, items: Sequence[_Item], make: Callable[[_Item], _Made]) -> list[_Made]:
        """Maps `make` over experts or heads. Planning needs only sizes, so without weights it repeats the first."""
        return list(map(make, items)) if self.tensors.all else [make(items[0])] * len(items)

    def shape(self, name: str) -> tuple[int, ...] | None:
        tensor = self.tensors.all.get(name)
        return tensor.shape if tensor else None

    def ignore(self, *prefixes: str) -> None:
        """Marks tensors that a checkpoint may contain but the model doesn't need, so that they aren't reported."""
        self.tensors.used.update(name for name in self.tensors.all if name.startswith(prefixes))

    def has(self, name: str) -> bool:
        return name in self.tensors

    def buffer(self, role: str, width: int, fp32: bool = False, indices: bool = False) -> Buffer:
        """Returns the activation buffer for a role and width, which all layers reuse."""
        return self._buffers.setdefault((role, width), Buffer(width, fp32, indices=indices))

    def matrix(self, name: str, rows: int, columns: int, role: Role = "layer") -> Matrix:
        """Returns a whole layer that has no bias, and that every rank holds."""
        return self.matrices.join([whole(Projection(name, rows, columns))], role=role)

    def linear(
        self, role: str, x: Buffer, weight: Matrix, activation: Activation = "none", fp32: bool = False
    ) -> Buffer:
        out = self.buffer(role, weight.outputs, fp32)
        self.record(ops.Linear(out, x, weight, activation))
        return out

    def project(self, role: str, x: Buffer, pieces: list[Piece]) -> Buffer:
        """Records several projections of `x` as one matmul, or as one for each format if they are stored
        differently."""
        weights = [self.matrices.join(run) for run in self.matrices.group_by_format(pieces)]
        if len(weights) == 1:
            return self.linear(role, x, weights[0])
        out, start = self.buffer(role, sum(weight.rows for weight in weights)), 0
        for weight in weights:
            self.record(ops.Copy(out, self.linear("part", x, weight), weight.rows, start=start))
            start += weight.rows
        return out

    def summed(self, partial: Buffer) -> Buffer:
        if self.shard.ranks > 1:
            self.record(ops.SumShards(partial))
        return partial

    def end_block(self, partial: Buffer) -> None:
        """Ends a block with this rank's partial output, which is summed over the ranks."""
        self._delta = self.summed(partial)

    def end_whole_block(self, delta: Buffer) -> None:
        """Ends a block with an output that every rank already has in full."""
        self._delta = delta

    def take_output(self) -> Buffer:
        """Returns the latest block's output, which is then not added to the residual stream."""
        assert self._delta
        delta, self._delta = self._delta, None
        return delta

    @property
    def stream(self) -> Buffer:
        """The float32 residual stream, to which the latest block's output has not yet been added."""
        return self._residual

    def restart(self, stream: Buffer) -> None:
        self._residual, self._delta, self._rescale = stream, None, None

    def rescale(self, name: str) -> None:
        """Multiplies the residual stream by a stored scalar, after the latest block's output is added."""
        self._rescale = self.matrices.vector(name, 1)

    def activation(self, field: str) -> Activation:
        self.config.expect(field, *_ACTIVATIONS)
        return _ACTIVATIONS[self.config.get(field, "silu")]

    def table(self, name: str, width: int, unit_rows: bool = False) -> Matrix:
        """Returns a [vocabulary, width] matrix, such as the embedding table or the LM head."""
        layer = Projection(name, self.vocabulary, width, unit_rows=unit_rows)
        return self.matrices.join([whole(layer)], role="vocabulary")

    def embed(self, name: str, scale: float = 1.0) -> None:
        if self.config.get("tie_word_embeddings") and self.has("lm_head.weight") and not self.has(f"{name}.weight"):
            name = "lm_head"
        self._table_name = name
        self._table = self.table(name, self.width)
        self.embedding = ops.Embed(self._residual, self._table, scale)
        self.record(self.embedding)
        if self.images:
            self.recording.inputs = Buffer(self.images.features * self.width, fp32=True)
            self.read_image_features(0)

    def read_image_features(self, index: int) -> None:
        """Puts the first features in place of the image tokens' embeddings, or adds later ones if there are so many."""
        if (inputs := self.recording.inputs) and index * self.width < inputs.width:
            self.record(ops.ReadRows(self._residual, inputs, inputs.width, index * self.width, add=index > 0))

    def embed_positions(self, name: str, count: int, first: int = 0) -> None:
        table = self.matrices.join([Piece(Projection(name, count, self.width), range(first, count))], role="small")
        self.record(ops.Embed(self._residual, table, by="position"))

    def embed_token_types(self, name: str, count: int) -> None:
        table = self.matrices.join([whole(Projection(name, count, self.width))], role="small")
        self.record(ops.Embed(self._residual, table, by="part"))

    def normalize_embedding(self) -> None:
        embedded, self._residual = self._residual, Buffer(self.width, fp32=True)
        self.record(ops.Norm(self._residual, embedded, None, Vector.full(self.width, 1.0), self.eps))

    def norm_weight(self, name: str, size: int | None = None, scale: float = 1.0) -> Vector:
        return self.matrices.vector(f"{name}.weight", size or self.width, self.norm_offset, scale)

    def _read_residual(self, out: Buffer, weight: Vector | None, bias: Vector | None = None) -> Buffer:
        centered = self.layer_norms and weight is not None
        norm = ops.Norm(
            out, self._residual, self._delta, weight, self.eps, bias, centered, self.delta_scale, self._rescale
        )
        self.record(norm)
        if not norm.gathers:
            self._delta = self._rescale = None
        return out

    def norm_bias(self, name: str) -> Vector | None:
        return self.matrices.vector(f"{name}.bias", self.width) if self.norm_biases else None

    def norm(self, name: str) -> Buffer:
        """Updates the residual stream, and returns a normalized copy of it as the next block's input."""
        return self.norm_into(self.buffer("normed", self.width), name)

    def post_norm(self, name: str, fp32: bool = False) -> Buffer:
        """Works like `norm`, but the result also replaces the residual stream (post-norm). Two buffers alternate."""
        one, other = (self.buffer(f"{role}, fp32: {fp32}", self.width, fp32) for role in ("stream", "next stream"))
        out = other if self._residual is one else one
        self._residual = self.norm_into(out, name)
        return out

    def residual(self, norm: Vector | None = None) -> Buffer:
        """Updates the residual stream and returns a copy, which is normalized only if a `norm` weight is given."""
        return self._read_residual(self.buffer("normed", self.width), norm)

    def normalized(self, role: str, x: Buffer, name: str, eps: float | None = None, fp32: bool = False) -> Buffer:
        """Records an RMSNorm of a buffer other than the residual stream."""
        out = self.buffer(role, x.width, fp32)
        self.record(ops.Norm(out, x, None, self.norm_weight(name, x.width), self.eps if eps is None else eps))
        return out

    def normalized_groups(self, role: str, x: Buffer, weight: Vector, size: int, fp32: bool = False) -> Buffer:
        """Records an RMSNorm of each run of `size` columns."""
        out = self.buffer(role, x.width, fp32)
        self.record(ops.Gate(out, x, None, norm=weight, group=size, eps=self.eps))
        return out

    def norm_output(self, name: str, eps: float | None = None) -> None:
        """Normalizes the latest block's output before it is added to the residual stream."""
        assert self._delta
        self._delta = self.normalized("normed delta", self._delta, name, eps, fp32=True)

    def head(self, norm: str | None, cap: float = 0.0, unit_rows: bool = False, scale: float = 1.0) -> None:
        """Records the final norm, if any, and the LM head. `scale` multiplies the logits before the soft cap."""
        self._head = _Head(norm, cap, unit_rows, scale)
        if self.shard.rank == 0 and self.recording.logits:
            weight = self._table if self._tied() and not unit_rows else self.table("lm_head", self.width, unit_rows)
            self.lm_head = self._record_logits(self.recording.logits, weight)
            self.recording.states, self.recording.states_scale = self.lm_head.x, scale

    def logits_of(self, tokens: Sequence[int]) -> Buffer:
        """Records the LM head for just these tokens of the vocabulary."""
        name = self._table_name if self._tied() and not self._head.unit_rows else "lm_head"
        layer = Projection(name, self.vocabulary, self.width, unit_rows=self._head.unit_rows)
        weight = self.matrices.join([Piece(layer, range(token, token + 1)) for token in tokens], role="small")
        return self._record_logits(Buffer(len(tokens), fp32=True, per_logit_row=True), weight).out

    def _record_logits(self, out: Buffer, weight: Matrix) -> ops.Linear:
        cap = self._head.cap
        op = ops.Linear(out, self.last_tokens(self._head.scale), weight, "soft_cap" if cap else "none", cap)
        self.record(op)
        return op

    def last_tokens(self, scale: float = 1.0) -> Buffer:
        """Records the final norm for just the tokens that need logits, and returns the result."""
        return self.norm_into(Buffer(self.width, per_logit_row=True), self._head.norm, scale)

    def norm_into(self, out: Buffer, name: str | None, scale: float = 1.0) -> Buffer:
        if name is None:
            return self._read_residual(out, None)
        return self._read_residual(out, self.norm_weight(name, scale=scale), self.norm_bias(name))

    def _tied(self) -> bool:
        tied, tensors = bool(self.config.get("tie_word_embeddings")), self.tensors.all
        if not tied or "lm_head.weight" not in tensors:
            return tied
        # A fine-tune may train a separate LM head and still leave tie_word_embeddings set.
        head, table = (tensors[f"{name}.weight"].read(slice(0, 256)) for name in ("lm_head", self._table_name))
        return head.equal(table.to(head.dtype))
