"""Drives the scheduler and its cache through random load and faults, against a brute-force model.

    python -m tests.engine.simulation 10000000

In the model, a slot of a page holds a hash of its table, the salt and every token up to that one, and each block
of a state holds its own number and such a hash. So a request reads exactly its own tokens if and only if all that
it reads is what its own history gives.
"""

import random
import sys
from collections import Counter
from itertools import accumulate

from headrace.engine.scheduling.blocks import BlockPool
from headrace.engine.scheduling.cache import Cache, state_slots
from headrace.engine.scheduling.fairness import FairShares
from headrace.engine.scheduling.scheduler import Scheduler
from headrace.engine.scheduling.sequence import Sequence, Status
from headrace.kernels.storage import BLOCK_TOKENS, CacheLayout, PageGroup

GARBAGE = ["garbage"] * BLOCK_TOKENS
FULL = PageGroup(window=0, tables=1)
# Groups of layers, and the blocks of a state.
MODELS = [
    ((FULL,), 0),
    ((FULL,), 0),
    ((PageGroup(20, 1),), 0),
    ((PageGroup(5, 2), FULL), 0),
    ((FULL,), 1),
    ((FULL,), 3),
    ((PageGroup(0, 2), PageGroup(40, 1)), 2),
    ((), 2),
]


def chain(digest, token):
    return hash((digest, token))


def next_token(digest):
    return digest % 3


class Request(Sequence):
    def __init__(self, prompt, limit, salt, score_from, deadline):
        super().__init__(prompt, limit, str(salt), score_from)
        self.deadline = deadline
        self.endings = 0
        self.digests = list(accumulate(prompt, chain, initial=salt))  # of no token, of one, and so on
        while len(self.digests) <= limit:
            self.digests.append(chain(self.digests[-1], next_token(self.digests[-1])))
        self.unscored = set(range(score_from - 1, len(prompt) - 1)) if score_from else set()


