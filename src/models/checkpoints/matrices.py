"""This module joins slices of stored layers into the matrices that the kernels take."""

import math
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import torch

from ...kernels.encoding import Rows
from ...kernels.weights import Matrix, Origin, Vector, concatenate
from ...portable_math import exp
from ..portable_tensors import each
from .formats import Formats
from .quantize import ENCODINGS, quantize
from .regrouping import dequantize, regroup
from .stored import Projection, Stored
from .tensors import Logarithms

Role = Literal["layer", "vocabulary", "small", "widened"]  # "widened" is a layer that must leave its stored format


class Piece(NamedTuple):
    """A piece is a range of a stored layer's rows."""

    layer: Projection
    rows: range

    def part(self, rows: range) -> "Piece":
        return Piece(self.layer, self.rows[rows.start : rows.stop])

    def deinterleaved(self) -> "list[Piece]":
        """Returns the even rows and the odd rows."""
        return [Piece(self.layer, self.rows[0::2]), Piece(self.layer, self.rows[1::2])]

    def runs(self, size: int) -> "list[Piece]":
        return [self.part(range(start, start + size)) for start in range(0, len(self.rows), size)]

    def split(self, *sizes: int) -> "list[Piece]":
        """Splits a fused layer into consecutive pieces of the given sizes."""
        return [self.part(range(end - size, end)) for size, end in zip(sizes, accumulate(sizes))]


def whole(layer: Projection) -> Piece:
    return Piece(layer, range(layer.rows))


def _merged(pieces: list[Piece]) -> list[Piece]:
    """Merges adjacent pieces of the same layer, so that they are read at once."""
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
        tensors = self.formats.tensors
        if tensors.all:
            tensors.take(name, *shape)
        return Vector(math.prod(shape), lambda: (tensors.all[name].read().flatten().float() + offset) * scale)

    def exponentials(self, name: str, size: int | tuple[int, ...]) -> Vector:
        """Reads a small vector that is stored as its logarithms."""
        logarithms, stored = self.vector(name, size), self.formats.tensors.all

        def read() -> torch.Tensor:
            tensor = stored[name]
            return tensor.of().flatten() if isinstance(tensor, Logarithms) else each(exp, logarithms.read())

        return Vector(logarithms.size, read)

    def group_by_format(self, pieces: list[Piece]) -> list[list[Piece]]:
        """Splits the pieces into consecutive groups of one format, each of which can be joined without dequantizing."""
        merged = _merged(pieces)
        opened = {layer: self.formats.open(layer, True) for layer in {piece.layer for piece in merged}}
        runs = [merged[:1]]
        for last, piece in pairwise(merged):
            if _same_format(opened[last.layer], opened[piece.layer]):
                runs[-1].append(piece)
            else:
                runs.append([piece])
        return runs

    def join(self, pieces: list[Piece], columns: range | None = None, role: Role = "layer") -> Matrix:
        """Concatenates the pieces' rows into one matrix, optionally keeping only some `columns`."""
        pieces = _merged(pieces)
        columns = columns or range(pieces[0].layer.columns)
        across = slice(columns.start, columns.stop)
        layers = dict.fromkeys(piece.layer for piece in pieces)
        opened = {layer: self.formats.open(layer, role == "layer") for layer in layers}
        stored = [opened[piece.layer] for piece in pieces]
        matrix = Matrix(sum(len(piece.rows) for piece in pieces), len(columns), lambda *_: Rows(torch.empty(0)))
        packed = regroup(matrix, stored[0], columns) if role != "widened" and self._stays_packed(stored) else None
        # Errors in the embeddings and LM head go straight into the logits, so we never quantize them below 8 bits.
        bits = {"vocabulary": 8 if self.bits else 0, "small": 0}.get(role, self.bits)
        if not packed:
            matrix.encoding = ENCODINGS.get(bits)

        def convert(source: Stored, rows: Rows) -> Rows:
            if packed:
                return packed(rows)
            values = dequantize(source, rows, columns)
            return quantize(values, bits) if bits else Rows(values.to(self.dtype))

        def read(start: int, stop: int) -> Rows:
            parts = []
            for piece, source in zip(pieces, stored):
                if rows := piece.rows[max(start, 0) : max(stop, 0)]:
                    parts.append(convert(source, _read(source, rows, across)))
                start, stop = start - len(piece.rows), stop - len(piece.rows)
            return concatenate(parts)

        matrix.read = read
        matrix.origins = tuple(_origin(piece, columns) for piece in pieces)
        if pieces[0].layer.bias:
            biases = [(self.formats.bias(layer), rows) for layer, rows in pieces]
            if columns.start == 0:  # only one tensor parallel rank adds the bias
                matrix.bias = Vector(matrix.rows, lambda: torch.cat([bias()[0, list(rows)] for bias, rows in biases]))
        return matrix

    def transposed(self, piece: Piece) -> Matrix:
        """Returns a small piece's transpose as floats, since quantization groups would run along the wrong axis."""
        source, columns = self.formats.open(piece.layer, False), range(piece.layer.columns)

        def read(start: int, stop: int) -> Rows:
            values = dequantize(source, _read(source, piece.rows, slice(0, len(columns))), columns)
            return Rows(values.T[start:stop].to(self.dtype))

        return Matrix(len(columns), len(piece.rows), read, origins=(_origin(piece, columns, turned=True),))

    def _stays_packed(self, stored: list[Stored]) -> bool:
        first, encoding = stored[0], stored[0].encoding
        if not encoding or (first.wide_scales and self.dtype == torch.float32):
            return False
        narrower = self.bits < encoding.bits or (self.bits == encoding.bits == 8 and not encoding.is_plain)
        return not (self.bits and narrower) and all(_same_format(first, other) for other in stored[1:])


def _origin(piece: Piece, columns: range, turned: bool = False) -> Origin:
    return Origin(piece.layer.name, (piece.layer.rows, piece.layer.columns), piece.rows, columns, turned)


def _read(source: Stored, rows: range, columns: slice) -> Rows:
    stored = source.read(slice(rows[0], rows[-1] + 1), columns)
    return Rows(stored.values[:: rows.step], *(None if part is None else part[:: rows.step] for part in stored[1:]))


def _same_format(one: Stored, other: Stored) -> bool:
    if one.group_of_column is None or other.group_of_column is None:
        return one.encoding == other.encoding and one.group_of_column is other.group_of_column
    return one.encoding == other.encoding and torch.equal(one.group_of_column, other.group_of_column)
