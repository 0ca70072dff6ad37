"""The simulation passes, and it fails when a faulty part is put in the place of a sound one."""

import pytest

from headrace.engine.scheduling.blocks import BlockPool
from headrace.engine.scheduling.cache import Cache
from headrace.engine.scheduling.fairness import FairShares
from headrace.engine.scheduling.prefixes import find_prefix
from headrace.engine.scheduling.scheduler import Scheduler
from tests.engine.simulation import Contest, simulate

EVENTS = ["preemptions", "swap_outs", "failed swaps", "failed steps", "copies", "cached_tokens", "accepted drafts"]
EVENTS += ["resumed snapshots", "spans past a window", "cancelled", "finished", "passed by a tenant"]
EVENTS += ["states after drafts", "drafts without states"]


def test_invariants_hold_under_load_and_faults():
    seen = simulate(100_000)
    assert all(seen[event] > 10 for event in EVENTS), seen


def test_tenants_get_fair_shares_while_the_first_in_rank_advances():
    assert sum(Contest(seed).run()["contested steps"] for seed in range(16)) > 1000


def test_the_contest_catches_first_come_first_served():
    class IgnoresTenants(FairShares):
        def join(self, tenant, priority, tokens, step):
            share = super().join(tenant, priority, tokens, step)
            share.rank = share.rank._replace(step=step, tag=0)
            return share

    with pytest.raises(AssertionError, match="more than its share"):
        Contest(0, shares=IgnoresTenants).run()


def test_the_quick_bound_on_growth_is_never_below_the_exact_sum():
    margins = []

    class Checked(Cache):
        def most_growth(self, sequences, tokens):
            for headroom in (tokens, 512):
                exact = sum(self.growth(each, headroom) for each in sequences)
                margins.append(super().most_growth(sequences, headroom) - exact)
            return super().most_growth(sequences, tokens)

    simulate(10_000, cache=Checked)
    assert min(margins) >= 0


class ReleasesInFlight(Scheduler):
    def end(self, sequence, poisoned=False):
        super().end(sequence, poisoned)
        self.cache.release(sequence)


class TrustsFailedSwaps(Scheduler):
    def settle(self, step, swapped=True):
        super().settle(step, swapped=True)


class KeepsTheFirstWaiting(Scheduler):
    def _admit_first(self, step, head):
        if not self.running:
            super()._admit_first(step, head)


class KeepsRejectedDrafts(Cache):
    def commit(self, sequence, span, confirmed):
        super().commit(sequence, span, min(span.end, len(sequence.tokens)))


class ReusesWhatMustBeScored(Cache):
    def match(self, sequence):
        return find_prefix(self.pool, self.layout, sequence, len(sequence.tokens) - 1, may_copy=False)


class ForgetsToCopy(Cache):
    def grow(self, sequence, start, end, work):
        tables = super().grow(sequence, start, end, work)
        work.copies.clear()
        return tables


class TrustsAFailedState(Cache):
    def rewind(self, sequence):
        sequence.scheduled = sequence.computed


class ResumesWithoutItsSnapshot(Cache):
    def match(self, sequence):
        match = super().match(sequence)
        match.state = None
        return match


class KeepsTheKeyOfAReusedBlock(BlockPool):
    def allocate(self, count):
        extent = super().allocate(count)
        for idle in list(self._idle)[:1]:
            if len(idle.blocks) == count:
                idle.blocks, extent.blocks = extent.blocks, idle.blocks
        return extent


@pytest.mark.parametrize(
    ("part", "faulty", "symptom"),
    [
        ("scheduler", ReleasesInFlight, "released under a step"),
        ("scheduler", TrustsFailedSwaps, "not its own"),
        ("scheduler", KeepsTheFirstWaiting, "not advancing"),
        ("cache", KeepsRejectedDrafts, "not its own"),
        ("cache", ReusesWhatMustBeScored, "logits were skipped"),
        ("cache", ForgetsToCopy, "not its own"),
        ("cache", TrustsAFailedState, "state is not its own|not advancing"),
        ("cache", ResumesWithoutItsSnapshot, "state is not its own|in place"),
        ("pool", KeepsTheKeyOfAReusedBlock, "not its own"),
    ],
)
def test_it_catches_a_faulty_part(part, faulty, symptom):
    with pytest.raises(AssertionError, match=symptom):
        simulate(100_000, **{part: faulty})
