"""Names all that a KV block depends on, apart from its tokens and the weights, for the disk cache."""

import hashlib
from pathlib import Path

import PIL
import torch

from ...config import EngineConfig
from ...models.source import ModelSource
from ..devices.planner import Blueprint

_PACKAGE = Path(__file__).parents[2]


def _code_digest() -> bytes:
    """The package's own files stand for the kernels' version, which nobody then has to remember to raise."""
    digest = hashlib.blake2b()
    for path in sorted(each for pattern in ("*.py", "*.so") for each in _PACKAGE.rglob(pattern)):
        digest.update(path.read_bytes())
    return digest.digest()


def settings_digest(source: ModelSource, config: EngineConfig, blueprint: Blueprint) -> bytes:
    plan, device = blueprint.plan, blueprint.spec.device
    settings: list[object] = [
        source.config.fields, blueprint.choice.context, blueprint.capacity.layout,
        plan.backend, plan.cpu_variant, plan.dtype, plan.quantization, plan.kv_dtype, config.deterministic, device.type,
    ]  # fmt: skip
    if blueprint.vision:
        settings += [source.files.json("config.json"), blueprint.vision.family.stated, PIL.__version__]
    if plan.backend != "native":
        settings.append(torch.__version__)
    if plan.backend == "triton":
        import triton

        settings.append(triton.__version__)
    if device.type in ("cuda", "xpu"):
        settings.append(torch.get_device_module(device).get_device_name(device))
    return hashlib.blake2b(ascii(settings).encode() + _code_digest()).digest()
