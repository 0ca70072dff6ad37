"""Compiles, without a GPU, every launch that real models would make, and checks what comes out.

python -m tests.kernels.compile_triton [MODEL...] [TARGET...] [quick]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

from headrace.kernels.backend import Numerics
from headrace.kernels.reference.backend import ReferenceBackend
from headrace.kernels.step import Limits
from headrace.kernels.triton.backend import buckets
from headrace.kernels.triton.launch import Launch
from headrace.kernels.triton.launches import Launcher
from headrace.kernels.triton.offload import Offload
from headrace.kernels.triton.tiles import Target
from headrace.kernels.weights import Matrix, Vector
from headrace.models.builder import Shard
from headrace.models.source import ModelSource
from tests.real_configs import CONFIGS

SHARED_KIB = {"80": 163, "86": 99, "89": 99, "90": 227, "100": 227, "120": 99, "gfx942": 64}
TYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
}
SETUPS = {
    "llama-3.2-1b": {},
    "llama-3.1-70b": {"ranks": 4, "quantization": "int8", "int8_cache": True},
    "mistral-7b-awq": {"dtype": torch.float16},
    "mixtral-8x7b": {"quantization": "int4"},
    "gemma-2-9b": {},
    "phi-3-mini": {"deterministic": False},
    "qwen3-0.6b": {"adapted": True},
    "qwen3.5-0.8b": {"format": {"quant_method": "modelopt", "quant_algo": "NVFP4"}},
    "qwen3.5-35b-a3b": {},
    "baichuan2-13b": {"deterministic": False},
    "gemma-4-e2b-10-layers": {},
    "gemma-4-26b-a4b": {"quantization": "int4"},
    "gpt-oss-20b": {"format": {"quant_method": "mxfp4"}},
    "deepseek-v3": {"ranks": 2, "format": {"quant_method": "fp8"}},
    "glm-4.7-flash": {"int8_cache": True, "adapted": True},
    "nemotron-3-nano": {},
    "llama-3.2-3b": {"dtype": torch.float32},
    "mpnet-base": {},
}
LIMITS = Limits(tokens=2048, logit_rows=256, context=4096, blocks=20_000)


def launches(name, arch, quick=False):
    setup = {
        "ranks": 1,
        "quantization": None,
        "dtype": torch.bfloat16,
        "int8_cache": False,
        "deterministic": True,
    } | SETUPS[name]
    with tempfile.TemporaryDirectory() as folder:
        few = {"num_hidden_layers": 2, "full_attention_interval": 2, "first_k_dense_replace": 1}
        config = CONFIGS[name] | ({} if "layers" in name else few)
        config |= {"quantization_config": setup["format"]} if "format" in setup else {}
        Path(folder, "config.json").write_text(json.dumps(config))
        recording = ModelSource(folder).record(setup["dtype"], setup["quantization"], 4096, Shard(0, setup["ranks"]))
    for vector in recording.parts(Vector):
        vector.read = lambda size=vector.size: torch.empty(size)
    backend = ReferenceBackend(
        recording, Numerics(torch.device("meta"), setup["dtype"], setup["int8_cache"], setup["deterministic"])
    )
    with mock.patch.object(Matrix, "chunks", return_value=[]):
        backend.load(LIMITS, lambda size: None)
    launcher = Launcher(
        backend,
        Target("", 1024 * SHARED_KIB[arch], int(arch) if arch.isdigit() else 0),
        Offload(0, torch.device("cpu")),
    )
    adapters = launcher.make_adapters() if setup.get("adapted") else None
    calls = [
        call
        for tokens in ([1, LIMITS.tokens] if quick else buckets(LIMITS.tokens))
        for kernels, _ in recording.segments()
        for call in launcher.calls(kernels, tokens, adapters)
    ]
    calls += launcher.sample(launcher.own["step"], 1) if recording.logits else []
    calls += [launcher.copy_blocks(launcher.own["step"], 1), launcher.find_blocks()]
    return [call for call in calls if isinstance(call, Launch)]


def describe(launch):
    """The specialization that a real launch would get."""
    signature, attributes = {}, {}
    constants = {name: value for name, value in launch.constants.items() if name.isupper()}
    for index, (name, value) in enumerate(zip(launch.kernel.arg_names, launch.arguments)):
        if value is None:
            constants[name] = None
        elif isinstance(value, float):
            signature[name] = "fp32"
        elif isinstance(value, int):
            signature[name] = "i32"
        else:
            signature[name] = "*" + TYPES[value.dtype]
            if value.storage_offset() * value.itemsize % 16 == 0:
                attributes[(index,)] = [["tt.divisibility", 16]]
    signature = {name: signature.get(name, "constexpr") for name in launch.kernel.arg_names}
    options = {name: value for name, value in launch.constants.items() if name.islower()}
    return signature, constants, attributes, options


def spilled_bytes(ptx, arch):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        target = re.search(r"\.target (\w+)", ptx)[1]
        command = [get_ptxas(int(arch)).path, "-v", "--fmad=false", f"--gpu-name={target}", "kernel.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", report)))


def check(name, arch, quick=False):
    problems, instructions = [], {}
    distinct = {(launch.kernel.__name__, repr(describe(launch))): launch for launch in launches(name, arch, quick)}
    for (kernel, _), launch in distinct.items():
        signature, constants, attributes, options = describe(launch)
        target = GPUTarget("cuda", int(arch), 32) if arch.isdigit() else GPUTarget("hip", arch, 64)
        compiled = triton.compile(ASTSource(launch.kernel, signature, constants, attributes), target, options)
        code, found = compiled.asm["ptx" if arch.isdigit() else "amdgcn"], []
        if compiled.metadata.shared > 1024 * SHARED_KIB[arch]:
            found.append(f"needs {compiled.metadata.shared} bytes of shared memory")
        if kernel in ("matmul", "attention") and SETUPS[name].get("dtype") != torch.float32:
            used = next((name for name in ("tcgen05.mma", "wgmma.mma", "mma.sync", "v_mfma") if name in code), None)
            # Attention's two heights of tile may differ, since each start checks that their bits agree.
            if not used or (kernel == "matmul" and instructions.setdefault(kernel, used) != used):
                found.append(f"uses {used}, where every tile must use one tensor-core instruction")
        if arch.isdigit() and (spilled := spilled_bytes(code, arch)):
            found.append(f"spills {spilled} bytes")
        shown = {key: value for key, value in launch.constants.items() if value}
        problems += [f"{arch} {name} {kernel} {problem}: {shown}" for problem in found]
    return len(distinct), problems


if __name__ == "__main__":
    names = [word for word in sys.argv[1:] if word in SETUPS] or SETUPS
    jobs = [
        (name, arch, "quick" in sys.argv)
        for name in names
        for arch in [word for word in sys.argv[1:] if word in SHARED_KIB] or SHARED_KIB
    ]
    with ProcessPoolExecutor(min(8, os.cpu_count())) as pool:
        results = list(pool.map(check, *zip(*jobs)))
    problems = [problem for _, found in results for problem in found]
    print(*problems, f"{sum(count for count, _ in results)} kernels compiled, {len(problems)} problems", sep="\n")
    sys.exit(bool(problems))