class Simulation:
    def __init__(self, seed, scheduler=Scheduler, cache=Cache, pool=BlockPool, shares=FairShares):
        self.rng = rng = random.Random(seed)
        self.layout = layout = CacheLayout(1, *rng.choice(MODELS))
        self.groups = [group for group in layout.groups for _ in range(group.tables)]
        slides = any(group.window for group in layout.groups)
        self.context = BLOCK_TOKENS * rng.choice([3, 12, 20, 28] if slides else [1, 2, 3, 5, 8, 18])
        self.runs_ahead = rng.random() < 0.5
        self.speculates = rng.random() < 0.5
        self.faults = rng.choice([0, 0.02])
        self.slots = rng.choice([0, 2, 64, 500])
        tokens = rng.choice([1, 5, 16, 64, 64])
        places = state_slots(self.runs_ahead and rng.random() < 0.9)  # with too few, it must wait for a collect
        self.pool = pool(
            layout.most_blocks(self.context, tokens, places) + rng.choice([0, 0, 3, 40]), rng.choice([None, 1])
        )
        self.cache = cache(layout, self.pool, self.slots, tokens, places, rng.random() < 0.8)
        self.scheduler = scheduler(self.cache, rng.choice([1, 3, 8]), tokens, rng.choice([2, 8]))
        self.memory = [GARBAGE[:] for _ in range(self.pool.size)]
        self.swap = {}
        self.stems = [rng.choices(range(3), k=self.context) for _ in range(2)]
        self.requests, self.live, self.flights, self.sampled, self.suspects = [], [], [], [], []
        self.time = self.last_progress = 0
        self.first = None
        self.seen = Counter()
        self.shares, self.tenants = shares(), rng.choice(["a", "ab", "aaaabc"])

    def run(self, arriving_steps):
        while self.time < arriving_steps or self.live or self.flights:
            self.time += 1
            if self.time <= arriving_steps and len(self.live) < 12 and self.rng.random() < 0.3:
                self.arrive()
            for request in self.live[:]:
                if self.time > request.deadline or self.rng.random() < 0.001:
                    self.seen["cancelled"] += 1
                    self.end(request)
            self.step()
            self.check()
        assert all(request.endings == 1 for request in self.requests), "a request did not end exactly once"
        assert (self.pool.used, self.cache.swap.free, self.scheduler.waiting) == (0, self.slots, 0), "a leak"
        assert sorted(self.pool.allocate(self.pool.size).blocks) == list(range(self.pool.size)), "a block was lost"
        self.seen.update(steps=self.time, preemptions=self.scheduler.preemptions, swap_outs=self.scheduler.swap_outs)
        return self.seen

    def arrive(self):
        rng = self.rng
        stem = rng.choice(self.stems)
        length = rng.randint(1, rng.choice([self.context // 4, self.context - 1]))
        shared = rng.choice([0, length, rng.randint(0, length)])
        if self.requests and rng.random() < 0.3:  # a conversation's next turn
            stem = rng.choice(self.requests[-12:]).tokens
            shared = min(max(1, len(stem) - rng.choice([0, 0, 3, 20])), self.context - 1)
            length = min(shared + rng.randint(0, 20), self.context - 1)
        prompt = stem[:shared] + rng.choices(range(3), k=length - shared)
        limit = min(self.context, length + rng.choice([0, 1, 5, 40, 90]))
        score_from = rng.randint(1, length) if rng.random() < 0.1 else None
        deadline = self.time + rng.choice([20, 10**9, 10**9, 10**9])
        request = Request(prompt, limit, rng.random() < 0.1, score_from, deadline)
        request.may_recur = rng.random() < 0.5
        self.pool.is_memory_short = rng.random() < 0.2
        tenant = rng.choice(self.tenants)
        self.submit(request, tenant, rng.choice([0, 0, 0, -1, 1]))

    def submit(self, request, tenant, priority=0):
        request.share = self.shares.join(tenant, priority, request.limit, self.scheduler.steps)
        self.seen["passed by a tenant"] += any(
            other.share.queue is request.share.queue and other.share.rank > request.share.rank for other in self.live
        )
        self.scheduler.add(request, request.share.rank)
        self.requests.append(request)
        self.live.append(request)

    def end(self, request, poisoned=False):
        self.scheduler.end(request, poisoned)
        self.shares.leave(request.share, request.furthest)
        self.live.remove(request)
        request.endings += 1

    def draft(self, request, most):
        right = map(next_token, request.digests[len(request.tokens) :][: self.rng.randint(0, most)])
        return [token if self.rng.random() < 0.8 else 3 for token in right]

    def step(self):
        alone = self.suspects.pop() if self.suspects and not self.flights else None
        schedule = self.scheduler.schedule(self.draft if self.speculates else None, alone)
        previous = self.flights[:]
        if schedule:
            self.flights.append((schedule, *self.launch(schedule)))
            if self.rng.random() < self.faults:
                return self.fail()
        for flight in previous:
            self.collect(*flight)
        drafts = any(scheduled.drafts for scheduled in schedule.batch)
        if schedule and (not self.runs_ahead or self.rng.random() < 0.2 or drafts):
            self.collect(*self.flights[0])

    def fail(self):
        """Whatever the uncollected steps were writing is now garbage."""
        self.seen["failed steps"] += 1
        for schedule, *_ in self.flights:
            work = schedule.work
            for block in [block for _, block in work.copies] + [block for block, _ in work.swap_ins]:
                self.memory[block] = GARBAGE[:]
            for span in work.spans:
                for _, block, slot in self.slots_of(span, span.start, span.end):
                    self.memory[block][slot] = "garbage"
                for block in self.state_tables(span)[1]:
                    self.memory[block] = GARBAGE[:]
        self.suspects = [scheduled.sequence for schedule, *_ in self.flights for scheduled in schedule.batch]
        self.scheduler.abandon([schedule for schedule, *_ in self.flights])
        self.flights.clear()
        self.last_progress = self.time + 2 * len(self.suspects)

    def launch(self, schedule):
        work = schedule.work
        swapped = self.rng.random() >= 5 * self.faults
        assert schedule.tokens <= self.scheduler.max_tokens and schedule.rows <= self.scheduler.max_rows, "over budget"
        for block, slot in work.swap_outs:
            self.swap[slot] = (self.memory[block] if swapped else GARBAGE)[:]
        for block, slot in work.swap_ins:
            self.memory[block] = (self.swap[slot] if swapped else GARBAGE)[:]
        for source, destination in work.copies:
            self.memory[destination] = self.memory[source][:]
        self.seen["copies"] += len(work.copies)
        if schedule.swapping and not swapped:
            self.seen["failed swaps"] += 1
        written = [block for span in work.spans for block in self.written_blocks(span)]
        written += [block for block, _ in work.swap_ins]
        assert len(set(written)) == len(written), "a block has two writers"
        assert not set(written) & {block for block, _ in work.swap_outs}, "a block is written while it is swapped out"
        self.sampled = [token for scheduled in schedule.batch for token in self.forward(scheduled)]
        return self.sampled, swapped

    def slots_of(self, span, start, end):
        for table, (group, blocks) in enumerate(zip(self.groups, span.tables)):
            first = group.first_page(span.start)
            for position in range(start, end):
                yield (table, position), blocks[position // BLOCK_TOKENS - first], position % BLOCK_TOKENS

    def state_tables(self, span):
        return span.tables[len(self.groups) :] or [(), ()]

    def written_blocks(self, span):
        return [*{block for _, block, _ in self.slots_of(span, span.start, span.end)}, *self.state_tables(span)[1]]

    def forward(self, scheduled):
        request, span = scheduled.sequence, scheduled.span
        self.shares.begin(request.share)
        assert request.status is Status.RUNNING, "a victim is still in the step"
        for table, (group, blocks) in enumerate(zip(self.groups, span.tables)):
            assert len(blocks) <= group.most_pages(self.context, self.scheduler.max_tokens), "a table is too long"
            first = group.first_page(span.start) * BLOCK_TOKENS
            assert first <= max(0, span.start - group.window + 1 if group.window else 0), "part of a window is gone"
            read = [entry for block in blocks for entry in self.memory[block]][: span.start - first]
            own = [digest + table for digest in request.digests[first + 1 : span.start + 1]]
            assert read == own, "a request read tokens that are not its own"
            self.seen["spans past a window"] += min(first, 1)
        read, write = self.state_tables(span)
        for number, block in enumerate(read if span.start else ()):
            assert self.memory[block][0] == (number, request.digests[span.start]), "a state is not its own"
            assert block not in write, "a state is written in place"

        digests = [request.digests[span.start]]
        for token in span.tokens:
            digests.append(chain(digests[-1], token if token >= 0 else self.sampled[-1 - token]))
        for (table, position), block, slot in self.slots_of(span, span.start, span.end):
            self.memory[block][slot] = digests[position - span.start + 1] + table
        for index, block in enumerate(write):
            drafts, number = divmod(index, self.layout.state_blocks)
            self.memory[block] = [(number, digests[span.state_end - span.start + drafts])] * BLOCK_TOKENS
        if span.drafts and write:
            self.seen["states after drafts" if span.draft_states else "drafts without states"] += 1
        return [next_token(digest) for digest in digests[-span.logit_rows :]]

    def collect(self, schedule, sampled, swapped):
        for scheduled in schedule.batch:
            request, span, row, drafts = scheduled.sequence, scheduled.span, scheduled.row, scheduled.drafts
            if request.status is Status.ENDED:
                continue
            if self.rng.random() < self.faults / 4:
                self.end(request, poisoned=True)
                continue
            new = []
            request.unscored -= set(range(span.end - span.logit_rows, span.end))
            if span.end >= len(request.tokens) < request.limit:
                rows = sampled[row + span.logit_rows - len(drafts) - 1 : row + span.logit_rows]
                new = rows[: next((i for i, (a, b) in enumerate(zip(rows, drafts)) if a != b), len(drafts)) + 1]
            right = request.digests[len(request.tokens) :][: len(new)]
            assert new == [next_token(digest) for digest in right], "load changed an answer"
            self.scheduler.commit(scheduled, new)
            if len(new) > 1:
                self.seen["accepted drafts"] += 1
            if request is min(self.live, key=lambda each: each.rank):
                self.last_progress = self.time
            if len(request.tokens) == request.limit and span.end >= request.prompt_length:
                assert not request.unscored, "a prompt's logits were skipped"
                self.seen.update(finished=1, cached_tokens=request.cached)
                if request.cached and self.layout.state_blocks:
                    self.seen["resumed snapshots"] += 1
                self.end(request)
        del self.flights[0]
        self.scheduler.settle(schedule, swapped)

    def check(self):
        in_flight = {scheduled.sequence for schedule, *_ in self.flights for scheduled in schedule.batch}
        in_flight |= {request for schedule, *_ in self.flights for request in schedule.swapping}
        placed = {request for request in self.live if request.status is not Status.WAITING}
        assert self.cache.allocations.keys() == placed | in_flight, (
            "blocks were released under a step, or kept too long"
        )
        held = Counter(extent for allocation in self.cache.allocations.values() for extent in allocation)
        assert all(extent.ref_count == count for extent, count in held.items()), "references are miscounted"
        blocks = [block for extent in held for block in extent.blocks]
        assert len(set(blocks)) == len(blocks) == self.pool.used, "blocks not conserved"
        slots = [slot for each in self.cache.swapped.values() for slot in each]
        assert len(set(slots)) == len(slots) == self.slots - self.cache.swap.free, "swap slots not conserved"
        assert len(self.scheduler.running) <= self.scheduler.max_running

        # The first in rank gets tokens within a few steps, unless another is computing its prefix.
        first = min(self.live, key=lambda each: each.rank, default=None)
        if first is not self.first or not first or self.follows(first):
            self.first = first
            self.last_progress = max(self.time, self.last_progress)
        assert self.time - self.last_progress < 24, "the first in rank is not advancing"
        assert self.time < 10**5, "the run does not end"

    def follows(self, request):
        return request.status is Status.WAITING and any(
            other.computed < other.prompt_length and other.digests[1] == request.digests[1]
            for other in self.scheduler.running
        )


class Contest(Simulation):
    """One tenant sends a flood of requests, and others send theirs later. All the checks of a `Simulation` hold too."""

    def run(self):
        rng, longest = self.rng, self.context // 2
        self.cache._reuses = self.speculates = False  # so that a request's work is its length
        self.faults = 0
        # A tenant may be ahead by the requests that are running, and by one more on each side.
        allowed = (self.scheduler.max_running + 2) * longest
        finished = Counter()
        for tenant, count, shortest in (("flood", 60, longest), ("short", 40, 2), ("late", 10, 2)):
            for _ in range(count):
                limit = rng.randint(shortest, longest if shortest > 2 else max(2, longest // 2))
                request = Request(rng.choices(range(3), k=rng.randint(1, limit - 1)), limit, 0, None, 10**9)
                self.submit(request, tenant)
            self.go_on(rng.randint(0, 30))
        while self.live or self.flights:
            before = self.live[:]
            self.go_on(1)
            for each in set(before) - set(self.live):
                finished[each.share.tenant] += each.limit
            backlogged = [finished[tenant] for tenant in {each.share.tenant for each in self.live}]
            assert max(backlogged, default=0) - min(backlogged, default=0) <= allowed, (
                "a tenant got more than its share"
            )
            self.seen["contested steps"] += len(backlogged) > 1
        return self.seen

    def go_on(self, steps):
        for _ in range(steps):
            self.time += 1
            self.step()
            self.check()


def simulate(steps, first_seed=0, **parts):
    seen, seed = Counter(), first_seed
    while seen["steps"] < steps:
        try:
            seen += Simulation(seed, **parts).run(300)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
        seed += 1
    return seen


if __name__ == "__main__":
    for name, count in sorted(simulate(int(sys.argv[1])).items()):
        print(f"{name:20}{count:14,}")
