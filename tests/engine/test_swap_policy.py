import pytest

from headrace.engine.devices.runner import Handle
from headrace.engine.scheduling.sequence import Plan, Work
from headrace.engine.scheduling.swap_policy import SwapPolicy


@pytest.mark.parametrize(
    ("by_cost", "swap_seconds", "swaps"), [(True, 0.001, True), (True, 1.0, False), (False, 1.0, True)]
)
def test_swap_is_chosen_by_measured_cost(by_cost, swap_seconds, swaps):
    policy = SwapPolicy(by_cost)
    policy.observe(Plan(Work(swap_outs=[(0, 0)]), tokens=100), Handle(swap_seconds=swap_seconds), 0.1, step=5)
    assert policy.prefers_swap(6) is swaps
    assert policy.prefers_swap(5000)
