"""Chooses the device, back end and dtype for a model."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ...config import EngineConfig
from ...errors import InvalidConfig
from ...kernels.backend import BackendSpec, Numerics
from ...kernels.native import library
from ...kernels.native.backend import NativeSpec
from ...kernels.recording import Recording
from ...kernels.reference.backend import ReferenceSpec
from ...kernels.storage import CacheLayout
from ...models.builder import Shard
from ...models.checkpoints.tensors import StoredTensor
from ...models.layers.positions import long_factors_warning, stretched_context
from ...models.source import FLOAT_DTYPES, ModelSource
from . import hardware
from .triton_support import triton_obstacle


@dataclass(frozen=True)
class Choice:
    backend: str
    numerics: Numerics
    quantization: str | None
    context: int  # the longest context asked for, before memory limits it. It determines the RoPE scaling.
    warnings: list[str]
    trust_remote_code: bool
    fallback: str | None = None  # the warning, if the back end that was wanted can't run
    images: bool = False  # whether the decoder is recorded to take a vision encoder's features
    draft_head: bool = False

    def record(self, source: ModelSource, shard: Shard) -> Recording:
        return source.record(self.numerics.dtype, self.quantization, self.context, shard, self.images, self.draft_head)

    def make(self, source: ModelSource, shard: Shard, layout: CacheLayout | None = None) -> BackendSpec:
        numerics = replace(self.numerics, device=hardware.rank_devices(self.numerics.device, shard.ranks)[shard.rank])
        if self.backend == "transformers":
            from ...models.fallback.choice import make_spec

            return make_spec(source, numerics, self.trust_remote_code)
        return self.spec_of(self.record(source, shard), numerics, layout)

    def spec_of(self, recording: Recording, numerics: Numerics, layout: CacheLayout | None = None) -> BackendSpec:
        if self.backend == "triton":
            from ...kernels.triton.backend import TritonSpec

            return TritonSpec(recording, numerics, layout)
        if self.backend == "native":
            return NativeSpec(recording, numerics, layout)
        return ReferenceSpec(recording, numerics, layout, self.fallback or "")


def recorder(source: ModelSource, choice: Choice, shard: Shard) -> Callable[[dict[str, StoredTensor]], Recording]:
    return lambda tensors: choice.record(source.with_tensors(tensors), shard)


def choose(source: ModelSource, config: EngineConfig, fallback: str | None = None) -> Choice:
    """`fallback` is the warning from `fall_back`, after Triton has been tried and has failed."""
    device = torch.device(config.device or ("cpu" if config.backend == "native" else hardware.best_device()))
    backend, fallback = _backend(source, config, device, fallback)
    variant = None
    if backend == "native":
        usable = library.usable_variants()
        if (wanted := config.cpu_variant) and wanted not in usable:
            raise InvalidConfig(f'cpu_variant="{wanted}" does not run here. This CPU runs {", ".join(usable)}.')
        variant = library.start_variant(wanted)
    context = _longest_context(source, config)
    if config.max_context and config.max_context > context:
        raise InvalidConfig(
            f"max_context={config.max_context:,} is longer than the {context:,} tokens that {source.files.name} "
            f"takes. Lower it to {context:,}, or leave it out."
        )
    cores = hardware.usable_cores()
    threads = max(1, (config.threads or cores) // config.tensor_parallel)
    dtype = _dtype(source, config, device, backend)
    numerics = Numerics(device, dtype, config.kv_dtype == "int8", config.deterministic, variant, threads, cores)
    if source.is_encoder and source.pooling and source.pooling.longest:
        context = min(context, source.pooling.longest)
    context = config.max_context or context
    warnings = [*source.warnings, *filter(None, [fallback, long_factors_warning(source.config, context)])]
    return Choice(backend, numerics, config.quantization, context, warnings, config.trust_remote_code, fallback)


def _longest_context(source: ModelSource, config: EngineConfig) -> int:
    if source.family:
        stated = source.config.count("max_position_embeddings", source.config.get("model_max_length"))
        return max(stated - source.family.first_position(source.config), stretched_context(source.config))
    from ...models.fallback.outline import read_config

    text = read_config(source, config.trust_remote_code).get_text_config()
    return getattr(text, "max_position_embeddings", None) or 2048


def _backend(
    source: ModelSource, config: EngineConfig, device: torch.device, fallback: str | None
) -> tuple[str, str | None]:
    if not source.family:
        if config.quantization or config.tensor_parallel > 1 or config.adapters or source.own_adapter:
            raise InvalidConfig(
                f"{source.why_transformers} That path takes no quantization, tensor_parallel or adapters."
            )
        return "transformers", None
    if fallback:
        return "reference", fallback
    wanted = config.backend or {"cpu": "native", "mps": "reference"}.get(device.type, "triton")
    obstacle = _obstacle(wanted, device)
    return ("reference", fall_back(config, obstacle)) if obstacle else (wanted, None)


def fall_back(config: EngineConfig, obstacle: str) -> str:
    """Returns the warning for falling back to the reference back end, or raises if the user named a back end."""
    if config.backend:
        raise InvalidConfig(f'backend="{config.backend}" can\'t run: {obstacle}.')
    return f"Running on the slow reference back end: {obstacle}."


def _obstacle(backend: str, device: torch.device) -> str | None:
    if backend == "native" and not library.usable_variants():
        return "the native kernels were not built. Install a C++ compiler, then install headrace again"
    return triton_obstacle(device) if backend == "triton" else None


def _dtype(source: ModelSource, config: EngineConfig, device: torch.device, backend: str) -> torch.dtype:
    if config.dtype == "bfloat16" and not hardware.has_bfloat16(device):
        raise InvalidConfig(f'{device} has no bfloat16. Leave dtype out, or use "float16" or "float32".')
    if config.dtype:
        return FLOAT_DTYPES[config.dtype]
    dtype = source.stored_dtype
    if backend == "triton" and device.type == "cpu":
        return torch.float32  # the interpreter's bfloat16 gives wrong results
    if dtype == torch.float32 and source.is_encoder and backend != "reference":
        dtype = torch.float16  # nearly all encoders are published in float32, and gain nothing from it
    if dtype == torch.float32 and config.quantization:
        dtype = torch.bfloat16
    # The native kernels' activations are scaled, so they never overflow.
    overflows = bool(source.family and source.family.overflows_float16) and backend != "native"
    if dtype == torch.float16 and overflows:
        dtype = torch.bfloat16
    if dtype == torch.bfloat16 and not hardware.has_bfloat16(device):
        return torch.float32 if overflows else torch.float16
    return dtype
