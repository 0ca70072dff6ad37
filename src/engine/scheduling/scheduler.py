"""Decides what each step computes. It has no tensors, clock or threads: events come in, and plans go out.

`plan` hands out a token budget by rank. When the step is done, `commit` reports each share's new tokens and
`settle` closes it; if it failed, `abandon` takes it back. One more step may be planned in the meantime.

1. Rank is fixed on arrival, so nothing starves and two sequences never evict each other in turn.
2. The first in rank evicts whatever it must. Waiting sequences hold no blocks and no sequence outgrows the
   cache, so it always fits. That is the progress guarantee.
3. Others evict only sequences behind them, and are admitted only with headroom for what already runs.
4. Blocks are published and released only when no uncollected step could change them.
"""

import bisect
import heapq
import itertools
from collections.abc import Callable
from operator import attrgetter

from ...kernels.step import BLOCK_TOKENS, Span
from .blocks import BlockPool, blocks_for
from .sequence import Plan, Sequence, Share, State

PRIORITY_STEPS = 256  # how many steps later a request counts as having arrived, for each unit of priority
_HEADROOM_TOKENS = (16, 512)  # the least and most growth to leave room for, in each running sequence
_FOLLOWERS_PASSED = 64

Drafter = Callable[[Sequence, int], list[int]]


class SwapSlots:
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
        slots.clear()


