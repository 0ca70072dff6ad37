"""Divides memory among weights, scratch, KV cache and swap. `plan()` and the engine share this calculation."""

import contextlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ...config import EngineConfig
from ...errors import HeadraceError, InsufficientMemory, InvalidConfig, ModelError
from ...kernels.backend import BackendSpec
from ...kernels.placement import Placement
from ...kernels.step import Limits
from ...kernels.storage import BLOCK_TOKENS
from ...memory_plan import MemoryPlan
from ...models.builder import Shard
from ...models.lora import Lora
from ...models.source import ModelSource
from ...params import OWN_ADAPTER
from ...sizes import DISK_CACHE_BUFFER, MiB, format_size
from ..scheduling.cache import state_slots
from . import hardware
from .backends import Choice, choose
from .capacity import Capacity
from .draft_model import DraftDesign, DraftPlan
from .memory_account import ACCOUNT
from .runner import runs_ahead
from .vision import VisionPlan

_SMALLEST_CACHE = 256  # tokens
_ENCODER_STEPS = 2  # an encoder's steps are this many times larger, since no stream waits on them
_COMFORTABLE_CACHE = 2048  # steps shrink to leave room for this many tokens
_OFFLOADING_CACHE = 8192  # weights are offloaded to make room for this many tokens
_CONTEXT_KEPT = 0.9  # the share of the context that a draft head must leave, unless it was asked for
_VISION_SHARE = 4  # a vision encoder's scratch takes at most this part of what the weights leave


@dataclass
class Blueprint:
    plan: MemoryPlan
    choice: Choice
    spec: BackendSpec
    excess_bytes: int  # the device memory that offloading weights must free
    limits: Limits
    capacity: Capacity
    swap_slots: int
    warnings: list[str]  # the plan's notes about things that the user did not ask for
    adapters: dict[str, Lora]
    draft: DraftPlan | None
    vision: VisionPlan | None
    why_no_images: str = ""


class _Budget(NamedTuple):
    """The memory that one choice of step size needs."""

    limits: Limits
    running: int
    capacity: Capacity
    scratch: int
    graphs: int
    fixed: int  # everything but the KV cache
    draft: DraftPlan | None


class _Shortfall(Exception):
    def __init__(self, message: str, needed: int, tokens: int) -> None:
        super().__init__(message)
        self.needed = needed
        self.tokens = tokens

    def add(self, sentence: str) -> None:
        self.args = (f"{self} {sentence}",)


def make_blueprint(
    source: ModelSource, draft: ModelSource | None, config: EngineConfig, starting: bool, fallback: str | None = None
) -> Blueprint:
    """Unless the engine is `starting`, a memory limit is trusted as given, so it may describe other hardware."""
    choice = _choose(source, config, fallback)
    rooms, host_room = _rooms(choice, config, starting), _host_room(config, starting)

    def within(room: int) -> Blueprint:
        def blueprint(chosen: Choice) -> Blueprint:
            return _Planner(source, draft, config, chosen, room, host_room).blueprint()

        made = _with_images_if_they_fit(lambda images: blueprint(replace(choice, images=images)), source, config)
        may_add_head = config.speculation == "auto" and source.has_mtp_head and not (draft or choice.draft_head)
        return _with_head_if_it_fits(blueprint, made) if may_add_head else made

    for room in rooms[:-1]:
        with contextlib.suppress(_Shortfall):
            if not (modest := within(room)).excess_bytes:
                return modest
    try:
        return within(rooms[-1])
    except _Shortfall as shortfall:
        options = _options_that_fit(source.for_estimates(), draft, config, rooms[-1], shortfall)
        raise InsufficientMemory(f"{shortfall} These would fit:\n" + "\n".join(f"  {o}" for o in options)) from None


def _choose(source: ModelSource, config: EngineConfig, fallback: str | None = None) -> Choice:
    """Chooses a back end, with the draft head if the options ask for one."""
    has_assistant = bool(source.assistant and config.draft_model)
    if (config.speculation == "mtp" or has_assistant) and not source.family:
        raise InvalidConfig(f"{source.why_transformers} That path takes no draft head.")
    if config.speculation == "mtp" and config.draft_model and not has_assistant:
        raise InvalidConfig('speculation="mtp" drafts with the model\'s own head. Leave out that, or draft_model.')
    return replace(choose(source, config, fallback), draft_head=config.speculation == "mtp" or has_assistant)


