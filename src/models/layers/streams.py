"""Hyper-connections replace the residual stream with several. A block reads a mix of them, and adds to each."""

from typing import ClassVar

from ...kernels import ops
from ...kernels.ops import Buffer
from ...kernels.weights import Vector
from ..builder import Block, Builder
from ..checkpoints.matrices import whole
from ..checkpoints.stored import Projection


class Streams:
    def __init__(self, model: Builder, field: str) -> None:
        """Records copies of the embedding, as many as the config's `field` says."""
        self.model = model
        self.count = model.config.at_most(field, model.config.count(field), ops.MAX_STREAMS)
        self.width = self.count * model.width
        self.buffer = Buffer(self.width, fp32=True)
        model.record(ops.Mix(self.buffer, model.stream, model.width))


class GatedStreams(Streams):
    """In Qwen4, each element of each stream has a gate, and a block reads their mean.

    `read` records a block's input, and `write` then adds that block's output.
    """

    def mixed(self, prefix: str) -> Buffer:
        model, rank = self.model, self.model.config.count("hc_lowrank")
        # All three uses of the normalized streams divide by their number, so the norm's weight does that.
        weight = model.norm_weight(f"{prefix}.hc_norm", self.width, scale=1 / self.count)
        self._normed = model.normalized_groups("normed streams", self.buffer, weight, model.width)
        down = model.matrix(f"{prefix}.input_mix_weight_down", rank, self.width)
        up = model.matrix(f"{prefix}.input_mix_weight_up", self.width, rank)
        gates = model.linear("stream gates", model.linear("low rank", self._normed, down, "silu"), up)
        gated, out = model.buffer("gated streams", self.width, fp32=True), model.buffer("normed", model.width)
        model.record(ops.Gate(gated, self._normed, gates, "sigmoid"))
        model.record(ops.Mix(out, gated, model.width))
        return out

    def read(self, prefix: str) -> Buffer:
        x, to_shares = (
            self.mixed(prefix),
            self.model.matrix(f"{prefix}.block_inject_weight", self.count, self.width, "small"),
        )
        self._shares = self.model.linear("stream weights", self._normed, to_shares, "sigmoid", fp32=True)
        return x

    def write(self) -> None:
        model = self.model
        model.record(ops.Mix(self.buffer, model.take_output(), model.width, self._shares, scale=2.0, add=True))


class ConstrainedStreams(Streams):
    """In DeepSeek's manifold-constrained hyper-connections (mHC), a block also mixes the streams with one another."""

    RENAMES: ClassVar = {r"\.hc_(attn|ffn)_(fn|base|scale)$": r".\1_hc.\2"}
    DEFAULTS: ClassVar = {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6}

    def __init__(self, model: Builder) -> None:
        super().__init__(model, "hc_mult")
        self._spare = Buffer(self.width, fp32=True)

    def _weights(self, prefix: str, rows: int, scales: int) -> Buffer:
        model, config, vector = self.model, self.model.config, self.model.matrices.vector
        normed = model.buffer("normed streams", self.width)
        model.record(ops.Norm(normed, self.buffer, None, Vector.full(self.width, 1.0), model.eps))
        weight = model.matrices.join([whole(Projection(f"{prefix}fn", rows, self.width, is_bare=True))], role="small")
        weights = model.linear("stream weights", normed, weight, fp32=True)
        settings = self.count, config.count("hc_sinkhorn_iters"), config.number("hc_eps")
        model.record(
            ops.StreamWeights(weights, vector(f"{prefix}scale", scales), vector(f"{prefix}base", rows), *settings)
        )
        return weights

    def collapse(self, head: str | None) -> None:
        """Makes the model's one residual stream of them all, by the learned weights of `head` or as their mean."""
        self._gather(self._weights(f"{head}.hc_", self.count, 1) if head else None)

    def _gather(self, weights: Buffer | None) -> None:
        model = self.model
        model.restart(model.buffer("collapsed", model.width, fp32=True))
        model.record(ops.Mix(model.stream, self.buffer, model.width, weights, scale=1 if weights else 1 / self.count))

    def layer(self, attend: Block, mlp_block: Block, layer: int, prefix: str) -> None:
        model, count = self.model, self.count
        for block, mixer, norm, name in (
            (attend, "attn_hc", "input_layernorm", f"{prefix}.self_attn"),
            (mlp_block, "ffn_hc", "post_attention_layernorm", prefix),
        ):
            self._gather(weights := self._weights(f"{prefix}.{mixer}.", (2 + count) * count, 3))
            block(model.norm(f"{prefix}.{norm}"), layer, name)
            model.record(ops.Mix(self._spare, self.buffer, model.width, weights, column=2 * count))
            model.record(ops.Mix(self._spare, model.take_output(), model.width, weights, column=count, add=True))
            self.buffer, self._spare = self._spare, self.buffer

    def decoder(self, attend: Block, mlp_block: Block, head: str | None) -> None:
        for layer in range(self.model.layers):
            self.layer(attend, mlp_block, layer, f"model.layers.{layer}")
        self.collapse(head)
