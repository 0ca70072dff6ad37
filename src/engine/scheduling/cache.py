"""The KV cache manager gives the scheduler counts of blocks, and hides which kinds of layer they serve.

A sequence that runs alone never needs more than `CacheLayout.most_blocks`, so a pool of that size lets it finish.
"""

import bisect
from array import array
from collections.abc import Iterable
from operator import attrgetter

from ...kernels.step import MAX_DRAFTS, Span
from ...kernels.storage import BLOCK_TOKENS, CacheLayout, pages_for
from .blocks import BlockPool, Content, Extent, SwapSlots
from .prefixes import Match, find_prefix
from .sequence import Sequence, Work
from .snapshots import Snapshots
from .tables import Allocation, PageTable


def state_slots(runs_ahead: bool) -> int:
    """Returns how many state slots a sequence needs: one for its committed state and one per step in flight."""
    return 3 if runs_ahead else 2


class Cache:
    def __init__(
        self, layout: CacheLayout, pool: BlockPool, swap_slots: int, span_tokens: int, states: int, reuses: bool
    ) -> None:
        """`span_tokens` is the longest span, `states` the state slots per sequence, and `reuses` enables prefix
        caching."""
        self.layout = layout
        self.pool = pool
        self.swap = SwapSlots(swap_slots)
        self.allocations: dict[Sequence, Allocation] = {}
        self.swapped: dict[Sequence, list[int]] = {}  # the swap slots of each swapped sequence's filled blocks
        self._span_tokens = span_tokens
        self._states = states if layout.state_blocks else 0
        self._reuses = reuses
        self._has_windows = any(group.window for group in layout.groups)
        # Without sliding windows or recurrent states, decoding changes this bookkeeping only at a page boundary.
        self.has_only_pages = not (self._has_windows or self._states)
        self._page_tables = layout.page_tables
        self._snapshots: dict[Sequence, Snapshots] = {}

    # Admission

    def match(self, sequence: Sequence) -> Match:
        """Finds the furthest position from which a waiting sequence can start, using the prefix cache or swap.

        The match is valid until the next allocation.
        """
        layout = self.layout
        most = layout.most_blocks(len(sequence.tokens), self._span_tokens, self._states)
        may_copy = most + layout.page_tables <= self.pool.size
        match = find_prefix(self.pool, layout, sequence, sequence.first_logit if self._reuses else 0, may_copy)
        if sequence not in self.swapped or sequence.computed <= match.tokens:
            return match
        tokens = sequence.computed
        pages = [
            [
                self.pool.find(kind, sequence.key(page + 1))
                for page in range(group.first_page(tokens), tokens // BLOCK_TOKENS)
            ]
            for kind, group in enumerate(layout.groups)
        ]
        return Match(tokens, pages, from_swap=True)

    def wait_for_leader(self, sequence: Sequence, match: Match, running: Iterable[Sequence]) -> bool:
        """Returns whether the sequence should wait for a running one (its leader) to prefill more of a shared prefix.

        With recurrent layers, this also asks the leader for the snapshot that the sequence will start from.
        """
        if not self._reuses or match.from_swap:
            return False
        cached = match.tokens
        end = min(cached + BLOCK_TOKENS, sequence.first_logit)
        wanted = sequence.identities(cached, end)
        if not wanted:
            return False
        for other in running:
            if (
                other.computed >= other.prompt_length
                or other.prompt_length < end
                or other.identities(cached, end) != wanted
            ):
                continue
            if other.key(0) != sequence.key(0) or other.identities(0, cached) != sequence.identities(0, cached):
                continue
            if not self._states:
                return True
            fork = _shared_length(sequence, other)
            if self._snapshots[other].stop_before(fork) > cached and self._snapshots[other].ask(fork):
                return True
            match.paged_tokens = max(match.paged_tokens, fork)
        return False

    def expect(self, sequence: Sequence, running: Iterable[Sequence]) -> None:
        """Asks each running prefill for a snapshot where the waiting `sequence` diverges, before it passes that
        point."""
        if not self._snapshots:
            return
        for other in running:
            if other.scheduled < other.prompt_length:
                self._snapshots[other].ask(_shared_length(sequence, other))

    def blocks_alone(self, sequence: Sequence) -> int:
        """Returns how many blocks the sequence needs for two more tokens, if it has the pool to itself."""
        return self.layout.most_blocks(min(len(sequence.tokens) + 2, sequence.limit), self._span_tokens, self._states)

    def blocks_to_admit(self, sequence: Sequence, match: Match) -> int:
        pages = sum(
            group.tables * (self._initial_pages(sequence, match, group.window) - group.first_page(match.tokens))
            for group in self.layout.groups
        )
        shared = sum(len(extent.blocks) for extent in match.extents() if extent.ref_count)
        return pages + len(_blocks(match.sources)) + self._states * self.layout.state_blocks - shared

    def _initial_pages(self, sequence: Sequence, match: Match, window: int) -> int:
        """Returns the page count to allocate up to at admission: all known tokens, or one span for a sliding window."""
        known = len(sequence.tokens)
        return pages_for(min(known, match.tokens + self._span_tokens) if window else known)

    def admit(self, sequence: Sequence, match: Match, work: Work) -> None:
        pool, layout = self.pool, self.layout
        shared = match.extents()
        for extent in shared:
            pool.hold(extent)
        sequence.computed = sequence.scheduled = match.tokens
        tables = [PageTable(group, group.first_page(match.tokens)) for group in layout.groups]
        allocation = self.allocations[sequence] = Allocation(tables)
        for table, pages in zip(tables, match.pages):
            for page in pages:
                table.append(page or pool.allocate(table.group.tables))
            self._extend(table, self._initial_pages(sequence, match, table.group.window))
        last = match.tokens // BLOCK_TOKENS
        allocation.copies = [(source, table.pages[last - table.first]) for source, table in zip(match.sources, tables)]
        if self._states:
            self._admit_states(sequence, match)
        if match.from_swap:
            kept = {block for extent in shared for block in extent.blocks}
            pairs = zip(_blocks(allocation.filled(match.tokens)), self.swapped[sequence], strict=True)
            work.swap_ins += [(block, slot) for block, slot in pairs if block not in kept]
        else:
            self.drop_swapped(sequence)

    def _admit_states(self, sequence: Sequence, match: Match) -> None:
        states, size = self.allocations[sequence].states, self.layout.state_blocks
        if self._reuses:
            snapshots = self._snapshots[sequence] = Snapshots(self.pool, self.layout, sequence)
            snapshots.ask(match.paged_tokens)
            snapshots.refresh_earlier()
        states.committed = self.pool.allocate(size) if match.from_swap else match.state
        states.spare = [self.pool.allocate(size) for _ in range(1 if states.committed else 0, self._states)]

    def growth(self, sequence: Sequence, tokens: int) -> int:
        """Returns how many more blocks the sequence will need in order to generate `tokens` more tokens."""
        layout, known = self.layout, len(sequence.tokens)
        length = min(known + tokens, sequence.limit - 1)
        most = layout.most_blocks(length, min(self._span_tokens, length - sequence.computed), self._states)
        if allocation := self.allocations.get(sequence):
            held = sum(table.group.tables * len(table.pages) for table in allocation.tables)
            held += layout.state_blocks * len(allocation.states)
        else:
            held = layout.most_blocks(known, self._span_tokens, self._states)
        return max(0, most - held)

    def most_growth(self, sequences: list[Sequence], tokens: int) -> int:
        """Returns an upper bound on the sequences' total `growth`, which is far quicker to compute than the total."""
        longest = max(map(len, map(attrgetter("tokens"), sequences)))
        return len(sequences) * self.layout.most_blocks(longest + tokens, self._span_tokens, self._states)

    # Spans

    def cut(self, sequence: Sequence, start: int, end: int) -> int:
        """Returns where a span from `start` should end: at `end`, or earlier if a snapshot is due."""
        snapshots = self._snapshots.get(sequence)
        return min(end, snapshots.next_stop(start)) if snapshots else end

    def needs(self, sequence: Sequence, end: int) -> int:
        """Returns how many blocks must be allocated for the sequence's next span to reach `end`."""
        allocation, pages = self.allocations[sequence], pages_for(end)
        blocks = self.layout.state_blocks if not allocation.states.spare else 0
        for table in allocation.tables:
            if pages > table.end:
                blocks += table.group.tables * (pages - table.end)
        return blocks

    def reach(self, sequence: Sequence, end: int, blocks: int) -> int:
        """Returns how far past `end` a span could extend, given `blocks` more blocks than `needs` returned."""
        if not self.layout.groups:
            return sequence.limit
        held = min(table.end for table in self.allocations[sequence].tables)
        return (max(held, pages_for(end)) + blocks // self.layout.page_tables) * BLOCK_TOKENS

    def grow(self, sequence: Sequence, start: int, end: int, work: Work) -> "list[array[int]]":
        """Allocates the blocks for a span, and returns its block tables."""
        allocation = self.allocations[sequence]
        pages = pages_for(end)
        tables = []
        for table in allocation.tables:
            if pages > table.end:
                self._extend(table, pages)
            tables += table.tables_for(start, end)
        if not allocation.copies:
            moves = [table.group.moves_at(start) for table in allocation.tables if table.group.window]
            allocation.ready_tables = list(tables)
            allocation.ready_from = end
            allocation.ready_until = min([pages * BLOCK_TOKENS, *moves])
        if self._states:
            if not allocation.states.spare:
                allocation.states.spare.append(self.pool.allocate(self.layout.state_blocks))
            tables += allocation.states.advance()
        if allocation.copies and start == sequence.computed:
            work.copies += [pair for source, own in allocation.copies for pair in zip(source.blocks, own.blocks)]
        return tables

    def keep_draft_states(self, sequence: Sequence, span: Span, blocks: int, others: int) -> None:
        """Has a span save its state after each draft, so that accepted drafts need not be computed again.

        This borrows at most `blocks` blocks, less a state for each of `others`. No other span of the sequence may be
        in flight, since it would not know which state to read.
        """
        if self._states:
            states, size = self.allocations[sequence].states, self.layout.state_blocks
            span.draft_states = max(0, min(span.drafts, MAX_DRAFTS, blocks // size - others))
            states.after_drafts = [self.pool.allocate(size) for _ in range(span.draft_states)]
            span.tables[-1] = span.tables[-1] + array("i", _blocks(states.after_drafts))

    def grow_for_decode(self, sequence: Sequence, position: int) -> "list[array[int]] | None":
        """This is the fast path of `grow` for one decode token. It may allocate, and returns None if `grow` must
        run."""
        allocation = self.allocations[sequence]
        if allocation.ready_from <= position < allocation.ready_until:
            if not self._states:
                return allocation.ready_tables
            return allocation.ready_tables + allocation.states.advance() if allocation.states.spare else None
        if position == allocation.ready_until and self.has_only_pages and self._page_tables <= self.pool.free:
            # The tables grow in place, so all that `grow` would do is add a page to each.
            for table in allocation.tables:
                self._extend(table, position // BLOCK_TOKENS + 1)
            allocation.ready_until += BLOCK_TOKENS
            return allocation.ready_tables
        return None

    def _extend(self, table: PageTable, pages: int) -> None:
        for _ in range(table.end, pages):
            table.append(self.pool.allocate(table.group.tables))

    def commit(self, sequence: Sequence, span: Span, confirmed: int) -> None:
        """Records that a span succeeded, and that its tokens before position `confirmed` were accepted."""
        allocation = self.allocations[sequence]
        sequence.computed = min(confirmed, span.state_end + span.draft_states) if self._states else confirmed
        if allocation.copies:
            self.pool.release(source for source, _ in allocation.copies)
            allocation.copies = []
        ends_prompt = span.start < sequence.prompt_length <= sequence.computed
        if ends_prompt or sequence.computed // BLOCK_TOKENS > allocation.published:
            self._publish_pages(sequence, partial=ends_prompt)
        if self._has_windows:
            for table in allocation.tables:
                if behind := table.trim(sequence.computed):
                    self.pool.release(behind, sequence.may_recur)
        if self._states:
            self._commit_state(sequence, sequence.computed - span.state_end)

    def _commit_state(self, sequence: Sequence, accepted: int) -> None:
        states = self.allocations[sequence].states
        old, written = states.committed, [states.pending.popleft(), *states.after_drafts]
        states.committed, states.after_drafts = written.pop(accepted), []
        if written:
            self.pool.release(written)
        if old:
            self._recycle(sequence, old)
        if snapshots := self._snapshots.get(sequence):
            snapshots.passed(states.committed)

    def _recycle(self, sequence: Sequence, slot: Extent) -> None:
        """Keeps a slot as a spare, unless it is a snapshot, which is read-only, or exceeds what the plan counts."""
        states = self.allocations[sequence].states
        if slot.content or slot.ref_count > 1 or len(states) >= self._states:
            self.pool.release([slot], sequence.may_recur)
        else:
            states.spare.append(slot)

    def rewind(self, sequence: Sequence) -> None:
        """Undoes the sequence's spans in flight."""
        states = self.allocations[sequence].states
        self.pool.release(states.after_drafts)
        states.after_drafts = []
        while states.pending:
            self._recycle(sequence, states.pending.pop())
        sequence.scheduled = sequence.computed

    # Finishing and preemption

    def publish(self, sequence: Sequence) -> None:
        """Adds all that a sequence has computed to the prefix cache, when it finishes or is preempted."""
        allocation = self.allocations[sequence]
        if not allocation.copies:
            self._publish_pages(sequence, partial=True)
            if allocation.states.committed and (snapshots := self._snapshots.get(sequence)):
                snapshots.finish(allocation.states.committed)

    def _publish_pages(self, sequence: Sequence, partial: bool) -> None:
        allocation, computed = self.allocations[sequence], sequence.computed
        whole = computed // BLOCK_TOKENS
        for kind, table in enumerate(allocation.tables if self._reuses else ()):
            for page in range(max(allocation.published, table.first), pages_for(computed) if partial else whole):
                key = sequence.key(page + 1) if page < whole else None
                content = Content(kind, sequence.key(page), array("q", sequence.page_tokens(page, computed)), key)
                self.pool.publish(table.pages[page - table.first], content)
        allocation.published = whole

    def forget(self, sequence: Sequence) -> None:
        """Removes the sequence's extents from the prefix cache."""
        for extent in self.allocations.get(sequence, ()):
            self.pool.forget(extent)

    def swap_out(self, sequence: Sequence, work: Work) -> bool:
        """Schedules a swap-out if possible, and returns whether it did. The blocks stay allocated until `release`."""
        allocation = self.allocations[sequence]
        blocks = _blocks(allocation.filled(sequence.computed))
        if allocation.copies or not 0 < len(blocks) <= self.swap.free:
            return False
        slots = self.swapped[sequence] = [self.swap.take() for _ in blocks]
        work.swap_outs += zip(blocks, slots)
        return True

    def drop_swapped(self, sequence: Sequence) -> None:
        self.swap.give_back(self.swapped.pop(sequence, []))

    def own_blocks(self, sequence: Sequence) -> int:
        """Returns how many blocks releasing the sequence would free."""
        return sum(len(extent.blocks) for extent in self.allocations[sequence] if extent.ref_count == 1)

    def release(self, sequence: Sequence) -> None:
        self._snapshots.pop(sequence, None)
        self.pool.release(self.allocations.pop(sequence, ()), sequence.may_recur)


def _blocks(extents: list[Extent]) -> list[int]:
    return [block for extent in extents for block in extent.blocks]


def _shared_length(sequence: Sequence, leader: Sequence) -> int:
    """Returns the position after the last whole page that a sequence can share with a leader's prompt."""
    pages = range(1, min(sequence.first_logit, leader.prompt_length) // BLOCK_TOKENS + 1)
    return BLOCK_TOKENS * bisect.bisect_left(pages, True, key=lambda page: sequence.key(page) != leader.key(page))
