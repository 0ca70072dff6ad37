"""Chooses between swapping and recomputing, by what each has been measured to cost."""

import logging

from ...errors import describe
from ...kernels.step import BLOCK_TOKENS
from ..devices.runner import Handle
from .sequence import Plan

logger = logging.getLogger("headrace")
_RETRY_STEPS = 1000  # after a failure, or after a measurement that may since have changed


class SwapPolicy:
    def __init__(self, by_cost: bool) -> None:
        self._by_cost = by_cost
        self._compute_seconds = float("inf")  # for a token, at the best seen
        self._swap_seconds = 0.0  # for a token, out and in again
        self._resume_at = 0
        self._warned = False

    def prefers_swap(self, step: int) -> bool:
        return step >= self._resume_at

    def observe(self, plan: Plan, handle: Handle, step_seconds: float, step: int) -> None:
        if plan.tokens:
            self._compute_seconds = min(self._compute_seconds, step_seconds / plan.tokens)
        if handle.swap_error:
            level = logging.INFO if self._warned else logging.WARNING
            logger.log(level, "Swapping failed (%s). Recomputing instead.", describe(handle.swap_error))
            self._warned, self._resume_at = True, step + _RETRY_STEPS
        elif self._by_cost and (blocks := len(plan.work.swap_outs) + len(plan.work.swap_ins)):
            self._swap_seconds += (2 * handle.swap_seconds / (blocks * BLOCK_TOKENS) - self._swap_seconds) / 4
            if self._swap_seconds > self._compute_seconds:
                self._resume_at = step + _RETRY_STEPS
