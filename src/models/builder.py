"""The layers that architectures share. Each call records kernels for one rank's share of the model."""

from dataclasses import dataclass

from torch import Tensor

from ..errors import InvalidConfig
from ..kernels import ops
from ..kernels.ops import Activation, Buffer
from ..kernels.weights import Matrix, Vector
from ..sizes import ceil_div
from .checkpoints.formats import Projection
from .checkpoints.matrices import Matrices, Piece, whole
from .config import ModelConfig
from .layers.positions import rotary_frequencies

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    ranks: int = 1

    def of(self, total: int, unit: int = 1) -> range:
        """This rank's share, in whole units. The first ranks get any that are left over."""
        units = ceil_div(total, unit)
        start, stop = (ceil_div(units * rank, self.ranks) * unit for rank in (self.rank, self.rank + 1))
        return range(start, min(stop, total))

    def heads(self, heads: int, kv_heads: int) -> tuple[range, range]:
        """Query and cache heads. With fewer cache heads than ranks, several ranks each keep a copy of one."""
        if heads < self.ranks:
            raise InvalidConfig(f"tensor_parallel={self.ranks} is more than the model's {heads} attention heads.")
        group = heads // kv_heads
        if kv_heads >= self.ranks:
            own = self.of(kv_heads)
            return range(own.start * group, own.stop * group), own
        kv_head = self.rank * kv_heads // self.ranks
        peers = Shard(kv_head, kv_heads).of(self.ranks)
        within = Shard(self.rank - peers.start, len(peers)).of(group)
        return range(kv_head * group + within.start, kv_head * group + within.stop), range(kv_head, kv_head + 1)


