"""Loads and unloads adapters, and finds them room in the plan."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec

from ...config import EngineConfig
from ...errors import InsufficientMemory, InvalidConfig, describe
from ...kernels.backend import Packed
from ...kernels.memory import is_out_of_memory
from ...kernels.weights import MAX_ADAPTERS
from ...models.lora import Lora
from ...models.source import ModelSource
from ...sizes import ceil_div, format_size
from ..devices.planner import Blueprint
from ..requests.ticket import Adapter, Signal, wake_waiters
from ..runtime.loop import Command, StepLoop
from ..runtime.sleep import Rest


class Ready(NamedTuple):
    lora: Lora
    packed: Packed
    digest: str
    size: int


class Adapters:
    """`prepare` and `withdraw` run on any thread, and the rest between steps."""

    def __init__(
        self, loop: StepLoop, rest: Rest, source: ModelSource, config: EngineConfig, blueprint: Blueprint
    ) -> None:
        self.plan = self._first_plan = blueprint.plan
        self._loop = loop
        self._rest = rest
        self._source = source
        self._config = config
        self._capacity = blueprint.capacity
        self._first_blocks = blueprint.limits.blocks - 1
        self._sizes: dict[int, int] = {}  # by slot
        self._unloaded = loop.runner.spec
        self._limits = blueprint.limits
        self._scratch = 0  # it stays once an adapter has needed it

    def prepare(self, adapter: Lora | str) -> Ready:
        lora = self._source.open_adapter(adapter) if isinstance(adapter, str) else adapter
        size = self._unloaded.adapter_bytes(lora.ranks(self._unloaded.recording, self._source.files.name))
        return Ready(lora, self._loop.runner.pack(lora), lora.digest(), size)

    def load(self, named: dict[str, Ready]) -> None:
        loop = self._loop
        if taken := named.keys() & loop.register.adapters.keys():
            raise InvalidConfig(f"An adapter named {min(taken)!r} is loaded. Unload it first, or choose another name.")
        if len(self._sizes) + len(named) > MAX_ADAPTERS:
            raise InvalidConfig(f"At most {MAX_ADAPTERS} adapters can be loaded at once. Unload one.")
        slots = dict(zip(named, (slot for slot in itertools.count(1) if slot not in self._sizes)))
        scratch = self._unloaded.adapter_scratch_bytes(self._limits)
        self._make_room(scratch + sum(self._sizes.values()) + sum(ready.size for ready in named.values()))
        self._scratch = scratch
        for name, ready in named.items():
            try:
                loop.runner.set_adapter(slots[name], ready.lora, ready.packed)
            except Exception as error:
                self._remove(slots[name])
                if is_out_of_memory(error):
                    raise InsufficientMemory(
                        f"Memory ran out while {ready.lora.name} loaded ({describe(error)})."
                    ) from error
                raise
            self._sizes[slots[name]] = ready.size
            loop.register.adapters[name] = Adapter(slots[name], ready.digest)

    def withdraw(self, name: str) -> tuple[Signal, Callable[[], object]]:
        """It is unloaded when its last request has ended. This gives what is rung then, and whether it has been."""
        signal, removed = Signal(), []

        def remove(adapter: Adapter) -> None:
            self._remove(adapter.slot)
            removed.append(adapter)
            wake_waiters([signal])

        self._loop.register.withdraw(name, lambda adapter: self._loop.inbox.put(Command(partial(remove, adapter))))
        return signal, lambda: removed

    def _remove(self, slot: int) -> None:
        self._sizes.pop(slot, None)
        self._loop.runner.set_adapter(slot, None)
        self._make_room(self._scratch + sum(self._sizes.values()))

    def _make_room(self, size: int) -> None:
        """What the plan has no room for comes out of the cache."""
        first, config, block = self._first_plan, self._config, self._capacity.layout.block_bytes
        more = size - first.adapter_bytes
        spare = max(0, first.memory_limit - first.total_bytes)
        least = self._first_blocks if config.kv_cache_tokens else self._capacity.blocks(first.max_context)
        blocks = self._first_blocks - max(0, ceil_div(more - spare, block))
        if blocks < least and config.memory_limit is not None:
            raise InsufficientMemory(
                f"The adapters would take {format_size(size)}, and within memory_limit the cache can't give up that "
                "much. Unload one, lower max_context, or name them in adapters= so that the plan counts them."
            )
        self._resize_cache(blocks := max(blocks, least))
        # On a CPU, swap has what the plan left over.
        swap = (
            max(0, first.swap_bytes - max(0, more))
            if first.device == "cpu" and config.memory_limit
            else first.swap_bytes
        )
        self._loop.scheduler.cache.swap.free += swap // block - self.plan.swap_bytes // block
        tokens = first.kv_cache_tokens if blocks == self._first_blocks else self._capacity.tokens(blocks)
        self.plan = msgspec.structs.replace(
            first, adapter_bytes=size, kv_cache_bytes=blocks * block, kv_cache_tokens=tokens, swap_bytes=swap
        )

    def _resize_cache(self, blocks: int) -> None:
        loop = self._loop
        pool = loop.scheduler.cache.pool
        if blocks == pool.planned:
            return
        must_give_back = loop.blocks_held > blocks and not loop.asleep
        if must_give_back:
            self._rest.sleep()
        loop.runner.limit_cache(blocks)
        pool.planned = blocks
        if must_give_back:
            self._rest.wake()
        elif not loop.asleep:
            pool.size = loop.runner.blocks_held
