"""Loads a model and assembles the engine around it. This is where torch is first imported."""

import gc
import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from ...config import EngineConfig
from ...errors import HeadraceError, InsufficientMemory, InvalidConfig, ModelError, describe, is_out_of_memory
from ...kernels.backend import KernelError
from ...memory_plan import MemoryPlan
from ...models.assistant import TEXT_TYPES
from ...models.builder import Shard
from ...models.files import ModelFiles
from ...models.gguf.files import GgufFiles
from ...models.source import ModelSource
from ...models.tokenizers.tokenizer import Tokenizer
from ...progress import ProgressBar, on_terminal
from ..devices.backends import choose, fall_back, recorder
from ..devices.draft_model import DraftModel
from ..devices.hardware import return_freed_memory
from ..devices.memory_account import ACCOUNT, Claim
from ..devices.planner import Blueprint, make_blueprint, usable_memory
from ..devices.prefix_files import PrefixFiles
from ..devices.runner import Runner
from ..devices.triton_support import explain_failure
from ..devices.vision import VisionRunner
from ..images.encoder import ImageEncoder
from ..images.placement import ImagePlacer
from ..prompts.encoding import PromptEncoder
from ..prompts.preparer import ModelTraits, Preparer
from ..scheduling.blocks import BlockPool
from ..scheduling.cache import Cache
from ..scheduling.scheduler import Scheduler
from ..scheduling.swap_policy import SwapPolicy
from ..speculation.drafter import Drafter
from ..speculation.head import HeadProposer
from ..speculation.model import ModelProposer
from ..speculation.ngrams import NgramProposer
from ..speculation.proposer import Proposer
from ..weights.spool import Spool
from ..weights.store import WeightStore
from .block_identity import settings_digest
from .cache_size import CacheBudget
from .disk_cache import DiskCache
from .loaded import Loaded, ModelInfo, Wiring
from .loop import Command, StepLoop
from .maintenance import Maintenance
from .thread_pool import ThreadPool

logger = logging.getLogger("headrace")
_TOKENIZERS = ("tokenizer.json", "tokenizer.model")


@contextmanager
def explained(model: str) -> Iterator[None]:
    """Turns any failure to start into one of our errors."""
    try:
        yield
    except HeadraceError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise InsufficientMemory(
                f"Memory ran out while {model} loaded ({describe(error)}). Something else may be using it: set a lower "
                "memory_limit, or use quantization."
            ) from error
        raise ModelError(f"{model} could not be loaded ({describe(error)}).") from error


def make_plan(model: str, config: EngineConfig) -> MemoryPlan:
    with explained(model):
        source = ModelSource(model, config.revision, gguf_file=config.gguf_file)
        return _blueprint(source, _draft_source(config, progress=False), config, starting=False).plan


def _blueprint(
    source: ModelSource, draft: ModelSource | None, config: EngineConfig, starting: bool, fallback: str | None = None
) -> Blueprint:
    if source.model_type in TEXT_TYPES:
        raise InvalidConfig(f"{source.files.name} is an assistant. Pass it as the draft_model of its Gemma 4 model.")
    if draft and draft.model_type in TEXT_TYPES:
        source.take_assistant(draft)
        draft = None
    return make_blueprint(source, draft, config, starting=starting, fallback=fallback)


def load(model: str, config: EngineConfig, wiring: Wiring, resources: ExitStack) -> Loaded:
    """What must be closed goes on `resources`. If Triton's kernels can't run, the reference back end is loaded."""
    resources.callback(return_freed_memory)
    attempt = partial(_load, model, config, wiring)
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


