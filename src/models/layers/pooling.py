"""This module records the head of an embedding or reranking model: pooling, and then any dense layers."""

from ...kernels import ops
from ...kernels.ops import Activation, Buffer
from ..builder import Builder
from ..checkpoints.matrices import whole
from ..checkpoints.stored import Projection


def pool(model: Builder, x: Buffer, mode: ops.Pooling) -> Buffer:
    out = Buffer(x.width, per_logit_row=True)
    model.record(ops.Pool(out, x, mode))
    return out


def dense(model: Builder, x: Buffer, name: str, outputs: int, bias: bool, activation: Activation = "none") -> Buffer:
    out = Buffer(outputs, per_logit_row=True)
    weight = model.matrices.join([whole(Projection(name, outputs, x.width, bias))], role="small")
    model.record(ops.Linear(out, x, weight, activation, cap=1.0))  # a soft cap of 1 is tanh
    return out


def end_with(model: Builder, x: Buffer) -> None:
    assert model.pooling
    for layer in model.pooling.dense:
        x = dense(model, x, f"{layer.folder}.linear", layer.outputs, layer.bias, "soft_cap" if layer.tanh else "none")
    x.fp32 = True
    model.recording.pooled = x


def end_decoder(model: Builder) -> None:
    """Records a decoder's pooling head. It uses the last token, the only one that has attended to the whole text."""
    if not model.pooling or model.shard.rank:
        return
    if model.pooling.scored_tokens:
        end_with(model, model.logits_of(model.pooling.scored_tokens))
    else:
        last = model.last_tokens()
        end_with(model, dense(model, last, "score", 1, bias=False) if model.pooling.task == "rerank" else last)
