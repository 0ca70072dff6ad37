"""Reads slices of a checkpoint's tensors, holding only a few megabytes of the file at a time.

The safetensors library reads and checks the header. The slices are read here, since its `mmap` back end maps a
whole file, which a small host may refuse, and its `pread` back end reads a whole tensor for every slice of it.
"""

import math
import pickle
import threading
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...errors import ModelError, describe
from ...sizes import MiB
from ..files import ModelFiles, check_content, read_json
from .tensor_files import CheckpointFile, FileRegion, InMemory, Rectangle

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_BAND_BYTES = 16 * MiB
_MOST_BANDS = 4  # a quantized layer's codes, scales and zero points are read in turn
_ALL = slice(None)
_CURE = "Delete it and download it again."


class _Bands(threading.local):
    """A transposed weight is read as many narrow slices of columns, from left to right.

    Each slice would read the whole tensor from the file. So a wider band is read, and kept until it has been used up.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[object, Rectangle], NDArray[np.uint8]] = {}

    def read(self, file: CheckpointFile | FileRegion | InMemory, part: Rectangle) -> NDArray[np.uint8]:
        width, pieces = max(1, _BAND_BYTES // part.rows), []
        for left in range(part.left // width * width, part.right, width):
            band = part._replace(left=left, right=min(left + width, part.stride))
            data = self._kept.pop((file, band)) if (file, band) in self._kept else file.read(band)
            pieces.append(data[:, max(0, part.left - left) : part.right - left])
            if part.right < band.right:
                self._kept[file, band] = data
        while len(self._kept) > _MOST_BANDS:
            del self._kept[next(iter(self._kept))]
        return np.concatenate(pieces, axis=1)

    def clear(self) -> None:
        self._kept.clear()


_bands = _Bands()


def release_buffers() -> None:
    """Call this after a thread has read a model's weights."""
    _bands.clear()


@dataclass
class StoredTensor:
    file: CheckpointFile | FileRegion | InMemory
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int = 0
    load: Callable[[], Tensor] | None = None  # for a tensor that does not lie in the file row after row

    @property
    def path(self) -> Path | str:
        return self.file.path

    def entry(self, index: int) -> "StoredTensor":
        """Indexes the first axis."""
        size, load = math.prod(self.shape[1:]) * self.dtype.itemsize, self.load
        load_entry = (lambda: load()[index]) if load else None
        return StoredTensor(self.file, self.dtype, self.shape[1:], self.offset + index * size, load_entry)

    def reshaped(self, *shape: int) -> "StoredTensor":
        return replace(self, shape=shape)

    def read(self, rows: slice = _ALL, columns: slice = _ALL) -> Tensor:
        """Returns a 2-D slice. The last axis is the columns, and all the others together are the rows."""
        width = self.shape[-1] if self.shape else 1
        if self.load:
            return self.load().reshape(-1, width)[rows, columns].clone()
        first, last, _ = rows.indices(math.prod(self.shape[:-1]))
        left, right, _ = columns.indices(width)
        item = self.dtype.itemsize
        part = Rectangle(self.offset + first * width * item, last - first, width * item, left * item, right * item)
        is_narrow = 0 < 4 * (right - left) < width and part.rows * part.stride > MiB
        return torch.from_numpy(_bands.read(self.file, part) if is_narrow else self.file.read(part)).view(self.dtype)


@dataclass(kw_only=True)
class Logarithms(StoredTensor):
    """The logarithms of values that a file has. Their last bit may differ between CPUs, so a model uses `of`."""

    of: Callable[[], Tensor]

    def __post_init__(self) -> None:
        of = self.of
        self.load = lambda: of().log()