def _load(model: str, config: EngineConfig, wiring: Wiring, resources: ExitStack, fallback: str | None) -> Loaded:
    progress = on_terminal() if config.progress is None else config.progress
    source = ModelSource(model, config.revision, progress, config.gguf_file)
    draft = _draft_source(config, progress)
    # A model that cannot fit is refused here, before any weights are downloaded.
    blueprint = _blueprint(source, draft, config, starting=True, fallback=fallback)
    swap_dir, prefix_files = _swap_dir(config), _prefix_files(source, config)
    tokenizer = _tokenizer(source, config, progress)
    if blueprint.draft:
        blueprint.draft.design.check_tokens(tokenizer, config.trust_remote_code)
    wiring.checkpoint()
    has_fetched = _fetch_weights(source, draft)
    with ACCOUNT.lock:
        if has_fetched or ACCOUNT.promised(blueprint.plan.device).total:
            blueprint = _blueprint(source, draft, config, starting=True, fallback=fallback)
        budget = CacheBudget(config, blueprint)
        claim = _claim(blueprint, budget, resources)
    plan = blueprint.plan
    vocabulary = blueprint.spec.recording.logit_count or source.config.count("vocab_size")
    images = _image_placer(blueprint, tokenizer)
    prompt_encoder = PromptEncoder(tokenizer, vocabulary, plan.max_context, config.reply_format, images)
    preparer = Preparer(ModelTraits.of(source), prompt_encoder)
    info = _describe(source, blueprint, preparer.encoder)  # before the slow part, in which its files may change
    return_freed_memory()
    logger.info("%s", plan)
    for warning in blueprint.warnings:
        logger.warning("%s", warning)

    draft_model = None
    if blueprint.draft:
        draft_model = DraftModel(blueprint.draft, vocabulary)
        resources.callback(draft_model.runner.close)
        draft_model.runner.load(blueprint.draft.limits, None, lambda size: wiring.checkpoint())
        draft_model.runner.probe()
    spool = resources.enter_context(closing(Spool(swap_dir)))
    runner = resources.enter_context(closing(_runner(source, config, blueprint, wiring, spool)))
    vision = None
    if blueprint.vision:
        vision = resources.enter_context(closing(VisionRunner(blueprint.vision, blueprint.spec.recording)))
    weights = WeightStore(source, runner, vision, spool, wiring.adapters)
    with ExitStack() as showing:
        bar = ProgressBar("Loading", plan.weights_bytes + plan.offloaded_bytes, percent=True) if progress else None
        if bar:
            showing.callback(bar.close)

        def loaded(size: int) -> None:
            wiring.checkpoint()
            if bar:
                bar.advance(size)

        weights.load(blueprint.limits, swap_dir, loaded)
    runner.probe()
    # The imports leave a full garbage collection due, which would otherwise stall the first requests.
    gc.collect()
    return_freed_memory()

    limits = blueprint.limits
    scheduler = Scheduler(_cache(config, blueprint), plan.max_running, plan.max_step_tokens, limits.logit_rows)
    scheduler.cache.pool.size = runner.blocks_held
    drafter = _drafter(config, blueprint, runner, draft_model)
    swap_policy = SwapPolicy(by_cost=config.preemption == "auto")
    encoder = _image_encoder(vision, config, wiring, resources) if vision else None
    disk = None
    if prefix_files and blueprint.spec.reuses_pages:
        digests = settings_digest(source, config, blueprint), weights.identity()
        disk = resources.enter_context(closing(DiskCache(prefix_files, scheduler.cache, runner, *digests, wiring.wake)))
    loop = StepLoop(
        runner, scheduler, weights, wiring.requests, wiring.validate, wiring.inbox, swap_policy, drafter, encoder, disk
    )
    maintenance = Maintenance(loop, weights, budget)
    for name, adapter in blueprint.adapters.items():
        maintenance.add_adapter(name, weights.pack_adapter(adapter))
    claim.promised = maintenance.promised
    claim.on_change = partial(wiring.inbox.put, Command(lambda: maintenance.cede(claim.ceded)))
    if claim.ceded:
        maintenance.cede(claim.ceded)
    return Loaded(info, preparer, weights, loop, maintenance)


def pull(model: str, config: EngineConfig) -> None:
    """Downloads all that a start with these options reads. The model need not fit on this machine."""
    progress = on_terminal() if config.progress is None else config.progress
    with explained(model):
        source = ModelSource(model, config.revision, progress, config.gguf_file)
        tokenizer, draft = _tokenizer(source, config, progress), _draft_source(config, progress)
        if draft and draft.model_type not in TEXT_TYPES:
            Tokenizer(draft.tokenizer_files or draft.files, draft.model_type, None, config.trust_remote_code)
        if config.images != "off":
            with suppress(ModelError):  # it starts without images
                ImagePlacer(source.vision, tokenizer, 1)
        _fetch_weights(source, draft)
        for address in (config.adapters or {}).values():
            source.open_adapter(address)


def load_preparer(model: str, config: EngineConfig) -> Preparer:
    """Returns what turns requests into tokens, without weights. The model need not fit on this machine."""
    with explained(model):
        source = ModelSource(model, config.revision, gguf_file=config.gguf_file)
        tokenizer = _tokenizer(source, config, progress=False)
        context = choose(source, config.model_copy(update={"device": "cpu", "backend": "reference"})).context
        context = min(context, config.kv_cache_tokens or context)
        images: ImagePlacer | str = "The model has no vision encoder that this engine would load."
        with suppress(ModelError):
            if config.images != "off" and source.vision:
                images = ImagePlacer(source.vision, tokenizer, context)
        vocabulary = source.config.count("vocab_size")
        return Preparer(
            ModelTraits.of(source), PromptEncoder(tokenizer, vocabulary, context, config.reply_format, images)
        )


def _tokenizer(source: ModelSource, config: EngineConfig, progress: bool) -> Tokenizer:
    given = ModelFiles(config.tokenizer, progress=progress, main_files=_TOKENIZERS) if config.tokenizer else None
    files = given or source.tokenizer_files or source.files
    return Tokenizer(files, source.model_type, config.chat_template, config.trust_remote_code)


def _fetch_weights(*sources: ModelSource | None) -> bool:
    """Returns whether any were missing."""
    unfetched = [each for each in sources if each and not (each.tensors and each.files.is_fetched)]
    for each in unfetched:
        each.files.find("generation_config.json")  # the weights come last, since they mark the cached copy as whole
        each.open_weights(download=True)
    return bool(unfetched)


