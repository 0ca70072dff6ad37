"""The swap policy chooses between swapping and recomputing preempted sequences, by their measured costs."""

import logging

from ...errors import describe
from .sequence import Schedule

logger = logging.getLogger("headrace")
_RETRY_STEPS = 1000  # steps before swapping is tried again, after it failed or proved too slow


class SwapPolicy:
    def __init__(self, by_cost: bool) -> None:
        self._by_cost = by_cost
        self._compute_seconds = float("inf")  # per token, the fastest seen
        self._swap_seconds = 0.0  # per token, out and back in, as a moving average
        self._resume_at = 0
        self._warned = False

    def prefers_swap(self, step: int) -> bool:
        return step >= self._resume_at

    def observe(self, schedule: Schedule, step_seconds: float, swap_seconds: float, step: int) -> None:
        if schedule.tokens:
            self._compute_seconds = min(self._compute_seconds, step_seconds / schedule.tokens)
        if self._by_cost and schedule.swapped_tokens:
            self._swap_seconds += (2 * swap_seconds / schedule.swapped_tokens - self._swap_seconds) / 4
            if self._swap_seconds > self._compute_seconds:
                self._resume_at = step + _RETRY_STEPS

    def observe_failure(self, error: Exception, step: int) -> None:
        level = logging.INFO if self._warned else logging.WARNING
        logger.log(level, "Swapping failed (%s). Recomputing instead.", describe(error))
        self._warned = True
        self._resume_at = step + _RETRY_STEPS
