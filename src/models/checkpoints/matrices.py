"""Joins slices of stored layers into the matrices that the kernels take."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...kernels.weights import Matrix, Rows, Vector, concatenate, pad_columns
from ...sizes import round_up
from .formats import Formats, Projection, Stored
from .quantize import GROUPS, quantize

Role = Literal["layer", "vocabulary", "small"]


class Piece(NamedTuple):
    """Some evenly spaced rows of a layer."""

    layer: Projection
    rows: range

    def part(self, rows: range) -> "Piece":
        return Piece(self.layer, self.rows[rows.start : rows.stop])

    def unzipped(self) -> "list[Piece]":
        """The even rows, and the odd ones."""
        return [Piece(self.layer, self.rows[0::2]), Piece(self.layer, self.rows[1::2])]

    def runs(self, size: int) -> "list[Piece]":
        return [self.part(range(start, start + size)) for start in range(0, len(self.rows), size)]

    def split(self, *sizes: int) -> "list[Piece]":
        """The layers that a checkpoint stores one above another."""
        return [self.part(range(end - size, end)) for size, end in zip(sizes, accumulate(sizes))]


def whole(layer: Projection) -> Piece:
    return Piece(layer, range(layer.rows))


def _merged(pieces: list[Piece]) -> list[Piece]:
    """Neighbours in one layer are read as one."""
    merged = pieces[:1]
    for layer, rows in pieces[1:]:
        last = merged[-1]
        if last.layer == layer and last.rows.stop == rows.start and last.rows.step == rows.step == 1:
            merged[-1] = Piece(layer, range(last.rows.start, rows.stop))
        else:
            merged.append(Piece(layer, rows))
    return merged


class Matrices:
    def __init__(self, formats: Formats, dtype: torch.dtype, bits: int) -> None:
        self.formats = formats
        self.dtype = dtype
        self.bits = bits

    def vector(self, name: str, size: int | tuple[int, ...], offset: float = 0.0, scale: float = 1.0) -> Vector:
        shape = (size,) if isinstance(size, int) else size
        if self.formats.tensors:
            self.formats.tensor(name, *shape)
        return Vector(math.prod(shape), lambda: (self.formats.tensors[name].read().flatten().float() + offset) * scale)

    def join(self, pieces: list[Piece], columns: range | None = None, role: Role = "layer") -> Matrix:
        """The pieces one above another, or only some of their columns."""
        pieces = _merged(pieces)
        columns = columns or range(pieces[0].layer.columns)
        across = slice(columns.start, columns.stop)
        layers = dict.fromkeys(piece.layer for piece in pieces)
        opened = {layer: self.formats.open(layer, role == "layer") for layer in layers}
        stored = [opened[piece.layer] for piece in pieces]
        matrix = Matrix(sum(len(piece.rows) for piece in pieces), len(columns), lambda *_: Rows(torch.empty(0)))
        convert: Callable[[Stored, Rows], Rows]
        if self._stays_packed(stored):
            convert = _regroup(matrix, stored[0], columns)
        else:
            # Errors in the vocabulary's rows go straight into the logits, so it never drops below 8 bits.
            matrix.bits = {"layer": self.bits, "vocabulary": 8 if self.bits else 0, "small": 0}[role]
            matrix.group = GROUPS.get(matrix.bits, matrix.group)

            def convert(source: Stored, rows: Rows) -> Rows:
                values = _floats(source, rows, columns)
                return quantize(values, matrix.bits) if matrix.bits else Rows(values.to(self.dtype))

        def read(start: int, stop: int) -> Rows:
            parts = []
            for piece, source in zip(pieces, stored):
                if rows := piece.rows[max(start, 0) : max(stop, 0)]:
                    parts.append(convert(source, _read(source, rows, across)))
                start, stop = start - len(piece.rows), stop - len(piece.rows)
            return concatenate(parts)

        matrix.read = read
        if pieces[0].layer.bias:
            biases = [(self.formats.bias(layer), rows) for layer, rows in pieces]
            if columns.start == 0:  # one shard adds it
                matrix.bias = Vector(matrix.rows, lambda: torch.cat([bias()[0, list(rows)] for bias, rows in biases]))
        return matrix

    def transposed(self, piece: Piece) -> Matrix:
        """Of a small piece. It is in floats, since the groups of a quantized one would run the wrong way."""
        source, columns = self.formats.open(piece.layer, False), range(piece.layer.columns)

        def read(start: int, stop: int) -> Rows:
            values = _floats(source, _read(source, piece.rows, slice(0, len(columns))), columns)
            return Rows(values.T[start:stop].to(self.dtype))

        return Matrix(len(columns), len(piece.rows), read)

    def _stays_packed(self, stored: list[Stored]) -> bool:
        first = stored[0]
        if not first.bits or 0 < self.bits < first.bits or (first.wide_scales and self.dtype == torch.float32):
            return False
        return all(
            (each.bits, each.group) == (first.bits, first.group) and _same(each.group_of_column, first.group_of_column)
            for each in stored[1:]
        )


def _read(source: Stored, rows: range, columns: slice) -> Rows:
    stored = source.read(slice(rows[0], rows[-1] + 1), columns)
    return Rows(*(part[:: rows.step] for part in stored if part is not None))


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other if one is None or other is None else torch.equal(one, other)


def _groups(source: Stored, columns: range) -> Tensor:
    if source.group_of_column is None:
        return torch.arange(columns.start, columns.stop) // source.group
    return source.group_of_column[columns.start : columns.stop]


def _floats(source: Stored, rows: Rows, columns: range) -> Tensor:
    if rows.scales is None or rows.zeros is None:
        return rows.values
    groups = _groups(source, columns)
    return (rows.values.float() - rows.zeros[:, groups]) * rows.scales.float()[:, groups]


def _regroup(matrix: Matrix, like: Stored, columns: range) -> Callable[[Stored, Rows], Rows]:
    """Sets the matrix's format. Each of the kernels' groups must lie within one of the checkpoint's."""
    matrix.bits = like.bits
    sizes = (128, 64, 32) if like.bits == 4 else (64, 32)
    aligned = [size for size in sizes if like.group % size == columns.start % size == 0]
    if like.group_of_column is None and aligned:
        matrix.group = aligned[0]
        sources = torch.arange(columns.start, columns.stop, matrix.group) // like.group
    else:
        # Sort the columns by group, and pad each group to whole kernel groups.
        groups = _groups(like, columns)
        counts = torch.bincount(groups).tolist()
        matrix.group = next((size for size in sizes if all(count % size == 0 for count in counts)), 32)
        runs = [run for run in groups.argsort(stable=True).split_with_sizes(counts) if len(run)]
        matrix.order = torch.cat([pad_columns(run + 1, round_up(len(run), matrix.group)) - 1 for run in runs])
        sources = groups[matrix.order[:: matrix.group]]

    def convert(source: Stored, rows: Rows) -> Rows:
        assert rows.scales is not None and rows.zeros is not None
        values = pad_columns(rows.values, matrix.depth) if matrix.order is None else rows.values[:, matrix.order]
        return Rows(values, rows.scales[:, sources].half(), rows.zeros[:, sources])

    return convert
