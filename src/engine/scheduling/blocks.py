"""The block pool: who holds each block of the cache, and which prefix it contains."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

_BRANCHES_TRIED = 16


def root_key(salt: object) -> bytes:
    return hashlib.blake2b(ascii(salt).encode(), digest_size=20, person=b"salt").digest()


def next_key(parent: bytes, tokens: list[int]) -> bytes:
    """Names some tokens together with everything before them."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=20).digest()


class Content(NamedTuple):
    """What an extent holds: `tokens`, after the whole pages that `parent` names. Kinds never match one another."""

    kind: int
    parent: bytes
    tokens: "array[int]"
    key: bytes | None  # once it can change no more


class Extent:
    """Blocks that are held, shared and evicted together: one page of a group of layers, or one state."""

    __slots__ = ("blocks", "content", "holders")

    def __init__(self, blocks: "array[int]") -> None:
        self.blocks = blocks
        self.holders = 1
        self.content: Content | None = None


class BlockPool:
    """An extent that nobody holds keeps its content until its room is needed.

    Past `idle_limit` blocks of those, they are reused before untouched ones, so that memory follows real demand.
    """

    def __init__(self, size: int, idle_limit: int | None = None) -> None:
        self.planned = size
        self.size = size  # lower while the memory behind it has yet to grow
        self._idle_limit = size if idle_limit is None else idle_limit
        self.clear()

    def clear(self) -> None:
        """Nothing may be held."""
        self.used = 0
        self.touched = 0
        self._empty = array("i")
        self._idle: OrderedDict[Extent, None] = OrderedDict()  # least recently used first
        self._by_key: dict[tuple[int, bytes], Extent] = {}
        self._branches: dict[tuple[int, bytes, int], dict[Extent, None]] = {}  # by kind, parent and first token

    @property
    def free(self) -> int:
        return self.size - self.used

    @property
    def worth_keeping(self) -> int:
        """Idle blocks that it would rather not reuse."""
        return min(self.touched - self.used - len(self._empty), self._idle_limit)

    def allocate(self, count: int) -> Extent:
        while (missing := count - len(self._empty)) > 0:
            idle = self.touched - self.used - len(self._empty)
            if self.touched < self.size and idle <= self._idle_limit:
                fresh = range(self.touched, min(self.touched + missing, self.size))
                self._empty.extend(fresh)
                self.touched = fresh.stop
            else:
                self.discard(next(iter(self._idle)))
        extent = Extent(self._empty[-count:])
        del self._empty[-count:]
        self.used += count
        return extent

    def hold(self, extent: Extent) -> None:
        if not extent.holders:
            self.used += len(extent.blocks)
            del self._idle[extent]
        extent.holders += 1

    def release(self, extents: Iterable[Extent]) -> None:
        """The first given is the first to be reused."""
        for extent in extents:
            extent.holders -= 1
            if not extent.holders:
                self.used -= len(extent.blocks)
                if extent.content:
                    self._idle[extent] = None
                else:
                    self._empty += extent.blocks

    def refresh(self, extent: Extent) -> None:
        if extent in self._idle:
            self._idle.move_to_end(extent)

    def discard(self, extent: Extent) -> None:
        """Empties it, if it is idle."""
        if extent in self._idle:
            del self._idle[extent]
            self.forget(extent)
            self._empty += extent.blocks

    def discard_idle(self) -> None:
        for extent in list(self._idle):
            self.discard(extent)

    def publish(self, extent: Extent, content: Content) -> None:
        """Offers it for reuse, unless another has the same. Without a key, its holder may write after its tokens."""
        kind, parent, tokens, key = content
        if key and (kind, key) in self._by_key:
            return
        self.forget(extent)
        extent.content = content
        if tokens:
            self._branches.setdefault((kind, parent, tokens[0]), {})[extent] = None
        if key:
            self._by_key[kind, key] = extent

    def forget(self, extent: Extent) -> None:
        if not extent.content:
            return
        kind, parent, tokens, key = extent.content
        extent.content = None
        if tokens:
            del self._branches[kind, parent, tokens[0]][extent]
            if not self._branches[kind, parent, tokens[0]]:
                del self._branches[kind, parent, tokens[0]]
        if key:
            del self._by_key[kind, key]

    def find(self, kind: int, key: bytes) -> Extent | None:
        return self._by_key.get((kind, key))

    def branches(self, kind: int, parent: bytes, tokens: list[int]) -> Iterator[tuple[Extent, int]]:
        """The latest extents after `parent` that begin as `tokens` do, and how many tokens of each agree."""
        for extent in islice(reversed(self._branches.get((kind, parent, tokens[0]), {})), _BRANCHES_TRIED):
            assert extent.content
            held = extent.content.tokens
            differences = (index for index, (own, other) in enumerate(zip(held, tokens)) if own != other)
            yield extent, next(differences, min(len(held), len(tokens)))


class SwapSlots:
    """A slot has room for one block."""

    def __init__(self, size: int) -> None:
        self.free = size
        self._touched = 0
        self._returned: list[int] = []

    def take(self) -> int:
        self.free -= 1
        if self._returned:
            return self._returned.pop()
        self._touched += 1
        return self._touched - 1

    def give_back(self, slots: list[int]) -> None:
        self.free += len(slots)
        self._returned += slots
