"""The KV cache's memory: one allocation, or slabs that are added as the cache fills."""

import bisect

import torch
from torch import Tensor

from .memory import release_pages, zeros


class Slabs:
    """Holds `blocks` blocks, the last of which is the runner's spare.

    With `slab_blocks`, the spare is an allocation of its own, and is all that is held at first.
    """

    def __init__(self, blocks: int, block_bytes: int, device: torch.device, slab_blocks: int = 0) -> None:
        self.size = blocks - 1
        self._slab_blocks = slab_blocks
        self.anchor = zeros((1 if slab_blocks else blocks, block_bytes), torch.uint8, device)
        self.firsts = [self.size if slab_blocks else 0]  # each slab's first block
        self.parts = [self.anchor]
        self.held = 0 if slab_blocks else self.size

    def grow(self) -> Tensor:
        """Adds one slab and returns it. This raises if the device has no memory for it."""
        count = min(self._slab_blocks, self.size - self.held)
        slab = zeros((count, self.anchor.shape[1]), torch.uint8, self.anchor.device)
        self.firsts.insert(-1, self.held)
        self.parts.insert(-1, slab)
        self.held += count
        return slab

    def free(self) -> None:
        """Drops every slab but the spare. A single allocation can give back its memory only on the host."""
        if self._slab_blocks:
            del self.firsts[:-1], self.parts[:-1]
            self.held = 0
        elif self.anchor.device.type == "cpu":
            release_pages(self.anchor)

    def find(self, block: int) -> tuple[int, int]:
        """Returns the slab that holds a block, and the block's index in it."""
        slab = bisect.bisect_right(self.firsts, block) - 1
        return slab, block - self.firsts[slab]
