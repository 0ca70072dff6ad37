"""This module finds the parts of a GGUF file, in a folder or on the hub, and joins their headers."""

import glob
import os
import re
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from ...errors import ModelError
from ..checkpoints.ggml import GgmlTensor
from ..checkpoints.tensor_files import CheckpointFile, Rectangle
from ..files import WEIGHT_FILES, ModelFiles, check_content
from .header import Header, read_header
from .metadata import Metadata
from .settings import config_of, pooling_of
from .vocabulary import generation_settings, other_end_tokens, tokenizer_of, tokenizer_settings, unused_sampling_keys

if TYPE_CHECKING:
    from ..hub import HubFile

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_WITH_TYPE = re.compile(r"(.+):([\w.-]+)")
_NO_MODEL = re.compile(r"mmproj|^imatrix|\.imatrix\.gguf$")  # a vision encoder, or the statistics for quantizing


def open_files(model: str, revision: str | None, progress: bool, gguf_file: str | None = None) -> ModelFiles:
    path = Path(model).expanduser()
    if os.path.isfile(path) and not gguf_file and (path.suffix.lower() == ".gguf" or _starts_as_gguf(path)):
        return GgufFiles(model, ModelFiles(str(path.parent)), path.name)
    if model.lower().endswith(".gguf") and not os.path.isdir(path) and not gguf_file:
        raise ModelError(f"There is no file {model!r}. For one on the hub, give its repository and gguf_file=.")
    repository = model
    if (typed := _WITH_TYPE.fullmatch(model)) and not os.path.exists(path):
        if gguf_file:
            raise ModelError(f"{model} already names a GGUF type, so leave out gguf_file.")
        repository, gguf_file = typed[1], _file_of_type(ModelFiles(typed[1], revision), typed[2])
    if gguf_file:
        parts = _PART.sub(r"\1-?????-of-\2.gguf", glob.escape(gguf_file))
        return GgufFiles(model, ModelFiles(repository, revision, progress, main_files=(parts,)), gguf_file)
    files = ModelFiles(model, revision, progress)
    # Many GGUF repositories have a config.json too, so the other weights decide.
    if (folder := files.folder) and not (
        files.find("config.json") and any(any(folder.glob(each)) for each in WEIGHT_FILES)
    ):
        found = {_parts(each.name)[0] for each in folder.glob("*.gguf") if not _NO_MODEL.search(each.name)}
        if len(found) > 1:
            raise ModelError(f"{model} has several GGUF files. Choose one with gguf_file=: {', '.join(sorted(found))}.")
        if found:
            return GgufFiles(model, files, found.pop())
    return files