def _claim(blueprint: Blueprint, budget: CacheBudget, resources: ExitStack) -> Claim:
    plan, cache = blueprint.plan, budget.promised(blocks_held=0)
    size = cache.total + (plan.total_bytes - plan.kv_cache_bytes) * (
        plan.tensor_parallel if plan.device == "cpu" else 1
    )
    claim = ACCOUNT.open(plan.device, size, cache.spare, usable_memory(blueprint.spec.device, plan.tensor_parallel))
    resources.callback(ACCOUNT.close, claim)
    return claim


def _prefix_files(source: ModelSource, config: EngineConfig) -> PrefixFiles | None:
    if config.disk_cache and not source.family:
        raise InvalidConfig(f"{source.why_transformers} That path takes no disk_cache.")
    return PrefixFiles(config.disk_cache, config.disk_cache_limit) if config.disk_cache else None


def _image_placer(blueprint: Blueprint, tokenizer: Tokenizer) -> ImagePlacer | str:
    """Returns the reason if the engine takes no images."""
    if not blueprint.vision:
        return blueprint.why_no_images
    try:
        return ImagePlacer(blueprint.vision.family, tokenizer, blueprint.vision.most_tokens)
    except ModelError as error:
        return str(error)


def _image_encoder(runner: VisionRunner, config: EngineConfig, wiring: Wiring, resources: ExitStack) -> ImageEncoder:
    threads = resources.enter_context(closing(ThreadPool("headrace-images", runner.plan.decoded_images, 30)))
    return ImageEncoder(runner, config.prefix_cache, threads.run, wiring.wake)


def _describe(source: ModelSource, blueprint: Blueprint, encoder: PromptEncoder) -> ModelInfo:
    files, pooled = source.files, blueprint.spec.recording.pooled
    return ModelInfo(
        model_type=source.model_type,
        revision=None if files.folder else files.revision,
        is_gguf=isinstance(files, GgufFiles),
        config=files.json("config.json"),
        generation_config=files.stated("generation_config.json"),
        image_settings=blueprint.vision.family.stated if blueprint.vision else None,
        tokenizer=encoder.tokenizer,
        vocabulary=encoder.vocabulary,
        is_encoder=source.is_encoder,
        pooling_task=source.pooling.task if source.pooling else None,
        pooled_width=pooled.width if pooled else 0,
    )


def _draft_source(config: EngineConfig, progress: bool) -> ModelSource | None:
    is_used = config.draft_model and config.speculation != "off"
    return ModelSource(str(config.draft_model), progress=progress) if is_used else None


def _drafter(config: EngineConfig, blueprint: Blueprint, runner: Runner, model: DraftModel | None) -> Drafter | None:
    if config.speculation == "off" or not blueprint.spec.reuses_pages:
        return None
    is_cautious, has_head = config.speculation == "auto", blueprint.choice.draft_head
    proposers: list[Proposer] = []
    if config.speculation != "mtp":  # a head drafts better than any but a long match
        proposers.append(NgramProposer(is_cautious, shortest_match=8 if has_head else 2))
    if has_head:
        proposers.append(HeadProposer(is_cautious, runner, blueprint.limits.logit_rows))
    if model:
        proposers.append(ModelProposer(is_cautious, model))
    return Drafter(proposers)


def _cache(config: EngineConfig, blueprint: Blueprint) -> Cache:
    capacity = blueprint.capacity
    sized_by_user = config.kv_cache_tokens or config.memory_limit
    idle_limit = None if sized_by_user else capacity.modest_idle()
    if idle_limit and blueprint.plan.device != "cpu":  # a GPU gets through far more prompts
        idle_limit = max(idle_limit, min(8 * idle_limit, blueprint.limits.blocks // 8))
    reuses = config.prefix_cache and blueprint.spec.reuses_pages
    pool = BlockPool(blueprint.limits.blocks - 1, idle_limit)  # the last block is the runner's spare
    return Cache(capacity.layout, pool, blueprint.swap_slots, capacity.span_tokens, capacity.states, reuses)


def _swap_dir(config: EngineConfig) -> Path | None:
    """The path is absolute, since the application may change its working directory."""
    if not config.swap_dir:
        return None
    try:
        config.swap_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=config.swap_dir).close()
    except OSError as error:
        raise InvalidConfig(
            f"swap_dir={str(config.swap_dir)!r} can't be used as a folder: {error.strerror}."
        ) from error
    return config.swap_dir.absolute()


def _runner(source: ModelSource, config: EngineConfig, blueprint: Blueprint, wiring: Wiring, spool: Spool) -> Runner:
    spec, choice, excess_bytes = blueprint.spec, blueprint.choice, blueprint.excess_bytes
    if config.tensor_parallel == 1:
        return Runner(spec, recorder(source, choice, Shard()), excess_bytes=excess_bytes, grows_on_demand=True)
    from ..devices.shards import ShardedRunner

    return ShardedRunner(
        spec,
        source,
        choice,
        config.tensor_parallel,
        on_death=wiring.inbox.put,
        excess_bytes=excess_bytes,
        updates_descriptor=spool.file().fileno(),
    )
