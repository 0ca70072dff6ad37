"""Divides memory among weights, scratch, cache and swap. `plan()` and the engine share this one calculation."""

import contextlib
import shutil
from dataclasses import dataclass, replace
from typing import Any

from ...config import EngineConfig
from ...errors import HeadraceError, InsufficientMemory
from ...kernels.backend import Backend
from ...kernels.step import Limits
from ...kernels.storage import BLOCK_TOKENS
from ...memory_plan import MemoryPlan
from ...models.builder import Shard
from ...models.source import ModelSource
from ...sizes import MiB, format_size
from ..scheduling.cache import state_places
from . import hardware
from .backends import Choice, choose
from .capacity import Capacity
from .runner import runs_ahead

_SMALLEST_CACHE = 256  # tokens
_COMFORTABLE_CACHE = 2048  # steps shrink to leave room for this many


@dataclass
class Blueprint:
    plan: MemoryPlan
    choice: Choice
    backend: Backend
    limits: Limits
    capacity: Capacity
    swap_slots: int
    warnings: list[str]  # those of the plan's notes that the user did not ask for


class _Shortfall(Exception):
    def __init__(self, message: str, needed: int, tokens: int) -> None:
        super().__init__(message)
        self.needed = needed
        self.tokens = tokens


def make_blueprint(source: ModelSource, config: EngineConfig, starting: bool) -> Blueprint:
    """Unless the engine is `starting`, a memory limit is taken at its word, so it may describe other hardware."""
    choice = choose(source, config)
    room = _room(choice, config, starting)
    try:
        return _Planner(source, config, choice, room).blueprint()
    except _Shortfall as shortfall:
        options = _options_that_fit(source.for_estimates(), config, room, shortfall)
        raise InsufficientMemory(f"{shortfall} These would fit:\n" + "\n".join(f"  {o}" for o in options)) from None


def _room(choice: Choice, config: EngineConfig, starting: bool) -> int:
    device, ranks = choice.numerics.device, config.tensor_parallel
    if config.memory_limit is not None and not starting:
        return config.memory_limit
    hardware.require_devices(device, ranks)
    if device.type == "cpu":
        free = hardware.free_host_memory() // ranks
    else:
        free = min(map(hardware.free_device_memory, hardware.rank_devices(device, ranks)))
    return int(0.92 * free) if config.memory_limit is None else min(config.memory_limit, free)


