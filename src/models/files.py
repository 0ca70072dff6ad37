"""This module finds a model's files, in a local folder or on the Hugging Face hub."""

import json
import logging
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import ModelError, describe
from ..sizes import MiB

logger = logging.getLogger("headrace")
MAX_JSON_BYTES = 128 * MiB
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


class ModelFiles:
    """Files are fetched one at a time, so that nothing is downloaded that won't be read."""

    gguf_file: str | None = None

    def __init__(self, model: str, revision: str | None = None, progress: bool = False) -> None:
        self.name = self._repository = model
        self.revision = revision
        self.progress = progress
        self.folder: Path | None = None
        self._found: dict[str, Path | None] = {}
        self._refusal: Exception | None = None
        path = Path(model).expanduser()
        if os.path.isdir(path):
            self.folder = path.absolute()
        elif os.path.exists(path):
            raise ModelError(f"{model} is a file. Give the folder that holds config.json and the weights.")
        elif not _HUB_NAME.fullmatch(model):
            raise ModelError(f"There is no folder {model!r}, and it is not a hub name such as 'owner/model'.")

    @property
    def address(self) -> tuple[str, str | None, bool, str | None]:
        """The arguments to `open_files` with which another process opens these same files."""
        return str(self.folder or self._repository), self.revision, False, self.gguf_file

    def find(self, name: str, download: bool = True) -> Path | None:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or re.search(r"[\\:\0]", name):
            raise ModelError(f"{self.name} names the file {name!r}, which is outside its folder.")
        if self.folder:
            return self.folder / name if os.path.isfile(self.folder / name) else None
        if name not in self._found:
            path = self._from_hub(name, download)
            if not path and not download:
                return None
            self._found[name] = path
        return self._found[name]

    def _from_hub(self, name: str, download: bool) -> Path | None:
        from huggingface_hub import errors, hf_hub_download
        from huggingface_hub.utils.tqdm import tqdm

        class Bar(tqdm):
            def __init__(bar, *args: Any, **options: Any) -> None:
                super().__init__(*args, **{**options, "disable": not self.progress})  # type: ignore[no-untyped-call]

        try:
            options: dict[str, Any] = {"local_files_only": not download, "tqdm_class": Bar}
            path = Path(hf_hub_download(self.name, name, revision=self.revision, **options))
        except errors.GatedRepoError as error:
            raise ModelError(
                f"{self.name} is gated. Accept its terms on its hub page, then run `hf auth login` or set HF_TOKEN."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(f"{self.name} has no revision {self.revision!r}. Check `revision`.") from error
        except (errors.EntryNotFoundError, errors.RepositoryNotFoundError) as error:
            if download and isinstance(error, errors.LocalEntryNotFoundError):
                self._check_absent(name, error)
            self._refusal = error
            return None
        except Exception as error:
            raise ModelError(f"Could not download {name} of {self.name}: {describe(error)}") from error
        # Pin the commit: every file then comes from one version, and cached ones need no request.
        self.revision = path.parents[len(PurePosixPath(name).parts) - 1].name
        return path

    def _check_absent(self, name: str, error: Exception) -> None:
        """Handles a request that the hub failed to answer.

        Treating that as "no such file" could silently lose a model's EOS tokens or its chat template.
        """
        from huggingface_hub import constants, try_to_load_from_cache

        is_known_absent = try_to_load_from_cache(self.name, name, revision=self.revision) is not None
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if is_known_absent or constants.HF_HUB_OFFLINE or status == 404:  # mirrors send a bare 404
            return
        if status:
            raise ModelError(
                f"Could not download {name} of {self.name}: the hub answered {status}. Try again."
            ) from error
        if name != "config.json":
            logger.warning("The hub can't be reached, so %s runs without %s, if it has one.", self.name, name)

    def require(self, name: str) -> Path:
        if path := self.find(name):
            return path
        if name == "config.json" and self.name.lower().endswith("gguf"):
            raise ModelError(f"{self.name} has no config.json. If it holds GGUF files, choose one with gguf_file=.")
        if self.folder:
            raise ModelError(f"{self.folder / name} is missing. Download it, or check that this is the model's folder.")
        raise ModelError(
            f"Could not get {name} of {self.name}, which is not a folder here or in the hub's cache. Check the "
            "spelling and the network. A private or gated model needs `hf auth login` or HF_TOKEN, and nothing is "
            "downloaded while HF_HUB_OFFLINE is set."
        ) from self._refusal

    def json(self, name: str) -> dict[str, Any]:
        """Returns a file's JSON object, or an empty dict if there is no such file."""
        path = self.find(name)
        return read_json(path) if path else {}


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
