"""Compiles, without a GPU, every launch that real models would make, and checks what comes out.

python -m tests.kernels.compile_triton [MODEL...] [TARGET...] [quick] [report]
"""

import collections
import itertools
import json
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from headrace.kernels.backend import LoadOptions, Numerics
from headrace.kernels.reference.backend import ReferenceSpec
from headrace.kernels.step import Limits
from headrace.kernels.triton.backend import buckets
from headrace.kernels.triton.launch import Launch
from headrace.kernels.triton.launches import Launcher
from headrace.kernels.triton.offload import Offload
from headrace.kernels.triton.tiles import Target, plain_matmul_tile
from headrace.kernels.weights import Matrix, Vector
from headrace.models.builder import Shard
from headrace.models.checkpoints.ggml_blocks import KEPT
from headrace.models.source import ModelSource
from headrace.models.vision.encoders import record_vision
from tests.kernels import compiled_rules
from tests.kernels.compiled import Compiled, specialization
from tests.real_configs import CONFIGS, SEEING, save_seeing
from tests.standin.card import SHARED_BYTES

MULTIPROCESSORS = {75: 40, 80: 108, 86: 82, 89: 128, 90: 132, 100: 148, 120: 170}
TARGETS = {str(each): Target.nvidia("", SHARED_BYTES[each], each, count) for each, count in MULTIPROCESSORS.items()}
TARGETS["gfx942"] = Target()
SETUPS = {
    "llama-3.2-1b": {},
    "llama-3.1-8b": {},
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
    "qwen4-moe": {"head": "mtp"},
    "deepseek-v3.2": {"int8_cache": True},
    "deepseek-v4-flash": {"format": {"quant_method": "fp8", "expert_dtype": "fp4"}},
    "kimi-linear": {},
    "llama-3.2-3b": {"dtype": torch.float32},
    "mpnet-base": {},
    "qwen3-vl-8b": {},
    "gemma-3-4b": {},
    "qwen3-vl-8b-encoder": {},
    "gemma-3-4b-encoder": {"quantization": "int8"},
    "gemma-4-e2b-seeing-encoder": {},
    "llama-3.2-1b-gguf": {"types": ("Q6_K", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q5_0", "Q5_1", "IQ4_XS", "IQ2_XS")},
}
OWN_LAYERS = {  # one of each kind
    "qwen4-moe": {"mtp_num_hidden_layers": 1},
    "deepseek-v4-flash": {"compress_ratios": [4, 128], "num_hash_layers": 1},
    "kimi-linear": {"layer_types": ["linear_attention", "full_attention"]},
}
LIMITS = Limits(tokens=2048, logit_rows=256, context=4096, blocks=20_000)
LARGEST_LIMITS = Limits(tokens=65536, logit_rows=4096, context=4096, blocks=20_000)


def recording_of(name, setup, folder):
    few = {"num_hidden_layers": 2, "full_attention_interval": 2, "first_k_dense_replace": 1}
    if name.endswith("-encoder"):
        family = ModelSource(str(save_seeing(name.removesuffix("-encoder"), folder))).vision
        family.encoder.fields |= few
        return record_vision(family, {}, setup["dtype"], 8 if setup["quantization"] else 0, 256).recording
    if name in SEEING:
        save_seeing(name, folder, **few, sliding_window_pattern=2)
    else:
        config = CONFIGS[name.removesuffix("-gguf")] | ({} if "layers" in name else few)
        config |= {"quantization_config": setup["format"]} if "format" in setup else {}
        config |= OWN_LAYERS.get(name, {})
        (folder / "config.json").write_text(json.dumps(config))
    shard = Shard(0, setup["ranks"])
    source = ModelSource(str(folder))
    return source.record(setup["dtype"], setup["quantization"], 4096, shard, name in SEEING, setup.get("head"))


def launcher_for(name, target, limits=LIMITS):
    setup = {
        "ranks": 1,
        "quantization": None,
        "dtype": torch.bfloat16,
        "int8_cache": False,
        "deterministic": True,
    } | SETUPS[name]
    with tempfile.TemporaryDirectory() as folder:
        recording = recording_of(name, setup, Path(folder))
    for matrix, kind in zip(recording.parts(Matrix), setup.get("types", ())):
        matrix.encoding = KEPT[kind].encoding
    for vector in recording.parts(Vector):
        vector.read = lambda size=vector.size: torch.empty(size)
    spec = ReferenceSpec(
        recording, Numerics(torch.device("meta"), setup["dtype"], setup["int8_cache"], setup["deterministic"])
    )
    with mock.patch.object(Matrix, "chunks", return_value=[]):
        backend = spec.load(LoadOptions(limits))
    return Launcher(backend, target, Offload(0, torch.device("cpu"), None, may_pin=False))


def launches_by_operation(name, target, quick, limits=LIMITS):
    """Lists of launches. Those in one list may compute the same token, in steps of different sizes."""
    launcher = launcher_for(name, target, limits)
    recording, matmuls = launcher.backend.recording, launcher.matmuls
    adapters = launcher.make_adapters() if SETUPS[name].get("adapted") else None
    groups = collections.defaultdict(list)
    for tokens in [1, limits.tokens] if quick else buckets(limits.tokens):
        for index, op in enumerate(op for kernels, _ in recording.segments() for op in kernels):
            for call in launcher.calls([op], tokens, adapters):
                if isinstance(call, Launch) and call.kernel.__name__ != "matmul":
                    groups[index, call.kernel.__name__].append(call)
    for matmul in matmuls.requested.values():
        tiles = matmuls.candidates(matmul)
        tiles = tiles[:1] if quick else [*tiles, plain_matmul_tile(target, matmul.stack, matmul.x.itemsize)]
        groups[matmul.kind] += [matmuls.with_tile(matmul, tile)[0] for tile in tiles]
    others = launcher.sample(launcher.scratch["step"], 1) if recording.logits else []
    others += [launcher.copy_blocks(launcher.scratch["step"], 1), launcher.find_blocks()]
    return [*groups.values(), *([each] for each in others)]


def check(name, arch, quick):
    """Returns a line on each kernel, and the problems."""
    target, kernels, problems = TARGETS[arch], {}, []
    is_16_bit = SETUPS[name].get("dtype") != torch.float32
    for launches in launches_by_operation(name, target, quick):
        distinct = {(each.kernel.__name__, repr(specialization(each))): each for each in launches}
        for key in distinct.keys() - kernels.keys():
            kernel = kernels[key] = Compiled(distinct[key], arch)
            problems += [f"{problem}: {kernel}" for problem in compiled_rules.of_one(kernel, target, is_16_bit)]
        variants = [kernels[key] for key in distinct]
        problems += [f"{problem}: {variants[0]}" for problem in compiled_rules.of_variants(variants, is_16_bit)]
    for launch in itertools.chain(*launches_by_operation(name, target, quick=True, limits=LARGEST_LIMITS)):
        problems += [f"{problem}: {launch.kernel.__name__}" for problem in compiled_rules.of_grid(launch.grid)]
    report = [
        f"{each.registers} registers, {each.shared_bytes} shared bytes, {each.pipeline_buffers} buffers, "
        f"{each.dot_instruction}: {each}"
        for each in kernels.values()
    ]
    return [[f"{arch} {name} {line}" for line in lines] for lines in (report, dict.fromkeys(problems))]


if __name__ == "__main__":
    words = sys.argv[1:]
    names, arches = ([word for word in words if word in known] or known for known in (SETUPS, TARGETS))
    jobs = [(name, arch, "quick" in words) for name in names for arch in arches]
    with ProcessPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        report, problems = (list(itertools.chain(*lines)) for lines in zip(*pool.map(check, *zip(*jobs))))
    print(*report if "report" in words else [], *problems, sep="\n")
    print(f"{len(report)} kernels compiled, {len(problems)} problems")
    sys.exit(bool(problems))
