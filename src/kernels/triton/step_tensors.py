"""Finds the tensors that kernels take: a step's inputs, the recording's buffers and vectors, and the KV cache."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...sizes import ceil_div
from .. import ops
from ..memory import zeros
from ..rowmajor import RowMajorBackend
from ..step import Counts
from ..storage import Pages, State
from ..weights import Vector
from .launch import Launch, launch_on
from .tiles import Target, rows_per_program
from .workspace import Workspace


class StepTensors:
    def __init__(self, backend: RowMajorBackend, target: Target) -> None:
        self.backend = backend
        self.target = target
        self.workspace = Workspace(backend.spec, backend.limits)
        self.scratch = {name: zeros(*layout, backend.device) for name, layout in self.workspace.buffers.items()}
        self.launch = partial(launch_on, target)

    def step(self, part: str) -> Tensor:
        return self.scratch["step"][getattr(self.workspace.step, part) :]

    def image_words(self, word: int) -> Tensor:
        return self.step("images")[word * self.workspace.step.image_stride :]

    def count(self, name: str) -> Tensor:
        return self.step("counts")[Counts._fields.index(name) :]

    def table_starts(self, table: int) -> Tensor:
        return self.step("table_starts")[table * self.workspace.step.table_stride :]

    def tensors(self, **parts: ops.Buffer | Vector | None) -> dict[str, Tensor | None]:
        """Maps each named buffer or vector of the recording to its tensor."""
        tensors: dict[str, Tensor | None] = dict.fromkeys(parts)
        for name, part in parts.items():
            if isinstance(part, Vector):
                tensors[name] = self.backend.vectors[part]
            elif part:
                tensors[name] = self.backend.buffers[part]
        return tensors

    def cache_arguments(self, pages: Pages) -> dict[str, Any]:
        """Returns the arguments by which a kernel finds a layer's KV cache."""
        keys, values, scales = self.backend.views[pages]
        key_scales, value_scales = (None, None) if scales is None else scales.unbind(1)
        return dict(
            key_cache=keys, value_cache=values, key_scales=key_scales, value_scales=value_scales,
            table_starts=self.table_starts(self.backend.places[pages].table), tables=self.scratch["tables"],
            KEY_SIZE=pages.key_size, VALUE_SIZE=pages.value_size, LATENT=pages.latent,
        )  # fmt: skip

    def state_arguments(self, state: State) -> dict[str, Any]:
        """Returns the arguments by which a kernel finds a layer's recurrent state."""
        table, start = self.backend.places[state]
        return dict(
            cache=self.backend.cache.view(torch.float32), spans=self.step("spans"), tables=self.scratch["tables"],
            read_starts=self.table_starts(table), write_starts=self.table_starts(table + 1), state_start=start,
            BLOCK_FLOATS=self.backend.layout.block_floats,
            STATE_BLOCKS=self.backend.layout.state_blocks,
        )  # fmt: skip

    def rows(self, out: ops.Buffer, tokens: int) -> tuple[int, Tensor]:
        """Returns the most rows that `out` has in this bucket, and the tensor that holds a step's actual count."""
        if out.per_logit_row:
            return min(tokens, self.backend.limits.logit_rows), self.count("logit_rows")
        return tokens, self.count("tokens")

    def over_tokens(self, kernel: Any, tokens: int, columns: int = 1, /, **arguments: Any) -> Launch:
        """Launches a kernel that takes ROWS tokens per program, with `columns` programs along the second axis."""
        rows = rows_per_program()
        grid = (ceil_div(tokens, rows), columns)
        return self.launch(kernel, grid, count=self.count("tokens"), ROWS=rows, **arguments)
