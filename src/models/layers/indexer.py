"""An indexer chooses the few tokens, or groups of tokens, that each query of a sparse attention layer attends to.

It has a small KV cache of its own, with one key for each group. Every tensor parallel rank runs the whole of it.
"""

from typing import NamedTuple

import torch

from ...kernels import ops
from ...kernels.ops import Buffer
from ...kernels.storage import Pages, State
from ...kernels.weights import Vector
from ..builder import Builder
from ..checkpoints.matrices import whole
from ..checkpoints.stored import Projection
from ..config import ModelConfig
from .latent_attention import Indexer


class IndexSizes(NamedTuple):
    heads: int
    size: int
    budget: int  # in groups
    stride: int = 1  # the tokens in a group

    @classmethod
    def of(
        cls, config: ModelConfig, heads: str, size: str, budget: str, stride: int = 1, unit: int = 1
    ) -> "IndexSizes":
        """The first arguments name the config's fields. It counts `unit` of its budget for each group."""
        if config.count(budget) % unit:
            raise config.error(budget, f"it must be a multiple of the {unit} tokens in a group")
        return cls(
            config.at_most(heads, config.count(heads), ops.MAX_INDEX_HEADS),
            config.at_most(size, config.count(size), ops.MAX_INDEX_KEY),
            config.at_most(budget, config.count(budget) // unit, ops.MAX_INDEX_BUDGET),
            stride,
        )

    def pages(self) -> Pages:
        return Pages(1, self.size, self.size, latent=True, sparse=True, stride=self.stride)

    def check_rope(self, config: ModelConfig, field: str, rope: Buffer) -> None:
        if rope.width > self.size:
            raise config.error(field, f"it must hold the {rope.width} elements that RoPE rotates")


def choose(
    model: Builder, sizes: IndexSizes, pages: Pages, queries: Buffer, weights: Buffer | None, expands: bool = True
) -> Buffer:
    """Records the choice. It lists the chosen groups' tokens if it `expands`, and otherwise the groups."""
    chosen = model.buffer(
        "chosen entries", ops.Select.width(sizes.budget, sizes.stride if expands else 1), indices=True
    )
    model.record(ops.Select(chosen, queries, weights, pages, sizes.budget, expands))
    return chosen


def compress(
    model: Builder, out: Buffer, x: Buffer, stride: int, scores: Buffer | None = None, biases: Vector | None = None
) -> Buffer:
    model.record(ops.Compress(out, x, State((3 * x.width // out.width, out.width)), stride, scores, biases))
    return out


def rope_of_group(model: Builder, rope: Buffer, stride: int) -> Buffer:
    """Records the RoPE angles of the first token in each token's group, which the group's key is rotated by."""
    only_first = torch.tensor([0.0] + [-1e30] * (stride - 1)).repeat_interleave(rope.width)
    return compress(
        model, Buffer(rope.width, fp32=True), rope, stride, biases=Vector(len(only_first), lambda: only_first)
    )


class LightningIndexer:
    """This is the indexer of DeepSeek V3.2, which GLM-5 shares. A layer may reuse the last one's choice.

    With a `stride`, a group's key is a learned softmax over its tokens' keys.
    """

    def __init__(self, model: Builder, rope: Buffer | None, stride: int = 1) -> None:
        config = model.config
        self._model = model
        self._rope = rope
        self._sizes = IndexSizes.of(config, "index_n_heads", "index_head_dim", "index_topk", stride, unit=stride)
        self._chosen: Buffer | None = None
        if rope:
            self._sizes.check_rope(config, "index_head_dim", rope)
        pattern = config.get("index_topk_pattern")
        every, offset = config.count("index_topk_freq", 1), int(config.number("index_skip_topk_offset", 2))

        def kind(layer: int) -> str:
            if pattern and layer < len(pattern):
                return {"F": "full", "S": "shared"}.get(pattern[layer], str(pattern[layer]))
            return "shared" if max(layer - offset + 1, 0) % every else "full"

        self._kinds = config.by_layer("indexer_types", model.layers, kind, "full", "shared")

    def for_layer(self, layer: int) -> Indexer:
        """A multi-token prediction layer, which comes after the others, has its own indexer."""
        return self._reuse if self._kinds[layer : layer + 1] == ["shared"] else self._record

    def _reuse(self, x: Buffer, query_input: Buffer, prefix: str) -> Buffer:
        if not self._chosen:
            raise self._model.config.error("indexer_types", "the first sparse layer must have its own indexer")
        self._model.ignore(f"{prefix}.indexer.")
        return self._chosen

    def _record(self, x: Buffer, query_input: Buffer, prefix: str) -> Buffer:
        model, sizes, rope, prefix = self._model, self._sizes, self._rope, f"{prefix}.indexer"
        size, vector, pages = sizes.size, model.matrices.vector, sizes.pages()
        to_queries = model.matrix(f"{prefix}.wq_b", sizes.heads * size, query_input.width)
        queries, key = (
            model.linear("index queries", query_input, to_queries),
            model.buffer("index key", size, fp32=True),
        )
        raw_key = model.linear("raw index key", x, model.matrix(f"{prefix}.wk", size, model.width), fp32=True)
        weight, bias = (vector(f"{prefix}.k_norm.{name}", size) for name in ("weight", "bias"))
        model.record(ops.Norm(key, raw_key, None, weight, 1e-6, bias, centered=True))
        if rope and model.config.get("indexer_rope_interleave"):
            for each in (queries, key):
                model.record(ops.Rotate(each, rope, size))
            rope = None
        if rope:
            model.record(ops.WriteCache(queries, pages, sizes.heads, rope))
        if model.config.get("index_kpool"):
            gate = Projection(f"{prefix}.index_kpool_compress_gate", size, model.width, is_bare=True)
            scores = model.linear("index scores", x, model.matrices.join([whole(gate)], role="small"), fp32=True)
            biases = vector(f"{prefix}.index_kpool_compress_ape", (sizes.stride, size))
            key = compress(model, model.buffer("group key", size, fp32=True), key, sizes.stride, scores, biases)
        model.record(ops.WriteCache(key, pages, 0, rope))
        to_weights = model.matrix(f"{prefix}.weights_proj", sizes.heads, model.width, "small")
        self._chosen = choose(model, sizes, pages, queries, model.linear("index weights", x, to_weights, fp32=True))
        return self._chosen
