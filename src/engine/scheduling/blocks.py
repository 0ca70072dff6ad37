"""The block pool tracks which blocks of the KV cache are in use, and which prefix each contains."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

_BRANCHES_TRIED = 16


def root_key(salt: object) -> bytes:
    return hashlib.blake2b(ascii(salt).encode(), digest_size=20, person=b"salt").digest()


def next_key(parent: bytes, tokens: list[int]) -> bytes:
    """Returns the prefix hash of `tokens` when they follow the prefix whose hash is `parent`."""
    return hashlib.blake2b(parent + array("q", tokens).tobytes(), digest_size=20).digest()


class Content(NamedTuple):
    """An extent's content is `tokens`, following the whole pages whose prefix hash is `parent`.

    `kind` is the index of a group of layers, or `SNAPSHOT`. Contents of different kinds never match.
    """

    kind: int
    parent: bytes
    tokens: "array[int]"
    key: bytes | None  # the prefix hash, set once the content is final

    def trace(self) -> int:
        """Returns a number by which to recognize this content. A collision only keeps a prefix cached for longer."""
        return hash((self.kind, self.parent, self.tokens.tobytes()))


class Extent:
    """An extent is a set of blocks that are allocated, shared and evicted together.

    It stores one page of a group of layers, or one recurrent state.
    """

    __slots__ = ("blocks", "content", "may_recur", "ref_count")

    def __init__(self, blocks: "array[int]") -> None:
        self.blocks = blocks
        self.ref_count = 1
        self.content: Content | None = None
        self.may_recur = False  # whether there is reason to expect another request for its content


class BlockPool:
    """The pool allocates extents and counts their references. It is also the prefix cache.

    An unreferenced (idle) extent keeps its content until its blocks are needed. A bulk job's prompts seldom recur, so
    they keep at most `idle_limit` idle blocks, and the job's resident memory stays flat. Content that is computed again
    after such an eviction is kept like a conversation's. While memory is short, the limit applies to all idle blocks.
    """

    def __init__(self, size: int, idle_limit: int | None = None) -> None:
        self.planned = size
        self.size = size  # below `planned` until the KV cache has grown to its full size
        self.is_memory_short = False
        self.on_final: Callable[[Extent], None] = lambda extent: None  # is told each extent that gets a key
        self._idle_limit = idle_limit
        self.clear()

    def clear(self) -> None:
        """Empties the pool. No extent may be in use."""
        self.used = 0
        self.touched = 0
        self._empty = array("i")
        self._idle: OrderedDict[Extent, None] = OrderedDict()  # least recently used first
        self._one_off: OrderedDict[Extent, None] = OrderedDict()  # the idle extents that are not expected to recur
        self._one_off_blocks = 0
        self._evicted: OrderedDict[int, None] = OrderedDict()  # traces of the content that the limit has evicted
        self._by_key: dict[tuple[int, bytes], Extent] = {}
        self._branches: dict[tuple[int, bytes, int], dict[Extent, None]] = {}  # by kind, parent and first token

    @property
    def free(self) -> int:
        return self.size - self.used

    @property
    def worth_keeping(self) -> int:
        """The number of idle blocks that the pool would rather keep cached than evict."""
        idle = self.touched - self.used - len(self._empty)
        if self._idle_limit is None:
            return idle
        limited = idle if self.is_memory_short else self._one_off_blocks
        return idle - max(0, limited - self._idle_limit)

    def allocate(self, count: int) -> Extent:
        while (missing := count - len(self._empty)) > 0:
            if self.worth_keeping < self.touched - self.used - len(self._empty):
                self._evict_over_limit()
            elif self.touched < self.size:
                fresh = range(self.touched, min(self.touched + missing, self.size))
                self._empty.extend(fresh)
                self.touched = fresh.stop
            else:
                self.discard(next(iter(self._idle)))
        extent = Extent(self._empty[-count:])
        del self._empty[-count:]
        self.used += count
        return extent

    def _evict_over_limit(self) -> None:
        extent = next(iter(self._idle if self.is_memory_short else self._one_off))
        if extent.content:
            self._evicted[extent.content.trace()] = None
            if len(self._evicted) > self.planned:
                self._evicted.popitem(last=False)
        self.discard(extent)

    def hold(self, extent: Extent) -> None:
        if not extent.ref_count:
            self.used += len(extent.blocks)
            self._end_idleness(extent)
        extent.ref_count += 1

    def release(self, extents: Iterable[Extent], may_recur: bool = False) -> None:
        """Drops one reference to each extent. Those that become idle are evicted in the order given."""
        for extent in extents:
            extent.ref_count -= 1
            extent.may_recur |= may_recur
            if extent.ref_count:
                continue
            self.used -= len(extent.blocks)
            if not extent.content:
                self._empty += extent.blocks
                continue
            self._idle[extent] = None
            if not extent.may_recur:
                self._one_off[extent] = None
                self._one_off_blocks += len(extent.blocks)

    def _end_idleness(self, extent: Extent) -> None:
        del self._idle[extent]
        if not extent.may_recur:
            del self._one_off[extent]
            self._one_off_blocks -= len(extent.blocks)

    def refresh(self, extent: Extent) -> None:
        for order in (self._idle, self._one_off):
            if extent in order:
                order.move_to_end(extent)

    def discard(self, extent: Extent) -> None:
        """Evicts the extent if it is idle."""
        if extent in self._idle:
            self._end_idleness(extent)
            self.forget(extent)
            self._empty += extent.blocks

    def discard_idle(self) -> None:
        for extent in list(self._idle):
            self.discard(extent)

    def forget_all(self) -> None:
        """Empties the prefix cache. Extents that are in use stay with their holders."""
        self.discard_idle()
        for extent in [*self._by_key.values(), *(each for branch in self._branches.values() for each in branch)]:
            self.forget(extent)

    def publish(self, extent: Extent, content: Content) -> None:
        """Adds the extent to the prefix cache, unless another extent already has its key.

        Content without a key is a partly filled page, to which its owner may still append.
        """
        kind, parent, tokens, key = content
        if key and (kind, key) in self._by_key:
            return
        self.forget(extent)
        extent.content = content
        if key and self._evicted and content.trace() in self._evicted:
            extent.may_recur = True
        if tokens:
            self._branches.setdefault((kind, parent, tokens[0]), {})[extent] = None
        if key:
            self._by_key[kind, key] = extent
            self.on_final(extent)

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
