"""The block pool tracks which blocks of the KV cache are in use, and which prefix each contains."""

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
    """Returns the prefix hash of `tokens` when they follow the prefix whose hash is `parent`."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=20).digest()


class Content(NamedTuple):
    """An extent's content is `tokens`, following the whole pages whose prefix hash is `parent`.

    `kind` is the index of a group of layers, or `SNAPSHOT`. Contents of different kinds never match.
    """

    kind: int
    parent: bytes
    tokens: "array[int]"
    key: bytes | None  # the prefix hash, set once the content is final


class Extent:
    """An extent is a set of blocks that are allocated, shared and evicted together.

    It stores one page of a group of layers, or one recurrent state.
    """

    __slots__ = ("blocks", "content", "ref_count")

    def __init__(self, blocks: "array[int]") -> None:
        self.blocks = blocks
        self.ref_count = 1
        self.content: Content | None = None


class BlockPool:
    """The pool allocates extents and counts their references. It is also the prefix cache.

    An unreferenced (idle) extent keeps its content until its blocks are needed. Once more than `idle_limit` blocks are
    idle, they are evicted before untouched blocks are used, so that resident memory follows real demand.
    """

    def __init__(self, size: int, idle_limit: int | None = None) -> None:
        self.planned = size
        self.size = size  # below `planned` until the KV cache has grown to its full size
        self._idle_limit = size if idle_limit is None else idle_limit
        self.clear()

    def clear(self) -> None:
        """Empties the pool. No extent may be in use."""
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
        """The number of idle blocks that the pool would rather keep cached than evict."""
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
        if not extent.ref_count:
            self.used += len(extent.blocks)
            del self._idle[extent]
        extent.ref_count += 1

    def release(self, extents: Iterable[Extent]) -> None:
        """Drops one reference to each extent. Those that become idle are evicted in the order given."""
        for extent in extents:
            extent.ref_count -= 1
            if not extent.ref_count:
                self.used -= len(extent.blocks)
                if extent.content:
                    self._idle[extent] = None
                else:
                    self._empty += extent.blocks

    def refresh(self, extent: Extent) -> None:
        if extent in self._idle:
            self._idle.move_to_end(extent)

    def discard(self, extent: Extent) -> None:
        """Evicts the extent if it is idle."""
        if extent in self._idle:
            del self._idle[extent]
            self.forget(extent)
            self._empty += extent.blocks

    def discard_idle(self) -> None:
        for extent in list(self._idle):
            self.discard(extent)

    def publish(self, extent: Extent, content: Content) -> None:
        """Adds the extent to the prefix cache, unless another extent already has its key.

        Content without a key is a partly filled page, to which its owner may still append.
        """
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
        """Yields the newest extents that follow `parent` and start with `tokens[0]`, each with its matching length."""
        for extent in islice(reversed(self._branches.get((kind, parent, tokens[0]), {})), _BRANCHES_TRIED):
            assert extent.content
            held = extent.content.tokens
            differences = (index for index, (own, other) in enumerate(zip(held, tokens)) if own != other)
            yield extent, next(differences, min(len(held), len(tokens)))


class SwapSlots:
    """This allocator hands out the slots of the swap space, each of which stores one block."""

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
