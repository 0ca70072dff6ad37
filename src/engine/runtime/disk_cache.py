"""The disk cache is a tier below the block pool, under the same chain of hashes.

The step thread only copies blocks to and from host memory. One thread writes the files, and others read them. What is
read joins the pool as an idle prefix, which the scheduler then finds like any other.
"""

import hashlib
import queue
import threading
from array import array
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from ...kernels.storage import BLOCK_TOKENS
from ...sizes import DISK_CACHE_BUFFER, ceil_div
from ..devices.prefix_files import PrefixFiles
from ..scheduling.blocks import Content, Extent
from ..scheduling.cache import Cache
from ..scheduling.prefixes import SNAPSHOT, Match
from ..scheduling.sequence import Sequence, Status
from ..scheduling.stored_prefixes import Part, blocks_of, kinds_of, parts_to_resume
from .thread_pool import ThreadPool

if TYPE_CHECKING:
    from ..devices.runner import Runner

_READERS = 2
_MOST_ATTEMPTS = 3  # other requests may evict a prefix before its own is admitted
_BATCH_BYTES = DISK_CACHE_BUFFER // (2 * _READERS)  # the other half of the buffer is for writing


@dataclass(eq=False)
class _Fetch:
    """The reading of one sequence's prefix, a batch at a time."""

    sequence: Sequence
    identity: bytes
    keys: list[bytes]
    in_pool: set[Part]
    blocks: int  # the most that it may add to the pool
    attempt: int
    added: list[Part] = field(default_factory=list)
    left: deque[Part] | None = None  # None until a reader has looked at the folder
    batch: list[tuple[Part, memoryview]] = field(default_factory=list)


def _name(identity: bytes, kind: int, key: bytes) -> str:
    return hashlib.blake2b(b"%b%b%d" % (identity, key, kind), digest_size=20).hexdigest()