def _open_safetensors(source: CheckpointFile) -> dict[str, StoredTensor]:
    path = source.path
    try:
        with safe_open(path, "pt", backend="pread") as file:
            views = {name: file.get_slice(name) for name in file.offset_keys()}
            entries = {name: (view.get_dtype(), tuple(view.get_shape())) for name, view in views.items()}
    except SafetensorError as error:
        fault = "has a damaged header" if "invalid JSON" in str(error) else "is truncated, or is no safetensors file"
        raise ModelError(f"{path} {fault} ({error}). {_CURE}") from error
    # The library has checked that the tensors lie end to end, up to the end of the file.
    tensors = {}
    offset = path.stat().st_size
    for name, (dtype, shape) in reversed(entries.items()):
        if dtype not in DTYPES:
            raise ModelError(f"{name} in {path} is stored as {dtype}. Use a checkpoint in another format.")
        offset -= math.prod(shape) * DTYPES[dtype].itemsize
        tensors[name] = StoredTensor(source, DTYPES[dtype], shape, offset)
    return dict(reversed(tensors.items()))


def _unpickle(path: Path, device: str) -> dict[str, Tensor]:
    try:
        mapped = device == "cpu" and zipfile.is_zipfile(path)
        content = torch.load(path, map_location=device, weights_only=True, mmap=mapped)
        return {name: value for name, value in content.items() if isinstance(value, Tensor)}
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} is damaged, or holds code besides tensors, which is never run. Use a safetensors checkpoint."
        ) from error
    except Exception as error:
        raise ModelError(f"{path} is truncated or damaged ({describe(error)}). {_CURE}") from error


def _pickled_tensor(file: CheckpointFile, whole: dict[str, Tensor] | None, name: str) -> Tensor:
    if whole:
        return whole[name]
    tensor = _unpickle(file.path, "cpu")[name].clone(memory_format=torch.contiguous_format)
    file.verify(name, tensor.reshape(-1).view(torch.uint8).numpy())
    return tensor


def _open_pickle(file: CheckpointFile) -> dict[str, StoredTensor]:
    path = file.path
    whole = None if zipfile.is_zipfile(path) else _unpickle(path, "cpu")  # torch's oldest format has no index

    tensors = {}
    for name, tensor in (whole or _unpickle(path, "meta")).items():
        stored = tensors[name] = StoredTensor(file, tensor.dtype, tuple(tensor.shape))
        offset = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
        if offset is not None and tensor.is_contiguous():
            stored.offset = offset + int(tensor.storage_offset()) * tensor.itemsize
        else:
            stored.load = partial(_pickled_tensor, file, whole, name)
    return tensors


_SINGLE_FILES = ("model.safetensors", "pytorch_model.bin")


def _weight_files(files: ModelFiles, download: bool) -> list[Path] | None:
    for single in _SINGLE_FILES:
        if path := files.find(single, download):
            return [path]
        if index := files.find(f"{single}.index.json", download):
            weight_map = read_json(index).get("weight_map")
            if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
                raise ModelError(f"{index} has no weight_map from tensors to files. {_CURE}")
            names = sorted(set(weight_map.values()))
            present = [files.find(name, download=False) for name in names]
            return [files.require(name) for name in names] if download or all(present) else None
    # Older GPTQ and AWQ tools named the file after their settings.
    others = list(files.folder.glob("*.safetensors")) if files.folder else []
    if len(others) == 1 and "-of-" not in others[0].name:
        return others
    if download:
        files.require("model.safetensors.index.json" if others else "model.safetensors")
    return None


def open_file(path: Path) -> dict[str, StoredTensor]:
    check_content(path)
    file = CheckpointFile(path)
    return _open_safetensors(file) if path.suffix == ".safetensors" else _open_pickle(file)


def open_module(files: ModelFiles, folder: str) -> dict[str, StoredTensor]:
    """Opens a sentence-transformers module, which has a folder of its own. The folder is put before each name."""
    names = [f"{folder}/{name}" for name in _SINGLE_FILES]
    path = next(filter(None, map(files.find, names)), None) or files.require(names[0])
    return {f"{folder}.{name}": tensor for name, tensor in open_file(path).items()}


def open_checkpoint(files: ModelFiles, download: bool) -> dict[str, StoredTensor]:
    """Returns every tensor by name. Without `download`, there are none unless all the files are already here."""
    tensors: dict[str, StoredTensor] = {}
    for path in _weight_files(files, download) or []:
        tensors |= open_file(path)
    if download and not tensors:
        raise ModelError(f"The weight files of {files.name} hold no tensors. Download them again.")
    return tensors
