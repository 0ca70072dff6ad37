"""Drives the scheduler, block pool and swap through random load and faults, against a brute-force model.

    python -m tests.engine.simulation 10000000

The model's cache holds, in each slot, a hash of the salt and every token up to that one. So a request reads
exactly its own tokens if and only if each of its slots holds the hash that its own history gives.
"""

import random
import sys
from collections import Counter
from itertools import accumulate

from headrace.engine.scheduling.blocks import BlockPool
from headrace.engine.scheduling.scheduler import Scheduler
from headrace.engine.scheduling.sequence import Sequence, State
from headrace.kernels.step import BLOCK_TOKENS


def chain(state, token):
    return hash((state, token))


def next_token(state):
    return state % 3


class Request(Sequence):
    def __init__(self, prompt, limit, salt, score_from, deadline):
        super().__init__(prompt, limit, str(salt), score_from)
        self.salt, self.deadline, self.endings = salt, deadline, 0
        self.states = list(accumulate(prompt, chain, initial=salt))[1:]
        while len(self.states) < limit:
            self.states.append(chain(self.states[-1], next_token(self.states[-1])))
        self.unscored = set(range(score_from - 1, len(prompt) - 1)) if score_from else set()


class Simulation:
    def __init__(self, seed, scheduler=Scheduler, pool=BlockPool):
        self.rng = rng = random.Random(seed)
        self.blocks = rng.choice([1, 2, 3, 5, 8, 16])
        self.slots, running, tokens = rng.choice([0, 2, 64]), rng.choice([1, 3, 8]), rng.choice([1, 5, 16, 64])
        self.pool = pool(self.blocks, rng.choice([None, 1]))
        self.scheduler = scheduler(self.pool, self.slots, running, tokens, rng.choice([2, 8]), rng.random() < 0.8)
        self.runs_ahead, self.speculates, self.faults = rng.random() < 0.5, rng.random() < 0.5, rng.choice([0, 0.02])
        self.cache = [[None] * BLOCK_TOKENS for _ in range(self.blocks)]
        self.swap = {}
        self.stems = [rng.choices(range(3), k=self.blocks * BLOCK_TOKENS) for _ in range(2)]
        self.requests, self.live, self.flights, self.sampled, self.suspects = [], [], [], [], []
        self.time = self.last_progress = 0
        self.first, self.seen = None, Counter()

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
        assert (self.pool.used, self.scheduler.swap.free, self.scheduler.waiting) == (0, self.slots, 0), "a leak"
        self.seen.update(steps=self.time, preemptions=self.scheduler.preemptions, swap_outs=self.scheduler.swap_outs)
        return self.seen

    def arrive(self):
        rng, context = self.rng, self.blocks * BLOCK_TOKENS
        length = rng.randint(1, rng.choice([context // 4, context - 1]))
        shared = rng.choice([0, length, rng.randint(0, length)])
        prompt = rng.choice(self.stems)[:shared] + rng.choices(range(3), k=length - shared)
        limit = min(context, length + rng.choice([0, 1, 5, 40, 90]))
        score_from = rng.randint(1, length) if rng.random() < 0.1 else None
        request = Request(
            prompt, limit, rng.random() < 0.1, score_from, self.time + rng.choice([20, 10**9, 10**9, 10**9])
        )
        self.scheduler.add(request, rng.choice([0, 0, 0, -1, 1]))
        self.requests.append(request)
        self.live.append(request)

    def end(self, request, poisoned=False):
        self.scheduler.end(request, poisoned)
        self.live.remove(request)
        request.endings += 1

    def draft(self, request, most):
        start = len(request.tokens) - 1
        right = [next_token(state) for state in request.states[start : start + self.rng.randint(0, most)]]
        return [token if self.rng.random() < 0.8 else 3 for token in right]

    def step(self):
        alone = self.suspects.pop() if self.suspects and not self.flights else None
        plan = self.scheduler.plan(self.draft if self.speculates else None, alone)
        previous = self.flights[:]
        if plan:
            self.flights.append((plan, *self.launch(plan)))
            if self.rng.random() < self.faults:
                return self.fail()
        for flight in previous:
            self.collect(*flight)
        if plan and (not self.runs_ahead or self.rng.random() < 0.2 or any(share.drafts for share in plan.shares)):
            self.collect(*self.flights[0])

    def fail(self):
        """Whatever the uncollected steps were writing is now garbage."""
        self.seen["failed steps"] += 1
        for plan, *_ in self.flights:
            for block in [block for _, block in plan.work.copies] + [block for block, _ in plan.work.swap_ins]:
                self.cache[block] = ["garbage"] * BLOCK_TOKENS
            for span in plan.work.spans:
                for position in range(span.start, span.start + len(span.tokens)):
                    self.cache[span.blocks[position // BLOCK_TOKENS]][position % BLOCK_TOKENS] = "garbage"
        self.suspects = [share.sequence for plan, *_ in self.flights for share in plan.shares]
        self.scheduler.abandon([plan for plan, *_ in self.flights])
        self.flights.clear()
        self.last_progress = self.time + 2 * len(self.suspects)

    def launch(self, plan):
        work, swapped = plan.work, self.rng.random() >= 5 * self.faults
        assert plan.tokens <= self.scheduler.max_tokens and plan.rows <= self.scheduler.max_rows, "over budget"
        for block, slot in work.swap_outs:
            self.swap[slot] = self.cache[block][:] if swapped else ["garbage"] * BLOCK_TOKENS
        for block, slot in work.swap_ins:
            self.cache[block] = self.swap[slot][:] if swapped else ["garbage"] * BLOCK_TOKENS
        for source, destination in work.copies:
            self.cache[destination] = self.cache[source][:]
        self.seen.update(copies=len(work.copies), failed_swaps=bool(plan.swapping) and not swapped)
        written = [block for span in work.spans for block in self.written_blocks(span)]
        written += [block for block, _ in work.swap_ins]
        assert len(set(written)) == len(written), "a block has two writers"
        assert not set(written) & {block for block, _ in work.swap_outs}, "a block is written while it is swapped out"
        self.sampled = [token for share in plan.shares for token in self.forward(share)]
        return self.sampled, swapped

    def written_blocks(self, span):
        return span.blocks[span.start // BLOCK_TOKENS : (span.start + len(span.tokens) - 1) // BLOCK_TOKENS + 1]

    def forward(self, share):
        request, span = share.sequence, share.span
        assert request.state is State.RUNNING, "a victim is still in the plan"
        read = [state for block in span.blocks for state in self.cache[block]][: span.start]
        assert read == request.states[: span.start], "a request read tokens that are not its own"
        states = [read[-1] if read else request.salt]
        for position, token in enumerate(span.tokens, span.start):
            states.append(chain(states[-1], token if token >= 0 else self.sampled[-1 - token]))
            self.cache[span.blocks[position // BLOCK_TOKENS]][position % BLOCK_TOKENS] = states[-1]
        return [next_token(state) for state in states[-span.logit_rows :]]

    def collect(self, plan, sampled, swapped):
        for request, span, row, drafts in plan.shares:
            if request.state is State.ENDED:
                continue
            if self.rng.random() < self.faults / 4:
                self.end(request, poisoned=True)
                continue
            end, new = span.start + len(span.tokens), []
            request.unscored -= set(range(end - span.logit_rows, end))
            if end >= len(request.tokens) < request.limit:
                rows = sampled[row + span.logit_rows - len(drafts) - 1 : row + span.logit_rows]
                new = rows[: next((i for i, (a, b) in enumerate(zip(rows, drafts)) if a != b), len(drafts)) + 1]
            right = request.states[len(request.tokens) - 1 :][: len(new)]
            assert new == [next_token(state) for state in right], "load changed an answer"
            self.scheduler.commit(plan.shares[plan.work.spans.index(span)], new)
            self.seen["accepted drafts"] += len(new) > 1
            if request is min(self.live, key=lambda each: each.rank):
                self.last_progress = self.time
            if len(request.tokens) == request.limit and end >= request.prompt_length:
                assert not request.unscored, "a prompt's logits were skipped"
                self.seen.update(finished=1, cached_tokens=request.cached)
                self.end(request)
        del self.flights[0]
        self.scheduler.settle(plan, swapped)

    def check(self):
        holding = {*self.live, *(each for plan, *_ in self.flights for each in plan.swapping + plan.copying)}
        holding |= {share.sequence for plan, *_ in self.flights for share in plan.shares}
        held = Counter(block for request in holding for block in request.blocks)
        held.update(source for plan, *_ in self.flights for source, _ in plan.work.copies)
        assert {block: count for block, count in enumerate(self.pool.holders) if count} == held, "blocks not conserved"
        assert self.pool.used == len(held) == len(self.pool.holders) - len(self.pool._idle) - len(self.pool._empty)
        in_flight = (block for plan, *_ in self.flights for span in plan.work.spans for block in span.blocks)
        assert all(block in held for block in in_flight), "a block was released under a running step"
        slots = [slot for request in holding for slot in request.slots]
        assert len(set(slots)) == len(slots) == self.slots - self.scheduler.swap.free, "swap slots not conserved"
        assert not any(request.blocks for request in self.live if request.state is State.WAITING)
        assert len(self.scheduler.running) <= self.scheduler.max_running

        # The first in rank gets tokens within a few steps, unless another is computing its prefix.
        first = min(self.live, key=lambda each: each.rank, default=None)
        following = first and first.state is State.WAITING and self.scheduler._has_leader(first, self.reusable(first))
        if first is not self.first or not first or following:
            self.first, self.last_progress = first, max(self.time, self.last_progress)
        assert self.time - self.last_progress < 24, "the first in rank is not advancing"
        assert self.time < 10**5, "the run does not end"

    def reusable(self, request):
        hits, _, copied = self.scheduler._cached_prefix(request)
        return len(hits) * BLOCK_TOKENS + copied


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
        print(f"{name:16}{count:14,}")
