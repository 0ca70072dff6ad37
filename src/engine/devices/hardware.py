"""Finds the cores, memory and devices that this process may use, within any container's limits."""

import contextlib
import ctypes
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from ...errors import InvalidConfig

_VISIBILITY = {
    "cuda": ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
    "xpu": ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"),
}


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yields this process's cgroup and its ancestors, in v1 and v2. A limit on any of them applies."""
    mount = root / "sys/fs/cgroup"
    for line in _words(root / "proc/self/cgroup"):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            base, parts = mount / controller if controllers else mount, Path(path).parts[1:]
            yield from (base.joinpath(*parts[:depth]) for depth in range(len(parts) + 1))


def free_host_memory(root: Path = Path("/")) -> int:
    free = psutil.virtual_memory().available
    for group in _cgroups("memory", root):
        for limit, usage, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.high", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            with contextlib.suppress(ValueError, IndexError):  # no such file, or "max"
                words = _words(group / "memory.stat")
                stat = dict(zip(words[::2], words[1::2]))
                # Linux drops cached files before it kills anything.
                cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                free = min(free, int(_words(group / limit)[0]) - int(_words(group / usage)[0]) + cached)
    # Under `ulimit -v` or `-d`, as batch schedulers set them, even pages that are never touched count.
    process = psutil.Process().memory_info()
    for kind, used in ((resource.RLIMIT_AS, process.vms), (resource.RLIMIT_DATA, getattr(process, "data", 0))):
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free = min(free, most - used)
    return max(0, int(free))


def return_freed_memory() -> None:
    """Trims the heap. glibc keeps what a thread frees for that thread's later use, and it counts as in use."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def usable_cores(root: Path = Path("/")) -> int:
    """Counts physical cores, since two threads on one core share its vector units."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(psutil.cpu_count(False) or 1)
    topology = root / "sys/devices/system/cpu"
    cores = len({str(_words(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu) for cpu in allowed})
    for group in _cgroups("cpu", root):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cores


def device_count(kind: str) -> int:
    module = torch.get_device_module(kind)
    return int(module.device_count()) if module.is_available() else 0


def best_device() -> torch.device:
    return torch.device(next((kind for kind in ("cuda", "xpu", "mps") if device_count(kind)), "cpu"))


def rank_devices(first: torch.device, ranks: int) -> list[torch.device]:
    if first.type in ("cpu", "mps"):
        return [first] * ranks
    return [torch.device(first.type, (first.index or 0) + rank) for rank in range(ranks)]


def require_devices(first: torch.device, ranks: int) -> None:
    needed, visible = (first.index or 0) + ranks, device_count(first.type)
    if first.type != "cpu" and needed > visible:
        variables = ", ".join(f"{name}={os.environ.get(name, '(unset)')}" for name in _VISIBILITY.get(first.type, ()))
        raise InvalidConfig(
            f'device="{first}" with tensor_parallel={ranks} needs {needed} {first.type} device(s), and this process '
            f"sees {visible}. Check {variables or 'the machine'}, the container's GPU limit and the build of torch. "
            "To plan for hardware that is not here, give headrace.plan a memory_limit."
        )


def free_device_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return free_host_memory()
    if device.type == "mps":
        return min(free_host_memory(), torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory())
    module = torch.get_device_module(device)
    return int(module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device))


def has_bfloat16(device: torch.device) -> bool:
    """A device that is only being planned for is assumed to have bfloat16."""
    if device.type != "cuda" or (device.index or 0) >= device_count("cuda") or torch.version.hip:
        return True
    return torch.cuda.get_device_capability(device)[0] >= 8