class DiskCache:
    """The public methods run on the step thread. `wake` makes it call `exchange`."""

    def __init__(
        self,
        files: PrefixFiles,
        cache: Cache,
        runner: "Runner",
        settings: bytes,
        weights: bytes,
        wake: Callable[[], None],
    ) -> None:
        """`settings` and `weights` are digests, which together cover all that a block depends on but its tokens."""
        self._files = files
        self._settings = settings
        self._identity = settings + weights
        self._pool, self._layout = cache.pool, cache.layout
        self._runner = runner
        self._wake = wake
        self._unsaved: dict[tuple[int, bytes], None] = {}  # kinds and keys, oldest first
        self._unwritten: dict[str, bytearray] = {}  # what the writer has been given, by name
        self._given_bytes = self._written_bytes = 0  # each is changed by one thread only
        self._fetches: dict[Sequence, _Fetch] = {}
        self._arrived: queue.SimpleQueue[_Fetch] = queue.SimpleQueue()
        self._fetched: dict[Sequence, _Fetch] = {}
        self._writer = ThreadPool("headrace-disk-write", most=1)
        self._readers = ThreadPool("headrace-disk-read", most=_READERS)
        self._pool.on_final = self._note_final

    @property
    def is_fetching(self) -> bool:
        return bool(self._fetches)

    def _note_final(self, extent: Extent) -> None:
        # A snapshot within a page is of no use without the partly filled pages beside it, which are not stored.
        if (content := extent.content) and content.key and not (content.kind == SNAPSHOT and content.tokens):
            self._unsaved[content.kind, content.key] = None

    def exchange(self) -> bool:
        """Copies out what has been computed and copies in what has been read. Returns whether anything came in."""
        self._save_some()
        has_news = not self._arrived.empty()
        while not self._arrived.empty():
            self._take(self._arrived.get())
        return has_news

    def _save_some(self) -> None:
        """What the writer has no room for stays in the pool for later, unless it is evicted first."""
        while self._unsaved and self._given_bytes - self._written_bytes < DISK_CACHE_BUFFER // 2:
            self._save(*next(iter(self._unsaved)))
        if len(self._unsaved) > 2 * self._pool.planned:
            self._unsaved = {each: None for each in self._unsaved if self._pool.find(*each)}

    def _save(self, kind: int, key: bytes) -> None:
        del self._unsaved[kind, key]
        if extent := self._pool.find(kind, key):
            name, content = _name(self._identity, kind, key), self._runner.read_blocks(extent.blocks)
            self._unwritten[name] = content
            self._given_bytes += len(content)
            self._writer.run(partial(self._write, name, content))

    def _write(self, name: str, content: bytearray) -> None:
        try:
            self._files.write(name, content)
        finally:
            self._unwritten.pop(name, None)
            self._written_bytes += len(content)
        if self._unsaved and self._given_bytes == self._written_bytes:
            self._wake()

    def is_awaited_by(self, sequence: Sequence, match: Match) -> bool:
        """Returns whether a sequence that could be admitted should wait, and begins to read its prefix."""
        pages = sequence.first_logit // BLOCK_TOKENS
        if sequence in self._fetches:
            return True
        last = self._fetched.get(sequence)
        if (last and not self._is_worth_repeating(last)) or match.from_swap or pages <= match.tokens // BLOCK_TOKENS:
            self._fetched.pop(sequence, None)
            return False
        sequence.key(pages)
        keys, kinds = sequence.keys[: pages + 1], kinds_of(self._layout)
        parts = (Part(kind, page) for page in range(1, pages + 1) for kind in kinds)
        held = {part: extent for part in parts if (extent := self._pool.find(part.kind, keys[part.pages]))}
        blocks = self._layout.most_blocks(len(sequence.tokens) - match.tokens, 1, 1)
        # Prefixes that don't fit together would evict each other before they were used.
        if not self._fetches or blocks + sum(each.blocks for each in self._fetches.values()) <= self._pool.free:
            for extent in reversed(held.values()):
                self._pool.refresh(extent)
            attempt = last.attempt + 1 if last else 1
            fetch = self._fetches[sequence] = _Fetch(sequence, self._identity, keys, set(held), blocks, attempt)
            self._readers.run(partial(self._read, fetch))
        return True

    def _is_worth_repeating(self, fetch: _Fetch) -> bool:
        found = (self._pool.find(part.kind, fetch.keys[part.pages]) for part in (*fetch.in_pool, *fetch.added))
        return fetch.attempt < _MOST_ATTEMPTS and not all(found)

    def _read(self, fetch: _Fetch) -> None:
        def name(part: Part) -> str:
            return _name(fetch.identity, part.kind, fetch.keys[part.pages])

        def exists(part: Part) -> bool:
            return part in fetch.in_pool or (own := name(part)) in self._unwritten or self._files.has(own)

        try:
            if fetch.left is None:
                parts = parts_to_resume(self._layout, len(fetch.keys) - 1, exists)
                fetch.left = deque(part for part in parts if part not in fetch.in_pool)
            room = _BATCH_BYTES
            while fetch.left and room > 0:
                part = fetch.left.popleft()
                size = blocks_of(self._layout, part.kind) * self._layout.block_bytes
                unwritten = self._unwritten.get(name(part))
                if content := memoryview(unwritten) if unwritten else self._files.read(name(part), size):
                    fetch.batch.append((part, content))
                room -= size
        except MemoryError:
            fetch.left = None
        finally:
            self._arrived.put(fetch)
            self._wake()

    def _take(self, fetch: _Fetch) -> None:
        sequence = fetch.sequence
        if self._fetches.get(sequence) is not fetch:
            return
        fits = all(self._add(sequence, part, content) for part, content in fetch.batch)
        fetch.added += (part for part, _ in fetch.batch)
        fetch.batch = []
        if fits and fetch.left:
            self._readers.run(partial(self._read, fetch))
        else:
            del self._fetches[sequence]
            if fetch.added:  # or writing the rest of the prompt could evict its start
                self._touch(fetch.keys[1 : 1 + max(part.pages for part in fetch.added)])
            if sequence.status is Status.WAITING:
                self._fetched[sequence] = fetch

    def _add(self, sequence: Sequence, part: Part, content: memoryview) -> bool:
        """Returns False if the pool has no room."""
        pool, key, count = self._pool, sequence.key(part.pages), blocks_of(self._layout, part.kind)
        if pool.find(part.kind, key):
            return True
        if pool.free < count:
            return False
        extent = pool.allocate(count)
        self._runner.write_blocks(extent.blocks, content)
        if part.kind == SNAPSHOT:
            pool.publish(extent, Content(SNAPSHOT, key, array("q"), key))
        else:
            tokens = array("q", sequence.page_tokens(part.pages - 1, len(sequence.tokens)))
            pool.publish(extent, Content(part.kind, sequence.key(part.pages - 1), tokens, key))
        del self._unsaved[part.kind, key]
        pool.release([extent], may_recur=True)
        return True

    def end(self, sequence: Sequence) -> None:
        """Stops reading for a sequence that has ended, and marks its stored prefix as just used."""
        self._fetches.pop(sequence, None)
        self._fetched.pop(sequence, None)
        self._save_some()
        self._touch(sequence.keys[1 : 1 + ceil_div(sequence.computed, BLOCK_TOKENS)])

    def _touch(self, keys: list[bytes]) -> None:
        identity, kinds = self._identity, kinds_of(self._layout)
        self._writer.run(partial(self._files.touch, (_name(identity, kind, key) for key in keys for kind in kinds)))

    def flush(self) -> None:
        """Stops reading, and copies out all that is unsaved. Call it before the pool's blocks are dropped."""
        self._fetches.clear()
        self._save_some()
        while self._unsaved:
            self._wait_for_writer()
            self._save_some()

    def _wait_for_writer(self) -> None:
        done = threading.Event()
        self._writer.run(done.set)
        done.wait()

    def change_weights(self, weights: bytes) -> None:
        self.flush()
        self._identity = self._settings + weights

    def clear(self) -> Callable[[], None]:
        """Returns a function for another thread, which waits until the folder is empty."""
        self._fetches.clear()
        self._unsaved.clear()
        self._unwritten.clear()
        outcome: Future[None] = Future()

        def clear_files() -> None:
            try:
                self._files.clear()
            except OSError as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

        self._writer.run(clear_files)
        return outcome.result

    def close(self) -> None:
        """Returns once all that has been copied out is written."""
        self._readers.close()
        self._wait_for_writer()
        self._writer.close()
