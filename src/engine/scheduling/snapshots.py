"""This module chooses where to snapshot a sequence's recurrent state for the prefix cache.

A state can't be rewound, so a later request can resume only at a snapshot. Snapshots are therefore taken where such a
request is likely to diverge from this one:
- just before the prompt's end, since the next turn replaces what the chat template put there;
- at the reply's end, and just before it, since stop strings are cut and templates trim whitespace;
- where two prompts were seen to diverge;
- at wide intervals.
"""

from array import array
from collections import deque

from ...kernels.storage import BLOCK_TOKENS, CacheLayout
from ...sizes import ceil_div, round_up
from .blocks import BlockPool, Content, Extent, next_key
from .prefixes import SNAPSHOT
from .sequence import Sequence

_MARGIN = 8  # tokens at the end of a prompt or reply that the next turn may not share
_SHORTEST_INTERVAL = 256
_ROOMY_STATES = 8  # with room for fewer states than this, snapshots within a reply would evict better ones


def _boundary(position: int) -> int:
    return position // BLOCK_TOKENS * BLOCK_TOKENS


class Snapshots:
    """This class schedules and publishes the snapshots of one running sequence."""

    def __init__(self, pool: BlockPool, layout: CacheLayout, sequence: Sequence) -> None:
        self._pool = pool
        self._sequence = sequence
        self._room = _ROOMY_STATES * layout.state_blocks
        # Periodic snapshots are far enough apart to take no more memory than the pages between them.
        pages = ceil_div(layout.state_blocks, max(1, layout.page_tables))
        self._interval = round_up(pages * BLOCK_TOKENS, _SHORTEST_INTERVAL)
        self._near_prompt_end = _boundary(sequence.prompt_length - _MARGIN)
        self._stops = {self._near_prompt_end}
        self._recent: deque[tuple[int, Extent]] = deque()  # the last two snapshots within the reply
        self.ask(sequence.first_logit)  # requests that score continuations of one prompt diverge here

    def stop_before(self, fork: int) -> int:
        """Returns the position of the snapshot that would serve a prompt which diverges at `fork`."""
        return min(_boundary(fork), self._near_prompt_end)

    def ask(self, fork: int) -> bool:
        """Requests a snapshot for a prompt that diverges at `fork`, and returns whether one will yet be taken."""
        stop = self.stop_before(fork)
        if stop > self._sequence.scheduled:
            self._stops.add(stop)
        return stop in self._stops and stop > self._sequence.computed

    def next_stop(self, start: int) -> int:
        """Returns the position of the next snapshot. A span writes only its final state, so it must end there."""
        return min([round_up(start + 1, self._interval), *(stop for stop in self._stops if stop > start)])

    def passed(self, state: Extent) -> None:
        """Publishes a newly committed state if a snapshot is due."""
        position = self._sequence.computed
        latest = self._recent[-1][0] if self._recent else self._sequence.prompt_length
        if position in self._stops or position % self._interval == 0:
            self._publish(state)
        elif position >= latest + BLOCK_TOKENS and self._pool.free >= self._room:
            self._publish(state)
            self._recent.append((position, state))
            if len(self._recent) > 2:
                self._pool.discard(self._recent.popleft()[1])

    def finish(self, state: Extent) -> None:
        self._publish(state)
        if len(self._recent) == 2:
            (_, older), (position, newer) = self._recent
            self._pool.discard(older if position <= self._sequence.computed - _MARGIN else newer)

    def refresh_earlier(self) -> None:
        """Marks earlier snapshots as recently used: a chat goes back to one when its template drops old reasoning."""
        for page in range(1, self._sequence.computed // BLOCK_TOKENS + 1):
            if state := self._pool.find(SNAPSHOT, self._sequence.key(page)):
                self._pool.refresh(state)

    def _publish(self, state: Extent) -> None:
        page = self._sequence.computed // BLOCK_TOKENS
        parent, tail = self._sequence.key(page), self._sequence.page_tokens(page, self._sequence.computed)
        self._pool.publish(
            state, Content(SNAPSHOT, parent, array("q", tail), next_key(parent, tail) if tail else parent)
        )
