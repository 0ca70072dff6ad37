"""This module finds the parts of a GGUF file, and reads their headers with the `gguf` library."""

import math
import os
import re
from pathlib import Path
from typing import Any

import torch

from ...errors import ModelError, describe
from ..checkpoints.ggml import FLOAT_TYPES, KEPT, GgmlTensor
from ..checkpoints.tensor_files import CheckpointFile
from ..config import ModelConfig
from ..files import ModelFiles, check_content
from .settings import Header, config_of
from .vocabulary import generation_settings, tokenizer_settings

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def open_files(model: str, revision: str | None, progress: bool, gguf_file: str | None = None) -> ModelFiles:
    path = Path(model).expanduser()
    if os.path.isfile(path) and not gguf_file and (path.suffix.lower() == ".gguf" or _starts_as_gguf(path)):
        return GgufFiles(model, ModelFiles(str(path.parent)), path.name)
    if model.lower().endswith(".gguf") and not os.path.isdir(path) and not gguf_file:
        raise ModelError(f"There is no file {model!r}. For one on the hub, give its repository and gguf_file=.")
    files = ModelFiles(model, revision, progress)
    if not gguf_file and files.folder and not files.find("config.json"):
        found = {_parts(each.name)[0] for each in files.folder.glob("*.gguf") if "mmproj" not in each.name}
        if len(found) > 1:
            raise ModelError(f"{model} has several GGUF files. Choose one with gguf_file=: {', '.join(sorted(found))}.")
        gguf_file = found.pop() if found else None
    return GgufFiles(model, files, gguf_file) if gguf_file else files


def _starts_as_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _parts(name: str) -> list[str]:
    if not (match := _PART.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[2]}.gguf" for part in range(1, max(1, int(match[2])) + 1)]


class GgufFiles(ModelFiles):
    """A GGUF model has no other files, so `find` finds nothing and `json` answers from the file's metadata."""

    def __init__(self, model: str, around: ModelFiles, gguf_file: str) -> None:
        metadata: dict[str, Any] = {}
        tensors: dict[str, GgmlTensor] = {}
        for name in _parts(gguf_file):
            own_metadata, own_tensors = _read(around.require(name))
            metadata = own_metadata | metadata
            tensors |= own_tensors
        super().__init__(str(around.folder or around.name), around.revision)
        self.name = model
        self.gguf_file = gguf_file
        self.header = Header(ModelConfig(model, metadata, gguf_file), tensors)
        self._json = {
            "config.json": config_of(self.header),
            "tokenizer_config.json": tokenizer_settings(self.header.metadata),
            "generation_config.json": generation_settings(self.header.metadata),
        }

    def find(self, name: str, download: bool = True) -> Path | None:
        return None

    def json(self, name: str) -> dict[str, Any]:
        return dict(self._json.get(name, {}))

    def widened_types(self) -> list[str]:
        return sorted({tensor.kind.name for tensor in self.header.tensors.values()} - KEPT.keys() - FLOAT_TYPES.keys())


def _read(path: Path) -> tuple[dict[str, Any], dict[str, GgmlTensor]]:
    import gguf

    if not _starts_as_gguf(path):
        check_content(path)
        raise ModelError(f"{path} is no GGUF file. Download it again.")
    file = CheckpointFile(path)
    try:
        reader = gguf.GGUFReader(path)
        metadata = {name: field.contents() for name, field in reader.fields.items()}
    except Exception as error:
        raise ModelError(
            f"{path} is truncated or damaged, or has a type that is newer than the gguf package ({describe(error)})."
        ) from error
    if reader.byte_order != "I":
        raise ModelError(f"{path} is for a machine of the other byte order.")
    tensors = {}
    for each in reader.tensors:
        shape = tuple(map(int, reversed(each.shape)))
        dtype = FLOAT_TYPES.get(each.tensor_type.name, torch.float16)
        row_bytes = gguf.quant_shape_to_byte_shape(shape, each.tensor_type)[-1]
        sizes = row_bytes, row_bytes * math.prod(shape[-2:-1])
        tensors[each.name] = GgmlTensor(file, dtype, shape, each.data_offset, None, each.tensor_type, *sizes)
    return metadata, tensors
