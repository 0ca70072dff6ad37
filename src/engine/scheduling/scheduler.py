"""The scheduler decides what each step computes. It has no tensors, clock or threads.

`schedule` shares out a token budget in rank order. When the step is done, `commit` records each scheduled sequence's
new tokens and `settle` closes the step; if the step failed, `abandon` undoes it. A step is in flight from `schedule`
until then, and one more step may be scheduled in the meantime.

1. A sequence's rank is fixed on arrival, so nothing starves and two sequences never preempt each other in turn.
2. The first sequence in rank preempts whatever it must. Waiting sequences hold no blocks and no sequence needs more
   than the pool has, so it always fits. That is the progress guarantee.
3. Other sequences preempt only those ranked behind them, and are admitted only if the running ones have room to grow.
4. Blocks are released or added to the prefix cache only when no step in flight could change them.
5. A prefill with many steps to go leaves up to half of each step's budget to the sequences behind it.
6. An indivisible sequence, whose prefill can't be chunked, waits for a step with room for it. An empty step always has.
7. A prefill stops at an image until its features are there. It overruns the budget to end one that attends both ways.
8. A sequence whose prefix another is computing, or is being read from disk, waits for it and lets later ones pass.
"""

import bisect
import heapq
import itertools
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter

from ...kernels.step import NO_SECOND_PART, Span
from ...kernels.storage import BLOCK_TOKENS, pages_for
from .cache import Cache
from .fairness import Rank
from .images import Features
from .prefixes import Match
from .sequence import Schedule, ScheduledSequence, Sequence, Status

_LEAST_HEADROOM = 16
_MOST_HEADROOM = 512  # tokens that each running sequence should have room to grow by
_FOLLOWERS_PASSED = 64
_LONG_PROMPT_STEPS = 3
_NO_DRAFTS: list[int] = []
_RUNNING, _ENDED = Status.RUNNING, Status.ENDED  # looking up an enum member costs as much as a call

Propose = Callable[[Sequence, int], list[int]]  # returns at most that many draft tokens for a sequence


