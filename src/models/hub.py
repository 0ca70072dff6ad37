"""This module fetches one repository's files from the Hugging Face hub, all from one commit.

The hub's library retries a failed request for half a minute, and can't tell whether a cached model lacks a file. So:

- If the model's weights are in the cache, the hub is asked without retries, and has a few seconds for all its answers.
  After one failure it is left alone, and the cached files are the model.
- Otherwise a failure is an error. Taking it for "no such file" could lose a model's EOS tokens or its chat template.
"""

import logging
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from ..errors import ModelError, describe

logger = logging.getLogger("headrace")
_PATIENCE_SECONDS = 5
_COMMIT = re.compile("[0-9a-f]{40}")
_SHARD = re.compile(r"\d+-of-(\d+)")


class _Answer(NamedTuple):
    exists: bool
    commit: str | None


@dataclass(frozen=True)
class HubFile:
    """This is a file that has not been downloaded, of which parts can be read."""

    repository: str
    name: str
    commit: str | None
    size: int

    def read(self, start: int, size: int) -> bytes:
        url = hub.hf_hub_url(self.repository, self.name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}"}
        options: dict[str, Any] = {"follow_redirects": True, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
        data = bytearray()
        with (
            _explained(self.repository, self.name),
            hub.get_session().stream("GET", url, headers=headers, **options) as reply,
        ):
            reply.raise_for_status()
            skipped = 0 if reply.status_code == 206 else start  # some mirrors ignore the range
            for chunk in reply.iter_bytes():
                data += chunk[skipped:]
                skipped = max(0, skipped - len(chunk))
                if len(data) >= size:
                    return bytes(data[:size])
            raise EOFError("the reply ended early")


class HubRepository:
    """`main_files` are glob patterns for the files that are fetched last, whose presence shows that a copy is whole."""

    def __init__(self, name: str, revision: str | None, progress: bool, main_files: tuple[str, ...]) -> None:
        self.name = name
        self.revision = revision
        self.failure: str | None = None  # set once the hub has failed, and only the cache is used
        self._folder = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        self._progress = progress
        self._main_files = main_files
        self._has_begun = self._is_pinned = self._is_whole = False
        is_set = "HF_HUB_ETAG_TIMEOUT" in os.environ
        self._seconds_left: float = constants.HF_HUB_ETAG_TIMEOUT if is_set else _PATIENCE_SECONDS

    @property
    def snapshot(self) -> Path:
        """The cache's folder for the commit in use."""
        return self._folder / "snapshots" / str(self.revision)

    def cached(self, name: str) -> Path | None:
        found = self._in_cache(name)
        return Path(found) if isinstance(found, str) else None

    def fetch(self, name: str) -> Path | None:
        """Returns the file's path in the cache, or None if the repository has no such file."""
        return self._download(name) if self._needs_hub(name) else self.cached(name)

    def peek(self, name: str) -> Path | HubFile | None:
        """Works like `fetch`, but downloads nothing."""
        if not self._needs_hub(name):
            return self.cached(name)
        with _explained(self.name, name, self.revision):
            try:
                found = hub.get_hf_file_metadata(hub.hf_hub_url(self.name, name, revision=self.revision))
            except errors.HfHubHTTPError as error:
                if _means_absent(error):
                    return None
                raise
            if not (found.commit_hash and found.size):
                raise ValueError("the reply has no commit or no size")
            return HubFile(self.name, name, found.commit_hash, found.size)

    def names_like(self, pattern: re.Pattern[str]) -> list[str]:
        """Lists the files whose names match. The hub is asked only if the cache has none."""
        reference = self._folder / "refs" / str(self.revision or "main")
        commit = reference.read_text(errors="replace") if os.path.isfile(reference) else str(self.revision)
        snapshot = self._folder / "snapshots" / commit
        cached = (
            [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")] if _COMMIT.fullmatch(commit) else []
        )
        if (found := list(filter(pattern.search, cached))) or constants.HF_HUB_OFFLINE:
            return found
        with _explained(self.name, "the list of files", self.revision):
            return list(filter(pattern.search, hub.HfApi().list_repo_files(self.name, revision=self.revision)))

    def _in_cache(self, name: str) -> object:
        """Returns a path, or another object if the hub has said that there is no such file, or else None."""
        with _explained(self.name, name):
            return hub.try_to_load_from_cache(self.name, name, revision=self.revision)

    def _needs_hub(self, name: str) -> bool:
        if not self._has_begun:
            self._has_begun = True
            self._take_cached_commit(name)
        if constants.HF_HUB_OFFLINE or (self._is_pinned and self._in_cache(name) is not None):
            return False
        if self._is_whole and not self._ask(name).exists:
            return False
        self._is_whole = False
        return True

    def _take_cached_commit(self, name: str) -> None:
        """Uses the commit that is in the cache, unless the hub names a later one."""
        reference = self._folder / "refs" / str(self.revision or "main")
        commit = reference.read_text(errors="replace") if os.path.isfile(reference) else str(self.revision)
        if not _COMMIT.fullmatch(commit):
            return
        self._is_whole = any(
            _has_every_shard(self._folder / "snapshots" / commit, pattern) for pattern in self._main_files
        )
        if commit == self.revision or constants.HF_HUB_OFFLINE or self._ask(name).commit in (commit, None):
            self.revision, self._is_pinned = commit, True
        else:
            self._is_whole = False

    def _ask(self, name: str) -> _Answer:
        """Asks the hub about a file, once and briefly. After a failure, every file counts as absent."""
        if self.failure:
            return _Answer(False, None)
        answer: Future[_Answer] = Future()
        url, began = hub.hf_hub_url(self.name, name, revision=self.revision), time.monotonic()
        # The library's timeout covers neither a name lookup nor a reply that trickles in.
        threading.Thread(target=_head, args=(url, self._seconds_left + 1, answer), daemon=True).start()
        try:
            return answer.result(self._seconds_left)
        except Exception as error:
            if self._is_whole:
                self.failure = _what_happened(error) if answer.done() else "the hub did not answer in time"
                logger.warning("%s starts from the files that are in the cache, since %s.", self.name, self.failure)
            return _Answer(False, None)
        finally:
            self._seconds_left = max(0, self._seconds_left - (time.monotonic() - began))

    def _download(self, name: str) -> Path | None:
        class Bar(tqdm):
            def __init__(bar, *args: Any, **options: Any) -> None:
                super().__init__(*args, **{**options, "disable": not self._progress})  # type: ignore[no-untyped-call]

        options: dict[str, Any] = {"revision": self.revision, "local_files_only": False, "tqdm_class": Bar}
        with _explained(self.name, name, self.revision):
            try:
                path = Path(hub.hf_hub_download(self.name, name, **options))
            except errors.EntryNotFoundError as error:
                cause = error.__cause__  # the library wraps the failure of its request
                if isinstance(error, errors.LocalEntryNotFoundError) and cause and not _means_absent(cause):
                    raise cause from None
                return None
        self.revision, self._is_pinned = path.parents[len(PurePosixPath(name).parts) - 1].name, True
        return path


def _has_every_shard(folder: Path, pattern: str) -> bool:
    """Returns whether a file that matches is there, together with the others if it is one of several shards."""
    counts = Counter(_SHARD.sub(r"0-of-\1", path.name) for path in folder.glob(pattern) if path.exists())
    return any(count >= (int(shard[1]) if (shard := _SHARD.search(name)) else 1) for name, count in counts.items())


def _head(url: str, timeout: float, answer: "Future[_Answer]") -> None:
    try:
        try:
            exists, commit = True, hub.get_hf_file_metadata(url, timeout=timeout).commit_hash
        except errors.HfHubHTTPError as error:
            if not _means_absent(error):
                raise
            exists, commit = False, error.response.headers.get("X-Repo-Commit")
        if (exists or commit) and not _COMMIT.fullmatch(commit or ""):
            raise ValueError("the reply names no commit")
        answer.set_result(_Answer(exists, commit))
    except Exception as error:
        answer.set_exception(error)


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _means_absent(error: BaseException) -> bool:
    """Mirrors send a bare 404 for a missing file, where the hub adds a header that says so."""
    return _status(error) == 404 and not isinstance(
        error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError
    )


def _what_happened(error: BaseException) -> str:
    status = _status(error)
    return f"the hub answered {status}" if status else f"the request to the hub failed ({describe(error)})"


@contextmanager
def _explained(repository: str, name: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{repository} is gated. Accept its terms on its hub page, then run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{repository} has no revision {revision!r}. Check `revision`.") from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(
            f"{repository} is not a folder here, and the hub does not show it. Check the spelling. A private model "
            "needs `hf auth login` or HF_TOKEN."
        ) from error
    except Exception as error:
        raise ModelError(
            f"Could not download {name} of {repository}: {_what_happened(error)}. Check the spelling and the network, "
            "and try again."
        ) from error
