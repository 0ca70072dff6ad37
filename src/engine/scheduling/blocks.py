"""The block pool: who holds each block of the cache, and which prefix it contains. It does no I/O."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from ...kernels.step import BLOCK_TOKENS

_BRANCHES_TRIED = 16


def root_key(salt: str | None) -> bytes:
    return hashlib.blake2b(ascii(salt).encode(), digest_size=20, person=b"salt").digest()


def next_key(parent: bytes, tokens: list[int]) -> bytes:
    """Names a full block together with everything before it."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=20).digest()


class _Content(NamedTuple):
    parent: bytes
    tokens: "array[int]"
    key: bytes | None  # of a full block


class BlockPool:
    """A block that nobody holds keeps its content until its room is needed.

    Past `idle_limit` such blocks, they are reused before untouched ones, so that memory follows real demand.
    """

    def __init__(self, size: int, idle_limit: int | None = None) -> None:
        self.size = size
        self.used = 0
        self.holders: list[int] = []  # a count for each block touched so far
        self._idle_limit = size if idle_limit is None else idle_limit
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._contents: dict[int, _Content] = {}
        self._by_key: dict[bytes, int] = {}
        self._branches: dict[tuple[bytes, int], dict[int, None]] = {}  # by parent and first token

    @property
    def free(self) -> int:
        return self.size - self.used

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif len(self.holders) < self.size and len(self._idle) <= self._idle_limit:
            block = len(self.holders)
            self.holders.append(0)
        else:
            block, _ = self._idle.popitem(last=False)
            self.forget(block)
        self.hold(block)
        return block

    def hold(self, block: int) -> None:
        if not self.holders[block]:
            self.used += 1
            self._idle.pop(block, None)
        self.holders[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        """The first given is the first to be reused."""
        for block in blocks:
            self.holders[block] -= 1
            if not self.holders[block]:
                self.used -= 1
                if block in self._contents:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def publish(self, block: int, parent: bytes, tokens: list[int], key: bytes | None) -> None:
        """Offers a block's first tokens for reuse. Its holder may go on writing after them."""
        if key not in self._by_key:
            self.forget(block)
            self._contents[block] = _Content(parent, array("i", tokens), key)
            self._branches.setdefault((parent, tokens[0]), {})[block] = None
            if key:
                self._by_key[key] = block

    def forget(self, block: int) -> None:
        if content := self._contents.pop(block, None):
            branch = content.parent, content.tokens[0]
            del self._branches[branch][block]
            if not self._branches[branch]:
                del self._branches[branch]
            if content.key:
                del self._by_key[content.key]

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def find_partial(self, parent: bytes, tokens: list[int]) -> tuple[int, int]:
        """The block after `parent` that starts with the most of `tokens`, and how many that is."""
        best = (0, 0)
        for block in islice(reversed(self._branches.get((parent, tokens[0]), {})), _BRANCHES_TRIED):
            held = self._contents[block].tokens
            count = next((i for i, (a, b) in enumerate(zip(held, tokens)) if a != b), min(len(held), len(tokens)))
            if count > best[1]:
                best = (block, count)
        return best


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
