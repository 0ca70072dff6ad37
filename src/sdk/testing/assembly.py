"""Assembles the real scheduler and step loop around a device and weights that do nothing. It imports no torch."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ...config import EngineConfig
from ...engine.prompts.encoding import PromptEncoder
from ...engine.requests.ticket import Ticket
from ...engine.runtime.loaded import Loaded, ModelInfo, Wiring
from ...engine.runtime.loop import StepLoop
from ...engine.runtime.maintenance import Maintenance
from ...engine.scheduling.blocks import BlockPool
from ...engine.scheduling.cache import Cache
from ...engine.scheduling.scheduler import Scheduler
from ...engine.scheduling.sequence import Work
from ...engine.scheduling.swap_policy import SwapPolicy
from ...errors import InvalidConfig
from ...kernels.step import Draws, Sampled
from ...kernels.storage import CacheLayout, PageGroup, pages_for
from ...memory_plan import MemoryPlan
from ...models.tokenizers.tokenizer import Tokenizer
from ...params import MAX_TOP_LOGPROBS
from .replies import ScriptedPreparer
from .vocabulary import ScriptedFiles

_CONTEXT, _RUNNING, _STEP_TOKENS = 131_072, 64, 8192


@dataclass
class _Step:
    started: float = field(default_factory=time.perf_counter)
    rows: int = 0
    swap_error: None = None
    swap_seconds: float = 0.0


@dataclass
class _Runner:
    """Stands in for a `Runner`. Every token has a log-probability of zero."""

    blocks_held: int
    delay: float
    runs_ahead = takes_blocks_on_touch = False

    def launch(self, work: Work) -> _Step:
        time.sleep(self.delay)
        return _Step()

    def sample(self, step: _Step, draws: Draws) -> None:
        step.rows = len(draws)

    def collect(self, step: _Step) -> Sampled:
        top = step.rows * MAX_TOP_LOGPROBS
        return Sampled([0] * step.rows, [0.0] * step.rows, [0] * top, [0.0] * top)

    def check(self, error: Exception) -> NoReturn:
        raise error


class _Weights:
    """Stands in for a `WeightStore`."""

    version, asleep = 0, False

    def __init__(self, wiring: Wiring) -> None:
        self.adapters = wiring.adapters

    def sleep(self) -> None:
        self.asleep = True

    def wake(self) -> None:
        self.asleep = False

    def samples(self) -> dict[str, str]:
        return {}

    def stage(self, *_: object) -> NoReturn:
        raise InvalidConfig("A scripted engine has no weights, and takes no adapters.")

    vision_samples, pack_adapter = samples, stage


@dataclass
class _Budget:
    """Stands in for a `CacheBudget`."""

    plan: MemoryPlan


def _plan(config: EngineConfig) -> MemoryPlan:
    context = config.max_context or min(_CONTEXT, config.kv_cache_tokens or _CONTEXT)
    running = config.max_running or _RUNNING
    return MemoryPlan(
        model="scripted", device="cpu", backend="scripted", cpu_variant=None, dtype="float32", quantization=None,
        kv_dtype="float32", tensor_parallel=1, threads=1, memory_limit=0, weights_bytes=0, kv_cache_bytes=0,
        scratch_bytes=0, graph_bytes=0, swap_bytes=0, kv_cache_tokens=config.kv_cache_tokens or 4 * context,
        max_context=context, max_running=running, max_step_tokens=config.max_step_tokens or _STEP_TOKENS, notes=[],
    )  # fmt: skip


def assemble(config: EngineConfig, wiring: Wiring, reply_to: Callable[[Ticket[Any]], Any], delay: float) -> Loaded:
    if named := [name for name in ("adapters", "reply_format", "tokenizer", "chat_template") if getattr(config, name)]:
        raise InvalidConfig(f"A scripted engine has no model, and so takes no {named[0]}.")
    plan, tokenizer = _plan(config), Tokenizer(ScriptedFiles(), "scripted", None, trust_remote_code=False)
    vocabulary, blocks = tokenizer.fast.get_vocab_size(), pages_for(plan.kv_cache_tokens)
    encoder = PromptEncoder(tokenizer, vocabulary, plan.max_context, "hermes", "A scripted engine takes only text.")
    layout, steps = CacheLayout(0, (PageGroup(window=0, tables=1),)), plan.max_step_tokens
    cache = Cache(layout, BlockPool(blocks), swap_slots=0, span_tokens=steps, states=0, reuses=config.prefix_cache)
    scheduler = Scheduler(cache, plan.max_running, steps, max_rows=plan.max_running)
    stand_ins: tuple[Any, Any, Any] = _Runner(blocks, delay), _Weights(wiring), _Budget(plan)
    runner, weights, budget = stand_ins
    loop = StepLoop(
        runner,
        scheduler,
        weights,
        wiring.requests,
        wiring.validate,
        wiring.inbox,
        SwapPolicy(by_cost=False),
        None,
        None,
    )
    info = ModelInfo(
        model_type="scripted", revision=None, is_gguf=False, config={}, generation_config={}, image_settings=None,
        tokenizer=tokenizer, vocabulary=vocabulary, is_encoder=False, pooling_task=None, pooled_width=0,
    )  # fmt: skip
    return Loaded(info, ScriptedPreparer(encoder, reply_to), weights, loop, Maintenance(loop, weights, budget))
