"""This module records a checkpoint's multi-token prediction (MTP) head, which drafts for speculative decoding.

The head is one more decoder layer. At each position it reads the model's hidden state and the embedding of the next
token, and predicts the token after that. Further drafts feed its own hidden state back. Rank 0 runs the whole of it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ...kernels import ops
from ...kernels.ops import Buffer
from ...kernels.recording import DraftHead, last_write
from ..builder import Builder, Shard
from .streams import Streams


class HeadNames(NamedTuple):
    embedding_norm: str
    hidden_norm: str
    projection: str  # of the embedding and then the hidden state
    final_norm: str


def offer_head(model: Builder, count: str, sign: str, record: Callable[[], None]) -> None:
    """Offers a head if the config's field `count` says that there is one, and the checkpoint has its norm `sign`."""
    if model.config.get(count, model.config.get("num_mtp_layers")) and (
        not model.tensors.all or model.has(f"{sign}.weight")
    ):
        model.record_mtp_head = record


def offer_usual_head(model: Builder, count: str, names: HeadNames, norm: str, layer: Callable[[], None]) -> None:
    """Offers a head that reads the hidden state after the model's final `norm`."""

    def record() -> None:
        hidden, latest, width = model.norm_into(Buffer(model.width), norm), model.lm_head.x, model.width

        def forward() -> None:
            joined = model.buffer("joined", 2 * width)
            model.record(ops.Copy(joined, _embedding(model, names.embedding_norm), width))
            model.record(ops.Copy(joined, model.normalized("normed", hidden, names.hidden_norm), width, start=width))
            model.restart(
                model.linear("head stream", joined, model.matrix(names.projection, width, 2 * width), fp32=True)
            )
            layer()
            model.norm_into(latest, names.final_norm)

        _record_passes(model, hidden, latest, forward)

    offer_head(model, count, names.embedding_norm, record)


def offer_stream_head(
    model: Builder, count: str, streams: Streams, norms: tuple[str, str], projections: tuple[str, str],
    layer: Callable[[], None], collapse: Callable[[], str | None],
) -> None:  # fmt: skip
    """Offers a head that reads all the residual streams. The pairs of names are the embedding's and then the streams'.

    `collapse` makes one stream of them at the end, and returns the name of its norm.
    """

    def record() -> None:
        hidden, latest, width = streams.buffer, Buffer(streams.width, fp32=True, per_logit_row=True), model.width
        model.record(ops.Norm(latest, hidden, None, None, 0.0))

        def forward() -> None:
            size = (model.shape(f"{norms[1]}.weight") or (width,))[0]  # the streams may share the norm's weight
            weight = model.norm_weight(norms[1], width if size == width else streams.width)
            normed = model.normalized_groups("normed streams", hidden, weight, width)
            weights = model.each(range(streams.count), lambda _: model.matrix(projections[1], width, width, "small"))
            model.record(ops.HeadLinear(hidden, normed, weights))
            embedded = model.linear(
                "delta", _embedding(model, norms[0]), model.matrix(projections[0], width, width), fp32=True
            )
            model.record(ops.Mix(hidden, embedded, width, add=True))
            layer()
            model.record(ops.Norm(latest, streams.buffer, None, None, 0.0))
            model.norm_into(model.lm_head.x, collapse())

        _record_passes(model, hidden, latest, forward)

    offer_head(model, count, norms[0], record)


def _embedding(model: Builder, norm: str) -> Buffer:
    model.record(model.embedding)
    return model.normalized("normed", model.embedding.out, norm)


def _record_passes(model: Builder, hidden: Buffer, latest: Buffer, forward: Callable[[], None]) -> None:
    """`forward` reads each token's `hidden` state. `latest` has those of the rows of logits, which it then replaces."""
    recorded: list[ops.Kernel] = []

    def record(op: ops.Kernel | ops.SumShards) -> None:
        assert not isinstance(op, ops.SumShards)
        recorded.append(op)

    usual = model.record, model.shard
    model.record, model.shard = record, Shard()
    forward()
    model.record, model.shard = usual
    last = last_write(recorded)
    assert last
    draft: list[ops.Kernel] = [op for op in model.recording.ops if isinstance(op, ops.RopeTable)]
    draft.append(ops.ReadRows(hidden, latest, latest.width))
    # A state can't be rewound, so a draft completes no group of tokens. It attends to the group's tokens instead.
    for op in recorded:
        if isinstance(op, ops.Select) and op.pages.stride > 1:
            draft.append(replace(op, stops_at_last_seen=True))
        elif not isinstance(op, ops.Compress) and not (
            isinstance(op, ops.WriteCache) and op.written_heads and op.pages.stride > 1
        ):
            draft.append(op)
    model.recording.head = DraftHead(recorded[: recorded.index(last) + 1], [*draft, model.lm_head])
