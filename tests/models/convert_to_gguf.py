"""Remakes tests/models/converted: random checkpoints as llama.cpp's converter writes them, and transformers' scores.

python -m tests.models.convert_to_gguf      It needs llama.cpp's source, which the benchmarks fetch.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.peers import Peers, call
from tests.checkpoints import logprobs, picked, random_prompts, save_random, variant
from tests.models import families, hybrids
from tests.models.test_architectures import MODELS

FOLDER = Path(__file__).with_name("converted")
(PROMPT,) = random_prompts(1, 48, 48)
_SMALL = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 314}
_YARN = families.YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
_GEMMA = {"head_dim": 16, "sliding_window": 12, "query_pre_attn_scalar": 16}
_HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": hybrids.SIZES["layer_types"][:2],
    "head_dim": 16,
    "norm_topk_prob": True,
}
_FIRST_GEMMA4, _SECOND_GEMMA4 = list(families.MODELS.values())[:2]
CASES = {
    "llama3": MODELS["llama3 scaling"],
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": _YARN}),
    "qwen2": ("qwen2", {}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True},
    ),
    "qwen3_next": ("qwen3_next", hybrids.FIELDS["qwen3_next"] | _HYBRID | {"mlp_only_layers": []}),
    "qwen3_5": ("qwen3_5_text", hybrids.SIZES | _HYBRID),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": ("gemma4_text", _FIRST_GEMMA4[1] | {"vocab_size_per_layer_input": 314, "hidden_size_per_layer_input": 8}),
    "gemma4_moe": _SECOND_GEMMA4,
    "gpt_oss": ("gpt_oss", families.MODELS["gpt_oss"][1] | {"swiglu_limit": 7.0}),
}
# The converter knows only published tokenizers. These all have our small one, which is of GPT-2's kind.
_CONVERT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion import base, gemma, gpt_oss, llama, mistral3, qwen
def subclasses(kind):
    return [kind, *(each for child in kind.__subclasses__() for each in subclasses(child))]
for kind in subclasses(base.TextModel):
    kind.set_vocab, kind.get_vocab_base_pre = base.TextModel._set_vocab_gpt2, lambda *_: "gpt-2"
sys.argv = [sys.argv[1] + "/convert_hf_to_gguf.py", *sys.argv[2:]]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def _exact_in_bfloat16(weights):
    hybrids.spread_decays(weights)
    weights.update({name: tensor.to(torch.bfloat16).float() for name, tensor in weights.items()})


def main():
    scores = {}
    for name, (model_type, fields) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            made = save_random(model_type, Path(folder, "made"), **fields | _SMALL)
            model = variant(made, Path(folder, name), _exact_in_bfloat16)
            flags = ["--outtype", "bf16", "--outfile", FOLDER / f"{name}.gguf"]
            flags += ["--no-mtp"] if model_type in hybrids.FIELDS else []
            call(sys.executable, "-c", _CONVERT, Peers().llama_source(), model, *flags)
            scores[name] = [round(value, 5) for value in picked(logprobs(model, PROMPT), PROMPT).tolist()]
    (FOLDER / "scores.json").write_text(json.dumps({"prompt": PROMPT, "scores": scores}) + "\n")


if __name__ == "__main__":
    main()
