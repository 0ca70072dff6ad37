"""BERT, RoBERTa, XLM-RoBERTa and MPNet are post-norm encoders."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.ops import Buffer
from ...kernels.storage import BLOCK_TOKENS
from ...kernels.weights import Vector
from ...sizes import round_up
from ..builder import Builder
from ..checkpoints.matrices import whole
from ..checkpoints.stored import Projection
from ..config import ModelConfig
from ..layers.attention import AttentionWeights, ScoreOptions, attention
from ..layers.mlp import mlp, mlp_weights
from ..layers.pooling import dense, end_with, pool
from .family import Family

_BUCKETS = 32  # MPNet always uses this many relative position buckets, whatever its config says
_FARTHEST = 128


class Names(NamedTuple):
    attention: tuple[str, str, str, str] = ("self.query", "self.key", "self.value", "output.dense")
    attention_norm: str = "output.LayerNorm"
    classifier: tuple[str, str] = ("classifier.dense", "classifier.out_proj")


def record(model: Builder, names: Names, first_position: int, has_token_types: bool = True) -> None:
    config, width = model.config, model.width
    config.expect("position_embedding_type", "absolute")
    model.layer_norms = model.norm_biases = True
    model.embed("embeddings.word_embeddings")
    model.embed_positions("embeddings.position_embeddings", config.count("max_position_embeddings"), first_position)
    if has_token_types:
        model.embed_token_types("embeddings.token_type_embeddings", config.count("type_vocab_size"))
    scores = ScoreOptions(bidirectional=True, biases=None if has_token_types else _distance_biases(model))
    x = model.post_norm("embeddings.LayerNorm")
    for layer in range(model.layers):
        prefix = f"encoder.layer.{layer}"
        *inputs, output = (
            Projection(f"{prefix}.attention.{name}", width, width, bias=True) for name in names.attention
        )
        queries, keys, values = (whole(each).runs(model.head_size) for each in inputs)
        attention(model, x, AttentionWeights(queries, keys, values, output), scores)
        x = model.post_norm(f"{prefix}.attention.{names.attention_norm}")
        weights = mlp_weights(model, prefix, model.mlp_size, bias=True, names=("intermediate.dense", "output.dense"))
        mlp(model, x, weights, model.activation("hidden_act"))
        x = model.post_norm(f"{prefix}.output.LayerNorm")
    if model.shard.rank == 0:
        end_with(model, _pooled(model, x, *names.classifier))


def _pooled(model: Builder, x: Buffer, hidden: str, score: str) -> Buffer:
    assert model.pooling
    if model.pooling.task == "embed":
        return pool(model, x, model.pooling.mode)
    return dense(model, dense(model, pool(model, x, "first"), hidden, model.width, True, "soft_cap"), score, 1, True)


def _distance_biases(model: Builder) -> Vector:
    """Expands MPNet's relative position bias into one value for each head and offset.

    Earlier and later keys have half the buckets each. Short distances have their own, and longer ones share by log.
    """
    reach, side = round_up(model.context, BLOCK_TOKENS), _BUCKETS // 2
    rows = model.config.count("relative_attention_num_buckets")
    stored = model.matrices.vector("encoder.relative_attention_bias.weight", (rows, model.heads))

    def read() -> Tensor:
        offsets = torch.arange(-reach, reach)
        distances, near = offsets.abs(), side // 2
        # A bucket begins at each near * (_FARTHEST / near) ** (step / (side - near)). Integers make the edges exact.
        edges = [_FARTHEST**step * near ** (side - near - step) for step in range(1, side - near)]
        coarse = near + torch.bucketize(
            distances.clamp_max(_FARTHEST) ** (side - near), torch.tensor(edges), right=True
        )
        buckets = torch.where(distances < near, distances, coarse) + torch.where(offsets > 0, side, 0)
        return stored.read().view(rows, model.heads)[buckets].T.flatten()

    return Vector(2 * reach * model.heads, read)


def _after_padding(config: ModelConfig) -> int:
    return config.count("pad_token_id", 0) + 1


_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-12,
    "hidden_act": "gelu",
    "type_vocab_size": 2,
}
_encoder = partial(Family, aliases={"layer_norm_eps": "rms_norm_eps"}, is_encoder=True)
_MPNET_NAMES = Names(("attn.q", "attn.k", "attn.v", "attn.o"), "LayerNorm")

BERT = _encoder(
    partial(record, names=Names(classifier=("pooler.dense", "classifier")), first_position=0),
    _DEFAULTS | {"vocab_size": 30522},
)
ROBERTA = _encoder(
    lambda model: record(model, Names(), _after_padding(model.config)),
    _DEFAULTS | {"vocab_size": 50265, "pad_token_id": 1},
    first_position=_after_padding,
)
MPNET = _encoder(
    partial(record, names=_MPNET_NAMES, first_position=2, has_token_types=False),
    _DEFAULTS | {"vocab_size": 30527, "relative_attention_num_buckets": _BUCKETS},
    first_position=lambda config: 2,
)
