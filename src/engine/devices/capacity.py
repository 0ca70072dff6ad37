"""Converts between a KV cache's size in blocks and the tokens that it holds."""

import bisect
from dataclasses import dataclass

from ...kernels.storage import BLOCK_TOKENS, CacheLayout, pages_for
from ...sizes import round_up

_IDLE_TOKENS = 32768
_IDLE_SNAPSHOTS = 32


@dataclass(frozen=True)
class Capacity:
    """A KV cache of n tokens fits one request of that length, or several requests if n exceeds the context."""

    layout: CacheLayout
    context: int
    span_tokens: int
    states: int  # state slots for each running request

    def blocks(self, tokens: int) -> int:
        longest = round_up(self.context, BLOCK_TOKENS)
        requests, remainder = divmod(tokens, longest)
        return requests * self._request(longest) + (self._request(remainder) if remainder else 0)

    def tokens(self, blocks: int) -> int:
        longest = round_up(self.context, BLOCK_TOKENS)
        requests, left = divmod(max(blocks, 0), self._request(longest))
        lengths = range(BLOCK_TOKENS, longest, BLOCK_TOKENS)
        return requests * longest + BLOCK_TOKENS * bisect.bisect_right(lengths, left, key=self._request)

    def _request(self, length: int) -> int:
        return self.layout.most_blocks(length, self.span_tokens, self.states)

    def most_useful(self, running: int) -> int:
        """Returns the blocks that full-length requests could fill, with the pages behind windows and some snapshots."""
        layout = self.layout
        each = layout.page_tables * pages_for(self.context) + self.states * layout.state_blocks
        return running * each + _IDLE_SNAPSHOTS * layout.state_blocks

    def modest_idle(self) -> int:
        """Returns how many blocks of a default-sized KV cache may hold the prefixes of finished bulk requests."""
        return self.layout.page_tables * pages_for(_IDLE_TOKENS) + _IDLE_SNAPSHOTS * self.layout.state_blocks