def _file_of_type(files: ModelFiles, kind: str) -> str:
    """Finds the file that a name such as owner/repository:Q4_K_M means."""

    def first_parts(ending: str) -> list[str]:
        names = files.names_like(re.compile(rf"{ending}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE))
        return sorted({_parts(name)[0] for name in names if not _NO_MODEL.search(PurePosixPath(name).name)})

    found = first_parts(rf"(^|[-._/]){re.escape(kind)}")
    if len(found) == 1:
        return found[0]
    if found:
        raise ModelError(f"{files.name} has several {kind} files. Choose one with gguf_file=: {', '.join(found)}.")
    known = f" The ones at hand are {', '.join(others[:40])}." if (others := first_parts("")) else ""
    raise ModelError(f"{files.name} has no GGUF file of the type {kind}.{known}")


def _starts_as_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _parts(name: str) -> list[str]:
    if not (match := _PART.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[2]}.gguf" for part in range(1, max(1, int(match[2])) + 1)]


class GgufFiles(ModelFiles):
    """A GGUF model has no other files, so `find` finds nothing and `json` answers from the file's metadata.

    Of a file that is still on the hub, only the header is read until `fetch` is called.
    """

    gguf_file: str

    def __init__(self, model: str, around: ModelFiles, gguf_file: str) -> None:
        self.name, self.folder, self.gguf_file = model, around.folder, gguf_file
        self._around, self._hub = around, None
        parts = [around.peek(name) for name in _parts(gguf_file)]
        self.is_fetched = all(isinstance(part, Path) for part in parts)
        self.header = self._joined(parts)
        metadata = self.header.metadata
        self.pooling = pooling_of(metadata)
        self._json = {
            "config.json": config_of(self.header),
            "tokenizer_config.json": tokenizer_settings(metadata),
            "generation_config.json": generation_settings(metadata),
        }
        self._other_ends = other_end_tokens(metadata)
        self.warnings = _warnings(self.header)
        metadata.refuse_other_keys(of_tokenizer=False)

    @property
    def revision(self) -> str | None:
        return self._around.revision

    @property
    def address(self) -> tuple[str, str | None, bool, str | None]:
        return *self._around.address[:3], self.gguf_file

    def fetch(self) -> None:
        if not self.is_fetched:
            fetched = self._joined([self._around.require(name) for name in _parts(self.gguf_file)])
            if fetched.metadata.fields != self.header.metadata.fields:
                raise ModelError(f"{self.gguf_file} of {self.name} changed on the hub while it loaded. Try again.")
            self.header, self.is_fetched = self.header._replace(tensors=fetched.tensors), True

    def find(self, name: str, download: bool = True) -> Path | None:
        return None

    def json(self, name: str) -> dict[str, Any]:
        content = self.stated(name)
        if name == "generation_config.json":
            content["eos_token_id"] = list(dict.fromkeys(content["eos_token_id"] + self._other_ends))
        return content

    def own_tokenizer(self) -> tokenizers.Tokenizer:
        return tokenizer_of(self.header.metadata)

    def stated(self, name: str) -> dict[str, Any]:
        return dict(self._json.get(name, {}))

    def _joined(self, parts: "list[Path | HubFile]") -> Header:
        fields: dict[str, Any] = {}
        tensors: dict[str, GgmlTensor] = {}
        for part in parts:
            own_fields, own_tensors = _read(part)
            if repeated := own_tensors.keys() & tensors.keys():
                raise ModelError(f"{min(repeated)} is in two parts of {self.gguf_file}. Download them again.")
            fields, tensors = own_fields | fields, tensors | own_tensors
        metadata = Metadata(self.name, fields, self.gguf_file)
        # Without its last part, a model could pass for one with tied embeddings.
        if max(1, metadata.count("split.count", 0)) != len(parts) and "split.count" in fields:
            raise metadata.error("split.count", "its parts must keep their names, such as NAME-00001-of-00002.gguf")
        if metadata.get("split.tensors.count", len(tensors)) != len(tensors):
            raise metadata.error("split.tensors.count", f"its parts hold {len(tensors)}. Download them again")
        return Header(metadata, tensors)


def _warnings(header: Header) -> list[str]:
    warnings, tensors = [], header.tensors
    widened = {each.kind.name for each in tensors.values() if each.is_widened}
    for name, gate in tensors.items():
        # An expert's gate and up projections are one matrix, which has one format.
        up = tensors.get(name.replace("ffn_gate_exps.weight", "ffn_up_exps.weight"), gate)
        widened |= {gate.kind.name, up.kind.name} if up.kind != gate.kind else set()
    if widened:
        warnings.append(
            f"Some {', '.join(sorted(widened))} tensors are widened to floats, and so take more memory than in the "
            'file. quantization="int8" would halve these.'
        )
    if unused := unused_sampling_keys(header.metadata):
        warnings.append(f"The file's {', '.join(unused)} is for llama.cpp's sampler, and is not applied.")
    return warnings


class _UnfetchedFile(CheckpointFile):
    """This stands in for a file on the hub while a model is planned, which reads only its RoPE factors."""

    def __init__(self, remote: "HubFile") -> None:
        self.path = Path(remote.repository, remote.name)
        self._remote = remote

    def read(self, part: Rectangle) -> NDArray[np.uint8]:
        data = bytearray(self._remote.read(part.offset, part.rows * part.stride))
        return np.frombuffer(data, np.uint8).reshape(part.rows, -1)[:, part.left : part.right]


def _read(part: "Path | HubFile") -> tuple[dict[str, Any], dict[str, GgmlTensor]]:
    if not isinstance(part, Path):
        return read_header(_UnfetchedFile(part), part.size, part.read)
    if not _starts_as_gguf(part):
        check_content(part)
    file = CheckpointFile(part)
    with part.open("rb") as opened:
        return read_header(file, os.fstat(opened.fileno()).st_size, lambda start, size: opened.read(size))
