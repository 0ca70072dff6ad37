"""Loads a model and assembles the engine around it. This is where torch is first imported."""

import gc
import hashlib
import json
import logging
import queue
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch

from ...config import EngineConfig
from ...errors import HeadraceError, InsufficientMemory, InvalidConfig, ModelError, describe
from ...kernels.backend import KernelError
from ...kernels.memory import is_out_of_memory
from ...memory_plan import MemoryPlan
from ...models.builder import Shard
from ...models.files import ModelFiles
from ...models.source import ModelSource
from ...models.tokenizers.tokenizer import Tokenizer
from ...progress import ProgressBar, on_terminal
from ...results import Completion
from ..devices.backends import fall_back, recorder
from ..devices.draft_model import DraftModel
from ..devices.hardware import return_freed_memory
from ..devices.planner import Blueprint, make_blueprint
from ..devices.runner import Runner
from ..devices.triton_support import explain_failure
from ..jobs.drafts import Drafter
from ..prompts.encoding import PromptEncoder
from ..prompts.preparer import Preparer
from ..requests.ticket import OpenRequests, Ticket
from ..scheduling.blocks import BlockPool
from ..scheduling.cache import Cache
from ..scheduling.scheduler import Scheduler
from ..scheduling.swap_policy import SwapPolicy
from ..weights.adapters import Adapters
from ..weights.updates import Updates
from .loop import Message, StepLoop
from .sleep import Rest

logger = logging.getLogger("headrace")


@dataclass
class Loaded:
    source: ModelSource
    preparer: Preparer
    loop: StepLoop
    rest: Rest
    adapters: Adapters
    updates: Updates

    @property
    def plan(self) -> MemoryPlan:
        return self.adapters.plan

    @property
    def pooled_width(self) -> int:
        pooled = self.loop.runner.spec.recording.pooled
        return pooled.width if pooled else 0

    @property
    def revision(self) -> str | None:
        return None if self.source.files.folder else self.source.files.revision

    def fingerprints(self) -> dict[str, str]:
        """Tell one model from another wherever its files lie. Stored batch jobs depend on these formulas."""
        tokenizer, files = self.preparer.encoder.tokenizer, self.source.files
        # Of all wrappers, only Gemma 3's has always been read as its text model.
        source = self.source
        tensors = source.usual_names(source.stored) if source.model_type == "gemma3_text" else source.stored
        samples = {
            name: tensor.read(slice(0, 1), slice(0, 256)).view(torch.uint8).numpy().tobytes().hex()
            for name, tensor in tensors.items()
            if all(tensor.shape)
        }
        parts = {
            "weights": samples | self.updates.digests(),
            "settings": [files.json("config.json"), files.json("generation_config.json")],
            "tokens": tokenizer.fast.get_vocab(),
            "chat templates": tokenizer.templates,
            "additional chat templates": tokenizer.additional_templates,
        }
        return {
            name: hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest() for name, part in parts.items()
        }


def explain(model: str, error: Exception) -> HeadraceError:
    """The error to raise, from `error`, for a failure to start."""
    if is_out_of_memory(error):
        return InsufficientMemory(
            f"Memory ran out while {model} loaded ({describe(error)}). Something else may be using it: set a lower "
            "memory_limit, or use quantization."
        )
    return ModelError(f"{model} could not be loaded ({describe(error)}).")


def make_plan(model: str, config: EngineConfig) -> MemoryPlan:
    try:
        source = ModelSource(model, config.revision, gguf_file=config.gguf_file)
        return make_blueprint(source, _draft_source(config, progress=False), config, starting=False).plan
    except HeadraceError:
        raise
    except Exception as error:
        raise explain(model, error) from error


def load(
    model: str,
    config: EngineConfig,
    register: OpenRequests,
    finish: Callable[[Ticket, Completion], None],
    inbox: "queue.SimpleQueue[Message]",
    resources: ExitStack,
    checkpoint: Callable[[], None],
) -> Loaded:
    """`checkpoint` raises if the caller has given up. What must be closed goes on `resources`."""
    resources.callback(return_freed_memory)
    attempt = partial(_load, model, config, register, finish, inbox, checkpoint)
    with ExitStack() as held:
        try:
            loaded = attempt(held, fallback=None)
        except KernelError as error:
            if is_out_of_memory(error):
                raise
            fallback = fall_back(config, explain_failure(error))
        else:
            resources.push(held.pop_all())
            return loaded
    gc.collect()  # so that the second plan has the memory of the first attempt
    try:
        return attempt(resources, fallback=fallback)
    except InsufficientMemory as error:
        raise InsufficientMemory(f"{fallback} {error}") from error