class Builder:
    """Attention and MLP blocks leave their output in `_delta`, and the next norm adds it to the stream."""

    def __init__(self, config: ModelConfig, matrices: Matrices, shard: Shard, context: int) -> None:
        self.config, self.matrices, self.shard, self.context = config, matrices, shard, context
        self.width, self.layers = config.count("hidden_size"), config.count("num_hidden_layers")
        self.vocabulary, self.heads = config.count("vocab_size"), config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_size = config.count("head_dim", self.width // self.heads)
        if self.heads % self.kv_heads:
            raise config.error("num_key_value_heads", f"it must divide the {self.heads} attention heads")
        if self.head_size > 256:
            raise config.error("head_dim", "headrace implements heads of up to 256")
        self.eps = config.number("rms_norm_eps")
        self.norm_offset = 0.0  # added to every norm's stored weight
        self.layer_norms = False
        self._own_heads, self._own_kv_heads = shard.heads(self.heads, self.kv_heads)
        self._buffers: dict[tuple[str, int], Buffer] = {}
        self._stream = Buffer(self.width, wide=True)
        self._delta: Buffer | None = None
        cache = ops.CacheShape(self.layers, len(self._own_kv_heads), self.head_size)
        self.recording = ops.Recording(cache, Buffer(self.vocabulary, wide=True, per_logit_row=True))
        self._record = self.recording.ops.append

    def has(self, name: str) -> bool:
        return name in self.matrices.formats.tensors

    def _buffer(self, role: str, width: int, wide: bool = False) -> Buffer:
        return self._buffers.setdefault((role, width), Buffer(width, wide))

    def _linear(self, role: str, x: Buffer, weight: Matrix, activation: Activation = "none") -> Buffer:
        out = self._buffer(role, weight.outputs, wide=role in ("delta", "router"))
        self._record(ops.Linear(out, x, weight, activation))
        return out

    def _end_block(self, delta: Buffer) -> None:
        self._delta = delta
        if self.shard.ranks > 1:
            self._record(ops.SumShards(delta))

    def activation(self, field: str) -> Activation:
        self.config.expect(field, *_ACTIVATIONS)
        return _ACTIVATIONS[self.config.get(field, "silu")]

    def _vocabulary(self, name: str, unit_rows: bool = False) -> Matrix:
        layer = Projection(name, self.vocabulary, self.width, unit_rows=unit_rows)
        return self.matrices.join([whole(layer)], role="vocabulary")

    def embed(self, name: str, scale: float = 1.0) -> None:
        if self.config.get("tie_word_embeddings") and self.has("lm_head.weight") and not self.has(f"{name}.weight"):
            name = "lm_head"
        self._table_name, self._table = name, self._vocabulary(name)
        self._record(ops.Embed(self._stream, self._table, scale))

    def embed_positions(self, name: str, count: int) -> None:
        table = self.matrices.join([whole(Projection(name, count, self.width))], role="small")
        self._record(ops.Embed(self._stream, table, by_position=True))

    def rotary(self, settings: ModelConfig) -> Buffer:
        frequencies, scale = rotary_frequencies(settings, self.head_size, self.context)
        angles = Buffer(2 * len(frequencies), wide=True)
        self._record(ops.Angles(angles, Vector(len(frequencies), lambda: frequencies), scale))
        return angles

    def _norm(self, name: str, out: Buffer, x: Buffer, delta: Buffer | None) -> Buffer:
        weight = self.matrices.vector(f"{name}.weight", self.width, self.norm_offset)
        bias = self.matrices.vector(f"{name}.bias", self.width) if self.layer_norms else None
        self._record(ops.Norm(out, x, delta, weight, self.eps, bias, self.layer_norms))
        return out

    def norm(self, name: str) -> Buffer:
        """The next block's input."""
        return self._norm(name, self._buffer("normed", self.width), self._stream, self._delta)

    def norm_output(self, name: str) -> None:
        """Normalizes the last block's output before it joins the stream."""
        assert self._delta
        self._delta = self._norm(name, self._buffer("normed delta", self.width, wide=True), self._delta, None)

    def attention(
        self,
        x: Buffer,
        layer: int,
        qkv: list[Piece],
        output: Projection,
        angles: Buffer | None = None,
        window: int = 0,
        scale: float | None = None,
        cap: float = 0.0,
        slopes: Tensor | None = None,
        head_norms: tuple[str, ...] = (),
    ) -> None:
        size, own = self.head_size, self._own_heads
        queries, keys = (range(heads.start * size, heads.stop * size) for heads in (own, self._own_kv_heads))
        weight = self.matrices.join([piece.part(rows) for piece, rows in zip(qkv, (queries, keys, keys))])
        projected = self._linear("qkv", x, weight)
        norms = [self.matrices.vector(f"{name}.weight", size, self.norm_offset) for name in head_norms]
        query_norm, key_norm = norms or (None, None)
        self._record(ops.WriteCache(projected, layer, len(own), angles, query_norm, key_norm, self.eps))
        own_slopes = None if slopes is None else Vector(len(own), lambda: slopes[own.start : own.stop])
        attended = self._buffer("attended", len(queries))
        self._record(ops.Attention(attended, projected, layer, len(own), scale or size**-0.5, window, cap, own_slopes))
        self._end_block(self._linear("delta", attended, self.matrices.join([whole(output)], queries)))

    def _mlp_weights(self, up: list[Piece], down: Piece) -> tuple[Matrix, Matrix]:
        hidden = down.layer.columns
        # Cut between quantization groups where the layer is wide enough.
        own = self.shard.of(hidden, next((n for n in (128, 32) if hidden >= 2 * n * self.shard.ranks), 1))
        first = self.matrices.join([piece.part(own) for piece in up])
        first.gated = len(up) == 2
        return first, self.matrices.join([down], own)

    def mlp(self, x: Buffer, up: list[Piece], down: Piece, activation: Activation) -> None:
        """`up` is one layer, or a gate and a value."""
        first, second = self._mlp_weights(up, down)
        self._end_block(self._linear("delta", self._linear("hidden", x, first, activation), second))

    def experts(self, x: Buffer, router: str, experts: list[tuple[list[Piece], Piece]], normalize: bool) -> None:
        top_k = self.config.count("num_experts_per_tok")
        if top_k > len(experts):
            raise self.config.error("num_experts_per_tok", f"there are only {len(experts)} experts")
        gate = self.matrices.join([whole(Projection(router, len(experts), self.width))], role="small")
        scores, out = self._linear("router", x, gate), self._buffer("delta", self.width, wide=True)
        up, down = map(list, zip(*(self._mlp_weights(*expert) for expert in experts)))
        self._record(ops.Experts(out, x, scores, up, down, top_k, normalize, self.activation("hidden_act")))
        self._end_block(out)

    def head(self, norm: str, cap: float = 0.0, unit_rows: bool = False) -> None:
        if self.shard.rank == 0:
            x = self._norm(norm, Buffer(self.width, per_logit_row=True), self._stream, self._delta)
            weight = self._table if self._tied() and not unit_rows else self._vocabulary("lm_head", unit_rows)
            self._record(ops.Linear(self.recording.logits, x, weight, "soft_cap" if cap else "none", cap))

    def _tied(self) -> bool:
        tied, tensors = bool(self.config.get("tie_word_embeddings")), self.matrices.formats.tensors
        if not tied or "lm_head.weight" not in tensors:
            return tied
        # Fine-tunes may train a head of their own and leave the config as it was.
        head, table = (tensors[f"{name}.weight"].read(slice(0, 256)) for name in ("lm_head", self._table_name))
        return head.equal(table.to(head.dtype))