class _Planner:
    def __init__(self, source: ModelSource, config: EngineConfig, choice: Choice, room: int) -> None:
        self.source = source
        self.config = config
        self.choice = choice
        self.room = room
        self.on_host = choice.numerics.device.type == "cpu"
        self.backend = choice.make(source, Shard(0, config.tensor_parallel))
        self.weights = self.backend.weights_bytes()
        self.block = self.backend.layout.block_bytes
        self.states = state_places(runs_ahead(choice.numerics.device, config.tensor_parallel))
        self.may_swap = config.preemption != "recompute" and config.swap_space != 0 and self.backend.has_paged_cache
        self.swap_shares_room = self.on_host and self.may_swap and not config.swap_dir

    def _limits(self, shrink: int) -> tuple[Limits, int]:
        tokens, running = (256, 64) if self.on_host else (2048, 256)
        running = self.config.max_running or max(1, running // shrink)
        tokens = self.config.max_step_tokens or max(tokens // shrink, running)
        rows = min(tokens, max(running, 32 // shrink))
        return Limits(tokens, rows, min(self.choice.context, self.config.kv_cache_tokens or 2**31), 0), running

    def _scratch(self, limits: Limits) -> int:
        """It follows the size of a step, never of the context."""
        if not self.on_host:
            return self.backend.scratch_bytes(limits) + 256 * MiB  # loaded kernels, and the allocator's rounding
        # The tokenizer, the grammars' copy of it, the code that loading pages in, and the rows being converted.
        return self.backend.scratch_bytes(limits) + 56 * MiB + 900 * self.backend.recording.logits.width

    def blueprint(self) -> Blueprint:
        config, context = self.config, self.choice.context
        required = config.kv_cache_tokens or config.max_context or min(context, _SMALLEST_CACHE)
        comfortable = config.kv_cache_tokens or max(required, min(context, _COMFORTABLE_CACHE))
        reserved = self._reserved_swap()
        for shrink in (1, 2, 4, 8, 16):
            limits, running = self._limits(shrink)
            capacity = Capacity(self.backend.layout, context, limits.tokens, self.states)
            scratch, graphs = self._scratch(limits), self.backend.graph_bytes(limits)
            fixed = self.weights + scratch + graphs + reserved + self.block  # one block is kept spare
            fits = (self.room - fixed) // self.block
            if fits >= capacity.blocks(comfortable):
                break
        # An explicit cache overrides the estimate of free memory, though not an explicit limit.
        overridden = config.kv_cache_tokens and config.memory_limit is None and fits >= 0
        if fits < capacity.blocks(required) and not overridden:
            raise self._shortfall(capacity, fixed, required, fits)

        blocks = self._cache_blocks(capacity, fits, running, comfortable)
        tokens = config.kv_cache_tokens or capacity.tokens(blocks)
        limits = replace(limits, context=min(context, tokens), blocks=blocks + 1)
        left = self.room - fixed + reserved - blocks * self.block
        swap = self._swap_bytes(left, running * capacity.blocks(limits.context) * self.block)
        warnings = [*filter(None, [self.backend.warning]), *self.choice.warnings]
        notes: list[str] = []
        if tokens < context:
            (notes if config.kv_cache_tokens else warnings).append(
                f"max_context is lowered from {context:,} to the {tokens:,} tokens that the cache holds. "
                'More memory, quantization or kv_dtype="int8" would raise it.'
            )
        numerics = self.choice.numerics
        dtype = str(numerics.dtype).removeprefix("torch.")
        plan = MemoryPlan(
            model=self.source.files.name,
            device=str(numerics.device),
            backend=self.choice.backend,
            cpu_variant=numerics.cpu_variant,
            dtype=dtype,
            quantization=config.quantization or self.source.config.section("quantization_config").get("quant_method"),
            kv_dtype=config.kv_dtype or dtype,
            tensor_parallel=config.tensor_parallel,
            threads=numerics.threads,
            memory_limit=self.room,
            weights_bytes=self.weights,
            kv_cache_bytes=blocks * self.block,
            state_bytes=self.states * self.backend.layout.state_blocks * self.block,
            scratch_bytes=scratch + self.block,
            graph_bytes=graphs,
            swap_bytes=swap,
            kv_cache_tokens=tokens,
            max_context=limits.context,
            max_running=running,
            max_step_tokens=limits.tokens,
            notes=warnings + notes,
        )
        return Blueprint(plan, self.choice, self.backend, limits, capacity, swap // self.block, warnings)

    def _reserved_swap(self) -> int:
        """Swap that the user sized comes out of a limit that they set, where the two share the host's memory."""
        config = self.config
        return (config.swap_space or 0) if self.swap_shares_room and config.memory_limit is not None else 0

    def _cache_blocks(self, capacity: Capacity, fits: int, running: int, comfortable: int) -> int:
        config, share = self.config, fits
        if config.kv_cache_tokens:
            return capacity.blocks(config.kv_cache_tokens)
        if self.on_host and config.memory_limit is None:
            share = max(fits // 2, capacity.blocks(self.choice.context))  # the application needs room too
        elif self.swap_shares_room and config.preemption == "swap" and config.swap_space is None:
            share = max(fits // 2, capacity.blocks(comfortable))
        return min(fits, share, capacity.most_useful(running))

    def _swap_bytes(self, left: int, most_useful: int) -> int:
        config = self.config
        if not self.may_swap:
            return 0
        if config.swap_space is not None:
            return config.swap_space
        if config.swap_dir:
            folder = config.swap_dir.absolute()
            free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free // 2
        elif self.on_host:
            free = left // 2 if config.memory_limit is None else left
        else:
            free = hardware.free_host_memory() // 4 // config.tensor_parallel
        return max(0, min(free, most_useful)) // self.block * self.block

    def _shortfall(self, capacity: Capacity, fixed: int, tokens: int, fits: int) -> _Shortfall:
        config = self.config
        cache = capacity.blocks(tokens) * self.block
        where = (
            f"each of {config.tensor_parallel} devices" if config.tensor_parallel > 1 else self.choice.numerics.device
        )
        limit = "memory_limit is" if self.room == config.memory_limit else "the memory free for it is"
        return _Shortfall(
            f"{self.source.files.name} needs {format_size(fixed + cache)} on {where} ({format_size(self.weights)} of "
            f"weights, {format_size(fixed - self.weights)} of scratch and swap, and {format_size(cache)} to cache "
            f"{tokens:,} tokens), and {limit} {format_size(self.room)}.",
            fixed + cache,
            capacity.tokens(fits),
        )


def _options_that_fit(source: ModelSource, config: EngineConfig, room: int, shortfall: _Shortfall) -> list[str]:
    """Each is checked by the same plan. Of those with several devices, only the fewest for each width is given."""

    def fits(changes: dict[str, Any]) -> str | None:
        trial = config.model_copy(update={"memory_limit": room, **changes})
        with contextlib.suppress(_Shortfall, HeadraceError):
            plan = _Planner(source, trial, choose(source, trial), room).blueprint().plan
            spelled = ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in changes.items() if value)
            return f"{spelled or 'no ' + ' or '.join(changes)} (a context of {plan.max_context:,} tokens)"
        return None

    options = []
    if asked := [name for name in ("max_context", "kv_cache_tokens") if getattr(config, name)]:
        options += [fits(dict.fromkeys(asked, max(shortfall.tokens, BLOCK_TOKENS))), fits({"kv_dtype": "int8"})]
    if config.swap_space:
        options.append(fits({"swap_space": None}))
    on_host = choose(source, config).numerics.device.type == "cpu"
    more = [] if on_host else [{"tensor_parallel": n} for n in (2, 4, 8, 16) if n > config.tensor_parallel]
    for width in (None, "int8", "int4"):
        narrower = {"quantization": width} if width else {}
        options.append(next(filter(None, (fits(narrower | ranks) for ranks in [{}, *more] if narrower or ranks)), None))
    return [
        *filter(None, options),
        f"{format_size(shortfall.needed + MiB)} or more of memory, and a memory_limit to match",
    ]
