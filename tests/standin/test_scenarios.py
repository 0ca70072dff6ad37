"""The whole engine, with Triton's real compiler and launcher, against a driver that checks the rules of a GPU."""

import subprocess
import sys

import pytest
import torch

from tests import checkpoints
from tests.models.adapters import save_adapter
from tests.models.hybrids import save_hybrid
from tests.standin import libcuda, process

pytestmark = [pytest.mark.standin, pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for a GPU")]


def save_models(folder):
    def made(name):
        (folder / name).mkdir()
        return folder / name

    # A depth of 96 is one step of some matmul tiles and two of others, and the biases are added after it.
    sizes = {"hidden_size": 96, "head_dim": 32, "attention_bias": True}
    dense = checkpoints.save_random("llama", made("dense"), **sizes)
    checkpoints.variant(dense, made("other"), lambda weights: [each.mul_(0.8) for each in weights.values()])
    checkpoints.save_random("mixtral", made("experts"), num_local_experts=4, hidden_size=96, head_dim=32)
    save_hybrid("qwen3_5_text", made("hybrids")).rename(folder / "hybrid")
    save_adapter(dense, folder / "adapter")
    return folder
