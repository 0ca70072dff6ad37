import pytest

from headrace.engine.scheduling.sequence import Schedule
from headrace.engine.scheduling.swap_policy import SwapPolicy


@pytest.mark.parametrize(
    ("by_cost", "swap_seconds", "swaps"), [(True, 0.001, True), (True, 1.0, False), (False, 1.0, True)]
)
def test_swap_is_chosen_by_measured_cost(by_cost, swap_seconds, swaps):
    policy = SwapPolicy(by_cost)
    policy.observe(Schedule(tokens=100, swapped_tokens=16), 0.1, swap_seconds, step=5)
    assert policy.prefers_swap(6) is swaps
    assert policy.prefers_swap(5000)
