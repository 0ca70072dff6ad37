"""This module parses the header of a GGUF file, with the checks that llama.cpp's reader makes.

The `gguf` library's reader maps the whole file, trusts every count, and makes two arrays for each token.
"""

import functools
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...errors import ModelError
from ...sizes import MiB, round_up
from ..checkpoints.ggml import FLOAT_TYPES, GgmlTensor
from ..checkpoints.tensor_files import CheckpointFile
from .metadata import Metadata

MAX_HEADER_BYTES = 128 * MiB
_MAX_ENTRIES = 2**21  # in one array, or in the tables of keys and of tensors
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


class Header(NamedTuple):
    metadata: Metadata
    tensors: dict[str, GgmlTensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))


class _Parser:
    def __init__(self, name: str, size: int, read: Callable[[int, int], bytes]) -> None:
        self.name, self.size, self._read = name, size, read
        self.place = "its start"
        self.at = 0
        self._data = bytearray()

    def damaged(self, problem: str) -> ModelError:
        return ModelError(f"{self.name} is truncated or damaged: at {self.place:.100}, {problem}. Download it again.")

    def _take(self, size: int) -> bytearray:
        start, self.at = self.at, self.at + size
        if self.at > len(self._data):
            if self.at > min(self.size, MAX_HEADER_BYTES):
                raise self.damaged(f"the header runs past the file's end, or past {MAX_HEADER_BYTES // MiB} MiB")
            # Each read may be a request to the hub, so they double in size.
            have = len(self._data)
            self._data += self._read(have, min(self.size, max(self.at, 2 * have, MiB)) - have)
        return self._data[start : self.at]

    def number(self, layout: str) -> Any:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))[0]

    def count(self) -> int:
        count: int = self.number("Q")
        if count > _MAX_ENTRIES:
            raise self.damaged(f"there are {count:,} entries, and the limit is {_MAX_ENTRIES:,}")
        return count

    def texts(self, count: int) -> list[str]:
        """A vocabulary has up to a million texts, so this calls `_take` only where the buffer ends."""
        texts, data, length_at = [], self._data, _LENGTH.unpack_from
        try:
            for _ in range(count):
                start = self.at + _LENGTH.size
                if start <= len(data) and (end := start + length_at(data, self.at)[0]) <= len(data):
                    self.at = end
                    texts.append(data[start:end].decode())
                else:
                    texts.append(self._take(self.number("Q")).decode())
        except UnicodeDecodeError as error:
            raise self.damaged("a text is not UTF-8") from error
        return texts

    def new_name(self, taken: dict[str, Any]) -> str:
        (name,) = self.texts(1)
        if not name or name in taken:
            raise self.damaged(f"the next name, {name!r:.100}, is empty or repeated")
        self.place = name
        return name

    def value(self) -> Any:
        kind = self.number("I")
        is_array = kind == _ARRAY
        kind, count = (self.number("I"), self.count()) if is_array else (kind, 1)
        if kind == _STRING:
            values = self.texts(count)
        elif kind in _NUMBERS:
            dtype = np.dtype(f"<{_NUMBERS[kind]}")
            values = np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()
        else:
            raise self.damaged(f"a value has the unknown type {kind}")
        return values if is_array else values[0]


def read_header(
    file: CheckpointFile, size: int, read: Callable[[int, int], bytes]
) -> tuple[dict[str, Any], dict[str, GgmlTensor]]:
    """Returns the metadata and the tensors of one file. `read` takes an offset and a number of bytes."""
    parser = _Parser(str(file.path), size, read)
    if parser.number("4s") != b"GGUF":
        raise ModelError(f"{file.path} is no GGUF file. Download it again.")
    if (version := parser.number("I")) not in (2, 3):
        what = f"has version {version} of GGUF" if version & 0xFFFF else "is for a machine of the other byte order"
        raise ModelError(f"{file.path} {what}. headrace reads versions 2 and 3, in little-endian order.")
    tensor_count, key_count = parser.count(), parser.count()
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        name = parser.new_name(metadata)
        metadata[name] = parser.value()
    alignment, parser.place = metadata.get("general.alignment", 32), "general.alignment"
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise parser.damaged("the value is no power of two")

    tensors: dict[str, GgmlTensor] = {}
    end = 0
    for _ in range(tensor_count):
        name = parser.new_name(tensors)
        tensor = tensors[name] = _tensor(parser, file)
        if tensor.offset != round_up(end, alignment):
            raise parser.damaged("the data does not follow that of the tensor before")
        end = tensor.offset + tensor.row_bytes * math.prod(tensor.shape[:-1])
    start = round_up(parser.at, alignment)
    if tensors and start + end > size:
        raise parser.damaged(f"the data ends at byte {start + end:,}, and the file has {size:,}")
    for tensor in tensors.values():
        tensor.offset += start
    return metadata, tensors


def _tensor(parser: _Parser, file: CheckpointFile) -> GgmlTensor:
    import gguf

    if not 1 <= (axes := parser.number("I")) <= 4:
        raise parser.damaged(f"the tensor has {axes} axes")
    shape = tuple(reversed([parser.number("Q") for _ in range(axes)]))
    number, offset = parser.number("I"), parser.number("Q")
    if not _can_read(number):
        raise ModelError(
            f"{parser.place} in {file.path} has ggml's type {number}, which the installed gguf package can't read. "
            "Upgrade that package, or choose another quantization."
        )
    kind = gguf.GGMLQuantizationType(number)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if not all(shape) or shape[-1] % block:
        raise parser.damaged(f"the shape {list(shape)} does not suit the type {kind.name}")
    row_bytes = shape[-1] // block * block_bytes
    dtype = FLOAT_TYPES.get(kind.name, FLOAT_TYPES["F16"])
    matrix_bytes = row_bytes * math.prod(shape[-2:-1])
    return GgmlTensor(file, dtype, shape, offset, kind=kind, row_bytes=row_bytes, matrix_bytes=matrix_bytes)


@functools.cache
def _can_read(number: int) -> bool:
    import gguf

    try:
        kind = gguf.GGMLQuantizationType(number)
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except (ValueError, NotImplementedError):
        return False
    return True
