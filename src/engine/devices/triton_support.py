"""Says why Triton can't run on this machine, and what to do about it."""

import importlib
import importlib.util
import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch

from ...errors import describe
from ...kernels.backend import KernelError

_MATCHING_TRITON = "the release of Triton that your build of torch asks for"


def triton_obstacle(device: torch.device) -> str | None:
    """Returns why Triton can't run, as far as that is known without touching the device."""
    if not importlib.util.find_spec("triton"):
        return f"Triton is not installed. Install {_MATCHING_TRITON}"
    if device.type == "mps" or (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1"):
        return 'Triton needs a GPU, or device="cpu" with TRITON_INTERPRET=1'
    if device.type != "cpu" and not any(shutil.which(compiler) for compiler in (os.environ.get("CC", "gcc"), "clang")):
        return "Triton needs a C compiler. Install gcc, or set CC"
    try:
        importlib.import_module("...kernels.triton.backend", __package__)
    except Exception as error:
        return f"the Triton kernels could not be imported ({describe(error)}). Install {_MATCHING_TRITON}"
    return None


def explain_failure(error: KernelError) -> str:
    """Explains a kernel's failure while the engine started, and says what to do about it."""
    cause = error.__cause__
    if isinstance(cause, subprocess.CalledProcessError):
        if not Path(sysconfig.get_paths()["include"], "Python.h").exists():
            return "Triton compiles a launcher against Python.h, which is missing. Install python3-dev or python3-devel"
        return f"Triton could not compile its launcher with {cause.cmd[0]}. Install a working gcc, or set CC"
    if isinstance(cause, json.JSONDecodeError):
        return f"{error}. A file in Triton's cache is damaged. Delete that folder: TRITON_CACHE_DIR, or ~/.triton/cache"
    if isinstance(cause, OSError):
        return f"{error}. Set TRITON_CACHE_DIR to a folder that can be written to and has room"
    if "libcuda.so" in str(cause):
        return f"{error}. Set TRITON_LIBCUDA_PATH to the folder that has the driver's libcuda.so.1"
    return f"{error}. Update the GPU's driver, and install {_MATCHING_TRITON}"