class Scheduler:
    def __init__(self, cache: Cache, max_running: int, max_tokens: int, max_rows: int) -> None:
        self.cache = cache
        self.max_running = max_running
        self.max_tokens = max_tokens
        self.max_rows = max_rows
        self.prefer_swap = True
        self.features: Mapping[bytes, Features] = {}  # of the images that are encoded, by `Sequence.feature_key`
        # Whether a sequence that is about to be admitted should first wait for more of its prefix to come from disk.
        self.awaits_disk: Callable[[Sequence, Match], bool] = lambda sequence, match: False
        self.running: list[Sequence] = []  # by rank
        self.waiting = self.preempted = self.swapped = 0  # each count includes the next
        self.steps = self.preemptions = self.swap_outs = self.computed_tokens = self.recomputed_tokens = 0
        self._queue: list[tuple[tuple[int, ...], Sequence]] = []  # a heap that may still list ended sequences
        # New requests, while `hold_newcomers` applies.
        self._held_back: list[tuple[tuple[int, ...], Sequence]] | None = None
        self._is_held: Callable[[Sequence], bool] = lambda sequence: False
        self._placeholders = [[-1 - row] for row in range(max_rows)]  # for the token that each row will sample
        self._serial = itertools.count()
        self._steps_in_flight = 0
        self._preemption_due = False  # a preemption is waiting until no step is in flight
        self._queue_may_move = True  # no admission has failed since a sequence last arrived or ended
        self._headroom: float = _LEAST_HEADROOM

    def add(self, sequence: Sequence, rank: Rank | None = None) -> None:
        sequence.rank = (*(rank or Rank(self.steps)), next(self._serial))
        self._enqueue(sequence)

    def end(self, sequence: Sequence, poisoned: bool = False) -> None:
        """Removes a sequence in any state. If it is `poisoned`, none of its blocks stay in the prefix cache."""
        if sequence.status is Status.WAITING:
            self._count_waiting(sequence, -1)
        elif sequence.status is not Status.SWAPPING_OUT:
            self.running.remove(sequence)
        if poisoned:
            self.cache.forget(sequence)
        elif sequence.status is Status.RUNNING:
            self.cache.publish(sequence)
        sequence.status = Status.ENDED
        self._queue_may_move = True
        self._headroom = max(_LEAST_HEADROOM, self._headroom * 0.98)
        self._release_if_done(sequence)
        if len(self._queue) > 2 * self.waiting + 64:
            self._queue = sorted(entry for entry in self._queue if entry[1].status is Status.WAITING)

    def schedule(self, propose: Propose | None = None, only: Sequence | None = None, spent: int = 0) -> Schedule:
        """Returns the next step, for all sequences or `only` one. Encoding images has `spent` a part of its budget.

        The step is empty if nothing can be done until a step in flight has finished.
        """
        step = Schedule(self.max_tokens - max(0, min(spent, self.max_tokens // 2, self.max_tokens - len(self.running))))
        if self._preemption_due and self._steps_in_flight:
            return step
        self._preemption_due = False
        head = None if only else self._head()
        if head and (not self.running or head.rank < self.running[0].rank):
            self._admit_first(step, head)
        if head := self._head():
            self.cache.expect(head, self.running)
        propose = None if self._steps_in_flight else propose
        # Preemption shortens the list from its end, so a victim has never been scheduled in this step.
        index = 0
        while index < len(self.running):
            if not (propose or only) and (served := self._schedule_decodes(step, index)):
                index += served
                continue
            sequence = self.running[index]
            if sequence.status is _RUNNING and (only is None or only is sequence):
                self._schedule_sequence(step, sequence, propose, len(self.running) - index)
            index += 1
        if not only:
            self._admit_others(step)
        if step:
            self.steps += 1
            self._steps_in_flight += 1
        return step

    def commit(self, scheduled: ScheduledSequence, new_tokens: list[int]) -> None:
        sequence, span = scheduled.sequence, scheduled.span
        sequence.tokens += new_tokens
        if scheduled.decodes and new_tokens and (end := span.start + 1) % BLOCK_TOKENS and self.cache.has_only_pages:
            sequence.computed = sequence.furthest = sequence.first_logit = end
            self.computed_tokens += 1
            return
        confirmed = len(sequence.tokens) - 1 if new_tokens else span.end
        self.cache.commit(sequence, span, confirmed)
        end = sequence.computed
        self.computed_tokens += end - span.start
        if span.start < sequence.furthest:
            self.recomputed_tokens += min(end, sequence.furthest) - span.start
        if end > sequence.furthest:
            sequence.furthest = end
        # While a token is being drawn aside, a prefix hit must still leave one to compute.
        sequence.first_logit = max(sequence.first_logit, min(confirmed, len(sequence.tokens) - 1))
        if scheduled.drafts:
            sequence.scheduled = end

    def settle(self, step: Schedule, swapped: bool = True) -> None:
        """Closes a step. `swapped` is False if its swaps failed, in which case those sequences are recomputed."""
        self._steps_in_flight -= 1
        for sequence in step.swapping:
            if sequence.status is Status.SWAPPING_IN or not swapped:
                self.cache.drop_swapped(sequence)
            if sequence.status is Status.SWAPPING_OUT:
                if swapped:
                    self.swap_outs += 1
                self._requeue(sequence)
            elif sequence.status is Status.SWAPPING_IN and swapped:
                sequence.status = Status.RUNNING
            elif sequence.status is Status.SWAPPING_IN:
                self.running.remove(sequence)
                self._requeue(sequence)
        for sequence in itertools.chain(step.swapping, map(attrgetter("sequence"), step.batch)):
            sequence.in_flight -= 1
            if sequence.status is _ENDED:
                self._release_if_done(sequence)

    def abandon(self, steps: list[Schedule]) -> None:
        """Undoes every step in flight, trusting nothing that they wrote."""
        for step in steps:
            for scheduled in step.batch:
                self.cache.rewind(scheduled.sequence)
            self.settle(step, swapped=False)

    def preempt_all(self) -> None:
        """Preempts every sequence, and empties the KV cache and the swap space. No step may be in flight."""
        while self.running:
            victim = self.running.pop()
            victim.preemptions += 1
            self.preemptions += 1
            self._requeue(victim)
        for sequence in list(self.cache.swapped):
            self.cache.drop_swapped(sequence)
        self.swapped = 0
        self.cache.pool.clear()

    def hold_newcomers(self, exempt: Callable[[Sequence], bool] = lambda sequence: False) -> None:
        """Stops admitting new requests until `release_newcomers`. Preempted and `exempt` ones still go on."""
        if self._held_back is None:
            self._is_held = lambda sequence: sequence.cached is None and not exempt(sequence)
            waiting = [entry for entry in self._queue if entry[1].status is Status.WAITING]
            self._held_back = [entry for entry in waiting if self._is_held(entry[1])]
            self._queue = sorted(entry for entry in waiting if not self._is_held(entry[1]))

    def release_newcomers(self) -> None:
        self._queue = sorted(self._queue + (self._held_back or []))
        self._held_back = None
        self._queue_may_move = True

    def first_in_rank(self) -> Sequence | None:
        return min(filter(None, [self._head(), *self.running[:1]]), key=attrgetter("rank"), default=None)

    def blocks_soon_needed(self) -> int:
        """Returns how many free blocks let the next step preempt nothing and admit the head of the queue."""
        layout, head = self.cache.layout, self._head()
        growing = layout.page_tables * (2 * len(self.running) + pages_for(self.max_tokens)) + 2 * layout.state_blocks
        return growing + (self.cache.blocks_alone(head) if head and len(self.running) < self.max_running else 0)

    def _schedule_decodes(self, step: Schedule, first: int) -> int:
        """This is the fast path of `_schedule_sequence`, for sequences that decode one token without preempting.

        It schedules the running sequences from index `first` until one needs the general path, and returns how many.
        """
        running, cache, spans, batch, row = self.running, self.cache, step.work.spans, step.batch, step.rows
        room = min(len(running) - first, self.max_rows - row, step.budget - step.tokens)
        for index in range(first, first + room):
            sequence = running[index]
            start, known = sequence.scheduled, len(sequence.tokens)
            end = start + 1
            if end < known or start < sequence.prompt_length or end >= sequence.limit or sequence.draws_aside:
                break
            if sequence.status is not _RUNNING or (tables := cache.grow_for_decode(sequence, start)) is None:
                break
            tokens = [sequence.tokens[start]] if start < known else self._placeholders[sequence.sampled_row]
            span = Span(start, tokens, tables, 1, 0, sequence.adapter, NO_SECOND_PART, sequence.rope_shift)
            spans.append(span)
            batch.append(ScheduledSequence(sequence, span, row, _NO_DRAFTS, True))
            sequence.scheduled = end
            sequence.sampled_row = row
            sequence.in_flight += 1
            row += 1
        served = row - step.rows
        step.tokens += served
        step.rows = row
        return served

    def _schedule_sequence(self, step: Schedule, sequence: Sequence, propose: Propose | None, unserved: int) -> None:
        """Adds the sequence's next span to the step, if there is room.

        `unserved` counts this sequence and those behind it, for which draft tokens must leave room.
        """
        cache = self.cache
        start = sequence.scheduled
        known, images = len(sequence.tokens), sequence.images
        tokens_left, rows_left = step.budget - step.tokens, self.max_rows - step.rows
        if tokens_left <= 0 or rows_left <= 0:
            return
        if start < known and sequence.indivisible:
            if known > tokens_left and step.tokens:
                return
            end = known
            tokens = sequence.tokens
            rows = 1
        elif start < known:
            if known - start > _LONG_PROMPT_STEPS * self.max_tokens:
                tokens_left -= min(tokens_left // 2, self._wanted_behind(sequence))
                rows_left -= min(rows_left // 2, self._wanted_behind(sequence))
            first_logit = max(start, sequence.first_logit)
            first_logit = images.first_logit(start, first_logit) if images else first_logit
            end = cache.cut(sequence, start, min(known, start + tokens_left, first_logit + rows_left))
            if images:
                end = images.cut(start, end, first_logit, lambda image: sequence.feature_key(image) in self.features)
                if end == start:
                    return
            tokens = sequence.tokens[start:end]
            # Even a span that needs no logits gets a row, so that NaN is noticed before its blocks are shared.
            rows = max(1, end - first_logit)
        elif known + 1 < sequence.limit and not sequence.draws_aside:
            end = start + 1
            tokens = [-1 - sequence.sampled_row]
            rows = 1
        else:
            return
        needed = cache.needs(sequence, end)
        if needed and not self._make_room(step, sequence, lambda: needed):
            return
        drafts: list[int] = []
        if propose and end == known and (len(tokens) == 1 or start >= sequence.prompt_length):
            spare_blocks = 0 if step.short_of_blocks else max(0, cache.pool.free - needed - unserved)
            room = min(sequence.limit - 1, cache.reach(sequence, end, spare_blocks)) - end
            most = min(room, tokens_left - len(tokens) - (unserved - 1), rows_left - unserved)
            drafts = propose(sequence, most) if most > 0 else []
            end += len(drafts)
        tables = cache.grow(sequence, start, end, step.work)
        span = Span(
            start, tokens + drafts, tables, rows + len(drafts), len(drafts), sequence.adapter, sequence.second_part
        )
        span.rope_shift = sequence.rope_shift
        if drafts and not (step.short_of_blocks or self.waiting):
            cache.keep_draft_states(sequence, span, cache.pool.free - unserved * cache.layout.page_tables, unserved - 1)
        if images and start < images.end:
            span.images = images.tokens(start, end, lambda image: self.features[sequence.feature_key(image)])
        step.work.spans.append(span)
        step.batch.append(ScheduledSequence(sequence, span, step.rows, drafts))
        step.tokens += end - start
        step.rows += span.logit_rows
        sequence.scheduled = end
        sequence.sampled_row = step.rows - 1
        sequence.in_flight += 1

    def _wanted_behind(self, sequence: Sequence) -> int:
        behind = [other for other in self.running if other.rank > sequence.rank]
        if self._queue_may_move and len(self.running) < self.max_running and self.waiting:
            return self.max_tokens
        return sum(max(1, len(other.tokens) - other.scheduled) for other in behind)

    def _make_room(self, step: Schedule, sequence: Sequence, needed: Callable[[], int], seat: bool = False) -> bool:
        """Preempts from the last in rank until there will be room, and returns whether there is room already.

        Blocks that are swapped out become free only after the step. `seat` also asks for room under `max_running`.
        """

        def lacks(soon: int) -> bool:
            return self.cache.pool.free + soon < needed() or (seat and len(self.running) >= self.max_running)

        while lacks(step.releasing) and self.running and self.running[-1].rank > sequence.rank:
            if self._steps_in_flight:
                self._preemption_due = True
                break
            self._preempt(step, self.running.pop())
        step.short_of_blocks |= lacks(0)
        return not lacks(0)

    def _preempt(self, step: Schedule, victim: Sequence) -> None:
        victim.preemptions += 1
        self.preemptions += 1
        step.short_of_blocks = True
        if self.prefer_swap and self.cache.swap_out(victim, step.work):
            self._start_swap(step, victim, Status.SWAPPING_OUT)
            step.releasing += self.cache.own_blocks(victim)
        else:
            self._headroom = min(_MOST_HEADROOM, self._headroom + 8)  # recomputing wastes work, so admit less
            self.cache.publish(victim)
            self._requeue(victim)

    def _start_swap(self, step: Schedule, sequence: Sequence, status: Status) -> None:
        sequence.status = status
        sequence.in_flight += 1
        step.swapping.append(sequence)
        step.swapped_tokens += sequence.computed

    def _admit_first(self, step: Schedule, head: Sequence) -> None:
        match = self.cache.match(head)
        if self.cache.wait_for_leader(head, match, self.running):
            return
        has_room = self._make_room(step, head, partial(self.cache.blocks_to_admit, head, match), seat=True)
        if has_room and not self.awaits_disk(head, match):
            self._admit(step, head, match)

    def _admit_others(self, step: Schedule) -> None:
        followers: list[Sequence] = []
        while (
            not step.short_of_blocks
            and len(self.running) < self.max_running
            and step.tokens < step.budget
            and step.rows < self.max_rows
            and len(followers) < _FOLLOWERS_PASSED
            and (head := self._head())
        ):
            match = self.cache.match(head)
            if self.cache.wait_for_leader(head, match, self.running):
                followers.append(heapq.heappop(self._queue)[1])
            elif not self._fits_with_headroom(head, match):
                step.short_of_blocks = True
            elif self.awaits_disk(head, match):
                followers.append(heapq.heappop(self._queue)[1])
            else:
                self._admit(step, head, match)
                if head.status is Status.RUNNING:
                    self._schedule_sequence(step, head, None, 1)
        if step.short_of_blocks or (followers and step.tokens < step.budget):
            self._queue_may_move = False
        for sequence in followers:
            heapq.heappush(self._queue, (sequence.rank, sequence))

    def _fits_with_headroom(self, newcomer: Sequence, match: Match) -> bool:
        left = self.cache.pool.free - self.cache.blocks_to_admit(newcomer, match)
        sequences, tokens = [newcomer, *self.running], int(self._headroom)
        if left >= self.cache.most_growth(sequences, tokens):
            return True
        return left >= 0 and left >= sum(self.cache.growth(each, tokens) for each in sequences)

    def _admit(self, step: Schedule, head: Sequence, match: Match) -> None:
        heapq.heappop(self._queue)
        self._count_waiting(head, -1)
        bisect.insort(self.running, head, key=attrgetter("rank"))
        self.cache.admit(head, match, step.work)
        head.status = Status.RUNNING
        if match.from_swap:
            self._start_swap(step, head, Status.SWAPPING_IN)
        if head.cached is None:
            head.cached = head.computed

    def _head(self) -> Sequence | None:
        while self._queue and self._queue[0][1].status is Status.ENDED:
            heapq.heappop(self._queue)
        return self._queue[0][1] if self._queue else None

    def _requeue(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        sequence.status = Status.WAITING
        self._queue_may_move = True
        self._count_waiting(sequence, 1)
        if self._held_back is not None and self._is_held(sequence):
            self._held_back.append((sequence.rank, sequence))
        else:
            heapq.heappush(self._queue, (sequence.rank, sequence))

    def _count_waiting(self, sequence: Sequence, change: int) -> None:
        self.waiting += change
        if sequence.preemptions:
            self.preempted += change
        if sequence in self.cache.swapped:
            self.swapped += change

    def _release_if_done(self, sequence: Sequence) -> None:
        if sequence.status is Status.ENDED and not sequence.in_flight:
            self.cache.drop_swapped(sequence)
            self.cache.release(sequence)
