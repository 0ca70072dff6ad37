"""Models and requests whose every bit is the same on any host, and a digest of what an engine answers.

python -m tests.models.pinned FOLDER [--write] prints the digests, or rewrites pinned.json after a change of arithmetic.
"""

import functools
import hashlib
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from headrace import Engine
from tests.checkpoints import TEXT, save_random
from tests.models.adapters import save_adapter
from tests.models.encoders import save_pooled
from tests.models.families import save_family
from tests.models.gguf_writing import noise, random_blocks, save_gguf
from tests.models.hybrids import save_hybrid
from tests.support import bits

DIGESTS = Path(__file__).with_name("pinned.json")
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 1, "vocab_size": 1300}
GGUF_TYPES = [
    ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "MXFP4", "NVFP4"),
    ("Q6_K", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "IQ4_XS", "IQ2_XS", "IQ3_XXS"),
]
SAMPLING = [
    {"temperature": 0},
    {"temperature": 1.3, "seed": 1},
    {"temperature": 0.9, "top_p": 0.9, "seed": 2, "repetition_penalty": 1.2},
    {"temperature": 1, "top_k": 40, "min_p": 0.02, "seed": 3},
]


def pin(folder):
    """Replaces the weights, since torch's random numbers differ between CPUs."""
    for file in folder.rglob("*.safetensors"):
        tensors = load_file(file)
        for name, tensor in tensors.items():
            if tensor.is_floating_point():
                whole = torch.from_numpy(noise(name, 2 * tensor.numel()).view("<i2")).view(tensor.shape) / 32768
                is_gain = tensor.ndim < 2 and "bias" not in name and "A_log" not in name
                tensors[name] = 1 + whole / 4 if is_gain else whole / (1 if tensor.ndim < 2 else 4)
        save_file(tensors, file, metadata={"format": "pt"})
    return folder


def _gguf(kinds, folder):
    parts = ("embed", "q_proj", "k_proj", "v_proj", "o_proj", "gate", "up_proj", "down")
    model = pin(save_random("llama", folder / "source", **LLAMA | {"vocab_size": 333}))

    def kind_of(name):
        return next((kind for part, kind in zip(parts, kinds) if part in name), kinds[0])

    return save_gguf(model, folder, kind_of, encode=random_blocks)[0]


def _llama(folder):
    rope = LLAMA3 | {"original_max_position_embeddings": 64}
    return pin(save_random("llama", folder, **LLAMA, rope_parameters=rope))


def _pinned(save, *arguments):
    return lambda folder: pin(save(*arguments, folder))


MODELS = {
    "llama": _llama,
    "gguf with float scales": functools.partial(_gguf, GGUF_TYPES[0]),
    "gguf with integer scales": functools.partial(_gguf, GGUF_TYPES[1]),
    "qwen3_next": _pinned(save_hybrid, "qwen3_next"),
    "gemma4": _pinned(save_family, "gemma4 with experts and keys as values"),
    **{name: _pinned(save_family, name) for name in ("gpt_oss", "deepseek_v3", "nemotron_h", "ministral3")},
    **{name: _pinned(save_family, name) for name in ("qwen4_moe", "deepseek_v4", "glm5_next")},
    **{name: _pinned(save_pooled, name) for name in ("bert", "mpnet")},
}
SIXTEEN = {"dtype": "bfloat16"}
CASES = {
    **{name: (name, SIXTEEN) for name in MODELS},
    "float32": ("llama", {"dtype": "float32"}),
    "float32 gguf": ("gguf with integer scales", {"dtype": "float32"}),
    "int8": ("llama", {"quantization": "int8"}),
    "int4": ("llama", {"quantization": "int4"}),
    "int4 experts": ("deepseek_v3", {"quantization": "int4"}),
    "int8 cache": ("llama", SIXTEEN | {"kv_dtype": "int8"}),
    "adapter": ("llama", SIXTEEN),
}


@functools.cache
def _model(name, root):
    (root / name).mkdir(parents=True)
    return MODELS[name](root / name)


@functools.cache
def _adapter(root):
    return pin(save_adapter(_model("llama", root), root / "adapter"))


def digest(case, root, **options):
    name, own = CASES[case]
    adapter = {"adapter": "own"} if case == "adapter" else {}
    options |= {"adapters": {"own": _adapter(root)}} if adapter else {}
    with Engine(_model(name, root), device="cpu", kv_cache_tokens=1024, **own, **options) as engine:
        if name in ("bert", "mpnet"):
            found = engine.embed([TEXT[:9], TEXT, 3 * TEXT]).tolist()
        else:
            prompt = [3 + int(byte) for byte in noise("prompt", 150)]
            asked = {"max_tokens": 12, "ignore_eos": True, "logprobs": True, **adapter}
            found = bits([engine.generate(prompt[:20], prompt_logprobs=True, temperature=0, **asked)])
            found += bits([engine.generate(prompt, **asked, **each) for each in SAMPLING])
            assert len({tuple(tokens) for tokens, _, _ in found}) > 2, "the model's choices must not all be certain"
    return hashlib.sha256(json.dumps(found, allow_nan=False).encode()).hexdigest()[:16]


if __name__ == "__main__":
    text = json.dumps({case: digest(case, Path(sys.argv[1])) for case in CASES}, indent=2) + "\n"
    DIGESTS.write_text(text) if "--write" in sys.argv else sys.stdout.write(text)
