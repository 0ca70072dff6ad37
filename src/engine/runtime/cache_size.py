"""Grows the cache ahead of the scheduler, for as long as the device has memory to give."""

import logging
import time

from ...errors import InsufficientMemory
from ...kernels.memory import is_out_of_memory
from ...sizes import format_size
from ..devices.runner import Runner
from ..scheduling.scheduler import Scheduler
from ..scheduling.sequence import Sequence

logger = logging.getLogger("headrace")
PATIENCE_SECONDS = 2.0  # of refusals, before a request that needs more is given up
_RETRY_SECONDS = 0.02


class CacheGrowth:
    """The scheduler knows only the blocks that are held, so a refusal is to it a full cache like any other."""

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._refused_since: float | None = None
        self._last_try = 0.0
        self._warned = False

    def grow(self, was_short: bool) -> tuple[Sequence, Exception] | None:
        """Before a step. If the first in rank can't fit in what is to be had, it returns that one and its error."""
        scheduler = self._scheduler
        pool = scheduler.cache.pool
        if pool.size == pool.planned:
            return None
        wanted = max(pool.used + pool.worth_keeping + scheduler.blocks_soon_needed(), pool.size + 1 if was_short else 0)
        if wanted > pool.size and time.monotonic() - self._last_try > _RETRY_SECONDS:
            self._try(wanted)
        first = scheduler.first_in_rank()
        while first and pool.size < (needed := min(scheduler.cache.blocks_alone(first), pool.planned)):
            if self._try(needed):
                break
            if self._refused_since and time.monotonic() - self._refused_since > PATIENCE_SECONDS:
                return first, self._error(first, needed)
            time.sleep(_RETRY_SECONDS)
        return None

    def _try(self, blocks: int) -> bool:
        pool = self._scheduler.cache.pool
        before, now = pool.size, time.monotonic()
        if now - self._last_try > PATIENCE_SECONDS:
            self._refused_since = None  # that was another shortage
        try:
            self._runner.grow(min(blocks, pool.planned))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if not self._warned:
                logger.warning("The cache can't grow, since something else has taken the memory. Requests will wait.")
            self._warned = True
        pool.size = self._runner.blocks_held
        self._refused_since = (self._refused_since or now) if pool.size == before else None
        has_enough = pool.size >= min(blocks, pool.planned)
        if not has_enough:
            self._last_try = now
        return has_enough

    def _error(self, sequence: Sequence, needed: int) -> Exception:
        cache = self._scheduler.cache
        needs, held = (format_size(blocks * cache.layout.block_bytes) for blocks in (needed, cache.pool.size))
        return InsufficientMemory(
            f"A request of {len(sequence.tokens):,} tokens needs {needs} of cache. The cache has {held} and can't "
            "grow, since something else has taken the device's memory. Free some and send it again."
        )