def _with_head_if_it_fits(blueprint: Callable[[Choice], Blueprint], plain: Blueprint) -> Blueprint:
    """A head only saves time. So it never stops a model from starting, offloads weights, or takes much context."""
    reason = "There is too little memory for it."
    try:
        drafting = blueprint(replace(plain.choice, draft_head=True))
        if not drafting.excess_bytes and drafting.plan.max_context >= _CONTEXT_KEPT * plain.plan.max_context:
            return replace(drafting, why_no_images=plain.why_no_images)
    except ModelError as error:
        reason = str(error)
    except _Shortfall:
        pass
    plain.plan.notes.append(f"The multi-token prediction head is left out. {reason}")
    return plain


def _with_images_if_they_fit(
    blueprint: Callable[[bool], Blueprint], source: ModelSource, config: EngineConfig
) -> Blueprint:
    """Nothing about images stops a model from starting. Nor may they force it to offload, or halve its context."""
    if config.images == "off":
        return replace(blueprint(False), why_no_images='The engine was started with images="off".')
    seeing = None
    try:
        if source.vision:
            seeing = blueprint(True)
    except ModelError as error:
        return replace(blueprint(False), why_no_images=str(error))
    except _Shortfall:
        pass
    if seeing and not seeing.excess_bytes and 2 * seeing.plan.max_context >= seeing.choice.context:
        return seeing
    blind = blueprint(False)
    if (
        seeing
        and 2 * seeing.plan.max_context >= blind.plan.max_context
        and (blind.excess_bytes or not seeing.excess_bytes)
    ):
        return seeing
    reason = "The vision encoder is left out for lack of memory. More memory, or quantization, would make room for it."
    blind.plan.notes.append(reason)
    return replace(blind, why_no_images=reason)


def usable_memory(device: torch.device, ranks: int) -> int:
    """Returns how much of the free memory default plans may count together, on the host or on each device."""
    return int(0.92 * _free_memory(device, ranks))


def _free_memory(device: torch.device, ranks: int) -> int:
    if device.type == "cpu":
        return hardware.free_host_memory()
    return min(map(hardware.free_device_memory, hardware.rank_devices(device, ranks)))


