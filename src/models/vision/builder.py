"""The vision builder records an encoder in stages, so that a tile can be encoded a few rows at a time.

Attention needs the keys of every patch, so a stage ends where a layer has written its keys, and the next begins with
that layer's attention. All of a tile's rows go through one stage before any goes through the next. In between, the
residual stream and the queries wait in tables. Two sets of pages alternate, since a stage reads one and writes another.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels import ops
from ...kernels.ops import Buffer
from ...kernels.storage import Pages
from ...kernels.weights import Matrix, Vector
from ..builder import Builder, Shard
from ..checkpoints.matrices import Matrices, whole
from ..checkpoints.stored import Projection
from ..config import ModelConfig
from ..portable_tensors import powers


class VisionBuilder(Builder):
    def __init__(
        self,
        config: ModelConfig,
        matrices: Matrices,
        *,
        most_patches: int,
        patches_per_token: int,
        normalization: tuple[Vector, Vector],
        taps: int,
        text_width: int,
    ) -> None:
        super().__init__(config, matrices, Shard(), most_patches, generates=False)
        self.text_width = text_width
        # For each stage, the index of the features that it yields, or None if its rows are patches and not tokens.
        self.yields: list[int | None] = []
        self._patches_per_token = patches_per_token
        self._normalization = normalization
        self._taps = taps
        self._inputs = self.recording.inputs = Buffer(normalization[0].size + 2 * taps, fp32=True)
        self._output = self.recording.pooled = Buffer(text_width, fp32=True)
        self._stream = Buffer(self.width, fp32=True, rows=most_patches)
        self._queries = Buffer(self.heads * self.head_size, rows=most_patches)
        size = config.at_most("head_dim", self.head_size, ops.MAX_HEAD)
        self._pages = [Pages(self.kv_heads, size, size) for _ in range(2)]
        self._rope: ops.RopeTable | None = None
        self._begin_stage()

    def _begin_stage(self) -> None:
        self.recording.stages.append(len(self.recording.ops))
        self.yields.append(None)

    def _end_stage(self) -> None:
        if self._delta:
            self.residual()
        self.record(ops.WriteRows(self._stream, self._residual))

    def resume(self) -> None:
        """Begins a stage that goes on with the residual stream."""
        self._begin_stage()
        self.record(ops.ReadRows(self._residual, self._stream, self.width))

    def weight(self, name: str, rows: int, columns: int, bias: bool = False) -> Matrix:
        return self.matrices.join([whole(Projection(name, rows, columns, bias))])

    def embed_patches(self, name: str, bias: bool) -> None:
        """Records the normalization of the pixels, and the patch embedding, which is a matmul."""
        shift, scale = self._normalization
        pixels = self.buffer("pixels", shift.size)
        self.record(ops.Affine(pixels, self._inputs, shift, scale))
        weight = self.matrices.join([whole(Projection(name, self.width, pixels.width, bias))], role="small")
        self.record(ops.Linear(self._residual, pixels, weight))

    def add_positions(self, name: str, *entries: int) -> None:
        table = self.matrices.vector(name, (*entries, self.width))
        self.record(ops.EmbedBag(self._residual, self._inputs, table, self._normalization[0].size, self._taps))

    def rotate(self, first: Tensor, second: Tensor, first_axis: int = 0) -> None:
        """Makes every layer apply RoPE with these frequencies: the `first` along one axis, and then the other's."""
        if self.head_size % 4:
            raise self.config.unimplemented("num_attention_heads", "only heads whose size is a multiple of 4")
        frequencies = torch.cat([first, second])
        axes = torch.tensor([first_axis] * len(first) + [1 - first_axis] * len(second))
        table = Buffer(2 * len(frequencies), fp32=True)
        self._rope = ops.RopeTable(table, Vector(len(axes), lambda: frequencies), 1.0, Vector(len(axes), axes.float))

    def frequencies(self, count: int, usual_theta: float) -> Tensor:
        settings = self.config.section("rope_parameters")
        settings.expect("rope_type", "default", "axial")
        theta = settings.number("rope_theta", self.config.number("rope_theta", usual_theta))
        frequencies: Tensor = 1 / powers(theta, torch.arange(count, dtype=torch.float32) / count)
        return frequencies

    def project_qkv(self, x: Buffer, prefix: str, bias: bool) -> Buffer:
        layers = [whole(Projection(f"{prefix}.{name}_proj", self.width, self.width, bias)) for name in "qkv"]
        return self.project("qkv", x, layers)

    def attend(self, qkv: Buffer, norms: "HeadNorms | None" = None, scale: float | None = None) -> Buffer:
        """Records attention over the whole tile, which begins a new stage, and returns the heads' outputs."""
        self._pages.reverse()
        write = ops.WriteCache(qkv, self._pages[0], self.heads, eps=self.eps, normalizes_values=bool(norms))
        write.query_norm, write.key_norm = norms or (None, None)
        if self._rope:
            self.record(self._rope)
            write.angles = self._rope.out
        self.record(write)
        self.record(ops.WriteRows(self._queries, qkv))
        self._end_stage()
        self.resume()
        queries, attended = (self.buffer(role, self._queries.width) for role in ("queries", "attended"))
        self.record(ops.ReadRows(queries, self._queries, queries.width))
        scale = scale or self.head_size**-0.5
        self.record(ops.Attention(attended, queries, self._pages[0], self.heads, scale, whole_images=True))
        return attended

    def end_attention(self, attended: Buffer, name: str, bias: bool) -> None:
        self.end_block(self.linear("delta", attended, self.weight(name, self.width, attended.width, bias), fp32=True))

    def concatenated(self, fp32: bool = False) -> Buffer:
        """Begins a stage with a row for each token, which has its patches' rows side by side."""
        return self._tokens(self.buffer(f"merged, fp32: {fp32}", self._patches_per_token * self.width, fp32), 1, 1.0)

    def averaged(self, scale: float = 1.0) -> Buffer:
        """Begins a stage with a row for each token, which is the mean of its patches' rows, times `scale`."""
        count = self._patches_per_token
        return self._tokens(self.buffer("pooled", self.width, fp32=True), count, scale / count)

    def _tokens(self, out: Buffer, terms: int, scale: float) -> Buffer:
        self._end_stage()
        self._begin_stage()
        self.record(ops.ReadRows(out, self._stream, self._patches_per_token * self.width, terms=terms, scale=scale))
        return out

    def emit(self, x: Buffer, weight: Matrix, features: int = 0) -> None:
        """Ends a stage of tokens with the projection to the decoder's width. Features 0 replace the embeddings."""
        self.record(ops.Linear(self._output, x, weight))
        self.yields[-1] = features


class HeadNorms(NamedTuple):
    """RMSNorms of each head's query and key. With them, values are normalized too, without a weight."""

    query: Vector
    key: Vector