def _load(
    model: str,
    config: EngineConfig,
    register: OpenRequests,
    finish: Callable[[Ticket, Completion], None],
    inbox: "queue.SimpleQueue[Message]",
    checkpoint: Callable[[], None],
    resources: ExitStack,
    fallback: str | None,
) -> Loaded:
    progress = on_terminal() if config.progress is None else config.progress
    source = ModelSource(model, config.revision, progress, config.gguf_file)
    draft = _draft_source(config, progress)
    # It refuses before any weights are fetched.
    blueprint = make_blueprint(source, draft, config, starting=True, fallback=fallback)
    _check_swap_dir(config)
    files = ModelFiles(config.tokenizer, progress=progress) if config.tokenizer else None
    tokenizer = Tokenizer(
        files or source.tokenizer_files or source.files,
        source.model_type,
        config.chat_template,
        config.trust_remote_code,
    )
    if blueprint.draft:
        blueprint.draft.design.check_tokens(tokenizer, config.trust_remote_code)
    checkpoint()
    if unfetched := [each for each in (source, draft) if each and not each.tensors]:
        for each in unfetched:
            each.open_weights(download=True)
        blueprint = make_blueprint(source, draft, config, starting=True, fallback=fallback)
    plan = blueprint.plan
    vocabulary = blueprint.spec.recording.logit_count or source.config.count("vocab_size")
    preparer = Preparer(source, PromptEncoder(tokenizer, vocabulary, plan.max_context, config.reply_format))
    return_freed_memory()
    logger.info("%s", plan)
    for warning in blueprint.warnings:
        logger.warning("%s", warning)

    draft_model = None
    if blueprint.draft:
        draft_model = DraftModel(blueprint.draft, vocabulary)
        resources.callback(draft_model.runner.close)
        draft_model.runner.load(blueprint.draft.limits, None, lambda size: checkpoint())
        draft_model.runner.probe()
    runner = _runner(source, config, blueprint, inbox)
    resources.callback(runner.close)
    with ExitStack() as showing:
        bar = ProgressBar("Loading", plan.weights_bytes + plan.offloaded_bytes, percent=True) if progress else None
        if bar:
            showing.callback(bar.close)

        def loaded(size: int) -> None:
            checkpoint()
            if bar:
                bar.advance(size)

        runner.load(blueprint.limits, config.swap_dir, loaded)
    runner.probe()
    # The imports leave a full collection due. Better now than as a stall in the first requests.
    gc.collect()
    return_freed_memory()

    limits = blueprint.limits
    scheduler = Scheduler(_cache(config, blueprint), plan.max_running, limits.tokens, limits.logit_rows)
    scheduler.cache.pool.size = runner.blocks_held
    speculates = config.speculation != "off" and blueprint.spec.reuses_pages
    drafter = Drafter(config.speculation == "auto", draft_model) if speculates else None
    loop = StepLoop(
        runner, scheduler, register, finish, inbox, SwapPolicy(by_cost=config.preemption == "auto"), drafter
    )
    rest = Rest(loop, source)
    adapters = Adapters(loop, rest, source, config, blueprint)
    if blueprint.adapters:
        adapters.load({name: adapters.prepare(each) for name, each in blueprint.adapters.items()})
    record = partial(blueprint.choice.record, shard=Shard(0, config.tensor_parallel))
    updates = Updates(loop, rest, source, record, config.swap_dir)
    resources.callback(updates.close)
    return Loaded(source, preparer, loop, rest, adapters, updates)


def _draft_source(config: EngineConfig, progress: bool) -> ModelSource | None:
    is_used = config.draft_model and config.speculation != "off"
    return ModelSource(str(config.draft_model), progress=progress) if is_used else None


def _cache(config: EngineConfig, blueprint: Blueprint) -> Cache:
    capacity = blueprint.capacity
    sized_by_user = config.kv_cache_tokens or config.memory_limit
    idle_limit = None if sized_by_user else capacity.modest_idle()
    if idle_limit and blueprint.plan.device != "cpu":  # a GPU gets through far more prompts
        idle_limit = max(idle_limit, min(8 * idle_limit, blueprint.limits.blocks // 8))
    reuses = config.prefix_cache and blueprint.spec.reuses_pages
    pool = BlockPool(blueprint.limits.blocks - 1, idle_limit)  # the last block is the runner's spare
    return Cache(capacity.layout, pool, blueprint.swap_slots, capacity.span_tokens, capacity.states, reuses)


def _check_swap_dir(config: EngineConfig) -> None:
    if config.swap_dir:
        try:
            config.swap_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidConfig(
                f"swap_dir={str(config.swap_dir)!r} can't be used as a folder: {error.strerror}."
            ) from error


def _runner(
    source: ModelSource, config: EngineConfig, blueprint: Blueprint, inbox: "queue.SimpleQueue[Message]"
) -> Runner:
    if config.tensor_parallel == 1:
        record = recorder(source, blueprint.choice, Shard())
        return Runner(blueprint.spec, record, excess_bytes=blueprint.excess_bytes, grows_on_demand=True)
    from ..devices.shards import ShardedRunner

    return ShardedRunner(
        blueprint.spec, source, blueprint.choice, config.tensor_parallel, inbox.put, excess_bytes=blueprint.excess_bytes
    )
