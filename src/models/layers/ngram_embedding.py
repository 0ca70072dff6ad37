"""Qwen4's per-layer embedding (PLE) looks up the n-grams that end at each token in a very large hashed table."""

from itertools import count, takewhile

import torch

from ...errors import ModelError
from ...kernels import ops
from ...kernels.ops import Buffer
from ...kernels.storage import State
from ...kernels.weights import Vector
from ..builder import Builder
from ..checkpoints.matrices import Piece, whole
from ..checkpoints.stored import Projection
from .convolution import convolve, count_taps
from .delta_net import elements_of
from .streams import Streams


def add_ngram_embedding(model: Builder, streams: Streams, prefix: str) -> None:
    """Adds the embedding to each stream, as far as it agrees with that stream, and then its dilated convolution."""
    config, width = model.config, streams.width
    size, longest = config.count("ple_embed_dim", model.width), config.count("ngram_size")
    embedded, columns = _look_up(model, f"{prefix}.ple_embedding", size, longest)

    def projected(role: str, rows: int) -> Buffer:
        weight = model.matrices.join([whole(Projection(f"{prefix}.{role}_proj", rows, size))], columns)
        return model.summed(model.linear(f"n-gram {role}", embedded, weight, fp32=True))

    def normed(name: str, x: Buffer) -> Buffer:
        weight = model.norm_weight(f"{prefix}.norm_{name}", width)
        return model.normalized_groups(f"normed {name}", x, weight, model.width)

    shares, added = model.buffer("stream weights", streams.count, fp32=True), model.buffer("gated streams", width, True)
    model.record(ops.Similarity(shares, normed("key", projected("key", width)), normed("query", streams.buffer)))
    model.record(ops.Mix(added, projected("value", model.width), model.width, shares))
    taps = count_taps(config, "ple_conv_kernel_size")
    config.at_most("ple_conv_kernel_size", taps, (ops.MAX_TAPS - 1) // longest + 1)
    layers, channels = [f"{prefix}.conv1d"], [range(width)]
    for each in (
        added,
        convolve(model, normed("conv", added), layers, (width, taps), channels, "silu", dilation=longest),
    ):
        model.record(ops.Gate(streams.buffer, each, None, add=True))


def _look_up(model: Builder, prefix: str, size: int, longest: int) -> tuple[Buffer, range]:
    """Records the lookups of this rank's heads. Returns them, and their columns in the whole embedding."""
    config, each = model.config, model.config.count("heads_per_ngram")
    heads = (config.at_most("ngram_size", longest, ops.MAX_NGRAM) - 1) * each
    if not heads or size % heads:
        raise config.error("ple_embed_dim", f"it must be a multiple of the {heads} n-gram heads")
    own, base = model.shard.at_least_one(heads, "n-gram heads"), config.count("ngram_vocab_size_base")

    def stored(name: str, planned: list[int]) -> list[int]:
        """Planning needs only the table's size, which is within a few hundred rows of what the config says."""
        if not model.tensors.all:
            return planned
        return list(model.tensors.take(f"{prefix}.{name}", len(planned), dtypes=(torch.int64,)).read()[0].tolist())

    sizes = stored("ngram_heads_vocab_sizes", [base] * heads)
    offsets = stored("ngram_heads_offsets", [base * head for head in range(heads)])
    rows = range(min(offsets[head] for head in own), max(offsets[head] + sizes[head] for head in own))
    table = model.matrices.join(_pieces(model, f"{prefix}.ngram_embedding", rows, size // heads), role="vocabulary")
    if min(sizes) < 1 or rows.start < 0 or table.rows != len(rows) or len(rows) >= 2**31:
        raise ModelError(
            f"The n-gram table {prefix} of {config.model} lacks rows that its heads' sizes and offsets name."
        )
    constants = stored("layer_multipliers", [1] * longest)
    constants += [word for head in own for word in (2 + head // each, sizes[head], offsets[head] - rows.start)]
    ends = config.get("eos_token_id")
    separator = ends[0] if isinstance(ends, list) and ends else ends
    if type(separator) is not int or separator < 0:
        raise config.error("eos_token_id", "the n-gram table needs it")
    indices, columns = model.buffer("n-grams", len(own), indices=True), elements_of(own, size // heads)
    model.record(ops.HashNgrams(indices, State((longest - 1,)), Vector.of_integers(constants), separator))
    embedded = model.buffer("n-gram embedding", len(columns))
    model.record(ops.Embed(embedded, table, by="index", indices=indices))
    return embedded, columns


def _pieces(model: Builder, name: str, rows: range, columns: int) -> list[Piece]:
    """Returns these rows of a table, which is published as many shards."""
    shards = list(takewhile(lambda shard: model.has(f"{shard}.weight"), (f"{name}.shard_{n}" for n in count())))
    pieces, start = [], 0
    for layer in shards or [name]:
        length = (model.shape(f"{layer}.weight") or (rows.stop,))[0]
        if own := range(max(rows.start - start, 0), min(rows.stop - start, length)):
            pieces.append(Piece(Projection(layer, length, columns), own))
        start += length
    model.ignore(f"{name}.")  # other ranks read the rest
    return pieces or [whole(Projection(name, rows.stop, columns))]