def _rooms(choice: Choice, config: EngineConfig, starting: bool) -> list[int]:
    """Lists the amounts of memory to plan in, from the one that takes least from the process's other engines."""
    device, ranks = choice.numerics.device, config.tensor_parallel
    if config.memory_limit is not None and not starting:
        return [config.memory_limit]
    hardware.require_devices(device, ranks)
    sharers = ranks if device.type == "cpu" else 1
    if config.memory_limit is not None:
        return [min(config.memory_limit, _free_memory(device, ranks) // sharers)]
    usable, promised = usable_memory(device, ranks), ACCOUNT.promised(str(device))
    left_to_others = (promised.total - promised.spare // 2, promised.total - promised.spare, 0)
    return list(dict.fromkeys(max(0, usable - each) // sharers for each in left_to_others))


def _host_room(config: EngineConfig, starting: bool) -> int:
    """Returns the host memory for offloaded weights and swap, over all tensor parallel ranks."""
    if config.host_memory_limit is not None and not starting:
        return config.host_memory_limit
    free = hardware.free_host_memory()
    return int(0.85 * free) if config.host_memory_limit is None else min(config.host_memory_limit, free)


class _Planner:
    def __init__(
        self,
        source: ModelSource,
        draft: ModelSource | None,
        config: EngineConfig,
        choice: Choice,
        room: int,
        host_room: int,
    ) -> None:
        self.source = source
        self.config = config
        self.choice = choice
        self.room = room
        self.on_host = choice.numerics.device.type == "cpu"
        self.spec = choice.make(source, Shard(0, config.tensor_parallel))
        self.weights = self.spec.weights_bytes()
        if draft and not (source.generates and self.spec.reuses_pages):
            raise InvalidConfig(f"draft_model is of no use to {source.files.name}, which can't check drafts.")
        self.draft = DraftDesign(draft, config, choice.fallback) if draft else None
        self.adapters = {name: source.open_adapter(address) for name, address in (config.adapters or {}).items()}
        if source.own_adapter:
            self.adapters[OWN_ADAPTER] = source.own_adapter
        ranks = (each.ranks(self.spec.recording, source.files.name) for each in self.adapters.values())
        self._adapter_weights = sum(map(self.spec.adapter_bytes, ranks))
        self.vision = self._plan_vision() if choice.images else None
        self.host_room = host_room
        self.placement = Placement()
        self.excess_bytes = 0
        self.block = self.spec.layout.block_bytes
        self.states = state_slots(runs_ahead(choice.numerics.device, config.tensor_parallel))
        self.may_swap = config.preemption != "recompute" and config.swap_space != 0 and self.spec.reuses_pages
        self.swap_shares_room = self.on_host and self.may_swap and not config.swap_dir

    def _plan_vision(self) -> VisionPlan:
        rows = self.config.max_step_tokens or self._usual_step[0]
        left = self.room - self.weights if self.weights < self.room else self.room // 4  # more is then offloaded
        vision = VisionPlan.within(self.source, self.choice, self._context, rows, left // _VISION_SHARE)
        self.weights += vision.spec.weights_bytes()
        for adapter in self.adapters.values():
            with contextlib.suppress(ModelError):  # it will then refuse images, and take no memory for them
                ranks = adapter.for_vision().ranks(vision.spec.recording, self.source.files.name)
                self._adapter_weights += vision.spec.adapter_bytes(ranks)
        return vision

    @property
    def _usual_step(self) -> tuple[int, int]:
        """The tokens and the requests in a step, where memory allows."""
        return (256, 64) if self.on_host else (2048, 256)

    @property
    def _context(self) -> int:
        return min(self.choice.context, self.config.kv_cache_tokens or 2**31)

    @property
    def _overrun(self) -> int:
        """How far a step may pass its budget, in order to finish an image that attends both ways."""
        return self.vision.most_tokens - 1 if self.vision and self.vision.family.inputs.both_ways else 0

    def _limits(self, shrink: int) -> tuple[Limits, int]:
        (tokens, running), context = self._usual_step, self._context
        if self.source.is_encoder:
            tokens *= _ENCODER_STEPS
        running = self.config.max_running or max(1, running // shrink)
        tokens = self.config.max_step_tokens or max(tokens // shrink, running)
        if self.source.is_encoder:  # an encoder reads a text in one step
            tokens = max(tokens, context)
        return Limits(tokens + self._overrun, min(tokens, max(running, 32 // shrink)), context, 0), running

    def _adapter_bytes(self, limits: Limits) -> int:
        return self._adapter_weights + self.spec.adapter_scratch_bytes(limits) if self.adapters else 0

    def _scratch(self, limits: Limits) -> int:
        """Returns the scratch memory, which grows with the step size. Only block tables grow with the context."""
        own = self.spec.scratch_bytes(limits) + (self.vision.scratch_bytes if self.vision else 0)
        if not self.on_host:
            return own + 256 * MiB  # loaded kernels, and the allocator's rounding
        vocabulary = self.spec.recording.logit_count or self.source.config.count("vocab_size")
        # The tokenizer, the grammars' copy of it, the code that loading pages in, and the rows being converted.
        return own + 56 * MiB + 900 * vocabulary + (DISK_CACHE_BUFFER if self.config.disk_cache else 0)

    def blueprint(self) -> Blueprint:
        config, context = self.config, self.choice.context
        required = config.kv_cache_tokens or config.max_context or min(context, _SMALLEST_CACHE)
        comfortable = config.kv_cache_tokens or max(required, min(context, _COMFORTABLE_CACHE))
        limits, running, capacity, scratch, graphs, fixed, draft = self._choose_budget(required, comfortable)
        fits = (self.room - fixed) // self.block
        blocks = self._cache_blocks(capacity, fits, running, comfortable)
        tokens = config.kv_cache_tokens or capacity.tokens(blocks)
        limits = replace(limits, context=min(context, tokens), blocks=blocks + 1)
        left = self.room - fixed + self._reserved_swap() - blocks * self.block
        swap = self._swap_bytes(left, running * capacity.blocks(limits.context) * self.block)
        warnings = [*filter(None, [self.spec.warning]), *self.choice.warnings]
        if self.placement.offloaded:
            warnings.append(self.placement.describe())
        notes: list[str] = []
        if tokens < context:
            (notes if config.kv_cache_tokens else warnings).append(
                f"max_context is lowered from {context:,} to the {tokens:,} tokens that the cache holds. "
                'More memory, quantization or kv_dtype="int8" would raise it.'
            )
        step_tokens, vision = limits.tokens - self._overrun, self.vision
        if step_tokens > (config.max_step_tokens or step_tokens):
            notes.append(f"max_step_tokens is raised to {step_tokens:,}, since an encoder reads a text in one step.")
        if self.choice.draft_head:
            head = "assistant" if self.source.assistant else "multi-token prediction head"
            notes.append(f"The {head} drafts tokens. It counts in the weights and the KV cache.")
        numerics = self.choice.numerics
        dtype = str(numerics.dtype).removeprefix("torch.")
        plan = MemoryPlan(
            model=self.source.files.name,
            device=str(numerics.device),
            backend=self.choice.backend,
            cpu_variant=numerics.cpu_variant,
            dtype=dtype,
            quantization=config.quantization or self.source.stored_format,
            kv_dtype=config.kv_dtype or dtype,
            tensor_parallel=config.tensor_parallel,
            threads=numerics.threads,
            memory_limit=self.room,
            weights_bytes=self.weights - self.placement.host_bytes,
            offloaded_bytes=self.placement.host_bytes,
            kv_cache_bytes=blocks * self.block,
            state_bytes=self.states * self.spec.layout.state_blocks * self.block,
            scratch_bytes=scratch + self.placement.staging_bytes + self.block,
            graph_bytes=graphs,
            adapter_bytes=self._adapter_bytes(limits),
            draft_bytes=draft.bytes if draft else 0,
            swap_bytes=swap,
            kv_cache_tokens=tokens,
            max_context=limits.context,
            max_running=running,
            max_step_tokens=step_tokens,
            vision_bytes=vision.spec.weights_bytes() + vision.scratch_bytes if vision else 0,
            max_image_tokens=vision.most_tokens if vision else 0,
            notes=warnings + notes,
        )
        return Blueprint(
            plan=plan, choice=self.choice, spec=self.spec, excess_bytes=self.excess_bytes, limits=limits,
            capacity=capacity, swap_slots=swap // self.block, warnings=warnings, adapters=self.adapters, draft=draft,
            vision=vision,
        )  # fmt: skip

    def _budget(self, shrink: int) -> _Budget:
        limits, running = self._limits(shrink)
        capacity = Capacity(self.spec.layout, self.choice.context, limits.tokens, self.states)
        scratch, graphs = self._scratch(limits), self.spec.graph_bytes(limits)
        fixed = self.weights + scratch + graphs + self._reserved_swap() + self.block  # one block is kept spare
        fixed += self._adapter_bytes(limits)
        draft = self.draft.sized(limits, shrink) if self.draft else None
        fixed += draft.bytes if draft else 0
        return _Budget(limits, running, capacity, scratch, graphs, fixed, draft)

    def _excess(self, budget: _Budget, tokens: int) -> int:
        return budget.fixed + budget.capacity.blocks(tokens) * self.block - self.room

    def _choose_budget(self, required: int, comfortable: int) -> _Budget:
        for shrink in (1, 2, 4, 8, 16):
            budget = self._budget(shrink)
            if self._excess(budget, comfortable) <= 0:
                return budget
        # kv_cache_tokens overrides the estimate of free memory, but not memory_limit.
        overridden = self.config.kv_cache_tokens and self.config.memory_limit is None and budget.fixed <= self.room
        return budget if overridden or self._excess(budget, required) <= 0 else self._offload(budget, required)

    def _offload(self, least: _Budget, required: int) -> _Budget:
        """Tries large steps first, since every step moves the same weights over the bus, however few its tokens."""
        config, shortfall = self.config, self._shortfall(least, required)
        if config.offload == "off":
            raise shortfall
        useful = config.kv_cache_tokens or max(required, min(self.choice.context, _OFFLOADING_CACHE))
        comfortable = max(required, min(useful, _COMFORTABLE_CACHE))
        if not self.spec.placement(self._excess(self._budget(1), comfortable)).bytes_per_token:
            useful = comfortable  # offloading only the embeddings makes room for that, and costs no speed
        for budget, tokens in ((self._budget(1), useful), (self._budget(4), required), (least, required)):
            excess = self._excess(budget, tokens)
            placement = self.spec.placement(excess)
            on_host = config.tensor_parallel * placement.host_bytes + self._given_swap()
            if placement.freed_bytes >= excess and on_host <= self.host_room:
                self.placement, self.excess_bytes = placement, excess
                return budget._replace(fixed=budget.fixed - placement.freed_bytes)
        if placement.freed_bytes >= excess:
            limit = "host_memory_limit is" if self.host_room == config.host_memory_limit else "it has room for"
            shortfall.add(
                f"Offloading would take {format_size(on_host)} of the host's memory, and {limit} "
                f"{format_size(self.host_room)}."
            )
        raise shortfall

    def _given_swap(self) -> int:
        config = self.config
        return config.tensor_parallel * (config.swap_space or 0) if self.may_swap and not config.swap_dir else 0

    def _reserved_swap(self) -> int:
        """Returns the part of memory_limit that an explicit swap_space takes, when both are in host memory."""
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
            free = self.host_room // config.tensor_parallel - self.placement.host_bytes
            if config.host_memory_limit is None:
                free //= 4  # the application needs room too
        return max(0, min(free, most_useful)) // self.block * self.block

    def _shortfall(self, budget: _Budget, tokens: int) -> _Shortfall:
        config, capacity, fixed = self.config, budget.capacity, budget.fixed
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
            capacity.tokens((self.room - fixed) // self.block),
        )


def _options_that_fit(
    source: ModelSource, draft: ModelSource | None, config: EngineConfig, room: int, shortfall: _Shortfall
) -> list[str]:
    """Lists the changes of options that would fit, each checked by planning it.

    Only the smallest tensor_parallel that fits is given for each quantization.
    """

    def fits(changes: dict[str, Any]) -> str | None:
        trial = config.model_copy(update={"memory_limit": room, "offload": "off", **changes})
        with contextlib.suppress(_Shortfall, HeadraceError):
            plan = (
                _Planner(source, draft if trial.draft_model else None, trial, _choose(source, trial), room, 0)
                .blueprint()
                .plan
            )
            spelled = ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in changes.items() if value)
            return f"{spelled or 'no ' + ' or '.join(changes)} (a context of {plan.max_context:,} tokens)"
        return None

    options = []
    if asked := [name for name in ("max_context", "kv_cache_tokens") if getattr(config, name)]:
        options += [fits(dict.fromkeys(asked, max(shortfall.tokens, BLOCK_TOKENS))), fits({"kv_dtype": "int8"})]
    options += [fits({name: None}) for name in ("swap_space", "draft_model") if getattr(config, name)]
    options += [fits({"speculation": "auto"})] if config.speculation == "mtp" else []
    on_host = choose(source, config).numerics.device.type == "cpu"
    more = [] if on_host else [{"tensor_parallel": n} for n in (2, 4, 8, 16) if n > config.tensor_parallel]
    for quantization in (None, "int8", "int4"):
        narrower = {"quantization": quantization} if quantization else {}
        options.append(next(filter(None, (fits(narrower | ranks) for ranks in [{}, *more] if narrower or ranks)), None))
    return [
        *filter(None, options),
        f"{format_size(shortfall.needed + MiB)} or more of memory, and a memory_limit to match",
    ]
