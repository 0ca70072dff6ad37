"""This module losslessly converts a stored layer's columns to the quantization group sizes that the kernels take."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.encoding import SPAN, Rows
from ...kernels.weights import Matrix, pad_columns
from ...sizes import round_up
from .stored import Stored


def _groups(source: Stored, columns: range) -> Tensor:
    assert source.encoding
    if source.group_of_column is None:
        return torch.arange(columns.start, columns.stop) // source.encoding.group
    return source.group_of_column[columns.start : columns.stop]


def _by_column(rows: Rows, groups: Tensor, spans: Tensor) -> Rows:
    """Returns the rows with scales and shifts gathered by `groups`, and factors gathered by `spans`."""
    picked = (None if part is None else part[:, own] for part, own in zip(rows[1:], (groups, groups, spans, spans)))
    return Rows(rows.values, *picked)


def dequantize(source: Stored, rows: Rows, columns: range) -> Tensor:
    if not source.encoding:
        return rows.values
    groups = _groups(source, columns)
    # To reuse `Encoding.decode`, treat each weight as its own row with a single group.
    spread = _by_column(rows, groups, groups * source.encoding.group // SPAN)
    single = Rows(rows.values.reshape(-1, 1), *(None if part is None else part.reshape(-1, 1) for part in spread[1:]))
    return replace(source.encoding, group=1).decode(single).view(rows.values.shape)


def regroup(matrix: Matrix, like: Stored, columns: range) -> Callable[[Rows], Rows]:
    """Sets the matrix's encoding, and returns the function that converts stored rows to it.

    Each of the kernels' groups, and each span of columns that shares a factor, lies within one of the checkpoint's.
    """
    assert like.encoding
    stored_group = like.encoding.group
    sizes = [64, 32] if like.encoding.is_plain and like.encoding.bits == 8 else [128, 64, 32]
    if like.encoding.has_factors:
        sizes = [stored_group]
    aligned = [size for size in sizes if stored_group % size == columns.start % size == 0]
    if like.group_of_column is None and aligned and not (like.factors_vary and columns.start % SPAN):
        matrix.encoding = replace(like.encoding, group=aligned[0])
        firsts = torch.arange(columns.start, columns.start + matrix.depth, aligned[0]).clamp_max(columns.stop - 1)
        groups = firsts // stored_group
    else:
        groups = _sort_columns(matrix, like, columns, sizes)
    assert matrix.encoding
    spans = groups[:: SPAN // matrix.encoding.group] * stored_group // SPAN

    def convert(rows: Rows) -> Rows:
        assert matrix.encoding and rows.scales is not None
        values = pad_columns(rows.values, matrix.depth) if matrix.order is None else rows.values[:, matrix.order]
        rows = rows._replace(values=values, scales=rows.scales.to(matrix.encoding.scale_dtype))
        return _by_column(rows, groups, spans)

    return convert


def _sort_columns(matrix: Matrix, like: Stored, columns: range, sizes: list[int]) -> Tensor:
    """Sorts the columns by stored group, padding each to whole kernel groups, and sets the matrix's order.

    Returns the stored group from which each kernel group takes its scale.
    """
    assert like.encoding
    own = _groups(like, columns)
    counts = torch.bincount(own).tolist()
    size = next((size for size in sizes if all(count % size == 0 for count in counts)), sizes[-1])
    runs = dict(enumerate(own.argsort(stable=True).split_with_sizes(counts)))
    kept = [group for group, run in runs.items() if len(run)]
    if like.encoding.has_factors:  # a span that has any column keeps all of its groups
        together = SPAN // size
        kept = [
            span * together + at for span in sorted({group // together for group in kept}) for at in range(together)
        ]
    padded = [runs.get(group, own[:0]) for group in kept]
    padded = [pad_columns(run + 1, round_up(max(len(run), 1), size)) - 1 for run in padded]
    matrix.encoding = replace(like.encoding, group=size)
    matrix.order = torch.cat(padded)
    # An empty group takes the scale of its neighbour, which is in the same span.
    groups = torch.tensor(kept).clamp_max(len(counts) - 1)
    return groups.repeat_interleave(torch.tensor([len(run) // size for run in padded]))
