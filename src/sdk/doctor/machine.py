"""The checks that need no model: versions and devices."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import psutil

from ...sizes import format_size
from ...version import __version__
from .outcome import Outcome

_PACKAGES = ("torch", "triton", "transformers", "tokenizers", "safetensors", "huggingface_hub", "llguidance", "numpy")
# Only these are shown, since any other variable may hold a secret.
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "PYTORCH_CUDA_ALLOC_CONF",
    "TRITON_INTERPRET",
    "HF_HUB_OFFLINE",
)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


async def versions() -> Outcome:
    packages = ", ".join(f"{name} {_version(name)}" for name in _PACKAGES)
    return Outcome(
        "passed", f"headrace {__version__}, Python {platform.python_version()}, {platform.platform()}\n{packages}"
    )


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def _gpus() -> list[str]:
    import torch

    from ...engine.devices.hardware import device_count
    from ...kernels import driver

    lines = ["mps: Apple GPU"] if device_count("mps") else []
    for kind in ("cuda", "xpu"):
        for index in range(device_count(kind)):
            gpu = torch.get_device_module(kind).get_device_properties(index)
            line = f"{kind}:{index}: {gpu.name}, {format_size(gpu.total_memory)}"
            if kind == "cuda":
                runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
                line += f", compute capability {gpu.major}.{gpu.minor}, torch built for {runtime}"
            lines.append(f"{line}, driver {driver.version(torch.device(kind, index))}")
    return lines or ["GPU: none that torch can use"]


async def device() -> Outcome:
    # These import torch. If that fails, it is this check's failure and the versions are still reported.
    from ...engine.devices.hardware import free_host_memory, usable_cores
    from ...kernels.native.library import usable_variants

    lines = [
        f"CPU: {_cpu_name()}, usable cores: {usable_cores()}",
        f"Native kernels: {', '.join(usable_variants()) or 'not built'}",
        f"Memory: {format_size(free_host_memory())} free of {format_size(psutil.virtual_memory().total)}",
        *_gpus(),
        *(f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ),
    ]
    return Outcome("passed", "\n".join(lines))
