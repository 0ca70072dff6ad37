"""Keeps the scheduler, the KV cache and the plan in line with changes to the weights: sleep, updates and adapters."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from ...errors import HeadraceError, RequestFailed
from ...memory_plan import MemoryPlan
from ..devices.memory_account import Promised
from ..requests.signals import Signal, wake_waiters
from ..weights.adapters import Adapter
from .cache_size import CacheBudget
from .loop import Command, StepLoop

if TYPE_CHECKING:
    from ..weights.store import PackedAdapter, WeightStore
    from ..weights.updates import NewWeights


@dataclass(eq=False)
class Change:
    """A change that takes effect once some requests have ended."""

    is_done: bool = False
    is_awaited: bool = True
    error: Exception | None = None
    signal: Signal = field(default_factory=Signal)

    def check_awaited(self) -> None:
        if not self.is_awaited:
            raise RequestFailed("The call was cancelled.")


class Maintenance:
    """Unless it says otherwise, a method runs on the step thread, between steps."""

    def __init__(self, loop: StepLoop, weights: "WeightStore", budget: CacheBudget) -> None:
        self._loop = loop
        self._weights = weights
        self._budget = budget
        self._proposers = loop.drafter.proposers if loop.drafter else []
        self._pending_updates: set[Change] = set()
        self._adapter_scratch = 0  # it stays allocated once an adapter has needed it

    @property
    def plan(self) -> MemoryPlan:
        return self._budget.plan

    def sleep(self) -> None:
        if self._weights.asleep:
            return
        self._loop.flush_to_disk()
        self._loop.scheduler.preempt_all()
        self._forget_images()
        try:
            self._weights.sleep()
        finally:
            self._note_blocks_held()
        for proposer in self._proposers:
            proposer.sleep()
        wake_waiters([each.signal for each in self._pending_updates])

    def wake(self) -> None:
        if not self._weights.asleep:
            return
        self._weights.wake()
        for proposer in self._proposers:
            proposer.wake()
        self._note_blocks_held()

    def clear_cache(self) -> Callable[[], None] | None:
        """With a disk cache, this returns a function that waits until its folder is empty."""
        self._loop.scheduler.cache.pool.forget_all()
        self._forget_images()
        return self._loop.disk.clear() if self._loop.disk else None

    def promised(self) -> Promised:
        """Any thread may call this. A sleeping engine's memory is meant for others."""
        return Promised() if self._weights.asleep else self._budget.promised(self._loop.blocks_held)

    def cede(self, size: int) -> None:
        """Leaves `size` bytes of the planned KV cache to the process's other engines."""
        self._budget.ceded_bytes = size
        self._make_room(self._adapter_scratch + self._weights.adapter_bytes)

    def _forget_images(self) -> None:
        if self._loop.encoder:
            self._loop.encoder.forget()

    def _note_blocks_held(self) -> None:
        self._loop.scheduler.cache.pool.size = self._loop.runner.blocks_held

    def begin_update(self, new: "NewWeights", change: Change) -> None:
        def apply() -> None:
            try:
                self._weights.update(new)
            except HeadraceError as error:
                if not change.is_awaited:  # nobody else would hear that the old weights are still being served
                    raise
                change.error = error
            else:
                if self._loop.disk:
                    self._loop.disk.change_weights(self._weights.identity())
                self._loop.scheduler.cache.pool.discard_idle()
                self._forget_images()
            change.is_done = True
            self._pending_updates.remove(change)
            wake_waiters([change.signal])

        self._pending_updates.add(change)
        self._loop.after_begun(apply)

    @property
    def updates_wait_for_waking(self) -> bool:
        """Requests that have begun can't end while the engine sleeps, and so nor can an update that waits for them."""
        return self._weights.asleep and self._loop.has_begun_requests

    def add_adapter(self, name: str, adapter: "PackedAdapter", replace: bool = False) -> None:
        self._weights.check_may_add(name, replace)
        scratch = self._budget.adapter_scratch_bytes
        try:
            self._make_room(scratch + self._weights.adapter_bytes + adapter.bytes)
            self._adapter_scratch = scratch
            self._weights.add_adapter(name, adapter, self._removal(Change()))
        except Exception:
            self._make_room(self._adapter_scratch + self._weights.adapter_bytes)
            raise

    def withdraw_adapter(self, name: str) -> Change:
        """Any thread may call this."""
        self._weights.adapters.withdraw(name, self._removal(change := Change()))
        return change

    def _removal(self, change: Change) -> Callable[[Adapter], None]:
        """Returns what a withdrawn adapter calls when it is idle."""

        def finish() -> None:
            change.is_done = True
            wake_waiters([change.signal])

        def remove(adapter: Adapter) -> None:
            self._weights.remove_adapter(adapter)
            self._make_room(self._adapter_scratch + self._weights.adapter_bytes)
            finish()

        def on_idle(adapter: Adapter) -> None:
            self._loop.inbox.put(Command(finish if adapter.holds else partial(remove, adapter)))

        return on_idle

    def _make_room(self, adapter_bytes: int) -> None:
        loop, budget = self._loop, self._budget
        cache, blocks = loop.scheduler.cache, budget.blocks_beside(adapter_bytes)
        swap_slots = budget.swap_slots
        budget.revise(adapter_bytes, blocks)
        cache.swap.free += budget.swap_slots - swap_slots
        if blocks == cache.pool.planned:
            return
        must_give_back = loop.blocks_held > blocks and not self._weights.asleep
        cache.pool.planned = blocks
        try:
            loop.runner.limit_cache(blocks)
            if must_give_back:  # requests' blocks lie anywhere, so the KV cache is only ever freed whole
                loop.flush_to_disk()
                loop.scheduler.preempt_all()
                loop.runner.free_cache()
        finally:
            self._note_blocks_held()
