"""Stores self-test and tuning results on disk, keyed by the GPU, its driver and the software's versions."""

import contextlib
import functools
import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import triton

from .. import driver
from .tiles import Target


def _folder() -> Path:
    """The folder is inside Triton's cache, so that whatever keeps or clears compiled kernels treats it alike."""
    return Path(triton.knobs.cache.dir) / "headrace"


@functools.cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class Remembered:
    """The results on one `subject` share a JSON file. Failing to read or write it only costs time."""

    def __init__(self, subject: str, target: Target, device: torch.device) -> None:
        setting = [target.name, target.capability, driver.version(device), triton.__version__, torch.__version__]
        digest = hashlib.sha256(repr([*setting, _source_digest()]).encode()).hexdigest()
        self.file = _folder() / f"{subject}-{digest[:32]}.json"
        self.entries = self._read()

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.file.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def add(self, key: str, value: Any) -> None:
        self.entries[key] = value
        with contextlib.suppress(OSError):
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.file.parent) as folder:
                draft = Path(folder, self.file.name)
                draft.write_text(json.dumps(self._read() | self.entries))  # another engine may have added its own
                draft.replace(self.file)


def forget(subject: str) -> None:
    for file in _folder().glob(f"{subject}-*.json"):
        with contextlib.suppress(OSError):
            file.unlink()