class Scheduler:
    def __init__(
        self, pool: BlockPool, swap_slots: int, max_running: int, max_tokens: int, max_rows: int, prefix_cache: bool
    ) -> None:
        self.pool, self.swap, self.prefix_cache = pool, SwapSlots(swap_slots), prefix_cache
        self.max_running, self.max_tokens, self.max_rows = max_running, max_tokens, max_rows
        self.prefer_swap = True
        self.running: list[Sequence] = []  # by rank
        self.waiting = self.preempted = self.swapped = 0  # each counts those after it
        self.steps = self.preemptions = self.swap_outs = self.computed_tokens = self.recomputed_tokens = 0
        self._queue: list[tuple[tuple[int, int], Sequence]] = []  # a heap that may still list ended sequences
        self._serial = itertools.count()
        self._uncollected = 0
        self._eviction_due = False  # it must wait until no step is uncollected
        self._headroom: float = _HEADROOM_TOKENS[0]

    def add(self, sequence: Sequence, priority: int = 0, arrival: int | None = None) -> None:
        sequence.rank = ((self.steps if arrival is None else arrival) + priority * PRIORITY_STEPS, next(self._serial))
        self._enqueue(sequence)

    def end(self, sequence: Sequence, poisoned: bool = False) -> None:
        """Takes a sequence out, whatever it is doing. Nothing of a poisoned one is reused."""
        if sequence.state is State.WAITING:
            self._count_waiting(sequence, -1)
        elif sequence.state is not State.SWAPPING_OUT:
            self.running.remove(sequence)
        if poisoned:
            for block in sequence.blocks:
                self.pool.forget(block)
        elif sequence.state is State.RUNNING:
            self._publish(sequence, partial=True)
        sequence.state = State.ENDED
        self._headroom = max(_HEADROOM_TOKENS[0], self._headroom * 0.98)
        self._land(sequence, 0)
        if len(self._queue) > 2 * self.waiting + 64:
            self._queue = sorted(entry for entry in self._queue if entry[1].state is State.WAITING)

    def plan(self, drafter: Drafter | None = None, only: Sequence | None = None) -> Plan:
        """The next step, for all or for `only` one. It is empty if there is nothing to do before a collect."""
        plan = Plan()
        if self._eviction_due and self._uncollected:
            return plan
        self._eviction_due = False
        head = None if only else self._head()
        if head and (not self.running or head.rank < self.running[0].rank):
            self._admit_next(plan, first=True)
        # Evictions shorten the list from its end, so a victim is never one that has been planned.
        for index, sequence in enumerate(self.running):
            if sequence.state is State.RUNNING and (only is None or only is sequence):
                self._give_tokens(plan, sequence, None if self._uncollected else drafter, len(self.running) - index)
        if not only:
            self._admit_others(plan)
        if plan:
            self.steps += 1
            self._uncollected += 1
        return plan

    def commit(self, share: Share, new_tokens: list[int]) -> None:
        sequence, span = share.sequence, share.span
        sequence.tokens += new_tokens
        end = len(sequence.tokens) - 1 if new_tokens else span.start + len(span.tokens)
        self.computed_tokens += end - span.start
        if span.start < sequence.furthest:
            self.recomputed_tokens += min(end, sequence.furthest) - span.start
        if end > sequence.furthest:
            sequence.furthest = end
        if end > sequence.first_logit:
            sequence.first_logit = end
        sequence.computed, sequence.copying = end, False
        if share.drafts:
            sequence.planned = end
        prompt_done = span.start < sequence.prompt_length <= end
        if prompt_done or end // BLOCK_TOKENS > sequence.published:
            self._publish(sequence, partial=prompt_done)

    def settle(self, plan: Plan, swapped: bool = True) -> None:
        """Closes a step. If its swaps failed, those sequences will be recomputed."""
        self._uncollected -= 1
        self.pool.release(source for source, _ in plan.work.copies)
        for sequence in plan.copying:
            sequence.copying = False
        for sequence in plan.swapping:
            if sequence.state is State.SWAPPING_OUT:
                if not swapped:
                    self.swap.give_back(sequence.slots)
                self.swap_outs += swapped
                self._release(sequence)
                self._enqueue(sequence)
            elif sequence.state is State.SWAPPING_IN:
                self.swap.give_back(sequence.slots)
                sequence.state = State.RUNNING
                if not swapped:
                    sequence.computed = sequence.planned = sequence.published * BLOCK_TOKENS
        for sequence in itertools.chain(plan.swapping, plan.copying, (share.sequence for share in plan.shares)):
            self._land(sequence, 1)

    def abandon(self, plans: list[Plan]) -> None:
        """Takes back every uncollected step, trusting nothing that they wrote."""
        for plan in plans:
            for sequence in plan.copying:
                sequence.computed = sequence.planned = sequence.published * BLOCK_TOKENS
        for plan in plans:
            for share in plan.shares:
                share.sequence.planned = share.sequence.computed
            self.settle(plan, swapped=False)

    def _give_tokens(self, plan: Plan, sequence: Sequence, drafter: Drafter | None, unserved: int) -> None:
        start, known = sequence.planned, len(sequence.tokens)
        tokens_left, rows_left = self.max_tokens - plan.tokens, self.max_rows - plan.rows
        if tokens_left <= 0 or rows_left <= 0:
            return
        if start < known:
            first_logit = max(start, sequence.first_logit)
            end = min(known, start + tokens_left, first_logit + rows_left)
            # Even a span that needs no logits gets a row, so that NaN shows before its blocks are shared.
            tokens, rows = sequence.tokens[start:end], max(1, end - first_logit)
        elif known + 1 < sequence.limit:
            end, tokens, rows = start + 1, [-1 - sequence.sampled_row], 1
        else:
            return
        if end > len(sequence.blocks) * BLOCK_TOKENS:
            if not self._make_room(plan, sequence, lambda: 1):
                return
            sequence.blocks.append(self.pool.allocate())
        drafts: list[int] = []
        if drafter and end == known and len(tokens) == 1:
            spare_blocks = 0 if plan.short_of_blocks else max(0, self.pool.free - unserved)
            room = min(sequence.limit - 1, (len(sequence.blocks) + spare_blocks) * BLOCK_TOKENS) - end
            if (most := min(room, tokens_left - unserved, rows_left - unserved)) > 0:
                drafts = drafter(sequence, most)
                tokens, rows, end = tokens + drafts, rows + len(drafts), end + len(drafts)
                sequence.blocks.extend(self.pool.allocate() for _ in range(blocks_for(end) - len(sequence.blocks)))
        span = Span(start, tokens, sequence.blocks, rows)
        plan.work.spans.append(span)
        plan.shares.append(Share(sequence, span, plan.rows, drafts))
        plan.tokens += len(tokens)
        plan.rows += rows
        sequence.planned, sequence.sampled_row = end, plan.rows - 1
        sequence.flights += 1

    def _make_room(self, plan: Plan, sequence: Sequence, needed: Callable[[], int], seat: bool = False) -> bool:
        """Evicts from the last in rank until there will be room, and says whether there is now."""

        def lacks(soon: int) -> bool:
            return self.pool.free + soon < needed() or (seat and len(self.running) >= self.max_running)

        while lacks(plan.releasing) and self.running and self.running[-1].rank > sequence.rank:
            if self._uncollected:
                self._eviction_due = True
                break
            self._evict(plan, self.running.pop())
        plan.short_of_blocks |= lacks(0)
        return not lacks(0)

    def _evict(self, plan: Plan, victim: Sequence) -> None:
        victim.preemptions += 1
        self.preemptions += 1
        plan.short_of_blocks = True
        filled = victim.blocks[: blocks_for(victim.computed)]
        if self.prefer_swap and 0 < len(filled) <= self.swap.free:
            victim.slots = [self.swap.take() for _ in filled]
            victim.state = State.SWAPPING_OUT
            victim.flights += 1
            plan.swapping.append(victim)
            plan.work.swap_outs += zip(filled, victim.slots)
            plan.releasing += sum(self.pool.holders[block] == 1 for block in victim.blocks)
        else:
            self._headroom = min(_HEADROOM_TOKENS[1], self._headroom + 8)  # recomputing is waste: admit less eagerly
            self._publish(victim, partial=True)
            self._release(victim)
            self._enqueue(victim)

    def _admit_others(self, plan: Plan) -> None:
        followers: list[Sequence] = []
        while (
            not plan.short_of_blocks
            and len(self.running) < self.max_running
            and plan.tokens < self.max_tokens
            and plan.rows < self.max_rows
            and len(followers) < _FOLLOWERS_PASSED
            and (head := self._head())
        ):
            if self._admit_next(plan, first=False):
                if head.state is State.RUNNING:
                    self._give_tokens(plan, head, None, 1)
            elif not plan.short_of_blocks:
                followers.append(heapq.heappop(self._queue)[1])
        for sequence in followers:
            heapq.heappush(self._queue, (sequence.rank, sequence))

    def _admit_next(self, plan: Plan, first: bool) -> bool:
        """Starts the head of the queue, unless it lacks blocks or another is computing its prefix."""
        pool, sequence = self.pool, self._queue[0][1]
        hits, source, copied = self._cached_prefix(sequence)
        reused = len(hits) * BLOCK_TOKENS
        restoring = bool(sequence.slots) and sequence.computed > reused
        if self.prefix_cache and not restoring and self._has_leader(sequence, reused + copied):
            return False

        def needed() -> int:
            return blocks_for(len(sequence.tokens)) - sum(pool.holders[block] > 0 for block in hits)

        if not first:
            plan.short_of_blocks = pool.free < needed() or pool.free < needed() + self._growth(sequence)
        if not (self._make_room(plan, sequence, needed, seat=True) if first else not plan.short_of_blocks):
            return False
        heapq.heappop(self._queue)
        self._count_waiting(sequence, -1)
        bisect.insort(self.running, sequence, key=attrgetter("rank"))
        copied *= not restoring and (pool.free > needed() or (copied > 0 and pool.holders[source] > 0))
        for block in [*hits, source] if copied else hits:
            pool.hold(block)
        sequence.blocks.extend(hits)
        sequence.blocks.extend(pool.allocate() for _ in range(blocks_for(len(sequence.tokens)) - len(hits)))
        sequence.published, sequence.state = len(hits), State.SWAPPING_IN if restoring else State.RUNNING
        if restoring:
            plan.work.swap_ins += zip(sequence.blocks[len(hits) :], sequence.slots[len(hits) :])
            plan.swapping.append(sequence)
        else:
            self.swap.give_back(sequence.slots)
            sequence.computed = reused + copied
        if copied:
            plan.work.copies.append((source, sequence.blocks[len(hits)]))
            plan.copying.append(sequence)
            sequence.copying = True
        sequence.flights += bool(restoring or copied)
        sequence.planned = sequence.computed
        if sequence.cached is None:
            sequence.cached = sequence.computed
        return True

    def _cached_prefix(self, sequence: Sequence) -> tuple[list[int], int, int]:
        """Whole blocks to share, then a block to copy and how many of its tokens match."""
        hits: list[int] = []
        end = sequence.first_logit if self.prefix_cache else 0
        while len(hits) < end // BLOCK_TOKENS and (block := self.pool.find(sequence.key(len(hits) + 1))) is not None:
            hits.append(block)
        rest = sequence.block_tokens(len(hits), end)
        return hits, *(self.pool.find_partial(sequence.key(len(hits)), rest) if rest else (0, 0))

    def _has_leader(self, sequence: Sequence, cached: int) -> bool:
        """Whether a running prompt is about to supply another block's worth of it, or all that is left."""
        end = min(cached + BLOCK_TOKENS, sequence.first_logit)
        wanted = sequence.tokens[cached:end]
        return bool(wanted) and any(
            other.computed < other.prompt_length >= end
            and other.tokens[cached:end] == wanted
            and other.key(0) == sequence.key(0)
            and other.tokens[:cached] == sequence.tokens[:cached]
            for other in self.running
        )

    def _growth(self, newcomer: Sequence) -> int:
        def blocks(sequence: Sequence) -> int:
            known = len(sequence.tokens)
            return max(0, blocks_for(min(known + int(self._headroom), sequence.limit - 1)) - blocks_for(known))

        return blocks(newcomer) + sum(map(blocks, self.running))

    def _publish(self, sequence: Sequence, partial: bool) -> None:
        full = sequence.computed // BLOCK_TOKENS
        if not self.prefix_cache or sequence.copying:
            return
        for index in range(sequence.published, blocks_for(sequence.computed) if partial else full):
            tokens = sequence.block_tokens(index, sequence.computed)
            key = sequence.key(index + 1) if index < full else None
            self.pool.publish(sequence.blocks[index], sequence.key(index), tokens, key)
        sequence.published = full

    def _head(self) -> Sequence | None:
        while self._queue and self._queue[0][1].state is State.ENDED:
            heapq.heappop(self._queue)
        return self._queue[0][1] if self._queue else None

    def _enqueue(self, sequence: Sequence) -> None:
        sequence.state = State.WAITING
        self._count_waiting(sequence, 1)
        heapq.heappush(self._queue, (sequence.rank, sequence))

    def _count_waiting(self, sequence: Sequence, change: int) -> None:
        self.waiting += change
        self.preempted += change * (sequence.preemptions > 0)
        self.swapped += change * bool(sequence.slots)

    def _land(self, sequence: Sequence, flights: int) -> None:
        sequence.flights -= flights
        if sequence.state is State.ENDED and not sequence.flights:
            self.swap.give_back(sequence.slots)
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(reversed(sequence.blocks))
        sequence.blocks = sequence.blocks[:0]
