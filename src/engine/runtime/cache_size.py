"""The KV cache's size: how many blocks the plan allows it, and how it grows toward that ahead of the scheduler."""

import logging
import time
from typing import TYPE_CHECKING

import msgspec

from ...config import EngineConfig
from ...errors import InsufficientMemory, is_out_of_memory
from ...sizes import ceil_div, format_size
from ..devices.memory_account import Promised
from ..scheduling.scheduler import Scheduler
from ..scheduling.sequence import Sequence

if TYPE_CHECKING:
    from ..devices.planner import Blueprint
    from ..devices.runner import Runner

logger = logging.getLogger("headrace")
PATIENCE_SECONDS = 2.0  # for so long allocations may fail, before a request that needs more blocks is failed
_RETRY_SECONDS = 0.02
_WATCH_SECONDS = 1.0
_RESERVED_SHARE = 4  # cached prefixes leave free a quarter as much memory as the planned KV cache takes


class CacheBudget:
    """Adapters that the plan did not count take their memory from the KV cache. So may another engine."""

    def __init__(self, config: EngineConfig, blueprint: "Blueprint") -> None:
        self.plan = self._first_plan = blueprint.plan
        self.adapter_scratch_bytes = blueprint.spec.adapter_scratch_bytes(blueprint.limits)
        self._config = config
        self._capacity = blueprint.capacity
        self._block_bytes = blueprint.capacity.layout.block_bytes
        self._first_blocks = blueprint.limits.blocks - 1
        self.ceded_bytes = 0

    @property
    def swap_slots(self) -> int:
        return self.plan.swap_bytes // self._block_bytes

    def blocks_beside(self, adapter_bytes: int) -> int:
        first, config = self._first_plan, self._config
        unplanned = adapter_bytes - first.adapter_bytes - max(0, first.memory_limit - first.total_bytes)
        blocks = self._first_blocks - max(0, ceil_div(unplanned, self._block_bytes))
        least = self._first_blocks if config.kv_cache_tokens else self._capacity.blocks(first.max_context)
        if blocks < least and config.memory_limit is not None:
            raise InsufficientMemory(
                f"The adapters would take {format_size(adapter_bytes)}, and within memory_limit the cache can't give "
                "up that much. Unload one, lower max_context, or name them in adapters= so that the plan counts them."
            )
        return max(blocks - ceil_div(self.ceded_bytes, self._block_bytes), least)

    def promised(self, blocks_held: int) -> Promised:
        """Returns what the KV cache and the swap space may yet take. Any thread may call this."""
        plan, config, held = self.plan, self._config, blocks_held * self._block_bytes
        least = max(held, self._capacity.blocks(plan.max_context) * self._block_bytes)
        spare = 0 if config.kv_cache_tokens or config.memory_limit else max(0, plan.kv_cache_bytes - least)
        on_host = plan.device == "cpu"
        total = max(0, plan.kv_cache_bytes - held) + (plan.swap_bytes if on_host and not config.swap_dir else 0)
        return Promised(total * plan.tensor_parallel, spare) if on_host else Promised(total, spare)

    def revise(self, adapter_bytes: int, blocks: int) -> None:
        first = self._first_plan
        swap_bytes = first.swap_bytes
        if first.device == "cpu" and self._config.memory_limit:  # there, swap has what the plan left over
            swap_bytes = max(0, swap_bytes - max(0, adapter_bytes - first.adapter_bytes))
        self.plan = msgspec.structs.replace(
            first,
            adapter_bytes=adapter_bytes,
            kv_cache_bytes=blocks * self._block_bytes,
            kv_cache_tokens=first.kv_cache_tokens if blocks == self._first_blocks else self._capacity.tokens(blocks),
            swap_bytes=swap_bytes,
        )


class CacheGrowth:
    """The scheduler knows only the blocks that are allocated, so to it a failed allocation is just a full KV cache."""

    def __init__(self, runner: "Runner", scheduler: Scheduler) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._refused_since: float | None = None
        self._last_try = self._last_watch = 0.0
        self._warned = False

    def grow(self, was_short: bool) -> tuple[Sequence, Exception] | None:
        """Runs before a step. If the first request in rank can't get its blocks, this returns it and its error."""
        scheduler = self._scheduler
        pool = scheduler.cache.pool
        if (now := time.monotonic()) - self._last_watch > _WATCH_SECONDS:
            self._last_watch = now
            pool.is_memory_short = self._is_memory_short()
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

    def _is_memory_short(self) -> bool:
        """Whether caching more prefixes would take memory that the application, or another engine, may need."""
        cache, runner = self._scheduler.cache, self._runner
        taken = cache.pool.touched if runner.takes_blocks_on_touch else cache.pool.size
        reserve = cache.pool.planned * cache.layout.block_bytes // _RESERVED_SHARE
        return taken < cache.pool.planned and runner.free_memory() < reserve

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
        if pool.size != before:
            self._refused_since = None
        elif self._refused_since is None:
            self._refused_since = now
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
