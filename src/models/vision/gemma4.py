"""Gemma 4 scales an image to a budget of tokens and keeps its shape. Small models clip each linear layer's values."""

import math
from typing import Any, ClassVar

import numpy
from numpy.typing import NDArray

from ...kernels import ops
from ...kernels.ops import Buffer
from ...kernels.weights import Vector
from ..builder import ImageInputs
from ..checkpoints.matrices import Piece, whole
from ..checkpoints.stored import Projection
from ..layers.mlp import mlp, mlp_weights
from .builder import HeadNorms, VisionBuilder
from .family import BICUBIC, ImageLayout, Integers, Spell, VisionFamily

# A head is a half for each axis, each paired within itself. In this order, its quarters are paired as RoPE usually is.
_QUARTERS = (0, 2, 1, 3)


class Gemma4(VisionFamily):
    model_defaults: ClassVar[dict[str, Any]] = {
        "boi_token_id": 255999,
        "eoi_token_id": 258882,
        "image_token_id": 258880,
    }
    encoder_defaults: ClassVar[dict[str, Any]] = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "head_dim": 64,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "pooling_kernel_size": 3,
        "patch_size": 16,
        "position_embedding_size": 10240,
    }
    processor_defaults: ClassVar[dict[str, Any]] = {
        "resample": BICUBIC,
        "do_normalize": False,
        "image_mean": 0.0,
        "image_std": 1.0,
        "max_soft_tokens": 280,
    }
    taps = 2
    channels_last = True

    def configure(self) -> None:
        self.merge = self.encoder.count("pooling_kernel_size")
        self.most_tokens = self.processor.count("max_soft_tokens")
        self.expect_resizing(patch_size=self.patch_size, pooling_kernel_size=self.merge)
        self._positions = self.encoder.count("position_embedding_size")
        self._marks = self.model.count("boi_token_id"), self.image_token, self.model.count("eoi_token_id")
        self.filler = self.text.count("pad_token_id", 0)
        self.inputs = ImageInputs(both_ways=self.text.get("use_bidirectional_attention") == "vision")
        shift, scale = self.colors
        self.colors = shift - 0.5 / scale, 2 * scale  # the encoder maps [0, 1] to [-1, 1]

    def layout(self, height: int, width: int, spell: Spell) -> ImageLayout:
        factor = math.sqrt(self.most_tokens * self.token_size**2 / (height * width))
        rows, columns = (math.floor(factor * size / self.token_size) for size in (height, width))
        if not (rows and columns):
            length = min(max(height, width) // min(height, width), self.most_tokens)
            rows, columns = (1, length) if width > height else (length, 1)
        if max(rows, columns) * self.merge > self._positions:
            raise ValueError("its shape is too narrow for the model's position embeddings")
        return ImageLayout("".join(map(spell, self._marks)), [rows * columns], [(rows, columns)])

    def position_taps(self, rows: Integers, columns: Integers) -> list[NDArray[Any]]:
        return [columns, self._positions + rows, numpy.ones_like(rows), numpy.ones_like(rows)]

    def record(self, model: VisionBuilder) -> None:
        frequencies = model.frequencies(model.head_size // 4, usual_theta=100)
        model.rotate(frequencies, frequencies, first_axis=1)
        model.embed_patches("vision_tower.patch_embedder.input_proj", bias=False)
        model.add_positions("vision_tower.patch_embedder.position_embedding_table", 2, self._positions)
        for layer in range(model.layers):
            prefix = f"vision_tower.encoder.layers.{layer}"
            _attention(model, model.norm(f"{prefix}.input_layernorm"), f"{prefix}.self_attn")
            model.norm_output(f"{prefix}.post_attention_layernorm")
            _mlp(model, model.norm(f"{prefix}.pre_feedforward_layernorm"), f"{prefix}.mlp")
            model.norm_output(f"{prefix}.post_feedforward_layernorm")
        x = model.averaged(model.width**0.5)
        if model.config.get("standardize"):
            shift = model.matrices.vector("vision_tower.std_bias", model.width, scale=-1)
            standard = model.buffer("standard", model.width, fp32=True)
            model.record(ops.Affine(standard, x, shift, model.matrices.vector("vision_tower.std_scale", model.width)))
            x = standard
        normed = model.buffer("normed", model.width)
        model.record(ops.Norm(normed, x, None, Vector.full(model.width, 1.0), model.eps))
        model.emit(normed, model.weight("embed_vision.embedding_projection", model.text_width, model.width))


def _clip(model: VisionBuilder, role: str, x: Buffer, bounds: str) -> Buffer:
    out, (low, high) = model.buffer(role, x.width, x.fp32), (f"{bounds}_min", f"{bounds}_max")
    model.record(ops.Affine(out, x, low=model.matrices.vector(low, ()), high=model.matrices.vector(high, ())))
    return out


def _linear(model: VisionBuilder, role: str, x: Buffer, pieces: list[Piece], fp32: bool = False) -> Buffer:
    weight, name = model.matrices.join(pieces), pieces[0].layer.name.removesuffix(".linear")
    if not model.config.get("use_clipped_linears"):
        return model.linear(role, x, weight, fp32=fp32)
    unclipped = model.linear(f"unclipped {role}", _clip(model, "clipped", x, f"{name}.input"), weight, fp32=fp32)
    return _clip(model, role, unclipped, f"{name}.output")


def _attention(model: VisionBuilder, x: Buffer, prefix: str) -> None:
    size, quarter = model.head_size, model.head_size // 4

    def heads(name: str, count: int, order: tuple[int, ...]) -> list[Piece]:
        layer = whole(Projection(f"{prefix}.{name}_proj.linear", count * size, model.width))
        return [head.runs(quarter)[index] for head in layer.runs(size) for index in order]

    def norm(name: str) -> Vector:
        stored = model.norm_weight(f"{prefix}.{name}_norm", size)
        return Vector(size, lambda: stored.read().view(4, -1)[list(_QUARTERS)].flatten())

    parts = [heads("q", model.heads, _QUARTERS), heads("k", model.kv_heads, _QUARTERS)]
    parts.append(heads("v", model.kv_heads, (0, 1, 2, 3)))
    if model.config.get("use_clipped_linears"):
        qkv, start = model.buffer("qkv", (model.heads + 2 * model.kv_heads) * size), 0
        for pieces in parts:
            part = _linear(model, "part", x, pieces)
            model.record(ops.Copy(qkv, part, part.width, start=start))
            start += part.width
    else:
        qkv = model.project("qkv", x, [piece for pieces in parts for piece in pieces])
    attended = model.attend(qkv, HeadNorms(norm("q"), norm("k")), scale=1.0)
    output = whole(Projection(f"{prefix}.o_proj.linear", model.width, attended.width))
    model.end_block(_linear(model, "delta", attended, [output], fp32=True))


def _mlp(model: VisionBuilder, x: Buffer, prefix: str) -> None:
    weights = mlp_weights(
        model, prefix, model.mlp_size, names=("gate_proj.linear", "up_proj.linear", "down_proj.linear")
    )
    activation = model.activation("hidden_activation")
    if not model.config.get("use_clipped_linears"):
        return mlp(model, x, weights, activation)
    gates, values = (_linear(model, role, x, [piece]) for role, piece in zip(("gates", "values"), weights.up))
    hidden = model.buffer("hidden", gates.width)
    model.record(ops.Gate(hidden, values, gates, activation))
    model.end_block(_linear(model, "delta", hidden, [weights.down], fp32=True))
