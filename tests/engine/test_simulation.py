import inspect
import types

import pytest

from headrace.engine.scheduling import blocks, scheduler
from tests.engine.simulation import simulate


def test_invariants_hold_under_load_and_faults():  # L9
    seen = simulate(60_000)
    events = ("preemptions", "swap_outs", "failed_swaps", "failed steps", "copies", "cached_tokens", "accepted drafts")
    assert all(seen[event] > 10 for event in (*events, "cancelled", "finished")), seen


def mutated(module, right, wrong):
    source = inspect.getsource(module)
    assert source.count(right) == 1, "the line to break has changed"
    copy = types.ModuleType(module.__name__)
    copy.__package__ = module.__package__
    exec(source.replace(right, wrong), vars(copy))
    return copy


BUGS = {
    "releasing blocks in flight": ("State.ENDED and not sequence.flights:", "State.ENDED:"),
    "evicting what is planned": ("self._evict(plan, self.running.pop())", "self._evict(plan, self.running.pop(0))"),
    "the first in rank waiting its turn": (
        "(not self.running or head.rank < self.running[0].rank)",
        "not self.running",
    ),
    "trusting a failed swap": (
        "sequence.state = State.RUNNING\n                if not swapped:",
        "sequence.state = State.RUNNING\n                if False:",
    ),
    "leaking a copy's source": ("self.pool.release(source for source, _ in plan.work.copies)", "pass"),
    "keeping rejected drafts": ("end = len(sequence.tokens) - 1 if new_tokens else", "end = 0 if False else"),
    "reusing what must be scored": ("end = sequence.first_logit if", "end = len(sequence.tokens) - 1 if"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_it_catches_a_bug_planted_in_the_scheduler(bug):
    broken = mutated(scheduler, *BUGS[bug])
    with pytest.raises((AssertionError, KeyError, IndexError)):
        simulate(100_000, scheduler=broken.Scheduler)


def test_it_catches_a_reused_block_that_keeps_its_key():
    broken = mutated(blocks, "popitem(last=False)\n            self.forget(block)", "popitem(last=False)")
    with pytest.raises(AssertionError, match="not its own"):
        simulate(100_000, pool=broken.BlockPool)
