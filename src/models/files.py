"""This module finds a model's files, in a local folder or on the Hugging Face hub."""

import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from ..errors import ModelError
from ..sizes import MiB

if TYPE_CHECKING:
    import tokenizers

    from .hub import HubFile, HubRepository

WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
MAX_JSON_BYTES = 128 * MiB
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


class ModelFiles:
    """Files are fetched one at a time, so that nothing is downloaded that won't be read.

    A copy in the hub's cache counts as whole if it has a file that matches one of `main_files`.
    """

    gguf_file: str | None = None
    is_fetched = True  # False while a GGUF file's tensors are known only from its header on the hub

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        progress: bool = False,
        main_files: tuple[str, ...] = WEIGHT_FILES,
    ) -> None:
        self.name = model
        self.folder: Path | None = None
        self._hub: HubRepository | None = None
        self._found: dict[str, Path | None] = {}
        path = Path(model).expanduser()
        if os.path.isdir(path):
            self.folder = path.absolute()
        elif os.path.exists(path):
            raise ModelError(f"{model} is a file. Give the folder that holds config.json and the weights.")
        elif not _HUB_NAME.fullmatch(model):
            raise ModelError(f"There is no folder {model!r}, and it is not a hub name such as 'owner/model'.")
        else:
            from . import hub

            self._hub = hub.HubRepository(model, revision, progress, main_files)

    @property
    def revision(self) -> str | None:
        """The revision on the hub, which is a commit from the first download on."""
        return self._hub.revision if self._hub else None

    @property
    def address(self) -> tuple[str, str | None, bool, str | None]:
        """The arguments to `open_files` with which another process opens these same files."""
        return str(self.folder or self.name), self.revision, False, self.gguf_file

    @property
    def for_transformers(self) -> dict[str, Any]:
        """The arguments with which `from_pretrained` reads these same files, and leaves a failing hub alone."""
        # Even with local_files_only=True, transformers asks the hub whether a model is an adapter.
        folder = self._hub.snapshot if self._hub and self._hub.failure else self.folder
        return {"pretrained_model_name_or_path": folder or self.name, "revision": self.revision}

    def find(self, name: str, download: bool = True) -> Path | None:
        self._check_inside(name)
        if not self._hub:
            return self.folder / name if self.folder and os.path.isfile(self.folder / name) else None
        if download and name not in self._found:
            self._found[name] = self._hub.fetch(name)
        return self._found[name] if name in self._found else self._hub.cached(name)

    def require(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise self._missing(name)

    def peek(self, name: str) -> "Path | HubFile":
        """Works like `require`, but leaves a file on the hub if it is not in the cache."""
        self._check_inside(name)
        if found := self._hub.peek(name) if self._hub else self.find(name):
            return found
        raise self._missing(name)

    def names_like(self, pattern: re.Pattern[str]) -> list[str]:
        if self._hub:
            return self._hub.names_like(pattern)
        assert self.folder
        paths = (path for depth in ("*", "*/*") for path in self.folder.glob(depth))
        return list(filter(pattern.search, (path.relative_to(self.folder).as_posix() for path in paths)))

    def _check_inside(self, name: str) -> None:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or re.search(r"[\\:\0]", name):
            raise ModelError(f"{self.name} names the file {name!r}, which is outside its folder.")

    def _missing(self, name: str) -> ModelError:
        if self._hub and self._hub.failure:
            return ModelError(f"{name} of {self.name} is not in the cache, and {self._hub.failure}.")
        if name in ("config.json", "model.safetensors") and self.name.lower().endswith("gguf"):
            return ModelError(f"{self.name} has no {name}. If it holds GGUF files, choose one with gguf_file=.")
        if self.folder:
            return ModelError(
                f"{self.folder / name} is missing. Download it, or check that this is the model's folder."
            )
        return ModelError(
            f"Could not get {name} of {self.name}, which is not a folder here or in the hub's cache. Check the "
            "spelling. Nothing is downloaded while HF_HUB_OFFLINE is set."
        )

    def json(self, name: str) -> dict[str, Any]:
        """Returns a file's JSON object, or an empty dict if there is no such file."""
        path = self.find(name)
        return read_json(path) if path else {}

    def own_tokenizer(self) -> "tokenizers.Tokenizer | None":
        """Returns the tokenizer, if it is not kept in the usual files."""
        return None

    def stated(self, name: str) -> dict[str, Any]:
        """Works like `json`, but leaves out whatever is inferred. Batch jobs are stamped with this."""
        return self.json(name)


def check_content(path: Path) -> None:
    """Rejects the commonest wrong files with a clear error: a Git LFS pointer, or a GGUF file."""
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise ModelError(f"Could not read {path}: {error.strerror}.") from error
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    if start.startswith(b"GGUF"):
        raise ModelError(f"{path} is a GGUF file. Give its own path as the model.")


def read_text(path: Path) -> str:
    """Reads a text file however an editor saved it: UTF-8, UTF-16 or UTF-32, with LF or CRLF line endings."""
    check_content(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ModelError(f"{path} is larger than the limit of {MAX_JSON_BYTES // MiB} MiB.")
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not text ({error}). Save it as UTF-8, or download it again.") from error


def _parse(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Correct it, or download it again.") from error


def read_json_list(path: Path) -> list[dict[str, Any]]:
    content = _parse(path)
    if not isinstance(content, list) or not all(isinstance(each, dict) for each in content):
        raise ModelError(f"{path} should hold a list of JSON objects. Correct it, or download it again.")
    return content


def read_json(path: Path) -> dict[str, Any]:
    content = _parse(path)
    if not isinstance(content, dict):
        raise ModelError(f"{path} should hold a JSON object. Correct it, or download it again.")
    return content
